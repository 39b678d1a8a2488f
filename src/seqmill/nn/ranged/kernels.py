"""The Triton kernels of ranged attention, after FlashAttention-2 (Dao 2023).

Each program owns one head of a tile of consecutive rows, which may span several sequences. It
walks, `step` rows at a time, over the rows of the other side that any of its own can see. Only
the owner writes a row, so there are no atomic adds and every sum has a fixed order. The price is
that the backward pass computes the weights twice: once for the queries, and once for the keys.

Scores are scaled for `exp2`, so the saved log-normalisers are in base 2. A head is widened with
zeros to `padded_width`. A stride is the distance between two tokens, and a gradient has the stride
of its tensor. `offsets_ptr` and `pool_ptr` are None without dropout. The strides and `causal`
(0 or 1) are given at run time, so that all of a model's attention shares one build of each kernel.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["causal"])
def forward(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    key_ranges_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    queries: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    causal: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Write the result and the log-normalisers of a tile of queries, by an online softmax."""
    head, first = _locate(heads, tile)
    rows = first + tl.arange(0, tile)
    starts, ends = _load_key_ranges(key_ranges_ptr, queries, rows, causal)
    is_real = starts < ends
    q = _load_tile(q_ptr, head, first, is_real, q_stride, width, padded_width)
    if pool_ptr is not None:
        origins = _load_origins(offsets_ptr, key_ranges_ptr, head, rows, is_real, heads)

    # A finite start keeps `highest - new_highest` a number while a row has seen no key.
    highest = tl.full([tile], -1e30, tl.float32)
    total = tl.zeros([tile], tl.float32)
    out = tl.zeros([tile, padded_width], tl.float32)
    last = tl.max(ends)
    for key in range(tl.min(starts), last, step):
        keys = key + tl.arange(0, step)
        k = _load_tile(k_ptr, head, key, keys < last, kv_stride, width, padded_width)
        v = _load_tile(v_ptr, head, key, keys < last, kv_stride, width, padded_width)
        visible = _within(keys, starts, ends)
        scores = _score(q, k, visible, width)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_highest[:, None])
        rescale = tl.exp2(highest - new_highest)
        highest = new_highest
        total = total * rescale + tl.sum(weights, 1)
        if pool_ptr is not None:
            weights *= tl.load(pool_ptr + (origins[:, None] + keys[None, :]), visible, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * rescale[:, None], input_precision="ieee")

    total = tl.where(is_real, total, 1.0)
    _store_tile(out_ptr, head, first, out / total[:, None], heads * width, width)
    tl.store(log_sums_ptr + head * queries + rows, highest + tl.log2(total))


@triton.jit(do_not_specialize=["causal"])
def backward_queries(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_q_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    key_ranges_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    queries: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    causal: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Write the gradient of a tile of queries, and their deltas for `backward_keys`.

    A query's delta is the dot product of its result with that result's gradient.
    """
    head, first = _locate(heads, tile)
    rows = first + tl.arange(0, tile)
    starts, ends = _load_key_ranges(key_ranges_ptr, queries, rows, causal)
    is_real = starts < ends
    q = _load_tile(q_ptr, head, first, is_real, q_stride, width, padded_width)
    out = _load_tile(out_ptr, head, first, is_real, heads * width, width, padded_width)
    grad = _load_tile(grad_ptr, head, first, is_real, heads * width, width, padded_width)
    log_sums = tl.load(log_sums_ptr + head * queries + rows)
    deltas = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(deltas_ptr + head * queries + rows, deltas)
    if pool_ptr is not None:
        origins = _load_origins(offsets_ptr, key_ranges_ptr, head, rows, is_real, heads)

    grad_q = tl.zeros([tile, padded_width], tl.float32)
    last = tl.max(ends)
    for key in range(tl.min(starts), last, step):
        keys = key + tl.arange(0, step)
        k = _load_tile(k_ptr, head, key, keys < last, kv_stride, width, padded_width)
        v = _load_tile(v_ptr, head, key, keys < last, kv_stride, width, padded_width)
        visible = _within(keys, starts, ends)
        weights = tl.exp2(_score(q, k, visible, width) - log_sums[:, None])
        grad_weights = tl.dot(grad, tl.trans(v), input_precision="ieee")
        if pool_ptr is not None:
            grad_weights *= tl.load(pool_ptr + (origins[:, None] + keys[None, :]), visible, 0.0)
        grad_scores = weights * (grad_weights - deltas[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision="ieee")

    _store_tile(grad_q_ptr, head, first, grad_q * width**-0.5, q_stride, width)


@triton.jit(do_not_specialize=["causal"])
def backward_keys(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_k_ptr: tl.tensor,
    grad_v_ptr: tl.tensor,
    log_sums_ptr: tl.tensor,
    deltas_ptr: tl.tensor,
    query_ranges_ptr: tl.tensor,
    keys: tl.tensor,
    key_ranges_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    queries: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    causal: tl.tensor,
    heads: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Write the gradients of a tile of keys and values. Here the weights are `[keys, queries]`."""
    head, first = _locate(heads, tile)
    own_keys = first + tl.arange(0, tile)
    starts = tl.load(query_ranges_ptr + own_keys)
    ends = tl.load(query_ranges_ptr + keys + own_keys)
    # After an `if` here, Triton 3.7 would no longer prefetch the loop's tiles.
    starts = tl.maximum(starts, own_keys * causal)
    k = _load_tile(k_ptr, head, first, starts < ends, kv_stride, width, padded_width)
    v = _load_tile(v_ptr, head, first, starts < ends, kv_stride, width, padded_width)

    grad_k = tl.zeros([tile, padded_width], tl.float32)
    grad_v = tl.zeros([tile, padded_width], tl.float32)
    last = tl.max(ends)
    for row in range(tl.min(starts), last, step):
        rows = row + tl.arange(0, step)
        wanted = rows < last
        q = _load_tile(q_ptr, head, row, wanted, q_stride, width, padded_width)
        grad = _load_tile(grad_ptr, head, row, wanted, heads * width, width, padded_width)
        log_sums = tl.load(log_sums_ptr + head * queries + rows, wanted, 0.0)
        deltas = tl.load(deltas_ptr + head * queries + rows, wanted, 0.0)
        visible = _within(rows, starts, ends)
        weights = tl.exp2(_score(k, q, visible, width) - log_sums[None, :])
        grad_weights = tl.dot(v, tl.trans(grad), input_precision="ieee")
        kept = weights
        if pool_ptr is not None:
            origins = _load_origins(offsets_ptr, key_ranges_ptr, head, rows, wanted, heads)
            masks = tl.load(pool_ptr + (origins[None, :] + own_keys[:, None]), visible, 0.0)
            kept *= masks
            grad_weights *= masks
        grad_scores = weights * (grad_weights - deltas[None, :])
        grad_v = tl.dot(kept.to(grad.dtype), grad, grad_v, input_precision="ieee")
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k, input_precision="ieee")

    _store_tile(grad_k_ptr, head, first, grad_k * width**-0.5, kv_stride, width)
    _store_tile(grad_v_ptr, head, first, grad_v, kv_stride, width)


