"""Tidying generated text for output."""

import re

from seqmill.decode.options import SubwordMarks

LINE_BREAKS = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def one_line(text: str) -> str:
    """Put a space in place of whatever any reader might take for a line end."""
    return LINE_BREAKS.sub(" ", text)


def join_subwords(text: str, marks: SubwordMarks | None) -> str:
    """Join subwords into words, by their `@@ ` or `▁` marks. Text without any stays as it is."""
    if marks == "bpe":
        return text.replace("@@ ", "").removesuffix("@@")
    if marks == "sentencepiece" and "▁" in text:
        return text.replace(" ", "").replace("▁", " ").strip()
    return text
