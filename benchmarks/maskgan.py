"""What adversarial training does to a generator, as one frozen discriminator sees it.

    python benchmarks/maskgan.py [KEY=VALUE ...]

Run it where recipes/sotu-discriminator.yaml was trained. It follows recipes/sotu-maskgan.yaml with
three seeds. `frozen_reward` is the held-out reward from the discriminator that they all start from,
and the other figures are each run's own.
"""

import sys

import seqmill
from seqmill.recipe.sources import from_words
from seqmill.training.logs.progress import format_metrics
from seqmill.training.setup.request import merge_settings
from seqmill.utils.messages import quiet


def main():
    recipe = merge_settings("recipes/sotu-maskgan.yaml", from_words(sys.argv[1:]))
    first = seqmill.load(recipe["model.init"])
    print(f"Before: {format_metrics(first.evaluate())}", flush=True)
    for seed in (1, 2, 3):
        with quiet():
            run = seqmill.train(recipe, {"seed": seed, "out": f"{recipe['out']}-{seed}"})
            model = seqmill.load(run.path)
            model._modules[0].discriminator = first._modules[0].discriminator
            reward = model.evaluate()["reward"]
        print(f"Seed {seed}: {format_metrics({'frozen_reward': reward} | run.metrics)}", flush=True)


if __name__ == "__main__":
    main()
