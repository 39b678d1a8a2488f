"""Changes to the content of a `tokenizer.json`, and to the transformers files beside it."""

import json
from collections.abc import Mapping


def without_ids_from(files: Mapping[str, bytes], first_id: int) -> dict[str, bytes]:
    """Return a tokenizer's files without the added tokens whose ids are `first_id` or more."""
    content = json.loads(files["tokenizer.json"])
    removed = {token["content"] for token in content["added_tokens"] if token["id"] >= first_id}
    content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] < first_id]
    vocab = content["model"]["vocab"]
    if isinstance(vocab, dict):
        content["model"]["vocab"] = {
            piece: index for piece, index in vocab.items() if piece not in removed
        }
    else:  # A unigram model lists pieces and their scores, and a piece's place is its id.
        while vocab[-1][0] in removed:
            vocab.pop()
    changed = {"tokenizer.json": content}
    if "added_tokens.json" in files:
        added = json.loads(files["added_tokens.json"])
        changed["added_tokens.json"] = {name: added[name] for name in added if name not in removed}
    settings = json.loads(files.get("tokenizer_config.json", b"{}"))
    if listed := settings.get("added_tokens_decoder"):
        kept = {index: token for index, token in listed.items() if int(index) < first_id}
        changed["tokenizer_config.json"] = settings | {"added_tokens_decoder": kept}
    return {**files, **{name: json.dumps(value).encode() for name, value in changed.items()}}
