"""A tensor that is only made if something reads it.

Some models accept any attention's name and then do their own, or edit their mask or their keys.
They get what they expect. The rest hand the tensor over untouched, and flashway takes its source.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._private import NO_TORCH_FUNCTION, tensor_without_storage, tree_map_only


@dataclass
class Recipe:
    source: Any
    make: Callable[[], Tensor]
    made: Tensor | None = None


class LazyTensor(Tensor):
    recipe: Recipe
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, shape: Any, dtype: torch.dtype, recipe: Recipe) -> "LazyTensor":
        tensor: LazyTensor = tensor_without_storage(cls, shape, dtype)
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


def origin_of(tensor: Tensor | None) -> Any:
    """The source of a lazy tensor, even if it was made since."""
    return tensor.recipe.source if isinstance(tensor, LazyTensor) else None


def plain(tensor: Tensor) -> Tensor:
    return tensor.made() if isinstance(tensor, LazyTensor) else tensor
