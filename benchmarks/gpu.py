"""Train every task and run every command on a GPU, and compare the results with the CPU's.

    python benchmarks/gpu.py [ROW ...] [--device cuda|cpu] [--out runs/gpu.log] [--list]

It needs no network and no data, and takes under four minutes. Each row runs in a process of its
own, so one that fails, crashes or hangs does not stop the others. The table gives each row's
difference that came closest to its limit, and the log has all of them with the commands' output.
The limits and their reasons are in gpu_checks/tolerances.py. It exits with 1 if a row failed.

With `--device cpu` the script tests itself: the CPU stands in for the GPU, and gloo for NCCL.
"""

import argparse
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
        "--timeout", type=float, default=180, help="Fail a row after this many seconds."
    )
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def set_environment(device: str) -> None:
    """Set the variables that libraries read when they are imported."""
    # Rows run side by side, and a process that has started a pool of threads cannot safely fork.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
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
        passed = runner.run(
            rows, arguments.device, arguments.out, arguments.jobs, arguments.timeout
        )
    except runner.CannotStartError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
