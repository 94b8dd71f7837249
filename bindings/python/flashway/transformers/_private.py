"""Every private name of transformers and PyTorch that this package uses."""

from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only as tree_map_only
from transformers import EncoderDecoderCache, GenerationMixin, PreTrainedModel
from transformers.utils.output_capturing import _active_collector

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def tensor_without_storage(kind: Any, shape: Any, dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device="cpu")


def assert_when_run(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def is_compiler_asking() -> bool:
    """Whether this thread is inside torch.compile itself, which examines a graph's inputs."""
    return torch._guards.CompileContext.try_get() is not None


def stands_for_no_values(tensor: Tensor) -> bool:
    """Whether it is only there to find shapes, and no trace is made that will run on values."""
    mode = None if torch.compiler.is_compiling() else getattr(tensor, "fake_mode", None)
    return tensor.is_meta or (mode is not None and mode.shape_env is None)


def implementation_of(model: PreTrainedModel) -> str | None:
    name: str | None = model.config._attn_implementation
    return name


def supports_sdpa(kind: type[PreTrainedModel]) -> bool:
    return bool(kind._supports_sdpa)


def takes_the_default_cache(model: PreTrainedModel) -> bool:
    ask: Any = GenerationMixin._supports_default_dynamic_cache
    return bool(ask.__func__(type(model)))


def cache_replaced_by(caller: FrameType) -> Any:
    """T5Gemma makes its cross-attention cache anew from the class, which would lose the options."""
    is_preparing = caller.f_code.co_name == "_prepare_cache_for_generation"
    held = caller.f_locals.values() if is_preparing else ()
    return next((x.cross_attention_cache for x in held if isinstance(x, EncoderDecoderCache)), None)


def is_collecting_weights() -> bool:
    """Whether transformers' hooks are gathering the layers' attention weights."""
    collected = _active_collector.get()
    return bool(collected) and any(key.endswith("attentions") for key in collected)
