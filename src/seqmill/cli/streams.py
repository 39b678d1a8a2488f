"""The files and streams of `seqmill generate` and `seqmill score`."""

import io
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from seqmill.core.results import Prompt
from seqmill.data.binarised import Binarised, BinarisedSide
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write
from seqmill.utils.messages import counted
from seqmill.utils.text import check_encoding, read_blocks, read_lines, stream_blocks

_OPTION = "--encoding"
_DESCRIPTORS = [Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")]
_SENTENCES_AT_ONCE = 2048


class _Column(NamedTuple):
    name: str
    lines: int | None  # Unknown for a pipe.
    blocks: Iterator[Sequence[str]]


class Prompts:
    """The input, with its references and prefixes. Regular files are checked before any work."""

    keeps_line_breaks = False  # Whether a prompt, and so its answer, may span lines.

    def __init__(
        self,
        source: Path | None,
        reference: Path | None,
        prefix: Path | None,
        encoding: str,
        shard: str | None,
    ) -> None:
        known_encoding(encoding)
        self.files = [path for path in (source, reference, prefix) if path is not None]
        self._shard, self._shards = _parse_shard(shard)
        self.binarised = Binarised.at("--input", source, "test") if source else None
        lines = partial(_lines, encoding=encoding)
        self._source = _sentences(self.binarised.side(0)) if self.binarised else lines(source)
        self.name = self._source.name
        self._others = [lines(path) if path else None for path in (reference, prefix)]
        if self.binarised and not reference and self.binarised.parts[0][1].exists():
            self._others[0] = _sentences(self.binarised.side(1))
        self.has_references = self._others[0] is not None
        for other in filter(None, self._others):
            if None not in (self._source.lines, other.lines) and self._source.lines != other.lines:
                raise self._unequal(self._source.lines or 0, other, other.lines or 0)

    def blocks(self) -> Iterator[list[Prompt]]:
        """This shard's prompts, as soon as they have arrived."""
        others = {n: chain.from_iterable(x.blocks) for n, x in enumerate(self._others) if x}
        read = 0
        for sources in self._source.blocks:
            columns: list[Sequence[str | None]] = [[None] * len(sources)] * 2
            for n, lines in others.items():
                columns[n] = list(islice(lines, len(sources)))
                if len(columns[n]) < len(sources):
                    total = read + len(sources) + sum(map(len, self._source.blocks))
                    raise self._unequal(total, self._others[n], read + len(columns[n]))
            rows = enumerate(zip(sources, *columns, strict=True), read)
            yield [Prompt(n + 1, *row) for n, row in rows if n % self._shards == self._shard - 1]
            read += len(sources)
        for n, lines in others.items():
            if spare := sum(1 for _ in lines):
                raise self._unequal(read, self._others[n], read + spare)

    def _unequal(self, count: int, other: _Column | None, other_count: int) -> InputError:
        assert other is not None
        return InputError(
            f"{self._source.name} has {counted(count, 'line')} but {other.name} has "
            f"{counted(other_count, 'line')}; they must pair line for line"
        )


class Blocks(Prompts):
    """Each prompt is the lines between blank ones, and has the number of its first."""

    keeps_line_breaks = True

    def blocks(self) -> Iterator[list[Prompt]]:
        if any(self._others):
            raise InputError("--document block cannot be combined with --reference or --prefix")
        held, read, count = list[str](), 0, 0
        for lines in chain(self._source.blocks, [[""]]):
            prompts = []
            for line in lines:
                read += 1
                if line.strip():
                    held.append(line)
                elif held:
                    if count % self._shards == self._shard - 1:
                        prompts.append(Prompt(read - len(held), "\n".join(held)))
                    held, count = [], count + 1
            yield prompts


def known_encoding(encoding: str) -> str:
    try:
        return check_encoding(encoding)
    except ValueError as error:
        raise InputError(f"{_OPTION}={encoding}: {error}") from None


def _lines(path: Path | None, encoding: str) -> _Column:
    if path is None:
        stdin = cast(io.BufferedReader, sys.stdin.buffer)
        blocks = stream_blocks(stdin, "stdin", encoding, _OPTION)
        return _Column("stdin", None, _asking(blocks) if stdin.isatty() else blocks)
    count = None
    if not path.is_fifo() and not path.is_char_device():
        count = sum(map(len, read_blocks(path, encoding, _OPTION)))
        if not count:
            raise InputError(f"{path} is empty")
    return _Column(str(path), count, read_blocks(path, encoding, _OPTION))


def _asking(blocks: Iterator[list[str]]) -> Iterator[list[str]]:
    print("Type a line and press Enter; Ctrl-D ends.\n> ", end="", file=sys.stderr, flush=True)
    for block in blocks:
        yield block
        print("> ", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)


def _sentences(sentences: BinarisedSide) -> _Column:
    reader = iter(sentences)
    blocks = iter(lambda: list(islice(reader, _SENTENCES_AT_ONCE)), [])
    return _Column(str(sentences.path), len(sentences), blocks)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", "1/1" if shard is None else shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {shard}: should be I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])


def read_replacements(path: Path, encoding: str) -> dict[str, str]:
    """Lines of a source word and its target word. Later lines win."""
    table: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding, _OPTION), 1):
        words = line.split()
        if len(words) == 1:
            raise InputError(f"{path}:{number}: expected a source word and a target word")
        table |= {words[0]: words[1]} if words else {}
    return table


@contextmanager
def opened(output: Path | None, inputs: list[Path]) -> Iterator[BinaryIO]:
    """UTF-8 output. A regular file is replaced only once its successor is complete."""
    if output is None:
        yield sys.stdout.buffer
        return
    if output.is_file() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"--output {output} is also an input; name another file")
    # /dev/stdout may lead to a regular file, which the shell has open and must not be replaced.
    direct = output.parent in _DESCRIPTORS or (output.exists() and not output.is_file())
    with ExitStack() as stack:
        try:
            target = output if direct else stack.enter_context(atomic_write(output.resolve()))
            file = stack.enter_context(target.open("ab"))
            if not direct and output.exists():
                shutil.copymode(output, target)
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from error
        yield file
