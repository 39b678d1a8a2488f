"""Validation reward after self-critical updates, and after as many further likelihood updates.

    python benchmarks/self_critical.py [KEY=VALUE ...]

Run it where recipes/multi30k.yaml was trained. Both sides follow
recipes/multi30k-self-critical.yaml, with three seeds, and differ only in `loss.policy`.
"""

import sys

import seqmill
from seqmill.recipe.sources import from_words
from seqmill.training.setup.request import merge_settings
from seqmill.utils.messages import quiet

SIDES = {"likelihood": {"loss.policy": 0}, "self-critical": {}}


def main():
    recipe = merge_settings("recipes/multi30k-self-critical.yaml", from_words(sys.argv[1:]))
    asked = {
        k: x for k, x in recipe.items() if k.startswith(("data.valid", "loss.reward", "valid.max"))
    }
    print(f"Before: {seqmill.load(recipe['model.init']).evaluate(asked)['greedy_reward']:.4f}")
    for seed in (1, 2, 3):
        for side, own in SIDES.items():
            with quiet():
                run = seqmill.train(
                    recipe | own, {"seed": seed, "out": f"{recipe['out']}-{side}-{seed}"}
                )
            reward, bleu = run.metrics["greedy_reward"], run.metrics["bleu"]
            print(f"Seed {seed}, {side}: {reward:.4f}, BLEU {bleu:.1f}", flush=True)


if __name__ == "__main__":
    main()
