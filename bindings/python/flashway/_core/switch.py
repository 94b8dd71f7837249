"""What the `activate()` functions return."""

from collections.abc import Callable

from .locks import new_lock

Undo = Callable[[], None]


class Switch:
    """Keeps a change to a framework in place while any of its activations lasts."""

    def __init__(self, change: Callable[[], Undo]) -> None:
        self._change = change
        self._undo: Undo = lambda: None
        self._activations: set[Activation] = set()
        self._lock = new_lock()

    def turn_on(self) -> "Activation":
        activation = Activation(self)
        with self._lock:
            if not self._activations:
                self._undo = self._change()
            self._activations.add(activation)
        return activation

    def turn_off(self, activation: "Activation | None" = None) -> None:
        """Ends one activation, or all."""
        with self._lock:
            was_on = bool(self._activations)
            self._activations = self._activations - {activation} if activation else set()
            if was_on and not self._activations:
                self._undo()


class Activation:
    """As a context manager, it ends with its block. Otherwise it lasts until `deactivate()`."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self._switch.turn_off(self)
