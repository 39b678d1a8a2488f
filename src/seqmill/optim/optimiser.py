"""The optimiser of this process's share of the parameters, with state named after them."""

import torch
from torch import Tensor, nn

from seqmill.optim.bert import BertAdam, Lamb
from seqmill.optim.moving_average import MovingAverage
from seqmill.optim.muon import Muon, ParameterSharding, ReplicaGroup
from seqmill.optim.rules import Adagrad, AdamW, Sgd, UpdateRule
from seqmill.recipe.schema import OptimSection


def trained_parameters(model: nn.Module, module: str = "") -> dict[str, Tensor]:
    """Those of the whole model, or of one of its modules."""
    named = model.get_submodule(module).named_parameters(module)
    return {name: p for name, p in named if p.requires_grad}


class Optimiser:
    """`held` are the tensors to update, by their names in `model`. Each needs a `.grad`."""

    def __init__(
        self,
        model: nn.Module,
        held: dict[str, Tensor],
        section: OptimSection,
        team: ReplicaGroup,
        shards: ParameterSharding | None = None,
        bf16: bool = False,
    ) -> None:
        self._held, self._shards = held, shards or ParameterSharding()
        section = section.completed()
        hidden = _hidden_matrices(model) if section.name == "muon" else set()
        factors = section.rate_factors(list(held))
        hidden = {name for name in hidden if factors.get(name) == 1}
        matrices = {name: value for name, value in held.items() if name in hidden}
        self._muon = Muon(
            matrices, section.momentum, section.weight_decay, team, self._shards, bf16
        )
        self._rule = _rule(section, self._shards)
        self._states = {n: self._rule.start(x) for n, x in held.items() if n not in hidden}
        self._groups: dict[tuple[float, float], list[str]] = {}  # By rate factor and decay.
        for name in self._states:
            decay = section.weight_decay * (held[name].ndim > 1)
            self._groups.setdefault((factors[name], decay), []).append(name)
        self._average = MovingAverage(held if section.average else {}, section.average)

    @torch.no_grad()
    def step(self, rate: float, scale: float = 1.0) -> None:
        """Apply the gradients, multiplied by `scale`."""
        grads = [value.grad for value in self._held.values() if value.grad is not None]
        if scale != 1 and grads:
            torch._foreach_mul_(grads, scale)
        self._muon.step(rate)
        for (factor, decay), names in self._groups.items():
            weights = [self._held[name] for name in names]
            self._rule.step(weights, [self._states[name] for name in names], rate * factor, decay)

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
            for name, state in self._states.items()
            for key, value in state.items()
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
                self._states[name][key].copy_(value)


def _rule(section: OptimSection, shards: ParameterSharding) -> UpdateRule:
    """The optimiser of all that is not Muon's."""
    assert section.beta2 is not None and section.eps is not None
    betas = (section.beta1, section.beta2)
    if section.name in ("sgd", "nag"):
        return Sgd(section.momentum, nesterov=section.name == "nag")
    if section.name == "adagrad":
        return Adagrad(section.accumulator)
    if section.name == "bertadam":
        return BertAdam(betas, section.eps)
    if section.name == "lamb":
        return Lamb(betas, section.eps, section.bias_correction, shards.total)
    return AdamW(betas, section.eps)


def _hidden_matrices(model: nn.Module) -> set[str]:
    """The weights of linear layers, less outputs and any that is also an embedding."""
    modules = list(model.modules())
    linear = {m.weight for m in modules if isinstance(m, nn.Linear) and not hasattr(m, "is_output")}
    hidden = linear - {m.weight for m in modules if isinstance(m, nn.Embedding)}
    return {name for name, parameter in model.named_parameters() if parameter in hidden}
