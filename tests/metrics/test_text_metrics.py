"""Corpus scores, against sacreBLEU's and rouge-score's own."""

import unicodedata

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
from sacrebleu.tokenizers.tokenizer_re import TokenizerRegexp
from support import text_scores

from seqmill.decode.text import join_subwords
from seqmill.metrics.text import METRICS, ROUGES
from seqmill.tasks.seq2seq.rewards import BUILT_IN_REWARDS, reward_named

OUTPUTS = ["die Feuerwehrleute löschen heute 🔥 .", "wir warten am Hauptbahnhof in 東京 .", "ja"]
FIRST = ["die Feuerwehrleute löschen morgen 🔥 .", "wir warten am Hauptbahnsteig in 東京 .", "ja"]
SECOND = ["die Leute löschen heute 🔥 .", "ihr wartet am Hauptbahnhof in Köln", "nein , nie"]


def cut(text, sign):
    pieces = [[word[n : n + 4] for n in range(0, len(word), 4)] for word in text.split()]
    if sign == "@@":
        return " ".join("@@ ".join(word) for word in pieces)
    return " ".join("▁" + " ".join(word) for word in pieces)


def line_by_line(name, *columns):
    metric = METRICS[name](None)
    for output, *references in zip(*columns, strict=True):
        metric.add([output], [references])
    return metric


@pytest.mark.parametrize(("name", "theirs"), [("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF)])
def test_several_references_give_sacrebleus_score_and_signature(name, theirs):
    scorer = theirs()
    expected = scorer.corpus_score(OUTPUTS, [FIRST, SECOND]).score
    described = line_by_line(name, OUTPUTS, FIRST, SECOND).describe()
    assert described.endswith(f" {expected:.2f}  {scorer.get_signature()}")
    assert "nrefs:2" in described


def test_rouge_takes_the_best_reference_of_each_line():
    """English keeps `rouge-score`'s own words, even those with an accent."""
    outputs = ["The cafés are closing.\nTwo boats were lost.", "A naïve_user is running", ""]
    first = ["Two boats sank.\nThe café closed.", "The naive user runs", "Nothing"]
    second = ["The boats of the town were lost.", "A naïve user is walking", "..."]
    scorer = RougeScorer(list(ROUGES), use_stemmer=True)
    metric = line_by_line(
        "rouge", *([t.replace("\n", " ") for t in c] for c in (outputs, first, second))
    )
    for name, found in metric.result().items():
        best = [
            max(scorer.score(reference, output)[name].fmeasure for reference in references)
            for output, *references in zip(outputs, first, second, strict=True)
        ]
        assert found == pytest.approx(100 * sum(best) / len(best))
    assert metric.result()["rougeLsum"] > metric.result()["rougeL"]
    assert metric.describe().endswith("tok:rouge-score")


@pytest.mark.parametrize(("name", "theirs"), [("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF)])
def test_blocks_add_up_to_sacrebleus_score_and_leave_no_line_behind(name, theirs, monkeypatch):
    """This covers chrF's two private calls, and the clearing of the tokenizers' caches."""
    monkeypatch.setattr("seqmill.metrics.text.DECIDING_LINES", 2)
    metric = METRICS[name](None)
    Tokenizer13a.__call__.cache_clear()
    TokenizerRegexp.__call__.cache_clear()
    for output, references in zip(OUTPUTS, [(FIRST[0], SECOND[0]), *FIRST[1:]], strict=True):
        metric.add([output], [references])
    described = metric.describe()
    assert not Tokenizer13a.__call__.cache_info().currsize
    assert not TokenizerRegexp.__call__.cache_info().currsize
    scorer = theirs()
    expected = scorer.corpus_score(OUTPUTS, [FIRST, [SECOND[0], None, None]]).score
    assert metric.result().score == expected
    assert described.endswith(str(scorer.get_signature())) and "nrefs:var" in described


@pytest.mark.parametrize(
    ("references", "language", "tokenizer"),
    [
        (["OK", "我在 Google 工作。"], None, "zh"),
        (["The word 猫 means a cat."], None, "13a"),
        (["ሰላም፡ለዓለም፡ሁሉ፡ይሁን።"], None, "intl"),
        (["我在工作。"], "en", "13a"),
        (["東京大学"], "jpn_Jpan", "char"),
        (["OK"], "zh-TW", "zh"),
    ],
)
def test_the_references_or_the_language_choose_the_tokenizer(references, language, tokenizer):
    metric = METRICS["bleu"](language)
    metric.add(["อื่น"] * len(references), references)
    assert f"|tok:{tokenizer}|" in metric.describe()


def test_references_that_were_saved_decomposed_give_the_composed_ones_scores():
    decomposed = [unicodedata.normalize("NFD", text) for text in FIRST]
    for name in METRICS:
        expected = line_by_line(name, OUTPUTS, FIRST).describe()
        assert line_by_line(name, OUTPUTS, decomposed).describe().startswith(f"{expected}  (acc")


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        ("▁5 ▁ <0xE2> <0x82> <0xAC> ▁each", "5 € each"),
        ("<0xE7> <0x8C> <0xAB>", "猫"),
        ("▁a <0x20> b ▁x<0x41>", "a b x<0x41>"),
        ("no marks here", "no marks here"),
    ],
)
def test_sentencepieces_bytes_are_joined_into_characters(pieces, text):
    assert join_subwords(pieces, "sentencepiece") == text


@pytest.mark.parametrize("sign", ["@@", "▁"])
@pytest.mark.parametrize("references_are_cut", [True, False])
def test_subwords_are_scored_as_words(sign, references_are_cut):
    outputs = [cut(text, sign) for text in OUTPUTS]
    references = [cut(text, sign) for text in FIRST] if references_are_cut else FIRST
    for name in ("bleu", "chrf", "rouge"):
        on_words = line_by_line(name, OUTPUTS, FIRST).describe()
        on_pieces = line_by_line(name, outputs, references).describe()
        assert on_pieces == f"{on_words}  (subwords joined at {sign})"
    for reward in map(reward_named, BUILT_IN_REWARDS):
        assert reward(outputs[0], references[0]) == reward(OUTPUTS[0], FIRST[0])
    on_tokens = sacrebleu.BLEU(tokenize="none", smooth_method="none", force=True)
    expected = on_tokens.corpus_score(outputs, [references]).score
    assert line_by_line("token-bleu", outputs, references).result().score == expected


@pytest.mark.parametrize(
    "lines",
    [
        ["@@ -1,3 +1,4 @@ def größe ( x ) :"],
        ["SELECT @@ROWCOUNT , @@ERROR FROM t", "write a@@ b for a@@b here"],
        ["die Last ist ▁▂▃▅▇ hoch", "der Strich ▁ ist tief"],
        ["toll@@ das ist schön", *FIRST * 10],
    ],
)
def test_ordinary_text_that_holds_a_marks_sign_is_scored_as_it_stands(lines):
    outputs = [f"{line} zu viel" for line in lines]
    expected = sacrebleu.BLEU(force=True).corpus_score(outputs, [lines]).score
    assert text_scores(outputs, lines)["bleu"] == expected
