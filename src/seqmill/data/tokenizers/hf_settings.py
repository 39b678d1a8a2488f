"""Telling, without importing transformers, whether it would change a `tokenizer.json`."""

import json
from collections.abc import Mapping
from typing import Any

from seqmill.data.tokenizers.editing import STAGES, Description, steps_of
from seqmill.data.tokenizers.hf_files import hf_tokenizer_settings

# For each kind of step, the key of `tokenizer_config.json` that overrides each of its fields.
_OVERRIDDEN = {
    "BertNormalizer": {
        "lowercase": "do_lower_case",
        "strip_accents": "strip_accents",
        "handle_chinese_chars": "tokenize_chinese_chars",
    },
    "ByteLevel": {"add_prefix_space": "add_prefix_space"},
}
# What the commonest classes build when no setting says otherwise: their steps, and their model.
_BERT_PARTS: list[dict[str, Any]] = [
    {
        "type": "BertNormalizer",
        "clean_text": True,
        "lowercase": True,
        "strip_accents": None,
        "handle_chinese_chars": True,
    },
    {"type": "BertPreTokenizer"},
    {"type": "WordPiece", "prefix": "##", "cleanup": True},
    {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
]
_GPT2_PARTS: list[dict[str, Any]] = [
    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    {"type": "ByteLevel"},
    {"type": "BPE", "byte_fallback": False, "ignore_merges": False},
]
_BERT_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROBERTA_TOKENS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
# By `model_type`: the names of its usual classes, what they build, and their special tokens.
_PLAIN = {
    "bert": (("Bert",), _BERT_PARTS, _BERT_TOKENS),
    "distilbert": (("Bert", "DistilBert"), _BERT_PARTS, _BERT_TOKENS),
    "gpt2": (("GPT2",), _GPT2_PARTS, ("<|endoftext|>",)),
    "roberta": (("Roberta",), _GPT2_PARTS, _ROBERTA_TOKENS),
    "bart": (("Roberta", "Bart"), _GPT2_PARTS, _ROBERTA_TOKENS),
}


def agrees_with_settings(description: Description, hf_files: Mapping[str, bytes]) -> bool:
    """Return whether a tokenizer already has the options and tokens that its other files state."""
    settings = hf_tokenizer_settings(hf_files)
    if "word_tokenizer_type" in settings:  # Japanese BERT's class takes no tokenizer.json.
        return False
    for step in steps_of(description, "normalizer") + steps_of(description, "pre_tokenizer"):
        if step | _overrides(step, settings) != step:
            return False
    added = {token["content"]: token for token in description["added_tokens"]}
    return all(
        token.items() <= added.get(token["content"], {}).items()
        for token in _stated_tokens(settings, hf_files)
    )


def is_as_its_class_builds(
    description: Description, settings: Mapping[str, Any], model_type: Any, hf_class: str | None
) -> bool:
    """Return whether a tokenizer is known to be what its class builds. False means not known."""
    if model_type not in _PLAIN:
        return False
    classes, expected, special_tokens = _PLAIN[model_type]
    if hf_class and hf_class.removesuffix("Fast").removesuffix("Tokenizer") not in classes:
        return False
    parts = [step for stage in STAGES for step in steps_of(description, stage)]
    parts.append(description["model"])
    special = {token["content"] for token in description["added_tokens"] if token["special"]}
    # A setting applies to the first part, which normalises for BERT and splits for GPT-2.
    expected = [expected[0] | _overrides(expected[0], settings), *expected[1:]]
    return (
        len(parts) == len(expected)
        and all(part | fields == part for part, fields in zip(parts, expected, strict=True))
        and special.issuperset(special_tokens)
        and description["post_processor"] is not None
    )


def _overrides(step: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a normaliser or pre-tokenizer that transformers' settings decide."""
    keys = _OVERRIDDEN.get(step["type"], {})
    return {field: settings[key] for field, key in keys.items() if key in settings}


def _stated_tokens(
    settings: Mapping[str, Any], hf_files: Mapping[str, bytes]
) -> list[dict[str, Any]]:
    """Return the added tokens that transformers' files state, each with the fields stated."""
    listed = settings.get("added_tokens_decoder", {})
    tokens = []
    for index, token in listed.items():
        # No text matches a special token, so the fields that say how it would do not matter.
        fields = {"content": token["content"], "special": True} if token.get("special") else token
        tokens.append(fields | {"id": int(index)})
    ids = json.loads(hf_files.get("added_tokens.json", b"{}"))
    tokens += [{"content": name, "id": index} for name, index in ids.items()]
    special = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key, [])
        special += extra.values() if isinstance(extra, dict) else extra
    names = [token["content"] if isinstance(token, dict) else token for token in special]
    return tokens + [{"content": name, "special": True} for name in names if isinstance(name, str)]
