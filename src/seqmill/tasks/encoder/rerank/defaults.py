"""This task's choices for the keys that the user left open."""

from typing import Any

from seqmill.recipe.schema import Stage
from seqmill.tasks.encoder.bert.examples import SpecialTokens
from seqmill.tasks.encoder.rerank.pairs import Pairing
from seqmill.tasks.encoder.rerank.recipe import RerankRecipe
from seqmill.utils.errors import InputError

_QUERY_LENGTH, DOC_LENGTH, MOST_LENGTH = 64, 4096, 512
_RATE_AT_WIDTH_768, _NEW_HEAD_RATE, _EPOCHS = 2e-5, 1e-3, 5


def with_defaults(
    recipe: RerankRecipe, length: int, width: int | None, old: Pairing | None, scores: bool
) -> RerankRecipe:
    """`width` is that of `model.init`. If that is a re-ranker, `old` is its pairing, and `scores`
    says whether its head is trained."""
    length = recipe.data.max_length or min(length, MOST_LENGTH)
    choices: dict[str, Any] = {"data.max_length": length, "data.doc_length": DOC_LENGTH}
    half = min(stage.max_length or length for stage in recipe.stages or [Stage()]) // 2
    choices["data.query_length"] = min(_QUERY_LENGTH, half)
    choices |= {"model.head": "plain", "model.chunks": "best"}
    choices["loss.negatives"] = 7 if recipe.loss.name == "listwise" else 1
    new_head = True
    if old is not None:
        new_head = not scores or recipe.model.head not in (None, old.head)
        if old.head != "plain" and new_head:
            raise InputError(f"model.head={recipe.model.head}, but the run starts from {old.head}")
        if old.head == "pacrr" and recipe.data.query_length not in (None, old.query_length):
            raise InputError(f"this pacrr head needs data.query_length={old.query_length}")
        choices |= {"model.head": old.head, "model.chunks": old.chunks}
        choices["data.doc_length"] = old.doc_length
        if old.head == "pacrr":
            choices["data.query_length"] = old.query_length
        elif recipe.model.head != "pacrr":  # That head grows with the length.
            choices["data.query_length"] = min(old.query_length, half)
    if width is not None:
        choices["optim.name"] = "adamw"
        if recipe.optim.name in (None, "adamw"):
            choices["optim.lr"] = float(f"{_RATE_AT_WIDTH_768 * 768 / width:.2g}")
        if new_head:
            choices["optim.head_lr"] = _NEW_HEAD_RATE
    train, valid = recipe.train, recipe.valid
    choices |= {} if train.steps else {"train.epochs": _EPOCHS}
    choices |= {} if train.batch_tokens else {"train.batch_examples": 8}
    choices |= {} if valid.every or valid.at else {"valid.every_epochs": 1}
    return recipe.filled(choices)


def pairing_of(recipe: RerankRecipe, markers: SpecialTokens) -> Pairing:
    lengths = recipe.data.model_dump(include={"max_length", "query_length", "doc_length"})
    pairing = Pairing(
        markers=markers, **lengths, **recipe.model.model_dump(include={"head", "chunks"})
    )
    if pairing.query_length + markers.between + 2 >= pairing.max_length:
        raise InputError(
            f"data.query_length={pairing.query_length} leaves no room for a document in "
            f"data.max_length={pairing.max_length}"
        )
    return pairing
