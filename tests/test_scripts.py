"""Nine scripts, through everything that splits, normalises, counts or scores text."""

import html
import random
import unicodedata
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from support import ONE_UPDATE, job_for, rows, toy_recipe, write_lines, write_pairs

import seqmill
from seqmill.data.retrieval.bm25 import retrieve
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.data.tokenizers.vocabulary import load_tokenizer
from seqmill.data.tokenizers.words import split_text
from seqmill.decode.languages import guess_language
from seqmill.decode.sentences import Span, sentence_spans, shorter_spans, thai_phrases
from seqmill.metrics.text import METRICS, ROUGES, conventions_of
from seqmill.tasks.common.blanks import bracket_tokens
from seqmill.tasks.encoder.bert.words import WordStarts
from seqmill.tasks.seq2seq.evaluation import PairEvaluator
from seqmill.tasks.seq2seq.rewards import BUILT_IN_REWARDS, reward_named
from seqmill.tasks.songnet.measures import distinct
from seqmill.tools.check.command import _describe_stage
from seqmill.utils.scripts import lacks_word_spaces


def describe_data(recipe):
    return str(_describe_stage(job_for(recipe).stages.stage_runs[0]))


class Script(NamedTuple):
    words: str  # Eight words, which make a sentence.
    space: str
    stop: str
    bleu_tokenizer: str

    def sentence(self, words):
        return self.space.join(words) + self.stop


SCRIPTS = {
    "Chinese": Script("老师 昨天 学校 看见 熊猫 朋友 喜欢 音乐", "", "。", "zh"),
    "Japanese": Script("先生 が 学校 で パンダ を 毎日 見る", "", "。", "char"),
    "Korean": Script("선생님이 어제 학교에서 작은 고양이를 친구와 함께 보았다", " ", ".", "char"),
    "Thai": Script("ครู กิน ข้าว ที่ บ้าน กับ เพื่อน เสมอ", "", "", "char"),
    "Hindi": Script("शिक्षक ने कल किला और केला देखा था", " ", "।", "13a"),
    "Arabic": Script("رأى المعلم قطة صغيرة في المدرسة صباح أمس", " ", "؟", "13a"),
    "Amharic": Script("መምህሩ ትናንት ትምህርት ቤት ውስጥ ትንሽ ድመት አየ", " ", "።", "13a"),
    "Russian": Script("Мой брат вчера нашёл в парке старую карту", " ", ".", "13a"),
    "Greek": Script("Τι είδε χθες ο δάσκαλος στο μικρό σχολείο", " ", ";", "13a"),
}


def check_scores(script, words):
    """Scores equal those of the scorers themselves, given their tokenizer or the true words."""
    whole, part = script.sentence(words), script.sentence(words[:6])
    outputs, references = [whole, part], [whole, whole]
    bleu = sacrebleu.BLEU(tokenize=script.bleu_tokenizer)
    for name, scorer in (("bleu", bleu), ("chrf", sacrebleu.CHRF())):
        metric = METRICS[name](None)
        metric.add(outputs, references)
        expected = scorer.corpus_score(outputs, [references]).score
        assert 50 < metric.result().score == expected < 100
        assert metric.describe().endswith(str(scorer.get_signature()))
    rouge = METRICS["rouge"](None)
    rouge.add([part], [whole])
    by_spaces = RougeScorer(list(ROUGES), tokenizer=SimpleNamespace(tokenize=str.split))
    expected = by_spaces.score(" ".join(words), " ".join(words[:6]))
    assert rouge.result() == pytest.approx({name: 100 * expected[name].fmeasure for name in ROUGES})
    assert ("tok:unicode" if script.space else "tok:unicode+icu-") in rouge.describe()
    for name in BUILT_IN_REWARDS:
        reward = reward_named(name, conventions_of(references).bleu_tokenizer)
        assert 0.4 < reward(part, whole) < reward(whole, whole) == pytest.approx(1)


def check_splitting(script, words):
    sentence = script.sentence(words)
    text = (script.space or ("" if script.stop else " ")).join([sentence] * 3)
    spans = sentence_spans(text, guess_language(text))
    assert [s.of(text) for span in spans for s in thai_phrases(text, span)] == [sentence] * 3
    parts = shorter_spans(sentence, Span(0, len(sentence)), lambda xs: list(map(len, xs)), 1, 1)
    assert [part.of(sentence).removesuffix(script.stop) for part in parts] == words

    assert lacks_word_spaces([sentence]) == (not script.space)
    assert not lacks_word_spaces([" ".join(words)])
    tokens = split_text(sentence, "words" if script.space else "characters")
    assert len(tokens) > len(words)
    once, twice = (distinct([[tokens] * n])["distinct2_micro"] for n in (1, 2))
    assert twice == once / 2 > 0.4


