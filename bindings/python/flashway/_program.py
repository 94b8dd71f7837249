"""Writes a call as every framework can carry it: some integers, three reals and a list of arrays.

native/request.h reads them in the same order. It also checks what needs the arrays' values.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Protocol

from ._arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from ._masks import Mask, as_mask
from ._native import BIAS, SINKS, Array, K, Q, V, type_name
from ._positions import CachedSequences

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


class Program:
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


def encode(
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
) -> Program:
    """Takes the arguments of `attention`. With `shared_dropout`, all rows and heads draw alike."""
    program = Program(frontend)
    _check_kind("lengths", lengths, Lengths)
    program.lengths = lengths
    program.choice("layout", layout, ("bshd", "bhsd"))
    program.flag(float_out)
    _write_tensors(program, *frontend.autocast(q, k, v), paged=pages is not None)
    if cached is not None:
        program.cached, program.keys = cached, max(cached.lengths, default=0)
    if isinstance(bias, Bias):
        program.code.append(2)
        program.tensor("the table of a relative bias", bias.table, "bh..", 1)
    elif program.flag(bias is not None):
        program.tensor("the bias", bias, "bh..", 0)
    if program.flag(sinks is not None):
        _write_sinks(program, sinks if isinstance(sinks, Sinks) else Sinks.per_head(sinks))
    if isinstance(bias, Bias):
        program.number("`before`, of a relative bias,", bias.before)

    if program.flag(scale is not None):
        program.reals[0] = _real("scale", scale)
    if soft_cap is not None:
        program.reals[1] = _real("soft_cap", soft_cap)
    program.choice("bias_order", bias_order, ("after_cap", "before_cap", "before_scale"))
    program.choice("precision", precision, ("tensor", "bf16", "int8"))
    _write_blocks(program, "blocks", blocks)
    _write_blocks(
        program, "backward_blocks", blocks if backward_blocks is None else backward_blocks
    )
    if program.flag(alibi_slopes is not None):
        slopes = program.array("alibi_slopes", alibi_slopes, program.sequence_axis + "h", 1)
        _check_heads(program, "alibi_slopes", slopes, -1)
    _write_dropout(program, _real("dropout", dropout), seed, shared_dropout)

    _write_lengths(program, lengths)
    _write_pages(program, pages.table if isinstance(pages, Pages) else pages)
    _write_positions(program, positions)
    as_mask(mask)._write(program)
    return program


def _write_tensors(program: Program, q: Array, k: Array, v: Array, paged: bool) -> None:
    q_axes, seq = ("bh..", 2) if program.code[HEADS_FIRST] else ("b.h.", 1)
    kv_axes = ("." if paged else "b") + q_axes[1:].replace("h", "k")
    q = program.tensor("q", q, q_axes, 4)
    k = program.tensor("k", k, kv_axes, 4)
    v = program.tensor("v", v, kv_axes, 4)
    if k.dtype != v.dtype or (q.dtype != k.dtype and type_name(q.dtype) != "float32"):
        raise TypeError(
            f"flashway: q, k and v have the types {q.dtype}, {k.dtype} and {v.dtype}; "
            "expected one type, or a float32 q with a 16-bit cache"
        )
    program.batch, program.queries, program.heads = q.shape[0], q.shape[seq], q.shape[3 - seq]
    program.keys, program.kv_heads = k.shape[seq], k.shape[3 - seq]


def _check_heads(program: Program, name: str, array: Array, axis: int) -> None:
    if array.shape[axis] != program.heads:
        raise ValueError(
            f"flashway: {name} has shape {tuple(array.shape)}; "
            f"expected {program.heads} heads along axis {axis}"
        )


def _write_sinks(program: Program, sinks: Sinks) -> None:
    logits = program.frontend.asarray("sinks", sinks.logits)
    if program.flag(sinks.is_per_head):
        _check_heads(
            program, "sinks", program.array("sinks", logits, "h." if logits.ndim > 1 else "h", 1), 0
        )
    else:
        program.array("shared sinks", logits, ".")


def _write_blocks(program: Program, name: str, blocks: BlockSizes | None) -> None:
    _check_kind(name, blocks, BlockSizes)
    for size in (0, 0) if blocks is None else blocks:
        program.number(f"a size in {name}", size)
        if size < 0:
            raise ValueError(f"flashway: a size in {name} is {size}; expected 0 or more")


def _write_dropout(program: Program, rate: float, seed: Any, shared: bool) -> None:
    program.reals[2] = rate
    frontend = program.frontend
    if program.flag(rate > 0):
        if isinstance(seed, Integral) and not -(2**63) <= int(seed) < 2**64:
            raise ValueError(f"flashway: seed is {seed}; expected 64 bits at most")
        words = program.integers("seed", frontend.seed_words(seed), ".")
        if words.ndim == 1 and not 1 <= words.shape[0] <= 2:
            raise ValueError(f"flashway: seed has {words.shape[0]} values; expected one, or a key")
    # The numbers of the sequences and the heads, which a shard could not tell from its own.
    numbered = rate > 0 and (shared or frontend.SHARDS)
    for axis, count in ((program.sequence_axis, program.batch), ("h", program.heads)):
        if program.flag(numbered and axis != "."):
            program.array("numbers", frontend.arange(count) * (0 if shared else 1), axis)


def _write_lengths(program: Program, lengths: Lengths | None) -> None:
    if lengths is None:
        program.code += (0, 0, 0, 0, 0)
        return
    for name in ("q_begin", "q_end", "kv_begin", "kv_end"):
        program.optional_list(f"{name} of Lengths", getattr(lengths, name), program.sequence_axis)
    if program.flag(lengths.is_packed) and not (lengths.q_end is None and lengths.kv_end is None):
        raise ValueError("flashway: packed Lengths were given ends; expected only beginnings")


def _write_pages(program: Program, table: Array) -> None:
    if not program.flag(table is not None):
        program.code.append(0)
        return
    per_row = program.integers("the page table", table, program.sequence_axis + ".", 2).shape[1]
    program.code.append(per_row)
    program.keys = program.keys * per_row if program.sequence_axis == "b" else None


def _write_positions(program: Program, positions: Positions | str | None) -> None:
    if positions is None:
        program.code.append(0)
        return
    if isinstance(positions, str):
        if positions not in ("top_left", "bottom_right"):
            raise ValueError(
                f"flashway: positions is {positions!r}; "
                'expected "top_left", "bottom_right" or Positions'
            )
        positions = Positions("offset" if positions == "top_left" else "bottom_right")
    _check_kind("positions", positions, Positions)
    program.positions = positions
    program.code.append({"offset": 1, "bottom_right": 2}[positions.kind])
    program.per_row("the query offset of Positions", positions.q)
    program.per_row("the key offset of Positions", positions.kv)


def result_shapes(code: Any, q: Array, v: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the output and of `lse`."""
    batch, second, third, _ = q.shape
    rows = (batch, second, third) if code[HEADS_FIRST] else (batch, third, second)
    return (batch, second, third, v.shape[3]), rows


def weights_shape(program: Program, sum_over: str | Sequence[str]) -> tuple[int, ...]:
    """[batch, heads, queries, keys], with 1 for each axis that is summed."""
    summed = (sum_over,) if isinstance(sum_over, str) else tuple(sum_over)
    if any(axis not in _PAIR_AXES for axis in summed):
        raise ValueError(f"flashway: sum_over is {sum_over!r}; expected some of {_PAIR_AXES}")
    if program.keys is None:
        raise NotImplementedError("flashway: weights cannot go with packed lengths and pages")
    sizes = (program.batch, program.heads, program.queries, program.keys)
    return tuple(1 if axis in summed else n for axis, n in zip(_PAIR_AXES, sizes, strict=True))


def write_lse(program: Program, lse: Array) -> None:
    rows = (program.batch, program.heads, program.queries)
    if tuple(program.array("lse", lse, "bh.", 3).shape) != rows:
        raise ValueError(f"flashway: lse has shape {tuple(lse.shape)}; expected {rows}")


def gradient_bits(code: Any) -> list[int]:
    """For each of the first arrays, the bit that asks for its gradient."""
    return [Q, K, V] + ([BIAS] if code[_HAS_BIAS] else []) + ([SINKS] if code[_HAS_SINKS] else [])
