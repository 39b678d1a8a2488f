"""The input and output files of the commands that answer lines."""

import io
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from seqmill.cli.protected_files import check_output
from seqmill.cli.standard_streams import require_stdin, require_stdout
from seqmill.core.results import Prompt
from seqmill.data.binarised import BinarisedCorpus, BinarisedSide
from seqmill.utils.errors import InputError
from seqmill.utils.files import atomic_write, naming_full_disk
from seqmill.utils.messages import counted
from seqmill.utils.text import check_encoding, read_blocks, read_lines, stream_blocks

_ENCODING_OPTION = "--encoding"
_DESCRIPTOR_FOLDERS = [Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")]
_SENTENCES_AT_ONCE = 2048


class _LineFile(NamedTuple):
    """One input, which is read a block of lines at a time."""

    name: str
    lines: int | None  # This is unknown for a pipe.
    blocks: Iterator[Sequence[str]]


class LinePrompts:
    """The prompts of a command: one for each input line, with its reference and its prefix.

    Regular files are checked to pair line for line before any work is done.
    """

    keeps_line_breaks = False  # Whether a prompt, and so its answer, may span lines.

    def __init__(
        self,
        source: Path | None,
        reference: Path | None,
        prefix: Path | None,
        encoding: str,
        shard: str | None,
        other_references: Sequence[Path] = (),
    ) -> None:
        """Open the files. Without a `source`, the input is stdin."""
        known_encoding(encoding)
        self.files = [path for path in (source, reference, *other_references, prefix) if path]
        self._shard, self._shard_count = _parse_shard(shard)
        self.binarised = BinarisedCorpus.at("--input", source, "test") if source else None
        if self.binarised:
            self._source = _open_binarised(self.binarised.side(0))
            sides = self.binarised.parts[0]
            indexes = [path.with_suffix(".idx") for path in sides]
            self.files += [*sides, *indexes, *self.binarised.dictionaries]
        else:
            self._source = _open_lines(source, encoding)
        self.name = self._source.name

        # The files that pair with the source: each reference, and then the prefix.
        self._paired = [
            _open_lines(path, encoding) for path in (reference, *other_references) if path
        ]
        if not self._paired and self.binarised and self.binarised.parts[0][1].exists():
            self._paired.append(_open_binarised(self.binarised.side(1)))
        self.has_references = bool(self._paired)
        self._has_prefix = prefix is not None
        if prefix:
            self._paired.append(_open_lines(prefix, encoding))
        lines = self._source.lines
        for file in self._paired:
            if lines is not None and file.lines is not None and lines != file.lines:
                raise self._mismatch_error(lines, file, file.lines)

    def blocks(self) -> Iterator[list[Prompt]]:
        """Yield this shard's prompts, as soon as each block of lines has arrived."""
        readers = [chain.from_iterable(file.blocks) for file in self._paired]
        lines_read = 0
        for sources in self._source.blocks:
            columns = [list(islice(lines, len(sources))) for lines in readers]
            for file, column in zip(self._paired, columns, strict=True):
                if len(column) < len(sources):
                    total = lines_read + len(sources) + sum(map(len, self._source.blocks))
                    raise self._mismatch_error(total, file, lines_read + len(column))
            yield [
                self._make_prompt(index + 1, *row)
                for index, row in enumerate(zip(sources, *columns, strict=True), lines_read)
                if self._in_shard(index)
            ]
            lines_read += len(sources)
        for file, lines in zip(self._paired, readers, strict=True):
            left_over = sum(1 for _ in lines)
            if left_over:
                raise self._mismatch_error(lines_read, file, lines_read + left_over)

    def _make_prompt(self, line: int, source: str, *paired_lines: str) -> Prompt:
        """Return the prompt of a source line and of each paired file's line."""
        references = list(paired_lines)
        prefix = references.pop() if self._has_prefix else None
        reference = references.pop(0) if references else None
        return Prompt(line, source, reference, prefix, other_references=tuple(references))

    def _in_shard(self, index: int) -> bool:
        """Return whether the input with this number, counted from 0, is in this shard."""
        return index % self._shard_count == self._shard - 1

    def _mismatch_error(self, lines: int, other: _LineFile, other_lines: int) -> InputError:
        """Return the error for an input and a paired file that have these numbers of lines."""
        return InputError(
            f"{self.name} has {counted(lines, 'line')} but {other.name} has "
            f"{counted(other_lines, 'line')}; they must pair line for line"
        )


class BlockPrompts(LinePrompts):
    """Prompts that are each the lines between blank ones, numbered by their first line."""

    keeps_line_breaks = True

    def blocks(self) -> Iterator[list[Prompt]]:
        """Yield this shard's prompts that end in each block of input lines."""
        if self._paired:
            raise InputError("--document block cannot be combined with --reference or --prefix")
        pending: list[str] = []
        line_number = 0
        index = 0
        for lines in chain(self._source.blocks, [[""]]):
            prompts = []
            for line in lines:
                line_number += 1
                if line.strip():
                    pending.append(line)
                elif pending:
                    if self._in_shard(index):
                        prompts.append(Prompt(line_number - len(pending), "\n".join(pending)))
                    pending = []
                    index += 1
            yield prompts


def open_prompts(
    document: str,
    source: Path | None,
    reference: Path | None,
    prefix: Path | None,
    encoding: str,
    shard: str | None,
    other_references: Sequence[Path] = (),
) -> LinePrompts:
    """Open a command's input, in which a prompt is what `--document` says: a line or a block."""
    prompts_type = LinePrompts if document == "line" else BlockPrompts
    return prompts_type(source, reference, prefix, encoding, shard, other_references)


def known_encoding(encoding: str) -> str:
    """Return the value of `--encoding`, or raise if there is no such encoding."""
    try:
        return check_encoding(encoding)
    except ValueError as error:
        raise InputError(f"{_ENCODING_OPTION}={encoding}: {error}") from None


def read_dictionary(path: Path, encoding: str) -> dict[str, str]:
    """Read lines of a source word and its target word. Later lines win."""
    dictionary: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding, _ENCODING_OPTION), 1):
        words = line.split()
        if len(words) == 1:
            raise InputError(f"{path}:{number}: expected a source word and a target word")
        if words:
            dictionary[words[0]] = words[1]
    return dictionary


