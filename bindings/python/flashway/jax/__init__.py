"""flashway under the signatures of `jax.nn.dot_product_attention` and of ejKernel.

Every array may be traced. Import this module before you load a serialised executable.
"""

from numbers import Integral
from typing import Any

from .._core.requirements import require

require("jax")

import jax
import jax.numpy as jnp

from .._core.arguments import BlockSizes, Lengths, Sinks
from .._core.masks import Causal, Mask, Segments, Window, as_mask
from .._core.native import Array
from .._core.serialise import serialise
from .._core.stats import count_fallback
from . import _frontend, _stand_in
from ._precision import precision_for

__all__ = ["dot_product_attention", "flash_attention"]

_Sides = int | tuple[int, int] | None


def _mask(dense: Array, causal: bool, window: _Sides) -> Mask:
    mask = as_mask(dense)
    if causal:
        mask &= Causal()
    if window is not None:
        mask &= Window(window, window) if isinstance(window, int) else Window(*window)
    return mask


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array = None,
    key_value_seq_lengths: Array = None,
    local_window_size: _Sides = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Array:
    """`jax.nn.dot_product_attention`. The values may also have a head size of their own.

    What the kernels cannot serve, such as float64 or cuDNN, goes back to JAX and is counted.
    """
    given = dict(locals())
    q, k, v = (x[(None,) * (4 - x.ndim)] for x in map(jnp.asarray, (query, key, value)))
    bias, mask, *lengths = (
        x if x is None or isinstance(x, Mask) else jnp.asarray(x)
        for x in (bias, mask, query_seq_lengths, key_value_seq_lengths)
    )
    if reason := _stand_in.obstacle(q, k, v, bias, mask) or _obstacle_in_options(
        implementation, scale, local_window_size, lengths, q.shape[0]
    ):
        count_fallback(reason)
        return jax.nn.dot_product_attention(**given | {"bias": bias, "mask": mask})
    out, lse = _stand_in.attend(
        q,
        k,
        v,
        _mask(mask, is_causal, local_window_size),
        hidden_logit=_stand_in.JAX_HIDDEN_LOGIT,
        bias=bias,
        scale=scale,
        query_lengths=lengths[0],
        key_lengths=lengths[1],
    )
    rows = jnp.shape(query)[:-1]
    out = out.reshape(*rows, out.shape[-1])
    if not return_residual:
        return out
    return out, jax.lax.stop_gradient(lse).swapaxes(1, 2).reshape(rows).astype(k.dtype)


def _obstacle_in_options(
    implementation: str | None, scale: Any, window: _Sides, lengths: list[Array], batch: int
) -> str | None:
    if implementation not in (None, "xla"):
        return f"implementation={implementation!r}"
    if scale is not None and jnp.ndim(scale) > 0:
        return "a scale that is no scalar"
    if not all(isinstance(side, Integral) and int(side) >= 0 for side in jax.tree.leaves(window)):
        return "a window that is traced or negative"
    if any(x is not None and (x.shape != (batch,) or x.dtype.kind not in "iu") for x in lengths):
        return "lengths that are not one integer for each row"
    return None


def flash_attention(
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array = None,
    bias: Array = None,
    softmax_scale: float | None = None,
    dropout_prob: float = 0.0,
    causal: bool = False,
    dropout_seed: Any = None,
    cum_seqlens_q: Array = None,
    cum_seqlens_k: Array = None,
    sliding_window: _Sides = None,
    fwd_params: Any = None,
    bwd_params: Any = None,
    logits_soft_cap: float | None = None,
    softmax_aux: Array = None,
    normalize_output: bool = True,
    precision: Any = jax.lax.Precision.DEFAULT,
    logits_dtype: Any = jnp.float32,
    *,
    q_segment_ids: Array = None,
    kv_segment_ids: Array = None,
) -> Array:
    """ejKernel's `flash_attention`, in which every argument works with every other.

    Where its back ends disagree, this follows the Pallas one: the first query lines up with the
    first key, the bias is added before the scale, and no segment id means padding. `attention_mask`
    is applied exactly, and beside the ids. The differences of `cum_seqlens_q` and `cum_seqlens_k`
    are the lengths of the padded rows. `softmax_aux` is [sinks], or [heads, sinks]. The params give
    their `q_blocksize` and `kv_blocksize`. Each `lax.Precision` is exact, as in JAX on a CPU.
    """
    if not normalize_output:
        raise ValueError(
            "flashway: normalize_output=False has no one meaning; use the lse of flashway.attention"
        )
    if jnp.dtype(logits_dtype) != jnp.float32:
        raise ValueError(f"flashway: logits_dtype is {jnp.dtype(logits_dtype)}; expected float32")
    if logits_soft_cap is not None and logits_soft_cap <= 0:
        raise ValueError(
            f"flashway: logits_soft_cap is {logits_soft_cap}; expected None or more than 0"
        )
    if dropout_prob > 0 and dropout_seed is None:
        raise ValueError("flashway: dropout_prob needs a dropout_seed: an integer or a key")
    for part in precision if isinstance(precision, tuple | list) else (precision,):
        if isinstance(part, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
            raise ValueError(f"flashway: precision is {part}; expected a lax.Precision")
        jax.lax.Precision(part)  # Raises for anything else.
    mask = _mask(attention_mask, causal, sliding_window)
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("flashway: q_segment_ids and kv_segment_ids go together")
    if q_segment_ids is not None:
        mask &= Segments(q_segment_ids, kv_segment_ids, "none")
    sinks = None
    if softmax_aux is not None:
        sinks = Sinks(softmax_aux, is_per_head=jnp.ndim(softmax_aux) > 1)
    starts = (cum_seqlens_q, cum_seqlens_k)
    call = serialise(
        _frontend,
        jnp.asarray(query),
        key,
        value,
        mask,
        scale=softmax_scale,
        soft_cap=logits_soft_cap,
        bias=bias,
        bias_order="before_scale",
        sinks=sinks,
        dropout=dropout_prob,
        seed=dropout_seed,
        lengths=Lengths.padded(*(None if x is None else jnp.diff(jnp.asarray(x)) for x in starts)),
        positions="top_left",
        precision=precision_for(query, precision),
        blocks=_blocks(fwd_params),
        backward_blocks=_blocks(bwd_params),
    )
    return _frontend.attend_with_finite_lse(call)[0]


def _blocks(params: Any) -> BlockSizes:
    if params is None:
        return BlockSizes()
    return BlockSizes(params.q_blocksize or 0, params.kv_blocksize or 0)
