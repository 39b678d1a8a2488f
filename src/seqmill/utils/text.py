"""Bytes to lines. `xopen` decompresses, and `webencodings` decodes.

Only LF ends a line, so that stray control characters cannot shift one file of a pair against the
other. The exception is a file with CRs and no LF at all, which is split at CR.
"""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any, Literal, Protocol

import webencodings
from xopen import xopen

from seqmill.utils.errors import InputError
from seqmill.utils.limits import RECORD_CHARACTERS, too_long

COMPRESSED_SUFFIXES = (".gz", ".xz", ".bz2", ".zst", ".zstd")
PARQUET = b"PAR1\x15"  # A Parquet file begins with these bytes.
LFS_POINTER = b"version https://git-lfs."
_OTHER_CODE_PAGES = (
    "for Western Europe. Windows saves Central European text as cp1250, Cyrillic as cp1251, Greek "
    "as cp1253, Arabic as cp1256, Thai as cp874, Chinese as gbk or cp950, Japanese as cp932 and "
    "Korean as cp949"
)
_CHUNK_BYTES = 2**17
# Files that are mistaken for text, by an offset and the bytes there, with what to tell the user.
_NOT_TEXT = {
    (0, PARQUET): "is Parquet, which is read as a table if its name ends in .parquet",
    (0, b"PK\3\4"): "is a zip archive or a workbook; unpack it, or name a table .xlsx",
    (0, b"\xd0\xcf\x11\xe0"): "is an Office file; save it as .xlsx, CSV or text",
    (0, LFS_POINTER): "is a Git LFS pointer; `git lfs pull` fetches the file",
    (257, b"ustar\0"): "is a tar archive; unpack it with `tar xf`",
    (257, b"ustar  \0"): "is a tar archive; unpack it with `tar xf`",
}


class Source(Protocol):
    """A `Path`, or anything else that opens as bytes and has its name in messages as its `str`."""

    def open(self, mode: Literal["rb"], /) -> IO[Any]:
        """Return the bytes as a buffered stream."""


def check_encoding(name: str) -> str:
    """Return Python's own name for a text encoding, or raise a ValueError if it knows none."""
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("not an encoding that Python knows; try cp1252 or utf-16") from None
    return codecs.lookup(name).name


def read_lines(
    path: Source, encoding: str = "utf-8", option: str | None = "data.encoding"
) -> Iterator[str]:
    """Return an iterator over the lines of a file, which may be compressed, without their ends.

    `option` is the recipe key or command-line option that sets the encoding, for errors to name.
    It is None for a file whose encoding the user cannot set.
    """
    return chain.from_iterable(read_blocks(path, encoding, option))


def open_bytes(path: Source) -> IO[Any]:
    """Open a file for reading, or raise an error that names it."""
    try:
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _read_chunks(path: Source) -> Iterator[bytes]:
    """Yield a file's bytes, decompressed, and as soon as a pipe has any."""
    with open_bytes(path) as stream:
        try:
            file: Any = xopen(stream, "rb", threads=0)  # With threads, it starts other programs.
            yield from iter(lambda: file.read1(_CHUNK_BYTES), b"")
        except Exception as error:  # Each decompressor that xopen may choose has its own errors.
            raise InputError(f"{path}: cannot be read to its end: {error}") from error


def read_text(path: Source, encoding: str, option: str | None) -> Iterator[str]:
    """Yield a file's text in pieces that end anywhere. A byte-order mark overrules `encoding`."""
    advice = f"name it, as in {option}={{}}" if option else "save it as UTF-8"
    codec = codecs.lookup(encoding)
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codec), "strict")
    if codec.name.startswith("utf-32"):  # The web has no UTF-32, and takes its mark for UTF-16's.
        decoder = codec.incrementaldecoder()
    line = 1
    for index, chunk in enumerate(chain(_read_chunks(path), [b""])):
        for (offset, magic), problem in _NOT_TEXT.items():
            if index == 0 and chunk.startswith(magic, offset):
                raise InputError(f"{path} {problem}")
        # The decoder would wait for a third byte, in case the first two began a byte-order mark.
        is_short_line = index == 0 and len(chunk) < 3 and chunk.endswith(b"\n")
        try:
            text = decoder.decode(chunk, final=is_short_line or not chunk)
        except UnicodeDecodeError as error:
            used = error.encoding.replace("charmap", encoding)
            before = error.object[: error.start].decode(used, "replace")
            line += before.count("\n") or before.count("\r")
            raise InputError(
                f"{path}:{line}: byte 0x{error.object[error.start]:02x} is not valid here in "
                f"{used}; if the file has another encoding, {advice.format('cp1252')}"
                + (f" {_OTHER_CODE_PAGES}" if option else "")
            ) from None
        except UnicodeError as error:
            raise InputError(f"{path}: {error}; check {option or encoding}") from None
        line_ends = text.count("\n")
        if "\0" in text and text.count("\0") > max(2, line_ends - 2, len(text) // 200):
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(
                f"{path}:{line}: is full of NUL bytes, so it is not text in this encoding; if it "
                f"is UTF-16 without a byte-order mark, or UTF-32, "
                + advice.format("utf-16-le or utf-32")
            )
        line += line_ends
        yield text


def read_blocks(path: Source, encoding: str, option: str | None) -> Iterator[list[str]]:
    """Yield the lines of `read_lines` in lists, each as it arrives, so that a pipe gets answers."""
    line_end = "\n"
    lines_read = 0
    pending = io.StringIO(newline="")  # This is the text since the last line end.
    for text in read_text(path, encoding, option):
        if pending.tell() + len(text.partition(line_end)[0]) > RECORD_CHARACTERS:
            if lines_read or "\n" in text or "\r" not in text:
                raise InputError(f"{path}:{lines_read + 1}: {too_long('the line')}; break it up")
            line_end = "\r"  # Too much has come without an LF for one to be waited for.
        if line_end not in text:
            pending.write(text)
            continue
        *lines, unfinished = (pending.getvalue() + text).split(line_end)
        pending = io.StringIO(newline="")
        pending.write(unfinished)
        lines_read += len(lines)
        yield _tidy(lines)
    if rest := pending.getvalue():
        yield _tidy([rest] if lines_read else rest.removesuffix("\r").split("\r"))


def _tidy(lines: list[str]) -> list[str]:
    """Drop the CRs that end lines, and the byte-order marks that concatenated files keep."""
    return [line.rstrip("\r").lstrip("\ufeff") for line in lines]
