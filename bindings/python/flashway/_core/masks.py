"""Masks. Below, p is a query's position and j is a key's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .arguments import BlockSizes
from .block_mask import is_block_mask, square_grid
from .call import SerialisedCall, described
from .codes import DensePolicy, MaskCode, PaddingId, PerRow, by_name
from .native import Array
from .positions import token_places
from .pytrees import Node

_PADDING_IDS = by_name(PaddingId)
_DENSE_POLICIES = by_name(DensePolicy)
_UNBOUNDED = 2**63 - 1


class Mask(Node, abstract=True):
    """Says which keys each query sees. Combine masks, and bool arrays, with `&`, `|` and `~`."""

    __array_ufunc__ = None  # So that `array & mask` comes here.

    def _write(self, call: SerialisedCall) -> None:
        raise NotImplementedError("flashway: for a mask of your own, use Predicate or DenseMask")

    def __and__(self, other: "Mask | Array") -> "Mask":
        return Operator(MaskCode.BOTH, (self, as_mask(other)))

    def __or__(self, other: "Mask | Array") -> "Mask":
        return Operator(MaskCode.EITHER, (self, as_mask(other)))

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> "Mask":
        return Operator(MaskCode.COMPLEMENT, (self,))

    def __bool__(self) -> bool:
        raise TypeError("flashway: combine masks with &, | and ~, not with and, or and not")


def as_mask(mask: Mask | Array) -> Mask:
    if mask is None:
        return Full()
    if isinstance(mask, Mask):
        return mask
    if isinstance(mask, type) and issubclass(mask, Mask):
        raise TypeError(
            f"flashway: the mask is {described(mask)}; call it, as in flashway.{mask.__name__}()"
        )
    if isinstance(mask, str | bool | type) or callable(mask):
        raise TypeError(
            f"flashway: the mask is {described(mask)}; expected an array of bools, or a mask such "
            "as flashway.Causal() or flashway.Predicate(function)"
        )
    return _FlexBlockMask(mask) if is_block_mask(mask) else DenseMask(mask)


@dataclass(frozen=True, eq=False)
class Full(Mask):
    """Every pair is visible."""

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.FULL)


@dataclass(frozen=True, eq=False)
class Causal(Mask):
    """j <= p."""

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.CAUSAL)


@dataclass(frozen=True, eq=False)
class Window(Mask):
    """p - left <= j <= p + right. A side that is None is unbounded."""

    left: int | None = None
    right: int | None = None
    _static = ("left", "right")

    @staticmethod
    def causal(keys: int) -> "Window":
        """The last `keys` keys, the query's own included."""
        if isinstance(keys, bool) or keys is None:
            raise TypeError(f"flashway: Window.causal was given {keys}; expected an integer")
        if keys < 1:
            raise ValueError(f"flashway: Window.causal was given {keys} keys; expected 1 or more")
        return Window(keys - 1, 0)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.WINDOW)
        for side in (self.left, self.right):
            call.number("a side of Window", _UNBOUNDED if side is None else side)


@dataclass(frozen=True, eq=False)
class Chunked(Mask):
    """p // size == j // size."""

    size: int
    _static = ("size",)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.CHUNKED)
        call.number("the size of Chunked", self.size)


@dataclass(frozen=True, eq=False)
class Prefix(Mask):
    """j < length, with one length or one for each sequence."""

    length: Array

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.PREFIX)
        if call.frontend.is_integer(self.length):
            call.code.append(PerRow.CONSTANT)
            call.number("the length of Prefix", self.length)
        else:
            call.per_row_array("the length of Prefix", self.length)


@dataclass(frozen=True, eq=False)
class Segments(Mask):
    """A query sees the keys that have its id, unless that id is padding.

    The ids are [batch, seq] or [seq], in any order. The keys' are the queries' unless given.
    """

    q: Array
    kv: Array = None
    padding: Literal["negative", "zero", "none"] = "negative"
    _static = ("padding",)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.SEGMENTS)
        call.choice("the padding of Segments", self.padding, _PADDING_IDS)
        kv = self.q if self.kv is None else self.kv
        for side, given, tokens in (("q", self.q, call.queries), ("kv", kv, call.keys)):
            ids = call.integers(f"the {side} of Segments", given, "b.", 1, or_bools=True)
            if tokens is not None and ids.shape[-1] != tokens:
                raise ValueError(
                    f"flashway: the {side} of Segments has shape {tuple(ids.shape)}; "
                    f"expected {tokens} ids along its last axis"
                )


