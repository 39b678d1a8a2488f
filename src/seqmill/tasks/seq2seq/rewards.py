"""Rewards, which say how good one output is, given its reference. The built-in ones run 0 to 1."""

import inspect
import math
from collections.abc import Callable, Sequence
from numbers import Real

import regex
from sacrebleu import BLEU, CHRF

from seqmill.core.registry import import_named
from seqmill.metrics.subwords import as_words
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError, TrainingError

Reward = Callable[[str, str], float]  # Takes an output and its reference.
_WORDS = regex.compile(r"\p{Han}|[[\p{L}\p{M}\p{N}]--\p{Han}]+", regex.V1)
_BLEU = BLEU(effective_order=True)
_CHRF = CHRF()


def rouge_l(output: str, reference: str) -> float:
    """Return the F-measure of the longest common subsequence of lower-cased words."""
    output_words = _WORDS.findall(output.lower())
    reference_words = _WORDS.findall(reference.lower())
    common = _longest_common_subsequence(output_words, reference_words)
    return 2 * common / max(1, len(output_words) + len(reference_words))


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the length of the longest common subsequence, by Hyyrö's bit-parallel method."""
    position_bits: dict[str, int] = {}
    for position, word in enumerate(second):
        position_bits[word] = position_bits.get(word, 0) | 1 << position
    all_ones = (1 << len(second)) - 1
    row = all_ones
    for word in first:
        matched = row & position_bits.get(word, 0)
        row = (row + matched | row - matched) & all_ones
    return len(second) - row.bit_count()


BUILT_IN_REWARDS: dict[str, Reward] = {
    "rougeL": rouge_l,
    "chrf": lambda output, reference: _CHRF.sentence_score(output, [reference]).score / 100,
    "bleu": lambda output, reference: _BLEU.sentence_score(output, [reference]).score / 100,
}


def reward_named(name: str) -> Reward:
    """Return the reward that `loss.reward` names, which is given words and never subwords."""
    reward = BUILT_IN_REWARDS.get(name) or _imported_reward(name)
    return lambda output, reference: reward(as_words(output), as_words(reference))


def _imported_reward(name: str) -> Reward:
    """Return a user's `module:function` as a reward, whose results are checked."""
    if ":" not in name:
        hint = suggestion(name, BUILT_IN_REWARDS)
        raise InputError(
            f"loss.reward={name}: should be rougeL, chrf, bleu or module:function{hint}"
        )
    function = import_named("loss.reward", name)
    try:
        inspect.signature(function).bind("", "")
    except TypeError:
        raise InputError(
            f"loss.reward={name}: not a function of an output and its reference"
        ) from None
    except ValueError:
        pass  # A compiled function may have no signature.

    def checked_reward(output: str, reference: str) -> float:
        """Call the user's reward, and raise unless it returns one finite number."""
        value = function(output, reference)
        if getattr(value, "shape", None) in ((), (1,)):
            value = value.item()
        if not isinstance(value, Real) or not math.isfinite(value):
            raise TrainingError(
                f"loss.reward={name} gave {value!r} for the output {output!r}; "
                "it should give one finite number"
            )
        return float(value)

    return checked_reward
