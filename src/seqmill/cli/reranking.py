"""What `seqmill rerank` does with its files."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from seqmill.cli.streams import open_output
from seqmill.core.predictor import Predictor
from seqmill.data.retrieval.candidate_lists import CandidateSet
from seqmill.data.retrieval.pools import RetrievalDataset
from seqmill.data.retrieval.qrels import Qrels
from seqmill.data.retrieval.runs import Ranking, run_lines
from seqmill.metrics.ranking import paired_interval, per_query
from seqmill.utils.messages import counted, log


def rerank_files(
    predictor: Predictor,
    dataset: RetrievalDataset,
    run_files: list[Path],
    depth: int | None,
    measures: list[str],
    output: Path | None,
) -> None:
    """Re-rank the candidates of a run, or BM25's, and compare the two if there are judgements."""
    predictor.require("rerank")  # Reading a collection can take minutes.
    inputs = [*dataset.queries, *dataset.docs, *dataset.judgements, *run_files]
    with (
        open_output(output, inputs) as file,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache,
    ):
        dataset = replace(dataset, cache=Path(cache))
        selection = run_files or dataset.judged()
        pools = dataset.pools(selection, depth, predictor.tokenizer, complete=True)
        candidates = CandidateSet(pools)
        candidates.report_gaps()
        log.info(f"Scoring {counted(len(candidates), 'candidate')}")
        started = time.perf_counter()
        results = predictor.rerank(candidates)
        seconds = time.perf_counter() - started
        # In the order of the candidates, which sorting by index restores.
        scores = [ranked.score for result in results for ranked in sorted(result.outputs)]
        ranking = candidates.ranking(scores)
        first_stage = candidates.ranking()
        file.writelines(line.encode() for line in run_lines(ranking, "seqmill"))
    log.info(f"That took {seconds:.1f} s ({len(candidates) / seconds:,.1f} pairs/s)")
    if candidates.qrels:
        metrics = _compare(ranking, first_stage, candidates.qrels, measures)
        if output is not None:
            print(json.dumps(metrics))


def _compare(
    ranking: Ranking, first_stage: Ranking, qrels: Qrels, measures: list[str]
) -> dict[str, float]:
    """Log a table of each measure for both rankings, with an interval, and return the means."""
    heading = f"{len(qrels):,} judged"
    log.info(f"{heading:<14}{'model':>8}{'first stage':>13}   the difference, at 95%")
    metrics: dict[str, float] = {}
    for name in measures:
        after = per_query(name, ranking, qrels)
        before = per_query(name, first_stage, qrels)
        low, high = paired_interval(after - before)
        log.info(
            f"{name:<14}{after.mean():>8.4f}{before.mean():>13.4f}   {low:+.4f} to {high:+.4f}"
        )
        metrics |= {name: after.mean(), f"first_stage_{name}": before.mean()}
    return metrics