@contextmanager
def open_output(output: Path | None, inputs: list[Path]) -> Iterator[BinaryIO]:
    """Open `--output`, or stdout. A regular file is replaced only when the new one is whole."""
    check_output(output, inputs)
    if output is None:
        require_stdout("name a file with --output")
        with naming_full_disk("stdout"):
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        return
    # /dev/stdout may lead to a regular file, which the shell has open and must not be replaced.
    in_place = output.parent in _DESCRIPTOR_FOLDERS or (output.exists() and not output.is_file())
    with naming_full_disk(output), ExitStack() as stack:
        try:
            target = output if in_place else stack.enter_context(atomic_write(output.resolve()))
            file = stack.enter_context(target.open("ab"))
            if not in_place and output.exists():
                shutil.copymode(output, target)
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from error
        yield file


def _open_lines(path: Path | None, encoding: str) -> _LineFile:
    """Open a text file, a pipe, or stdin. A regular file is read once now, to count its lines."""
    if path is None:
        require_stdin()
        stdin = cast(io.BufferedReader, sys.stdin.buffer)
        blocks = stream_blocks(stdin, "stdin", encoding, _ENCODING_OPTION)
        return _LineFile("stdin", None, _with_terminal_prompt(blocks) if stdin.isatty() else blocks)
    lines = None
    if not path.is_fifo() and not path.is_char_device():
        lines = sum(map(len, read_blocks(path, encoding, _ENCODING_OPTION)))
        if not lines:
            raise InputError(f"{path} is empty")
    return _LineFile(str(path), lines, read_blocks(path, encoding, _ENCODING_OPTION))


def _open_binarised(side: BinarisedSide) -> _LineFile:
    """Open one side of a split in fairseq's `data-bin`, as lines of tokens."""
    sentences = iter(side)
    blocks = iter(lambda: list(islice(sentences, _SENTENCES_AT_ONCE)), [])
    return _LineFile(str(side.path), len(side), blocks)


def _with_terminal_prompt(blocks: Iterator[list[str]]) -> Iterator[list[str]]:
    """Yield the blocks that someone types, and show a prompt on stderr before each."""
    print("Type a line and press Enter; Ctrl-D ends.\n> ", end="", file=sys.stderr, flush=True)
    for block in blocks:
        yield block
        print("> ", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)


def _parse_shard(shard: str | None) -> tuple[int, int]:
    """Read `--shard I/N` as the two numbers. Without it, there is one shard."""
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "1/1" if shard is None else shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {shard}: should be I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])
