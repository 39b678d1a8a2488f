"""`model.start=corpus` for the tasks that learn from text in one language."""

from collections.abc import Iterable

import torch
from torch import Tensor

from seqmill.core.task import Setup
from seqmill.recipe.start import suits_start, with_default_start
from seqmill.tasks.common.context_vectors import first_embeddings
from seqmill.utils import rng


def with_language_model_start(setup: Setup) -> Setup:
    """Fill in the `model.start` of a language model, unless it has a `model.init`."""
    if setup.recipe.model.init:
        return setup
    suits = suits_start(setup.recipe, int(setup.train.costs.sum()))
    return setup._replace(recipe=with_default_start(setup.recipe, suits))


@torch.no_grad()
def start_as_language_model(table: Tensor, texts: Iterable[Tensor], seed: int) -> None:
    """Give like rows of an embedding table to the tokens that have like neighbours in `texts`."""
    generator = torch.Generator().manual_seed(rng.key(seed, "start"))
    size, width = table.shape
    table.copy_(first_embeddings(torch.cat(list(texts)).numpy(), size, width, generator))
