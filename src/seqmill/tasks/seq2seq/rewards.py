"""How good one output is, given its reference. The built-in rewards run from 0 to 1."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real

import regex
from sacrebleu import BLEU, CHRF

from seqmill.core.registry import imported
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError, TrainingError

Reward = Callable[[str, str], float]
_WORDS = regex.compile(r"\p{Han}|[[\p{L}\p{M}\p{N}]--\p{Han}]+", regex.V1)


def rouge_l(output: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of words, in any script and in lower case."""
    ours, theirs = (_WORDS.findall(text.lower()) for text in (output, reference))
    return 2 * _common_length(ours, theirs) / max(1, len(ours) + len(theirs))


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Hyyrö's form of the usual table, with a row in the bits of one integer."""
    places: dict[str, int] = {}
    for place, word in enumerate(second):
        places[word] = places.get(word, 0) | 1 << place
    row = ones = (1 << len(second)) - 1
    for word in first:
        matched = row & places.get(word, 0)
        row = (row + matched | row - matched) & ones
    return len(second) - row.bit_count()


_BLEU, _CHRF = BLEU(effective_order=True), CHRF()
BUILT_IN: dict[str, Reward] = {
    "rougeL": rouge_l,
    "chrf": lambda output, reference: _CHRF.sentence_score(output, [reference]).score / 100,
    "bleu": lambda output, reference: _BLEU.sentence_score(output, [reference]).score / 100,
}


def reward_named(name: str) -> Reward:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        hint = suggestion(name, BUILT_IN)
        raise InputError(
            f"loss.reward={name}: should be rougeL, chrf, bleu or module:function{hint}"
        )
    function = imported("loss.reward", name)
    try:
        inspect.signature(function).bind("", "")
    except TypeError:
        raise InputError(
            f"loss.reward={name}: not a function of an output and its reference"
        ) from None
    except ValueError:
        pass  # A compiled function may have no signature.

    def checked(output: str, reference: str) -> float:
        value = function(output, reference)
        value = value.item() if getattr(value, "shape", None) in ((), (1,)) else value
        if not isinstance(value, Real) or not math.isfinite(value):
            raise TrainingError(
                f"loss.reward={name} gave {value!r} for the output {output!r}; "
                "it should give one finite number"
            )
        return float(value)

    return checked
