"""What a profile holds, and its other forms: a table, and `time.json`."""

import re
import statistics
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

from pydantic import BaseModel, computed_field

from seqmill.parallel.timing import OUTSIDE_SUBLAYERS
from seqmill.utils.messages import counted

# An update's time is divided among these.
ACTIVITIES = ("data", "forward", "backward", "reduce", "optimiser", "other")
_DIRECTIONS = ("forward", "backward")
# A layer's time outside its sub-layers gets a row if it is more than this share of the layer's.
_MIN_SHARE_SHOWN = 0.05

Times = dict[str, float]  # The milliseconds of the `forward` and the `backward` pass.


class LayerProfile(BaseModel):
    """The time that each of a model's layers takes on one micro-batch."""

    examples: int
    tokens: int
    parts: dict[str, dict[str, Times]]  # By pipeline layer, and then by sub-layer.
    splits: dict[int, list[int]]  # For a number of pipeline stages, the layers in each stage.


class UpdateProfile(BaseModel):
    """The figures of a whole update, as means over `count` updates."""

    count: int
    tokens: float
    milliseconds: dict[str, float]  # By activity, as a mean over the processes.
    flop: float  # The operations in the forward and backward passes of all the processes.
    matmul_flop_per_second: float  # The speed of a large matrix product, summed over processes.
    memory_mb: float | None  # The largest peak of any process.

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens_per_second(self) -> float:
        """The training throughput of all the processes together."""
        return 1000 * self.tokens / sum(self.milliseconds.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def matmul_share(self) -> float:
        """The FLOP/s of training, as a share of those of a large matrix product."""
        return 1000 * self.flop / sum(self.milliseconds.values()) / self.matmul_flop_per_second


class Profile(BaseModel):
    """The result of `seqmill profile`, as `profile.json` holds it."""

    hardware: str
    processes: int
    parameters: int
    layers: LayerProfile
    updates: UpdateProfile

    def __str__(self) -> str:
        return _table(self)

    def __repr__(self) -> str:
        return str(self)


def times_by_position(layers: LayerProfile) -> dict[str, Any]:
    """Return the content of `time.json`: a mean time for each position of a sub-layer in a block.

    Each position has a mean for each stack, such as the encoder, over that stack's blocks. A model
    that has no such blocks gets an entry for each layer instead.
    """
    if not layers.splits:
        return dict(_list_rows(layers))
    positions: dict[int, dict[str, list[Times]]] = defaultdict(lambda: defaultdict(list))
    for layer, sublayers in layers.parts.items():
        if block := re.fullmatch(r"(?P<stack>.+)\.\d+", layer):
            names = [name for name in sublayers if name != OUTSIDE_SUBLAYERS]
            for position, name in enumerate(names):
                positions[position][block["stack"]].append(sublayers[name])
    content: dict[str, Any] = {
        str(position): {stack: _mean_times(times) for stack, times in stacks.items()}
        for position, stacks in positions.items()
    }
    embedding, *_, output = layers.parts.values()
    content["embed"] = embedding[OUTSIDE_SUBLAYERS]
    content["linear"] = output[OUTSIDE_SUBLAYERS]
    return content


def _table(profile: Profile) -> str:
    """Format a profile as the text that `seqmill profile` prints."""
    layers = profile.layers
    heading = f"{profile.parameters:,} parameters on {profile.hardware}"
    if profile.processes > 1:
        heading += f", in each of {profile.processes} processes"
    title = f"{counted(layers.examples, 'example')} of {counted(layers.tokens, 'token')}, in ms"
    names = [name for name, _ in _list_rows(layers)]
    width = max(map(len, [title, *names])) + 2
    paragraphs = [
        [heading],
        _format_layers(layers, title, width),
        _format_update(profile.updates, width),
        _format_throughput(profile.updates) + _format_splits(layers),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _format_layers(layers: LayerProfile, title: str, width: int) -> list[str]:
    """Return the lines of the table of layers, whose first column is `width` wide."""
    total = _total_times(*layers.parts.values())
    lines = [f"{title:<{width}}{'forward':>10}{'backward':>10}{'share':>8}"]
    for name, times in [*_list_rows(layers), ("all", total)]:
        cells = "".join(f"{times[direction]:>10,.2f}" for direction in _DIRECTIONS)
        lines.append(f"{name:<{width}}{cells}{sum(times.values()) / sum(total.values()):>8.1%}")
    return lines


def _format_update(updates: UpdateProfile, width: int) -> list[str]:
    """Return the lines of the table of activities, whose first column is `width` wide."""
    total = sum(updates.milliseconds.values())
    title = f"An update of {updates.tokens:,.0f} tokens"
    lines = [f"{title:<{width}}{'ms':>20}{'share':>8}"]
    for activity, milliseconds in [*updates.milliseconds.items(), ("all", total)]:
        lines.append(f"{activity:<{width}}{milliseconds:>20,.1f}{milliseconds / total:>8.1%}")
    return lines


def _format_throughput(updates: UpdateProfile) -> list[str]:
    """Return a line on speed, and one on peak memory if that is known."""
    lines = [
        f"{updates.tokens_per_second:,.0f} tokens/s at {updates.flop / updates.tokens / 1e6:,.1f} "
        f"MFLOP each: {updates.matmul_share:.0%} of the "
        f"{updates.matmul_flop_per_second / 1e9:,.0f} GFLOP/s of a large matrix product"
    ]
    if updates.memory_mb:
        lines.append(f"Peak memory: {updates.memory_mb:,.0f} MB")
    return lines


def _format_splits(layers: LayerProfile) -> list[str]:
    """Return a line for each suggested `parallel.split`, with each stage's share of the time."""
    costs = [sum(_total_times(sublayers).values()) for sublayers in layers.parts.values()]
    lines = []
    for stages, split in layers.splits.items():
        bounds = pairwise(accumulate(split, initial=0))
        shares = [sum(costs[start:end]) / sum(costs) for start, end in bounds]
        lines.append(
            f"For a pipeline of {stages}: parallel.split={','.join(map(str, split))} "
            f"({', '.join(f'{share:.0%}' for share in shares)} of the time)"
        )
    return lines


def _list_rows(layers: LayerProfile) -> list[tuple[str, Times]]:
    """Return a named row for each layer, then for its sub-layers, and for any time outside them."""
    rows = []
    for layer, sublayers in layers.parts.items():
        total = _total_times(sublayers)
        rows.append((layer, total))
        for name, times in sublayers.items():
            if name != OUTSIDE_SUBLAYERS:
                rows.append((f"{layer}: {name}", times))
        outside = sublayers[OUTSIDE_SUBLAYERS]
        if len(sublayers) > 1 and sum(outside.values()) > _MIN_SHARE_SHOWN * sum(total.values()):
            rows.append((f"{layer}: the rest", outside))
    return rows


def _total_times(*layers: dict[str, Times]) -> Times:
    """Add up the times of all the sub-layers of some layers, in each direction."""
    sublayers = [times for layer in layers for times in layer.values()]
    return {direction: sum(times[direction] for times in sublayers) for direction in _DIRECTIONS}


def _mean_times(sublayers: list[Times]) -> Times:
    """Average the times of some sub-layers, in each direction."""
    return {
        direction: statistics.fmean(times[direction] for times in sublayers)
        for direction in _DIRECTIONS
    }
