"""All that the switch knows of the private functions of Keras and KerasHub.

Each `_in_...` function takes the back end, the original function and the original's parameters. It
returns the original's result, or as a string the reason why the original must run.
"""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import keras

from .._core.native import Array
from .._core.stats import count_fallback
from .._core.switch import Undo
from ._backend import Backend
from ._layers import softmax_attention

_Function = Callable[..., Any]
_METHOD = "_compute_attention"


def _in_operation(
    backend: Backend,
    original: _Function,
    query: Array,
    key: Array,
    value: Array,
    bias: Array = None,
    mask: Array = None,
    scale: Any = None,
    is_causal: bool = False,
    flash_attention: bool | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Any:
    if flash_attention is False:
        return "flash_attention=False"
    if attn_logits_soft_cap is not None:
        return "attn_logits_soft_cap, which Keras applies only on a TPU"
    tensors = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask}
    return backend.operation(original, **tensors, scale=scale, is_causal=is_causal)


def _in_multi_head(
    backend: Backend,
    original: _Function,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    if return_attention_scores:
        return "return_attention_scores"
    if self.dropout == 0 and len(query.shape) == 4:  # Keras calls its operation, which is replaced.
        return original(self, query, key, value, attention_mask, training, False, use_causal_mask)
    if type(self)._masked_softmax is not keras.layers.MultiHeadAttention._masked_softmax:
        return "a layer with a softmax of its own"
    if tuple(self._attention_axes) != (1,):
        return "attention over several axes"
    arrays = (query, key, value, attention_mask)
    scale = self._inverse_sqrt_key_dim
    return _with_dropout(backend, self, arrays, scale, training, use_causal_mask)


def _in_grouped_query(
    backend: Backend,
    original: _Function,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array = None,
    training: bool | None = None,
    use_causal_mask: bool = False,
) -> Any:
    if self._return_attention_scores:
        return "return_attention_scores"
    if self.dropout == 0 and len(query.shape) == 4:  # Keras calls its operation, which is replaced.
        return original(self, query, key, value, attention_mask, training, use_causal_mask)
    if type(self)._masked_softmax is not keras.layers.GroupQueryAttention._masked_softmax:
        return "a layer with a softmax of its own"
    arrays = (query, key, value, attention_mask)
    scale = self._inverse_sqrt_head_dim
    return _with_dropout(backend, self, arrays, scale, training, use_causal_mask)


def _with_dropout(
    backend: Backend,
    layer: Any,
    arrays: tuple[Array, Array, Array, Array],
    scale: float,
    training: bool | None,
    is_causal: bool,
) -> Any:
    if type(layer._softmax) is not keras.layers.Softmax:
        return "a layer with a softmax of its own"
    dropout = layer._dropout_layer if training else None
    out = softmax_attention(backend, *arrays, scale=scale, is_causal=is_causal, dropout=dropout)
    return out if isinstance(out, str) else (out, None)


def _in_gemma(
    backend: Backend,
    original: _Function,
    self: Any,
    q: Array,
    k: Array,
    v: Array,
    attention_mask: Array,
    training: bool = False,
    cache_update_index: Any = 0,
) -> Any:
    if self.use_sliding_window_attention and attention_mask is not None:
        attention_mask = self._mask_sliding_window(attention_mask, cache_update_index)
    dim = (
        self.head_dim if self.query_head_dim_normalize else self.hidden_dim // self.num_query_heads
    )
    return _in_any_gemma(backend, self, (q, k, v, attention_mask), 1 / math.sqrt(dim), training)


def _in_gemma4(
    backend: Backend,
    original: _Function,
    self: Any,
    q: Array,
    k: Array,
    v: Array,
    attention_mask: Array,
    training: bool = False,
    cache_update_index: Any = 0,
) -> Any:
    return _in_any_gemma(backend, self, (q, k, v, attention_mask), 1.0, training)


def _in_any_gemma(backend: Backend, layer: Any, arrays: Any, scale: float, training: bool) -> Any:
    dropout = layer.dropout_layer if training else None
    return softmax_attention(
        backend, *arrays, scale=scale, soft_cap=layer.logit_soft_cap, dropout=dropout
    )


def _in_mixtral(
    backend: Backend,
    original: _Function,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array = None,
) -> Any:
    scale = self._inv_norm_factor
    return softmax_attention(backend, query, key, value, attention_mask, scale=scale)


def _in_qwen_moe(
    backend: Backend,
    original: _Function,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array = None,
    cache_update_index: Any = None,
    **kwargs: Any,
) -> Any:
    if self.use_sliding_window_attention:
        start = 0 if cache_update_index is None else cache_update_index
        attention_mask = self._mask_sliding_window(attention_mask, start)
    return _in_mixtral(backend, original, self, query, key, value, attention_mask)


# The layers of KerasHub that call Keras's operation only on a GPU or a TPU.
_HUB_LAYERS: dict[tuple[str, str], _Function] = {
    (f"keras_hub.src.models.{model}.{model}_attention", name): fused
    for model, name, fused in (
        ("gemma", "CachedGemmaAttention", _in_gemma),
        ("gemma3", "CachedGemma3Attention", _in_gemma),
        ("gemma4", "Gemma4TextAttention", _in_gemma4),
        ("mixtral", "CachedMixtralAttention", _in_mixtral),
        ("qwen_moe", "QwenMoeAttention", _in_qwen_moe),
    )
}


def _is_known(original: _Function | None, fused: _Function) -> bool:
    expected = list(inspect.signature(fused).parameters)[2:]
    return original is not None and list(inspect.signature(original).parameters) == expected


class _Replacements:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._originals: list[tuple[Any, str, _Function]] = []

    def replace(self, owner: Any, name: str, fused: _Function) -> None:
        original, backend = getattr(owner, name), self._backend

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            result = fused(backend, original, *args, **kwargs)
            if not isinstance(result, str):
                return result
            count_fallback(result)
            return original(*args, **kwargs)

        setattr(owner, name, replacement)
        self._originals.append((owner, name, original))

    def replace_in_hub(self, layer: type) -> None:
        """A layer that has changed keeps its own attention, as this may run during an import."""
        fused = _HUB_LAYERS.get((layer.__module__, layer.__name__))
        if fused is not None and hasattr(layer, _METHOD):
            reason = f"KerasHub has changed its {layer.__name__}"
            known = _is_known(getattr(layer, _METHOD), fused)
            self.replace(layer, _METHOD, fused if known else lambda *_, **__: reason)

    def undo(self) -> None:
        for owner, name, original in self._originals:
            setattr(owner, name, original)


def replace_attention(backend: Backend) -> Undo:
    """Replaces all of Keras's functions or none, and those of KerasHub whenever it is imported."""
    operations = getattr(keras.src.backend, "ops", keras.src.backend)  # Keras 3.16 moved them.
    targets: list[tuple[Any, str, _Function]] = [
        (keras.layers.MultiHeadAttention, _METHOD, _in_multi_head),
        (keras.layers.GroupQueryAttention, _METHOD, _in_grouped_query),
        (getattr(operations, "nn", None), "dot_product_attention", _in_operation),
    ]
    for owner, name, fused in targets:
        if not _is_known(getattr(owner, name, None), fused):
            raise NotImplementedError(
                f"flashway: Keras {keras.__version__} has changed its private {name}, so nothing "
                "was replaced. Update flashway, or call flashway.attention in a layer of your own."
            )
    replacements = _Replacements(backend)
    for target in targets:
        replacements.replace(*target)
    for module, name in _HUB_LAYERS:
        if layer := getattr(sys.modules.get(module), name, None):
            replacements.replace_in_hub(layer)

    # KerasHub may be imported later, so each new class of layer is looked at.
    def on_new_layer(layer: Any, /, **kwargs: Any) -> None:
        super(keras.layers.Layer, layer).__init_subclass__(**kwargs)
        replacements.replace_in_hub(layer)

    keras.layers.Layer.__init_subclass__ = classmethod(on_new_layer)
    backend.forget_compiled_code()

    def undo() -> None:
        del keras.layers.Layer.__init_subclass__
        replacements.undo()
        backend.forget_compiled_code()

    return undo
