"""Choosing between the full softmax and the adaptive one."""

from seqmill.tasks.songnet.recipe import SongNetRecipe
from seqmill.utils.errors import InputError

_DEFAULT_CUTOFFS = (2000, 10_000, 50_000)
_DEFAULT_SMOOTHING = 0.1


def resolve_softmax(
    recipe: SongNetRecipe, vocab_size: int, inherited: list[int] | None
) -> SongNetRecipe:
    """Check and fill in `model.softmax`, `model.cutoffs` and `loss.smoothing`.

    `inherited` holds the cutoffs of the weights that the run starts from. It is empty if those have
    a full softmax, and None for a new model.
    """
    section = recipe.model
    cutoffs = section.cutoffs or inherited or []
    if inherited is None and section.softmax == "adaptive" and not cutoffs:
        cutoffs = _default_cutoffs(vocab_size)
    kind = "adaptive" if cutoffs else "full"
    contradicts_kind = section.softmax not in (None, kind)
    if inherited is not None and (cutoffs != inherited or contradicts_kind):
        softmax = f"the cutoffs {','.join(map(str, inherited))}" if inherited else "a full softmax"
        raise InputError(
            "leave out model.softmax and model.cutoffs: the weights that the run starts from "
            f"have {softmax}"
        )
    if contradicts_kind:
        raise InputError("model.cutoffs is for model.softmax=adaptive")
    if cutoffs != sorted(set(cutoffs)) or max(cutoffs, default=0) >= vocab_size:
        raise InputError(f"model.cutoffs must rise, and stay below the vocabulary's {vocab_size:,}")
    if (section.width or 0) < 2 ** len(cutoffs):
        raise InputError("model.cutoffs: each cluster halves the width, so there are too many")
    if cutoffs and recipe.loss.smoothing:
        raise InputError("loss.smoothing needs every logit, which an adaptive softmax avoids")
    return recipe.filled(
        {
            "model.softmax": kind,
            "model.cutoffs": cutoffs or None,
            "loss.smoothing": 0.0 if cutoffs else _DEFAULT_SMOOTHING,
        }
    )


def _default_cutoffs(vocab_size: int) -> list[int]:
    """Return the usual cutoffs that leave a sizeable last cluster, or else one at a quarter."""
    cutoffs = [cutoff for cutoff in _DEFAULT_CUTOFFS if 1.5 * cutoff < vocab_size]
    return cutoffs or [max(1, vocab_size // 4)]
