"""What the switch needs from a back end."""

from collections.abc import Callable
from typing import Any, Protocol

from .._core.masks import Mask
from .._core.native import Array


class Backend(Protocol):
    def operation(self, original: Callable[..., Array], **arguments: Any) -> Array | str:
        """The result of Keras's `dot_product_attention`, or the reason why Keras must run it."""

    def obstacle(self, q: Array, k: Array, v: Array, mask: Array) -> str | None:
        """Why `attend` cannot take these arrays, if it cannot."""

    def attend(self, q: Array, k: Array, v: Array, mask: Mask, **options: Any) -> Array:
        """Attention in which an empty row gives 0, as it does with Keras's `Softmax` layer."""

    def forget_compiled_code(self) -> None: ...
