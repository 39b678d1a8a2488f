"""Hub models under their own generation settings, against transformers' `generate`."""

import json
import math
import random
import shutil
from collections import Counter

import pytest
import torch
import transformers as hf
from stock import write_stock
from support import write_lines

import seqmill

LINES = ["one two two one.", "fünf é 東京 🙂", "drei"]
POSITIONS = 64
CONVOLUTIONAL = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
CONVOLUTIONAL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A function from a name to a tiny model's folder, the model and its tokenizer."""
    made = {}

    def make(name):
        if name not in made:
            folder = tmp_path_factory.mktemp("stock") / name
            made[name] = (folder, *write_stock(name, folder))
        return made[name]

    return make


def configured(stock, name, settings):
    """Give a model these settings, and return seqmill's model and transformers' search."""
    folder, model, tokenizer = stock(name)
    roles = ("bos", "pad", "eos", "decoder_start")
    ids = {f"{role}_token_id": getattr(model.config, f"{role}_token_id", None) for role in roles}
    (folder / "generation_config.json").write_text(json.dumps(ids | settings))
    model.generation_config = hf.GenerationConfig.from_pretrained(folder)
    return seqmill.load(folder), lambda line, **options: at_home(model, tokenizer, line, **options)


def at_home(model, tokenizer, line, **options):
    """Return transformers' texts, its new tokens, and the scores of any beam search."""
    inputs = tokenizer([line], return_tensors="pt")
    output = model.generate(**inputs, return_dict_in_generate=True, output_scores=True, **options)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    tokens = output.sequences[:, start:].tolist()
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return texts, tokens, output.get("sequences_scores")


def random_settings(draw, seen, spare_rows, is_causal):
    """Return settings that bear on the `seen` tokens, which the model is known to write."""
    some = lambda count: draw.sample(seen, count)  # noqa: E731
    choices = {
        "length_penalty": draw.choice([-0.5, 0.0, 2.0]),
        "early_stopping": draw.choice([True, "never"]),
        "min_length": draw.randint(3, 5),
        "no_repeat_ngram_size": draw.randint(1, 3),
        "encoder_no_repeat_ngram_size": draw.randint(1, 2),
        "repetition_penalty": draw.choice([0.7, 1.2, 3.0]),
        "encoder_repetition_penalty": 1.5,
        "bad_words_ids": [some(1), some(2), [*some(1)] * 2, [*some(1)] * 3],
        "sequence_bias": [[some(1), -1.5], [some(2), 2.0]],
        "begin_suppress_tokens": some(3),
        "renormalize_logits": True,
    }
    settings = {name: value for name, value in choices.items() if draw.random() < 0.35}
    settings["num_beams"] = draw.choice([1, 2, 4])
    if settings["num_beams"] == 1:
        settings = {
            k: v for k, v in settings.items() if k not in ("length_penalty", "early_stopping")
        }
    limit = "max_new_tokens" if is_causal or draw.random() < 0.5 else "max_length"
    return settings | {limit: draw.randint(5, 10), "suppress_tokens": spare_rows}


@pytest.mark.parametrize(("name", "count"), [("bart", 14), ("gpt2", 12), ("t5", 4), ("marian", 3)])
def test_a_spread_of_settings_gives_transformers_outputs(stock, name, count):
    _, model, tokenizer = stock(name)
    is_causal = not model.config.is_encoder_decoder
    spare_rows = list(range(len(tokenizer), model.config.vocab_size))
    plain = {"max_new_tokens": 4, "no_repeat_ngram_size": 1, "suppress_tokens": spare_rows}
    _, theirs = configured(stock, name, plain)
    written = {token for line in LINES for token in theirs(line)[1][0]}
    seen = sorted(written - set(tokenizer.all_special_ids))
    reasons = Counter()
    for seed in range(count):
        draw = random.Random(seed)
        settings = random_settings(draw, seen, spare_rows, is_causal)
        settings["eos_token_id"] = [tokenizer.eos_token_id, *draw.sample(seen, draw.randint(0, 2))]
        if draw.random() < 0.5:
            settings["forced_eos_token_id"] = tokenizer.eos_token_id
        if name == "bart":
            settings["forced_bos_token_id"] = draw.choice([None, 0, 0, *draw.sample(seen, 1)])
            if settings["forced_bos_token_id"] in settings["eos_token_id"]:
                settings["forced_bos_token_id"] = 0
        ours, theirs = configured(stock, name, settings)
        beams = settings["num_beams"]
        for line, found in zip(LINES, ours.search(LINES, nbest=beams), strict=True):
            texts, _, scores = theirs(line, num_return_sequences=beams)
            assert [x.text for x in found] == texts, settings
            if beams > 1:
                assert [x.score for x in found] == pytest.approx(scores.tolist(), rel=1e-4), (
                    settings
                )
            reasons.update(x.finish_reason for x in found)
    assert reasons["stop"] and reasons["length"]


