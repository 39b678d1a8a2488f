"""Matrix products on a CPU, each by the fastest route that PyTorch has for it.

PyTorch gives fp32 products to MKL, which leaves much of an AMD core idle. The oneDNN library inside
PyTorch does not, above all with a weight that was packed into its layout beforehand. The route
follows from the CPU's features and the product's shape, and never from timing, so a run repeats.

These functions record no gradients and ignore autocast: `nn/linear.py` adds both.
"""

import math
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Only private operators take a packed weight, or a dense input without copying it. PyTorch may
# change them, so any release that is not listed here gets the plain product.
TESTED_RELEASES = ("2.11", "2.13", "2.16")
_MAX_COPIED_BYTES = 2**30  # Weights beyond this total are multiplied as they are.
_TYPICAL_ROWS = 256  # oneDNN chooses a packed layout for this many rows, and it serves any number.
_MAX_EXACT_ROWS = 8


class Rule(NamedTuple):
    """Which fp32 products go to oneDNN. By default, none does."""

    min_work: float = math.inf  # With fewer multiplications, the cost of the call outweighs it.
    min_weights: int = 0  # The weight has at least this many entries.
    max_rows: float = math.inf
    only_packed: bool = False


MKL = Rule()
# With AVX2 alone, MKL is as fast unless it spends its time packing a large weight for few rows.
AMD_AVX2 = Rule(min_work=0, min_weights=2**20, max_rows=320, only_packed=True)
AMD_AVX512 = Rule(min_work=2**20)


def choose_rule(features: Mapping[str, Any], release: str) -> Rule:
    """Return the rule for a CPU with these features, under this version of PyTorch."""
    is_tested = ".".join(release.split(".")[:2]) in TESTED_RELEASES
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = features.get("sse4a")  # No Intel CPU has these instructions.
    if not (is_tested and has_both and is_amd and features.get("avx2")):
        return MKL
    return AMD_AVX512 if features.get("avx512_f") else AMD_AVX2


RULE = choose_rule(torch.cpu.get_capabilities(), torch.__version__)


@contextmanager
def plain_products() -> Iterator[None]:
    """Make only plain products in this context, on every thread, so that they can be counted."""
    global RULE
    chosen, RULE = RULE, MKL
    try:
        yield
    finally:
        RULE = chosen


class _Copies:
    """The packed and half-precision copies of one constant weight, each made on its first use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_dtype: dict[torch.dtype, Tensor] = {}

    def get(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the weight in a half-precision `dtype`, or packed for oneDNN if that is fp32."""
        with self._lock:
            if dtype not in self._by_dtype:
                # A copy that is made for a search may later be saved for a backward pass.
                with torch.inference_mode(False):
                    plain = weight.detach()
                    copy = _pack(plain) if dtype == torch.float32 else plain.to(dtype)
                self._by_dtype[dtype] = copy
            return self._by_dtype[dtype]


_CONSTANT: dict[int, _Copies] = {}  # The key is the `id` of a weight that cannot change for now.


@contextmanager
def constant_weights(models: Iterable[nn.Module]) -> Iterator[None]:
    """Promise that these models' weights will not change, so that each is packed or cast once.

    The promise holds on every thread. The copies go when it ends, so that none can grow stale.
    """
    weights = _declare_constant(models)
    try:
        yield
    finally:
        for weight in weights:
            del _CONSTANT[id(weight)]


def keep_weights_constant(models: Iterable[nn.Module]) -> None:
    """Make the promise of `constant_weights` for as long as the weights exist."""
    for weight in _declare_constant(models):
        weakref.finalize(weight, _CONSTANT.pop, id(weight))


def _declare_constant(models: Iterable[nn.Module]) -> list[nn.Parameter]:
    """Allow copies of as many weights as fit, largest first, and return those that are new."""
    weights = {id(weight): weight for model in models for weight in model.parameters()}
    free_bytes = _MAX_COPIED_BYTES
    declared = []
    for weight in sorted(weights.values(), key=Tensor.numel, reverse=True):
        size = 4 * weight.numel()
        if weight.is_cpu and weight.dtype == torch.float32 and size <= free_bytes:
            free_bytes -= size
            copies = _Copies()
            if _CONSTANT.setdefault(id(weight), copies) is copies:
                declared.append(weight)
    return declared


