"""A tensor that is only made if something reads it.

Some models accept any attention's name and then do their own, or edit their mask or their keys.
They get what they expect. The rest hand the tensor over untouched, and flashway takes its source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


@dataclass
class Recipe:
    source: Any
    make: Callable[[], Tensor]
    made: Tensor | None = None


class LazyTensor(Tensor):
    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shape: Any, dtype: torch.dtype, recipe: Recipe) -> "LazyTensor":
        tensor: LazyTensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device="cpu")
        tensor.recipe = recipe
        return tensor

    def made(self) -> Tensor:
        if self.recipe.made is None:
            self.recipe.made = self.recipe.make()
        return self.recipe.made

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.aten.detach.default:  # As checkpointing does.
            return cls(args[0].shape, args[0].dtype, args[0].recipe)
        args, kwargs = tree_map_only(cls, cls.made, (args, kwargs or {}))
        return function(*args, **kwargs)


def source_of(tensor: Tensor | None) -> Any:
    """None for a plain tensor, and for one that was made, and so may have been edited."""
    return (
        tensor.recipe.source
        if isinstance(tensor, LazyTensor) and tensor.recipe.made is None
        else None
    )


def plain(tensor: Tensor) -> Tensor:
    return tensor.made() if isinstance(tensor, LazyTensor) else tensor
