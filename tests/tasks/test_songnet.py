"""`task=songnet`: its files, its templates, its constraints and its measures."""

import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from groups import layout, train_together
from support import (
    assert_close,
    assert_close_runs,
    first_gradient,
    job_for,
    poem_recipe,
    write_lines,
)

import seqmill
from seqmill.core.results import Prompt
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.models.songnet import Slot
from seqmill.tasks.songnet import measures, rhymes
from seqmill.tasks.songnet.reading import SPECIAL_TOKENS
from seqmill.tasks.songnet.templates import Template

# Three rhymes, and a class of one.
CHARACTERS = "山天年间前东风中红空花家华沙霞儿"
SEARCHES = [
    {"beam": 1},
    {"beam": 3, "nbest": 3, "no_repeat": 1},
    {"sample": True, "top_k": 4, "nbest": 3},
]


def made_up(count, seed):
    rng = random.Random(seed)

    def verse():
        clauses = (
            "".join(rng.choices(CHARACTERS, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 2))
        )
        return rng.choice("，、").join(clauses) + "。"

    return [[verse() for _ in range(rng.randint(1, 4))] for _ in range(count)]


def chinese(folder, count=60):
    recipe = poem_recipe(folder)
    for split, size in (("train", count), ("valid", 20)):
        write_lines(
            Path(recipe[f"data.{split}"]),
            [f"某<s1><s2>{'</s>'.join(x)}" for x in made_up(size, size)],
        )
    return recipe | {"data.max_length": 48}


@pytest.fixture
def recipe(tmp_path):
    return chinese(tmp_path)


@pytest.fixture(scope="module")
def novice(tmp_path_factory):
    """A run that has learnt next to nothing, so that only constraints can hold it to a form."""
    recipe = chinese(tmp_path_factory.mktemp("novice"))
    return seqmill.train(recipe, {"train.steps": 1, "optim.name": "adamw"}).path


def shape(text):
    return "".join("_" if x.isalpha() else x for x in text.replace("</s>", "/"))


def test_the_features_are_aligned_with_the_targets():
    vocabulary = WordTokenizer(SPECIAL_TOKENS, "山天，。", "characters")
    form = Template.read("天", ["_山，_。", "_"], vocabulary).form
    word, rhyme, mark, verse_end, end, title = Slot
    assert form.features().T.tolist() == [
        [title, word, word, mark, rhyme, mark, verse_end, rhyme, verse_end, end],
        [5, 0, 4, 6, 0, 7, 0, 0, 0, 0],
        [0, 1, 1, 1, 1, 1, 1, 2, 2, 3],
        [1, 5, 4, 3, 2, 1, 0, 1, 0, 0],
    ]
    followed = Template.read("天", ["山山，天。", "山"], vocabulary).form.features()
    assert followed[:, 1].tolist() == [5, 0, 0, 6, 0, 7, 0, 0, 0, 0]


@pytest.mark.parametrize("reveal", [0, 0.2, 0.9])
def test_the_share_of_words_given_away_is_as_asked(recipe, reveal):
    examples = job_for(recipe | {"data.reveal": reveal}).stages.examples
    batches = [examples.batch(np.arange(len(examples)), key).inputs for key in range(12)]
    slots, given = torch.cat([x.extra.features for x in batches]).T[:2]
    # The tolerance is for the sampling error of a share among 720 poems, and not for rounding.
    assert (given[slots <= Slot.RHYME] > 0).float().mean() == pytest.approx(reveal, abs=0.02)
    assert ((given == 0) | (given == torch.cat([x.targets for x in batches]))).all()


def test_a_token_sees_the_whole_template_and_no_later_word(novice):
    poems = ["山天年。</s>东风。", "山天花。</s>花花。", "山天年。</s>东风风。"]
    same, other_words, other_form = (x.log_probs[:2] for x in seqmill.load(novice).score(poems))
    assert_close(same, other_words)
    assert same != pytest.approx(other_form, rel=3e-5)


@pytest.mark.parametrize("softmax", ["full", "adaptive"])
def test_it_learns_form_and_fixed_text_without_constraints(tmp_path, softmax):
    recipe = chinese(tmp_path, 1000) | {
        "model.softmax": softmax,
        "model.width": 48,
        "log.every": 500,
    }
    recipe |= {"train.steps": 130, "train.batch_tokens": 250, "model.dropout": 0, "valid.top_k": 1}
    run = seqmill.train(recipe)
    assert run.metrics["format_f1_macro"] == run.metrics["format_f1_micro"] == 1
    (text,) = seqmill.load(run.path).generate(["_霞、__。</s>儿__。"], constrain=False, beam=1)
    assert shape(text) == "__、__。/___。" and text[1] + text[10] == "霞儿"
    assert (run.path / "validation/step-130.txt").read_text().count("\n\n") == 19


