"""A table's column of targets may hold a list of references, of any length in each row."""

import json
from itertools import zip_longest

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from support import assert_same_run, number_pairs, write_lines

import seqmill


def write_rows(path, rows):
    return str(write_lines(path, (json.dumps({"source": a, "target": b}) for a, b in rows)))


def with_references(pairs):
    """Give each pair one to three references, of which the true one comes last."""
    return [(a, [f"so {b}", b[:9], b][-1 - n % 3 :]) for n, (a, b) in enumerate(pairs)]


def test_evaluate_and_generate_score_against_every_reference(trained, cli, tmp_path):
    rows = with_references([x for x in number_pairs(60, 6) if x[0].count(" ") > 5])
    table = write_rows(tmp_path / "test.jsonl", rows)
    model = seqmill.load(trained["out"])
    outputs = model.generate([source for source, _ in rows], beam=1)
    references = [texts for _, texts in rows]
    streams = list(zip_longest(*references))
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    rouges = [x["rougeL"].fmeasure for x in map(scorer.score_multi, references, outputs)]
    expected = {
        "bleu": sacrebleu.corpus_bleu(outputs, streams).score,
        "chrf": sacrebleu.corpus_chrf(outputs, streams).score,
        "rougeL": 100 * sum(rouges) / len(rouges),
    }
    metrics = model.evaluate({"data.valid": table, "valid.metric": "rougeL"})
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    firsts = write_rows(tmp_path / "firsts.jsonl", [(source, texts[0]) for source, texts in rows])
    alone = model.evaluate({"data.valid": firsts})
    assert alone["loss"] == metrics["loss"] and alone["bleu"] < metrics["bleu"]

    options = ["--input", table, "--reference", table, "--beam", 1, "--format", "jsonl"]
    result = cli("generate", trained["out"], *options)
    assert f"BLEU {expected['bleu']:.2f}  nrefs:var" in result.err
    assert f"chrF {expected['chrf']:.2f}" in result.err
    assert json.loads(result.out.splitlines()[2])["references"] == references[2]


def test_training_learns_each_reference_as_a_pair(recipe, tmp_path):
    del recipe["data.train.source"], recipe["data.train.target"]
    rows = with_references(number_pairs(30, 1))
    spread = [(source, text) for source, texts in rows for text in texts]
    runs = [
        seqmill.train(recipe, {"data.train": write_rows(out.with_suffix(".jsonl"), x), "out": out})
        for out, x in ((tmp_path / "lists", rows), (tmp_path / "spread", spread))
    ]
    assert_same_run(*(run.path for run in runs))


def test_a_row_is_held_out_with_all_of_its_references(trained, tmp_path):
    long_pairs = dict(x for x in number_pairs(300, 8) if x[0].count(" ") > 5)
    rows = [(source, ["ganz falsch", target]) for source, target in long_pairs.items()]
    settings = {"task": "seq2seq", "model.init": trained["out"], "out": tmp_path / "run"}
    settings |= {"data.train": write_rows(tmp_path / "a.jsonl", rows), "log.tensorboard": False}
    run = seqmill.train(settings, {"train.steps": 1, "optim.lr": 1e-9})
    assert run.metrics["chrf"] > 60  # Against the first references alone it is below 20.
