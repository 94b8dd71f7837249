"""flashway in Flax: a function for its own attention layers, and a layer."""

import math
from typing import Any

from ._core.requirements import require

require("jax", "flax")

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from ._api.attention import attention
from ._core.arguments import BlockSizes
from ._core.masks import Causal, Mask, as_mask
from ._core.native import Array
from ._core.serialise import serialise
from .jax import _frontend as jax_frontend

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

    `mask` may also be one of flashway's. The softmax is always in float32, and every `precision` is
    met. Linen passes only the arguments that a signature names, so this one names them all.
    """
    if module is not None:
        raise NotImplementedError("flashway: sow_weights needs the weights, which are never stored")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError("flashway: the fused products cannot use an einsum of your own")
    query, key, value = promote_dtype((query, key, value), dtype=dtype)
    batch = query.shape[:-3]

    def with_one_batch_axis(x: Array) -> Array:
        return jnp.broadcast_to(x, batch + x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])

    def pairs(x: Array) -> Array:
        return with_one_batch_axis(x) if len(batch) > 1 and x.ndim > 3 else x

    if mask is not None and not isinstance(mask, Mask):
        mask = pairs(jnp.asarray(mask) != 0)  # Flax makes its masks of floats.
    call = serialise(
        jax_frontend,
        with_one_batch_axis(query),
        with_one_batch_axis(key),
        with_one_batch_axis(value),
        as_mask(mask) & Causal() if is_causal else mask,
        bias=None if bias is None else pairs(bias),
        dropout=0.0 if deterministic else dropout_rate,
        seed=dropout_rng,
        shared_dropout=broadcast_dropout,
        positions="top_left" if is_causal else None,
    )
    out, _ = jax_frontend.attend(call, False)
    return out.reshape(batch + out.shape[1:])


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
        precision: str = "tensor",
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
