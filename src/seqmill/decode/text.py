"""Tidying generated text for output."""

import re

from seqmill.decode.options import SubwordMarks

LINE_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# SentencePiece spells a character that it has no piece for by its bytes.
_BYTE_PIECES = re.compile(r"(?<!\S)(?:<0x[0-9A-F]{2}>(?: |\Z))+")


def one_line(text: str) -> str:
    """Put a space in place of whatever any reader might take for a line end."""
    return LINE_BREAKS.sub(" ", text)


def join_subwords(text: str, marks: SubwordMarks | None) -> str:
    """Join subwords into words, by their `@@ ` or `▁` marks. Text without any stays as it is."""
    if marks == "bpe":
        return text.replace("@@ ", "").removesuffix("@@")
    if marks == "sentencepiece" and ("▁" in text or _BYTE_PIECES.search(text)):
        return _BYTE_PIECES.sub(_spelt_text, text).replace(" ", "").replace("▁", " ").strip()
    return text


def _spelt_text(pieces: re.Match[str]) -> str:
    """Return the text of a run of SentencePiece's byte pieces, with its spaces as `▁`."""
    content = bytes.fromhex(re.sub("<0x|>", "", pieces[0]))
    return content.decode(errors="replace").replace(" ", "▁")
