"""The losses of MaskGAN's three phases, and the sampling and rewards that they rest on.

Each phase draws its own fills, so that no network judges the very sample that it has just learnt
from. Only the network that is being trained has dropout; the generator never has, or it would not
be the policy that was sampled.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from seqmill.core.task import Sums
from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import draw
from seqmill.models.maskgan import InfillerState, MaskGanModel
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.tasks.maskgan.examples import PHASES, BlankInputs
from seqmill.tasks.maskgan.recipe import GanSection

_UNTRUNCATED = GenerationOptions()  # The policy is sampled with no top-k and no top-p.


@dataclass(frozen=True)
class Game:
    """The rules by which the three networks play: what each is shown, and what each minimises.

    Wherever a method takes `filled`, that is a `[tokens]` text with a token at every blank.
    """

    section: GanSection
    start: int  # The decoder's first input.
    banned: list[int]  # The policy is the generator's distribution over all other ids.

    def likelihood_losses(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        """Return the generator's negative log-likelihood of the true tokens at the blanks."""
        batch = self.teacher_forced(inputs, inputs.text)._replace(targets=inputs.text[inputs.rows])
        return {"nll": model.generator(batch).losses["targets"].loss}

    def discriminator_losses(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        """Return the discriminator's binary cross-entropy on the true text and on a filled one."""
        filled = self.rollout(model, inputs, "discriminator")
        real_logits = self._discriminate(model, inputs, inputs.text)
        fake_logits = self._discriminate(model, inputs, filled)
        is_real = (~inputs.is_blank).float()
        return {
            "real_loss": -logsigmoid(real_logits).sum(),
            "fake_loss": binary_cross_entropy_with_logits(fake_logits, is_real, reduction="sum"),
        }

    def generator_losses(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        """Return the REINFORCE loss with the critic as its baseline, and some sums to log."""
        inputs = inputs.without_dropout()
        filled = self.rollout(model, inputs, "generator")
        limit = self.section.advantage_clip
        with torch.no_grad():
            rewards = self.rewards(model, inputs, filled)
            advantages = self.returns(rewards, inputs) - self.values(model, inputs, filled)
            advantages = advantages.clamp(-limit, limit)
            likelihood = self.likelihood_losses(model, inputs)
        return likelihood | {
            "policy_loss": -(advantages * self._fill_log_probs(model, inputs, filled)).sum(),
            "reward": rewards.sum(),
            "advantage": advantages.sum(),
        }

    def critic_losses(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        """Return the squared error of the critic's estimates of the returns."""
        filled = self.rollout(model, inputs, "critic")
        returns = self.returns(self.rewards(model, inputs, filled), inputs)
        errors = self.values(model, inputs, filled) - returns
        return {"critic_loss": errors.square().sum()}

    @torch.no_grad()
    def rollout(self, model: MaskGanModel, inputs: BlankInputs, phase: str) -> Tensor:
        """Return the text with its blanks sampled from left to right, by a phase's own draws."""
        layout = inputs.without_dropout().layout
        draws = layout.grid(inputs.draws[PHASES.index(phase)])
        text = layout.grid(inputs.text)  # [sequences, longest]
        is_blank = layout.grid(inputs.is_blank) & layout.real
        state = InfillerState(model.generator, PackedSequences(inputs.blanked, layout))
        previous = torch.full_like(text[:, 0], self.start)
        for position in range(layout.longest):
            rows = is_blank[:, position].nonzero()[:, 0]
            states = state.step(previous, rows)
            if len(rows):
                logits = self._policy_logits(model, states).contiguous()
                text[rows, position] = draw(logits, draws[rows, position, None], _UNTRUNCATED)[:, 0]
            previous = text[:, position]
        return text[layout.real]

    @torch.no_grad()
    def rewards(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """Return the `[blanks]` log-probabilities, under the discriminator, that fills are real."""
        logits = self._discriminate(model, inputs.without_dropout(), filled)
        return logsigmoid(logits[inputs.rows])

    def returns(self, rewards: Tensor, inputs: BlankInputs) -> Tensor:
        """Add to each of `[blanks]` rewards its sequence's later ones, discounted by distance."""
        layout = inputs.layout
        cells = layout.cell_of_token[inputs.rows]
        returns = rewards.new_zeros(layout.real.numel())
        returns[cells] = rewards
        returns = returns.view(layout.real.shape)
        for position in reversed(range(layout.longest - 1)):
            returns[:, position] += self.section.discount * returns[:, position + 1]
        return returns.flatten()[cells]

    def values(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """Return the critic's `[blanks]` estimates of the returns, each before its fill is seen."""
        return model.critic(self.teacher_forced(inputs, filled))

    def teacher_forced(self, inputs: BlankInputs, filled: Tensor) -> PackedBatch:
        """Return the batch in which a network reads `filled`, and gives outputs at the blanks."""
        layout = inputs.layout
        previous = torch.where(layout.positions > 0, filled.roll(1), self.start)
        return PackedBatch(previous, layout, PackedSequences(inputs.blanked, layout), inputs.rows)

    def _discriminate(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """Return the discriminator's `[tokens]` logits that each token of `filled` is real."""
        batch = self.teacher_forced(inputs, filled)
        return model.discriminator(batch._replace(rows=None, targets=filled, extra=inputs.is_blank))

    def _fill_log_probs(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """Return the `[blanks]` log-probabilities of the fills under the policy."""
        states = model.generator(self.teacher_forced(inputs, filled)).states
        log_probs = self._policy_logits(model, states).log_softmax(1)
        return log_probs.gather(1, filled[inputs.rows, None])[:, 0]

    def _policy_logits(self, model: MaskGanModel, states: Tensor) -> Tensor:
        """Turn the generator's final states into the policy's `[rows, vocabulary]` logits."""
        banned = states.new_tensor(self.banned, dtype=torch.long)
        return model.generator.log_probs(states).index_fill(1, banned, -torch.inf)