def cast_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a weight in `dtype`. A constant one is cast to half precision only once."""
    if weight.dtype == dtype:
        return weight
    copies = _CONSTANT.get(id(weight)) if dtype.itemsize == 2 else None
    return weight.to(dtype) if copies is None else copies.get(weight, dtype)


def uses_onednn(rows: int, weight: Tensor) -> bool:
    """Return whether `multiply` gives oneDNN the product of this many rows with the weight."""
    entries = weight.numel()
    return (
        entries >= RULE.min_weights
        and rows * entries > RULE.min_work
        and rows <= RULE.max_rows
        and weight.is_cpu
        and weight.dtype == torch.float32
        and (not RULE.only_packed or id(weight) in _CONSTANT)
    )


def round_up_rows(rows: int, weight: Tensor) -> int:
    """Return the number of rows to which a product with this weight is padded.

    oneDNN, which also makes a CPU's half-precision products, builds a kernel for each shape, in
    about a millisecond and half a megabyte. Steps near the square root of the rows leave a hundred
    shapes up to 2,048 rows, and waste little. Other products need no padding.
    """
    is_half = weight.is_cpu and weight.dtype.itemsize == 2
    if rows <= _MAX_EXACT_ROWS or not (is_half or uses_onednn(rows, weight)):
        return rows
    return rows + -rows % (1 << rows.bit_length() // 2)


def pad_rows(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Return `x` in `dtype`, with zeros appended to make `rows` rows in all."""
    if rows == len(x):
        return x.to(dtype)
    padded = x.new_empty((rows, *x.shape[1:]), dtype=dtype)
    padded[: len(x)] = x
    padded[len(x) :] = 0
    return padded


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias`. The caller has padded `x` as `round_up_rows` says."""
    if not uses_onednn(len(x), weight):
        return nn.functional.linear(x, weight, bias)
    copies = _CONSTANT.get(id(weight))
    return _onednn(x, weight if copies is None else copies.get(weight, weight.dtype), bias)


def multiply_reusing(x: Tensor, weight: Tensor, earlier: Tensor | None) -> Tensor:
    """Return `multiply(x, weight)`, in the memory of an earlier, larger result if the route can.

    A fresh result of many megabytes costs a page fault for every page.
    """
    if earlier is None or uses_onednn(len(x), weight):
        return multiply(x, weight)
    return torch.mm(x, weight.T, out=earlier[: len(x)])


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Return `grad @ weight`: the gradient of `x` in `multiply`, given that of its result."""
    if not _prefers_unpacked(len(grad), weight):
        return grad @ weight
    return _onednn(grad, weight.T)


def weight_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, add_to: Tensor | None = None
) -> Tensor:
    """Return `grad.T @ x`: the gradient of the weight in `multiply`, given that of its result.

    `add_to` is an earlier result of this function, which is used up. A sum is in at least fp32.
    """
    if not _prefers_unpacked(len(grad), weight):
        if add_to is not None and grad.dtype.itemsize >= 4:
            return add_to.addmm_(grad.T, x)
        product = grad.T @ x
    elif grad.shape[1] <= x.shape[1]:  # The operator copies a transposed first factor.
        product = _onednn(grad.T, x.T)
    else:
        product = _onednn(x.T, grad.T).T.contiguous()
    return product if add_to is None else add_to.float().add_(product)


def multiply_each(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two stacks of matrices, whose shapes should be few."""
    if torch.compiler.is_compiling() or not _prefers_unpacked(left.shape[1], right[0]):
        return left @ right
    return torch.stack([_onednn(a, b.T) for a, b in zip(left, right, strict=True)])


def _prefers_unpacked(rows: int, weight: Tensor) -> bool:
    """Return whether oneDNN is faster even with a weight that has not been packed."""
    return not RULE.only_packed and uses_onednn(rows, weight)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T + bias` from oneDNN. The weight is packed, or dense in either order."""
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _pack(weight: Tensor) -> Tensor:
    """Return a copy of a weight in the layout that oneDNN multiplies fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
