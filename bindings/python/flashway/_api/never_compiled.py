"""Keeps a method out of PyTorch's graphs, without importing PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def never_compiled(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """torch.compile cannot follow a change to native memory, so its graph breaks at the call.

    Other tracers cannot break their graphs, and would record only an empty result.
    """

    @functools.wraps(method)
    def eager(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        # It imports no adapter, as one may refuse a PyTorch that a NumPy program has beside it.
        private = sys.modules.get("flashway.torch._private")
        if private.is_under_compile() if private else "torch._dynamo" in sys.modules:
            disabled = sys.modules["torch"].compiler.disable(method)
            return disabled(*args, **kwargs)  # type: ignore[no-any-return]
        if private and private.is_recorded():
            raise NotImplementedError("flashway: a PagedCache cannot be traced or exported")
        return method(*args, **kwargs)

    return eager
