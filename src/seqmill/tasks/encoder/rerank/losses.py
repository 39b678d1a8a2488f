"""The losses of a positive's score against its negatives'."""

import torch
from torch import Tensor

from seqmill.tasks.encoder.rerank.recipe import RerankLossSection


def ranking_losses(scores: Tensor, real: Tensor, section: RerankLossSection) -> dict[str, Tensor]:
    """`scores` fill the true cells of `real`, whose rows each begin with a positive."""
    table = scores.new_zeros(real.shape).masked_scatter(real, scores)
    leads, compared = table[:, :1] - table[:, 1:], real[:, 1:]
    if section.name == "listwise":
        losses = table.masked_fill(~real, -torch.inf).logsumexp(1) - table[:, 0]
    elif section.name == "pairwise_softmax":
        losses = torch.sigmoid(-leads) * compared  # FlexNeuART's: a probability, not its logarithm.
    else:
        losses = (section.margin - leads).relu() * compared
    return {"loss": losses.sum(), "accuracy": ((leads > 0) & compared).sum()}
