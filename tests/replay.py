"""CUDA graphs on a CPU, and a count of the reads that would make the host wait for a GPU.

`CpuRecorder` keeps a function's operators with their tensors, and replays them on the same memory.
So, as on a GPU, Python does not run again, its values stay as they were at capture, a tensor that
has since been replaced goes unseen, and a read during capture is an error.
"""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from seqmill.utils import graphs

aten = torch.ops.aten
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
READING_METHODS = {"tolist", "numpy", "cpu", "__array__"}


def tensors_of(*items):
    return [leaf for leaf in tree_leaves(items) if isinstance(leaf, torch.Tensor)]


def waits_for_the_device(operator, args, kwargs):
    """Whether a GPU would have to finish its queue before this operator could return."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        is_masked = any(index.dtype == torch.bool for index in tensors_of(args[1]))
        return is_masked and (operator.overloadpacket is aten.index or args[2].numel() > 1)
    if operator.overloadpacket is aten.repeat_interleave:
        has_counts = operator is aten.repeat_interleave.Tensor or len(tensors_of(args)) > 1
        return has_counts and kwargs.get("output_size") is None
    if operator is aten.lift_fresh.default:  # It is `torch.tensor`, a copy from pageable memory.
        return args[0].ndim > 0
    if operator.overloadpacket in (aten.item, aten.is_nonzero):
        return True
    return bool(WAITING_TAGS & set(operator.tags))


class _Operators(TorchDispatchMode):
    def __init__(self, on_read):
        super().__init__()
        self.on_read = on_read

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if waits_for_the_device(operator, args, kwargs or {}):
            self.on_read(str(operator))
        return operator(*args, **(kwargs or {}))


class _Methods(TorchFunctionMode):
    def __init__(self, on_read):
        super().__init__()
        self.on_read = on_read

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READING_METHODS:
            self.on_read(function.__name__)
        return function(*args, **(kwargs or {}))


@contextmanager
def counting_reads():
    """Yield a list that gains the name of each read of a tensor which this thread makes."""
    reads = []
    with _Methods(reads.append), _Operators(reads.append):
        yield reads


def call_to_the_end(operator, args, kwargs):
    result = operator(*args, **kwargs)
    if operator.namespace == "c10d":
        dist.Work.unbox(tree_leaves(result)[-1]).wait()
    return result


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.before = {}  # Each storage that the work was given, and what it then held.
        self.made = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for storage in (tensor.untyped_storage() for tensor in tensors_of(args, kwargs)):
            if storage.data_ptr() not in self.made and storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = (storage, storage.clone())
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        result = call_to_the_end(operator, args, kwargs)
        outputs = [tensor.detach() for tensor in tensors_of(result)]
        self.made |= {output.untyped_storage().data_ptr() for output in outputs}
        if torch.Tag.inplace_view not in operator.tags and operator.namespace != "profiler":
            self.calls.append((operator, *given, outputs))
        return result


class CpuRecorder:
    """A `graphs.Recorder` for a CPU, which counts its captures and its replays."""

    def __init__(self):
        self.captures = 0
        self.replays = 0

    def warm_up(self, work):
        work()

    def capture(self, work):
        def refuse(name):
            raise RuntimeError(f"{name} is not permitted when stream is capturing")

        tape = _Tape()
        try:
            with tape, _Methods(refuse), _Operators(refuse):
                work()
        finally:
            for storage, content in tape.before.values():
                storage.copy_(content)
        self.captures += 1

        def replay():
            self.replays += 1
            with (
                torch.inference_mode(),
                torch.autocast("cpu", enabled=False),
                torch.utils._python_dispatch._disable_current_modes(),
            ):
                for operator, args, kwargs, outputs in tape.calls:
                    results = tensors_of(call_to_the_end(operator, args, kwargs))
                    for output, result in zip(outputs, results, strict=True):
                        if output.data_ptr() != result.data_ptr():
                            output.copy_(result)

        return replay


def record_on_the_cpu(monkeypatch):
    """Give the CPU graphs, for code that calls `graphs.new_recorder`, and return their recorder."""
    recorder = CpuRecorder()
    monkeypatch.setattr(graphs, "new_recorder", lambda device: recorder)
    return recorder
