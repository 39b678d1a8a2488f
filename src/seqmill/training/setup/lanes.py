"""How many micro-batches a CPU runs at once, each on a lane of its own.

The choice changes the rounding, so it follows from the recipe, the data and the number of threads,
and never from the machine's load or its free memory.
"""

import torch

from seqmill.core.registry import is_built_in
from seqmill.parallel.layers import why_indivisible
from seqmill.parallel.strategy import StrategyArgs
from seqmill.training.setup.defaults import activation_bytes
from seqmill.utils.lanes import Lanes

# "Work" is a micro-batch's tokens times the mean size of a parameter, which says how long a typical
# operator takes. Calling one holds the GIL for a fixed time, and the lanes take turns at that, so
# each needs more work the more of them there are.
_WORK_FOR_EACH_LANE = 2**20
_WORK_FOR_EACH_THREAD = 2**21  # With less, another intra-op thread costs what it saves.
_MIN_TOKENS = 96  # With fewer in a micro-batch, adding up the gradients costs what lanes save.
_MAX_EXTRA_BYTES = 2**30  # The lanes' own gradients and further activations may take this much.


def choose_lanes(args: StrategyArgs, batch_tokens: int, micro_tokens: int) -> Lanes | None:
    """Return the lanes of a run, or None if all of its threads are to share each operator.

    `batch_tokens` is the cost of a typical batch. A built-in task whose model can be divided keeps
    no state in its passes, and draws no random numbers. Any other might, and so gets no lanes.
    """
    model = args.model
    is_alone_on_cpu = args.hardware.device.type == "cpu" and args.group.world_size == 1
    if not (is_alone_on_cpu and is_built_in(args.task)) or why_indivisible(model, args.phases):
        return None
    threads = torch.get_num_threads()
    parameters = list(model.parameters())
    work_per_token = sum(weight.numel() for weight in parameters) / len(parameters)
    gradient_bytes = sum(weight.nbytes for weight in parameters if weight.requires_grad)

    def tokens_each(lanes: int) -> float:
        """Return the tokens of a micro-batch if there are this many lanes."""
        return min(batch_tokens / lanes, micro_tokens)

    def suits(lanes: int) -> bool:
        """Return whether this many lanes would each have enough to do, in little more memory."""
        tokens = tokens_each(lanes)
        has_work = tokens >= _MIN_TOKENS and tokens * work_per_token >= lanes * _WORK_FOR_EACH_LANE
        extra_tokens = lanes * tokens - tokens_each(1)
        extra_bytes = lanes * gradient_bytes + extra_tokens * activation_bytes(model)
        return threads % lanes == 0 and has_work and extra_bytes <= _MAX_EXTRA_BYTES

    lanes = max(filter(suits, range(2, threads + 1)), default=1)
    useful_threads = int(tokens_each(lanes) * work_per_token / _WORK_FOR_EACH_THREAD)
    threads_each = max(1, min(useful_threads, threads // lanes))
    return None if threads_each == threads else Lanes(lanes, threads_each)