def check_vocabularies(script, words, folder):
    listed = load_tokenizer(write_lines(folder / "vocab.txt", ["[UNK]", *words]))
    assert listed.pieces(listed.encode([" ".join(words)])[0]) == words

    sentence = script.sentence(words)
    for size in (260, 275):  # The first has only bytes, and in the second a token may span words.
        tokenizer = learn_tokenizer([sentence] * 2, size)
        (ids,) = tokenizer.encode([sentence])
        assert tokenizer.decode(ids) == sentence
        assert "\ufffd" not in bracket_tokens(tokenizer, ids, [1, 5])
        starts = np.flatnonzero(WordStarts(tokenizer, np.array(ids)).of(np.array(ids)))
        before_starts = {tokenizer.decode(ids[:start]).strip() for start in starts} - {sentence}
        before_words = {script.space.join(words[:n]) for n in range(9)} - {sentence}
        assert before_starts == before_words if size == 260 else before_starts <= before_words


def check_retrieval(script, words, folder):
    lines = [f"d{n}\t{script.sentence(words[n : n + 2])}" for n in range(0, 8, 2)]
    queries = {f"q{n}": unicodedata.normalize("NFD", words[n]) for n in (0, 2, 4)}
    ranking = retrieve(RecordFiles("doc", [write_lines(folder / "docs.tsv", lines)]), queries, 1)
    assert [list(found) for found in ranking.values()] == [["d0"], ["d2"], ["d4"]]


def pair_recipe(script, folder):
    draws = random.Random(0)
    sentences = [draws.choices(script.words.split(), k=draws.randint(2, 9)) for _ in range(126)]
    pairs = [(script.sentence(words), script.sentence(words[::-1])) for words in sentences]
    pairs[120] = pairs[120][0] + script.words[0], pairs[120][1] + script.words[0]
    recipe = toy_recipe(folder) | {"tokenizer.vocab_size": 290, "train.steps": 2}
    return recipe | write_pairs(folder, "train", pairs[:120]), pairs


def check_run(script, folder):
    recipe, pairs = pair_recipe(script, folder)
    recipe |= write_pairs(folder, "valid", pairs[120:122])
    model = seqmill.load(seqmill.train(recipe).path)
    page = (folder / "run/report.html").read_text()
    assert f'<dd dir="auto">{html.escape(pairs[120][1])}</dd>' in page and "\ufffd" not in page

    sources = [source for source, _ in pairs[:4]]
    options = {"sample": True, "max_length": 12}
    samples = model.generate(sources, **options)
    assert any(samples) and "\ufffd" not in "".join(samples)
    assert model.generate([unicodedata.normalize("NFD", x) for x in sources], **options) == samples

    description = describe_data(recipe | {"out": folder / "clean"})
    assert "misaligned from" not in description and "garbled" not in description
    sources, targets = map(list, zip(*pairs[:120], strict=True))
    targets[2] = targets[2].encode().decode("latin-1").replace("\x85", "")[:20] + "\ufffd"
    recipe |= write_pairs(folder, "train", list(zip(sources[:-1], targets[1:], strict=True)))
    description = describe_data(recipe | {"out": folder / "damaged"})
    assert "likely misaligned" in description
    assert "1 text garbled" in description and "1 text with U+FFFD" in description


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_works_everywhere(script, tmp_path):
    words = script.words.split()
    check_scores(script, words)
    check_splitting(script, words)
    check_vocabularies(script, words, tmp_path)
    check_retrieval(script, words, tmp_path)
    check_run(script, tmp_path)


def test_a_run_whose_score_changes_meaning_chooses_its_best_model_afresh(
    tmp_path, monkeypatch, capsys
):
    recipe, pairs = pair_recipe(SCRIPTS["Chinese"], tmp_path)
    recipe |= write_pairs(tmp_path, "valid", pairs[120:122])
    recipe |= {"valid.metric": "bleu", "valid.every": 1, "train.steps": 3}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("seqmill.training.stages.Stages.metric_variants", lambda _: [])
        earlier_release.setattr(PairEvaluator, "compute_metrics", lambda *_: {"bleu": 101})
        assert seqmill.train(recipe, ONE_UPDATE).metrics["bleu"] == 101
    seqmill.train(recipe, ONE_UPDATE)
    run = seqmill.train(recipe)
    assert run.metrics["bleu"] == max(row["bleu"] for row in rows(run.path, "valid")[1:])
    said = capsys.readouterr().err
    assert said.count("chooses its best model afresh") == 1 and "BLEU's tokenizer is zh" in said


def test_the_language_can_be_set_for_generate_and_for_evaluate(cli, trained, tmp_path):
    lines = write_lines(tmp_path / "lines", ["one two"])
    command = ("generate", trained["out"], "--input", lines, "--reference", lines, "--language")
    assert "|tok:zh|" in cli(*command, "zho_Hans").err
    refused = cli(*command, "en-zh")
    assert refused.status == 2 and "code of one language" in refused.err
    result = cli("evaluate", trained["out"], "valid.language=ja", "valid.metric=rougeLsum")
    assert "BLEU's tokenizer is char" in result.err and '"rougeLsum"' in result.out
    assert cli("evaluate", trained["out"], "valid.metric=rouge9").status == 2
