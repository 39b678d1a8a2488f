"""The recurrent state of each stream, for truncated backpropagation through time (BPTT).

Every process holds the states of all the streams. So a stream may go to any process at any update,
and a checkpoint does not depend on the layout.
"""

import torch
from torch import Tensor

from seqmill.parallel.group import ProcessGroup


class StreamStates:
    """The `[streams, width]` states that an update starts from, and the states that it ends in."""

    def __init__(self, count: int, width: int, group: ProcessGroup, device: torch.device) -> None:
        self.states = torch.zeros(count, width, device=device)
        self._group = group
        # The extra column marks the streams whose next state has been recorded in this update.
        self._next_states = torch.zeros(count, width + 1, device=device)

    def begin_update(self) -> None:
        """Forget the states recorded so far, which an abandoned attempt may have left."""
        self._next_states.zero_()

    def record(self, streams: Tensor, states: Tensor) -> None:
        """Note the `[examples, width]` states that the streams numbered `[examples]` ended in."""
        marked = torch.nn.functional.pad(states.detach().float(), (0, 1), value=1)
        self._next_states[streams] = marked

    def commit_update(self) -> None:
        """Make the states that any process recorded the start of the next update.

        Every process must call this.
        """
        if len(self.states):
            next_states = self._group.all_reduce(self._next_states)
            recorded = next_states[:, -1:] > 0
            self.states = torch.where(recorded, next_states[:, :-1], self.states)
