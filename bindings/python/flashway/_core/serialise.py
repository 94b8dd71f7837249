"""Writes a call as every framework can carry it: some integers, three reals and a list of arrays.

native/request.h reads them in the same order. It also checks what needs the arrays' values.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Protocol

from .arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from .masks import Mask, as_mask
from .native import BIAS, SINKS, Array, K, Q, V, type_name
from .positions import CachedSequences

# The places of the first flags in the code.
HEADS_FIRST, FLOAT_OUT, _HAS_BIAS, _HAS_SINKS = range(4)
_PAIR_AXES = ("batch", "heads", "queries", "keys")
_ELEMENTS = ("float32", "bfloat16", "float16")


class Frontend(Protocol):
    """What differs between the frameworks."""

    SHARDS: bool
    """Whether the call may be run in parts."""

    def asarray(self, name: str, value: Any) -> Array: ...
    def arange(self, count: int) -> Array: ...
    def seed_words(self, seed: Any) -> Array:
        """One integer, or the two words of a key. `seed` may be None."""

    def is_integer(self, value: Any) -> bool: ...
    def autocast(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]: ...


class SerialisedCall:
    """`code`, `reals` and `arrays` are the call. The first arrays are those that have gradients."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.code: list[int] = []
        self.reals = [0.0, 0.0, 0.0]
        self.arrays: list[Array] = []
        self.axes: list[str] = []
        """For each array, a letter for each axis: b(atch), h(eads), k (KV heads) or a dot."""
        self.heads_stay_whole = False
        self.batch = self.heads = self.kv_heads = self.queries = 0
        self.keys: int | None = 0
        """None if it depends on the lengths."""
        self.lengths: Lengths | None = None
        self.positions: Positions | None = None
        self.cached: CachedSequences | None = None

    def number(self, name: str, value: Any) -> None:
        if not self.frontend.is_integer(value):
            raise TypeError(f"flashway: {name} is {value!r}; expected an integer")
        self.code.append(value)

    def choice(self, name: str, value: str, choices: tuple[str, ...]) -> None:
        if value not in choices:
            raise ValueError(f"flashway: {name} is {value!r}; expected one of {choices}")
        self.code.append(choices.index(value))

    def flag(self, value: bool) -> bool:
        self.code.append(1 if value else 0)
        return value

    def array(self, name: str, value: Any, axes: str, least_rank: int = 0) -> Array:
        """As in broadcasting, an array with fewer axes has the last ones."""
        array = self.frontend.asarray(name, value)
        if not least_rank <= array.ndim <= len(axes):
            ranks = len(axes) if least_rank == len(axes) else f"{least_rank} to {len(axes)}"
            raise ValueError(
                f"flashway: {name} has shape {tuple(array.shape)}; expected {ranks} axes"
            )
        self.arrays.append(array)
        self.axes.append(axes[len(axes) - array.ndim :])
        return array

    def integers(self, name: str, value: Any, axes: str, least_rank: int = 0) -> Array:
        array = self.array(name, value, axes, least_rank)
        if not type_name(array.dtype).startswith(("int", "uint", "bool")) and 0 not in array.shape:
            raise TypeError(
                f"flashway: {name} has the type {array.dtype}; expected integers or bools"
            )
        return array

    def tensor(self, name: str, value: Any, axes: str, least_rank: int) -> Array:
        array = self.array(name, value, axes, least_rank)
        if type_name(array.dtype) not in _ELEMENTS:
            raise TypeError(
                f"flashway: {name} has the type {array.dtype}; expected one of {_ELEMENTS}"
            )
        return array

    def optional_list(self, name: str, values: Any, axis: str) -> None:
        if self.flag(values is not None):
            self.integers(name, values, axis, least_rank=1)

    def per_row(self, name: str, value: Any) -> None:
        if self.frontend.is_integer(value):
            self.code += (0, value)
        else:
            self.code.append(1 + self.integers(name, value, self.sequence_axis).ndim)

    @property
    def sequence_axis(self) -> str:
        return "." if self.lengths is not None and self.lengths.is_packed else "b"


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"flashway: {name} is a {type(value).__name__}; expected a {kind.__name__}")


def _real(name: str, value: Any) -> float:
    if not isinstance(value, float | Integral | Real):
        raise TypeError(f"flashway: {name} is a {type(value).__name__}; expected a constant number")
    return float(value)


