"""The arguments of `attention` that are not masks. A list may be an array or a Python list."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .native import Array
from .pytrees import Node


class BlockSizes(NamedTuple):
    """The queries of a task and the keys that are packed at a time; 0 is automatic.

    They change speed and rounding only. `tune` finds the best.
    """

    q: int = 0
    kv: int = 0


@dataclass(frozen=True, eq=False)
class Lengths(Node):
    """Which tokens are used. Padding costs no arithmetic, and its rows of the output are 0."""

    q_begin: Array = None
    q_end: Array = None
    kv_begin: Array = None
    kv_end: Array = None
    is_packed: bool = False
    _static = ("is_packed",)

    @staticmethod
    def padded(q: Array = None, kv: Array = None) -> "Lengths":
        """Row b uses its first `q[b]` queries and `kv[b]` keys. None means all."""
        return Lengths(q_end=q, kv_end=kv)

    @staticmethod
    def ranges(
        q_begin: Array = None, q_end: Array = None, kv_begin: Array = None, kv_end: Array = None
    ) -> "Lengths":
        """Row b uses the tokens from `begin[b]` up to `end[b]`. None means 0, or the end."""
        return Lengths(q_begin, q_end, kv_begin, kv_end)

    @staticmethod
    def packed(q_starts: Array, kv_starts: Array) -> "Lengths":
        """Sequence s is the tokens from `starts[s]` up to `starts[s + 1]`, in a batch of 1."""
        return Lengths(q_begin=q_starts, kv_begin=kv_starts, is_packed=True)


@dataclass(frozen=True, eq=False)
class Positions(Node):
    """Where each sequence's first query and first key are: one number, or one for each sequence."""

    kind: Literal["offset", "bottom_right"]
    q: Array = 0
    kv: Array = 0
    _static = ("kind",)

    @staticmethod
    def top_left() -> "Positions":
        """The first query lines up with the first key."""
        return Positions("offset")

    @staticmethod
    def bottom_right(kv: Array = 0) -> "Positions":
        """The last query lines up with the last key, as in decoding. The first key is at `kv`."""
        return Positions("bottom_right", 0, kv)

    @staticmethod
    def offset(q: Array, kv: Array = 0) -> "Positions":
        """The first query is at position `q`, and the first key at `kv`."""
        return Positions("offset", q, kv)


@dataclass(frozen=True, eq=False, kw_only=True)
class Bias(Node):
    """A bias by distance, which needs no memory for each pair. Any other is a bare array."""

    table: Array
    before: int
    _static = ("before",)

    @staticmethod
    def relative(table: Array, before: int) -> "Bias":
        """A pair gets `table[..., clip(key position - query position + before, 0, n - 1)]`.

        The table broadcasts to [batch, heads, 1, n], and has a gradient.
        """
        return Bias(table=table, before=before)


@dataclass(frozen=True, eq=False)
class Sinks(Node):
    """Extra logits in the softmax's denominator, with no value. Not scaled and not capped."""

    logits: Array
    is_per_head: bool
    _static = ("is_per_head",)

    @staticmethod
    def per_head(logits: Array) -> "Sinks":
        """`logits` is [heads] or [heads, n]."""
        return Sinks(logits, True)

    @staticmethod
    def shared(logits: Array) -> "Sinks":
        """`logits` is [n], the same for every head."""
        return Sinks(logits, False)


@dataclass(frozen=True, eq=False)
class Pages(Node):
    """Makes the batch axis of K and V a pool of pages. Forward only.

    `table` is [sequences, pages per row], and may have spare rows.
    """

    table: Array
