"""Attention as layers write it out: two products around Keras's `Softmax` and `Dropout`."""

from typing import Any

import keras

from .._core.masks import Causal, as_mask
from .._core.native import Array
from ._backend import Backend


def softmax_attention(
    backend: Backend,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    *,
    scale: float,
    is_causal: bool = False,
    soft_cap: float | None = None,
    dropout: Any = None,
) -> Array | str:
    """The output, or the reason why the layer must compute it.

    `mask` has the axes [batch, heads, queries, keys], and may lack the heads, then the batch.
    `dropout` is the `Dropout` layer, if it is to act.
    """
    q, k, v = map(keras.ops.convert_to_tensor, (q, k, v))
    if not q.ndim == k.ndim == v.ndim == 4:
        return "attention over several axes"
    batch = next((x.shape[0] for x in (q, k, v) if x.shape[0] != 1), 1)
    if any(x.shape[0] not in (1, batch) for x in (k, v)):
        return "shapes that do not fit"
    q, k, v = (
        x if x.shape[0] == batch else keras.ops.broadcast_to(x, (batch, *x.shape[1:]))
        for x in (q, k, v)
    )
    if mask is not None:
        mask = keras.ops.convert_to_tensor(mask)
        if keras.backend.standardize_dtype(mask.dtype) != "bool":
            mask = mask > (0.5 if keras.backend.is_float_dtype(mask.dtype) else 0)
        mask = mask[:, None] if mask.ndim == 3 else mask
    if reason := backend.obstacle(q, k, v, mask):
        return reason
    if soft_cap is not None and soft_cap <= 0:
        return "a soft cap that is not positive"
    options = {"scale": float(scale), "soft_cap": soft_cap}
    if dropout is not None and dropout.rate > 0:
        if dropout.rate == 1 or dropout.noise_shape is not None:
            return "dropout of every weight, or with a noise shape"
        options |= {"dropout": dropout.rate, "seed": dropout.seed_generator.next()}
    visible = as_mask(mask) & Causal() if is_causal else as_mask(mask)
    return backend.attend(q, k, v, visible, **options)