def serialise(
    frontend: Frontend,
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: Bias | Array = None,
    bias_order: str = "after_cap",
    alibi_slopes: Array = None,
    sinks: Sinks | Array = None,
    dropout: float = 0.0,
    seed: Any = None,
    lengths: Lengths | None = None,
    positions: Positions | str | None = None,
    pages: Pages | Array = None,
    precision: str = "tensor",
    blocks: BlockSizes | None = None,
    backward_blocks: BlockSizes | None = None,
    float_out: bool = False,
    shared_dropout: bool = False,
    cached: CachedSequences | None = None,
) -> SerialisedCall:
    """Takes the arguments of `attention`. With `shared_dropout`, all rows and heads draw alike."""
    call = SerialisedCall(frontend)
    _check_kind("lengths", lengths, Lengths)
    call.lengths = lengths
    call.choice("layout", layout, ("bshd", "bhsd"))
    call.flag(float_out)
    _write_tensors(call, *frontend.autocast(q, k, v), paged=pages is not None)
    if cached is not None:
        call.cached, call.keys = cached, max(cached.lengths, default=0)
    if isinstance(bias, Bias):
        call.code.append(2)
        call.tensor("the table of a relative bias", bias.table, "bh..", 1)
    elif call.flag(bias is not None):
        call.tensor("the bias", bias, "bh..", 0)
    if call.flag(sinks is not None):
        _write_sinks(call, sinks if isinstance(sinks, Sinks) else Sinks.per_head(sinks))
    if isinstance(bias, Bias):
        call.number("`before`, of a relative bias,", bias.before)

    if call.flag(scale is not None):
        call.reals[0] = _real("scale", scale)
    if soft_cap is not None:
        call.reals[1] = _real("soft_cap", soft_cap)
    call.choice("bias_order", bias_order, ("after_cap", "before_cap", "before_scale"))
    call.choice("precision", precision, ("tensor", "bf16", "int8"))
    _write_blocks(call, "blocks", blocks)
    _write_blocks(call, "backward_blocks", blocks if backward_blocks is None else backward_blocks)
    if call.flag(alibi_slopes is not None):
        slopes = call.array("alibi_slopes", alibi_slopes, call.sequence_axis + "h", 1)
        _check_heads(call, "alibi_slopes", slopes, -1)
    _write_dropout(call, _real("dropout", dropout), seed, shared_dropout)

    _write_lengths(call, lengths)
    _write_pages(call, pages.table if isinstance(pages, Pages) else pages)
    _write_positions(call, positions)
    as_mask(mask)._write(call)
    return call


def _write_tensors(call: SerialisedCall, q: Array, k: Array, v: Array, paged: bool) -> None:
    q_axes, seq = ("bh..", 2) if call.code[HEADS_FIRST] else ("b.h.", 1)
    kv_axes = ("." if paged else "b") + q_axes[1:].replace("h", "k")
    q = call.tensor("q", q, q_axes, 4)
    k = call.tensor("k", k, kv_axes, 4)
    v = call.tensor("v", v, kv_axes, 4)
    if k.dtype != v.dtype or (q.dtype != k.dtype and type_name(q.dtype) != "float32"):
        raise TypeError(
            f"flashway: q, k and v have the types {q.dtype}, {k.dtype} and {v.dtype}; "
            "expected one type, or a float32 q with a 16-bit cache"
        )
    call.batch, call.queries, call.heads = q.shape[0], q.shape[seq], q.shape[3 - seq]
    call.keys, call.kv_heads = k.shape[seq], k.shape[3 - seq]


def _check_heads(call: SerialisedCall, name: str, array: Array, axis: int) -> None:
    if array.shape[axis] != call.heads:
        raise ValueError(
            f"flashway: {name} has shape {tuple(array.shape)}; "
            f"expected {call.heads} heads along axis {axis}"
        )


def _write_sinks(call: SerialisedCall, sinks: Sinks) -> None:
    logits = call.frontend.asarray("sinks", sinks.logits)
    if call.flag(sinks.is_per_head):
        _check_heads(
            call, "sinks", call.array("sinks", logits, "h." if logits.ndim > 1 else "h", 1), 0
        )
    else:
        call.array("shared sinks", logits, ".")


