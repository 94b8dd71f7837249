"""The JAX primitive that runs one step of a call. Its lowering and derivatives are elsewhere.

Each step takes the call's arrays, and then:

| Step     | Further operands                               | Results                  |
|----------|------------------------------------------------|--------------------------|
| FORWARD  |                                                | out, lse                 |
| BACKWARD | out, lse, d_out, and d_lse if it is `wanted`   | the gradients in `wanted`|
| TANGENT  | out, lse, the tangents in `wanted`             | those of out and lse     |
| WEIGHTS  | lse                                            | the weights              |
| PAIRS    | the first query of a chunk                     | as in _core/unfused.py   |

TOP_KEYS and KEY_SCORES take only the arrays of a call of the indexer, and have one result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching
from jax.sharding import NamedSharding, PartitionSpec

from .._core.native import Array
from .._core.settings import gradient_bits
from . import _private
from ._sharding import Shape, Split

TANGENT = -1
"""The step for forward mode. It has no kernel, but its transpose is BACKWARD."""

NO_KEYS = float(np.finfo(np.float32).max)
"""The `lse` of an empty row between the steps, where `jax.debug_infs` would object to -inf."""


@dataclasses.dataclass(frozen=True)
class Step:
    """All that is static in a call. `axes` has the letters of the operands, then of the results."""

    step: int
    code: tuple[int, ...]
    reals: tuple[float, ...]
    arrays: int
    """How many of the operands are the call's arrays."""
    axes: tuple[str, ...]
    heads_stay_whole: bool
    results: tuple[tuple[Shape, Any], ...] = ()
    wanted: int = 0
    mapped: int = 0
    """How many leading axes of every array belong to vmaps. Size 1 stands for a shared array."""
    portable_pairs: Callable[..., Any] | None = None
    """PAIRS in JAX's own operations, with which every step can run without this library."""

    def split(self, operands: Sequence[Any]) -> Split:
        shapes = [x.shape for x in operands] + [shape for shape, _ in self.results]
        return Split(self.axes, shapes, self.heads_stay_whole)

    def wanted_places(self) -> list[int]:
        """The places of the arrays whose gradients or tangents `wanted` names."""
        return [place for place, bit in enumerate(gradient_bits(self.code)) if self.wanted & bit]


primitive = Primitive("flashway_attention")
primitive.multiple_results = True
primitive.def_impl(functools.partial(_private.run_eagerly, primitive))


@primitive.def_abstract_eval
def _result_types(*operands: Any, step: Step) -> list[Any]:
    """Under shard_map they vary as q does. A mapped axis keeps a sharding that is in its type."""
    q = operands[0]
    specs = [(*x.sharding.spec, *[None] * step.mapped)[: step.mapped] for x in operands]
    mapped = [next(filter(None, entries), None) for entries in zip(*specs, strict=True)]
    mesh = next((x.sharding.mesh for x in operands if any(x.sharding.spec)), q.sharding.mesh)
    sharding = NamedSharding(mesh, PartitionSpec(*mapped))
    return [
        q.update(shape=shape, dtype=dtype, sharding=sharding, weak_type=False)
        for shape, dtype in step.results
    ]


def _map(operands: Sequence[Array], dims: Sequence[int | None], step: Step) -> Any:
    """The handler loops over the leading axes."""
    pairs = list(zip(operands, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    step = dataclasses.replace(
        step,
        axes=tuple(str(step.mapped) + axes for axes in step.axes),
        results=tuple(((size, *shape), dtype) for shape, dtype in step.results),
        mapped=step.mapped + 1,
    )
    results = primitive.bind(
        *(x[None] if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs), step=step
    )
    return results, [0] * len(results)


batching.primitive_batchers[primitive] = _map
