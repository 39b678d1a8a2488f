"""Checking that processes which were started separately are about to make the same run."""

from seqmill.parallel.group import ProcessGroup
from seqmill.training.setup.prepare import PreparedRun
from seqmill.utils.errors import InputError

# Paths and devices may differ between machines. The data is compared by content.
_LOCAL = (
    "out",
    "data.train.",
    "data.valid.",
    "data.cache",
    "data.vocabulary",
    "tokenizer.path",
    "model.init",
    "train.device",
    "train.micro_tokens",
    "train.minutes",
    "parallel.processes",
)


def agree(prepared: PreparedRun, group: ProcessGroup) -> None:
    """Refuse any difference by name, and settle on the least micro-batch size. Collective."""
    identity = prepared.identity
    # Other data would change many defaults, so it is the first thing to name.
    own = {f"the digest of {key}": digest for key, digest in identity.data.items()}
    own |= {key: value for key, value in identity.recipe.items() if not key.startswith(_LOCAL)}
    own |= {"train.precision": prepared.hardware.precision}
    leaders, *others = group.all_gather_json(own)
    for rank, theirs in enumerate(others, 1):
        for key in leaders | theirs:
            if leaders.get(key) != theirs.get(key):
                raise InputError(
                    f"{key} is {leaders.get(key)} in process 0 and {theirs.get(key)} in process "
                    f"{rank}; every process needs the same recipe and the same files"
                )
    prepared.state.micro_tokens = int(group.all_gather_floats([prepared.state.micro_tokens]).min())