def _write_blocks(call: SerialisedCall, name: str, blocks: BlockSizes | None) -> None:
    _check_kind(name, blocks, BlockSizes)
    for size in (0, 0) if blocks is None else blocks:
        call.number(f"a size in {name}", size)
        if size < 0:
            raise ValueError(f"flashway: a size in {name} is {size}; expected 0 or more")


def _write_dropout(call: SerialisedCall, rate: float, seed: Any, shared: bool) -> None:
    call.reals[2] = rate
    frontend = call.frontend
    if call.flag(rate > 0):
        if isinstance(seed, Integral) and not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"flashway: seed is {seed}; expected 64 bits at most")
        words = call.integers("seed", frontend.seed_words(seed), ".")
        if words.ndim == 1 and not 1 <= words.shape[0] <= 2:
            raise ValueError(f"flashway: seed has {words.shape[0]} values; expected one, or a key")
    # The numbers of the sequences and the heads, which a shard could not tell from its own.
    numbered = rate > 0 and (shared or frontend.SHARDS)
    for axis, count in ((call.sequence_axis, call.batch), ("h", call.heads)):
        if call.flag(numbered and axis != "."):
            call.array("numbers", frontend.arange(count) * (0 if shared else 1), axis)


def _write_lengths(call: SerialisedCall, lengths: Lengths | None) -> None:
    if lengths is None:
        call.code += (0, 0, 0, 0, 0)
        return
    for name in ("q_begin", "q_end", "kv_begin", "kv_end"):
        call.optional_list(f"{name} of Lengths", getattr(lengths, name), call.sequence_axis)
    if call.flag(lengths.is_packed) and not (lengths.q_end is None and lengths.kv_end is None):
        raise ValueError("flashway: packed Lengths were given ends; expected only beginnings")


def _write_pages(call: SerialisedCall, table: Array) -> None:
    if not call.flag(table is not None):
        call.code.append(0)
        return
    per_row = call.integers("the page table", table, call.sequence_axis + ".", 2).shape[1]
    call.code.append(per_row)
    call.keys = call.keys * per_row if call.sequence_axis == "b" else None


def _write_positions(call: SerialisedCall, positions: Positions | str | None) -> None:
    if positions is None:
        call.code.append(0)
        return
    if isinstance(positions, str):
        if positions not in ("top_left", "bottom_right"):
            raise ValueError(
                f"flashway: positions is {positions!r}; "
                'expected "top_left", "bottom_right" or Positions'
            )
        positions = Positions("offset" if positions == "top_left" else "bottom_right")
    _check_kind("positions", positions, Positions)
    call.positions = positions
    call.code.append({"offset": 1, "bottom_right": 2}[positions.kind])
    call.per_row("the query offset of Positions", positions.q)
    call.per_row("the key offset of Positions", positions.kv)


def result_shapes(code: Any, q: Array, v: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the output and of `lse`."""
    batch, second, third, _ = q.shape
    rows = (batch, second, third) if code[HEADS_FIRST] else (batch, third, second)
    return (batch, second, third, v.shape[3]), rows


def weights_shape(call: SerialisedCall, sum_over: str | Sequence[str]) -> tuple[int, ...]:
    """[batch, heads, queries, keys], with 1 for each axis that is summed."""
    summed = (sum_over,) if isinstance(sum_over, str) else tuple(sum_over)
    if any(axis not in _PAIR_AXES for axis in summed):
        raise ValueError(f"flashway: sum_over is {sum_over!r}; expected some of {_PAIR_AXES}")
    if call.keys is None:
        raise NotImplementedError("flashway: weights cannot go with packed lengths and pages")
    sizes = (call.batch, call.heads, call.queries, call.keys)
    return tuple(1 if axis in summed else n for axis, n in zip(_PAIR_AXES, sizes, strict=True))


def write_lse(call: SerialisedCall, lse: Array) -> None:
    rows = (call.batch, call.heads, call.queries)
    if tuple(call.array("lse", lse, "bh.", 3).shape) != rows:
        raise ValueError(f"flashway: lse has shape {tuple(lse.shape)}; expected {rows}")


def gradient_bits(code: Any) -> list[int]:
    """For each of the first arrays, the bit that asks for its gradient."""
    return [Q, K, V] + ([BIAS] if code[_HAS_BIAS] else []) + ([SINKS] if code[_HAS_SINKS] else [])
