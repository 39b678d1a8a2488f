"""An LSTM with a projection and clipping (Sak et al. 2014), which `torch.nn.LSTM` cannot clip."""

import torch
from torch import Tensor, nn

from seqmill.nn.recompute import Recomputable


class ProjectedLstm(Recomputable):
    """One LSTM layer with `cell` units, whose output is projected back to `width`.

    The gates are in TensorFlow's order: input, candidate, forget, output. `cell_clip` and
    `output_clip` bound the magnitudes of the cell and of the projected output. If `cell` equals
    `width` there is no projection, and the output is not clipped.
    """

    def __init__(
        self, width: int, cell: int, cell_clip: float | None, output_clip: float | None
    ) -> None:
        super().__init__()
        self.input = nn.Linear(width, 4 * cell)
        self.recurrent = nn.Linear(width, 4 * cell, bias=False)
        self.projection = nn.Linear(cell, width, bias=False) if cell != width else nn.Identity()
        self._sizes = [cell, width]
        self._cell_clip = cell_clip
        self._output_clip = output_clip if cell != width else None

    def forward(self, x: Tensor, state: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run over `[time, batch, width]`, and return outputs of that shape and the final state.

        A state is `[batch, cell + width]`: the cell, and then the last output. `real` is
        `[time, batch]` and false at padding, where a sequence's state stays as it is.
        """
        cell, output = state.split(self._sizes, 1)
        outputs = []
        for time, projected_input in enumerate(self.input(x).unbind()):
            gates = (projected_input + self.recurrent(output)).to(state.dtype)  # [batch, 4 * cell]
            input_gate, candidate, forget_gate, output_gate = gates.chunk(4, 1)
            # TensorFlow adds 1 to the forget gate, and stores its bias without that.
            remembered = (forget_gate + 1).sigmoid() * cell
            new_cell = torch.addcmul(remembered, input_gate.sigmoid(), candidate.tanh())
            new_cell = _clip(new_cell, self._cell_clip)
            new_output = self.projection(output_gate.sigmoid() * new_cell.tanh()).to(state.dtype)
            new_output = _clip(new_output, self._output_clip)
            if real is not None:
                new_cell = torch.where(real[time, :, None], new_cell, cell)
                new_output = torch.where(real[time, :, None], new_output, output)
            cell, output = new_cell, new_output
            outputs.append(output)
        return torch.stack(outputs), torch.cat((cell, output), 1)


def _clip(x: Tensor, limit: float | None) -> Tensor:
    """Clamp `x` to between `-limit` and `limit`. A limit of None or 0 leaves it as it is."""
    return nn.functional.hardtanh(x, -limit, limit) if limit else x
