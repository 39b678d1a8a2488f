"""What makes two texts the same example: their letters, whatever the case, spacing or Unicode form.

Model folders store these keys, so the key of a text must never change.
"""

import hashlib
import unicodedata

import regex

SHORT_BYTES = 40  # A text of at most this many bytes, once folded, may well be a label.
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")


def fold(text: str) -> str:
    """Return a text without its case, white space, invisible characters and compatibility forms."""
    if text.isascii():
        return "".join(text.lower().split())
    # Going through the upper case, and dropping the dot of İ, makes one letter of Turkish's four.
    caseless = unicodedata.normalize("NFKD", text).upper().casefold().replace("i\u0307", "i")
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", "".join(caseless.split())))


def text_key(text: str) -> int:
    """Return a 64-bit hash of a folded text, which is odd if it is short, and 0 if it is blank."""
    folded = fold(text).encode(errors="surrogatepass")
    if not folded:
        return 0
    digest = int.from_bytes(hashlib.blake2b(folded, digest_size=8).digest())
    return digest & ~1 | (len(folded) <= SHORT_BYTES)
