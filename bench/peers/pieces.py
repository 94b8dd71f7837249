"""Cuts a masked case into smaller calls, so that a peer need not compute what the mask hides.

Only the calls are timed: not the cutting, the joining, or the sums where gradients overlap.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cases import DOCUMENTS, WINDOW, Array, Attempt, Case, Tensors, Ways

# A smaller chunk has fewer hidden pairs, and a larger one has more efficient products.
CHUNK_SIZES = (128, 256)


@dataclass
class Piece:
    case: Case
    queries: slice
    keys: slice

    def cut(self, whole: Tensors) -> Tensors:
        queries, keys = np.s_[:, self.queries], np.s_[:, self.keys]
        return Tensors(whole.q[queries], whole.k[keys], whole.v[keys], whole.d_out[queries])


def documents(case: Case) -> list[tuple[int, int]]:
    return list(pairwise([0, *accumulate(DOCUMENTS if case.mask == "packed" else [case.queries])]))


def piece(like: Case, first_key: int, first_query: int, end: int) -> Piece:
    case = replace(like, queries=end - first_query, keys=end - first_key)
    return Piece(case, slice(first_query, end), slice(first_key, end))


def chunks(case: Case, size: int) -> list[Piece]:
    like = replace(case, mask="window" if case.mask == "window" else "causal", chunk=True)
    reach = WINDOW if case.mask == "window" else case.keys
    return [
        piece(like, max(begin, first - reach), first, min(first + size, end))
        for begin, end in documents(case)
        for first in range(begin, end, size)
    ]


def cuts(case: Case) -> dict[str, list[Piece]]:
    if case.mask == "none":
        return {}
    found = {f"chunks of {size} queries": chunks(case, size) for size in CHUNK_SIZES}
    if case.mask == "packed":
        like = replace(case, mask="causal")
        found["a call a document"] = [piece(like, at, at, end) for at, end in documents(case)]
    return found


def ways_in_pieces(case: Case, tensors: Tensors, ways: Callable[[Case, Tensors], Ways]) -> Ways:
    """For each cut, each of a library's ways that takes all of its pieces."""
    found: Ways = {}
    for cut, pieces in cuts(case).items():
        offers = [ways(piece.case, piece.cut(tensors)) for piece in pieces]
        for way in offers[0]:
            if all(way in offer for offer in offers):
                setups = [offer[way] for offer in offers]
                found[f"{way}, {cut}"] = partial(attempt, case, tensors, pieces, setups)
    return found


def attempt(
    case: Case, tensors: Tensors, pieces: list[Piece], setups: list[Callable[[], Attempt]]
) -> Attempt:
    attempts = [setup() for setup in setups]

    def join(returned: list[Any]) -> list[Array]:
        like = [tensors.d_out] if case.direction == "forward" else [tensors.q, tensors.k, tensors.v]
        totals = [np.zeros_like(array) for array in like]
        for piece, part, value in zip(pieces, attempts, returned, strict=True):
            for number, result in enumerate(part.results(value)):
                totals[number][:, piece.keys if number else piece.queries] += result
        return totals

    return Attempt(lambda: [part.run() for part in attempts], join)
