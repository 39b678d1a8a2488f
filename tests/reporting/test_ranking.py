"""The ranked table: what is averaged, what is ranked, and how it is written."""

import csv
import io
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import ONE_UPDATE, TOY_RECIPES

import seqmill
from seqmill.reporting import tables
from seqmill.reporting.contents import Conditions
from seqmill.reporting.entries import Entry
from seqmill.reporting.ranking import rank
from seqmill.reporting.summary import RunSummary, as_texts
from seqmill.utils.escaping import printable

HOSTILE = r"""=1+1 <b>&amp; a|b *c* [d](e) \input{f} 5% $g_h^i #~ "j" --k 中文"""


def entry(name, score, seed=1, state="finished", higher=True, valid="v", tokenizer="t", **keys):
    settings = {"task": "seq2seq", "seed": str(seed), "valid.metric": "chrf" if higher else "loss"}
    settings |= {key.replace("__", "."): str(value) for key, value in keys.items()}
    conditions = Conditions(
        given=[*settings], data={"data.train": "t", "data.valid": valid}, higher_is_better=higher
    )
    run = RunSummary(
        state=state,
        settings=settings | {"optim.warmup": name},  # It was chosen, and so parts no seeds.
        conditions=conditions,
        tokenizer=tokenizer,
        step=9,
        best_step=seed,
        metrics={settings["valid.metric"]: score},
    )
    return Entry(Path("/runs", name), run)


def grid(scores, higher=True):
    return [
        entry(f"{rate}-{seed}", score, seed, higher=higher, optim__lr=rate)
        for rate, by_seed in enumerate(scores)
        for seed, score in enumerate(by_seed)
    ]


@pytest.mark.parametrize("higher", [True, False])
def test_settings_are_ranked_by_their_mean_over_seeds(higher):
    scores = np.random.default_rng(0).normal(size=(5, 3))
    ranking = rank(grid(scores.tolist(), higher))
    signed = -scores if higher else scores
    order = signed.mean(1).argsort()
    table = list(csv.DictReader(io.StringIO(ranking.to_csv())))
    metric = "chrf" if higher else "loss"
    assert [(row["rank"], row["optim.lr"]) for row in table] == [
        (str(place), str(rate)) for place, rate in enumerate(order, 1)
    ]
    assert [float(row[metric]) for row in table] == pytest.approx(scores.mean(1)[order])
    spreads = [float(row[f"{metric}_std"]) for row in table]
    assert spreads == pytest.approx(scores.std(1, ddof=1)[order])
    assert ranking.best.name == f"{order[0]}-{signed[order[0]].argmin()}"
    assert [*ranking.rows[0].settings] == ["optim.lr"]


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([[30, 32], [29, 31]], "leads by 1.00, which is within the spread over seeds (2.00)"),
        ([[40, 42], [29, 31]], "leads by 11.00, which is more than the spread"),
        ([[31], [29, 31]], "within the spread"),
        ([[40], [30]], "may be chance"),
        ([[30], [30]], "tied"),
    ],
)
def test_the_lead_is_set_against_the_spread(scores, verdict):
    assert verdict in " ".join(rank(grid(scores)).notes)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"valid": "w"}, "validated on other data"),
        ({"higher": True}, "chosen by chrF"),
        ({"tokenizer": "u"}, "another tokenizer"),
        ({"loss__smoothing": 0}, "another loss.smoothing"),
        ({"valid__max_examples": 5}, "another valid.max_examples"),
    ],
)
def test_scores_that_cannot_be_compared_are_ranked_apart(changes, reason):
    odd = entry("odd", 0.1, **({"higher": False} | changes))
    ranking = rank([odd, *grid([[2], [3]], higher=False)])
    assert [(row.group, row.rank) for row in ranking.rows] == [(1, 1), (1, 2), (2, None)]
    assert ranking.best is None and reason in " ".join(ranking.notes)


def test_unfinished_runs_and_repeated_seeds_are_in_no_mean():
    early = entry("early", 99, seed=5, state="stopped", optim__lr=0)
    copy = entry("copy", 10, seed=0, optim__lr=0)
    ranking = rank([early, *grid([[10, 12]]), copy])
    assert [(row.rank, row.scores["chrf"], row.state) for row in ranking.rows] == [
        (1, (12, 10), "finished"),
        (2, (10,), "finished"),
        (None, (99,), "stopped at update 9"),
    ]


def test_training_data_that_changed_under_one_name_is_pointed_out():
    entries = grid([[10, 12]])
    entries[1].run.conditions.data["data.train"] = "edited"
    ranking = rank(entries)
    assert len(ranking.rows) == 2 and "not all trained on the same data" in " ".join(ranking.notes)


