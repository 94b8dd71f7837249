"""Puts unedited Keras models on flashway, on the JAX and PyTorch back ends.

Keras has no public hook for attention. So this replaces `_compute_attention` in its two layers, and
the back end's `dot_product_attention`, after checking that they still take what they are known to.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .._core.requirements import require

require("keras")

import keras

from .._api.attention import attention
from .._core.masks import Causal, as_mask
from .._core.native import Array
from .._core.stats import count_fallback
from .._core.switch import Activation, Switch, Undo

__all__ = ["activate", "deactivate"]

_LAYER_PARAMETERS = [
    "self",
    "query",
    "key",
    "value",
    "attention_mask",
    "training",
    "use_causal_mask",
]
_OPERATION_PARAMETERS = [
    "query",
    "key",
    "value",
    "bias",
    "mask",
    "scale",
    "is_causal",
    "flash_attention",
    "attn_logits_soft_cap",
]

# Computes a call from the hook's arguments, or returns the reason why it cannot.
_Fused = Callable[..., Any]


def _obstacle(query: Array, key: Array, value: Array) -> str | None:
    if keras.backend.backend() == "jax":
        import jax

        on_cpu = jax.default_backend() == "cpu"
    else:
        on_cpu = query.device.type in ("cpu", "meta")  # Keras finds shapes on the second.
    if not on_cpu:
        return "not on the CPU"
    if len(query.shape) != 4:
        return "attention over several axes"
    types = {keras.backend.standardize_dtype(x.dtype) for x in (query, key, value)}
    return (
        None if types in ({"float32"}, {"bfloat16"}, {"float16"}) else " with ".join(sorted(types))
    )


def _attend(
    query: Array, key: Array, value: Array, mask: Array, causal: bool, **options: Any
) -> Array:
    if mask is not None:
        mask = keras.ops.cast(mask, "bool")
    mask = as_mask(mask) & Causal() if causal else mask
    return attention(query, key, value, mask, positions="top_left", **options)


def _in_layer(
    base: Any,
    scale_name: str,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array,
    training: bool | None,
    use_causal_mask: bool,
    return_attention_scores: bool = False,
) -> Any:
    if return_attention_scores or getattr(self, "_return_attention_scores", False):
        return "return_attention_scores"
    if type(self)._masked_softmax is not base._masked_softmax:
        return "a layer with a softmax of its own"
    if obstacle := _obstacle(query, key, value):
        return obstacle
    if attention_mask is not None and len(attention_mask.shape) == 3:
        attention_mask = keras.ops.expand_dims(attention_mask, 1)
    options = {"scale": getattr(self, scale_name)}
    if training and self.dropout > 0:
        options |= {"dropout": self.dropout, "seed": self._dropout_layer.seed_generator.next()}
    return _attend(query, key, value, attention_mask, use_causal_mask, **options), None


def _in_operation(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    mask: Array,
    scale: Any,
    is_causal: bool,
    flash_attention: bool | None,
    attn_logits_soft_cap: float | None,
) -> Any:
    query, key, value = map(keras.ops.convert_to_tensor, (query, key, value))
    if flash_attention is False:
        return "flash_attention=False"
    if obstacle := _obstacle(query, key, value):
        return obstacle
    if keras.ops.is_tensor(scale):
        query, scale = keras.ops.cast(query * scale, query.dtype), 1.0
    return _attend(
        query, key, value, mask, is_causal, bias=bias, scale=scale, soft_cap=attn_logits_soft_cap
    )


def _hooked(original: Callable[..., Any], fused: _Fused) -> Callable[..., Any]:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs)
        arguments.apply_defaults()
        result = fused(**arguments.arguments)
        if not isinstance(result, str):
            return result
        count_fallback(result)
        return original(*args, **kwargs)

    return hook


def _hooks() -> list[tuple[Any, str, list[str], _Fused]]:
    """The owner of each function, its name, its parameters, and what runs in its place."""
    multi_head, grouped = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
    operations = getattr(getattr(keras.src.backend, "ops", None), "nn", None)
    return [
        (
            multi_head,
            "_compute_attention",
            [*_LAYER_PARAMETERS, "return_attention_scores"],
            functools.partial(_in_layer, multi_head, "_inverse_sqrt_key_dim"),
        ),
        (
            grouped,
            "_compute_attention",
            _LAYER_PARAMETERS,
            functools.partial(_in_layer, grouped, "_inverse_sqrt_head_dim"),
        ),
        (operations, "dot_product_attention", _OPERATION_PARAMETERS, _in_operation),
    ]


def _forget_compiled_code() -> None:
    if keras.backend.backend() == "jax":
        import jax

        jax.clear_caches()


def _replace() -> Undo:
    backend = keras.backend.backend()
    if backend not in ("jax", "torch"):
        raise NotImplementedError(f"flashway: Keras runs on {backend}; expected jax or torch")
    require(backend)
    hooks = _hooks()
    originals = [getattr(owner, name, None) for owner, name, _, _ in hooks]
    replacements = []
    for original, (_, name, parameters, fused) in zip(originals, hooks, strict=True):
        if original is None or set(inspect.signature(original).parameters) != set(parameters):
            raise NotImplementedError(
                f"flashway: Keras {keras.__version__} has changed its private {name}, so nothing "
                "was replaced. Update flashway, or call flashway.attention in a layer of your own."
            )
        replacements.append(_hooked(original, fused))

    def install(functions: list[Any]) -> None:
        for function, (owner, name, _, _) in zip(functions, hooks, strict=True):
            setattr(owner, name, function)
        _forget_compiled_code()

    install(replacements)
    return lambda: install(originals)


_switch = Switch(_replace)


def activate() -> Activation:
    """Puts `MultiHeadAttention`, `GroupQueryAttention` and `ops.dot_product_attention` on flashway.

    It is also a context manager. What flashway cannot do, such as returning the scores, goes back
    to Keras, and `flashway.stats()` counts it. On JAX, a switch makes all functions compile again.
    """
    return _switch.turn_on()


def deactivate() -> None:
    """Gives Keras its own attention back."""
    _switch.turn_off()
