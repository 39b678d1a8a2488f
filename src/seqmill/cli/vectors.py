"""How `seqmill embed` writes its vectors, in constant memory."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from seqmill.api import Model
from seqmill.cli.streams import Prompts, opened
from seqmill.core.pooling import Embedded, EmbeddingOptions
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log

Numbered = Iterator[tuple[int, Embedded]]
_LINES_AT_ONCE = 512


def write_vectors(
    model: Model, prompts: Prompts, pooling: EmbeddingOptions, output: Path | None
) -> None:
    as_array = output is not None and output.suffix == ".npy"
    if as_array and pooling.pooling == "none":
        raise InputError(
            "--pooling none gives lines of unequal size, which need JSON Lines, not .npy"
        )

    embed = model._embedder(pooling)

    def each() -> Numbered:
        for block in prompts.blocks():
            for start in range(0, len(block), _LINES_AT_ONCE):
                own = block[start : start + _LINES_AT_ONCE]
                yield from zip((x.line for x in own), embed(own), strict=True)

    started = time.perf_counter()
    with opened(output, prompts.files) as file:
        lines = _array(each(), file) if as_array else _json_lines(each(), file, pooling)
    log.info(f"{counted(lines, 'line')} in {time.perf_counter() - started:.1f} s")


def _array(found: Numbered, file: BinaryIO) -> int:
    """The header comes first, and needs the number of lines."""
    lines, shape = 0, tuple[int, ...]()
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as held:
        for _, item in found:
            held.write(item.vectors.astype("<f4").tobytes())
            lines, shape = lines + 1, item.vectors.shape
        header = {"descr": "<f4", "fortran_order": False, "shape": (lines, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        held.seek(0)
        shutil.copyfileobj(held, file)
    return lines


def _json_lines(found: Numbered, file: BinaryIO, pooling: EmbeddingOptions) -> int:
    lines = 0
    for line, item in found:
        # By way of text, so that a number has only the digits that float32 needs.
        values = item.vectors.astype(str).astype(float).tolist()
        own = (
            {"tokens": item.tokens, "vectors": values}
            if pooling.pooling == "none"
            else {"vector": values}
        )
        file.write(json.dumps({"line": line, **own}).encode() + b"\n")
        file.flush()
        lines += 1
    return lines