@pytest.mark.parametrize("options", SEARCHES)
def test_form_and_fixed_text_always_hold(novice, options):
    model, poems = seqmill.load(novice), ["</s>".join(x) for x in made_up(12, 3)]
    for poem, found in zip(poems, model.search(poems, **options), strict=True):
        assert [shape(x.text) for x in found] == [shape(poem)] * options.get("nbest", 1)
        assert model.search([poem], **options)[0][0].text == found[0].text
    options = options | {"nbest": 1}
    assert [*map(shape, model.generate(poems, constrain=False, **options))] != [*map(shape, poems)]
    blank, text = model.generate(["", "某<s1>新调<s2>鑫＿山_！</s>_山山；"], **options)
    assert not blank and shape(text) == "____！/___；" and text[0:3:2] + text[-3:] == "鑫山山山；"


@pytest.mark.parametrize("options", SEARCHES[::2])
def test_cached_decoding_gives_the_scores_of_the_whole_poem(novice, options):
    model = seqmill.load(novice)
    for found in model.search(["</s>".join(x) for x in made_up(6, 4)], **options):
        for item, scored in zip(found, model.score([x.text for x in found]), strict=True):
            assert_close(item.log_probs, scored.log_probs)


@pytest.mark.parametrize("options", [{"beam": 3}, *SEARCHES[::2]])
@pytest.mark.parametrize(
    ("template", "rhyme", "groups"),
    [
        ("__。</s>_。</s>___。", {"rhyme": True}, [[0, 1, 2]]),
        ("_。</s>_。</s>_。</s>_。</s>_。</s>_。", {"rhyme_scheme": "A-A"}, [[0, 2], [3, 5]]),
        ("__。</s>_。</s>_龙。", {"rhyme": True}, [[0, 1, 2]]),
        ("江南。</s>好。</s>归船。", {"rhyme": True}, [[0, 2]]),
    ],
)
def test_enforced_rhymes_hold_with_different_words(novice, template, rhyme, groups, options):
    (text,) = seqmill.load(novice).generate([template], **rhyme, **options | {"nbest": 1})
    ends = [verse[-2] for verse in text.split("</s>")]
    for own in ([ends[n] for n in group] for group in groups):
        assert len(set(own)) == len(own) and len({*map(rhymes.rhyme_of, own)}) == 1


def test_a_rhyme_that_cannot_be_made_is_reported(novice):
    with pytest.raises(seqmill.InputError, match="line 1: no rhyme could be made"):
        seqmill.load(novice).generate(["_。</s>_来。"], rhyme=True)


def test_english_is_in_words_and_a_plain_poem_comes_back_as_one(tmp_path, cli):
    verses = ["Day, light and bright play;", "the way to say good night!", "a sight, in May."]
    recipe = poem_recipe(tmp_path) | {"data.valid": None, "train.steps": 1}
    write_lines(Path(recipe["data.train"]), [*verses, "", *verses])
    path = write_lines(tmp_path / "in", ["", "___ love, _", "_ _ gray.", "", "", *verses])
    result = cli(
        "generate", seqmill.train(recipe).path, "--input", path, "--document", "block", "--rhyme"
    )
    first, second, rest = (block.splitlines() for block in result.out.split("\n\n"))
    assert [len(x.split()) for x in first + second] == [5, 3, 5, 6, 4] and not rest
    assert first[0].split()[3] == "love," and rhymes.rhyme_of(first[0].split()[4]) == "EY"
    assert {0, 2} <= set(rhymes.group_by_rhyme([x.split()[-1][:-1] for x in second])[0])


def test_fixed_text_keeps_its_spacing_and_mistakes_are_pointed_out(novice, tmp_path, capsys):
    recipe = poem_recipe(tmp_path) | {"data.valid": None, "train.steps": 1}
    model = seqmill.load(run := seqmill.train(recipe).path)
    template = "I said \"_ _\" at 5:30 p.m.</s>($5) well-_, _'s mornin'"
    assert re.fullmatch(re.escape(template).replace("_", r"\w+"), model.generate([template])[0])
    with pytest.raises(seqmill.InputError, match="line 1: _thee joins text to a free place"):
        model.generate(["I love _thee_ well"])
    found = seqmill.load(novice).generate(["_ _ 山，_ _。", "山天 东风。"], rhyme=True)
    assert [*map(shape, found)] == ["___，__。", "__ __。"]
    assert "2 lines had no verses that are to rhyme" in capsys.readouterr().err
    with pytest.raises(seqmill.InputError, match=r"tokenizer.min_count=1 has no effect"):
        job_for(recipe | {"model.init": run, "tokenizer.min_count": 1})


