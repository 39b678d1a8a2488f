"""The losses of MaskGAN's three phases.

Each phase draws its own fills, so that no network judges the very sample that it has just learnt
from. Only the network that is being trained has dropout; the generator never has, or it would not
be the policy that was sampled.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import draw
from seqmill.models.maskgan import MaskGanModel, Stepper
from seqmill.nn.layout import Layout
from seqmill.tasks.maskgan.examples import PHASES, BlankInputs
from seqmill.tasks.maskgan.recipe import GanSection

Sums = dict[str, Tensor]


@dataclass(frozen=True)
class Game:
    section: GanSection
    start: int
    banned: list[int]  # The policy is the generator's distribution over all other ids.

    def likelihood(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        previous = self._previous(inputs.text, inputs.layout)
        states = model.generator.read(inputs.blanked, previous, inputs.layout, inputs.rows)
        return {"nll": model.generator.cross_entropy(states, inputs.text[inputs.rows], 0.0).loss}

    def discriminator(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        filled = self.rollout(model, inputs, "discriminator")
        real, fake = (self._logits(model, inputs, x, inputs.layout) for x in (inputs.text, filled))
        truth = (~inputs.blanks).float()
        return {
            "real_loss": -logsigmoid(real).sum(),
            "fake_loss": binary_cross_entropy_with_logits(fake, truth, reduction="sum"),
        }

    def generator(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        filled, layout = self.rollout(model, inputs, "generator"), _quiet(inputs.layout)
        limit = self.section.advantage_clip
        with torch.no_grad():
            rewards = self.rewards(model, inputs, filled)
            advantages = self.returns(rewards, inputs) - self.values(model, inputs, filled, layout)
            advantages = advantages.clamp(-limit, limit)
            nll = self.likelihood(model, inputs._replace(layout=layout))
        policy = -(advantages * self.log_probs(model, inputs, filled)).sum()
        return nll | {"policy_loss": policy, "reward": rewards.sum(), "advantage": advantages.sum()}

    def critic(self, model: MaskGanModel, inputs: BlankInputs) -> Sums:
        filled = self.rollout(model, inputs, "critic")
        returns = self.returns(self.rewards(model, inputs, filled), inputs)
        errors = self.values(model, inputs, filled, inputs.layout) - returns
        return {"critic_loss": errors.square().sum()}

    @torch.no_grad()
    def rollout(self, model: MaskGanModel, inputs: BlankInputs, phase: str) -> Tensor:
        """The text with its blanks filled, each in sight of the fills before it."""
        layout = _quiet(inputs.layout)
        draws = layout.grid(inputs.draws[PHASES.index(phase)])
        grid, blanks = layout.grid(inputs.text), layout.grid(inputs.blanks) & layout.real
        stepper = Stepper(model.generator, inputs.blanked, layout)
        tokens = torch.full_like(grid[:, 0], self.start)
        for place in range(layout.longest):
            states = stepper.step(tokens, rows := blanks[:, place].nonzero()[:, 0])
            if len(rows):
                log_probs = self._policy(model, states).contiguous()
                grid[rows, place] = draw(log_probs, draws[rows, place, None], GenerationOptions())[
                    :, 0
                ]
            tokens = grid[:, place]
        return grid[layout.real]

    def log_probs(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """`[blanks]`: of the fills under the policy."""
        layout = _quiet(inputs.layout)
        states = model.generator.read(
            inputs.blanked, self._previous(filled, layout), layout, inputs.rows
        )
        return self._policy(model, states).log_softmax(1).gather(1, filled[inputs.rows, None])[:, 0]

    @torch.no_grad()
    def rewards(self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor) -> Tensor:
        """`[blanks]`: the log-probability that the discriminator gives each token of being real."""
        return logsigmoid(self._logits(model, inputs, filled, _quiet(inputs.layout))[inputs.rows])

    def returns(self, rewards: Tensor, inputs: BlankInputs) -> Tensor:
        """`[blanks]`: each one's reward, plus the later ones', discounted by their distance."""
        layout = inputs.layout
        grid = rewards.new_zeros(layout.real.numel())
        grid[cells := layout.cell_of_token[inputs.rows]] = rewards
        grid = grid.view(layout.real.shape)
        for place in reversed(range(layout.longest - 1)):
            grid[:, place] += self.section.discount * grid[:, place + 1]
        return grid.flatten()[cells]

    def values(
        self, model: MaskGanModel, inputs: BlankInputs, filled: Tensor, layout: Layout
    ) -> Tensor:
        """`[blanks]`: the critic's estimate of each return, before that blank's token is seen."""
        return model.critic(inputs.blanked, self._previous(filled, layout), layout, inputs.rows)

    def _logits(
        self, model: MaskGanModel, inputs: BlankInputs, text: Tensor, layout: Layout
    ) -> Tensor:
        previous = self._previous(text, layout)
        return model.discriminator(inputs.blanked, previous, text, layout, inputs.blanks)

    def _policy(self, model: MaskGanModel, states: Tensor) -> Tensor:
        """Not yet normalised."""
        return model.generator.log_probs(states).index_fill(
            1, states.new_tensor(self.banned, dtype=torch.long), -torch.inf
        )

    def _previous(self, tokens: Tensor, layout: Layout) -> Tensor:
        return torch.where(layout.positions > 0, tokens.roll(1), self.start)


def _quiet(layout: Layout) -> Layout:
    return layout._replace(dropout_keys=None)
