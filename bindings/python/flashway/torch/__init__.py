"""PyTorch's own attention call on flashway, and a switch for unedited models.

Importing this module also registers the operators, which loading an exported program needs.
"""

from .._core.requirements import require

require("torch")

from .._core.switch import Activation, Switch
from . import _delta_rule, _kv_cache_update  # noqa: F401  They register operators.
from ._override import count_calls_with_weights, override
from ._sdpa import scaled_dot_product_attention

__all__ = ["activate", "deactivate", "scaled_dot_product_attention"]

_switch = Switch(override, count_calls_with_weights, framework="torch")


def activate() -> Activation:
    """Puts PyTorch's attention on flashway for CPU tensors, in every thread.

    It is also a context manager. What flashway cannot serve, such as float64, goes back to PyTorch,
    and `flashway.stats()` counts it.
    """
    return _switch.turn_on()


def deactivate() -> None:
    """Gives PyTorch its own attention back."""
    _switch.turn_off()
