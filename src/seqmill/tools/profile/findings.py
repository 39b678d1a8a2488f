"""What a profile holds, and its forms: a table, and `time.json`."""

import re
import statistics
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

from pydantic import BaseModel, computed_field

from seqmill.parallel.timing import OUTSIDE_SUBLAYERS
from seqmill.utils.messages import counted

ACTIVITIES = ("data", "forward", "backward", "reduce", "optimiser", "other")
Times = dict[str, float]  # `forward` and `backward`, in milliseconds.


class Layers(BaseModel):
    """Of one micro-batch."""

    examples: int
    tokens: int
    parts: dict[str, dict[str, Times]]
    splits: dict[int, list[int]]  # For a number of pipeline stages, the parts in each.


class Updates(BaseModel):
    """Means over `count` updates. Times are means over the processes too."""

    count: int
    tokens: float
    milliseconds: dict[str, float]
    flop: float  # In the passes of all the processes.
    matmul_flop_per_second: float  # Likewise of all.
    memory_mb: float | None  # The largest process's peak.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens_per_second(self) -> float:
        return 1000 * self.tokens / sum(self.milliseconds.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def matmul_share(self) -> float:
        return 1000 * self.flop / sum(self.milliseconds.values()) / self.matmul_flop_per_second


class Profile(BaseModel):
    hardware: str
    processes: int
    parameters: int
    layers: Layers
    updates: Updates


def by_place(layers: Layers) -> dict[str, Any]:
    """`time.json`: each place in a block, as a mean over the stack's blocks.

    A model that has no such blocks gets an entry for each layer.
    """
    if not layers.splits:
        return dict(_rows(layers))
    places: dict[int, dict[str, list[Times]]] = defaultdict(lambda: defaultdict(list))
    for part, own in layers.parts.items():
        if block := re.fullmatch(r"(.+)\.\d+", part):
            for place, name in enumerate(name for name in own if name != OUTSIDE_SUBLAYERS):
                places[place][block[1]].append(own[name])
    first, *_, last = layers.parts.values()
    return {
        str(place): {
            stack: {way: statistics.fmean(x[way] for x in each) for way in each[0]}
            for stack, each in stacks.items()
        }
        for place, stacks in places.items()
    } | {"embed": first[OUTSIDE_SUBLAYERS], "linear": last[OUTSIDE_SUBLAYERS]}


def table(profile: Profile) -> str:
    layers, updates = profile.layers, profile.updates
    processes = f", in each of {profile.processes} processes" * (profile.processes > 1)
    lines = [f"{profile.parameters:,} parameters on {profile.hardware}{processes}", ""]
    rows, total = _rows(layers), _total(*layers.parts.values())
    title = f"{counted(layers.examples, 'example')} of {counted(layers.tokens, 'token')}, in ms"
    width = max(len(name) for name in (title, *dict(rows))) + 2
    lines.append(f"{title:<{width}}{'forward':>10}{'backward':>10}{'share':>8}")
    for name, times in [*rows, ("all", total)]:
        cells = "".join(f"{x:>10,.2f}" for x in times.values())
        lines.append(f"{name:<{width}}{cells}{sum(times.values()) / sum(total.values()):>8.1%}")

    whole, title = sum(updates.milliseconds.values()), f"An update of {updates.tokens:,.0f} tokens"
    lines += ["", f"{title:<{width}}{'ms':>20}{'share':>8}"]
    for name, spent in [*updates.milliseconds.items(), ("all", whole)]:
        lines.append(f"{name:<{width}}{spent:>20,.1f}{spent / whole:>8.1%}")
    lines += [
        "",
        f"{updates.tokens_per_second:,.0f} tokens/s at {updates.flop / updates.tokens / 1e6:,.1f} "
        f"MFLOP each: {updates.matmul_share:.0%} of the "
        f"{updates.matmul_flop_per_second / 1e9:,.0f} GFLOP/s of a large matrix product",
        *[f"Peak memory: {updates.memory_mb or 0:,.0f} MB"] * bool(updates.memory_mb),
    ]
    costs = [sum(_total(own).values()) for own in layers.parts.values()]
    for stages, split in layers.splits.items():
        shares = [sum(costs[a:b]) / sum(costs) for a, b in pairwise(accumulate(split, initial=0))]
        lines.append(
            f"For a pipeline of {stages}: parallel.split={','.join(map(str, split))} "
            f"({', '.join(f'{share:.0%}' for share in shares)} of the time)"
        )
    return "\n".join(lines)


def _rows(layers: Layers) -> list[tuple[str, Times]]:
    """Each part; and below it its layers, and then whatever else takes it any time."""
    rows = []
    for part, own in layers.parts.items():
        rows.append((part, total := _total(own)))
        rows += [
            (f"{part}: {name}", times) for name, times in own.items() if name != OUTSIDE_SUBLAYERS
        ]
        if len(own) > 1 and sum(own[OUTSIDE_SUBLAYERS].values()) > 0.05 * sum(total.values()):
            rows.append((f"{part}: the rest", own[OUTSIDE_SUBLAYERS]))
    return rows


def _total(*parts: dict[str, Times]) -> Times:
    each = [times for own in parts for times in own.values()]
    return {way: sum(times[way] for times in each) for way in each[0]}
