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

_BLOCK_BYTES = 2**17
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")
PARQUET = b"PAR1\x15"
_NOT_TEXT = {
    PARQUET: "is Parquet, and this must be a text file",
    b"PK\3\4": "is a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Office file; save it as CSV or as text",
}
_LONGEST_WINDOW = {zstd.DecompressionParameter.window_log_max: 31}  # As `zstd --long=31` writes.


def check_encoding(name: str) -> str:
    """Python's own name for a text encoding, or a ValueError."""
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("not an encoding that Python knows; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


def read_lines(
    path: Path, encoding: str = "utf-8", option: str | None = "data.encoding"
) -> Iterator[str]:
    """The lines of a file, without their ends. `option` is how the user names an encoding."""
    return chain.from_iterable(read_blocks(path, encoding, option))


def read_blocks(path: Path, encoding: str, option: str | None) -> Iterator[list[str]]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        yield from stream_blocks(file, str(path), encoding, option)


def stream_blocks(
    stream: io.BufferedReader, name: str, encoding: str, option: str | None
) -> Iterator[list[str]]:
    """Lines in blocks, each as soon as it has arrived, so that a pipe gets prompt answers."""
    lines_read, pending, held, end = 0, list[str](), 0, "\n"

    def advice(example: str) -> str:
        return f"name it, as in {option}={example}" if option else "save it as UTF-8"

    try:
        for text in _decoded(_chunks(stream, name), encoding):
            if "\0" in text:
                line = lines_read + text.count("\n", 0, text.index("\0")) + 1
                raise InputError(
                    f"{name}:{line}: holds a NUL byte, so it is not text in this encoding; "
                    f"if it is UTF-16 without a byte-order mark, {advice('utf-16-le')}"
                )
            pending.append(text)
            if (held := held + len(text)) > RECORD_CHARACTERS:
                if not lines_read and "\n" not in text and "\r" in text:
                    end = "\r"  # Too much has come without an LF for one to be waited for.
                if held - len(text) + len(text.partition(end)[0]) > RECORD_CHARACTERS and (
                    lines_read or end == "\n"
                ):
                    raise InputError(
                        f"{name}:{lines_read + 1}: {too_long('the line')}; break it up"
                    )
            if end in text:
                *lines, rest = "".join(pending).split(end)
                pending, held = [rest], len(rest)
                lines_read += len(lines)
                yield [line.removesuffix("\r") for line in lines]
    except UnicodeDecodeError as error:
        used = error.encoding.replace("charmap", encoding)
        before = "".join(pending) + error.object[: error.start].decode(used, "replace")
        line = (lines_read + before.count("\n") or before.count("\r")) + 1
        raise InputError(
            f"{name}:{line}: byte 0x{error.object[error.start]:02x} is not valid here in "
            f"{used}; if the file has another encoding, {advice('cp1252')}"
        ) from None
    except UnicodeError as error:
        raise InputError(f"{name}: {error}; check {option or encoding}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"{name}: cannot be read beyond line {lines_read}: {error}") from error
    if rest := "".join(pending):
        rest = rest.removesuffix("\r")
        yield [rest] if lines_read else rest.split("\r")


def _chunks(stream: io.BufferedReader, name: str) -> Iterator[bytes]:
    head = stream.peek(10)
    if not head:
        return
    for mark, problem in _NOT_TEXT.items():
        if head.startswith(mark):
            raise InputError(f"{name} {problem}")
    source: io.BufferedIOBase = stream
    if head.startswith(b"\x1f\x8b"):
        source = gzip.GzipFile(fileobj=stream)
    elif head.startswith(b"\xfd7zXZ\0"):
        source = lzma.LZMAFile(stream)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        source = bz2.BZ2File(stream)
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # pzstd's begins so.
        source = zstd.ZstdFile(stream, options=_LONGEST_WINDOW)  # type: ignore[arg-type]
    read = stream.read1 if source is stream else source.read
    while chunk := read(_BLOCK_BYTES):
        yield chunk


def _decoded(chunks: Iterator[bytes], encoding: str) -> Iterator[str]:
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(mark.startswith(head) for mark in _MARKS):
            break
    for mark, marked_encoding in _MARKS.items():
        if head.startswith(mark):
            head, encoding = head[len(mark) :], marked_encoding
            break
    decoder = codecs.getincrementaldecoder(encoding)()
    for chunk in chain([head], chunks):
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)
