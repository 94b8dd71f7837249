"""What the `activate()` functions return."""

import math
import time
from collections.abc import Callable

from .locks import new_lock

Undo = Callable[[], None]
_on_until: dict[str | None, float] = {}


def switches_on_since(start: float) -> list[str]:
    """The frameworks whose switch has been on since this `time.perf_counter()`, however briefly."""
    return [name for name, end in _on_until.copy().items() if name and end > start]


class Switch:
    """Keeps changes to a framework in place while any of its activations lasts."""

    def __init__(self, *changes: Callable[[], Undo], framework: str | None = None) -> None:
        self._changes, self._framework = changes, framework
        self._undos: list[Undo] = []
        self._activations: set[Activation] = set()
        self._lock = new_lock()

    def turn_on(self) -> "Activation":
        activation = Activation(self)
        with self._lock:
            if not self._activations:
                self._undos = [change() for change in self._changes]
                _on_until[self._framework] = math.inf
            self._activations.add(activation)
        return activation

    def turn_off(self, activation: "Activation | None" = None) -> None:
        """Ends one activation, or all."""
        with self._lock:
            self._activations = self._activations - {activation} if activation else set()
            while self._undos and not self._activations:
                self._undos.pop()()
                _on_until[self._framework] = time.perf_counter()


class Activation:
    """As a context manager, it ends with its block. Otherwise it lasts until `deactivate()`."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._switch.turn_off(self)