def test_options_override_settings_even_at_seqmills_defaults(stock, cli, tmp_path):
    settings = {"num_beams": 2, "no_repeat_ngram_size": 1, "min_length": 9, "max_length": 12}
    settings |= {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "length_penalty": 3.0}
    _, theirs = configured(stock, "bart", settings)
    lines = write_lines(tmp_path / "lines", LINES)

    def generated(*flags):
        command = ("generate", stock("bart")[0], "--input", lines, "--format", "jsonl", *flags)
        return [json.loads(row)["hypotheses"][0]["text"] for row in cli(*command).out.splitlines()]

    by_default = generated()
    assert by_default == [theirs(line)[0][0] for line in LINES]
    options = {"num_beams": 5, "no_repeat_ngram_size": 0, "length_penalty": 1.0}
    options |= {"min_new_tokens": 1, "max_new_tokens": 6}
    flags = ["--beam=5", "--no-repeat=0", "--length-penalty=1", "--min-length=1", "--max-length=6"]
    assert by_default != generated(*flags) == [theirs(line, **options)[0][0] for line in LINES]


def test_a_language_tag_and_a_prefix_are_forced_and_counted(stock):
    folder, model, tokenizer = stock("nllb")
    spare_rows = list(range(len(tokenizer), model.config.vocab_size))
    settings = {"num_beams": 2, "max_length": 7, "suppress_tokens": spare_rows}
    ours, theirs = configured(stock, "nllb", settings)
    tags = {"source_tag": "eng_Latn", "target_tag": "deu_Latn"}
    tag = tokenizer.convert_tokens_to_ids("deu_Latn")
    for line, (found,) in zip(LINES, ours.search(LINES, **tags), strict=True):
        (text,), _, (score,) = theirs(line, forced_bos_token_id=tag)
        assert (found.text, found.score) == (text, pytest.approx(float(score), rel=1e-4))
    assert ours.generate(["one"], prefixes=["zweidreivier"], **tags) == ["zweidreivier"]
    with pytest.raises(seqmill.InputError, match="cannot follow a hub model's generation settings"):
        seqmill.load(folder, engine="ctranslate2")


def test_the_keys_of_config_json_count_only_without_a_generation_config(stock, tmp_path):
    folder = shutil.copytree(stock("bart")[0], tmp_path / "legacy")
    legacy = {"num_beams": 3, "max_length": 9, "no_repeat_ngram_size": 1}
    legacy["force_bos_token_to_be_generated"] = True
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | legacy))
    generation = folder / "generation_config.json"
    generation.write_text('{"decoder_start_token_id": 2, "eos_token_id": 2, "max_length": 5}')
    outputs = []
    for _ in range(2):
        model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder)
        outputs.append(seqmill.load(folder).generate(LINES))
        assert outputs[-1] == [at_home(model, stock("bart")[2], line)[0][0] for line in LINES]
        generation.unlink(missing_ok=True)
    assert outputs[0] != outputs[1]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3, "top_p": 0.5, "top_k": 0, "min_p": 0.3},
        {"temperature": 0.5, "top_k": 6, "repetition_penalty": 9.0, "sequence_bias": [[[9], 2.0]]},
    ],
)
def test_samples_have_transformers_distribution(stock, settings):
    _, model, tokenizer = stock("gpt2")
    spare_rows = list(range(len(tokenizer), model.config.vocab_size))
    settings = settings | {"do_sample": True, "max_new_tokens": 1, "suppress_tokens": spare_rows}
    ours, theirs = configured(stock, "gpt2", settings)
    inputs = tokenizer(LINES[:1], return_tensors="pt")
    (scores,) = model.generate(**inputs, return_dict_in_generate=True, output_scores=True).scores
    shares = {token: share for token, share in enumerate(scores[0].softmax(0).tolist()) if share}
    draws = 800
    (samples,) = ours.search(LINES[:1], nbest=draws)
    counts = Counter(
        tokenizer.convert_tokens_to_ids(x.tokens or [tokenizer.eos_token])[0] for x in samples
    )
    assert len(counts) > 1 and counts.keys() <= shares.keys()
    for token, share in shares.items():
        assert abs(counts[token] - draws * share) < 4 * math.sqrt(draws * share)
    greedy = theirs(LINES[0], do_sample=False)[0]
    assert ours.generate(LINES[:1], beam=1) == ours.generate(LINES[:1], sample=False) == greedy