def test_which_words_rhyme():
    assert rhymes.group_by_rhyme([*"乱岸休断晚愁去绿"]) == [[0, 1, 3, 4]]
    assert [len({*map(rhymes.rhyme_of, x)}) for x in ("春云人心", "去绿衣", "月落歌", "春风")] == [
        1,
        1,
        1,
        2,
    ]
    words = "increase die decease memory Eyes despis'd lies prized qzx qzx".split()  # noqa: SIM905
    assert rhymes.group_by_rhyme(words) == [[0, 2], [4, 6], [5, 7]]


def test_the_measures_are_their_definitions():
    references = [
        [*map(list, x)] for x in (["山，天。", "东年。", "花。", "前。"], ["山。", "天。"])
    ]
    outputs = [[*map(list, x)] for x in (["山、山。", "山山。"], ["风。", "红。"])]
    for name in ("format", "rhyme"):
        found = measures.f1(name, getattr(measures, f"{name}_overlap"), outputs, references)
        macro, micro = {
            "format": ((3 / 4, 5 / 8), (3 / 4, 3 / 6)),
            "rhyme": ((1, 5 / 6), (1, 4 / 5)),
        }[name]
        assert [*found.values()] == pytest.approx([2 * p * r / (p + r) for p, r in (macro, micro)])
    assert [*measures.distinct(outputs).values()] == [(1 / 4 + 1) / 2, 3 / 6, 1 / 2, 1 / 2]
    sonnet = [["day"], ["night"], ["way"], ["light", "."]]
    assert measures.rhyme_overlap([["day"], ["say"], ["way"], ["love"]], sonnet) == (1, 3, 2)


def test_every_notation_and_a_vocabulary_file_give_the_same_gradient(recipe, tmp_path):
    poems, expected = made_up(60, 60), first_gradient(recipe)[1]
    poems_in = {
        "plain.txt": [line for verses in poems for line in (*verses, "", " ")],
        "eos.txt": ["".join(f"{verse} <eos> " for verse in verses) for verses in poems],
        "table.jsonl": [json.dumps({"text": "\n".join(verses)}) for verses in poems],
        "bare.txt": ["</s>".join(verses) + "</s>" * (not n) for n, verses in enumerate(poems)],
    }
    for name, lines in poems_in.items():
        path = write_lines(tmp_path / name, lines)
        assert torch.equal(first_gradient(recipe | {"data.train": path})[1], expected), name
    listed = [f"{x}\t{99 - n}" for n, x in enumerate(job_for(recipe).task.tokenizer.words)]
    path = write_lines(tmp_path / "vocab.txt", [" \t500", *listed[::-1], "稀\t2"])
    own = {"tokenizer.path": path, "tokenizer.min_count": 3}
    assert torch.equal(first_gradient(recipe | own)[1], expected)


def test_it_pre_trains_on_any_text_and_goes_on_to_poems(recipe, tmp_path):
    lines = [" ".join("".join(verses)) for verses in made_up(30, 5)] + ["山" * 50, "天。"]
    text = {"data.train": write_lines(tmp_path / "text", lines), "data.kind": "text"}
    text |= {"data.valid": None, "data.max_length": 16, "out": tmp_path / "first"}
    job = job_for(recipe | text)
    examples = job.stages.examples
    targets = examples.batch(np.arange(len(examples)), 1).inputs.targets.tolist()
    written = "".join(job.task.tokenizer.pieces(targets)).replace("<eos>", "")
    assert written.replace("</s>", "") == "".join(lines).replace(" ", "")
    assert written.count("。") == written.count("。</s>") and examples.sizes.max() == 16
    assert (
        len(job_for(recipe | text | {"data.min_length": 5}).stages.examples)
        == (examples.sizes >= 5).sum()
    )

    first = seqmill.train(recipe | text).path
    run = seqmill.train(
        recipe, {"model.init": first, "tokenizer.add_tokens": "鑫", "optim.lr": 1e-9}
    )
    before = seqmill.load(first).score(["山天。"])[0].log_probs
    after, new = seqmill.load(run.path).score(["山天。", "鑫"])
    assert_close(after.log_probs, before, 0.03)  # The new token takes its share of the probability.
    assert new.tokens[0] == "鑫"


