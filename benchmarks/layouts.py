"""One Multi30k run that moves from layout to layout, against the same run in one process.

    python benchmarks/layouts.py DATA [--updates 20]

The model and optimiser are the defaults. The schedule is `inverse_sqrt`, which lets each leg
lengthen the run. Exits with 1 if any loss differs by more than 0.5%.
"""

import sys
import tempfile

from runs import layout, parser_for, train, translation

LEGS = [(1, "data"), (2, "sharded"), (2, "pipeline"), (3, "data")]
LIMIT = 0.005


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--updates", type=int, default=20, help="in each layout")
    arguments = parser.parse_args()
    updates, worst = arguments.updates, 0
    with tempfile.TemporaryDirectory() as folder:
        recipe = translation(arguments.data, folder)
        recipe |= {"optim.schedule": "inverse_sqrt", "optim.warmup": updates}
        unbroken = train(recipe | {"out": f"{folder}/unbroken", "train.steps": len(LEGS) * updates})
        for number, stage_run in enumerate(LEGS):
            start, end = number * updates, (number + 1) * updates
            moved = train(
                recipe | layout(*stage_run) | {"out": f"{folder}/moved", "train.steps": end}
            )
            pairs = list(zip(moved[start:], unbroken[start:end], strict=True))
            assert all(a[name] == b[name] for a, b in pairs for name in ("tokens", "lr"))
            difference = max(abs(a["loss"] / b["loss"] - 1) for a, b in pairs)
            worst = max(worst, difference)
            print(
                f"Updates {start + 1}-{end}, {stage_run[0]} x {stage_run[1]}: last loss {moved[-1]['loss']:.4f}"
                f", largest difference {difference:.4%}",
                flush=True,
            )
    print(f"Largest difference: {worst:.4%} (the target is at most {LIMIT:.1%})")
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
