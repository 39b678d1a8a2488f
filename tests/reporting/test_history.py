"""A long run's report is drawn from few rows, and reads each line once."""

import json

import pytest

from seqmill.reporting import history
from seqmill.reporting.history import MetricsHistory


def test_reading_in_pieces_gives_the_same_few_rows_and_the_true_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_MAX_ROWS", 100)
    steps = range(1, 3001)
    rows = [
        {"split": split, "step": step, "loss": step, "tokens": 10, "seconds": 0.5}
        for step in steps
        for split in ("train", "valid")
    ]
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path, growing, whole = tmp_path / "metrics.jsonl", MetricsHistory(), MetricsHistory()
    read = 0
    for end in [*range(0, len(content), 50_001), len(content)]:
        # What has been read is spoilt, so reading it again would show.
        path.write_bytes(b"#" * read + content[read:end])
        growing.catch_up(path, best_step=1235)
        read = content.rfind(b"\n", 0, end) + 1
    path.write_bytes(content)
    whole.catch_up(path, best_step=1235)

    assert (growing.train, growing.valid) == (whole.train, whole.valid)
    assert 50 <= len(whole.train) <= 100 and len(whole.valid) <= 100
    assert sum(row["tokens"] for row in whole.train) == 30_000
    assert sum(row["loss"] * row["tokens"] / 10 for row in whole.train) == pytest.approx(sum(steps))
    assert (whole.train[-1]["step"], whole.train[-1]["minutes"]) == (3000, 25)
    assert {row["step"] for row in whole.valid} >= {1, 1235, *steps[-20:]}
