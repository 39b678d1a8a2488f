"""An LSTM with a projection and clipping (Sak et al. 2014), which `torch.nn.LSTM` cannot clip."""

import torch
from torch import Tensor, nn

from seqmill.nn.recompute import Recomputable


class ProjectedLstm(Recomputable):
    """Its gates are in TensorFlow's order: input, candidate, forget, output.

    A state is `[rows, cell + width]`: the cell, and then the last output.
    """

    def __init__(
        self, width: int, cell: int, cell_clip: float | None, output_clip: float | None
    ) -> None:
        super().__init__()
        self.input, self.recurrent = nn.Linear(width, 4 * cell), nn.Linear(width, 4 * cell, False)
        self.projection = nn.Linear(cell, width, False) if cell != width else nn.Identity()
        self._sizes, self._cell_clip = [cell, width], cell_clip
        self._output_clip = output_clip if cell != width else None

    def forward(self, x: Tensor, state: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor]:
        """`x` is `[time, rows, width]`. A row's state stays as it is wherever `real` is false."""
        cell, output = state.split(self._sizes, 1)
        outputs = []
        for time, given in enumerate(self.input(x).unbind()):
            gates = (given + self.recurrent(output)).to(state.dtype)
            admit, candidate, keep, emit = gates.chunk(4, 1)
            # TensorFlow adds 1 to the forget gate, and stores its bias without.
            new_cell = torch.addcmul((keep + 1).sigmoid() * cell, admit.sigmoid(), candidate.tanh())
            new_cell = _clipped(new_cell, self._cell_clip)
            new_output = self.projection(emit.sigmoid() * new_cell.tanh()).to(state.dtype)
            new_output = _clipped(new_output, self._output_clip)
            if real is not None:
                new_cell = torch.where(real[time, :, None], new_cell, cell)
                new_output = torch.where(real[time, :, None], new_output, output)
            cell, output = new_cell, new_output
            outputs.append(output)
        return torch.stack(outputs), torch.cat((cell, output), 1)


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    return nn.functional.hardtanh(x, -limit, limit) if limit else x
