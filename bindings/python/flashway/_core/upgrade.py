"""Brings the integers of a call that an earlier release exported to the current format."""

from collections.abc import Sequence

from .codes import Field, Format, PerRow


def current(code: Sequence[int]) -> Sequence[int]:
    """The same call in the current version. Its reals and arrays stay as they are."""
    if len(code) > 0 and code[0] == Format.VERSION:
        return code
    if len(code) > 0 and code[0] > Format.VERSION:
        raise ValueError(
            f"flashway: this program holds version {code[0]} of the operators' arguments, and this "
            f"release reads up to version {Format.VERSION}; install a later flashway"
        )
    try:
        return _from_version_1(code)
    except (StopIteration, IndexError):
        raise ValueError(
            "flashway: the operator's arguments are not those that flashway.attention made"
        ) from None


def _from_version_1(code: Sequence[int]) -> list[int]:
    """Version 1 gave every option a place, in this order, and 0 for one that was left out."""
    old = iter(code)
    new = [Format.VERSION]

    def move(*fields: int) -> None:
        for field in fields:
            if value := next(old):
                new.extend((field, value))

    move(Field.HEADS_FIRST, Field.FLOAT_OUT)
    bias = (None, Field.BIAS, Field.RELATIVE_BIAS)[next(old)]
    sinks = (Field.SHARED_SINKS, Field.SINKS_PER_HEAD)[next(old)] if next(old) else None
    if bias is not None:
        new += (bias, next(old) if bias == Field.RELATIVE_BIAS else 1)
    if sinks is not None:
        new += (sinks, 1)
    move(Field.SCALE, Field.BIAS_ORDER, Field.PRECISION)
    move(Field.Q_BLOCK, Field.KV_BLOCK, Field.BACKWARD_Q_BLOCK, Field.BACKWARD_KV_BLOCK)
    move(Field.ALIBI_SLOPES, Field.SEED, Field.SEQUENCE_NUMBERS, Field.HEAD_NUMBERS)
    move(Field.Q_BEGINS, Field.Q_ENDS, Field.KV_BEGINS, Field.KV_ENDS, Field.PACKED)
    has_pages, width = next(old), next(old)
    if has_pages:
        new += (Field.PAGES, width)
    if positions := next(old):
        new += (Field.POSITIONS, positions)
        for constant, array in (
            (Field.Q_OFFSET, Field.Q_OFFSETS),
            (Field.KV_OFFSET, Field.KV_OFFSETS),
        ):
            form = next(old)
            new += (constant, next(old)) if form == PerRow.CONSTANT else (array, form)
    return [*new, Field.MASK, *old]
