"""A call as every framework can carry it: some integers, three reals and a list of arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .arguments import Lengths, Positions
from .codes import PerRow
from .native import Array, type_name
from .pytrees import Node

_ELEMENTS = ("float32", "bfloat16", "float16")
_NO_ARRAYS = (str, bytes, type, dict, set, Node, np.ma.MaskedArray)


class Frontend(Protocol):
    """What serialising needs from a framework."""

    @property
    def SHARDS(self) -> bool:  # noqa: N802  The frontends are modules, and this is a constant.
        """Whether the call may be run in parts."""

    def settings(self) -> Hashable:
        """The state of the framework that a plan may depend on; None if no plan may be kept."""

    def asarray(self, name: str, value: Any) -> Array: ...
    def arange(self, count: int) -> Array: ...
    def seed_words(self, seed: Any) -> Array:
        """One integer, or the two words of a key. `seed` may be None."""

    def float32_precision(self) -> str:
        """The `precision` that the framework's settings ask of matmuls in float32."""

    def is_integer(self, value: Any) -> bool: ...
    def autocast(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]: ...


class RunningFrontend(Frontend, Protocol):
    """A frontend that also runs calls, with the framework's derivatives."""

    def forward_for(self, call: "SerialisedCall", return_lse: bool) -> Callable[..., Any]:
        """From the call's arrays to the output and `lse`, which is valid only if asked for."""

    def result_of(self, step: int, call: "SerialisedCall", shape: tuple[int, ...]) -> Array:
        """Runs `Step.WEIGHTS`, `TOP_KEYS` or `KEY_SCORES`."""


class EagerFrontend(Frontend, Protocol):
    """A frontend whose arrays have values, which the native library can fill."""

    def allocator(
        self, like: Array, shape: tuple[int, ...], in_float32: bool
    ) -> Callable[..., Any]:
        """A function that makes such an array, and takes one with the layout of `like`."""


class CachedSequences(NamedTuple):
    """The lengths of the sequences that a call on a PagedCache names, and their query counts."""

    lengths: Sequence[int]
    counts: Sequence[int]
    """Empty if they are left out."""


def described(value: object) -> str:
    """For an error message about a value of the wrong kind."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if value is None or isinstance(value, str | bool | float):
        return repr(value)
    return f"a {type(value).__name__}"


class SerialisedCall:
    """`code`, `reals` and `arrays` are the call. The first arrays are those that have gradients.

    The methods check an argument and append it. codes.py has the format.
    """

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.code: list[int] = []
        self.reals = [0.0, 0.0, 0.0]
        self.arrays: list[Array] = []
        self.axes: list[str] = []
        """For each array, a letter for each axis: b(atch), h(eads), k (KV heads) or a dot."""
        self.heads_stay_whole = False
        self.follows_setting = False
        """Whether the precision is left to the framework's setting for float32."""
        self.batch = self.heads = self.kv_heads = self.queries = 0
        self.keys: int | None = 0
        """None if it depends on the lengths."""
        self.lengths: Lengths | None = None
        self.positions: Positions | None = None
        self.cached: CachedSequences | None = None

    def field(self, field: int, value: int = 1) -> None:
        self.code += (field, value)

    def number(self, name: str, value: Any) -> None:
        if isinstance(value, bool) or not self.frontend.is_integer(value):
            raise TypeError(f"flashway: {name} is {described(value)}; expected an integer")
        self.code.append(value)

    def choice(self, name: str, value: str, choices: dict[str, int]) -> None:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(f"flashway: {name} is {value!r}; expected one of {tuple(choices)}")
        self.code.append(choices[value])

    def asarray(self, name: str, value: Any) -> Array:
        if value is None or isinstance(value, _NO_ARRAYS) or callable(value):
            raise TypeError(f"flashway: {name} is {described(value)}; expected a plain array")
        return self.frontend.asarray(name, value)

    def array(self, name: str, value: Any, axes: str, least_rank: int = 0) -> Array:
        """As in broadcasting, an array with fewer axes has the last ones."""
        array = self.asarray(name, value)
        if not least_rank <= array.ndim <= len(axes):
            ranks = len(axes) if least_rank == len(axes) else f"{least_rank} to {len(axes)}"
            raise ValueError(
                f"flashway: {name} has shape {tuple(array.shape)}; expected {ranks} axes"
            )
        self.arrays.append(array)
        self.axes.append(axes[len(axes) - array.ndim :])
        return array

    def integers(
        self, name: str, value: Any, axes: str, least_rank: int = 0, or_bools: bool = False
    ) -> Array:
        array = self.array(name, value, axes, least_rank)
        kinds = ("int", "uint", "bool") if or_bools else ("int", "uint")
        if not type_name(array.dtype).startswith(kinds) and 0 not in array.shape:
            expected = "integers or bools" if or_bools else "integers"
            raise TypeError(f"flashway: {name} has the type {array.dtype}; expected {expected}")
        return array

    def numbers(self, name: str, value: Any, axes: str, least_rank: int = 0) -> Array:
        array = self.array(name, value, axes, least_rank)
        if not type_name(array.dtype).startswith(("float", "bfloat", "int", "uint")):
            raise TypeError(f"flashway: {name} has the type {array.dtype}; expected real numbers")
        return array

    def tensor(self, name: str, value: Any, axes: str, least_rank: int) -> Array:
        array = self.array(name, value, axes, least_rank)
        if type_name(array.dtype) not in _ELEMENTS:
            raise TypeError(
                f"flashway: {name} has the type {array.dtype}; expected one of {_ELEMENTS}"
            )
        return array

    def per_row_array(self, name: str, value: Any) -> None:
        is_list = self.integers(name, value, self.sequence_axis).ndim == 1
        self.code.append(PerRow.LIST if is_list else PerRow.SCALAR_ARRAY)

    @property
    def sequence_axis(self) -> str:
        return "." if self.lengths is not None and self.lengths.is_packed else "b"
