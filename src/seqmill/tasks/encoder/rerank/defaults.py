"""The defaults of `task=rerank`, for the keys that the user left open."""

from typing import Any

from seqmill.recipe.schema import Stage
from seqmill.tasks.encoder.rerank.pairs import Pairing
from seqmill.tasks.encoder.rerank.recipe import RerankRecipe
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils.errors import InputError

DEFAULT_MAX_LENGTH = 512  # This is the default even for a model that has more positions.
DEFAULT_DOC_LENGTH = 4096
_PACRR_QUERY_LENGTH = 64  # That head has weights for each position in a query.
_LISTWISE_NEGATIVES = 7
_GROUPS_PER_BATCH = 8
_EPOCHS = 5
_FINE_TUNING_LR_AT_WIDTH_768 = 2e-5
_NEW_HEAD_LR = 1e-3


def with_validation(recipe: RerankRecipe) -> RerankRecipe:
    """See that a run from `model.init` has queries to be measured on, against its start."""
    has_stage_data = any(stage.data for stage in recipe.stages or ())
    if recipe.model.init and not (recipe.data.valid.given or has_stage_data):
        return recipe.filled({"data.divide_train": True})
    return recipe


def with_defaults(
    recipe: RerankRecipe,
    longest: int,
    origin_width: int | None,
    origin_pairing: Pairing | None,
    origin_has_head: bool,
) -> RerankRecipe:
    """Fill in this task's defaults, for a model whose sequences may have `longest` tokens.

    The other parameters describe the weights that the run starts from: their width if there are
    any, their pairing if they are a re-ranker's, and whether they include a trained scoring head.
    """
    max_length = recipe.data.max_length or min(longest, DEFAULT_MAX_LENGTH)
    half_length = min(stage.max_length or max_length for stage in recipe.stages or [Stage()]) // 2
    is_pacrr = recipe.model.head == "pacrr"
    defaults: dict[str, Any] = {
        "data.max_length": max_length,
        "data.doc_length": DEFAULT_DOC_LENGTH,
        "data.query_length": min(_PACRR_QUERY_LENGTH, half_length) if is_pacrr else half_length,
        "model.head": "plain",
        "model.chunks": "best",
        "loss.negatives": _LISTWISE_NEGATIVES if recipe.loss.name == "listwise" else 1,
    }
    has_new_head = True
    if origin_pairing is not None:
        has_new_head = not origin_has_head or recipe.model.head not in (None, origin_pairing.head)
        _check_keeps_cedr_head(recipe, origin_pairing, has_new_head)
        defaults |= _inherited_defaults(origin_pairing)
    if origin_width is not None:
        defaults |= _fine_tuning_defaults(recipe, origin_width, has_new_head)
    if not recipe.train.steps:
        defaults["train.epochs"] = _EPOCHS
    if not recipe.train.batch_tokens:
        defaults["train.batch_examples"] = _GROUPS_PER_BATCH
    if not (recipe.valid.every or recipe.valid.at):
        defaults["valid.every_epochs"] = 1
    return recipe.filled(defaults)


def make_pairing(recipe: RerankRecipe, special_tokens: SpecialTokens) -> Pairing:
    """Return the pairing of a recipe with its defaults, or raise if no document would fit."""
    lengths = recipe.data.model_dump(include={"max_length", "query_length", "doc_length"})
    head = recipe.model.model_dump(include={"head", "chunks"})
    pairing = Pairing(markers=special_tokens, **lengths, **head)
    if pairing.query_length + special_tokens.between + 2 >= pairing.max_length:
        raise InputError(
            f"data.query_length={pairing.query_length} leaves no room for a document in "
            f"data.max_length={pairing.max_length}"
        )
    return pairing


def with_limits_of(origin: Pairing, trained: Pairing) -> Pairing:
    """Return the pairing that a re-ranker keeps, when it is trained further on shorter texts."""
    limits = {
        name: max(getattr(origin, name), getattr(trained, name))
        for name in ("max_length", "doc_length")
    }
    return trained.model_copy(update=limits)


def _check_keeps_cedr_head(recipe: RerankRecipe, origin: Pairing, has_new_head: bool) -> None:
    """Raise if the recipe would replace or resize the CEDR head that the run starts from."""
    if origin.head != "plain" and has_new_head:
        raise InputError(f"model.head={recipe.model.head}, but the run starts from {origin.head}")
    if origin.head == "pacrr" and recipe.data.query_length not in (None, origin.query_length):
        raise InputError(f"this pacrr head needs data.query_length={origin.query_length}")


def _inherited_defaults(origin: Pairing) -> dict[str, Any]:
    """Return the head of an earlier re-ranker, and the lengths that go with it."""
    defaults: dict[str, Any] = {
        "model.head": origin.head,
        "model.chunks": origin.chunks,
        "data.doc_length": origin.doc_length,
    }
    if origin.head == "pacrr":
        defaults["data.query_length"] = origin.query_length
    return defaults


def _fine_tuning_defaults(recipe: RerankRecipe, width: int, has_new_head: bool) -> dict[str, Any]:
    """Return AdamW, a learning rate that falls with the width, and a higher one for a new head."""
    defaults: dict[str, Any] = {"optim.name": "adamw"}
    if recipe.optim.name in (None, "adamw"):
        defaults["optim.lr"] = float(f"{_FINE_TUNING_LR_AT_WIDTH_768 * 768 / width:.2g}")
    if has_new_head:
        defaults["optim.head_lr"] = _NEW_HEAD_LR
    return defaults
