"""The time of ELMo's update with the sampled softmax and with the full one, at 100,000 words.

    python benchmarks/elmo.py [--rounds 3] [--preset tiny]

The text is made up, with frequencies by Zipf's law. An update is 64 lanes of 20 tokens, and the
sampled softmax draws 8,192 negatives, as bilm-tf's does.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from runs import spread, train

VOCABULARY, SAMPLES, WARM_UP, UPDATES = 100_000, 8192, 1, 3


def write_data(folder):
    rng = np.random.default_rng(1)
    words = np.array([np.base_repr(n, 26).lower() for n in range(VOCABULARY - 3)])
    weights = 1 / np.arange(1, len(words) + 1)
    sentences = rng.choice(words, (4000, 25), p=weights / weights.sum())
    Path(folder, "vocabulary").write_text("\n".join(["<S>", "</S>", "<UNK>", *words]))
    Path(folder, "text").write_text("\n".join(map(" ".join, sentences)))
    return {"data.train": Path(folder, "text"), "tokenizer.path": Path(folder, "vocabulary")}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--preset", default="tiny")
    arguments, ratios = parser.parse_args(), []
    for number in range(1, arguments.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            settings = write_data(folder) | {"task": "elmo", "model.preset": arguments.preset}
            settings |= {"train.batch_tokens": 1280, "train.steps": WARM_UP + UPDATES}
            settings |= {"log.every": 1, "train.device": "cpu"}
            runs = [
                train(settings | {"loss.samples": n, "out": Path(folder, str(n))})
                for n in (SAMPLES, 0)
            ]
        sampled, full = (statistics.mean(row["seconds"] for row in x[WARM_UP:]) for x in runs)
        print(f"Round {number}: {sampled:.2f} s sampled, and {full:.2f} s full", flush=True)
        ratios.append(full / sampled)
    print(f"Sampling is faster by {spread(ratios)}; the target is 3x")


if __name__ == "__main__":
    main()
