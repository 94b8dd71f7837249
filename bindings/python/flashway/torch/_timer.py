"""Times PyTorch's own attention for a profile, in the operators that its calls end in."""

import functools
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from .._core.stats import count_sdpa
from .._core.switch import Switch, Undo, switches_on_since
from . import _private

_UNFUSED = torch.ops.aten._scaled_dot_product_attention_math.default
_ABOVE_CPU = torch.DispatchKey.BackendSelect
"""The switch has no kernel under this key, so it and the timer may begin and end in any order."""
_recent_kernels: deque[Any] = deque(maxlen=4096)
"""PyTorch frees a kernel that is removed, even while another thread waits in it for the GIL."""


def _timed(kernel: Callable[..., Any], keys: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = kernel(keys.remove(_ABOVE_CPU), first, *args, **kwargs)
    if first.is_cpu and not _private.is_recorded() and "torch" not in switches_on_since(start):
        count_sdpa(time.perf_counter() - start)
    return result


def _add_timers() -> Undo:
    library = torch.library.Library("aten", "IMPL")
    timed = torch.compiler.disable(_timed) if "torch._dynamo" in sys.modules else _timed
    register = functools.partial(library.impl, with_keyset=True, allow_override=True)
    for fused in (_private.FLASH, _private.FLASH_BACKWARD, _private.MULTI_HEAD_ATTENTION):
        register(fused, functools.partial(timed, fused.redispatch), _ABOVE_CPU.name)
        _recent_kernels.append(torch.library.get_kernel(fused, _ABOVE_CPU))
    unfused = torch.library.get_kernel(_UNFUSED, "CPU").call_boxed
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        register(_UNFUSED, functools.partial(timed, unfused), "CompositeImplicitAutograd")
    _recent_kernels.append(torch.library.get_kernel(_UNFUSED, "CPU"))
    return lambda: _private.remove_kernels(library)


timer = Switch(_add_timers)
