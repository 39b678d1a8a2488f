"""Validation reward after self-critical updates, and after as many further likelihood updates.

    python benchmarks/self_critical.py [KEY=VALUE ...]

Run it where recipes/multi30k.yaml was trained. Both sides follow
recipes/multi30k-self-critical.yaml, with three seeds, and differ only in `loss.policy`.
"""

import sys

from harness import quiet, read_recipe

import seqmill

SIDES = {"likelihood": {"loss.policy": 0}, "self-critical": {}}


def main():
    """Print the reward before, and after each side's updates with each seed."""
    recipe = read_recipe("recipes/multi30k-self-critical.yaml", sys.argv[1:])
    prefixes = ("data.valid", "loss.reward", "valid.max")
    validation = {key: value for key, value in recipe.items() if key.startswith(prefixes)}
    print(f"Before: {seqmill.load(recipe['model.init']).evaluate(validation)['greedy_reward']:.4f}")
    for seed in (1, 2, 3):
        for side, settings in SIDES.items():
            out = f"{recipe['out']}-{side}-{seed}"
            with quiet():
                metrics = seqmill.train(recipe | settings, {"seed": seed, "out": out}).metrics
            print(
                f"Seed {seed}, {side}: {metrics['greedy_reward']:.4f}, BLEU {metrics['bleu']:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
