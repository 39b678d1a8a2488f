"""Making one line's hypotheses out of those of its sentences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from seqmill.core.results import Hypothesis, Refined
from seqmill.decode.options import GenerationOptions
from seqmill.decode.sentences import rejoin
from seqmill.tasks.common.search import finish_reason
from seqmill.tasks.seq2seq.passages import Passage


def join_hypotheses(
    passage: Passage, by_source: Sequence[list[Hypothesis]], options: GenerationOptions
) -> list[Hypothesis]:
    """Return a line's hypotheses, of which the Nth joins the Nth of every sentence.

    A line has none unless all its sentences have one.
    """
    if not all(by_source):
        return []
    is_ranked_by_score = not options.sample and not options.mbr
    best = [hypotheses[0] for hypotheses in by_source]
    joined = []
    for rank in range(max(map(len, by_source))):
        parts = [hypotheses[min(rank, len(hypotheses) - 1)] for hypotheses in by_source]
        whole = parts[0]
        if len(parts) > 1:
            # With the same lengths for all, a line's scores fall in the order of its sentences'.
            score = _joined_score(parts, best if is_ranked_by_score else parts, options)
            whole = replace(_concatenated(passage, parts), score=score)
        text = rejoin(passage.text, passage.spans, [part.text for part in parts])
        joined.append(replace(whole, text=text, notes=passage.notes + whole.notes))
    return joined


def _joined_score(
    parts: list[Hypothesis], measured: list[Hypothesis], options: GenerationOptions
) -> float:
    """Return the score of some sentences as one output, with the lengths of those `measured`."""
    ending = 0 if isinstance(parts[0], Refined) else 1  # Mask-Predict scores no EOS token.
    lengths = [len(hypothesis.tokens) for hypothesis in measured]
    power = options.length_penalty
    total = sum(
        part.score * (length + ending) ** power for part, length in zip(parts, lengths, strict=True)
    )
    return total / (sum(lengths) + ending) ** power


def _concatenated(passage: Passage, parts: list[Hypothesis]) -> Hypothesis:
    """Return a hypothesis with the tokens of all the parts, but the first one's text and score."""
    alignment = None
    if parts[0].alignment is not None:
        starts = accumulate((len(source.ids) for source in passage.sources[:-1]), initial=0)
        alignment = [
            start + position
            for start, part in zip(starts, parts, strict=True)
            for position in part.alignment or ()
        ]
    whole = replace(
        parts[0],
        tokens=[token for part in parts for token in part.tokens],
        log_probs=_joined_log_probs(parts),
        alignment=alignment,
        finish_reason=finish_reason(any(part.finish_reason == "length" for part in parts)),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )
    if not isinstance(whole, Refined):
        return whole
    refined = [part for part in parts if isinstance(part, Refined)]
    steps = max(part.steps for part in refined)
    return replace(whole, steps=steps, history=_joined_history(refined))


def _joined_log_probs(parts: list[Hypothesis]) -> list[float]:
    """Return one log-probability for each token and the last EOS.

    That of an EOS token between two sentences is added to the next, which keeps their sum.
    """
    log_probs: list[float] = []
    tokens = 0
    for part in parts:
        own = list(part.log_probs)
        if own and len(log_probs) > tokens:
            own[0] += log_probs.pop()
        log_probs += own
        tokens += len(part.tokens)
    return log_probs


def _joined_history(parts: list[Refined]) -> list[list[str]] | None:
    """Return all the sentences' tokens at each pass. One that finished early stays as it was."""
    histories = [part.history for part in parts if part.history]
    passes = max(map(len, histories), default=0)
    return [
        [token for history in histories for token in history[min(number, len(history) - 1)]]
        for number in range(passes)
    ] or None
