"""The state that a task carries along each lane.

Every process holds that of all the lanes. So a lane may be dealt to any of them at any update, and
a checkpoint does not depend on the layout.
"""

import torch
from torch import Tensor

from seqmill.parallel.group import ProcessGroup


class StreamStates:
    def __init__(self, count: int, width: int, group: ProcessGroup, device: torch.device) -> None:
        self.states, self._group = torch.zeros(count, width, device=device), group
        # What this update has reached. The last column marks the lanes that it has been through.
        self._reached = torch.zeros(count, width + 1, device=device)

    def begin(self) -> None:
        """Forget any attempt at an update that was abandoned."""
        self._reached.zero_()

    def reach(self, streams: Tensor, states: Tensor) -> None:
        self._reached[streams] = torch.nn.functional.pad(states.detach().float(), (0, 1), value=1)

    def advance(self) -> None:
        """Take up the states that the update reached. Collective."""
        if len(self.states):
            reached = self._group.all_reduce(self._reached)
            self.states = torch.where(reached[:, -1:] > 0, reached[:, :-1], self.states)
