"""The optimiser of a whole model, with state that is named after its parameters."""

import torch
from torch import Tensor, nn

from seqmill.optim.muon import Muon
from seqmill.recipe.schema import OptimSection


class Optimiser:
    def __init__(self, model: nn.Module, section: OptimSection) -> None:
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        remaining = list(self._named.values())
        self._parts: list[torch.optim.Optimizer] = []
        if section.name == "muon" and (hidden := _hidden_matrices(model)):
            matrices = [p for p in remaining if p in hidden]
            remaining = [p for p in remaining if p not in hidden]
            self._parts.append(Muon(matrices, section.momentum, section.weight_decay))
        groups = [
            {"params": [p for p in remaining if p.ndim > 1], "weight_decay": section.weight_decay},
            {"params": [p for p in remaining if p.ndim <= 1], "weight_decay": 0.0},
        ]
        betas = (section.beta1, section.beta2)
        self._parts.append(torch.optim.AdamW(groups, 0.0, betas, section.eps, fused=True))

    def step(self, rate: float) -> None:
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = rate
            part.step()

    def state(self) -> dict[str, Tensor]:
        """Every tensor of state, as `parameter name/state name`."""
        return {
            f"{name}/{key}": value
            for name, parameter in self._named.items()
            for part in self._parts
            for key, value in part.state.get(parameter, {}).items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        owners = {p: part for part in self._parts for g in part.param_groups for p in g["params"]}
        for full_name, value in state.items():
            name, _, key = full_name.rpartition("/")
            parameter = self._named[name]
            owners[parameter].state[parameter][key] = value.to(parameter.device, copy=True)


def _hidden_matrices(model: nn.Module) -> set[Tensor]:
    """The weights of linear layers, less any that is also an embedding."""
    modules = list(model.modules())
    linear = {m.weight for m in modules if isinstance(m, nn.Linear) and m.weight.requires_grad}
    return linear - {m.weight for m in modules if isinstance(m, nn.Embedding)}
