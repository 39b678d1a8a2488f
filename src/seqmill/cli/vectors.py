"""How `seqmill embed` writes its vectors, in constant memory."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from seqmill.cli.failures import Failures
from seqmill.cli.formats import json_line
from seqmill.cli.prompts import Entry, Prompts
from seqmill.cli.streams import open_output
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.predictor import Predictor
from seqmill.core.results import Embedded, Result
from seqmill.inference.outcomes import Outcomes
from seqmill.utils.errors import InputError
from seqmill.utils.messages import counted, log

_LINES_AT_ONCE = 512
_Results = Iterator[tuple[Entry, Result[Embedded]]]


def is_array_file(output: Path | None) -> bool:
    """Return whether `--output` asks for a NumPy array, and not for JSON Lines."""
    return output is not None and output.suffix == ".npy"


def write_vectors(
    predictor: Predictor, prompts: Prompts, options: EmbeddingOptions, output: Path | None
) -> None:
    """Embed every prompt, and write a `.npy` array or JSON Lines."""
    predictor.require("embed")
    as_array = is_array_file(output)
    if as_array and options.pooling == "none":
        raise InputError(
            "--pooling none gives lines of unequal size, which need JSON Lines, not .npy"
        )
    started = time.perf_counter()
    failures = Failures(prompts.name)
    results = _embed_all(predictor, prompts, options, failures)
    with open_output(output, prompts.files) as file:
        if as_array:
            lines = _write_array(results, file)
        else:
            lines = _write_json_lines(results, file, per_token=options.pooling == "none")
    log.info(f"{counted(lines, 'line')} in {time.perf_counter() - started:.1f} s")
    failures.raise_if_any(f"in {output}, the row of such a line is NaN" if as_array else None)


def _embed_all(
    predictor: Predictor, prompts: Prompts, options: EmbeddingOptions, failures: Failures
) -> _Results:
    """Yield each entry with its result, and then count the lines that were cut.

    A recurrent model's state passes from block to block.
    """
    state = None
    outcomes = Outcomes()
    for block in prompts.blocks():
        for start in range(0, len(block), _LINES_AT_ONCE):
            entries = block[start : start + _LINES_AT_ONCE]
            results = predictor.embed([entry.prompt for entry in entries], options, state)
            for entry, result in zip(entries, results, strict=True):
                failures.add(result)
                outcomes.add([result])
                if result.outputs:
                    state = result.outputs[0].state
                yield entry, result
    outcomes.log()


def _write_array(results: _Results, file: BinaryIO) -> int:
    """Write the vectors in NumPy's format, with NaN for a line that failed, and count the rows.

    They pass through a temporary file, since the header comes first and holds that number.
    """
    lines = 0
    written = 0  # Failed lines wait for a later vector, which shows how large a row is.
    shape: tuple[int, ...] = (0,)
    with tempfile.TemporaryFile(dir=Path(file.name).parent) as body:
        for _, result in results:
            lines += 1
            for embedded in result.outputs:
                shape = embedded.vectors.shape
                body.write(_failed_rows(lines - 1 - written, shape))
                body.write(embedded.vectors.astype("<f4").tobytes())
                written = lines
        body.write(_failed_rows(lines - written, shape))
        header = {"descr": "<f4", "fortran_order": False, "shape": (lines, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        body.seek(0)
        shutil.copyfileobj(body, file)
    return lines


def _failed_rows(count: int, shape: tuple[int, ...]) -> bytes:
    """Return this many rows of NaN, each of this shape."""
    return np.full((count, *shape), np.nan, "<f4").tobytes()


def _write_json_lines(results: _Results, file: BinaryIO, per_token: bool) -> int:
    """Write one object for each result as it comes, and return their number."""
    names = ("tokens", "vectors") if per_token else ("vector",)
    lines = 0
    for entry, result in results:
        record: dict[str, Any] = {"line": result.line}
        if result.error is not None:
            record["error"] = result.error
        else:
            (embedded,) = result.outputs
            # Going by way of text gives each number only the digits that float32 needs.
            values = embedded.vectors.astype(str).astype(float).tolist()
            record |= (
                {"tokens": embedded.tokens, "vectors": values} if per_token else {"vector": values}
            )
        file.write(json_line(record, entry.fields, names).encode())
        file.flush()
        lines += 1
    return lines