def test_an_adaptive_softmax_with_an_unused_cluster_is_the_same_sharded(recipe, unbroken):
    recipe |= {"model.cutoffs": "6,23", "tokenizer.add_tokens": "鑫,淼", "valid.top_k": 1}
    train_together(recipe | layout(2, "sharded"))
    assert_close_runs(recipe["out"], unbroken(), 1e-4)


MALFORMED = [
    ("某<s1>调山。</s>天。", "<s2> is missing"),
    ("某<s2>调<s1>山。", "<s1> is out of place"),
    ("某<s1>调<s2>", "verse 1 is empty"),
    ("某<s1>调<s2>山。</s></s>天。", "verse 2 is empty"),
    ("某<s1>调<s2>山。<s2>天。", "<s2> is out of place, in verse 1"),
    ("某<s1>调<s2>山。</s>天。</s", "</s is out of place, in verse 2"),
    ("某</s><s1>调<s2>山。", "</s> is out of place"),
]


@pytest.mark.parametrize(("line", "message"), [*MALFORMED, ("山。", "this is written as a plain")])
def test_a_malformed_poem_is_named_by_its_line(recipe, line, message):
    write_lines(Path(recipe["data.train"]), ["某<s1>调<s2>山。", "", line])
    with pytest.raises(seqmill.InputError, match=f"train.txt:3: {message}"):
        seqmill.train(recipe)


@pytest.mark.parametrize(("line", "message"), [*MALFORMED, ("_" * 47, "this has 49 tokens")])
def test_so_is_a_malformed_template(novice, cli, tmp_path, line, message):
    path = write_lines(tmp_path / "in.txt", ["__。", "", line])
    result = cli("generate", novice, "--input", path)
    assert result.status == 2 and f"in.txt:3: {message}" in result.err
    assert [*map(shape, result.out.splitlines())] == ["__。", "", ""]


def test_a_bad_line_fails_alone(novice):
    predictor, options = seqmill.load(novice)._predictor, GenerationOptions()
    lines = ["山。</s></s>天。", "_。", "", "山" * 47, "山天。"]
    prompts = [Prompt(number, line) for number, line in enumerate(lines, 1)]
    written, scored = predictor.generate(prompts, options), predictor.score(prompts, options)
    assert [x.finish_reason for x in written] == ["error", "stop", "blank", "error", "stop"]
    assert [bool(x.error) for x in scored] == [True, True, False, True, False]
    assert written[4].outputs[0].text == predictor.generate(prompts[4:], options)[0].outputs[0].text
    assert scored[4] == predictor.score(prompts[4:], options)[0]
    assert [*map(predictor.tokenized_text, prompts[:3])] == ["", "。", ""]


def test_only_an_unconstrained_poem_can_run_into_the_length_limit(novice):
    model = seqmill.load(novice)
    (samples,) = model.search(["__。"], constrain=False, sample=True, nbest=30)
    reasons = {(len(x.tokens) == 4 + 16, x.finish_reason) for x in samples}
    assert reasons == {(False, "stop"), (True, "length")}
    assert {x.finish_reason for x in model.search(["__。"], sample=True, nbest=5)[0]} == {"stop"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.softmax": "adaptive", "loss.smoothing": 0.1}, "needs every logit"),
        ({"model.cutoffs": "5,500"}, "stay below the vocabulary"),
        ({"model.cutoffs": 5, "model.softmax": "full"}, "is for model.softmax=adaptive"),
        ({"data.max_length": 2}, "no poem is left"),
        ({"optim.schedule": "noam"}, "takes optim.lr as its factor"),
    ],
)
def test_settings_that_cannot_be_used_are_refused(recipe, settings, message):
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.train(recipe, settings)


def test_what_it_cannot_do_is_refused(novice, cli, tmp_path):
    assert "has no export" in cli("export", novice, "--to", "transformers", "--out", tmp_path).err
    with pytest.raises(seqmill.InputError, match="max-length is not for task=songnet"):
        seqmill.load(novice).generate(["_"], max_length=5)
    with pytest.raises(seqmill.InputError, match="line 2: this is a template"):
        seqmill.load(novice).score(["山。", "_。"])


def test_without_the_extra_rhyme_alone_is_missing(novice, monkeypatch, capsys):
    rhymes._chinese_rhyme.cache_clear()
    monkeypatch.setitem(sys.modules, "pypinyin", None)
    metrics = seqmill.load(novice).evaluate({"valid.constrain": True, "valid.marks": False})
    assert "rhyme_f1_macro" not in metrics and metrics["format_f1_micro"] < 1
    assert "pip install pypinyin" in capsys.readouterr().err
    assert seqmill.load(novice).evaluate({"valid.constrain": True})["format_f1_micro"] == 1
