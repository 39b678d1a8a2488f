"""An input is used whole or its line gets an error, and the other lines are answered in place."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import sacrebleu
import torch
from support import assert_close, number_pairs, unseen_pairs, write_lines, write_pairs

import seqmill
from seqmill import LinesError
from seqmill.core.results import Prompt
from seqmill.data.sequences import Sequences
from seqmill.data.tokenizers.base import Pieces
from seqmill.data.tokenizers.dictionary import Dictionary
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.inference.loading import load_model
from seqmill.tasks.seq2seq.pairs import Pairs
from seqmill.tasks.seq2seq.passages import PassageReader
from seqmill.tasks.seq2seq.settings import SourceSurvey
from seqmill.tasks.seq2seq.source_survey import survey_sources
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.tasks.seq2seq.unknowns import copied_pieces

STORED = Path(__file__).parents[1] / "stored/format-1"
SENTENCES = ["one two.", "six five nine.", "four."]
PARAGRAPH = " ".join(SENTENCES)


@pytest.fixture(scope="module")
def model(trained):
    return seqmill.load(trained["out"])


@pytest.fixture(scope="module")
def loaded(trained):
    return load_model([trained["out"]])


def with_survey(trained, folder, **survey):
    """Copy the trained model, with another record of its sources."""
    copy = shutil.copytree(Path(trained["out"], "model"), folder / "copy")
    config = json.loads((copy / "config.json").read_text())
    config["settings"]["sources"] = survey
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize(
    "options",
    [{"nbest": 3}, {"nbest": 2, "sample": True, "temperature": 2.0}, {"length_penalty": 0.5}],
)
def test_a_paragraph_gives_what_its_sentences_give(model, loaded, any_bytes, options):
    by_sentence = model.search(SENTENCES, alignment=True, **options)
    (joined,) = model.search([PARAGRAPH], alignment=True, **options)
    lengths = list(map(len, loaded.task.tokenizer.encode(SENTENCES)))
    assert len(joined) == options.get("nbest", 1)
    for whole, *parts in zip(joined, *by_sentence, strict=True):
        assert whole.text.split() == " ".join(part.text for part in parts).split()
        assert whole.tokens == [token for part in parts for token in part.tokens]
        assert whole.alignment == [
            sum(lengths[:n]) + place for n, part in enumerate(parts) for place in part.alignment
        ]
        assert len(whole.log_probs) == len(whole.tokens) + 1
        assert_close(sum(whole.log_probs), sum(sum(part.log_probs) for part in parts), 1e-4)
    best = joined[0]
    length = len(best.log_probs) ** options.get("length_penalty", 1)
    assert_close(best.score, sum(best.log_probs) / length)
    if "sample" not in options:
        assert joined == sorted(joined, key=lambda hypothesis: -hypothesis.score)


def test_an_older_mask_predict_model_splits_on_request():
    model = seqmill.load(STORED / "mask_predict/run")
    assert "give --split" in model.search([PARAGRAPH])[0][0].notes[0]
    parts = [best for (best,) in model.search(SENTENCES, history=True)]
    ((whole,),) = model.search([PARAGRAPH], history=True, split=True)
    assert whole.tokens == whole.history[-1] == [token for x in parts for token in x.tokens]
    assert_close(whole.score, np.mean(whole.log_probs))
    assert whole.steps == max(part.steps for part in parts)


def test_ctranslate2_splits_too(trained):
    pytest.importorskip("ctranslate2")
    model = seqmill.load(trained["out"], engine="ctranslate2")
    assert model.generate([PARAGRAPH]) == [" ".join(model.generate(SENTENCES))]


def test_line_breaks_are_kept_and_no_split_decides(model, trained, cli, tmp_path):
    first, second = model.generate(["one two", "six"])
    assert model.generate(["one two\r\n\n  six\n"]) == [f"{first}\r\n\n  {second}\n"]
    source = write_lines(tmp_path / "in", ["one two", "six"])
    command = ["generate", trained["out"], "--input", source, "--document=block"]
    assert cli(*command).out == f"{first}\n{second}\n\n"
    assert len(cli(*command, "--no-split").out.splitlines()) == 2


def test_only_formats_of_lines_flatten_a_generated_line_break(trained, cli, tmp_path, monkeypatch):
    text = "a\nb\r\nc\u2028d"
    monkeypatch.setattr(JsonTokenizer, "decode", lambda *_: text)
    command = ["generate", trained["out"], "--input", write_lines(tmp_path / "in", ["one"])]
    assert seqmill.load(trained["out"]).generate(["one"]) == [text]
    assert json.loads(cli(*command, "--format=jsonl").out)["hypotheses"][0]["text"] == text
    assert cli(*command).out == "a b c d\n"


def test_a_prefix_begins_the_first_sentence(model):
    (first,) = model.generate(SENTENCES[:1], prefixes=["acht"])
    expected = " ".join([first, *model.generate(SENTENCES[1:])])
    assert model.generate([PARAGRAPH], prefixes=["acht"]) == [expected]
    for prefix, message in (("acht. null", "within the first"), ("acht " * 50, "the prefix has")):
        with pytest.raises(seqmill.InputError, match=message):
            model.generate([PARAGRAPH], prefixes=[prefix])


def test_a_sentence_past_the_limit_is_divided_and_none_of_it_is_lost(model, capsys):
    clauses = ["one two three four five six seven,"] * 8
    assert model.generate([" ".join(clauses)]) == [" ".join(model.generate(clauses))]
    assert "1 line had a sentence so long" in capsys.readouterr().err
    with pytest.raises(seqmill.InputError, match="a stretch without spaces has"):
        model.generate(["😷" * 50])


def test_a_line_that_does_not_fit_fails_alone(model, trained, cli, tmp_path):
    lines = ["one", "two " * 50, "", "six"]
    expected = model.generate(["one", "", "", "six"])
    source = write_lines(tmp_path / "in", lines)
    shown = cli("generate", trained["out"], "--input", source, "--no-split")
    assert (shown.status, shown.out.splitlines()) == (2, expected)
    assert re.search(r"in:2: the source has 51 tokens, .* limit is 39; .*--split", shown.err)
    with pytest.raises(LinesError, match="line 2: the source has 51") as raised:
        model.generate(lines, split=False)
    error = pickle.loads(pickle.dumps(raised.value))  # This is how it leaves a worker process.
    assert error.answers == [expected[0], None, "", expected[3]] and list(error.errors) == [1]


def test_a_model_of_cut_sources_cuts_and_counts_once(trained, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("seqmill.core.predictor._LINES_PER_BLOCK", 2)
    folder = with_survey(trained, tmp_path, cut=True)
    words = ["one", "two", "six"] * 20
    source = write_lines(tmp_path / "in", [" ".join(words)] * 5)
    shown = cli("generate", folder, "--input", source, "--beam=1")
    assert shown.status == 0 and shown.err.count("was cut") == 1
    assert re.search(r"5 lines had a source that was cut.*lines 1, 2, 3 and 2 more", shown.err)
    assert (
        shown.out.splitlines() == seqmill.load(folder).generate([" ".join(words[:39])], beam=1) * 5
    )


def test_a_reference_is_scored_whole_or_not_at_all(model):
    references = ["eins " * 38 + "eins", "eins " * 39 + "eins", "zwei"]
    with pytest.raises(LinesError, match="line 2: the reference has 40 tokens") as raised:
        model.score(["one"] * 3, references)
    fits, failed, last = raised.value.answers
    assert len(fits.log_probs) == 40 and failed is None
    assert_close(last.log_probs, model.score(["one"], ["zwei"])[0].log_probs, 1e-4)


def test_evaluate_scores_what_generate_gives(model, tmp_path):
    pairs = [
        (f"{a}. {b}.", f"{x} {y}") for (a, x), (b, y) in np.reshape(number_pairs(8, 3), (4, 2, 2))
    ]
    sources, references = zip(*pairs, strict=True)
    metrics = model.evaluate(write_pairs(tmp_path, "valid", pairs) | {"valid.beam": 5})
    for split, agrees in ((None, True), (False, False)):
        chrf = sacrebleu.corpus_chrf(model.generate(sources, split=split), [references]).score
        assert (metrics["chrf"] == pytest.approx(chrf)) == agrees


def survey(loaded, texts, prefix="", origin=None, targets=None):
    tokenizer = loaded.task.tokenizer
    column = Sequences.of(tokenizer.encode([prefix + text for text in texts]))
    second = Sequences.of(tokenizer.encode(targets)) if targets else column
    pairs = Pairs([column, second], np.arange(len(texts)), [PairTemplate(2, 2, prefix)])
    settings = origin and loaded.task.stored.model_copy(update={"sources": origin})
    return survey_sources(pairs, tokenizer, False, settings)


def test_the_survey_tells_sentences_from_paragraphs(loaded):
    german = "Er ist am 3. Mai z. B. mit Dr. Müller in der Stadt."
    found = survey(loaded, [german] * 9 + [f"{german} {german}"], prefix="Do this. Now: ")
    assert (found.single_sentences, found.language, found.has_leads) == (True, "de", False)
    assert survey(loaded, ["<2de> 你好。", "to French: 好。"] * 5).has_leads
    assert not survey(loaded, ["你好。再见。"] * 4).single_sentences
    assert not survey(loaded, ["A list\nof lines"] * 4).single_sentences
    assert not survey(loaded, [german] * 9 + [f"{german} " * 6]).single_sentences


def test_only_a_model_whose_targets_follow_its_sources_splits(loaded):
    sources, translations = map(list, zip(*number_pairs(60, 3, longest=20), strict=True))
    labels = [("甲", "乙")[n % 2] for n in range(60)]
    for targets, splits in ((translations, True), (labels, False), (translations[::-1], False)):
        assert survey(loaded, sources, targets=targets).single_sentences == splits


def test_a_wrapped_sentence_is_translated_as_one(model):
    assert model.generate(["one two three\nfour five"]) == model.generate(
        ["one two three four five"]
    )


def test_generate_also_scores_without_the_pairs_that_were_trained_on(trained, cli, tmp_path):
    seen = number_pairs(4, 1)
    unseen = [
        (source, f"{target} null") for source, target in unseen_pairs(5, 9, number_pairs(3000, 1))
    ]

    def scores(pairs):
        files = write_pairs(tmp_path, "test", pairs).values()
        options = [x for pair in zip(("--input", "--reference"), files, strict=True) for x in pair]
        said = cli("generate", trained["out"], *options, "--metric", "chrf").err
        return re.findall(r"chrF.*", said), said

    (whole, without), said = scores(seen + unseen)
    assert whole != without and [without] == scores(unseen)[0] and "trained on 4 pairs" in said
    assert "trained on every one" in scores(seen)[1]


def test_a_fine_tuned_model_keeps_what_its_new_sources_do_not_contradict(loaded):
    mixed = ["It rains."] * 3 + ["It rains. We stay."] * 2
    assert not survey(loaded, mixed).single_sentences
    assert survey(loaded, mixed, origin=SourceSurvey(single_sentences=True)).single_sentences
    assert survey(loaded, mixed, origin=SourceSurvey(cut=True)).cut
    assert not survey(loaded, mixed[:3], origin=SourceSurvey(cut=True)).cut


@pytest.mark.parametrize(
    ("line", "survey", "expected"),
    [
        ("<2de> Go home. Stay.", {}, ["<2de> Go home.", "<2de> Stay."]),
        ("Note: Go home. Stay.", {}, ["Note: Go home.", "Stay."]),
        (
            "in German: Go home. Stay.",
            {"has_leads": True},
            ["in German: Go home.", "in German: Stay."],
        ),
        ("สวัสดี ลาก่อน", {}, ["สวัสดี", "ลาก่อน"]),
        ("สวัสดี ลาก่อน", {"single_sentences": True, "usual_length": 60}, ["สวัสดี ลาก่อน"]),
    ],
)
def test_each_sentence_gets_the_prefix_and_the_lines_tag(loaded, line, survey, expected):
    reader = PassageReader(loaded.task.tokenizer, "do ", 99, SourceSurvey(**survey), None, True)
    (passage,) = reader.read([Prompt(1, line)])
    assert [source.text for source in passage.sources] == [f"do {text}" for text in expected]
    assert passage.spans[0].start == 0


def test_binarised_sentences_keep_their_special_tokens():
    dictionary = Dictionary(["<s>", "<pad>", "</s>", "<unk>", "a", "."], None)
    reader = PassageReader(dictionary, "", 9, SourceSurvey(), "en", True)
    (passage,) = reader.read([Prompt(1, Pieces("<s> a"))])
    assert passage.sources[0].ids == [0, 4]


@pytest.mark.parametrize(
    ("pieces", "position", "expected"),
    [("in Ro@@ me .", 2, ["Ro@@", "me"]), ("▁in ▁Ro me .", 1, ["▁Ro", "me"]), ("in <unk>", 1, [])],
)
def test_an_unknown_token_copies_a_whole_word(pieces, position, expected):
    dictionary = Dictionary(["<s>", "<pad>", "</s>", "<unk>"], None)
    attention = torch.eye(len(pieces.split()))[position]
    assert copied_pieces(dictionary, pieces.split(), attention, "", {}) == expected


def test_unknown_words_are_replaced_by_default_and_the_rest_are_counted(cli, tmp_path):
    fixtures = Path(__file__).parents[1] / "interop/fairseq"
    data, folder = fixtures / "separate", tmp_path / "model"
    assert (
        cli("import", "fairseq", fixtures / "pre.pt", "--dict-dir", data, "--out", folder).status
        == 0
    )
    words = ["Łódź", "two", "北京"]
    ((best,),) = seqmill.load(folder).search([" ".join(words)], alignment=True)
    aligned = zip(best.tokens, best.alignment, strict=True)
    assert "<unk>" in best.tokens and not best.notes
    assert best.text.split() == [words[n] if token == "<unk>" else token for token, n in aligned]
    shown = cli("generate", folder, "--input", data, "--unknown-penalty=-9", "--max-length=9")
    left = sum("<unk>" in line for line in shown.out.splitlines())
    assert left and re.search(f"{left} lines? had an unknown token", shown.err)


@pytest.mark.parametrize(
    ("task", "call"),
    [
        ("seq2seq", lambda model: model.generate(["one"], max_length=3)),
        ("seq2seq", lambda model: model.generate(["one"], max_length=3, sample=True)),
        ("seq2seq", lambda model: model.score(["one"], ["eins"])),
        ("mask_predict", lambda model: model.generate(["one"])),
        ("causal_lm", lambda model: model.generate(["one"], max_length=3)),
        ("songnet", lambda model: model.generate(["_ _."])),
        ("maskgan", lambda model: model.generate(["one [MASK]"])),
        ("bert", lambda model: model.embed(["one"])),
        ("rerank", lambda model: model.rerank("one", ["eins"])),
    ],
)
def test_outputs_that_are_not_finite_are_errors(task, call):
    loaded = load_model([STORED / task / "run"])
    for parameter in loaded.predictor.models[0].parameters():
        parameter.data.fill_(torch.nan)
    with pytest.raises(seqmill.InputError, match="not finite"):
        call(seqmill.Model(loaded))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (b"one", "not bytes"),
        ([b"one"], r"lines\[0\] should be a string, not bytes"),
        (["one", float("nan")], r"lines\[1\] should be a string, not float"),
        ([["one"]], "not list"),
        (["\ud800"], "lone surrogate"),
        ({"source": ["one"]}, "not a mapping"),
        ({"one", "two"}, "not a set"),
        (np.array([["one"]]), "pass one column"),
        (pyarrow.table({"source": ["one"]}), "pass one column"),
        (None, "not NoneType"),
    ],
)
def test_what_is_not_a_list_of_texts_is_refused(model, lines, message):
    with pytest.raises(seqmill.InputError, match=message):
        model.generate(lines)


def test_columns_and_files_are_read_as_lists(model, tmp_path):
    lines = ["one two", "six"]
    column = pyarrow.table({"source": lines})["source"]
    with write_lines(tmp_path / "in", lines).open() as file:
        for given in (np.array(lines), column, file, dict(enumerate(lines)).values()):
            assert model.generate(given) == model.generate(lines)


def test_arguments_that_would_have_no_effect_are_refused(model):
    with pytest.raises(seqmill.InputError, match="for nbest, call search"):
        model.generate(["one"], nbest=2)
    with pytest.raises(seqmill.InputError, match="documents, not a mapping"):
        seqmill.load(STORED / "rerank/run").rerank("one", {"d1": "eins"})


def test_several_references_give_sacrebleus_scores(trained, cli, tmp_path):
    sources, exact = zip(*number_pairs(6, 8), strict=True)
    references = [[x if n % 2 == k else "größer 汉" for n, x in enumerate(exact)] for k in (0, 1)]
    command = ["generate", trained["out"], "--input", write_lines(tmp_path / "in", sources)]
    for number, lines in enumerate(references):
        command += ["--reference", write_lines(tmp_path / f"reference{number}", lines)]
    shown = cli(*command)
    bleu = sacrebleu.corpus_bleu(shown.out.splitlines(), references).score
    assert f"BLEU {bleu:.2f}  nrefs:2" in shown.err
    assert cli(*command, "--reference", write_lines(tmp_path / "short", ["a"])).status == 2
