"""A tensor that is only made if something reads it.

Some models accept any attention's name and then do their own, or edit their mask or their keys.
They get what they expect. The rest hand the tensor over untouched, and flashway takes its source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._private import NO_TORCH_FUNCTION, is_compiler_asking, tensor_without_storage, tree_map_only

# These methods reach a tensor's memory without an operator, so no dispatch sees them.
_OF_MEMORY = """
    __array__ __deepcopy__ __dlpack__ __reduce_ex__ __repr__ apply_ as_subclass const_data_ptr
    data_ptr is_set_to is_shared map2_ map_ numpy share_memory_ storage tolist untyped_storage
"""
_OF_FORM = [getattr(Tensor, x).__get__ for x in ("dtype", "ndim", "requires_grad", "shape")]
_OF_FORM += [Tensor.dim, Tensor.is_floating_point, Tensor.size]


@dataclass
class Recipe:
    source: Any
    make: Callable[[], Tensor]
    """Gives a contiguous tensor, as a LazyTensor says that it is one."""
    made: Tensor | None = None


class Lazy(Tensor):
    recipe: Recipe
    __dlpack_c_exchange_api__ = None  # Readers then ask `__dlpack__`.


class LazyTensor(Lazy):
    """For eager code, where even an operator that is called from C++ makes it."""

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, shape: Any, dtype: torch.dtype, recipe: Recipe) -> "LazyTensor":
        tensor: LazyTensor = tensor_without_storage(cls, shape, dtype)
        object.__setattr__(tensor, "recipe", recipe)  # The method below is slower.
        return tensor

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:  # As checkpointing does.
            return cls(args[0].shape, args[0].dtype, args[0].recipe)
        result = _on_plain_tensors(function, args, kwargs)
        if torch.Tag.inplace_view in function.tags and isinstance(args[0], cls):
            args[0].data = result
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            plain(self).data = value = plain(value)
        super().__setattr__(name, value)


class TracedTensor(Lazy):
    """For torch.compile, which follows `__torch_function__` but not `__torch_dispatch__`."""

    @staticmethod
    def of(shape: Any, dtype: torch.dtype, recipe: Recipe) -> Tensor:
        # On meta, code that gets past `__torch_function__` finds no values, and so no wrong ones.
        tensor = torch.empty(shape, dtype=dtype, device="meta").as_subclass(TracedTensor)
        tensor.recipe = recipe
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_examined = not torch.compiler.is_dynamo_compiling() and is_compiler_asking()
        if is_examined or (function in _OF_FORM and args[0].recipe.made is None):
            return super().__torch_function__(function, types, args, kwargs)
        if function == Tensor.device.__get__:
            return torch.device("cpu")
        return _on_plain_tensors(function, args, kwargs)


def source_of(tensor: Tensor | None) -> Any:
    """None for a plain tensor, and for one that was made, and so may have been edited."""
    return tensor.recipe.source if isinstance(tensor, Lazy) and tensor.recipe.made is None else None


def origin_of(tensor: Tensor | None) -> Any:
    """The source of a lazy tensor, even if it was made since."""
    return tensor.recipe.source if isinstance(tensor, Lazy) else None


def plain(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Lazy):
        return tensor
    if tensor.recipe.made is None:
        tensor.recipe.made = tensor.recipe.make()
    return tensor.recipe.made


def _on_plain_tensors(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(Lazy, plain, (args, kwargs or {}))
    return function(*args, **kwargs)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(plain(tensor), name)(*args, **kwargs)


for _name in _OF_MEMORY.split():
    setattr(LazyTensor, _name, _forwarded(_name))
