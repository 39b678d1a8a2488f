"""A task's loss as a sequence of layers, for the strategies that divide a model."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from seqmill.core.task import Phase, Sums
from seqmill.nn.layered import Activations, PipelineLayer, pipeline_layers_of
from seqmill.utils.errors import TrainingError
from seqmill.utils.hardware import tensors_in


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
    batch as `Examples.batch` made it, so `losses` may change a number in it, such as the label
    smoothing, and no tensor.
    """
    *earlier, last = pipeline_layers_of(model)

    def run_last(activations: Activations, inputs: Any) -> Sums:
        """Run the last layer as the model of the task's losses, and return their sums."""
        return losses(_LastLayer(last, activations, inputs, model.training), inputs)

    return [*earlier, last._replace(run=run_last)]


class _LastLayer:
    """Stands in for a model whose earlier layers have already run on the batch."""

    def __init__(
        self, layer: PipelineLayer, activations: Activations, inputs: Any, training: bool
    ) -> None:
        self._layer = layer
        self._activations = activations
        self._tensor_ids = [id(tensor) for tensor in tensors_in(inputs)]
        self.training = training

    def __call__(self, batch: Any) -> Any:
        """Return what the whole model's `forward` would."""
        if [id(tensor) for tensor in tensors_in(batch)] != self._tensor_ids:
            raise TrainingError(
                "this task's losses changes the tensors of a batch, which a pipeline's earlier "
                "stages have already read; change them in Examples.batch instead"
            )
        return self._layer.run(self._activations, batch)
