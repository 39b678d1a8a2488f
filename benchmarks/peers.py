"""Every comparison with other libraries on Multi30k: training speed, search, and time to quality.

    python benchmarks/peers.py DATA [--device cuda] [--rounds 3] [--plot FILE.svg]

fairseq and Eole are first installed in benchmarks/.peers. Run nothing else meanwhile.
"""

from pathlib import Path

import generation
import quality
import training
from environments import INSTALLS, python_of
from runs import add_device, apart, parser_for


def main():
    parser = parser_for(__doc__)
    add_device(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw BLEU against minutes there")
    given = parser.parse_args()
    for peer in INSTALLS:
        python_of(peer)
    print("Training", flush=True)
    training.compare(given.data, given.device, given.rounds)
    print("\nBeam search", flush=True)
    apart(generation.compare, given.data, given.device, given.rounds + 2)
    print("\nTime to quality", flush=True)
    quality.compare(given.data, given.device, given.plot)


if __name__ == "__main__":
    main()
