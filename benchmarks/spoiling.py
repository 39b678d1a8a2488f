"""Spoiling a corpus of pairs in the ways that real ones are spoilt, for cleaning.py."""

import bisect
import random
import string

KINDS = ("empty", "copied", "duplicate", "garbled", "cut", "misaligned", "wrong-language")
LOOK_ALIKES = dict(zip("eoilnmahtscur", "c01Ihnob+5evf", strict=True)) | {"m": "rn", "d": "cl"}


def spoil(pairs, foreign, share, seed):
    """Return the pairs with a share of them spoilt, and each one's kind and way of spoiling.

    `foreign` has, for each side, a list of texts in each language that is wrong there. A pair that
    is left alone has ("good", ""). Every kind gets an equal number of pairs.
    """
    draws = random.Random(seed)
    spoilt, labels = list(pairs), [("good", "")] * len(pairs)
    each = round(len(pairs) * share / len(KINDS))
    shifted = 0
    while shifted < each // 2:  # A line is lost from one file, and a few lines on from the other.
        length = min(draws.randint(1, 12), each // 2 - shifted)
        start, step = draws.randrange(1, len(pairs) - length - 1), draws.choice((1, -1))
        if all(kind == "good" for kind, _ in labels[start : start + length]):
            for row in range(start, start + length):
                spoilt[row] = (pairs[row][0], pairs[row + step][1])
                labels[row] = ("misaligned", "off by one")
            shifted += length
    free = [row for row, (kind, _) in enumerate(labels) if kind == "good" and row > 10]
    draws.shuffle(free)
    by_length = [[sorted(texts, key=size_of) for texts in side] for side in foreign]
    for kind in sorted(KINDS, key=lambda kind: kind == "duplicate"):
        rows = [free.pop() for _ in range(each - shifted if kind == "misaligned" else each)]
        for row in rows:
            labels[row] = (kind, "")
        for row in rows:
            pair, side = list(pairs[row]), draws.randrange(2)
            if kind == "misaligned":
                way, pair[side] = "at random", draws.choice(pairs)[side]
            elif kind == "duplicate":
                while labels[original := draws.randrange(row)][0] != "good":
                    pass
                way, pair = duplicate(pairs[original], draws)
            elif kind == "wrong-language":
                way, pair = in_wrong_language(pair, side, by_length, draws)
            elif kind == "copied":
                way, pair[side] = copy(pair[1 - side], draws)
            else:
                way, pair[side] = {"empty": empty, "garbled": garble, "cut": cut}[kind](
                    pair[side], draws
                )
            spoilt[row], labels[row] = tuple(pair), (kind, way)
    return spoilt, labels


def size_of(text):
    """Return a text's size in bytes, which varies less between scripts than its length does."""
    return len(text.encode())


def empty(_, draws):
    """Return nothing, or what is typed for a missing text."""
    if draws.random() < 0.8:
        return "blank", draws.choice(("", "", " ", "\u00a0", "\u200b"))
    return "a dash", draws.choice(("-", "...", "???"))


def copy(text, draws):
    """Return the other side's text, as it is or a little changed."""
    if draws.random() < 0.75:
        return "exact", text
    return "nearly", draws.choice((text.lower(), text.rstrip(".!?"), f"{text} (1)"))


def duplicate(pair, draws):
    """Return an earlier pair, as it is or with other spacing or case."""
    if draws.random() < 0.75:
        return "exact", pair
    return "nearly", draws.choice(((pair[0] + " ", pair[1]), (pair[0].lower(), pair[1].lower())))


def garble(text, draws):
    """Return a text as a wrong encoding, a scanner, a PDF file or a scraper leaves it."""
    if not text.isascii() and draws.random() < 0.6:
        if draws.random() < 0.3:
            lost = draws.choice("?\ufffd")
            return "lost characters", "".join(x if x.isascii() else lost for x in text)
        codec = draws.choice(("cp1252", "cp1252", "latin-1", "mac_roman"))
        return "encoding", text.encode().decode(codec, "replace")
    way = draws.choice(("scanned", "noise", "font", "spaces", "word order"))
    if way == "scanned":
        return way, "".join(LOOK_ALIKES.get(x, x) if draws.random() < 0.25 else x for x in text)
    if way == "noise":
        noise = string.ascii_letters + string.punctuation + "¤§¶"
        return way, "".join(draws.choice(noise) if draws.random() < 0.2 else x for x in text)
    if way == "font":  # A PDF file's font may number its glyphs from anywhere.
        shift = draws.randint(1, 5)
        return way, "".join(chr(ord(x) + shift) if x.isalpha() else x for x in text)
    if way == "spaces":
        return way, draws.choice(("", " ")).join(text.replace(" ", ""))
    return way, " ".join(draws.sample(text.split(), len(text.split())))


def cut(text, draws):
    """Return from a fifth to seven tenths of a text."""
    share, words = draws.uniform(0.2, 0.7), text.split()
    count = max(1, int(len(words) * share))
    way = draws.choice(("in a word", "between words", "with a stop", "its start"))
    if way == "in a word" or len(words) < 3:
        return "in a word", text[: max(1, int(len(text) * share))]
    if way == "its start":
        return way, " ".join(words[-count:])
    return way, " ".join(words[:count]) + ("." if way == "with a stop" else "")


def in_wrong_language(pair, side, by_length, draws):
    """Return a pair with its sides swapped, or with foreign text of the right size on a side."""
    way = draws.choices(("swapped", "both sides", "one side"), (1, 1, 8))[0]
    if way == "swapped":
        return way, pair[::-1]
    for changed in (0, 1) if way == "both sides" else (side,):
        texts = draws.choice(by_length[changed])
        place = bisect.bisect(texts, size_of(pair[changed]), key=size_of)
        pair[changed] = draws.choice(texts[max(0, place - 100) : place + 100])
    return way, pair


def cut_targets(pairs, share, seed):
    """Return what `spoil` does, for a corpus whose one fault is that targets lack their ends."""
    draws = random.Random(seed)
    labels = [("cut", "end") if draws.random() < share else ("good", "") for _ in pairs]
    cut = [
        (source, target[: round(len(target) * draws.uniform(0.2, 0.7))] if way else target)
        for (source, target), (_, way) in zip(pairs, labels, strict=True)
    ]
    return cut, labels