def test_real_runs_are_compared_only_where_their_metric_allows(tmp_path):
    recipe = TOY_RECIPES["causal_lm"](tmp_path) | {"train.steps": 1}

    def places(metric):
        runs = []
        for size in (270, 290):
            changes = {"valid.metric": metric, "tokenizer.vocab_size": size}
            runs.append(seqmill.train(recipe, changes | {"out": tmp_path / metric / str(size)}))
        ranking = seqmill.report(tmp_path / metric)
        assert {row.runs[0]: row.means for row in ranking.rows} == {x.path: x.metrics for x in runs}
        for run in runs:
            shutil.rmtree(run.path / "checkpoints")
        assert seqmill.report(tmp_path / metric) == ranking
        return ranking.rows

    assert [(row.group, row.rank) for row in places("loss")] == [(1, None), (2, None)]
    best, other = places("bits_per_byte")
    assert (best.rank, other.rank) == (1, 2)
    assert best.means["bits_per_byte"] < other.means["bits_per_byte"]


def test_runs_of_the_first_release_are_listed():
    runs = sorted(Path(__file__).parents[1].glob("stored/format-1/*/run"))
    for run, row in zip(runs, seqmill.report(runs).rows, strict=True):
        state = json.loads(max(run.glob("checkpoints/*/checkpoint.json")).read_text())["state"]
        assert row.runs == (run,) and row.rank is None and row.updates == state["step"]


def test_the_command_writes_every_format(recipe, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "a<b>&\x07"
    seqmill.train(recipe, {"out": f"runs/{name}", "train.steps": 1})
    seqmill.train(recipe, {"out": "runs/early"} | ONE_UPDATE)
    outputs = [word for x in ("t.csv", "t.md", "t.tex", "t.html") for word in ("--output", x)]
    result = cli("report", "runs", *outputs, "--curves", "charts", "--format", "latex")
    assert result.status == 0 and result.out == Path("t.tex").read_text()
    with open("t.csv") as file:
        assert [row["state"] for row in csv.DictReader(file)] == ["finished", "stopped at update 1"]
    assert all("stopped at update 1" in Path(x).read_text() for x in ("t.md", "t.tex", "t.html"))
    assert "<b>" not in Path("t.html").read_text()
    chart = ElementTree.parse("charts/loss.svg")
    labels = [x.text for x in chart.iter("{http://www.w3.org/2000/svg}text")]
    assert {f"{printable(name)}, validation", "early, training"} <= {*labels}
    assert "Best update" in cli("report", "runs").out and Path("runs/report.html").is_file()
    assert cli("report", "runs", "--output", "t.txt").status == cli("report", "charts").status == 2


def test_texts_stay_texts_in_latex_and_html():
    ranking = rank([entry("a", 2, data__prefix=HOSTILE), entry("b", 1, data__prefix="x\n\x1b[0m")])
    assert (
        r"=1+1 \textless{}b\textgreater{}\&amp; a\textbar{}b {*}c{*} {[}d](e) \textbackslash{}input"
        r"\{f\} 5\% \$g\_h\textasciicircum{}i \#\textasciitilde{} \texttt{\char34}j\texttt{\char34}"
        " -{}-k 中文"
    ) in ranking.to_latex()
    cells = ElementTree.fromstring(f"<p>{rank([entry(HOSTILE, 1)])._repr_html_()}</p>").iter("bdi")
    assert HOSTILE in [cell.text for cell in cells]
    lines = str(ranking).splitlines()[:3]
    assert (
        "\x1b" not in lines[2] and lines[0].index("Run") == len(lines[2]) - 1 == len(lines[1]) + 1
    )


@given(st.text(HOSTILE + "@+-`!:", min_size=1).map(str.strip))
def test_texts_stay_texts_in_markdown_and_csv(text):
    columns = [tables.Column("key", [text]), tables.Column("n", ["-1.5"], True)]
    page = MarkdownIt("js-default").render(tables.as_markdown_table(columns, []))
    cells = list(ElementTree.fromstring(page).iter("td"))
    assert [(cell.text or "", len(cell)) for cell in cells] == [(text, 0), ("-1.5", 0)]
    _, (cell, number) = csv.reader(io.StringIO(tables.as_csv(columns)))
    assert cell.removeprefix("'") == text and number == "-1.5"
    assert not re.match(r"[=@]|[+-](?![\d.e+-]+$)", cell)


def test_each_runs_copy_of_a_table_from_python_is_no_difference():
    entries = []
    for rate in (1, 2):
        texts = as_texts({"data.train.path": f"runs/{rate}/tables/train.from-python.jsonl"})
        entries.append(entry(f"run-{rate}", rate, optim__lr=rate, **texts))
    assert [row.settings for row in rank(entries).rows] == [{"optim.lr": "2"}, {"optim.lr": "1"}]
