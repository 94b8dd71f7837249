"""Attention by the conventions of JAX, Flax and Keras, for the functions that stand in for theirs.

Those do not leave a hidden pair out. They give it a very low logit, so a row that has no higher
logit spreads its weight over the hidden keys. The kernels skip hidden pairs, and such rows are
mended afterwards, in a branch that runs only if there is one.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arguments import Lengths
from .._core.codes import MaskCode
from .._core.masks import Causal, DenseMask, Full, Mask, Operator, Prefix
from .._core.native import Array
from .._core.serialise import serialise
from . import _frontend
from ._portable import portable_pairs
from ._precision import precision_for
from ._primitive import NO_KEYS

JAX_HIDDEN_LOGIT = float(np.float32(-0.7 * float(np.finfo(np.float32).max)))
"""What `jax.nn.dot_product_attention` gives a hidden pair."""


def _is_converting_to_onnx() -> bool:
    """jax2onnx translates each primitive by name, and has no flag that says that it is tracing."""
    return "jax2onnx" in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith("jax2onnx.")
        for frame, _ in traceback.walk_stack(None)
    )


def broadcasts_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in sizes)


def obstacle(q: Array, k: Array, v: Array, *pair_arrays: Array) -> str | None:
    """Why the framework must take a call, if it must. `pair_arrays` are its masks and bias."""
    if jax.default_backend() != "cpu":
        return "not on the CPU"
    if _is_converting_to_onnx():
        return "export"
    types = {str(x.dtype) for x in (q, k, v)}
    if types not in ({"float32"}, {"bfloat16"}, {"float16"}):
        return " with ".join(sorted(types))
    if not q.ndim == k.ndim == v.ndim == 4:
        return "attention over several axes"
    if 0 in (*q.shape, *k.shape, *v.shape):
        return "an empty array"
    batch, queries, heads, dim = q.shape
    pairs = (batch, heads, queries, k.shape[1])
    fits = (
        k.shape[:3] == v.shape[:3]
        and (k.shape[0], heads % k.shape[2], k.shape[3]) == (batch, 0, dim)
        and all(broadcasts_to(x.shape, pairs) for x in pair_arrays if hasattr(x, "shape"))
    )
    return None if fits else "shapes that do not fit"


def _run(q: Array, k: Array, v: Array, mask: Mask, **options: Any) -> tuple[Array, Array]:
    call = serialise(_frontend, q, k, v, mask, finite_bias_hides=False, **options)
    return _frontend.attend_with_finite_lse(call, portable_pairs(call, mask, **options))


def attend(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask,
    *,
    hidden_logit: float | None,
    bias: Array = None,
    scale: Any = None,
    query_lengths: Array = None,
    key_lengths: Array = None,
    float_out: bool = False,
    positions: str | None = "top_left",
    soft_cap: float | None = None,
    precision: Any = None,
    **dropout: Any,
) -> tuple[Array, Array]:
    """The output, and the logsumexp as [batch, heads, queries], for a call without an obstacle.

    Args:
        hidden_logit: The logit that the framework gives a hidden pair, or None if its weight is 0.
        scale: It may be traced.
        precision: As JAX's matmuls take it.
        query_lengths, key_lengths: Any integers. Queries beyond their length give 0.
        dropout: The `dropout`, `seed` and `shared_dropout` of `serialise`.
    """
    out_type = jnp.float32 if float_out else q.dtype
    if isinstance(scale, jax.core.Tracer):
        # The kernels take a constant, and a product in 16 bits would round Q a second time.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        q, scale = q * scale.astype(jnp.float32), 1.0
    if bias is not None and bias.dtype not in (jnp.bfloat16, jnp.float16):
        bias = bias.astype(jnp.float32)
    if dropout.get("dropout"):
        dropout["seed"] = jnp.asarray(_frontend.seed_words(dropout["seed"]))
    query_lengths, key_lengths = (
        None if lengths is None else jnp.clip(lengths, 0, x.shape[1])
        for lengths, x in ((query_lengths, q), (key_lengths, k))
    )
    out, lse = _run(
        q,
        k,
        v,
        mask,
        bias=bias,
        scale=None if scale is None else float(scale),
        soft_cap=soft_cap,
        lengths=Lengths.padded(query_lengths, key_lengths),
        positions=positions,
        precision=precision_for(q, precision),
        float_out=float_out,
        **dropout,
    )
    has_only_a_mask = bias is None and query_lengths is None and key_lengths is None
    if hidden_logit is None or (has_only_a_mask and _shows_first_key(mask)):
        return out.astype(out_type), lse

    # The margin is for the rounding of a logsumexp that equals the hidden logit.
    rows = (lse == NO_KEYS) | (lse < 0.999 * hidden_logit)
    if query_lengths is not None:
        rows &= jnp.arange(q.shape[1]) < query_lengths[:, None, None]
    if key_lengths is not None:
        mask &= Prefix(key_lengths)

    def mend() -> tuple[Array, Array]:
        if bias is None and not dropout.get("dropout"):
            mended, has_hidden = _mean_of_values(v, q.shape[2]), rows
        else:
            uniform = functools.partial(_uniform, v, rows, positions=positions, **dropout)
            mended, has_hidden = _blend(out, lse, uniform, mask, bias, hidden_logit)
        mended = jnp.where(_as_column(rows), mended.astype(out.dtype), out)
        return mended, jnp.where(has_hidden, hidden_logit, lse)

    if isinstance(rows, jax.core.Tracer):
        out, lse = jax.lax.cond(rows.any(), mend, lambda: (out, lse))
    elif rows.any():
        out, lse = mend()
    return out.astype(out_type), jnp.where(lse == NO_KEYS, hidden_logit, lse)


def _shows_first_key(mask: Mask) -> bool:
    """Whether it is sure to, for every query."""
    if isinstance(mask, Operator):
        return mask.code == MaskCode.BOTH and all(map(_shows_first_key, mask.operands))
    return isinstance(mask, Full | Causal)


def _as_column(rows: Array) -> Array:
    """From [batch, heads, queries] to the output's axes."""
    return rows.swapaxes(1, 2)[..., None]


