"""Keeps the plan of a call for the next call that looks the same.

Checking and serialising a step of decoding takes longer than its kernels, but a model makes the
same call in every layer. So an entry point first makes a plan, which is kept under the signature of
its arguments: every constant, and each array's type, shape and strides. No option is named here.
"""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from .native import Array, library

_MOST_PLANS = 256
_kept: dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]] = {}


class Plan(NamedTuple):
    """`run(*arrays)` makes the call.

    The plan is kept if its arrays are just those of the arguments, and not if one was converted,
    drawn at random, or read as a number. Then `run` must hold no array of its own.
    """

    run: Callable[..., Any]
    arrays: Sequence[Array]


def planned(settings: Hashable, make_plan: Callable[..., Plan], *arguments: Any) -> Any:
    """Runs `make_plan(*arguments)`, which may depend only on those and on a frontend's settings."""
    signature = None
    if settings is not None:
        signature, given = library.signature(arguments)
        if kept := _kept.get((make_plan, settings, signature)):
            return kept[0](*kept[1](given))
    run, arrays = make_plan(*arguments)
    if signature is not None:
        places = {id(array): place for place, array in enumerate(given)}
        if len(arrays) > 1 and places.keys() == set(map(id, arrays)):
            if len(_kept) >= _MOST_PLANS:
                _kept.clear()
            _kept[make_plan, settings, signature] = (
                run,
                itemgetter(*[places[id(x)] for x in arrays]),
            )
    return run(*arrays)
