"""The PAIRS step in JAX's own operations, for exported programs, which have no kernels to call.

It knows only the masks that stand-ins make from the arguments of JAX, Flax and Keras. Its dropout
has the kernels' rate, and draws of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._core import masks
from .._core.call import SerialisedCall
from .._core.codes import MaskCode, PairBit
from .._core.native import Array

_SIMPLE_MASKS = (masks.Full, masks.Causal, masks.Window, masks.Prefix, masks.DenseMask)


@dataclasses.dataclass(frozen=True)
class PortablePairs:
    """Holds no array, but the place of each among the call's arrays."""

    structure: Any
    """That of the pytree (mask, lengths, bias, seed)."""
    places: tuple[int, ...]
    dropout: float
    shared_dropout: bool

    def __call__(
        self, shape: tuple[int, ...], arrays: Sequence[Array], first: Array
    ) -> list[Array]:
        mask, lengths, bias, seed = self.structure.unflatten(arrays[at] for at in self.places)
        # A last chunk may reach beyond the queries.
        query, key = first + jnp.arange(shape[2])[:, None], jnp.arange(shape[3])
        visible = _visible(mask, query, key) & (query < arrays[0].shape[1])
        if lengths is not None:
            for index, end in ((query, lengths.q_end), (key, lengths.kv_end)):
                visible &= True if end is None else index < end[:, None, None, None]
        if bias is not None:
            visible &= _rows(bias, query) != -jnp.inf
        kept = True
        if self.dropout:
            words = jnp.resize(seed, 2).astype(jnp.uint32)
            stream = jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), first)
            drawn = shape[2:] if self.shared_dropout else shape
            kept = jax.random.bernoulli(stream, 1 - self.dropout, drawn)
        bits = jnp.where(visible, PairBit.VISIBLE + PairBit.KEPT * kept, 0).astype(jnp.int32)
        return [jnp.zeros(shape, jnp.float32), jnp.broadcast_to(bits, shape)]


def portable_pairs(call: SerialisedCall, mask: masks.Mask, **options: Any) -> PortablePairs | None:
    """Takes what `serialise` was given. None if the mask is of another kind."""
    if not _is_known(mask):
        return None
    dropout = options.get("dropout", 0.0)
    seed = options["seed"] if dropout else None
    leaves, structure = jax.tree.flatten((mask, options.get("lengths"), options.get("bias"), seed))
    places = {id(array): place for place, array in enumerate(call.arrays)}
    if any(id(leaf) not in places for leaf in leaves):
        return None
    found = tuple(places[id(leaf)] for leaf in leaves)
    return PortablePairs(structure, found, dropout, options.get("shared_dropout", False))


def _is_known(mask: masks.Mask) -> bool:
    if isinstance(mask, masks.Operator):
        return mask.code != MaskCode.EITHER and all(map(_is_known, mask.operands))
    return isinstance(mask, _SIMPLE_MASKS)


def _rows(pairs: Array, query: Array) -> Array:
    if pairs.ndim < 2 or pairs.shape[-2] == 1:
        return pairs
    return jnp.take(pairs, query[:, 0], axis=-2, mode="clip")


def _visible(mask: masks.Mask, query: Array, key: Array) -> Array:
    match mask:
        case masks.Operator(MaskCode.BOTH, (first, second)):
            return _visible(first, query, key) & _visible(second, query, key)
        case masks.Operator(MaskCode.COMPLEMENT, (inner,)):
            return ~_visible(inner, query, key)
        case masks.Causal():
            return key <= query
        case masks.Window(left, right):
            return (left is None or query - key <= left) & (right is None or key - query <= right)
        case masks.Prefix(length):
            return key < length.reshape(-1, 1, 1, 1)
        case masks.DenseMask(visible):
            return _rows(visible, query) != 0
    return jnp.array(True)
