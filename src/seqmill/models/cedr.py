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
_BINS, _FILTERS, _KEPT = 11, 32, 2


class Matches(NamedTuple):
    """Where each pair's tokens lie among the packed ones."""

    query: Tensor  # [pairs, longest query]
    query_real: Tensor
    document: Tensor  # [pairs, longest document], and at least two wide
    document_real: Tensor


class Cedr(nn.Module):
    def forward(self, layers: list[Tensor], firsts: Tensor, matches: Matches) -> Tensor:
        """`firsts` is `[pairs, width]`, and the result `[pairs]`."""
        real = matches.query_real[:, None, :, None] & matches.document_real[:, None, None, :]
        with torch.autocast(firsts.device.type, enabled=False):
            units = [functional.normalize(layer.float(), dim=1) for layer in layers]
            cosines = torch.stack([x[matches.query] @ x[matches.document].mT for x in units], 1)
        return self._score(cosines * real, firsts, matches).float()

    def _score(self, cosines: Tensor, firsts: Tensor, matches: Matches) -> Tensor:
        raise NotImplementedError


class Knrm(Cedr):
    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.means = nn.Parameter(torch.tensor([*(n / 10 for n in range(-9, 10, 2)), 1.0]))
        # As logarithms, since one step could carry the narrowest through zero.
        self.log_widths = nn.Parameter(torch.tensor([0.1] * 10 + [0.001]).log())
        self.last = _last(layers * len(self.means) + width)

    def _score(self, cosines: Tensor, firsts: Tensor, matches: Matches) -> Tensor:
        distances = (cosines[..., None] - self.means) * self.log_widths.neg().exp()
        # Far tails would be denormal numbers, which a CPU is very slow at.
        kernels = (distances.square().clamp_max(100) * -0.5).exp()
        counts = (kernels * matches.document_real[:, None, None, :, None]).sum(3)
        logs = (counts + 1e-6).log() * matches.query_real[:, None, :, None]
        features = 0.01 * logs.sum(2).flatten(1)  # K-NRM's own scale.
        return self.last(torch.cat((features, firsts), 1))[:, 0]


class Pacrr(Cedr):
    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.query_length = query_length
        self.grams = nn.ModuleList(nn.Conv2d(layers, _FILTERS, size) for size in (1, 2, 3))
        features = query_length * len(self.grams) * _KEPT + width
        self.hidden = nn.Sequential(
            nn.Linear(features, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        )
        self.last = _last(32)

    def _score(self, cosines: Tensor, firsts: Tensor, matches: Matches) -> Tensor:
        best = []
        for extra, convolution in enumerate(self.grams):
            found = convolution(functional.pad(cosines, (0, extra, 0, extra))).amax(1).relu()
            best.append((found * matches.document_real[:, None]).topk(_KEPT).values)
        terms = torch.cat(best, 2) * matches.query_real[:, :, None]
        terms = functional.pad(terms, (0, 0, 0, self.query_length - terms.shape[1]))
        return self.last(self.hidden(torch.cat((terms.flatten(1), firsts), 1)))[:, 0]


class Drmm(Cedr):
    def __init__(self, layers: int, width: int, query_length: int) -> None:
        super().__init__()
        self.hidden, self.last = nn.Linear(layers * _BINS + width, 5), _last(5)

    def _score(self, cosines: Tensor, firsts: Tensor, matches: Matches) -> Tensor:
        bins = ((cosines.detach() + 1.000001) / 2 * (_BINS - 1)).long().clamp(0, _BINS - 1)
        real = matches.document_real[:, None, None, :].expand_as(cosines).float()
        counts = cosines.new_zeros(*cosines.shape[:3], _BINS).scatter_add_(3, bins, real)
        features = (counts + 1e-5).log().transpose(1, 2).flatten(2)
        features = torch.cat((features, firsts[:, None].expand(-1, features.shape[1], -1)), 2)
        return (self.last(self.hidden(features).relu())[:, :, 0] * matches.query_real).sum(1)


HEADS: dict[HeadName, type[Knrm | Pacrr | Drmm]] = {"knrm": Knrm, "pacrr": Pacrr, "drmm": Drmm}


def _last(inputs: int) -> nn.Module:
    layer = nn.Linear(inputs, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return as_output(layer)
