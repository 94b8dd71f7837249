"""JAX's requests for the precision of a matmul, as flashway's `precision`."""

from typing import Any

import jax.numpy as jnp
from jax.lax import DotAlgorithm, DotAlgorithmPreset

from ._private import canonical_precision


def precision_for(q: Any, request: Any) -> str:
    """JAX's requests are about float32, and other types keep their own precision."""
    precision = precision_of(request)
    return precision if jnp.result_type(q) == jnp.float32 else "tensor"


def precision_of(request: Any = None) -> str:
    """For a `precision` argument. None leaves it to `jax.default_matmul_precision`.

    Only an algorithm of one product in bfloat16 rounds. The name "bfloat16" is none: to JAX it is
    `Precision.DEFAULT`, which is exact on a CPU.
    """
    request = canonical_precision(request)
    if isinstance(request, DotAlgorithm):
        types = request.lhs_precision_type, request.rhs_precision_type
        rounds = request.num_primitive_operations == 1 and all(
            jnp.dtype(x) == jnp.bfloat16 for x in types
        )
    else:
        rounds = request in (DotAlgorithmPreset.BF16_BF16_F32, DotAlgorithmPreset.BF16_BF16_BF16)
    return "bf16" if rounds else "tensor"
