"""The `Backend` for JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from .._core.masks import Causal, Mask, as_mask
from .._core.native import Array
from ..jax import _stand_in


def operation(original: Callable[..., Array], **arguments: Any) -> Array | str:
    q, k, v = (keras.ops.convert_to_tensor(arguments[name]) for name in ("query", "key", "value"))
    pairs = arguments["bias"], arguments["mask"]
    bias, mask = (x if x is None else keras.ops.convert_to_tensor(x) for x in pairs)
    scale, is_causal = arguments["scale"], arguments["is_causal"]
    dtype = keras.backend.result_type(q.dtype, k.dtype, v.dtype)
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    bias = None if bias is None else bias.astype(dtype)
    # What jax.nn refuses goes to code of Keras's own, which aligns fewer than four axes otherwise.
    jax_takes_it = k.shape == v.shape and k.shape[:1] == q.shape[:1]
    jax_takes_it &= mask is None or mask.dtype == bool
    if not jax_takes_it and any(x is not None and x.ndim < 4 for x in (bias, mask)):
        return "a mask or bias whose axes are ambiguous"
    if q.ndim == k.ndim == v.ndim == 4 and k.shape[0] == v.shape[0] == 1:
        k, v = (jnp.broadcast_to(x, q.shape[:1] + x.shape[1:]) for x in (k, v))
    if scale is not None:
        scale = keras.ops.convert_to_tensor(scale) if isinstance(scale, keras.Variable) else scale
        if jnp.ndim(scale) > 0:
            return "a scale that is no scalar"
    if reason := _stand_in.obstacle(q, k, v, bias, mask):
        return reason
    visible = as_mask(None if mask is None else mask.astype(bool))
    return _stand_in.attend(
        q,
        k,
        v,
        visible & Causal() if is_causal else visible,
        hidden_logit=_stand_in.JAX_HIDDEN_LOGIT,
        bias=bias,
        scale=scale,
    )[0]


def obstacle(q: Array, k: Array, v: Array, mask: Array) -> str | None:
    return _stand_in.obstacle(q, k, v, mask)


def attend(q: Array, k: Array, v: Array, mask: Mask, **options: Any) -> Array:
    return _stand_in.attend(q, k, v, mask, hidden_logit=None, **options)[0]


def forget_compiled_code() -> None:
    jax.clear_caches()
