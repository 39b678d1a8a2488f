import bz2
import codecs
import gzip
import io
import lzma

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqmill import InputError
from seqmill.utils.text import read_blocks, read_lines

LINES = ["Ein Hund läuft.", "", 'a\tTAB and a " mark', "汉字 😀", "last"]
TEXT = "\n".join(LINES) + "\n"


class Trickle(io.RawIOBase):
    """A pipe that gives a few bytes at a time."""

    def __init__(self, content, size):
        self.content, self.size = io.BytesIO(content), size

    def __str__(self):
        return "f"

    def open(self, mode):
        return io.BufferedReader(self)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[: self.size])


def read(content, encoding="utf-8", size=1 << 20):
    return list(read_lines(Trickle(content, size), encoding))


SAVED = {
    "clean": TEXT.encode(),
    "mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr only": TEXT.replace("\n", "\r").encode(),
    "no final newline": TEXT.removesuffix("\n").encode(),
    "utf-16-le": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "csv on windows": TEXT.replace("\n", "\r\r\n").encode(),
    "joined": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "gzip": gzip.compress(TEXT.encode("utf-16"), mtime=0),
    "xz": lzma.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_any_way_of_saving_gives_the_clean_lines(way):
    assert read(SAVED[way]) == LINES


@pytest.mark.parametrize("inside", "\r\u2028\u2029\x85\f\v\x1c\x1d\x1e")
def test_only_lf_ends_a_line(inside):
    assert read(f"a{inside}b\nc\n".encode()) == [f"a{inside}b", "c"]


line = st.text(st.characters(codec="utf-8", exclude_characters="\n\0\ufeff\x1f")).filter(
    lambda text: not text.endswith("\r")
)


@given(
    st.lists(line, min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 9),
)
def test_lines_survive_any_chunking(lines, end, encoding, size):
    content = "".join(text + end for text in lines).encode(encoding)
    assert read(content, "utf-32" if encoding == "utf-32" else "utf-8", size) == lines


@pytest.mark.parametrize(
    "encoding", ["cp1251", "koi8-r", "cp866", "gb18030", "euc-jp", "utf-16-be"]
)
def test_any_of_python_s_encodings_may_be_named(encoding):
    assert read("Пёс\nда\n".encode(encoding), encoding, size=3) == ["Пёс", "да"]


def test_a_pipe_s_first_line_is_answered_however_short():
    pipe = Trickle(b"a\nb\n", 2)
    assert next(read_blocks(pipe, "utf-8", None)) == ["a"] and pipe.content.tell() == 2


def test_a_stray_nul_is_text():
    assert read(b"a\0b\nc\0\n") == ["a\0b", "c\0"]


@pytest.mark.parametrize("size", [1, 7, 1 << 20])
def test_bad_bytes_are_named_by_line_with_the_key(size):
    content = "one\ntwo\nläuft\n".encode("cp1252")
    with pytest.raises(InputError, match=r"f:3: byte 0xe4 .* data\.encoding"):
        read(content, size=size)
    assert read(content, "cp1252")[2] == "läuft"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"ok\n\x81\n", "cp1252", "f:2: byte 0x81 is not valid here in cp1252"),
        ("ok\né".encode()[:-1], "utf-8", "f:2: byte 0xc3"),
        (b"a\rb\r\xe4\r", "utf-8", "f:3: byte 0xe4"),
        ("a\nb\n".encode("utf-16")[:-1], "utf-8", "f:2: "),
        ("a\nb\n".encode("utf-16-le"), "utf-8", "f:1: .*data.encoding=utf-16-le"),
        (TEXT.replace("😀", "").encode("utf-32"), "utf-8", "f:1: .*UTF-32"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "utf-8", "f: cannot be read"),
    ],
)
def test_what_is_not_text_is_refused(content, encoding, message):
    with pytest.raises(InputError, match=message):
        read(content, encoding)
