"""Choosing between the full softmax and the adaptive one."""

from seqmill.tasks.songnet.recipe import SongNetRecipe
from seqmill.utils.errors import InputError

_CUTOFFS, _SMOOTHING = (2000, 10_000, 50_000), 0.1


def with_softmax(recipe: SongNetRecipe, size: int, inherited: list[int] | None) -> SongNetRecipe:
    """`size` is the vocabulary's, and `inherited` are the cutoffs of `model.init`."""
    model, cutoffs = recipe.model, recipe.model.cutoffs or inherited or []
    if inherited is None and model.softmax == "adaptive" and not cutoffs:
        cutoffs = [cutoff for cutoff in _CUTOFFS if 1.5 * cutoff < size] or [max(1, size // 4)]
    kind = "adaptive" if cutoffs else "full"
    if inherited is not None and (cutoffs != inherited or model.softmax not in (None, kind)):
        theirs = f"the cutoffs {','.join(map(str, inherited))}" if inherited else "a full softmax"
        raise InputError(
            "leave out model.softmax and model.cutoffs: the weights that the run starts from "
            f"have {theirs}"
        )
    if model.softmax not in (None, kind):
        raise InputError("model.cutoffs is for model.softmax=adaptive")
    if cutoffs != sorted(set(cutoffs)) or max(cutoffs, default=0) >= size:
        raise InputError(f"model.cutoffs must rise, and stay below the vocabulary's {size:,}")
    if (model.width or 0) >> len(cutoffs) < 1:
        raise InputError("model.cutoffs: each cluster halves the width, so there are too many")
    if cutoffs and recipe.loss.smoothing:
        raise InputError("loss.smoothing needs every logit, which an adaptive softmax avoids")
    choices = {"model.softmax": kind, "model.cutoffs": cutoffs or None}
    return recipe.filled(choices | {"loss.smoothing": 0.0 if cutoffs else _SMOOTHING})
