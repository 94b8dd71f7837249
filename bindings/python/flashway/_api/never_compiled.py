"""Keeps a class's methods out of PyTorch's graphs, without importing PyTorch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def _eager(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def eager(*args: Any, **kwargs: Any) -> Any:
        # It imports no adapter, as one may refuse a PyTorch that a NumPy program has beside it.
        private = sys.modules.get("flashway.torch._private")
        if private.is_under_compile() if private else "torch._dynamo" in sys.modules:
            return sys.modules["torch"].compiler.disable(method)(*args, **kwargs)
        if private and private.is_recorded():
            raise NotImplementedError("flashway: a PagedCache cannot be traced or exported")
        return method(*args, **kwargs)

    return eager


def never_compiled(owner: _Class) -> _Class:
    """torch.compile cannot follow a change to native memory, so its graph breaks at each call.

    Other tracers cannot break their graphs, and would record only an empty result.
    """
    for name, method in list(vars(owner).items()):
        if name in ("__init__", "__copy__") or not name.startswith("_"):
            setattr(owner, name, _eager(method))
    return owner
