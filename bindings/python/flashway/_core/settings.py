"""Reads back what the frameworks need of a serialised call: its options and result shapes."""

from collections.abc import Sequence
from typing import NamedTuple

from .codes import BiasOrder, Field, Wanted
from .native import Array
from .upgrade import current


class Settings(NamedTuple):
    heads_first: bool
    float_out: bool
    scale: float | None
    soft_cap: float
    """0 for none."""
    dropout: float
    bias_order: int
    has_bias: bool
    bias_is_relative: bool
    has_sinks: bool
    sinks_are_per_head: bool
    has_pages: bool


def _fields_of(code: Sequence[int]) -> dict[int, int]:
    code, fields, place = current(code), {}, 1
    while place + 1 < len(code) and code[place] != Field.MASK:
        fields[code[place]] = code[place + 1]
        place += 2
    return fields


def settings_of(code: Sequence[int], reals: Sequence[float]) -> Settings:
    fields = _fields_of(code)
    return Settings(
        heads_first=Field.HEADS_FIRST in fields,
        float_out=Field.FLOAT_OUT in fields,
        scale=reals[0] if Field.SCALE in fields else None,
        soft_cap=reals[1],
        dropout=reals[2],
        bias_order=fields.get(Field.BIAS_ORDER, BiasOrder.AFTER_CAP),
        has_bias=Field.BIAS in fields or Field.RELATIVE_BIAS in fields,
        bias_is_relative=Field.RELATIVE_BIAS in fields,
        has_sinks=Field.SHARED_SINKS in fields or Field.SINKS_PER_HEAD in fields,
        sinks_are_per_head=Field.SINKS_PER_HEAD in fields,
        has_pages=Field.PAGES in fields,
    )


def has_float_out(code: Sequence[int]) -> bool:
    return Field.FLOAT_OUT in _fields_of(code)


def result_shapes(
    code: Sequence[int], q: Array, v: Array
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the output and of `lse`."""
    batch, second, third, _ = q.shape
    heads_first = Field.HEADS_FIRST in _fields_of(code)
    rows = (batch, second, third) if heads_first else (batch, third, second)
    return (batch, second, third, v.shape[3]), rows


def gradient_bits(code: Sequence[int]) -> list[int]:
    """For each of the first arrays, the bit that asks for its gradient."""
    fields, bits = _fields_of(code), [Wanted.D_Q, Wanted.D_K, Wanted.D_V]
    if Field.BIAS in fields or Field.RELATIVE_BIAS in fields:
        bits.append(Wanted.D_BIAS)
    if Field.SHARED_SINKS in fields or Field.SINKS_PER_HEAD in fields:
        bits.append(Wanted.D_SINKS)
    return bits
