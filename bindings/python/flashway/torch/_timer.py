"""Times PyTorch's own attention for a profile, in the operators that its calls end in."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._core.stats import count_sdpa
from .._core.switch import Switch, Undo, switches_on_since
from . import _private

_ABOVE_CPU = torch.DispatchKey.BackendSelect
"""The switch has no kernel under this key, so it and the timer may begin and end in any order."""


def _timed(kernel: Callable[..., Any], keys: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    start = time.perf_counter()
    result = kernel(keys.remove(_ABOVE_CPU), first, *args, **kwargs)
    if first.is_cpu and not _private.is_recorded() and "torch" not in switches_on_since(start):
        count_sdpa(time.perf_counter() - start)
    return result


def _add_timers() -> Undo:
    timed = torch.compiler.disable(_timed) if "torch._dynamo" in sys.modules else _timed
    fused = _private.FLASH, _private.FLASH_BACKWARD, _private.MULTI_HEAD_ATTENTION
    unfused = partial(timed, torch.library.get_kernel(_private.UNFUSED, "CPU").call_boxed)
    return _private.replace_kernels(
        *((op, _ABOVE_CPU.name, partial(timed, op.redispatch), True) for op in fused),
        (_private.UNFUSED, "CompositeImplicitAutograd", unfused, True),
    )


timer = Switch(_add_timers)
