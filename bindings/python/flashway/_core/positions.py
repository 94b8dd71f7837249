"""Each token's sequence and position as arrays, for `Predicate`. The kernels have their own."""

from .call import CachedSequences, SerialisedCall
from .native import Array


def _places_in_cache(
    call: SerialisedCall, cached: CachedSequences
) -> tuple[Array, Array, Array, Array]:
    rows, sequences = call.batch, len(cached.lengths)
    counts = cached.counts or [call.queries if rows == sequences else 1] * sequences
    places = [
        (sequence, position)
        for sequence, (length, count) in enumerate(zip(cached.lengths, counts, strict=True))
        for position in range(length - count, length)
    ]
    table = call.frontend.asarray("positions", places).reshape(rows, 1, -1, 1, 2)
    arange = call.frontend.arange
    return (
        table[..., 0],
        arange(call.heads)[:, None, None],
        table[..., 1],
        arange(call.keys or 0),
    )


def token_places(call: SerialisedCall) -> tuple[Array, Array, Array, Array]:
    """(sequence, head, p, j), which broadcast to [batch, heads, queries, keys]."""
    if call.cached is not None:
        return _places_in_cache(call, call.cached)
    arange, lengths, positions = call.frontend.arange, call.lengths, call.positions
    if call.keys is None:
        raise NotImplementedError("flashway: Predicate cannot go with packed lengths and pages")

    def listed(values: Array, default: Array) -> Array:
        return default if values is None else call.frontend.asarray("a list", values).reshape(-1)

    packed = lengths is not None and lengths.is_packed
    if lengths is not None and packed:
        q_starts, kv_starts = listed(lengths.q_begin, None), listed(lengths.kv_begin, None)
        q_begin, q_end = q_starts[:-1], q_starts[1:]
        kv_begin, kv_end = kv_starts[:-1], kv_starts[1:]
    else:
        q_begin = kv_begin = arange(call.batch) * 0
        q_end, kv_end = q_begin + call.queries, kv_begin + call.keys
        if lengths is not None:
            q_begin, q_end = listed(lengths.q_begin, q_begin), listed(lengths.q_end, q_end)
            kv_begin, kv_end = listed(lengths.kv_begin, kv_begin), listed(lengths.kv_end, kv_end)

    # What to add to a token's index, in each sequence.
    q_shift, kv_shift = -q_begin, -kv_begin
    if positions is not None:
        kv_shift = kv_shift + listed(positions.kv, 0)
        at_end = positions.kind == "bottom_right"
        q_shift = kv_shift + kv_end - q_end if at_end else q_shift + listed(positions.q, 0)

    query, key = arange(call.queries)[None, :], arange(call.keys)[None, :]
    if packed:
        q_sequence = (query[..., None] >= q_begin[1:]).sum(-1)
        kv_sequence = (key[..., None] >= kv_begin[1:]).sum(-1)
    else:
        q_sequence = kv_sequence = arange(call.batch)[:, None]
    return (
        q_sequence[:, None, :, None],
        arange(call.heads)[None, :, None, None],
        (query + q_shift[q_sequence])[:, None, :, None],
        (key + kv_shift[kv_sequence])[:, None, None, :],
    )
