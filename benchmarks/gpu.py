"""Check every task, command and fast path on a GPU, and then time it beside other libraries.

    python benchmarks/gpu.py [ROW ...] [--data DATA] [--device cuda|cpu] [--minutes 8] [--list]

It needs no network. Only `time-bleu` needs data: a folder DATA that holds multi30k/. Each row runs
in a process of its own, so one that fails, crashes or hangs does not stop the others. It exits
with 1 if a row failed.

The checks run side by side, and compare the GPU with the CPU. The table gives each row's
difference that came closest to its limit, and the log has all of them with the commands' output.
The limits and their reasons are in gpu_checks/tolerances.py. The rows `attention-*`, `fixed-*`,
`compiled-*` and `captured-*` check what `auto` holds back on a GPU until this script has passed,
and fail if seqmill falls back to its plain path. The last line says whether it has passed.

The rows `time-*` then run one at a time, until the minutes are up, on the models of
gpu_checks/timed_data.py. They print their goals, but do not fail for missing them.

With `--device cpu` the script tests itself: the CPU stands in for the GPU, gloo for NCCL, and tiny
models for the timed ones.
"""

import argparse
import math
import os
import sys
from pathlib import Path


def parse_arguments() -> argparse.Namespace:
    """Return the command line's arguments."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="Run only these rows. A name such as `generate` also selects every `generate-*`.",
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="Test this device."
    )
    parser.add_argument(
        "--out", type=Path, default=Path("runs/gpu.log"), help="Write the log here."
    )
    parser.add_argument("--list", action="store_true", help="Print the rows' names and exit.")
    parser.add_argument(
        "--jobs", type=int, default=cores, help="Run this many rows at once, not one a core."
    )
    parser.add_argument(
        "--timeout", type=float, default=240, help="Fail a check after this many seconds."
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help="Skip the timed rows that would end later than this. Default: 8 on a GPU.",
    )
    parser.add_argument("--data", type=Path, help="Read multi30k/ in this folder, for time-bleu.")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.data and not (arguments.data / "multi30k").is_dir():
        parser.error(f"there is no {arguments.data / 'multi30k'}")
    if arguments.minutes is None:
        arguments.minutes = 8 if arguments.device == "cuda" else math.inf
    return arguments


def set_environment(device: str) -> None:
    """Set the variables that libraries read when they are imported."""
    # Rows run side by side, and a process that has started a pool of threads cannot safely fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.pop("SEQMILL_TRUST_GPU", None)  # The rows of the fast paths set it for themselves.
    # If an import asks whether there is a GPU, this keeps the answer from initialising CUDA.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_OFFLINE"] = "1"
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def main() -> None:
    """Run the chosen rows, and exit with 1 if any of them failed."""
    arguments = parse_arguments()
    set_environment(arguments.device)
    from gpu_checks import runner
    from gpu_checks.rows import ROWS

    try:
        rows = runner.select(ROWS, arguments.rows, arguments.device)
        if arguments.list:
            print("\n".join(row.name for row in rows))
            return
        limits = runner.Limits(arguments.jobs, arguments.timeout, 60 * arguments.minutes)
        multi30k = arguments.data and arguments.data / "multi30k"
        is_complete = not arguments.rows
        passed = runner.run(rows, arguments.device, arguments.out, limits, multi30k, is_complete)
    except runner.CannotStartError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
