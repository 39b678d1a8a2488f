"""Changes to a parsed `tokenizer.json`.

Each is made in the file itself, so that it is stored with a model and holds in any export.
"""

from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, normalizers, pre_tokenizers

Description = dict[str, Any]  # The parsed content of a `tokenizer.json`.
Step = dict[str, Any]  # One normaliser, pre-tokenizer or decoder.

# The stages that text passes through, with the key under which each lists a sequence of steps.
STAGES = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
# transformers' `clean_up_tokenization_spaces` drops the spaces in these texts, in this order.
SPACED_MARKS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def steps_of(description: Description, stage: str) -> list[Step]:
    """Return the steps of one of the `STAGES` in order, however their sequences are nested."""
    step = description.get(stage)
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [leaf for inner in step[STAGES[stage]] for leaf in steps_of({stage: inner}, stage)]


def with_clean_up(description: Description) -> Description:
    """Return a tokenizer that also decodes as `clean_up_tokenization_spaces` has it."""
    clean_up = [{"type": "Fuse"}, *(_replace(_escape(mark), mark.strip()) for mark in SPACED_MARKS)]
    # Without a decoder, tokens are joined by spaces.
    steps = steps_of(description, "decoder") or [
        {"type": "WordPiece", "prefix": "\0", "cleanup": False}
    ]
    if steps[-len(clean_up) :] == clean_up:
        return description
    return _with_steps(description, decoder=steps + clean_up)


def without_ids_from(description: Description, first_id: int) -> Description:
    """Return a tokenizer without the added tokens whose ids are `first_id` or more."""
    added = description["added_tokens"]
    removed = {token["content"] for token in added if token["id"] >= first_id}
    vocab = description["model"]["vocab"]
    if isinstance(vocab, dict):
        vocab = {piece: index for piece, index in vocab.items() if piece not in removed}
    elif all(piece in removed for piece, _ in vocab[first_id:]):
        vocab = vocab[:first_id]  # In a unigram model, a piece's place is its id.
    return description | {
        "added_tokens": [token for token in added if token["id"] < first_id],
        "model": description["model"] | {"vocab": vocab},
    }


def ready_for_tokens(description: Description, tokens: Sequence[str]) -> Description:
    """Return a tokenizer in which these tokens, once added, match anywhere and decode rightly.

    `tokenizers` cuts a text at its added tokens and treats each part as a text of its own. Left
    alone, it would give each part a leading space, and strip the space from its end.
    """
    if not tokens:
        return description
    description = _exempt_from_prefix(description, tokens)
    description = _prefix_only_first_part(description)
    description = _keep_spaces_between_parts(description)
    return _protect_from_byte_decoding(description, tokens)


def added_token(description: Description, text: str) -> AddedToken:
    """Return the added token for a text. It is matched after normalising where that is sound."""
    types = {step["type"] for stage in STAGES for step in steps_of(description, stage)}
    if "Prepend" in types:
        return AddedToken(text, normalized=True)  # The whole text must gain only one prefix.
    # SentencePiece's rules turn a line break into a space, and a Chinese comma into ours. A token
    # that was normalised so would match the wrong text.
    is_kept = normalizers.BertNormalizer(strip_accents=True).normalize_str(text).strip() != ""
    return AddedToken(text, normalized=is_kept and "Metaspace" not in types)


def _exempt_from_prefix(description: Description, tokens: Sequence[str]) -> Description:
    """Make a normaliser that puts a space before each text spare one that begins with a token.

    A token is itself normalised, so it would otherwise match only after a space.
    """
    steps = steps_of(description, "normalizer")
    for place, step in enumerate(steps):
        if step["type"] == "Prepend":
            # The decoder strips one space, so a longer text that begins with one needs its prefix.
            starts = [_escape(token) + (r"\z" if token[0] == " " else "") for token in tokens]
            undo = _replace(rf"\A{_escape(step['prepend'])}(?={'|'.join(starts)})", "")
            steps.insert(place + 1, undo)
            return _with_steps(description, normalizer=steps)
    return description


def _prefix_only_first_part(description: Description) -> Description:
    """Make a pre-tokenizer that puts a space before each part of a text do so before the first."""
    steps = []
    for step in steps_of(description, "pre_tokenizer"):
        if step["type"] == "Metaspace" and step["prepend_scheme"] == "always":
            steps.append(step | {"prepend_scheme": "first"})
        elif step["type"] == "ByteLevel" and step["add_prefix_space"]:
            prefix = {"replacement": " ", "prepend_scheme": "first", "split": False}
            steps += [{"type": "Metaspace", **prefix}, step | {"add_prefix_space": False}]
        else:
            steps.append(step)
    if steps == steps_of(description, "pre_tokenizer"):
        return description
    return _with_steps(description, pre_tokenizer=steps)


def _keep_spaces_between_parts(description: Description) -> Description:
    """Make a tokenizer that marks spaces with `▁` squeeze each run of them, and not strip it."""
    normalising = steps_of(description, "normalizer")
    splitting = steps_of(description, "pre_tokenizer")
    types = {step["type"] for step in normalising + splitting}
    if "Metaspace" not in types or types.isdisjoint({"Strip", "WhitespaceSplit"}):
        return description
    normalising = [step for step in normalising if step["type"] != "Strip"]
    if "WhitespaceSplit" in types:
        normalising.append(_replace(r"\s+", " "))
    splitting = [step for step in splitting if step["type"] != "WhitespaceSplit"]
    # The space before a special token, such as a mask that is typed in an export, is still lost.
    added = [
        token | {"lstrip": token["lstrip"] or token["special"]}
        for token in description["added_tokens"]
    ]
    description = description | {"added_tokens": added}
    return _with_steps(description, normalizer=normalising, pre_tokenizer=splitting)


def _protect_from_byte_decoding(description: Description, tokens: Sequence[str]) -> Description:
    """Keep a byte-level decoder from taking the `é` of an added token for the byte so spelt."""
    steps = steps_of(description, "decoder")
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    misread = [token for token in tokens if not token.isascii() and alphabet.issuperset(token)]
    if not misread or all(step["type"] != "ByteLevel" for step in steps):
        return description
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    respellings = [
        _replace(rf"\A{_escape(token)}\z", as_bytes.pre_tokenize_str(token)[0][0])
        for token in misread
    ]
    return _with_steps(description, decoder=respellings + steps)


def _with_steps(description: Description, **stages: list[Step]) -> Description:
    """Return a tokenizer in which each of these stages is a sequence of the given steps."""
    return description | {
        stage: {"type": "Sequence", STAGES[stage]: steps} for stage, steps in stages.items()
    }


def _replace(pattern: str, content: str) -> Step:
    """Return the normaliser or decoder that replaces each match of a regular expression."""
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _escape(text: str) -> str:
    """Return the regular expression that matches exactly this text, in Oniguruma's syntax."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