@pytest.mark.parametrize(
    ("settings", "message", "options_that_avoid_it"),
    [
        ({"do_sample": True, "typical_p": 0.5}, "typical_p=0.5", {"sample": False}),
        ({"do_sample": True, "num_beams": 2}, "do_sample with num_beams=2", {"beam": 2}),
        ({"guidance_scale": 2.0}, "guidance_scale=2.0", None),
        ({"eos_token_id": [0, 9999]}, "eos_token_id .*no token 9999", None),
        ({"num_beams": "many"}, "num_beams", None),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused(
    stock, settings, message, options_that_avoid_it
):
    folder = stock("gpt2")[0]
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = seqmill.load(folder)
    with pytest.raises(seqmill.InputError, match=message):
        model.generate(LINES)
    assert model.score(LINES)
    if options_that_avoid_it:
        assert model.generate(LINES, max_length=2, **options_that_avoid_it)


def test_a_language_models_max_length_counts_its_prompt(stock):
    ours, theirs = configured(stock, "gpt2", {"max_length": 10, "min_length": 8})
    assert ours.generate(["one", "one two"]) == [theirs(x)[0][0] for x in ("one", "one two")]
    with pytest.raises(seqmill.InputError, match="fills the max_length of 10"):
        ours.generate(["one two " * 6])


def test_a_prompt_is_used_whole_or_fails_alone(stock, cli, tmp_path):
    _, theirs = configured(stock, "gpt2", {"eos_token_id": 1})
    folder, _, tokenizer = stock("gpt2")
    fitting, too_long = "é" * (POSITIONS // 2 - 1), "é" * (POSITIONS // 2)
    assert len(tokenizer(too_long)["input_ids"]) == POSITIONS
    lines = write_lines(tmp_path / "lines", [too_long, fitting])
    result = cli("generate", folder, "--input", lines, "--format", "jsonl")
    failed, answered = map(json.loads, result.out.splitlines())
    assert failed["finish_reason"] == "error" and f"has {POSITIONS} tokens" in failed["error"]
    assert answered["finish_reason"] == "length"
    assert answered["hypotheses"][0]["text"] == theirs(fitting, max_new_tokens=2)[0][0]


def test_a_fine_tuned_model_keeps_the_settings_and_learns_its_own_end(stock, recipe):
    settings = {"num_beams": 2, "no_repeat_ngram_size": 1, "max_length": 7, "eos_token_id": 9}
    ours, _ = configured(stock, "bart", settings)
    keys = {key: value for key, value in recipe.items() if key.startswith(("data.", "out"))}
    keys |= {"task": "seq2seq", "model.init": stock("bart")[0], "train.steps": 1, "optim.lr": 1e-9}
    tuned = seqmill.load(seqmill.train(keys).path)
    assert tuned._predictor.generation.eos_token_id == (9, 2)
    assert tuned.generate(LINES) == ours.generate(LINES) != ours.generate(LINES, no_repeat=0)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("RwkvForCausalLM", {"attention_hidden_size": 16, "intermediate_size": 16}),
        ("MambaForCausalLM", {"state_size": 4}),
        ("Lfm2ForCausalLM", CONVOLUTIONAL),
    ],
)
def test_a_recurrent_model_gives_the_same_alone_or_batched(stock, tmp_path, kind, shape):
    _, _, tokenizer = stock("gpt2")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2}
    model = getattr(hf, kind)(getattr(hf, kind).config_class(**sizes, **shape)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ours = seqmill.load(tmp_path)
    for line, (batched,) in zip(LINES, ours.search(LINES, max_length=3), strict=True):
        ((alone,),) = ours.search([line], max_length=3)
        assert batched.log_probs == pytest.approx(alone.log_probs, rel=1e-4)
        assert [batched.text] == at_home(model, tokenizer, line, max_new_tokens=3)[0]
