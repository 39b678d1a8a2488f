"""What `seqmill rerank` does with its files."""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from seqmill.api import Model
from seqmill.cli.streams import opened
from seqmill.data.retrieval.pools import RetrievalDataset
from seqmill.data.retrieval.runs import Ranking, run_lines
from seqmill.metrics.ranking import paired_interval, per_query
from seqmill.tasks.encoder.rerank.examples import Rankings, report_cuts
from seqmill.utils.messages import counted, log


def rerank(
    model: Model,
    library: RetrievalDataset,
    run: list[Path],
    depth: int | None,
    measures: list[str],
    output: Path | None,
) -> None:
    scorer, inputs = model._scorer(), [*library.queries, *library.docs, *library.judgements, *run]
    with (
        opened(output, inputs) as file,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        library = replace(library, cache=Path(scratch))
        pools = library.pools(run or library.judged(), depth, scorer.tokenizer, complete=True)
        report_cuts(pools, scorer.pairing)
        examples = Rankings(pools, scorer.pairing, measures)
        examples.report_gaps()
        log.info(f"Scoring {counted(len(examples), 'candidate')}")
        started = time.perf_counter()
        scores = scorer.each(
            examples.costs,
            lambda ids: examples.batch(ids, None).inputs,
            model._hardware,
        )
        seconds = time.perf_counter() - started
        ranking, before = examples.ranking(scores), examples.ranking()
        file.writelines(line.encode() for line in run_lines(ranking, "seqmill"))
    log.info(f"That took {seconds:.1f} s ({len(examples) / seconds:,.1f} pairs/s)")
    if examples.qrels:
        metrics = _compare(examples, ranking, before)
        if output is not None:
            print(json.dumps(metrics))


def _compare(examples: Rankings, ranking: Ranking, before: Ranking) -> dict[str, float]:
    metrics, judged = dict[str, float](), f"{len(examples.qrels):,} judged"
    log.info(f"{judged:<14}{'model':>8}{'first stage':>13}   the difference, at 95%")
    for name in examples.measures:
        ours, theirs = (per_query(name, x, examples.qrels) for x in (ranking, before))
        low, high = paired_interval(ours - theirs)
        log.info(f"{name:<14}{ours.mean():>8.4f}{theirs.mean():>13.4f}   {low:+.4f} to {high:+.4f}")
        metrics |= {name: ours.mean(), f"first_stage_{name}": theirs.mean()}
    return metrics
