"""An encoder that gives a score to a pair of texts, from its first token."""

import torch
from torch import Tensor, nn

from seqmill.models.config import TransformerConfig
from seqmill.models.masked import Encoder
from seqmill.nn.dropout import Dropout, name_sites
from seqmill.nn.layout import Layout
from seqmill.nn.logits import as_output


class CrossEncoder(Encoder):
    """Its head is that of transformers' classifiers. DistilBERT's alone has ReLU for tanh."""

    def __init__(self, config: TransformerConfig, labels: int, relu: bool) -> None:
        super().__init__(config)
        self.heads = nn.ModuleDict()
        self.heads["pooler"] = nn.Linear(config.width, config.width)
        self.heads["dropout"] = Dropout(config.dropout)
        self.heads["score"] = as_output(nn.Linear(config.width, labels))
        self._activation = torch.relu if relu else torch.tanh
        name_sites(self)

    def classify(self, tokens: Tensor, layout: Layout, layers: bool) -> tuple[Tensor, list[Tensor]]:
        """`[sequences, labels]` logits; and if asked, every layer's states."""
        firsts = layout.bounds[:-1].long()
        each = self.layers(tokens, layout) if layers else []
        states = each[-1][firsts] if layers else self.read(tokens, layout, firsts)
        return self.logits_of(states, layout), each

    def logits_of(self, firsts: Tensor, layout: Layout) -> Tensor:
        """In fp32, since in half precision many scores would tie."""
        dropout_keys = (
            None if layout.dropout_keys is None else layout.dropout_keys[layout.bounds[:-1]]
        )
        pooled = self.heads["dropout"](self._activation(self.heads["pooler"](firsts)), dropout_keys)
        weight, bias = (x.float() for x in self.heads["score"].parameters())
        with torch.autocast(firsts.device.type, enabled=False):
            return nn.functional.linear(pooled.float(), weight, bias)
