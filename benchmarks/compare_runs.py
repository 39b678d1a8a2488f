"""One measure of several TREC runs, with the first's paired lead over each of the others.

    python benchmarks/compare_runs.py QRELS RUN... [--metric ndcg@20]

The queries are those of the first run.
"""

from pathlib import Path

import pytrec_eval
from harness import make_parser

from seqmill.data.retrieval.qrels import read_qrels
from seqmill.data.tables.columns import ReadOptions
from seqmill.metrics.ranking import paired_interval, per_query


def main():
    """Print each run's mean, and the confidence interval of the first run's lead."""
    parser = make_parser(__doc__)
    parser.add_argument("qrels", type=Path, help="Read the judgements from this file.")
    parser.add_argument("runs", type=Path, nargs="+", help="Compare these TREC runs.")
    parser.add_argument("--metric", default="ndcg@20", help="Compare by this measure.")
    arguments = parser.parse_args()
    runs = [pytrec_eval.parse_run(path.read_text().splitlines()) for path in arguments.runs]
    judgements = read_qrels([arguments.qrels], ReadOptions())
    qrels = {query: grades for query, grades in judgements.items() if query in runs[0]}
    first, *others = (per_query(arguments.metric, run, qrels) for run in runs)
    print(f"{arguments.runs[0]}: {first.mean():.4f} on {len(first)} queries")
    for path, values in zip(arguments.runs[1:], others, strict=True):
        low, high = paired_interval(first - values)
        print(f"{path}: {values.mean():.4f}; the first leads by {low:+.4f} to {high:+.4f}, at 95%")


if __name__ == "__main__":
    main()
