"""The adaptive softmax (Grave et al. 2017), for a vocabulary in order of falling frequency."""

import torch
from torch import Tensor, nn

from seqmill.nn.logits import as_output
from seqmill.nn.loss import CrossEntropy


class AdaptiveSoftmax(nn.AdaptiveLogSoftmaxWithLoss):
    """Each cluster of rarer tokens has half the width of the one before. It runs in fp32."""

    def __init__(self, width: int, vocabulary: int, cutoffs: list[int]) -> None:
        super().__init__(width, vocabulary, cutoffs, div_value=2.0, head_bias=True)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                as_output(layer)

    def log_probs(self, states: Tensor) -> Tensor:
        with torch.autocast(states.device.type, enabled=False):
            return self.log_prob(states.to(self.head.weight.dtype)).float()

    def cross_entropy(self, states: Tensor, targets: Tensor) -> CrossEntropy:
        """A cluster's logits are computed only for the tokens whose target or guess is in it."""
        with torch.autocast(states.device.type, enabled=False):
            states = states.to(self.head.weight.dtype)
            loss = -self(states, targets).output.sum()
            with torch.no_grad():
                first = self.head(states).log_softmax(1)
                own = first.gather(1, self._entry(targets)[:, None])[:, 0]
                # A cluster is at least as likely as any token in it.
                possible = own >= first[:, : self.shortlist_size].amax(1)
                hits = (self.predict(states[possible]) == targets[possible]).sum()
        return CrossEntropy(loss, loss.detach(), hits)

    def _entry(self, targets: Tensor) -> Tensor:
        """Where each token, or its cluster, is among the head's logits."""
        cluster = torch.bucketize(targets, targets.new_tensor(self.cutoffs), right=True)
        return torch.where(cluster > 0, self.shortlist_size + cluster - 1, targets)
