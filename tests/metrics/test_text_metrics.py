"""Corpus scores, against sacreBLEU's and rouge-score's own."""

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from seqmill.metrics.text import METRICS, ROUGES, text_scores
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
    metric = METRICS[name]()
    for line in zip(*columns, strict=True):
        metric.add(*([text] for text in line))
    return metric


@pytest.mark.parametrize(("name", "theirs"), [("bleu", sacrebleu.BLEU), ("chrf", sacrebleu.CHRF)])
def test_several_references_give_sacrebleus_score_and_signature(name, theirs):
    scorer = theirs()
    expected = scorer.corpus_score(OUTPUTS, [FIRST, SECOND]).score
    described = line_by_line(name, OUTPUTS, FIRST, SECOND).describe()
    assert described.endswith(f" {expected:.2f}  {scorer.get_signature()}")
    assert "nrefs:2" in described


def test_rouge_takes_the_best_reference_of_each_line():
    scorer = RougeScorer(list(ROUGES), use_stemmer=True)
    for name, found in line_by_line("rouge", OUTPUTS, FIRST, SECOND).result().items():
        best = [
            max(scorer.score(reference, output)[name].fmeasure for reference in references)
            for output, *references in zip(OUTPUTS, FIRST, SECOND, strict=True)
        ]
        assert found == pytest.approx(100 * sum(best) / len(best))


@pytest.mark.parametrize("sign", ["@@", "▁"])
@pytest.mark.parametrize("references_are_cut", [True, False])
def test_subwords_are_scored_as_words(sign, references_are_cut):
    outputs = [cut(text, sign) for text in OUTPUTS]
    references = [cut(text, sign) for text in FIRST] if references_are_cut else FIRST
    for name in ("bleu", "chrf", "rouge"):
        on_words = line_by_line(name, OUTPUTS, FIRST).describe()
        on_pieces = line_by_line(name, outputs, references).describe()
        assert on_pieces == f"{on_words}  (subwords joined at {sign})"
    for name, reward in BUILT_IN_REWARDS.items():
        assert reward_named(name)(outputs[0], references[0]) == reward(OUTPUTS[0], FIRST[0])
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
