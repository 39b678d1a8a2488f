"""One measure of several TREC runs, with the first's paired lead over each of the others.

    python benchmarks/compare_runs.py QRELS RUN... [--metric ndcg@20]

The queries are those of the first run.
"""

import argparse
from pathlib import Path

import pytrec_eval

from seqmill.data.retrieval.qrels import read_qrels
from seqmill.metrics.ranking import paired_interval, per_query


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("qrels", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--metric", default="ndcg@20")
    arguments = parser.parse_args()
    runs = [pytrec_eval.parse_run(path.read_text().splitlines()) for path in arguments.runs]
    qrels = {x: own for x, own in read_qrels([arguments.qrels], "utf-8").items() if x in runs[0]}
    first, *others = (per_query(arguments.metric, run, qrels) for run in runs)
    print(f"{arguments.runs[0]}: {first.mean():.4f} on {len(first)} queries")
    for path, values in zip(arguments.runs[1:], others, strict=True):
        low, high = paired_interval(first - values)
        print(f"{path}: {values.mean():.4f}; the first leads by {low:+.4f} to {high:+.4f}, at 95%")


if __name__ == "__main__":
    main()
