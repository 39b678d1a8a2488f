"""The adaptive softmax (Grave et al. 2017), for a vocabulary in order of falling frequency."""

import torch
from torch import Tensor, nn

from seqmill.nn.logits import as_output
from seqmill.nn.loss import CrossEntropy


class AdaptiveSoftmax(nn.AdaptiveLogSoftmaxWithLoss):
    """A two-level output layer, which runs in fp32 even under mixed precision.

    Its head has a logit for each frequent token (the shortlist), and one for each cluster of rarer
    tokens. `cutoffs` are the token ids at which the clusters begin. Each cluster has half the width
    of the one before.
    """

    def __init__(self, width: int, vocabulary: int, cutoffs: list[int]) -> None:
        super().__init__(width, vocabulary, cutoffs, div_value=2.0, head_bias=True)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                as_output(layer)

    def log_probs(self, states: Tensor) -> Tensor:
        """Return the `[tokens, vocabulary]` log-probabilities of `[tokens, width]` states."""
        with torch.autocast(states.device.type, enabled=False):
            return self.log_prob(states.to(self.head.weight.dtype)).float()

    def cross_entropy(self, states: Tensor, targets: Tensor) -> CrossEntropy:
        """Return the summed loss of `[tokens, width]` states against `[tokens]` targets.

        A cluster's logits are computed only for the tokens whose target or prediction is in it.
        """
        with torch.autocast(states.device.type, enabled=False):
            states = states.to(self.head.weight.dtype)
            loss = -self(states, targets).output.sum()
            with torch.no_grad():
                head_log_probs = self.head(states).log_softmax(1)
                # A cluster is at least as likely as any token in it, so the head gives an upper
                # bound on the target's log-probability.
                upper_bound = head_log_probs.gather(1, self._index_in_head(targets)[:, None])[:, 0]
                may_hit = upper_bound >= head_log_probs[:, : self.shortlist_size].amax(1)
                correct = (self.predict(states[may_hit]) == targets[may_hit]).sum()
        return CrossEntropy(loss, loss.detach(), correct)

    def _index_in_head(self, targets: Tensor) -> Tensor:
        """Return the index of each target, or else of its cluster, among the head's logits."""
        cluster = torch.bucketize(targets, targets.new_tensor(self.cutoffs), right=True)
        return torch.where(cluster > 0, self.shortlist_size + cluster - 1, targets)