def _mean_of_values(v: Array, heads: int) -> Array:
    batch, _, kv_heads, dim = v.shape
    mean = v.mean(1, jnp.float32)[:, :, None]
    grouped = jnp.broadcast_to(mean, (batch, kv_heads, heads // kv_heads, dim))
    return grouped.reshape(batch, 1, heads, dim)


def _uniform(v: Array, rows: Array, mask: Mask, **options: Any) -> tuple[Array, Array]:
    """For these rows, the mean of the values that the mask shows, and the number of them."""
    q, k = (jnp.zeros_like(x, v.dtype) for x in (_as_column(rows), v[..., :1]))
    mean, lse = _run(q, k, v, mask & rows[..., None], float_out=True, precision="tensor", **options)
    return mean, jnp.where(lse == NO_KEYS, 0, jnp.exp(jnp.where(lse == NO_KEYS, 0, lse)))


def _blend(
    out: Array,
    lse: Array,
    uniform: Callable[[Mask], tuple[Array, Array]],
    mask: Mask,
    bias: Array,
    hidden_logit: float,
) -> tuple[Array, Array]:
    """Hidden keys share a row equally with those visible keys that the bias takes just as low.

    Returns the output, and whether each row has hidden keys.
    """
    hidden_mean, hidden = uniform(~mask)
    if bias is None:
        return hidden_mean, hidden > 0
    _, tied = uniform(mask & DenseMask(bias >= hidden_logit))
    # The factor is 1, and carries the gradient of the tied keys' share by their logits.
    tied *= jnp.exp(lse - jax.lax.stop_gradient(lse))
    share = _as_column(jnp.where(hidden > 0, tied / jnp.maximum(tied + hidden, 1), 1))
    # A row of nothing but -inf has no softmax.
    undefined = _as_column((hidden == 0) & (lse == NO_KEYS))
    return jnp.where(undefined, jnp.nan, share * out + (1 - share) * hidden_mean), hidden > 0
