"""Renumbering a vocabulary for M2M100 and FSMT, which count positions from the padding's id.

Their sinusoids are seqmill's only if that id is 1, where a user's tokenizer may have any token.
"""

import json
from typing import Any

import torch

from seqmill.core.building import build_model
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.data.tokenizers.sentencepiece_tokenizer import SentencePieceTokenizer
from seqmill.tasks.common.transformer import HubTransformerTask
from seqmill.tasks.seq2seq.template import tag_token

FAIRSEQ_PAD = 1


@torch.no_grad()
def with_fairseq_padding(task: HubTransformerTask, model: Any) -> tuple[HubTransformerTask, Any]:
    """Return the same model with a spare special token at id 1, or raise a `ValueError`.

    A vocabulary that has none to spare gains one, whose embedding is the mean of the others.
    """
    tokenizer = task.tokenizer
    spare_ids = _spare_ids(task)
    if FAIRSEQ_PAD in spare_ids:
        return task, model
    if not isinstance(tokenizer, JsonTokenizer | SentencePieceTokenizer):
        raise ValueError(
            f"its classes pad with id {FAIRSEQ_PAD}, which this tokenizer needs itself"
        )
    name = "<pad>" if tokenizer.id_of("<pad>") is None else "<padding>"
    tokenizer = tokenizer.with_added_tokens((), () if spare_ids else (name,))
    spare = min(spare_ids, default=tokenizer.size - 1)
    config = task.config.model_copy(update={"vocab_size": tokenizer.size})
    renumbered = type(task)(task.settings | {"transformer": config}, _swapped(tokenizer, spare))
    copy: Any = build_model(renumbered, 0).eval()
    renumbered.inherit(copy, model.state_dict().items())
    for table in {copy.embedding, copy.projection}:
        table.weight[[FAIRSEQ_PAD, spare]] = table.weight[[spare, FAIRSEQ_PAD]]
    return renumbered, copy


def _spare_ids(task: HubTransformerTask) -> set[int]:
    """Return the ids of the special tokens that the model neither reads nor writes."""
    tokenizer = task.tokenizer
    framing = task.stored.framing
    tags = {framing.source_tag, framing.target_tag, *framing.source_tags, *framing.target_tags}
    tag_ids = {tokenizer.id_of(tag_token(tag), f">>{tag}<<", tag) for tag in tags if tag}
    return set(tokenizer.special_ids - tag_ids - {tokenizer.eos})


def _swapped(tokenizer: Tokenizer, spare: int) -> Tokenizer:
    """Return a tokenizer in which the tokens at id 1 and at `spare` have changed places."""
    if isinstance(tokenizer, JsonTokenizer):
        return _swapped_in_json(tokenizer, spare)
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(tokenizer.files[SentencePieceTokenizer.filename])
    first, second = model.pieces[FAIRSEQ_PAD], model.pieces[spare]
    first_content = first.SerializeToString()
    first.CopyFrom(second)
    second.ParseFromString(first_content)
    return SentencePieceTokenizer(model.SerializeToString())


def _swapped_in_json(tokenizer: JsonTokenizer, spare: int) -> JsonTokenizer:
    """Return a `tokenizer.json` in which the tokens at id 1 and at `spare` have changed places."""
    new_id = {FAIRSEQ_PAD: spare, spare: FAIRSEQ_PAD}
    content = json.loads(tokenizer.content) | {"post_processor": None, "padding": None}
    model = content["model"]
    # The library keeps an added token's id only if the model's own vocabulary lists it too.
    pieces = tokenizer.pieces([new_id.get(index, index) for index in range(tokenizer.size)])
    if model["type"] == "Unigram":
        scores = dict(model["vocab"])
        lowest = min(scores.values())
        model["vocab"] = [[piece, scores.get(piece, lowest)] for piece in pieces]
        model["unk_id"] = new_id.get(model["unk_id"], model["unk_id"])
    else:
        model["vocab"] = {piece: index for index, piece in enumerate(pieces)}
    for token in content["added_tokens"]:
        token["id"] = new_id.get(token["id"], token["id"])
    return JsonTokenizer(json.dumps(content).encode(), tokenizer.hf_tokenizer_files)
