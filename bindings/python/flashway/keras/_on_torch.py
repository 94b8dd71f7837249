"""The `Backend` for PyTorch."""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._api.attention import attention
from .._core.masks import Mask
from ..torch import scaled_dot_product_attention


class _OnFlashway(TorchFunctionMode):
    """Redirects this thread's calls of PyTorch's attention, so Keras's own steps around it stay."""

    def __init__(self, has_mask: bool) -> None:
        super().__init__()
        self._has_mask = has_mask

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **kwargs)
        if self._has_mask:
            # Keras adds 0.7 of the lowest number. The lowest hides the same, and skips tiles.
            added = kwargs["attn_mask"]
            kwargs["attn_mask"] = added.masked_fill(added < 0, torch.finfo(added.dtype).min)
        return scaled_dot_product_attention(*args, **kwargs)


def _obstacle_in_tensors(tensors: list[Tensor], types: set[str]) -> str | None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        return "export"
    if not all(x.is_cpu or x.is_meta for x in tensors):  # Keras finds shapes on the second.
        return "not on the CPU"
    if types not in ({"float32"}, {"bfloat16"}, {"float16"}):
        return " with ".join(sorted(types))
    return None


def operation(original: Callable[..., Tensor], **arguments: Any) -> Tensor | str:
    tensors = [keras.ops.convert_to_tensor(arguments[name]) for name in ("query", "key", "value")]
    dtype = keras.backend.result_type(*(x.dtype for x in tensors))
    if reason := _obstacle_in_tensors(tensors, {dtype}):
        return reason
    scale = arguments["scale"]
    if getattr(scale, "requires_grad", False) or getattr(scale, "ndim", 0) > 0:
        return "a scale that is no constant"
    arguments["scale"] = None if scale is None else float(scale)
    with _OnFlashway(arguments["mask"] is not None):
        return original(**arguments | {"flash_attention": False})


def obstacle(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    types = {keras.backend.standardize_dtype(x.dtype) for x in (q, k, v)}
    if reason := _obstacle_in_tensors([q, k, v], types):
        return reason
    if 0 in (*q.shape, *k.shape, *v.shape):
        return "an empty array"
    pairs = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    sizes = zip(reversed(() if mask is None else mask.shape), reversed(pairs), strict=False)
    fits = k.shape[:3] == v.shape[:3] and all(size in (1, full) for size, full in sizes)
    return None if fits else "shapes that do not fit"


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
    return attention(q, k, v, mask, positions="top_left", **options)


def forget_compiled_code() -> None:
    """torch.compile guards on the functions that it traced, so it notices the change."""
