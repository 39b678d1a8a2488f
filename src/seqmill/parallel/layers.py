"""A task's loss as a sequence of layers, for the strategies that divide a model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from seqmill.core.task import Phase, Sums
from seqmill.nn.layered import Activations, PipelineLayer, pipeline_layers_of


def why_indivisible(model: nn.Module, phases: Sequence[Phase]) -> str | None:
    """Return why a model that is trained in these phases cannot be divided, or None if it can."""
    for phase in phases:
        if phase.needs_whole_model:
            return phase.needs_whole_model
    if len(phases) > 1 or phases[0].recurrence:
        return "its task trains it in several phases, or carries a state between updates"
    if not pipeline_layers_of(model):
        return f"its class, {type(model).__name__}, does not run as such layers"
    return None


def layers_with_losses(model: nn.Module, losses: Callable[[Any, Any], Sums]) -> list[PipelineLayer]:
    """Return a model's pipeline layers, the last of which goes on to compute a task's sums.

    The task's own `losses` does that. It is given a stand-in for the model, which takes up the
    activations of the earlier layers and runs only the last. The earlier layers have read the
    batch as `Examples.batch` made it, so `losses` may change only what the last layer reads.
    """
    *earlier, last = pipeline_layers_of(model)

    def run_last(activations: Activations, inputs: Any) -> Sums:
        return losses(_LastLayer(last, activations, model.training), inputs)

    return [*earlier, last._replace(run=run_last)]


class _LastLayer:
    """Stands in for a model whose earlier layers have already run on the batch."""

    def __init__(self, layer: PipelineLayer, activations: Activations, training: bool) -> None:
        self._layer = layer
        self._activations = activations
        self.training = training

    def __call__(self, batch: Any) -> Any:
        """Return what the whole model's `forward` would."""
        return self._layer.run(self._activations, batch)