@dataclass(frozen=True, eq=False)
class DenseMask(Mask):
    """A pair is visible where an array of bools or integers is nonzero.

    The array broadcasts to [batch, heads, queries, keys], in either layout. Each call reads it
    into segment ids if they give it exactly, and otherwise into bits. `policy` can insist on one.
    """

    visible: Array
    policy: Literal["prefer_segments", "require_segments", "keep_dense"] = "prefer_segments"
    _static = ("policy",)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.DENSE)
        call.choice("the policy of DenseMask", self.policy, _DENSE_POLICIES)
        call.integers("a dense mask (a float one is a bias)", self.visible, "bh..", or_bools=True)


@dataclass(frozen=True, eq=False)
class BlockSparse(Mask):
    """Each block of `size.q` queries sees the blocks of `size.kv` keys that are in its list.

    `lists` broadcasts to [batch, heads, query blocks, n], and its heads may be any divisor of the
    call's. A list has any order, and -1 for an unused place. Blocks count along the seq axes.
    Bools in its place are a map of the visible blocks, [batch, heads, query blocks, key blocks].
    """

    lists: Array
    size: BlockSizes | tuple[int, int]
    _static = ("size",)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.BLOCK_SPARSE)
        if not isinstance(self.size, Sequence) or len(self.size) != 2:
            raise TypeError(
                f"flashway: the size of BlockSparse is {self.size!r}; expected (queries, keys)"
            )
        for size in self.size:
            call.number("a size of BlockSparse", size)
        lists = call.asarray("the lists of BlockSparse", self.lists)
        heads = lists.shape[-3] if lists.ndim >= 3 else 1
        if call.frontend.SHARDS and heads not in (1, call.heads, call.kv_heads):
            call.heads_stay_whole = True
        axes = "bk.." if call.frontend.SHARDS and heads == call.kv_heads else "bh.."
        call.integers("the lists of BlockSparse", lists, axes, 1, or_bools=True)


@dataclass(frozen=True, eq=False)
class Neighborhood(Mask):
    """Positions number the cells of a row-major grid, and a query sees a window around its own.

    The grid has one to three axes. `window` and `dilation` are one number, or one for each axis.
    As in NATTEN, a window shifts at an edge, and so keeps its size.
    """

    grid: int | tuple[int, ...]
    window: int | tuple[int, ...]
    dilation: int | tuple[int, ...] = 1
    _static = ("grid", "window", "dilation")

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(MaskCode.NEIGHBORHOOD)
        rank = len(self.grid) if isinstance(self.grid, Sequence) else 1
        for name in self._static:
            given = getattr(self, name)
            sizes = given if isinstance(given, Sequence) else (given,) * rank
            for size in sizes:
                call.number(f"the {name} of Neighborhood", size)
            if not 1 <= len(sizes) == rank <= 3 or any(size < 1 for size in sizes):
                raise ValueError(
                    f"flashway: the {name} of Neighborhood is {given}; "
                    "expected a positive number for each of one to three axes"
                )
            call.code += [0] * (3 - rank)


@dataclass(frozen=True, eq=False)
class Predicate(Mask):
    """A pair is visible where `function(sequence, head, p, j)` is true.

    Each call evaluates it on integer arrays that broadcast against each other, which needs memory
    for every pair; `stored` does that once. Use operators that work element by element.
    """

    function: Callable[[Array, Array, Array, Array], Array]
    _static = ("function",)

    def _write(self, call: SerialisedCall) -> None:
        visible = self.function(*token_places(call))
        # An endless window hides nothing, but makes unequal lengths ask for positions.
        (DenseMask(visible) & Window())._write(call)


@dataclass(frozen=True, eq=False)
class PerHead(Mask):
    """A mask of its own for each query head."""

    masks: Sequence[Mask | Array]

    def _write(self, call: SerialisedCall) -> None:
        call.code += (MaskCode.PER_HEAD, len(self.masks))
        call.heads_stay_whole = True
        for mask in self.masks:
            as_mask(mask)._write(call)


@dataclass(frozen=True, eq=False)
class _FlexBlockMask(Mask):
    mask: Any
    _static = ("mask",)

    def _write(self, call: SerialisedCall) -> None:
        queries, keys = self.mask.seq_lengths
        if queries != call.queries or (call.keys is not None and keys != call.keys):
            raise ValueError(
                f"flashway: the BlockMask is for {queries} queries and {keys} keys; "
                f"expected {call.queries} and {call.keys}"
            )
        grid, squares = square_grid(self.mask, call.batch, call.heads)
        call.code += (MaskCode.SQUARE_GRID, queries, keys)
        call.integers("a BlockMask", grid, "bh..", 4)
        call.integers("a BlockMask", squares, "..", 2)


@dataclass(frozen=True, eq=False)
class Operator(Mask):
    """What `&`, `|` and `~` give."""

    code: int
    operands: tuple[Mask, ...]
    _static = ("code",)

    def _write(self, call: SerialisedCall) -> None:
        call.code.append(self.code)
        for mask in self.operands:
            mask._write(call)
