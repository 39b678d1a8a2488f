"""What adversarial training does to a generator, as one frozen discriminator sees it.

    python benchmarks/maskgan.py [KEY=VALUE ...]

Run it where recipes/sotu-infill.yaml was trained. It trains a discriminator and a critic against
that generator, and from there follows recipes/sotu-maskgan.yaml with three seeds. `frozen_reward`
is the held-out reward from the first discriminator, and the other figures are each run's own.
"""

import sys

import seqmill
from seqmill.messages import quiet
from seqmill.recipe.sources import from_words
from seqmill.training.display import describe
from seqmill.training.request import gather


def main():
    recipe = gather("recipes/sotu-maskgan.yaml", from_words(sys.argv[1:]))
    with quiet():
        first = seqmill.train(
            recipe, {"model.freeze": "generator", "out": f"{recipe['out']}-judges"}
        )
    print(f"Before: {describe(first.metrics)}", flush=True)
    frozen = seqmill.load(first.path)._modules[0].discriminator
    for seed in (1, 2, 3):
        with quiet():
            run = seqmill.train(
                recipe, {"model.init": first.path, "seed": seed, "out": f"{recipe['out']}-{seed}"}
            )
            model = seqmill.load(run.path)
            model._modules[0].discriminator = frozen
            reward = model.evaluate()["reward"]
        print(f"Seed {seed}: {describe({'frozen_reward': reward} | run.metrics)}", flush=True)


if __name__ == "__main__":
    main()
