"""The optimiser of this process's share of the parameters, with state named after them."""

from functools import partial

import torch
from torch import Tensor, nn

from seqmill.nn.learnt_positions import extend_positions, is_position_table
from seqmill.optim.bert import BertAdam, Lamb
from seqmill.optim.moving_average import MovingAverage
from seqmill.optim.muon import Muon, ParameterSharding, ReplicaGroup
from seqmill.optim.rules import Adagrad, AdamW, Sgd, UpdateRule
from seqmill.optim.scalars import Scalar
from seqmill.recipe.schema import OptimSection
from seqmill.utils.lanes import Lanes


def trained_parameters(model: nn.Module, module: str = "") -> dict[str, Tensor]:
    """Return the unfrozen parameters of `model`, or of its submodule `module`, by full name."""
    named = model.get_submodule(module).named_parameters(module)
    return {name: parameter for name, parameter in named if parameter.requires_grad}


class Optimiser:
    """The optimiser that a recipe's `optim` section describes, with the weights' EMA if it has one.

    `weights` are the parameters to update, or this rank's shards of them, by their names in
    `model`. Each needs a `.grad` at every step. Muon takes only the hidden matrices, and leaves the
    other weights to AdamW. `replicas` and `bf16` are for Muon.
    """

    lanes: Lanes | None = None  # These share each step, if the process is on its own.

    def __init__(
        self,
        model: nn.Module,
        weights: dict[str, Tensor],
        section: OptimSection,
        replicas: ReplicaGroup,
        sharding: ParameterSharding | None = None,
        bf16: bool = False,
    ) -> None:
        self._weights = weights
        self._sharding = sharding or ParameterSharding()
        section = section.completed()
        assert section.weight_decay is not None
        lr_factors = section.lr_factors(list(weights))
        hidden = _find_hidden_matrices(model) if section.name == "muon" else set()
        # Muon has one learning rate, so a matrix that has its own goes to AdamW.
        muon_weights = {
            name: weight
            for name, weight in weights.items()
            if name in hidden and lr_factors[name] == 1
        }
        self._muon = Muon(
            muon_weights, section.momentum, section.weight_decay, replicas, self._sharding, bf16
        )
        self._rule = _build_rule(section, self._sharding)
        self._states = {
            name: self._rule.initial_state(weight)
            for name, weight in weights.items()
            if name not in muon_weights
        }
        # A parameter group has the names that share a learning-rate factor and a weight decay.
        self._groups: dict[tuple[float, float], list[str]] = {}
        for name in self._states:
            # Biases and the gains of norms are not decayed.
            weight_decay = section.weight_decay if weights[name].ndim > 1 else 0.0
            self._groups.setdefault((lr_factors[name], weight_decay), []).append(name)
        self._ema = MovingAverage(weights if section.average else {}, section.average)

    def step(self, lr: Scalar, taken: Scalar = 1.0) -> None:
        """Update the weights from their gradients, at the learning rate `lr`.

        With tensors for arguments, nothing is read to the host. If `taken` is 0 instead of 1, and
        the gradients are zeros, then the weights and all state stay exactly as they are.
        """
        lr = lr * taken
        jobs = self._muon.jobs(lr, taken)
        parts = self.lanes.count if self.lanes else 1
        for (lr_factor, weight_decay), names in self._groups.items():
            jobs += [
                partial(self._apply_rule, names[start::parts], lr * lr_factor, weight_decay, taken)
                for start in range(min(parts, len(names)))
            ]
        if self.lanes:
            self.lanes.run(jobs)
        else:
            for job in jobs:
                job()

    @torch.no_grad()
    def _apply_rule(self, names: list[str], lr: Scalar, weight_decay: float, taken: Scalar) -> None:
        """Step some of the weights that Muon does not take."""
        weights = [self._weights[name] for name in names]
        self._rule.step(weights, [self._states[name] for name in names], lr, weight_decay, taken)

    def average(self, step: Scalar, taken: Scalar = 1.0) -> None:
        """Fold the weights after update `step` into their EMA, if one is kept and it was taken."""
        self._ema.update(step, taken)

    @torch.no_grad()
    def extend_positions(self, trained: int) -> None:
        """Fill each table of learnt positions, and its EMA, from its first `trained` rows."""
        for tensors in (self._weights, self._ema.shadow):
            for name in filter(is_position_table, tensors):
                table = self._sharding.whole(name, tensors[name])
                extended = extend_positions(table[:trained], len(table))
                tensors[name].copy_(self._sharding.part(extended))

    def swap(self) -> None:
        """Exchange the weights with their EMA, if one is kept. A second call undoes the first."""
        self._ema.swap()

    def state(self) -> dict[str, Tensor]:
        """Return every tensor of state, named `parameter name/state name`.

        Call this between two swaps. The model then holds the EMA, and the `trained` entries hold
        the weights that training goes on from.
        """
        tensors = {f"{name}/momentum": value for name, value in self._muon.momenta.items()}
        for name, value in self._ema.shadow.items():
            tensors[f"{name}/trained"] = value
        for name, state in self._states.items():
            for key, value in state.items():
                tensors[f"{name}/{key}"] = value
        return tensors

    def restore(self, state: dict[str, Tensor]) -> None:
        """Load this optimiser's share of a whole model's state, which is named as in `state()`."""
        for full_name, whole in state.items():
            name, _, key = full_name.rpartition("/")
            if name not in self._weights:
                continue
            value = self._sharding.part(whole) if whole.ndim else whole
            if key == "trained":
                self._ema.shadow[name].copy_(value)
            elif name in self._muon.momenta:
                self._muon.momenta[name].copy_(value)
            else:
                self._states[name][key].copy_(value)


def _build_rule(section: OptimSection, sharding: ParameterSharding) -> UpdateRule:
    """Return the update rule for every weight that Muon does not take."""
    assert section.beta2 is not None and section.eps is not None
    betas = (section.beta1, section.beta2)
    if section.name in ("sgd", "nag"):
        return Sgd(section.momentum, nesterov=section.name == "nag")
    if section.name == "adagrad":
        return Adagrad(section.accumulator)
    if section.name == "bertadam":
        return BertAdam(betas, section.eps)
    if section.name == "lamb":
        return Lamb(betas, section.eps, section.bias_correction, sharding.total)
    return AdamW(betas, section.eps)


def _find_hidden_matrices(model: nn.Module) -> set[str]:
    """Return the names of the linear layers' weights, except output layers' and tied embeddings."""
    linear = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Linear) and not hasattr(module, "is_output")
    }
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    hidden = linear - embeddings
    return {name for name, parameter in model.named_parameters() if parameter in hidden}
