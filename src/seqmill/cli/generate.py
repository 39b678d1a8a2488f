"""The files and streams of `seqmill generate`."""

import io
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from seqmill.decode.metrics import text_scores
from seqmill.decode.output import Format, Search, best_text, render
from seqmill.errors import InputError
from seqmill.files import staged
from seqmill.messages import counted, log
from seqmill.model import Model
from seqmill.text import check_encoding, read_blocks, read_lines, stream_blocks

_OPTION = "--encoding"
_DESCRIPTORS = [Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")]


class Lines:
    """The input and its references. Regular files are checked through before any work is done."""

    def __init__(self, source: Path | None, reference: Path | None, encoding: str) -> None:
        try:
            check_encoding(encoding)
        except ValueError as error:
            raise InputError(f"{_OPTION}={encoding}: {error}") from None
        self.source, self.reference, self._encoding = source, reference, encoding
        self.references = list(read_lines(reference, encoding, _OPTION)) if reference else None
        if self.references == []:
            raise InputError(f"{reference} is empty")
        if source is not None and not source.is_fifo() and not source.is_char_device():
            count = sum(len(block) for block in self.blocks())
            if not count:
                raise InputError(f"{source} is empty")
            self.check_count(count)

    def blocks(self) -> Iterator[list[str]]:
        if self.source is not None:
            return read_blocks(self.source, self._encoding, _OPTION)
        stdin = cast(io.BufferedReader, sys.stdin.buffer)
        return stream_blocks(stdin, "stdin", self._encoding, _OPTION)

    def check_count(self, count: int) -> None:
        if self.references is not None and count != len(self.references):
            raise InputError(
                f"{self.source or 'stdin'} has {counted(count, 'line')} but {self.reference} has "
                f"{counted(len(self.references), 'line')}; they must pair line for line"
            )


def generate_file(
    model: Model, lines: Lines, output: Path | None, search: Search, style: Format
) -> None:
    count, outputs, started = 0, [], time.perf_counter()
    with _opened(output, [lines.source, lines.reference]) as file:
        for sources, results in model._stream(lines.blocks(), search):
            for source, found in zip(sources, results, strict=True):
                count += 1
                file.write(render(style, count, source, found, search.nbest).encode())
                if lines.references is not None:
                    outputs.append(best_text(found))
            file.flush()
        lines.check_count(count)
    seconds = time.perf_counter() - started
    log.info(f"{counted(count, 'line')} in {seconds:.1f} s ({count / seconds:.1f} a second)")
    if lines.references is not None:
        scores = text_scores(outputs, lines.references)
        for name, label in (("bleu", "BLEU"), ("chrf", "chrF")):
            log.info("%s %.2f  %s", label, *scores[name])


@contextmanager
def _opened(output: Path | None, inputs: list[Path | None]) -> Iterator[BinaryIO]:
    """UTF-8 output. A regular file is replaced only once its successor is complete."""
    if output is None:
        yield sys.stdout.buffer
        return
    if output.is_file() and any(path is not None and output.samefile(path) for path in inputs):
        raise InputError(f"--output {output} is also an input; name another file")
    # /dev/stdout may lead to a regular file, which the shell has open and must not be replaced.
    direct = output.parent in _DESCRIPTORS or (output.exists() and not output.is_file())
    with ExitStack() as stack:
        try:
            target = output if direct else stack.enter_context(staged(output.resolve()))
            file = stack.enter_context(target.open("ab"))
            if not direct and output.exists():
                shutil.copymode(output, target)
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from error
        yield file
