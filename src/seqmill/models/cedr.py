"""CEDR's heads (MacAvaney et al. 2019), on how alike the query's and the document's tokens are.

Each reads `[pairs, layers, query, document]` cosines, and its result is added to the plain score.
Its last layer starts at zero, so training begins from what the plain head knows. No result depends
on padding.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqmill.nn.logits import as_output

HeadName = Literal["plain", "knrm", "pacrr", "drmm"]
_DRMM_BINS = 11  # The last bin holds only exact matches.
_PACRR_FILTERS = 32
_PACRR_TOP_K = 2  # The strongest matches that are kept for each query token and n-gram size.


class TokenRows(NamedTuple):
    """The rows, among a batch's packed tokens, of each pair's query and document.

    Each tensor is padded, and at least two wide.
    """

    query: Tensor  # [pairs, longest query]
    query_real: Tensor  # [pairs, longest query]: false at the padding
    document: Tensor  # [pairs, longest document]
    document_real: Tensor  # [pairs, longest document]: false at the padding


class CedrHead(nn.Module):
    """A head that scores a pair from the cosines between its tokens' states in every layer."""

    def forward(self, layers: list[Tensor], first_states: Tensor, rows: TokenRows) -> Tensor:
        """Return `[pairs]` scores in fp32.

        Each of `layers` is `[tokens, width]`. `first_states` is `[pairs, width]`, and holds the
        final state of each pair's CLS token.
        """
        real = rows.query_real[:, None, :, None] & rows.document_real[:, None, None, :]
        with torch.autocast(first_states.device.type, enabled=False):
            unit_vectors = [functional.normalize(layer.float(), dim=1) for layer in layers]
            cosines = torch.stack([x[rows.query] @ x[rows.document].mT for x in unit_vectors], 1)
        return self._score(cosines * real, first_states, rows).float()

    def _score(self, cosines: Tensor, first_states: Tensor, rows: TokenRows) -> Tensor:
        """Turn `[pairs, layers, query, document]` cosines, zero at the padding, into `[pairs]`."""
        raise NotImplementedError


class Knrm(CedrHead):
    """The K-NRM head (Xiong et al. 2017), which counts the cosines softly in Gaussian kernels."""

    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.tensor([*(n / 10 for n in range(-9, 10, 2)), 1.0]))
        # The widths are logarithms, since one update could carry the narrowest through zero.
        self.log_widths = nn.Parameter(torch.tensor([0.1] * 10 + [0.001]).log())
        self.last = _zeroed_output_layer(layers * len(self.means) + width)

    def _score(self, cosines: Tensor, first_states: Tensor, rows: TokenRows) -> Tensor:
        """Score each row from the log kernel counts of its query tokens, and its CLS state."""
        distances = (cosines[..., None] - self.means) * self.log_widths.neg().exp()
        # Far tails would be denormal numbers, which a CPU is very slow at.
        kernels = (distances.square().clamp_max(100) * -0.5).exp()
        counts = (kernels * rows.document_real[:, None, None, :, None]).sum(3)
        log_counts = (counts + 1e-6).log() * rows.query_real[:, None, :, None]
        features = 0.01 * log_counts.sum(2).flatten(1)  # This scale is that of K-NRM's authors.
        return self.last(torch.cat((features, first_states), 1))[:, 0]


class Pacrr(CedrHead):
    """The PACRR head (Hui et al. 2017), which finds matching n-grams by convolutions."""

    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.query_length = query_length
        self.grams = nn.ModuleList(nn.Conv2d(layers, _PACRR_FILTERS, size) for size in (1, 2, 3))
        features = query_length * len(self.grams) * _PACRR_TOP_K + width
        self.hidden = nn.Sequential(
            nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        )
        self.last = _zeroed_output_layer(32)

    def _score(self, cosines: Tensor, first_states: Tensor, rows: TokenRows) -> Tensor:
        """Score each row from its query tokens' strongest n-gram matches, and its CLS state."""
        strongest = []
        for padding, convolution in enumerate(self.grams):
            padded = functional.pad(cosines, (0, padding, 0, padding))
            strengths = convolution(padded).amax(1).relu()
            strongest.append((strengths * rows.document_real[:, None]).topk(_PACRR_TOP_K).values)
        by_token = torch.cat(strongest, 2) * rows.query_real[:, :, None]
        by_token = functional.pad(by_token, (0, 0, 0, self.query_length - by_token.shape[1]))
        return self.last(self.hidden(torch.cat((by_token.flatten(1), first_states), 1)))[:, 0]


class Drmm(CedrHead):
    """The DRMM head (Guo et al. 2016), which scores each query token's histogram of cosines."""

    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(layers * _DRMM_BINS + width, 5)
        self.last = _zeroed_output_layer(5)

    def _score(self, cosines: Tensor, first_states: Tensor, rows: TokenRows) -> Tensor:
        """Score each query token from its log histogram and the CLS state, and sum by row."""
        last_bin = _DRMM_BINS - 1
        bins = ((cosines.detach() + 1.000001) / 2 * last_bin).long().clamp(0, last_bin)
        real = rows.document_real[:, None, None, :].expand_as(cosines).float()
        counts = cosines.new_zeros(*cosines.shape[:3], _DRMM_BINS).scatter_add_(3, bins, real)
        histograms = (counts + 1e-5).log().transpose(1, 2).flatten(2)
        repeated_firsts = first_states[:, None].expand(-1, histograms.shape[1], -1)
        features = torch.cat((histograms, repeated_firsts), 2)
        return (self.last(self.hidden(features).relu())[:, :, 0] * rows.query_real).sum(1)


# Each takes the number of layers that it reads, their width, and the most tokens in a query.
CEDR_HEADS: dict[HeadName, type[Knrm | Pacrr | Drmm]] = {"knrm": Knrm, "pacrr": Pacrr, "drmm": Drmm}


def _zeroed_output_layer(features: int) -> nn.Module:
    """Build a head's last layer, which maps its features to one score and starts at zero."""
    layer = nn.Linear(features, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return as_output(layer)
