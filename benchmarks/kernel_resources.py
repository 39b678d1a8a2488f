"""The registers and shared memory that the attention kernels take, found without a GPU.

    python benchmarks/kernel_resources.py [--capability 80 90] [--precision bf16 fp32] [--width 64]

It compiles the kernels as a launch would, for the widest head of each tiling, with and without
dropout. It exits with 1 if one of them needs more shared memory than some card has.
"""

import argparse
import itertools
import re
import subprocess
import sys
import tempfile
from functools import partialmethod
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from seqmill.nn.ranged import launch
from seqmill.nn.ranged.inputs import ROW_MULTIPLE, Inputs

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Cards of compute capability 8.6, 8.9 and 12.0 allow a block the least shared memory.
SHARED_BYTES = 99 * 1024


class Resources(NamedTuple):
    """What one compiled kernel takes."""

    name: str
    registers: int  # For each thread.
    spilled_bytes: int  # For each thread.
    shared_bytes: int
    ptx: str


def compile_kernels(capability, dtype, width, has_dropout):
    """Compile the three kernels of causal self-attention, and return their `Resources`."""
    heads = 4
    own = torch.empty(ROW_MULTIPLE, 3, heads, width, dtype=dtype)
    ranges = torch.zeros(2, len(own), dtype=torch.int32)
    dropout = (torch.zeros(len(own), heads, dtype=torch.int64), torch.ones(len(own)))
    inputs = Inputs(own, None, ranges, ranges, True, *(dropout if has_dropout else (None, None)))
    out, log_sums = inputs.empty_outputs()
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Triton keeps a cache for each device.
        get_current_stream=lambda device: 0,
    )
    compiled = []

    def compile_only(kernel, run, *arguments, **options):
        compiled.append(run(kernel, *arguments, **options | {"warmup": True}))

    run = partialmethod(compile_only, triton.JITFunction.run)
    with (
        mock.patch.object(triton.JITFunction, "run", run),
        mock.patch.object(type(triton.runtime.driver), "active", driver),
    ):
        launch.forward(inputs, out, log_sums)
        launch.backward(inputs, out, log_sums, out, inputs.empty_grads())
    return [_measure(kernel) for kernel in compiled]


def _measure(kernel):
    """Return the `Resources` of a compiled kernel, as NVIDIA's `cuobjdump` reports them."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Resources(kernel.name, registers, stack, kernel.metadata.shared, kernel.asm["ptx"])


def main():
    """Print a line for each case that the command line chooses."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "--capability", type=int, nargs="+", default=[80, 90], help="Compile for these cards."
    )
    parser.add_argument(
        "--precision", choices=DTYPES, nargs="+", default=["bf16", "fp32"], help="Use these types."
    )
    parser.add_argument(
        "--width", type=int, nargs="+", default=[64, 128, 256], help="Use heads of these widths."
    )
    arguments = parser.parse_args()
    print("Registers / spilled bytes / shared KiB of forward, backward_queries and backward_keys")
    fits = True
    for capability, precision, width, has_dropout in itertools.product(
        arguments.capability, arguments.precision, arguments.width, (False, True)
    ):
        kernels = compile_kernels(capability, DTYPES[precision], width, has_dropout)
        cells = [
            f"{x.registers:6} /{x.spilled_bytes:4} /{x.shared_bytes // 1024:3}" for x in kernels
        ]
        case = f"sm_{capability} {precision} {width:3} {'dropout' if has_dropout else '':7}"
        print(case, *cells, flush=True)
        fits &= all(x.shared_bytes <= SHARED_BYTES for x in kernels)
    sys.exit(0 if fits else 1)


if __name__ == "__main__":
    main()
