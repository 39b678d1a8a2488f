"""What adversarial training does to a generator, as one frozen discriminator sees it.

    python benchmarks/maskgan.py [KEY=VALUE ...]

Run it where recipes/sotu-discriminator.yaml was trained. It follows recipes/sotu-maskgan.yaml with
three seeds. `frozen_reward` is the held-out reward from the discriminator that they all start from,
and the other figures are each run's own.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import format_metrics, quiet, read_recipe
from safetensors.torch import load_file, save_file

import seqmill

WEIGHTS = "model.safetensors"


def frozen_reward(run, start):
    """Return a run's held-out reward, as judged by the discriminator of the run `start`."""
    discriminator = {
        name: weight
        for name, weight in load_file(Path(start, "model", WEIGHTS)).items()
        if name.startswith("discriminator.")
    }
    assert discriminator, f"{start} has no discriminator"
    with tempfile.TemporaryDirectory() as folder:
        unneeded = shutil.ignore_patterns("cache", "checkpoints")
        copy = shutil.copytree(run, Path(folder, "run"), ignore=unneeded)
        save_file(load_file(run / "model" / WEIGHTS) | discriminator, copy / "model" / WEIGHTS)
        return seqmill.load(copy).evaluate()["reward"]


def main():
    """Print the metrics before adversarial training, and after it with each seed."""
    recipe = read_recipe("recipes/sotu-maskgan.yaml", sys.argv[1:])
    start = recipe["model.init"]
    print(f"Before: {format_metrics(seqmill.load(start).evaluate())}", flush=True)
    for seed in (1, 2, 3):
        with quiet():
            run = seqmill.train(recipe, {"seed": seed, "out": f"{recipe['out']}-{seed}"})
            reward = frozen_reward(run.path, start)
        print(f"Seed {seed}: {format_metrics({'frozen_reward': reward} | run.metrics)}", flush=True)


if __name__ == "__main__":
    main()
