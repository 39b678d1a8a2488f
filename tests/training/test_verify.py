import os
from pathlib import Path

import pytest
from support import run_command, words

# Each is planted when its module is imported, which every process does to find the task.
FAULTS = {
    "mean of means": """
from seqmill.parallel.strategy import Strategy

def backward(self, batches, counts, scale, real=Strategy.backward):
    own = {name: sum(batch.counts.get(name, 0) for batch in batches) for name in counts}
    return real(self, batches, own, scale / self._shares)

Strategy.backward = backward
""",
    "dropout keyed by rank": """
from seqmill.training import feed

def share_of(strategy, examples, ids, key, micro_tokens, real=feed.share_of):
    return real(strategy, examples, ids, key + strategy._share, micro_tokens)

feed.share_of = share_of
""",
}


def verdicts(recipe, **options):
    result = run_command("verify", *words(recipe), "--updates", 2, text=True, **options)
    lines = [line for line in result.stdout.splitlines() if line.endswith(("ok", "TOO LARGE"))]
    assert lines, result.stderr
    return result.returncode, {line.partition("  ")[0]: line.endswith("ok") for line in lines}


def test_a_sound_engine_passes_and_out_is_left_alone(recipe):
    status, found = verdicts(recipe)
    assert status == 0 and len(found) == 8 and all(found.values())
    assert not Path(recipe["out"]).exists()


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_layouts_that_it_touches(recipe, tmp_path, fault):
    source = FAULTS[fault] + "from seqmill.tasks.seq2seq.task import Seq2Seq\n"
    (tmp_path / "faulty.py").write_text(source)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    status, found = verdicts(
        recipe | {"task": "faulty:Seq2Seq"}, env=os.environ | {"PYTHONPATH": path}
    )
    assert status == 1
    assert [name for name, passed in found.items() if not passed] == [
        "2 processes, data",
        "2 processes, sharded",
        "3 processes, data",
        "4 processes, 2 pipelines",
    ]
