"""The optimiser of this process's share of the parameters, with state named after them."""

from typing import Any

import torch
from torch import Tensor, nn

from seqmill.optim.bert import BertAdam, Lamb
from seqmill.optim.moving_average import MovingAverage
from seqmill.optim.muon import Muon, Shards, Team
from seqmill.recipe.schema import OptimSection


def trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


class Optimiser:
    """`held` are the tensors to update, by their names in `model`. Each needs a `.grad`."""

    def __init__(
        self,
        model: nn.Module,
        held: dict[str, Tensor],
        section: OptimSection,
        team: Team,
        shards: Shards | None = None,
    ) -> None:
        self._held, self._shards = held, shards or Shards()
        section = section.completed()
        hidden = _hidden_matrices(model) if section.name == "muon" else set()
        factors = section.rate_factors(list(held))
        hidden = {name for name in hidden if factors.get(name) == 1}
        matrices = {name: value for name, value in held.items() if name in hidden}
        self._muon = Muon(matrices, section.momentum, section.weight_decay, team, self._shards)
        rest = {name: value for name, value in held.items() if name not in hidden}
        groups = [
            {
                "params": [
                    x for n, x in rest.items() if (factors[n], x.ndim > 1) == (factor, decays)
                ],
                "weight_decay": section.weight_decay * decays,
                "factor": factor,
            }
            for factor in sorted({1.0, *factors.values()})
            for decays in (True, False)
        ]
        self._rest = _elementwise(groups, section, self._shards)
        self._average = MovingAverage(held if section.average else {}, section.average)

    def step(self, rate: float, scale: float = 1.0) -> None:
        """Apply the gradients, multiplied by `scale`."""
        grads = [value.grad for value in self._held.values() if value.grad is not None]
        if scale != 1 and grads:
            torch._foreach_mul_(grads, scale)
        self._muon.step(rate)
        for group in self._rest.param_groups:
            group["lr"] = rate * group["factor"]
        self._rest.step()

    def average(self, number: int) -> None:
        """Add the weights after update `number` to their moving average, if one is kept."""
        self._average.update(number)

    def swap(self) -> None:
        """Exchange the weights with that average. `state` is for use between two swaps."""
        self._average.swap()

    def state(self) -> dict[str, Tensor]:
        """Every tensor of state, as `parameter name/state name`."""
        own = {f"{name}/momentum": value for name, value in self._muon.momenta.items()}
        own |= {f"{name}/trained": value for name, value in self._average.others.items()}
        return own | {
            f"{name}/{key}": value
            for name, parameter in self._held.items()
            for key, value in self._rest.state.get(parameter, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take this optimiser's share of a whole model's state."""
        for full_name, whole in state.items():
            name, _, key = full_name.rpartition("/")
            if name not in self._held:
                continue
            value = self._shards.part(whole) if whole.ndim else whole
            if key == "trained":
                self._average.others[name].copy_(value)
            elif name in self._muon.momenta:
                self._muon.momenta[name].copy_(value)
            else:
                parameter = self._held[name]
                self._rest.state[parameter][key] = value.to(parameter.device, copy=True)


def _elementwise(
    groups: list[dict[str, Any]], section: OptimSection, shards: Shards
) -> torch.optim.Optimizer:
    """The optimiser of all that is not Muon's."""
    assert section.beta2 is not None and section.eps is not None
    betas = (section.beta1, section.beta2)
    if section.name == "sgd":
        return torch.optim.SGD(groups, 0.0, section.momentum)
    if section.name == "adagrad":
        groups = [group | {"weight_decay": 0.0} for group in groups]
        return torch.optim.Adagrad(
            groups, 0.0, initial_accumulator_value=section.accumulator, eps=0
        )
    if section.name == "bertadam":
        return BertAdam(groups, betas, section.eps)
    if section.name == "lamb":
        return Lamb(groups, betas, section.eps, section.bias_correction, shards.total)
    return torch.optim.AdamW(groups, 0.0, betas, section.eps, fused=True)


def _hidden_matrices(model: nn.Module) -> set[str]:
    """The weights of linear layers, less outputs and any that is also an embedding."""
    modules = list(model.modules())
    linear = {m.weight for m in modules if isinstance(m, nn.Linear) and not hasattr(m, "is_output")}
    hidden = linear - {m.weight for m in modules if isinstance(m, nn.Embedding)}
    return {name for name, parameter in model.named_parameters() if parameter in hidden}
