"""Rewards, which say how good one output is, given its reference. The built-in ones run 0 to 1."""

import inspect
import math
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real

from sacrebleu import BLEU, CHRF

from seqmill.core.registry import import_named
from seqmill.metrics.conventions import BleuTokenizer
from seqmill.metrics.subwords import as_words
from seqmill.recipe.parse import suggestion
from seqmill.utils.errors import InputError, TrainingError
from seqmill.utils.escaping import quoted
from seqmill.utils.scripts import split_words_or_characters

Reward = Callable[[str, str], float]  # Takes an output and its reference.
BUILT_IN_REWARDS = ("rougeL", "chrf", "bleu")


def rouge_l(output: str, reference: str) -> float:
    """Return the F-measure of the longest common subsequence of caseless words.

    In a script without spaces, each character stands for a word.
    """
    output_words = split_words_or_characters(output.replace("_", " "))
    reference_words = split_words_or_characters(reference.replace("_", " "))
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


def reward_named(name: str, bleu_tokenizer: BleuTokenizer = "13a") -> Reward:
    """Return the reward that `loss.reward` names, which is given words and never subwords."""
    built_in: dict[str, Reward] = {
        "rougeL": rouge_l,
        "chrf": partial(_sentence_score, CHRF()),
        "bleu": partial(_sentence_score, BLEU(effective_order=True, tokenize=bleu_tokenizer)),
    }
    reward = built_in.get(name) or _imported_reward(name)
    return lambda output, reference: reward(as_words(output), as_words(reference))


def _sentence_score(scorer: BLEU | CHRF, output: str, reference: str) -> float:
    """Return sacreBLEU's score of one output from 0 to 1, whichever way its accents are stored."""
    output, reference = (unicodedata.normalize("NFC", text) for text in (output, reference))
    return scorer.sentence_score(output, [reference]).score / 100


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
                f"loss.reward={name} gave {quoted(value)} for the output {quoted(output)}; "
                "it should give one finite number"
            )
        return float(value)

    return checked_reward
