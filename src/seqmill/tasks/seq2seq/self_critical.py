"""Self-critical training (Rennie et al. 2017): a sample is rewarded for beating greedy search.

Both searches, and the pass that gives the sample's log-probability, run without dropout. Nothing is
forbidden to the sample, so it is drawn from the very distribution whose gradient is taken.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from seqmill.data.sequences import Sequences
from seqmill.decode.beam import beam_search
from seqmill.decode.constraints import Constraints, TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import sample
from seqmill.nn.layout import Layout
from seqmill.tasks.common import generation
from seqmill.tasks.common.transformer import Network
from seqmill.tasks.seq2seq.pairs import PairInputs
from seqmill.tasks.seq2seq.predictor import Generator
from seqmill.tasks.seq2seq.rewards import Reward
from seqmill.utils import rng

# Its sums. The first is counted by target tokens, and the rest by pairs.
POLICY, OF_PAIRS = "policy_loss", ("greedy_reward", "sampled_reward", "log_prob", "sampled_tokens")
_GREEDY, _SAMPLING = GenerationOptions(beam=1), GenerationOptions(sample=True, min_length=0)


@dataclass(frozen=True)
class SelfCritical:
    generator: Generator  # Of one model.
    reward: Reward

    def outputs(
        self, inputs: PairInputs, own_keys: rng.Keys
    ) -> list[tuple[TokenHypothesis, TokenHypothesis]]:
        """For each pair, the greedy output and a sample. At its limit, a sample simply stops."""
        generator, template, device = self.generator, self.generator.template, inputs.source.device
        (model,), layout = generator.models, inputs.source_layout._replace(dropout_keys=None)
        lengths = layout.bounds.diff().cpu().numpy() - 1 - template.prefix_lengths[0]
        greedy = generator.rules(lengths, [[] for _ in lengths])
        free: Constraints = replace(greedy, options=_SAMPLING, banned=(), open_ended=True)
        prompts = generation.packed([template.prompt] * len(lengths), generator.hardware)
        with torch.no_grad(), _without_dropout(model):
            memory = model.encode(inputs.source, layout)
            best = beam_search(
                model.begin(memory, prompts), replace(greedy, options=_GREEDY), device
            )
            drawn = sample(model.begin(memory, prompts), free, own_keys, device)
        nothing = TokenHypothesis([], 0.0, [])  # What a model that gives NaN finds.
        return [
            (first[0] if first else nothing, second._replace(log_probs=second.log_probs[:limit]))
            for first, (second,), limit in zip(best, drawn, free.limits, strict=True)
        ]

    def losses(self, inputs: PairInputs) -> dict[str, Tensor]:
        generator, lead, layout = (
            self.generator,
            self.generator.template.prefix_lengths[1],
            inputs.target_layout,
        )
        assert layout.dropout_keys is not None
        own_keys = rng.mix(layout.dropout_keys[layout.bounds[:-1]].cpu().numpy(), "sample")
        outputs = self.outputs(inputs, own_keys)
        targets = inputs.target.cpu().split(layout.bounds.diff().tolist())
        references = [
            generator.text(TokenHypothesis(x[lead:-1].tolist(), 0.0, [])) for x in targets
        ]
        rewards = torch.tensor(
            [
                [self.reward(generator.text(found), reference) for found in pair]
                for pair, reference in zip(outputs, references, strict=True)
            ]
        ).to(inputs.source.device)
        samples = [drawn for _, drawn in outputs]
        log_probs = self.log_probs(inputs, samples)
        tokens = log_probs.new_tensor(sum(len(drawn.log_probs) for drawn in samples))
        policy = ((rewards[:, 0] - rewards[:, 1]) * log_probs).sum()
        figures = *rewards.sum(0), log_probs.sum(), tokens
        return {POLICY: policy} | dict(zip(OF_PAIRS, figures, strict=True))

    def log_probs(self, inputs: PairInputs, samples: list[TokenHypothesis]) -> Tensor:
        """`[samples]`, with a gradient: of as many tokens as each has `log_probs`."""
        (model,), template = self.generator.models, self.generator.template
        drawn = Sequences.of([x.tokens for x in samples])
        target, lengths = drawn.pack(np.arange(len(samples)), template.eos, template.target_tag)
        previous = np.roll(target, 1)
        previous[np.cumsum(lengths) - lengths] = template.start
        tokens, before, layout, counts = self.generator.hardware.to_device(
            (
                torch.from_numpy(target),
                torch.from_numpy(previous),
                Layout.of(lengths),
                torch.tensor([len(x.log_probs) for x in samples]),
            )
        )
        with _without_dropout(model):
            memory = model.encode(inputs.source, inputs.source_layout._replace(dropout_keys=None))
            each = model.log_probs(model.decode(before, layout, memory)).gather(1, tokens[:, None])
        places = torch.arange(layout.longest, device=each.device) - template.prefix_lengths[1]
        return (layout.grid(each[:, 0]) * ((places >= 0) & (places < counts[:, None]))).sum(1)


@contextmanager
def _without_dropout(model: Network) -> Iterator[None]:
    """A layout without noise is enough for our models, but not for transformers'."""
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)
