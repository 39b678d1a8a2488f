"""Which charts a report has."""

from collections.abc import Iterator, Sequence

from seqmill.report.charts import Chart, Line, Point, chart
from seqmill.report.contents import Contents, Figures

LABELS = {"bleu": "BLEU", "chrf": "chrF", "nll": "NLL", "auc": "AUC", "map": "MAP", "mrr": "MRR"}
_ENGINE = {"tokens/s": "Tokens a second", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_ENGINE |= {"memory_mb": "Peak memory, MB"}
_BOOKKEEPING = {"step", "epoch", "seconds", "minutes", "clipped", "updates", "skipped", "tokens"}
_BOOKKEEPING |= {"examples", "loss_scale", "overflows", *_ENGINE}
_UNEVENTFUL = ("started", "finished", "stopped")


def label(metric: str) -> str:
    """One set's own, or one with a depth, stays as `metrics.jsonl` has it."""
    if not metric.replace("_", "").isalpha():
        return metric
    return LABELS.get(metric, metric.replace("_", " ").capitalize())


def metrics_of(rows: Sequence[Figures]) -> list[str]:
    """The task's own, without those of single sets. Scores come before losses."""
    names = dict.fromkeys(name for row in rows for name in row)
    own = [name for name in names if name not in _BOOKKEEPING and "/" not in name]
    return sorted(own, key=lambda name: name.endswith(("loss", "nll", "perplexity")))


def learning_charts(runs: dict[str, Contents], chosen: str) -> list[Chart]:
    """`chosen` is the metric that picks the best model."""
    rows = [
        row for run in runs.values() for row in (*run.valid[:1], *run.train[:1], *run.valid[-1:])
    ]
    # A perplexity says nothing that its loss does not, and begins too high to be drawn.
    names = [x for x in metrics_of(rows) if "perplexity" not in x or x == chosen]
    charts = [
        chart(label(name), [*_lines(runs, name)], marks=_marks(runs) if name == "loss" else ())
        for name in sorted(names, key=lambda name: (name != "loss", name != chosen))
    ]
    if len(runs) > 1:
        each = enumerate(runs.items())
        lines = [Line(name, n, _points(run.valid, chosen, "minutes")) for n, (name, run) in each]
        charts.insert(1, chart(f"{label(chosen)} by time", lines, "minutes of training"))
    return [*filter(None, charts)]


def engine_charts(runs: dict[str, Contents]) -> list[Chart]:
    charts = []
    for key, title in _ENGINE.items():
        each = enumerate(runs.items())
        lines = [Line(name, n, _points(_with_speed(run.train), key)) for n, (name, run) in each]
        charts.append(chart(title, lines, marks=_marks(runs) * (key == "tokens/s"), from_zero=True))
    return [*filter(None, charts)]


def _lines(runs: dict[str, Contents], metric: str) -> Iterator[Line]:
    """Colours tell runs apart; or in the report of one, its validation sets."""
    for index, (name, run) in enumerate(runs.items()):
        owner = f"{name}, " * (len(runs) > 1)
        valid = _points(run.valid, metric)
        yield Line(f"{owner}training", index, _points(run.train, metric), faint=bool(valid))
        sets = [x for row in run.valid[-1:] for x in row if x.endswith(f"/{metric}") and not owner]
        yield Line(f"{owner}validation{', mean' * bool(sets)}", index, valid)
        for place, key in enumerate(sets, 1):
            yield Line(key.partition("/")[0], place, _points(run.valid, key))


def _points(rows: list[Figures], y: str, x: str = "step") -> list[Point]:
    return [(row[x], row[y]) for row in rows if y in row]


def _with_speed(rows: list[Figures]) -> list[Figures]:
    timed = (row for row in rows if row.get("seconds"))
    return [row | {"tokens/s": row.get("tokens", 0) / row["seconds"]} for row in timed]


def _marks(runs: dict[str, Contents]) -> list[tuple[float, str]]:
    events = [x for run in runs.values() for x in run.events if x.kind not in _UNEVENTFUL]
    return [(event.step, event.text) for event in events[-100:]]
