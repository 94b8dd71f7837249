"""The indexer of top-k sparse attention."""

from typing import Literal

from .._core.arguments import Lengths, Positions
from .._core.codes import Step
from .._core.masks import Mask
from .._core.native import Array
from .._core.serialise import lists_shape, serialise_indexer, weights_shape
from .frontends import frontend_of


def top_keys(
    q: Array,
    k: Array,
    weights: Array,
    count: int,
    mask: Mask | Array = None,
    *,
    lengths: Lengths | None = None,
    positions: Positions | Literal["top_left", "bottom_right"] | None = None,
) -> Array:
    """Each query's `count` visible keys of the highest Σ weight * max(q · k, 0) over the heads.

    Of equal scores the lower index wins, and NaN ranks above every number. The scores are never
    stored. No gradient passes through the choice.

    Args:
        q: [batch, queries, heads, dim]. Each array is float32, bfloat16 or float16.
        k: [batch, keys, 1, dim].
        weights: [batch, queries, heads]. Any scale belongs in these.
        count: The length of a list, which may be more than the keys.
        mask: As for `attention` with one head.
        lengths: Which tokens are used.
        positions: Needed where a sequence has more keys than queries, or fewer, and the mask reads
            positions.

    Returns:
        int32 [batch, 1, queries, count], as `BlockSparse(lists, (1, 1))` takes it: indices along
        k's seq axis in rising order, and then -1 in the places that are left.

    Raises:
        ValueError, TypeError: For a bad argument, which the message names.
    """
    frontend = frontend_of(q)
    call = serialise_indexer(frontend, q, k, weights, mask, lengths, positions)
    return frontend.result_of(Step.TOP_KEYS, call, lists_shape(call, count))


def key_scores(
    q: Array,
    k: Array,
    weights: Array,
    mask: Mask | Array = None,
    *,
    lengths: Lengths | None = None,
    positions: Positions | Literal["top_left", "bottom_right"] | None = None,
) -> Array:
    """The scores that `top_keys` ranks, as float32 [batch, 1, queries, keys].

    A hidden pair gets -inf. Asking for a gradient through the scores raises an error.
    """
    frontend = frontend_of(q)
    call = serialise_indexer(frontend, q, k, weights, mask, lengths, positions)
    return frontend.result_of(Step.KEY_SCORES, call, weights_shape(call, ()))
