"""Models whose forward pass is a sequence of layers, which processes can divide among them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

Activations = tuple[Tensor, ...]


class PipelineLayer(NamedTuple):
    """One step of a model's forward pass. A pipeline can be cut between any two."""

    name: str
    modules: list[nn.Module]  # The modules whose parameters it uses. Layers may share some.
    # Maps the previous layer's activations and the batch to the next activations. The first layer
    # is given none, and the last returns the model's output instead.
    run: Callable[[Activations, Any], Any]
    # Maps the batch to the shapes of the activations that this layer is given.
    input_shapes: Callable[[Any], list[tuple[int, ...]]]
    # A module that only this layer calls, which sharding gathers just while it runs.
    block: nn.Module | None = None


class LayeredModel(nn.Module):
    """A model that runs its `pipeline_layers` in order.

    The `sharded` and `pipeline` strategies run those same layers, so a divided model cannot come
    to differ from a whole one.
    """

    def pipeline_layers(self) -> list[PipelineLayer]:
        """Return the steps of the forward pass, in order."""
        raise NotImplementedError

    def forward(self, batch: Any) -> Any:
        """Run every layer on a batch, and return the last one's output."""
        return run_layers(self.pipeline_layers(), (), batch)


def run_layers(layers: Sequence[PipelineLayer], activations: Activations, batch: Any) -> Any:
    """Run consecutive layers, from the activations that the first of them takes."""
    for layer in layers:
        activations = layer.run(activations, batch)
    return activations


def pipeline_layers_of(model: nn.Module) -> list[PipelineLayer]:
    """Return a model's pipeline layers, or none if it cannot be divided."""
    return model.pipeline_layers() if isinstance(model, LayeredModel) else []