@triton.jit
def _locate(heads: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's head, in 64 bits since offsets are made from it, and its first row."""
    program = tl.program_id(0)
    return (program % heads).to(tl.int64), program // heads * tile


@triton.jit
def _load_key_ranges(
    ptr: tl.tensor, queries: tl.tensor, rows: tl.tensor, causal: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and the end of the keys that each of these queries sees."""
    starts = tl.load(ptr + rows)
    ends = tl.load(ptr + queries + rows)
    if causal:
        ends = tl.minimum(ends, rows + 1)
    return starts, ends


@triton.jit
def _load_origins(
    offsets_ptr: tl.tensor,
    key_ranges_ptr: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    heads: tl.constexpr,
) -> tl.tensor:
    """Return what each query adds to a key's row to find their dropout mask in the pool."""
    offsets = tl.load(offsets_ptr + rows.to(tl.int64) * heads + head, wanted, 0)
    return offsets.to(tl.int32) - tl.load(key_ranges_ptr + rows, wanted, 0)


@triton.jit
def _within(others: tl.tensor, starts: tl.tensor, ends: tl.tensor) -> tl.tensor:
    """Return whether each own row's range holds each row of the other side, as `[tile, step]`."""
    return (others[None, :] >= starts[:, None]) & (others[None, :] < ends[:, None])


@triton.jit
def _score(own: tl.tensor, others: tl.tensor, visible: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """Return the scaled dot products of two sets of rows, and minus infinity where hidden."""
    # Without `ieee`, Triton would round fp32 inputs to TF32. Half precision ignores it.
    products = tl.dot(own, tl.trans(others), input_precision="ieee")
    return tl.where(visible, products * (_LOG2_E * width**-0.5), float("-inf"))


@triton.jit
def _load_tile(
    ptr: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    wanted: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> tl.tensor:
    """Load one head of the rows from `first` on. Unwanted rows and added columns are zero."""
    rows = tl.arange(0, wanted.shape[0])[:, None]
    columns = tl.arange(0, padded_width)[None, :]
    corner = ptr + (tl.cast(first, tl.int64) * stride + head * width)
    return tl.load(corner + (rows * stride + columns), wanted[:, None] & (columns < width), 0.0)


@triton.jit
def _store_tile(
    ptr: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    width: tl.constexpr,
) -> None:
    """Store one head of the rows from `first` on, without the added columns."""
    rows = tl.arange(0, values.shape[0])[:, None]
    columns = tl.arange(0, values.shape[1])[None, :]
    corner = ptr + (tl.cast(first, tl.int64) * stride + head * width)
    tl.store(corner + (rows * stride + columns), values.to(ptr.dtype.element_ty), columns < width)
