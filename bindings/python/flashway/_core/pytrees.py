"""Makes masks and other arguments JAX pytrees, without importing JAX for those who have not."""

import sys
from dataclasses import fields
from typing import Any, ClassVar

_unregistered: list[type["Node"]] = []


class Node:
    """A dataclass whose fields are leaves, apart from those named in `_static`."""

    _static: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, abstract: bool = False) -> None:
        if not abstract:
            _unregistered.append(cls)

    def __post_init__(self) -> None:
        register_with_jax()


def register_with_jax() -> None:
    """Does nothing until JAX is imported, and then only once."""
    while _unregistered and (tree_util := sys.modules.get("jax.tree_util")):
        node: Any = _unregistered.pop()
        leaves = [field.name for field in fields(node) if field.name not in node._static]
        tree_util.register_dataclass(node, leaves, node._static)


# What torch.compiler.assume_constant_result sets: torch.compile runs it, and does not trace it.
register_with_jax._dynamo_marked_constant = True  # type: ignore[attr-defined]
