"""Telling a corpus's pairs from decoys, and deciding how like a decoy a pair must be to go.

How many real pairs look like a fault's decoys shows how common the fault is, and the rarer it is,
the more evidence it takes. So a clean corpus loses next to nothing.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.data.alignment.model import Floats
from seqmill.data.seen.index import Mask
from seqmill.data.sequences import Ids
from seqmill.tools.clean.detector.classifier import Classifier
from seqmill.tools.clean.detector.decoys import FAULTS, make_decoys
from seqmill.tools.clean.detector.measures import MEAN_EVIDENCE, Norms, Subwords
from seqmill.tools.clean.sample import Pair
from seqmill.utils.scripts import has_unspaced_script

DOUBTFUL = "doubtful"  # Such a pair is misaligned if its neighbours are.

# A pair looks right to whatever was learnt from it, so each fold is judged by the others.
_FOLDS = 4
_RUN = 20  # A fold is made of runs of this many neighbours.
_DECOYS_IN_A_FOLD = 500  # Each fault has this many.
# The first classifier learns only the broad shapes. With longer, it would take a fault that always
# looks alike, such as a cut at one length, for a second kind of good pair.
_FIRST_UPDATES, _SECOND_UPDATES = 60, 400
_RELEARNINGS = 2
_COST_OF_A_LOSS = 0.3  # Losing a good pair is taken to do this much of the harm of a bad one.
_LEAST_ODDS = 3  # However common a fault is, a pair must fit it this many times as well as none.
# From these odds, a pair is no example of a good one. They are lower for a fault that seems to be
# in over this share of the pairs.
_SUSPECT_ODDS, _COMMON_SHARE = 15, 0.08
_SURE_ODDS = 100  # From these, it counts towards a fault's share.
_FEW_PAIRS = 800  # Odds that were learnt from this many pairs must be twice as high.
# A fault rejects at most this many times its estimated share of the sample, and this share more.
_MOST_FACTOR, _MOST_EXCESS = 1.25, 0.005
# Words tell enough if this share of the pairs that seem sound, and this share of all, look less
# misaligned than nearly any decoy.
_LEAST_CLEAR_OF_SOUND, _LEAST_CLEAR = 0.65, 0.2
_NEARLY_ANY = 0.03
# A pair is doubtful from these odds of being misaligned, if it is among this share of the rest.
_DOUBTFUL_ODDS, _MOST_DOUBTFUL = 0.1, 0.1
# Terms of up to this many words are often translated freely, so they need these odds.
_TERM_WORDS, _TERM_ODDS = 4, 2000
_UNSPACED_WORD = 3  # Without spaces, this many characters count as a word.
# Pairs are no translations if their log lengths correlate less than this, and their difference
# varies more than this.
_LEAST_CORRELATION, _MOST_SPREAD = 0.5, 0.25


class Findings(NamedTuple):
    """What the detector makes of some pairs."""

    faults: NDArray[np.str_]  # Each pair has one of `FAULTS`, `DOUBTFUL` or "".
    is_well_aligned: Mask  # Whether its words match better than those of most pairs.


class _Estimate(NamedTuple):
    """What the classifiers of all the folds make of the sample."""

    odds: Floats  # [pairs, faults]: the log odds of each fault against none.
    shares: Floats  # [faults]: how common each is.
    clear_share: float  # This share of the pairs look less misaligned than nearly any decoy.


class Detector:
    """The faults of a corpus, as learnt from its sample, with the `findings` for that sample."""

    def __init__(self, sample: Sequence[Pair], is_usable: Mask) -> None:
        """Learn from the usable ones of some distinct pairs, which are in their corpus's order."""
        # A pair that is not usable is in no fold, and is judged as those outside the sample are.
        self._folds = np.where(is_usable, is_usable.cumsum() // _RUN % _FOLDS, _FOLDS)
        measures, self._decoys = self._measure_by_folds(sample)
        self._usual_evidence = np.median(measures[is_usable, MEAN_EVIDENCE])
        is_term = _find_terms(sample)
        self._is_counted = is_usable & ~is_term  # The faults' shares are of these pairs.
        estimate = self._classify_by_folds(measures, is_usable, _FIRST_UPDATES)
        least_clear = max(_LEAST_CLEAR, _LEAST_CLEAR_OF_SOUND * (1 - estimate.shares.sum()))
        is_best = is_usable & (measures[:, MEAN_EVIDENCE] >= self._usual_evidence)
        best = list(compress(sample, is_best))
        self.can_align = estimate.clear_share >= least_clear and _have_related_lengths(best)
        if self.can_align:
            is_good = is_usable & ~self._find_suspects(measures, is_usable, estimate)
            estimate = self._classify_by_folds(measures, is_good, _SECOND_UPDATES)
        odds = estimate.odds[self._is_counted]
        self._thresholds = _thresholds(odds, estimate.shares)
        if self.can_align:
            kept = odds[(odds <= self._thresholds).all(1), 0]
            self._doubt = max(np.log(_DOUBTFUL_ODDS), np.quantile(kept, 1 - _MOST_DOUBTFUL))
        else:
            self._doubt = self._thresholds[np.array(FAULTS) != "garbled"] = np.inf
        self.findings = self._findings(measures, estimate.odds, is_term)

    def inspect(self, pairs: Sequence[Pair]) -> Findings:
        """Return the findings for pairs that are not in the sample, by the last fold's models."""
        measures = self._norms.measure(self._subwords.read(pairs))
        return self._findings(measures, self._classifier.log_odds(measures), _find_terms(pairs))

    def _findings(self, measures: Floats, odds: Floats, is_term: Mask) -> Findings:
        """Return the findings for some pairs, given their `[pairs, faults]` log odds."""
        margins = odds - np.maximum(self._thresholds, np.log(_TERM_ODDS) * is_term[:, None])
        likeliest = np.where(margins > 0, odds, -np.inf).argmax(1)
        cases = [margins.max(1) > 0, odds[:, 0] > self._doubt]
        faults = np.select(cases, [np.array(FAULTS)[likeliest], DOUBTFUL], "")
        return Findings(faults, measures[:, MEAN_EVIDENCE] > self._usual_evidence)

    def _measure_by_folds(self, sample: Sequence[Pair]) -> tuple[Floats, list[Floats]]:
        """Return the sample's measures, and each fold's decoys as `[faults, decoys, measures]`."""
        pairs = [list(compress(sample, self._folds == fold)) for fold in range(_FOLDS + 1)]
        self._subwords = Subwords(list(compress(sample, self._folds < _FOLDS)))
        *texts, rest = map(self._subwords.read, pairs)
        measures, decoys = [], []
        for fold, held_out in enumerate(texts):
            self._norms = Norms(texts[:fold] + texts[fold + 1 :], self._subwords.size)
            measures.append(self._norms.measure(held_out))
            made = make_decoys(pairs[fold], min(_DECOYS_IN_A_FOLD, 4 * len(pairs[fold])), fold)
            decoys.append(np.stack([self._norms.measure(self._subwords.read(x)) for x in made]))
        measures.append(self._norms.measure(rest))
        places: Ids = self._folds.argsort(kind="stable").argsort()
        return np.concatenate(measures)[places], decoys

    def _find_suspects(self, measures: Floats, is_usable: Mask, estimate: _Estimate) -> Mask:
        """Flag the pairs that are not to be learnt from as good, or a fault would hide among them.

        A common fault has lowered its own odds, by standing among the good pairs. So the pairs that
        look faulty at all are set aside while the odds are learnt again.
        """
        for _ in range(_RELEARNINGS):
            looks_faulty = self._is_counted & (estimate.odds > 0).any(1)
            estimate = self._classify_by_folds(measures, is_usable & ~looks_faulty, _FIRST_UPDATES)
        fits = self._is_counted[:, None] & (estimate.odds > np.log(_LEAST_ODDS))
        is_likeliest = estimate.odds == estimate.odds.max(1, keepdims=True)
        is_common = (fits & is_likeliest).sum(0) > _COMMON_SHARE * self._is_counted.sum()
        return (fits & (is_common | (estimate.odds > np.log(_SUSPECT_ODDS)))).any(1)

    def _classify_by_folds(self, measures: Floats, is_good: Mask, updates: int) -> _Estimate:
        """Learn to tell the good pairs from decoys, and estimate how common each fault is.

        Few good pairs score above a fault's median decoy, or above `_SURE_ODDS`. The pairs with
        that fault should do so as often as its decoys do.
        """
        odds = np.zeros((len(measures), len(FAULTS)), np.float32)
        odds_of_decoys = []
        for fold, decoys in enumerate(self._decoys):
            others = np.concatenate(self._decoys[:fold] + self._decoys[fold + 1 :], 1)
            self._classifier = Classifier(
                [measures[is_good & (self._folds != fold)], *others], updates
            )
            rows = np.minimum(self._folds, _FOLDS - 1) == fold
            odds[rows] = self._classifier.log_odds(measures[rows])
            odds_of_decoys.append([self._classifier.log_odds(kind) for kind in decoys])
        decoy_odds = np.concatenate(odds_of_decoys, 1).diagonal(0, 0, 2)  # [decoys, faults]
        counted = odds[self._is_counted]
        is_likeliest = counted == counted.max(1, keepdims=True)
        bars = np.minimum(np.median(decoy_odds, 0), np.log(_SURE_ODDS * _caution(len(counted))))
        sure = (is_likeliest & (counted >= bars)).sum(0)
        faulty = np.maximum(sure - np.sqrt(sure) / 2, 0.25) / (decoy_odds >= bars).mean(0)
        total = max(len(counted), _RUN * _FOLDS)
        clear = np.sum(counted[:, 0] < np.quantile(decoy_odds[:, 0], _NEARLY_ANY))
        return _Estimate(odds, np.minimum(faulty / total, 1), float(clear / total))


def _caution(pairs: int) -> float:
    """Return how many times as high any odds must be, for having been learnt from so few pairs."""
    return 1 + (_FEW_PAIRS / max(pairs, 1)) ** 2


def _thresholds(odds: Floats, shares: Floats) -> Floats:
    """Return the log odds of each fault above which a pair is rejected.

    That is where rejecting does less harm than keeping, if the `[pairs, faults]` odds are right.
    In case they are not, hardly more pairs may be above it than the fault's share.
    """
    thresholds = np.log(np.maximum(_COST_OF_A_LOSS * (1 - shares) / shares, _LEAST_ODDS))
    thresholds += np.log(_caution(len(odds)))
    for fault, share in enumerate(shares):
        suspects = np.sort(odds[odds.argmax(1) == fault, fault])[::-1]
        most = int(len(odds) * (_MOST_FACTOR * share + _MOST_EXCESS)) + 1
        if most < len(suspects):
            thresholds[fault] = max(thresholds[fault], suspects[most])
    return thresholds


def _find_terms(pairs: Sequence[Pair]) -> Mask:
    """Flag the pairs of which neither side has more than a few words."""

    def is_term(text: str) -> bool:
        """Return whether one side is short."""
        return text.count(" ") < _TERM_WORDS and (
            len(text) <= _TERM_WORDS * _UNSPACED_WORD or not has_unspaced_script(text)
        )

    return np.array([is_term(source) and is_term(target) for source, target in pairs], bool)


def _have_related_lengths(pairs: Sequence[Pair]) -> bool:
    """Return whether longer sources have longer targets, as in translations but not summaries."""
    sources, targets = np.log1p([[len(source), len(target)] for source, target in pairs]).T
    covariance = np.mean((sources - sources.mean()) * (targets - targets.mean()))
    is_correlated = covariance > _LEAST_CORRELATION * sources.std() * targets.std()
    return bool(is_correlated or (sources - targets).std() < _MOST_SPREAD)
