"""Keeps a method out of PyTorch's graphs, without importing PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _is_under_torch_compile() -> bool:
    """It imports no adapter, as one may refuse a PyTorch that a NumPy program has beside it."""
    if private := sys.modules.get("flashway.torch._private"):
        return bool(private.is_under_compile())
    return "torch._dynamo" in sys.modules


def _is_traced() -> bool:
    private = sys.modules.get("flashway.torch._private")
    return private is not None and bool(private.is_recorded())


def never_compiled(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compile cannot follow a change to native memory, so its graph breaks at the call.

    Other tracers cannot break their graphs, and would record only an empty result.
    """

    @functools.wraps(method)
    def eager(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if _is_under_torch_compile():
            disabled = sys.modules["torch"].compiler.disable(method)
            return disabled(*args, **kwargs)  # type: ignore[no-any-return]
        if _is_traced():
            raise NotImplementedError("flashway: a PagedCache cannot be traced or exported")
        return method(*args, **kwargs)

    return eager
