"""Puts unedited Keras and KerasHub models on flashway, on the JAX and PyTorch back ends.

Keras has no public hook for attention. So the switch replaces a few private functions, after
checking that they still take what they are known to.
"""

from .._core.requirements import require

require("keras")

import keras

from .._core.switch import Activation, Switch, Undo
from ._private import replace_attention

__all__ = ["activate", "deactivate"]


def _replace() -> Undo:
    name = keras.backend.backend()
    if name == "jax":
        from . import _on_jax

        return replace_attention(_on_jax)
    if name == "torch":
        from . import _on_torch

        return replace_attention(_on_torch)
    raise NotImplementedError(f"flashway: Keras runs on {name}; expected jax or torch")


_switch = Switch(_replace, framework="keras")


def activate() -> Activation:
    """Puts Keras's attention layers, `ops.dot_product_attention` and KerasHub's models on flashway.

    It is also a context manager. What flashway cannot do, such as returning the scores, goes back
    to Keras, and `flashway.stats()` counts it. On JAX, a switch makes all functions compile again.
    """
    return _switch.turn_on()


def deactivate() -> None:
    """Gives Keras its own attention back."""
    _switch.turn_off()
