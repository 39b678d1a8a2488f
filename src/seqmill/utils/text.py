"""Bytes to lines: the one place that knows about encodings, compression and line ends.

Only LF or CRLF ends a line, so that stray control characters cannot shift one file of a pair
against the other. The exception is a file with CRs and no LF at all, which is split at CR.
"""

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_CHUNK_BYTES = 2**17
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")
PARQUET = b"PAR1\x15"  # A Parquet file begins with these bytes.
# These are the first bytes of files that are often mistaken for text, and what to tell the user.
_NOT_TEXT = {
    PARQUET: "is Parquet, and this must be a text file",
    b"PK\3\4": "is a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Office file; save it as CSV or as text",
}
# This allows the longest window, which `zstd --long=31` writes.
_ZSTD_OPTIONS = {zstd.DecompressionParameter.window_log_max: 31}


def check_encoding(name: str) -> str:
    """Return Python's own name for a text encoding, or raise a ValueError if it knows none."""
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("not an encoding that Python knows; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


def read_lines(
    path: Path, encoding: str = "utf-8", option: str | None = "data.encoding"
) -> Iterator[str]:
    """Return an iterator over the lines of a file, which may be compressed, without their ends.

    `option` is the recipe key or command-line option that sets the encoding, for errors to name.
    It is None for a file whose encoding the user cannot set.
    """
    return chain.from_iterable(read_blocks(path, encoding, option))


def read_blocks(path: Path, encoding: str, option: str | None) -> Iterator[list[str]]:
    """Yield the lines of `read_lines` in lists, as many at a time as have been read."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield from stream_blocks(file, str(path), encoding, option)


def stream_blocks(
    stream: io.BufferedReader, name: str, encoding: str, option: str | None
) -> Iterator[list[str]]:
    """Yield a stream's lines in blocks, each as soon as it arrives, so that a pipe gets answers.

    `name` stands for the stream in errors, and `option` is as in `read_lines`.
    """
    splitter = _LineSplitter(name)
    try:
        for text in _decode(_read_chunks(stream, name), encoding):
            if "\0" in text:
                line = splitter.lines_read + text.count("\n", 0, text.index("\0")) + 1
                raise InputError(
                    f"{name}:{line}: holds a NUL byte, so it is not text in this encoding; "
                    f"if it is UTF-16 without a byte-order mark, {_advise(option, 'utf-16-le')}"
                )
            if lines := splitter.feed(text):
                yield lines
    except UnicodeDecodeError as error:
        codec = error.encoding.replace("charmap", encoding)
        line = splitter.line_number_after(error.object[: error.start].decode(codec, "replace"))
        raise InputError(
            f"{name}:{line}: byte 0x{error.object[error.start]:02x} is not valid here in "
            f"{codec}; if the file has another encoding, {_advise(option, 'cp1252')}"
        ) from None
    except UnicodeError as error:
        raise InputError(f"{name}: {error}; check {option or encoding}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(
            f"{name}: cannot be read beyond line {splitter.lines_read}: {error}"
        ) from error
    if lines := splitter.finish():
        yield lines


class _LineSplitter:
    """A buffer that takes text in pieces of any size, and gives back whole lines."""

    def __init__(self, name: str) -> None:
        self.lines_read = 0
        self._name = name
        self._line_end = "\n"
        self._pending: list[str] = []  # This is the text since the last line end.
        self._pending_length = 0

    def feed(self, text: str) -> list[str]:
        """Take the next piece of text, and return the lines that it completes."""
        if self._pending_length + len(text) > RECORD_CHARACTERS:
            self._check_long_line(text)
        self._pending.append(text)
        self._pending_length += len(text)
        if self._line_end not in text:
            return []
        *lines, unfinished = "".join(self._pending).split(self._line_end)
        self._pending = [unfinished]
        self._pending_length = len(unfinished)
        self.lines_read += len(lines)
        return [line.removesuffix("\r") for line in lines]

    def finish(self) -> list[str]:
        """Return the lines that remain at the end: one with no line end, or all of a CR file."""
        text = "".join(self._pending)
        if not text:
            return []
        text = text.removesuffix("\r")
        return [text] if self.lines_read else text.split("\r")

    def line_number_after(self, text: str) -> int:
        """Return the number, from 1, of the line that would be reached by also feeding `text`."""
        unsplit = "".join(self._pending) + text
        line_ends = self.lines_read + unsplit.count("\n")
        if line_ends == 0:
            line_ends = unsplit.count("\r")
        return line_ends + 1

    def _check_long_line(self, text: str) -> None:
        """Raise if `text` takes the line over the limit, unless the lines prove to end with CR."""
        if self.lines_read == 0 and "\n" not in text and "\r" in text:
            self._line_end = "\r"  # Too much has come without an LF for one to be waited for.
        elif self._pending_length + len(text.partition(self._line_end)[0]) > RECORD_CHARACTERS:
            raise InputError(
                f"{self._name}:{self.lines_read + 1}: {too_long('the line')}; break it up"
            )


def _advise(option: str | None, example: str) -> str:
    """Return the advice on a wrong encoding: to set `option` if there is one, or to convert."""
    return f"name it, as in {option}={example}" if option else "save it as UTF-8"


def _read_chunks(stream: io.BufferedReader, name: str) -> Iterator[bytes]:
    """Yield a stream's bytes in chunks, decompressed if its first bytes say that they must be."""
    head = stream.peek(10)
    if not head:
        return
    for magic, problem in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{name} {problem}")
    source: io.BufferedIOBase = stream
    if head.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=stream)
    elif head.startswith(b"\xfd7zXZ\0"):
        source = lzma.LZMAFile(stream)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        source = bz2.BZ2File(stream)
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # The second is pzstd's.
        source = zstd.ZstdFile(stream, options=_ZSTD_OPTIONS)  # type: ignore[arg-type]
    # `read1` returns what a pipe has so far, where `read` would wait for a full chunk.
    read = stream.read1 if source is stream else source.read
    while chunk := read(_CHUNK_BYTES):
        yield chunk


def _decode(chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    """Yield the text of each chunk. A byte-order mark overrules `encoding`, and is dropped."""
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(mark.startswith(head) for mark in _BYTE_ORDER_MARKS):
            break
    for mark, marked_encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            head = head.removeprefix(mark)
            encoding = marked_encoding
            break
    decoder = codecs.getincrementaldecoder(encoding)()
    for chunk in chain([head], chunks):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)
