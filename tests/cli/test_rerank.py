"""`seqmill rerank`, against transformers and pytrec_eval."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import pytrec_eval
import transformers as hf
from stock import write_stock
from support import assert_close, hub_folder, job_for, retrieval_recipe, write_lines

import seqmill
from seqmill.data.retrieval import bm25
from seqmill.data.retrieval.qrels import read_qrels
from seqmill.data.retrieval.records import RecordFiles
from seqmill.data.tables.columns import ReadOptions
from seqmill.metrics.ranking import per_query
from seqmill.models.cross_encoder import CrossEncoder
from seqmill.tasks.encoder.rerank.predictor import RerankPredictor

THEIRS = {
    "ndcg@20": "ndcg_cut_20",
    "map": "map",
    "mrr": "recip_rank",
    "p@10": "P_10",
    "recall@20": "recall_20",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seqmill.train(retrieval_recipe(tmp_path_factory.mktemp("ranker"))).path


@pytest.fixture
def rerank(model, cli, tmp_path):
    """From the lines of the files to the printed metrics, the written lines and the messages."""

    def run(queries, docs, candidates, qrels, *options):
        files = {"queries": queries, "docs": docs, "run": candidates, "qrels": qrels}
        names = [f"--{name}={write_lines(tmp_path / name, lines)}" for name, lines in files.items()]
        result = cli("rerank", model, *names, "--output", tmp_path / "out", *options)
        if result.status:
            return None, None, result.err
        return json.loads(result.out), (tmp_path / "out").read_text().splitlines(), result.err

    return run


def trec_eval(written, qrels):
    """With every judged query counted."""
    judged = pytrec_eval.parse_qrel(qrels)
    each = pytrec_eval.RelevanceEvaluator(judged, set(THEIRS.values())).evaluate(
        pytrec_eval.parse_run(written)
    )
    return {
        ours: sum(x[theirs] for x in each.values()) / len(judged) for ours, theirs in THEIRS.items()
    }


def own(metrics, prefix=""):
    return pytest.approx({name: metrics[prefix + name] for name in THEIRS})


@pytest.mark.parametrize("seed", range(3))
def test_the_printed_metrics_are_trec_evals_on_the_written_run(rerank, seed):
    rng, words = np.random.default_rng(seed), ["eins", "zwei", "drei"]
    docs = [f"{n}\t{' '.join(rng.choice(words, 2))}" for n in range(40)]  # Many will tie.
    run = [f"{q} Q0 {n} 0 {rng.integers(5)} x" for q in range(6) for n in rng.permutation(40)[:30]]
    qrels = [f"{q} 0 {n} {rng.integers(4)}" for q in range(7) for n in rng.permutation(40)[:8]]
    metrics, written, _ = rerank([f"{q}\t{words[q % 3]}" for q in range(7)], docs, run, qrels)
    assert trec_eval(written, qrels) == own(metrics) and len(written) == len(run)
    assert trec_eval(run, qrels) == own(metrics, "first_stage_")


@pytest.mark.parametrize("relevant", ["9", "10", "a"])
def test_ties_are_written_in_trec_evals_order(rerank, monkeypatch, relevant):
    monkeypatch.setattr(RerankPredictor, "score_batch", lambda self, _, ids: [1.0] * len(ids))
    names, qrels = ["9", "10", "a"], [f"q 0 {relevant} 1"]
    files = ["q\tone"], [f"{x}\teins" for x in names], [f"q {x}" for x in names], qrels
    metrics, written, _ = rerank(*files)
    assert [line.split()[2:4] for line in written] == [["a", "1"], ["9", "2"], ["10", "3"]]
    assert trec_eval(written, qrels) == own(metrics)
    assert rerank(*files, "--metric", "mrr@2")[0]["mrr@2"] == {"a": 1, "9": 0.5, "10": 0}[relevant]


def test_ids_are_text(rerank):
    names = ["007", "7", "1e5", "NA", "x" * 64, "ü"]
    texts = [f"{name}\t{'eins ' * n}" for n, name in enumerate(names, 1)]
    _, written, _ = rerank(texts, texts, [f"{a} {b}" for a in names for b in names], ["007 0 7 1"])
    assert sorted(line.split()[:3:2] for line in written) == sorted(
        [a, b] for a in names for b in names
    )
    for qrels in (["7 0 7 1"], ["007 0 007 1"]):
        assert "ids are compared as text" in rerank(texts, texts, ["007 7"], qrels)[2]


def test_a_judged_query_that_the_run_lacks_counts_as_zero_and_is_named(rerank):
    metrics, _, said = rerank(["a\tone", "b\ttwo"], ["d\teins"], ["a d"], ["a 0 d 1", "b 0 d 1"])
    assert metrics["map"] == 0.5 and "have no candidate, and count as 0: b" in said


def test_queries_can_be_chosen_by_any_list_and_those_without_a_match_are_named(
    model, cli, tmp_path
):
    queries = write_lines(tmp_path / "queries", ["a\teins zwei", "b\tnothing here", "c\tzwei drei"])
    files = ["--queries", queries, "--docs", write_lines(tmp_path / "one", ["d\teins"])]
    files += ["--docs", write_lines(tmp_path / "two", ["e\tzwei"])]
    for lines in (
        ["a", "b"],
        ["a\teins zwei", "b\tx y"],
        ["query-id\tcorpus-id\tscore", "a\td\t1", "b\td\t1"],
    ):
        result = cli("rerank", model, *files, "--run", write_lines(tmp_path / "list", lines))
        assert sorted(x.split()[:3:2] for x in result.out.splitlines()) == [["a", "d"], ["a", "e"]]
        assert "have no candidate: b" in result.err


def test_the_ideal_ranking_comes_from_the_judgements(rerank):
    metrics, _, _ = rerank(["q\tone"], ["a\teins"], ["q a"], ["q 0 a 1", "q 0 b 1"])
    assert metrics["ndcg@20"] == pytest.approx(1 / (1 + 1 / np.log2(3)))


def test_judgements_are_the_same_in_each_form(tmp_path):
    forms = [
        ["1 0 a 2", "1 0 b 0"],
        ["1\ta\t2", "1\tb\t0"],
        ["query-id\tcorpus-id\tscore", "1\ta\t2", "1\tb\t0"],
    ]
    for lines in forms:
        assert read_qrels([write_lines(tmp_path / "qrels", lines)], ReadOptions()) == {
            "1": {"a": 2, "b": 0}
        }


def test_large_scores_stay_distinct_in_half_precision(rerank, model, monkeypatch):
    """A sigmoid would make all of 8, 9 and 10 equal to 1, and bf16 cannot tell 1,008 from 1,009."""
    apply_head = CrossEncoder.apply_head

    def fixed(self, states, batch, memory):
        self.heads["score"].weight.zero_()[0, 0] = 8
        self.heads["score"].bias.fill_(offset)
        self._activation = lambda x: (
            (batch.layout.bounds.diff()[:, None] - 4).to(x.dtype).expand_as(x) / 8
        )
        return apply_head(self, states, batch, memory)

    monkeypatch.setattr(CrossEncoder, "apply_head", fixed)
    docs = [f"{n}\t{' '.join(['eins'] * n)}" for n in (8, 9, 10)]
    for offset in (0, 1000):
        found = rerank(
            ["q\tzwei"], docs, ["q 8", "q 9", "q 10"], ["q 0 8 1"], "--precision", "bf16"
        )
        assert [float(line.split()[4]) - offset for line in found[1]] == [10, 9, 8]


def test_bm25_gives_cranfields_known_figures(real_data):
    folder = real_data / "cranfield"
    queries = RecordFiles("query", [folder / "queries.tsv"]).texts()
    ranking = bm25.retrieve(RecordFiles("doc", [folder / "docs.tsv"]), queries, 1000)
    qrels = read_qrels([folder / "qrels.txt"], ReadOptions())
    figures = [per_query(name, ranking, qrels).mean() for name in ("map", "p@10")]
    assert figures == pytest.approx([0.269, 0.216], rel=4e-3)  # They are known to three places.


def assert_scores_are_transformers(location, query, documents):
    stock = hf.AutoModelForSequenceClassification.from_pretrained(location)
    tokenizer = hf.AutoTokenizer.from_pretrained(location)
    inputs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    logits = stock(**inputs).logits.detach()
    expected = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
    ours = [score for _, score in sorted(seqmill.load(location).rerank(query, documents))]
    assert_close(ours, expected, 1e-4)  # One logit is a sum of terms that largely cancel.


def test_a_real_cross_encoders_scores_are_transformers(real_data):
    folder = hub_folder("cross-encoder/ms-marco-MiniLM-L6-v2")
    query, *_ = RecordFiles("query", [real_data / "cranfield/queries.tsv"]).texts().values()
    documents = RecordFiles("doc", [real_data / "cranfield/docs.tsv"]).texts(
        {"184", "29", "471", "12"}
    )
    assert_scores_are_transformers(folder, query, list(documents.values()))


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        *((name, labels) for name in ("bert", "electra") for labels in (None, 1, 2, 3)),
        *((name, 1) for name in ("roberta", "distilbert")),
    ],
)
def test_any_encoder_trains_and_exports_with_or_without_its_head(name, labels, tmp_path, cli):
    write_stock(name, folder := tmp_path / "stock")
    texts = "one two.", ["eins zwei drei vier.", "neun"]
    if labels:
        stock = hf.AutoModelForSequenceClassification.from_pretrained(
            folder, num_labels=labels, initializer_range=0.3
        )
        stock.save_pretrained(folder)
    if labels in (1, 2):
        assert_scores_are_transformers(folder, *texts)
    else:
        with pytest.raises(seqmill.InputError, match="no whole head that scores"):
            seqmill.load(folder).rerank(*texts)
    recipe = {k: x for k, x in retrieval_recipe(tmp_path).items() if not k.startswith("model.")}
    recipe |= {"model.init": folder, "train.steps": 2, "data.max_length": 40}
    runs = [
        seqmill.train(recipe, {"out": tmp_path / x, "model.head": "plain" if labels else x})
        for x in ("plain", "drmm")
    ]
    result = cli("export", runs[0].path, "--to", "transformers", "--out", tmp_path / "out")
    assert result.status == 0, result.err
    assert_scores_are_transformers(tmp_path / "out", *texts)
    same = seqmill.load(runs[1].path).rerank(*texts) == seqmill.load(tmp_path / "out").rerank(
        *texts
    )
    assert same == bool(labels)


def test_the_rest_of_the_first_stage_follows_the_candidates(rerank, model, tmp_path):
    docs = [f"d{n}\t{'eins ' * n}" for n in range(30)]
    run = [f"q Q0 d{n} {n + 1} {1e9 - 100 * n} x" for n in range(30)]
    qrels = ["q 0 d1 1", "q 0 d14 2"]
    metrics, written, _ = rerank(["q\tfünf eins"], docs, run, qrels, "--depth", 10)
    assert [line.split()[2] for line in written[10:]] == [f"d{n}" for n in range(10, 30)]
    assert trec_eval(written, qrels) == own(metrics) and metrics["recall@20"] == 1
    assert trec_eval(run, qrels) == own(metrics, "first_stage_")
    files = {f"data.{name}": tmp_path / name for name in ("queries", "docs", "qrels")}
    files |= {"data.valid": tmp_path / "run", "valid.depth": 10}
    assert seqmill.load(model).evaluate(files) == pytest.approx(metrics)
    by_bm25, written, _ = rerank(["q\tfünf eins"], docs, ["q"], qrels, "--depth", 2)
    assert len(written) == 29 and by_bm25["recall@20"] == 0.5


def test_ranks_break_ties_in_a_first_stage(rerank):
    ranks = {"c": 3, "z": 4, "b": 1, "a": 2}
    run = [f"q Q0 {name} {rank} 1.0 x" for name, rank in ranks.items()]
    docs = [f"{name}\t{'eins ' * rank}" for name, rank in ranks.items()]
    metrics, written, said = rerank(["q\tfünf"], docs, run, ["q 0 b 1"], "--depth", 1)
    assert [line.split()[2] for line in written] == ["b", "a", "c", "z"]
    assert metrics["first_stage_mrr"] == 1 and "warning" not in said


def test_bm25_drops_only_the_document_that_is_the_query(tmp_path):
    docs = [
        {"_id": "a", "title": "Zölle", "text": "Zölle schaden"},
        {"_id": "b", "title": "", "text": "hohe Zölle nützen"},
        {"_id": "c", "title": "", "text": "Zölle schaden"},
    ]
    path = write_lines(tmp_path / "docs.jsonl", map(json.dumps, docs))
    queries = {"a": "zölle  schaden", "b": "Zölle nützen", "c": "Zölle schaden"}
    ranking = bm25.retrieve(RecordFiles("doc", [path]), queries, 2)
    assert {query: set(found) for query, found in ranking.items()} == {
        "a": {"b", "c"},
        "b": {"a", "b"},
        "c": {"a", "b"},
    }


def test_a_damaged_run_of_bm25s_is_retrieved_again(tmp_path):
    recipe = retrieval_recipe(tmp_path) | {"data.train": None, "data.valid": None}
    write_lines(tmp_path / "queries", [f"q{n}\teins zwei {n}" for n in range(20)])
    expected = job_for(recipe).identity.data
    runs = list(tmp_path.glob("cache/bm25-*/run"))
    assert runs
    for path in runs:
        path.write_text(path.read_text().replace("-0 ", "-4 "))
    assert job_for(recipe).identity.data == expected


@pytest.mark.parametrize(
    ("settings", "scores"),
    [
        ({"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}, False),
        ({"id2label": {0: "toxicity"}}, False),
        ({"num_labels": 2, "finetuning_task": "sst2"}, False),
        ({"id2label": {0: "relevant", 1: "irrelevant"}}, False),
        ({"id2label": {0: "Not relevant", 1: "Relevant"}}, True),
    ],
)
def test_a_classifier_of_anything_but_relevance_is_refused(settings, scores, tmp_path):
    config = write_stock("bert", folder := tmp_path / "stock")[0].config
    config.update(settings)
    hf.BertForSequenceClassification(config).save_pretrained(folder)
    for task in (None, "rerank"):
        with nullcontext() if scores else pytest.raises(seqmill.InputError, match="no whole head"):
            seqmill.load(folder, task=task).rerank("one", ["eins"])


@pytest.mark.parametrize("lost", ["classifier.bias", "bert.pooler.dense.weight"])
def test_a_cross_encoder_without_all_of_its_head_is_refused(lost, tmp_path, cli):
    config = write_stock("bert", folder := tmp_path / "stock")[0].config
    stock = hf.BertForSequenceClassification(config)
    stock.save_pretrained(
        folder, state_dict={name: x for name, x in stock.state_dict().items() if name != lost}
    )
    with pytest.raises(seqmill.InputError, match="no whole head"):
        seqmill.load(folder).rerank("one", ["eins"])
    assert cli("export", folder, "--to", "transformers", "--out", tmp_path / "out").status == 2


def test_negative_grades_are_not_relevant(rerank):
    run = ["a Q0 x 1 2 t", "a Q0 y 2 1 t", "b Q0 x 1 2 t", "b Q0 y 2 1 t"]
    files = ["a\tone", "b\ttwo"], ["x\teins", "y\tzwei"], run
    grades = ["a 0 x {0}", "a 0 y 2", "b 0 x {0}", "b 0 y {0}"]
    junk, zero = (rerank(*files, [x.format(grade) for x in grades])[0] for grade in (-2, 0))
    assert junk == zero and junk["first_stage_mrr"] == 0.25


def test_scores_that_are_not_numbers_give_no_figure(rerank, monkeypatch):
    qrels = {"a": {"x": 1}, "b": {"x": 1}}
    found = per_query("map", {"a": {"x": np.nan, "y": 1.0}, "b": {"x": 1.0}}, qrels)
    np.testing.assert_equal(found, [np.nan, 1])
    monkeypatch.setattr(RerankPredictor, "score_batch", lambda self, _, ids: [np.nan] * len(ids))
    assert "not finite" in rerank(["a\tone"], ["x\teins"], ["a x"], ["a 0 x 1"])[2]


def test_columns_can_be_chosen_and_decomposed_text_scores_alike(rerank):
    run, qrels = ["q a", "q b", "r a"], ["q 0 a 1", "r 0 a 1"]
    expected = rerank(["q\tfünf", "r\t"], ["a\tfünf", "b\teins"], run, qrels)[:2]
    docs = ["id\tdocid\ttext", '1\ta\t"fu\u0308nf"', "2\tb\teins"]
    files = ["q\tfu\u0308nf", "r\t"], docs, run, qrels
    assert "--column doc_id" in rerank(*files, "--quoted")[2]
    assert "--no-quoted" in rerank(*files, "--column", "doc_id=docid")[2]
    assert "FIELD=NAME" in rerank(*files, "--column", "docid")[2]
    assert rerank(*files, "--quoted", "--column", "doc_id=docid")[:2] == expected
