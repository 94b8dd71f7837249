"""flashway in Flax: a function for its own attention layers, and a layer."""

import math
from typing import Any

from ._core.requirements import require

require("jax", "flax")

import jax.numpy as jnp
from flax import linen, nnx
from flax.nnx.nn.dtypes import promote_dtype

from ._api.attention import attention
from ._core.arguments import BlockSizes
from ._core.masks import Causal, Mask, as_mask
from ._core.native import Array
from ._core.stats import count_fallback
from .jax import _stand_in

__all__ = ["DotProductAttention", "attention_fn"]


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Mask | Array = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    is_causal: bool = False,
) -> Array:
    """For the `attention_fn` of `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    `mask` may also be one of flashway's. The softmax is always in float32, and `precision` rounds
    only if it is a bfloat16 algorithm. What the kernels cannot serve, such as `sow_weights`, goes
    back to Flax, counted. Linen passes only the arguments that a signature names, so this one names
    them all.
    """
    q, k, v = promote_dtype((query, key, value), dtype=dtype)
    if mask is not None and not isinstance(mask, Mask):
        mask = jnp.asarray(mask) != 0  # Flax makes its masks of floats.
    bias = None if bias is None else jnp.asarray(bias)
    rate = 0.0 if deterministic else dropout_rate
    einsums = {
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    arrays = _with_one_batch_axis(q, k, v, bias, mask)
    reason: str | None
    if module is not None:
        reason = "sow_weights"
    elif any(einsums.values()):
        reason = "an einsum of the layer's own"
    elif rate >= 1:
        reason = "dropout of every weight"
    else:
        reason = _stand_in.obstacle(*arrays) if arrays else "shapes that do not fit"
    if reason:
        if isinstance(mask, Mask):
            raise NotImplementedError(
                f"flashway: {reason} needs Flax, which takes only dense masks"
            )
        count_fallback(reason)
        shared = (q, k, v, bias, mask, broadcast_dropout, dropout_rng, dropout_rate, deterministic)
        needs_nnx = isinstance(module, nnx.Module) or is_causal or q.shape[-2:] != k.shape[-2:]
        if needs_nnx:
            if any(einsums.values()):
                raise ValueError("flashway: Flax's einsums go with neither is_causal nor GQA")
            causal = {"is_causal": True} if is_causal else {}  # Flax 0.12.8 added it.
            return nnx.dot_product_attention(*shared, dtype, precision, module, **causal)
        return linen.dot_product_attention(
            *shared, dtype, precision, module, force_fp32_for_softmax, **einsums
        )

    query, key, value, bias, mask = arrays
    out, _ = _stand_in.attend(
        query,
        key,
        value,
        as_mask(mask) & Causal() if is_causal else as_mask(mask),
        hidden_logit=float(jnp.finfo(q.dtype).min),
        bias=bias,
        precision=precision,
        float_out=force_fp32_for_softmax,  # Linen's float32 weights widen its output.
        positions="top_left" if is_causal else None,
        dropout=max(rate, 0.0),
        seed=dropout_rng,
        shared_dropout=broadcast_dropout,
    )
    return out.reshape(q.shape[:-3] + out.shape[1:])


def _with_one_batch_axis(q: Array, k: Array, v: Array, *pair_arrays: Any) -> list[Any]:
    """The arrays with their batch axes merged, or none if those axes do not fit the query's."""
    batch = q.shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != batch for x in (q, k, v)):
        return []
    batched = [x for x in pair_arrays if getattr(x, "ndim", 0) > 3]
    if not all(_stand_in.broadcasts_to(x.shape[:-3], batch) for x in batched):
        return []

    def merged(x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])

    return [
        *map(merged, (q, k, v)),
        *(merged(x) if len(batch) > 1 and getattr(x, "ndim", 0) > 3 else x for x in pair_arrays),
    ]


class DotProductAttention(nnx.Module):
    """Attention without projections, for any lengths, heads and head sizes from call to call.

    Args:
        dropout: The rate while training. `eval()` turns it off, and `train()` on.
        rngs: Dropout draws from a fork of its "dropout" stream.
        scale, soft_cap, bias_order, precision, blocks, backward_blocks: As for `attention`.
    """

    def __init__(
        self,
        *,
        scale: float | None = None,
        soft_cap: float | None = None,
        bias_order: str = "after_cap",
        dropout: float = 0.0,
        precision: str | None = None,
        blocks: BlockSizes | None = None,
        backward_blocks: BlockSizes | None = None,
        rngs: Any = None,
    ) -> None:
        self.scale, self.soft_cap, self.bias_order = scale, soft_cap, bias_order
        self.precision, self.blocks, self.backward_blocks = precision, blocks, backward_blocks
        self.dropout = dropout
        self.deterministic = False
        stream = rngs["dropout"] if isinstance(rngs, nnx.Rngs) and dropout > 0 else rngs
        self.rngs = stream.fork() if isinstance(stream, nnx.RngStream) else nnx.data(None)

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Mask | Array = None,
        *,
        deterministic: bool | None = None,
        **options: Any,
    ) -> Array:
        """Takes the arguments of `flashway.attention`. No mask hides nothing."""
        for name in ("scale", "soft_cap", "bias_order", "precision", "blocks", "backward_blocks"):
            options.setdefault(name, getattr(self, name))
        if self.dropout != 0 and not (
            self.deterministic if deterministic is None else deterministic
        ):
            options.setdefault("dropout", self.dropout)
            if "seed" not in options:
                if self.rngs is None:
                    raise ValueError(
                        "flashway: dropout needs the layer's rngs, or a seed for the call"
                    )
                options["seed"] = self.rngs()
        return attention(jnp.asarray(q), k, v, mask, **options)

    def set_view(self, deterministic: bool | None = None) -> None:
        """For `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic
