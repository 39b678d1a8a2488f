"""The time of ELMo's update with the sampled softmax and with the full one, at 100,000 words.

    python benchmarks/elmo.py [--rounds 3] [--preset tiny]

The text is made up, with frequencies by Zipf's law. An update is 64 streams of 20 tokens, and the
sampled softmax draws 8,192 negatives, as bilm-tf's does.
"""

import statistics
import tempfile
from pathlib import Path

import numpy as np
from harness import add_rounds, make_parser, median_and_range, train

VOCABULARY = 100_000
SAMPLES = 8192
WARM_UP = 1  # These first updates are not timed.
UPDATES = 3


def write_data(folder):
    """Write a vocabulary and a text, and return the settings that name them."""
    rng = np.random.default_rng(1)
    words = np.array([np.base_repr(n, 26).lower() for n in range(VOCABULARY - 3)])
    weights = 1 / np.arange(1, len(words) + 1)
    sentences = rng.choice(words, (4000, 25), p=weights / weights.sum())
    Path(folder, "vocabulary").write_text("\n".join(["<S>", "</S>", "<UNK>", *words]))
    Path(folder, "text").write_text("\n".join(map(" ".join, sentences)))
    return {"data.train": Path(folder, "text"), "tokenizer.path": Path(folder, "vocabulary")}


def seconds_per_update(settings, folder, samples):
    """Train with this many negatives, or 0 for the full softmax, and return the mean time."""
    rows = train(settings | {"loss.samples": samples, "out": Path(folder, str(samples))})
    return statistics.mean(row["seconds"] for row in rows[WARM_UP:])


def main():
    """Print each round's two times, and then their ratio."""
    parser = make_parser(__doc__)
    add_rounds(parser)
    parser.add_argument("--preset", default="tiny", help="Use this model.preset.")
    arguments = parser.parse_args()
    ratios = []
    for number in range(1, arguments.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            settings = write_data(folder) | {"task": "elmo", "model.preset": arguments.preset}
            settings |= {"train.batch_tokens": 1280, "train.steps": WARM_UP + UPDATES}
            settings |= {"log.every": 1, "train.device": "cpu"}
            sampled = seconds_per_update(settings, folder, SAMPLES)
            full = seconds_per_update(settings, folder, 0)
        print(f"Round {number}: {sampled:.2f} s sampled, and {full:.2f} s full", flush=True)
        ratios.append(full / sampled)
    print(f"Sampling is faster by {median_and_range(ratios)}; the target is 3x")


if __name__ == "__main__":
    main()
