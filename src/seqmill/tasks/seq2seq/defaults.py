"""The defaults of a new Transformer that is to learn translation from a small corpus."""

from seqmill.core.task import Setup
from seqmill.recipe.start import suits_start, with_default_start
from seqmill.tasks.seq2seq.pairs import Pairs
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe

_MOST_LENGTH_RATIO = 4  # Sources that are this much longer than their targets are summarised.


def with_small_corpus_defaults(setup: Setup, recipe: Seq2SeqRecipe, pairs: Pairs) -> Setup:
    """Fill in a new Transformer's `model.start`, and tell the engine whether it overfits.

    It is taken to overfit in the runs that start from the corpus by default.
    """
    if recipe.model.init or recipe.model.architecture == "convs2s":
        return setup
    tokens = int(pairs.sizes.sum())
    is_translation = bool(pairs.source_sizes().sum() < _MOST_LENGTH_RATIO * tokens)
    suits = is_translation and suits_start(recipe, tokens)
    return setup._replace(recipe=with_default_start(recipe, suits), overfits=suits)
