"""Checks the arguments of the calls, and serialises them. codes.py has the format.

native/request.h reads them back, and checks what needs the arrays' values.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from . import codes
from .arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from .call import CachedSequences, Frontend, SerialisedCall, described
from .codes import Field, by_name
from .masks import Mask, as_mask
from .native import Array, type_name

_PAIR_AXES = ("batch", "heads", "queries", "keys")
_BIAS_ORDERS = by_name(codes.BiasOrder)
_PRECISIONS = by_name(codes.Precision)
_POSITIONS_KINDS = by_name(codes.PositionsKind)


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
    precision: str | None = None,
    blocks: BlockSizes | None = None,
    backward_blocks: BlockSizes | None = None,
    float_out: bool = False,
    shared_dropout: bool = False,
    finite_bias_hides: bool = True,
    cached: CachedSequences | None = None,
) -> SerialisedCall:
    """Takes the arguments of `attention`, and three for the adapters.

    With `shared_dropout`, all rows and heads drop the same weights. Without `finite_bias_hides`,
    only -inf hides a pair, and a type's lowest number is added like any other, as the frameworks
    add it. `cached` stands in for the lengths of k and v.
    """
    call = _begin(frontend, lengths)
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"flashway: layout is {layout!r}; expected one of ('bshd', 'bhsd')")
    if layout == "bhsd":
        call.field(Field.HEADS_FIRST)
    if flag("float_out", float_out):
        call.field(Field.FLOAT_OUT)
    _write_tensors(call, *frontend.autocast(q, k, v), layout, paged=pages is not None)
    if cached is not None:
        call.cached, call.keys = cached, max(cached.lengths, default=0)
    if bias is not None:
        _write_bias(call, bias, finite_bias_hides)
    if sinks is not None:
        _write_sinks(call, sinks if isinstance(sinks, Sinks) else Sinks.per_head(sinks))

    if scale is not None:
        call.field(Field.SCALE)
        call.reals[0] = real("scale", scale)
    if soft_cap is not None:
        call.reals[1] = real("soft_cap", soft_cap)
    if bias_order != "after_cap":
        call.code.append(Field.BIAS_ORDER)
        call.choice("bias_order", bias_order, _BIAS_ORDERS)
    if precision is None:
        call.follows_setting = type_name(call.arrays[0].dtype) == "float32"
        precision = frontend.float32_precision() if call.follows_setting else "tensor"
    if precision != "tensor":
        call.code.append(Field.PRECISION)
        call.choice("precision", precision, _PRECISIONS)
    if blocks is not None:
        _write_blocks(call, "blocks", blocks, (Field.Q_BLOCK, Field.KV_BLOCK))
    if (of_backward := blocks if backward_blocks is None else backward_blocks) is not None:
        fields = (Field.BACKWARD_Q_BLOCK, Field.BACKWARD_KV_BLOCK)
        _write_blocks(call, "backward_blocks", of_backward, fields)
    if alibi_slopes is not None:
        call.field(Field.ALIBI_SLOPES)
        slopes = call.numbers("alibi_slopes", alibi_slopes, call.sequence_axis + "h", 1)
        _check_heads(call, "alibi_slopes", slopes, -1)
        _check_not_empty(call, "alibi_slopes", slopes)
    call.reals[2] = real("dropout", dropout)
    if call.reals[2] > 0:
        _write_seed(call, seed, shared_dropout)

    return _end(call, pages, positions, mask)


def serialise_indexer(
    frontend: Frontend,
    q: Array,
    k: Array,
    weights: Array,
    mask: Mask | Array,
    lengths: Lengths | None = None,
    positions: Positions | str | None = None,
) -> SerialisedCall:
    """The heads are summed, so a mask sees only one, and no shard may take a part of them."""
    call = _begin(frontend, lengths)
    q, k = call.tensor("q", q, "b...", 4), call.tensor("k", k, "b...", 4)
    weights = call.asarray("weights", weights)
    if tuple(weights.shape) != tuple(q.shape[:3]):
        raise ValueError(
            f"flashway: weights has shape {tuple(weights.shape)}; expected {tuple(q.shape[:3])}"
        )
    call.tensor("weights", weights[..., None], "b...", 4)
    call.batch, call.queries, call.keys = q.shape[0], q.shape[1], k.shape[1]
    call.heads = call.kv_heads = 1
    return _end(call, None, positions, mask)


def _begin(frontend: Frontend, lengths: Lengths | None) -> SerialisedCall:
    _check_kind("lengths", lengths, Lengths)
    call = SerialisedCall(frontend)
    call.code, call.lengths = [codes.Format.VERSION], lengths
    return call


def _end(call: SerialisedCall, pages: Any, positions: Any, mask: Mask | Array) -> SerialisedCall:
    if call.lengths is not None:
        _write_lengths(call, call.lengths)
    if pages is not None:
        _write_pages(call, pages.table if isinstance(pages, Pages) else pages)
    if positions is not None:
        _write_positions(call, positions)
    call.code.append(Field.MASK)
    as_mask(mask)._write(call)
    return call


def lists_shape(call: SerialisedCall, count: int) -> tuple[int, ...]:
    if isinstance(count, bool) or not call.frontend.is_integer(count):
        raise TypeError(f"flashway: count is {described(count)}; expected a constant integer")
    if count < 0:
        raise ValueError(f"flashway: count is {count}; expected 0 or more")
    return call.batch, 1, call.queries, count


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, float | Integral | Real):
        kind = "a bool" if isinstance(value, bool) else f"a {type(value).__name__}"
        raise TypeError(f"flashway: {name} is {kind}; expected a constant number")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"flashway: {name} is {described(value)}; expected True or False")
    return bool(value)


def _check_kind(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"flashway: {name} is {described(value)}; expected a flashway.{kind.__name__}"
        )


def _check_heads(call: SerialisedCall, name: str, array: Array, axis: int) -> None:
    if array.shape[axis] != call.heads:
        raise ValueError(
            f"flashway: {name} has shape {tuple(array.shape)}; "
            f"expected {call.heads} heads along axis {axis}"
        )


def _check_not_empty(call: SerialisedCall, name: str, array: Array) -> None:
    """C++ takes an empty list for one that is left out, which in Python is None."""
    if array.shape[0] == 0 and call.sequence_axis == "b" and call.batch != 0 and call.heads != 0:
        raise ValueError(
            f"flashway: {name} is empty; expected an entry for each of {call.batch} batch rows, "
            "or None"
        )


def _write_tensors(
    call: SerialisedCall, q: Array, k: Array, v: Array, layout: str, paged: bool
) -> None:
    q_axes, seq = ("bh..", 2) if layout == "bhsd" else ("b.h.", 1)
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


def _write_bias(call: SerialisedCall, bias: Bias | Array, finite_bias_hides: bool) -> None:
    if isinstance(bias, Bias):
        call.code.append(Field.RELATIVE_BIAS)
        call.number("`before`, of a relative bias,", bias.before)
        call.tensor("the table of a relative bias", bias.table, "bh..", 1)
    else:
        call.field(Field.BIAS)
        call.tensor("the bias", bias, "bh..", 0)
    if not finite_bias_hides:
        call.field(Field.FINITE_BIAS_IS_ADDED)


def _write_sinks(call: SerialisedCall, sinks: Sinks) -> None:
    logits = call.asarray("sinks", sinks.logits)
    if sinks.is_per_head:
        call.field(Field.SINKS_PER_HEAD)
        call.numbers("sinks", logits, "h." if logits.ndim > 1 else "h", 1)
        _check_heads(call, "sinks", logits, 0)
    else:
        call.field(Field.SHARED_SINKS)
        call.numbers("shared sinks", logits, ".")


def _write_blocks(
    call: SerialisedCall, name: str, blocks: BlockSizes, fields: tuple[int, int]
) -> None:
    _check_kind(name, blocks, BlockSizes)
    for field, size in zip(fields, blocks, strict=True):
        call.code.append(field)
        call.number(f"a size in {name}", size)
        if size < 0:
            raise ValueError(f"flashway: a size in {name} is {size}; expected 0 or more")


def _write_seed(call: SerialisedCall, seed: Any, shared: bool) -> None:
    if isinstance(seed, bool | float | str):
        raise TypeError(f"flashway: seed is {described(seed)}; expected an integer or a key")
    if isinstance(seed, Integral) and not -(2**63) <= int(seed) < 2**64:
        raise ValueError(f"flashway: seed is {seed}; expected 64 bits at most")
    call.field(Field.SEED)
    words = call.integers("seed", call.frontend.seed_words(seed), ".")
    if words.ndim == 1 and not 1 <= words.shape[0] <= 2:
        raise ValueError(f"flashway: seed has {words.shape[0]} values; expected one, or a key")
    if not (shared or call.frontend.SHARDS):
        return
    for field, axis, count in (
        (Field.SEQUENCE_NUMBERS, call.sequence_axis, call.batch),
        (Field.HEAD_NUMBERS, "h", call.heads),
    ):
        if axis != ".":
            call.field(field)
            call.array("numbers", call.frontend.arange(count) * (0 if shared else 1), axis)


def _write_lengths(call: SerialisedCall, lengths: Lengths) -> None:
    if lengths.is_packed and not (lengths.q_end is None and lengths.kv_end is None):
        raise ValueError("flashway: packed Lengths were given ends; expected only beginnings")
    for field, side, values in (
        (Field.Q_BEGINS, "q_begin", lengths.q_begin),
        (Field.Q_ENDS, "q_end", lengths.q_end),
        (Field.KV_BEGINS, "kv_begin", lengths.kv_begin),
        (Field.KV_ENDS, "kv_end", lengths.kv_end),
    ):
        if values is not None:
            call.field(field)
            name = f"{side} of Lengths"
            _check_not_empty(call, name, call.integers(name, values, call.sequence_axis, 1))
    if lengths.is_packed:
        call.field(Field.PACKED)


def _write_pages(call: SerialisedCall, table: Array) -> None:
    width = call.integers("the page table", table, call.sequence_axis + ".", 2).shape[1]
    call.field(Field.PAGES, width)
    call.keys = call.keys * width if call.sequence_axis == "b" else None


def _write_positions(call: SerialisedCall, positions: Positions | str) -> None:
    if isinstance(positions, str):
        if positions not in ("top_left", "bottom_right"):
            raise ValueError(
                f"flashway: positions is {positions!r}; "
                'expected "top_left", "bottom_right" or Positions'
            )
        positions = Positions("offset" if positions == "top_left" else "bottom_right")
    _check_kind("positions", positions, Positions)
    call.positions = positions
    call.code.append(Field.POSITIONS)
    call.choice("the kind of Positions", positions.kind, _POSITIONS_KINDS)
    for name, offset, constant, array in (
        ("the query offset of Positions", positions.q, Field.Q_OFFSET, Field.Q_OFFSETS),
        ("the key offset of Positions", positions.kv, Field.KV_OFFSET, Field.KV_OFFSETS),
    ):
        if call.frontend.is_integer(offset):
            call.code.append(constant)
            call.number(name, offset)
        else:
            call.code.append(array)
            call.per_row_array(name, offset)


def weights_shape(call: SerialisedCall, sum_over: str | Sequence[str]) -> tuple[int, ...]:
    """[batch, heads, queries, keys], with 1 for each axis that is summed."""
    summed = tuple(sum_over) if isinstance(sum_over, list | tuple | set) else (sum_over,)
    if any(axis not in _PAIR_AXES for axis in summed):
        raise ValueError(f"flashway: sum_over is {sum_over!r}; expected some of {_PAIR_AXES}")
    if call.keys is None:
        raise NotImplementedError("flashway: weights cannot go with packed lengths and pages")
    sizes = (call.batch, call.heads, call.queries, call.keys)
    return tuple(1 if axis in summed else n for axis, n in zip(_PAIR_AXES, sizes, strict=True))


def write_lse(call: SerialisedCall, lse: Array) -> None:
    rows = (call.batch, call.heads, call.queries)
    shape = tuple(call.numbers("lse", lse, "bh.", 3).shape)
    if shape != rows:
        raise ValueError(f"flashway: lse has shape {shape}; expected {rows}")
