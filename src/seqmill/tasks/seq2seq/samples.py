"""What a report shows of a model's outputs for validation pairs."""

from collections.abc import Sequence

from seqmill.core.task import SAMPLES, Attention, Sample
from seqmill.data.tokenizers.base import Tokenizer
from seqmill.tasks.seq2seq.pairs import ValidPairs
from seqmill.tasks.seq2seq.predictor import Generator

_MOST_PICTURED = 40  # Tokens on either side.


def samples_of(pairs: ValidPairs, outputs: Sequence[str], tokenizer: Tokenizer) -> list[Sample]:
    rows = zip(pairs.sources, outputs[:SAMPLES], pairs.references, strict=False)
    return [
        Sample({"Source": tokenizer.source.decode(source), "Output": output, "Reference": truth})
        for source, output, truth in rows
    ]


def attention_of(generator: Generator, source: list[int], output: str) -> Attention | None:
    tokenizer = generator.tokenizer
    target = tokenizer.encode([output])[0][: min(_MOST_PICTURED, generator.limits.target)]
    if not source or not target:
        return None
    ((_, weights),) = generator.attention([source], [target])
    return Attention(
        [tokenizer.source.decode([n]).strip() for n in source[:_MOST_PICTURED]],
        [tokenizer.decode([n]).strip() for n in target],
        weights[:, :_MOST_PICTURED].double().round(decimals=3).tolist(),
    )
