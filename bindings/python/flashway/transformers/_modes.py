"""How the running model was called, as far as its layers are not told."""

import ctypes
import threading
from typing import Any

import torch
import transformers
from transformers.utils.import_utils import is_tracing

from ..torch._private import is_in_torch_func, is_unobserved
from ._private import implementation_of, is_collecting_weights

NAME = "fw"
IS_RECENT = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
_READS_CLOSURES = torch.__version__ >= (2, 16)


class _Request(threading.local):
    model: torch.nn.Module | None = None


weights_request = _Request()
"""Holds the outermost model of this thread that is running with `output_attentions`."""


def asked_for_fw(model: Any) -> bool:
    """It also holds for a model that was given its default attention in place of "fw"."""
    watch = getattr(model, "flashway_watch", None)
    return watch is not None and (watch.is_default or implementation_of(model) == NAME)


def is_asked_for_weights() -> bool:
    """Many models keep `output_attentions` from their attention function, as eager needs none."""
    if is_collecting_weights():
        return True
    return not torch.compiler.is_compiling() and weights_request.model is not None


def values_are_hidden(tensor: torch.Tensor) -> bool:
    """Whether code is being traced or transformed, and so may not branch on the tensor's values."""
    if is_unobserved(tensor):  # The question below takes longer than a short prompt's attention.
        return False
    return bool(is_tracing(tensor) or tensor.is_meta or is_in_torch_func())


def follows_closures() -> bool:
    """Whether torch.compile is tracing for this process, and can look into a function's closure."""
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    return _READS_CLOSURES and is_compiled and not is_in_torch_func()


def constant_for_model(function: Any) -> Any:
    """As `assume_constant_result`, to which an older PyTorch can pass a module only by its id."""
    constant: Any = torch.compiler.assume_constant_result
    by_ids = constant(lambda *ids: function(*(ctypes.cast(x, ctypes.py_object).value for x in ids)))
    return constant(function) if _READS_CLOSURES else lambda *models: by_ids(*map(id, models))
