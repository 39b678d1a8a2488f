"""Adding up the processes' losses, metrics and counts, by name."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqmill.parallel.group import ProcessGroup


class Totals(NamedTuple):
    """The sums and counts of all the processes together."""

    sums: dict[str, float]  # A sum that no process computed is left out.
    counts: dict[str, int]
    per_rank: dict[str, NDArray[np.float64]]  # Each further value, as `[world_size]`.


def reduce_named(
    group: ProcessGroup, sums: Mapping[str, float], counts: Mapping[str, int], **per_rank: float
) -> Totals:
    """Add up every process's sums and counts, in one collective.

    `counts` must have the same names in the same order in every process, while `sums` may lack any
    of them. The values in `per_rank` travel in the same collective, and are not added up.
    """
    local = {("per_rank", name): value for name, value in per_rank.items()}
    for name, count in counts.items():
        local["sum", name] = sums.get(name, 0.0)
        local["has_sum", name] = name in sums
        local["count", name] = count
    gathered = group.all_gather_named(local)
    computed = [name for name in counts if gathered["has_sum", name].any()]
    return Totals(
        sums={name: _add_in_rank_order(gathered["sum", name]) for name in computed},
        counts={name: int(gathered["count", name].sum()) for name in counts},
        per_rank={name: gathered["per_rank", name] for name in per_rank},
    )


def _add_in_rank_order(values: NDArray[np.float64]) -> float:
    """Return the sum from first to last. NumPy's own `sum` regroups eight or more terms."""
    return float(values.cumsum()[-1])
