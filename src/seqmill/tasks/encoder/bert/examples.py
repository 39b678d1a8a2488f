"""BERT's examples: masked sequences of the form `[CLS] A [SEP] B [SEP]`."""

import numpy as np
import torch
from numpy.typing import NDArray

from seqmill.core.examples import Batch, Examples
from seqmill.data.sequences import Ids, spans
from seqmill.nn.batch import PackedBatch
from seqmill.nn.layout import Layout
from seqmill.tasks.encoder.bert.masking import Masker
from seqmill.tasks.encoder.bert.segments import Placement, Segments
from seqmill.tasks.encoder.special_tokens import SpecialTokens
from seqmill.utils import rng


class MaskedExamples(Examples):
    """Sequences that are paired and masked afresh at each visit, or in one way for evaluation.

    A batch's `rows` are the masked tokens, followed by the CLS token of each pair that has a label.
    The label is 1 if the pair's second text is random.
    """

    def __init__(
        self,
        segments: Segments,
        special_tokens: SpecialTokens,
        masker: Masker,
        next_sentence: bool,
        with_accuracy: bool = True,
        limit: int | None = None,
    ) -> None:
        """Take the first `limit` of the segments' examples, or all of them."""
        self._segments = segments
        self._special_tokens = special_tokens
        self._masker = masker
        self._next_sentence = next_sentence
        self._metric_kinds = ("loss", "accuracy") if with_accuracy else ("loss",)
        self.store = segments.store
        self.digest = segments.store.digest
        sizes = segments.lengths + 2 + special_tokens.between * segments.paired
        self.sizes = self.costs = sizes[:limit].astype(np.int32)

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pair, mask and pack these sequences, with next-sentence labels if the task has them."""
        # In evaluation, the draws are the same whatever the run's seed.
        example_keys = rng.mix(key or 0, ids)
        placement = self._segments.place(ids, example_keys)
        layout = Layout.of(self.sizes[ids], None if key is None else example_keys)
        bounds = layout.bounds.numpy().astype(np.int64)
        paired = self._segments.paired[ids]
        tokens, is_text, segment_ids = self._assemble(placement, paired, bounds)

        positions = layout.positions.numpy()
        token_keys = rng.mix(np.repeat(example_keys, self.sizes[ids]), "mask", positions)
        masked = self._masker.apply(tokens, is_text, bounds, token_keys)
        rows = masked.rows
        labels = None
        predictions = {"mlm": len(masked.rows)}
        if self._next_sentence:
            rows = np.concatenate((rows, bounds[:-1][paired]))
            labels = torch.from_numpy(placement.is_random[paired].astype(np.int64))
            predictions["nsp"] = len(labels)

        inputs = PackedBatch(
            torch.from_numpy(masked.tokens),
            layout._replace(segments=torch.from_numpy(segment_ids)),
            rows=torch.from_numpy(rows),
            targets=torch.from_numpy(masked.targets),
            labels=labels,
        )
        counts = {
            f"{objective}_{kind}": count
            for objective, count in predictions.items()
            for kind in self._metric_kinds
        }
        return Batch(inputs, counts)

    def row(self, index: int) -> int:
        """Return the row of `store` in which an example begins."""
        return self._segments.row(index)

    def _assemble(
        self, placement: Placement, paired: NDArray[np.bool_], bounds: Ids
    ) -> tuple[Ids, NDArray[np.bool_], Ids]:
        """Lay the texts out between special tokens, in sequences that have these bounds.

        Returns three `[tokens]` arrays: the ids, whether each is text, and the segment ids.
        """
        starts, lengths, _ = placement
        stream = self._segments.tokens
        cls_rows = bounds[:-1]
        second_text_rows = cls_rows + 1 + lengths[:, 0] + self._special_tokens.between
        text_rows = spans(np.stack((cls_rows + 1, second_text_rows), 1).ravel(), lengths.ravel())

        tokens = np.full(bounds[-1], self._special_tokens.sep)
        tokens[cls_rows] = self._special_tokens.cls
        # A random second text may run past the end of the stream, and goes on from its start.
        tokens[text_rows] = stream[spans(starts.ravel(), lengths.ravel()) % len(stream)]
        is_text = np.zeros(bounds[-1], bool)
        is_text[text_rows] = True
        segment_ids = np.zeros_like(tokens)
        segment_ids[spans(second_text_rows[paired], lengths[paired, 1] + 1)] = 1
        return tokens, is_text, segment_ids
