"""Time and peak memory of learning a vocabulary and of tokenising, for one line and for many.

python benchmarks/long_line.py --characters 10000000
"""

import argparse
import random
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from seqmill.data.tokenizers.learning import learn_tokenizer

LINE_LENGTH = 100
LINES_AT_ONCE = 4096


def make_text(script: str, characters: int) -> str:
    """Return random words with spaces, or Chinese characters with no break at all."""
    draws = random.Random(0)
    if script == "spaced":
        letters = "abcdefghijklmnopqrstuvwxyz"
        words = [
            "".join(draws.choices(letters, k=draws.randint(2, 9))) + " " for _ in range(20_000)
        ]
    else:
        words = [chr(0x4E00 + n) for n in range(3000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    parts = ["".join(draws.choices(words, weights, k=10_000))]
    while sum(map(len, parts)) < characters:
        parts.append("".join(draws.choices(words, weights, k=10_000)))
    return "".join(parts)[:characters]


def measure(script: str, characters: int, line_length: int) -> str:
    """Return one row of results. It must run in a process of its own."""
    text = make_text(script, characters)
    lines = [text[start : start + line_length] for start in range(0, characters, line_length)]
    started = time.process_time()
    tokenizer = learn_tokenizer(lines, 4000)
    learnt = time.process_time()
    for start in range(0, len(lines), LINES_AT_ONCE):
        tokenizer.encode(lines[start : start + LINES_AT_ONCE])
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
    return (
        f"{script:8}{len(lines):9,} lines  learning {learnt - started:5.1f} s  "
        f"tokenising {time.process_time() - learnt:5.1f} s  peak {peak:5,.0f} MB"
    )


def main() -> None:
    """Print the processor time and the peak memory of each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--characters", type=int, default=1_000_000)
    parser.add_argument("--scripts", nargs="+", default=["spaced", "Chinese"])
    arguments = parser.parse_args()
    for script in arguments.scripts:
        for line_length in (LINE_LENGTH, arguments.characters):
            with ProcessPoolExecutor(1) as process:
                row = process.submit(measure, script, arguments.characters, line_length).result()
                print(row, flush=True)


if __name__ == "__main__":
    main()
