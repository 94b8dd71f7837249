"""Attention in a framework's own operations, which it can differentiate in any mode and order.

The kernels give the output and its gradients. Forward-mode and second derivatives take this slow
path, a chunk of queries at a time. All that has no derivative comes from the native step
`Step.PAIRS`: what the mask and the lengths hide, what dropout keeps, and ALiBi's term.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .codes import BiasOrder, PairBit
from .native import Array
from .settings import Settings

_PAIRS_IN_A_CHUNK = 2**22
"""A second derivative holds some twenty float arrays of this size at a time."""


def pairs_shape(settings: Settings, q: Array, k: Array) -> tuple[int, int, int, int]:
    """[batch, heads, queries, keys]."""
    if settings.has_pages:
        raise ValueError("flashway: Pages have no derivatives, as they may repeat")
    seq = 2 if settings.heads_first else 1
    return q.shape[0], q.shape[3 - seq], q.shape[seq], k.shape[seq]


def chunk_size(shape: tuple[int, int, int, int]) -> int:
    """The queries to take at a time, for this shape of pairs."""
    batch, heads, _, keys = shape
    return max(16, _PAIRS_IN_A_CHUNK // max(1, batch * heads * keys))


def chunk_of(
    settings: Settings, tensors: Sequence[Array], cut: Callable[[Array, int], Array]
) -> list[Array]:
    """q, k, v, the bias and the sinks for one chunk. `cut(x, axis)` takes the chunk's queries."""
    q, k, v, *rest = tensors
    if settings.has_bias and rest[0].ndim > 1 and rest[0].shape[-2] != 1:
        rest[0] = cut(rest[0], rest[0].ndim - 2)
    return [cut(q, 2 if settings.heads_first else 1), k, v, *rest]


def attend_chunk(
    xp: Any,
    stop_gradient: Callable[[Array], Array],
    settings: Settings,
    tensors: Sequence[Array],
    alibi: Array,
    pairs: Array,
) -> tuple[Array, Array]:
    """The output and `lse` of a chunk of queries, in float32.

    Args:
        xp: `torch` or `jax.numpy`.
        stop_gradient: The framework's function of that meaning.
        settings: The call's.
        tensors: What `chunk_of` gives, converted to float32.
        alibi, pairs: The two results of `Step.PAIRS` for the chunk.
    """
    q, k, v = (x if settings.heads_first else xp.swapaxes(x, 1, 2) for x in tensors[:3])
    batch, heads, queries, dim = q.shape
    kv_heads, keys, v_dim = v.shape[1:]
    group = heads // kv_heads
    visible = (pairs & PairBit.VISIBLE) != 0

    # A weight of 0 would not hide a NaN, so what is not finite enters by its visible pairs alone.
    bad_query, bad_key, bad_value = (~xp.all(xp.isfinite(x), axis=-1) for x in (q, k, v))
    bad_pair = bad_query.reshape(batch, kv_heads, group, queries, 1)
    bad_pair = (bad_pair | (bad_key | bad_value)[:, :, None, None, :]).reshape(pairs.shape)
    q, k, v = (xp.where(xp.isfinite(x), x, 0.0) for x in (q, k, v))

    grouped = q.reshape(batch, kv_heads, group * queries, dim)
    products = (grouped @ xp.swapaxes(k, 2, 3)).reshape(pairs.shape)
    bias = _bias(xp, settings, tensors[3], pairs, visible) if settings.has_bias else 0.0
    logits = _logits(xp, settings, products, bias, dim) + alibi
    logits = logits + xp.where(visible & bad_pair, xp.nan, 0.0)

    # The softmax runs over the keys, the sinks, and a last column that keeps its axis from being
    # empty. The lowest float stands for a hidden pair, so that no step makes an infinity.
    lowest = xp.finfo(xp.float32).min
    ones = xp.ones_like(q[..., :1])
    sinks = ones[..., :0]
    if settings.has_sinks:
        sinks = tensors[-1].reshape(heads if settings.sinks_are_per_head else 1, 1, -1) * ones
    candidates = xp.concatenate([xp.where(visible, logits, lowest), sinks, lowest * ones], axis=-1)
    row_max = stop_gradient(xp.amax(candidates, axis=-1, keepdims=True))
    weights = xp.where(visible, xp.exp(xp.where(visible, logits, row_max) - row_max), 0.0)
    total = xp.sum(weights, axis=-1, keepdims=True)
    total = total + xp.sum(xp.exp(sinks - row_max), axis=-1, keepdims=True)
    is_empty = total == 0
    total = xp.where(is_empty, 1.0, total)
    kept = visible & ((pairs & PairBit.KEPT) != 0)
    weights = xp.where(kept, weights / (total * (1 - settings.dropout)), 0.0)

    out = weights.reshape(batch, kv_heads, group * queries, keys) @ v
    out = out.reshape(batch, heads, queries, v_dim)
    lse = xp.where(is_empty, -xp.inf, row_max + xp.log(total))[..., 0]
    return out if settings.heads_first else xp.swapaxes(out, 1, 2), lse


def _bias(xp: Any, settings: Settings, bias: Array, pairs: Array, visible: Array) -> Array:
    """The bias of each pair, and 0 for a hidden one."""
    if settings.bias_is_relative:
        # Numbering the table's elements finds each pair's row, whichever axes broadcast.
        rows = xp.ones_like(bias[..., 0], dtype=pairs.dtype)
        first = (xp.cumsum(rows.reshape(-1), axis=0).reshape(rows.shape) - 1) * bias.shape[-1]
        bias = bias.reshape(-1)[first[..., None] + pairs // PairBit.FIRST_OF_ENTRY]
    return xp.where(visible, bias, 0.0)


def _logits(xp: Any, settings: Settings, products: Array, bias: Array, dim: int) -> Array:
    scale = dim**-0.5 if settings.scale is None else settings.scale
    if settings.bias_order == BiasOrder.BEFORE_SCALE:
        products = products + bias
    logits = scale * products
    if settings.bias_order == BiasOrder.BEFORE_CAP:
        logits = logits + bias
    if settings.soft_cap > 0:
        logits = settings.soft_cap * xp.tanh(logits / settings.soft_cap)
    return logits + bias if settings.bias_order == BiasOrder.AFTER_CAP else logits
