"""Every comparison with other libraries on Multi30k: training speed, search, and time to quality.

    python benchmarks/peers.py DATA [--device cuda] [--rounds 3] [--plot FILE.svg]

fairseq and Eole are first installed in benchmarks/.peers. Run nothing else meanwhile.
"""

from pathlib import Path

import generation
import quality
import training
from environments import INSTALLS, python_of
from harness import add_device, add_rounds, in_new_process, make_parser


def main():
    """Install the peers, and run the three comparisons one after another."""
    parser = make_parser(__doc__, "multi30k")
    add_device(parser)
    add_rounds(parser)
    parser.add_argument("--plot", type=Path, help="Draw BLEU against minutes in this SVG file.")
    arguments = parser.parse_args()
    for peer in INSTALLS:
        python_of(peer)
    print("Training", flush=True)
    training.compare(arguments.data, arguments.device, arguments.rounds)
    print("\nBeam search", flush=True)
    in_new_process(generation.compare, arguments.data, arguments.device, arguments.rounds + 2)
    print("\nTime to quality", flush=True)
    quality.compare(arguments.data, arguments.device, arguments.plot)


if __name__ == "__main__":
    main()
