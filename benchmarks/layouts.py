"""One Multi30k run that moves from layout to layout, against the same run in one process.

    python benchmarks/layouts.py DATA [--updates 20]

The model and optimiser are the defaults. The schedule is `inverse_sqrt`, which lets each layout
lengthen the run. Exits with 1 if any loss differs by more than 0.5%.
"""

import sys
import tempfile

from harness import make_parser, parallel_settings, train, translation_settings

# Each layout is a number of processes and a strategy.
LAYOUTS = [(1, "data"), (2, "sharded"), (2, "pipeline"), (3, "data")]
LIMIT = 0.005


def largest_difference(rows, expected_rows):
    """Return the largest relative difference in loss between rows of the same batches."""
    differences = []
    for row, expected in zip(rows, expected_rows, strict=True):
        assert row["tokens"] == expected["tokens"] and row["lr"] == expected["lr"]
        differences.append(abs(row["loss"] / expected["loss"] - 1))
    return max(differences)


def main():
    """Train both runs, and print how far apart their losses are in each layout."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument(
        "--updates", type=int, default=20, help="Make this many updates in each layout."
    )
    arguments = parser.parse_args()
    updates = arguments.updates
    worst = 0
    with tempfile.TemporaryDirectory() as folder:
        recipe = translation_settings(arguments.data, folder)
        recipe |= {"optim.schedule": "inverse_sqrt", "optim.warmup": updates}
        total = len(LAYOUTS) * updates
        unbroken = train(recipe | {"out": f"{folder}/unbroken", "train.steps": total})
        for number, (processes, strategy) in enumerate(LAYOUTS):
            start = number * updates
            end = start + updates
            settings = recipe | parallel_settings(processes, strategy)
            moved = train(settings | {"out": f"{folder}/moved", "train.steps": end})
            difference = largest_difference(moved[start:], unbroken[start:end])
            worst = max(worst, difference)
            print(
                f"Updates {start + 1}-{end}, {processes} x {strategy}: last loss "
                f"{moved[-1]['loss']:.4f}, largest difference {difference:.4%}",
                flush=True,
            )
    print(f"Largest difference: {worst:.4%} (the target is at most {LIMIT:.1%})")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
