"""JAX's requests for the precision of a matmul, as flashway's `precision`."""

from typing import Any

import jax

_BY_NAME = {
    **dict.fromkeys(("high", "tensorfloat32", "bfloat16_3x", "tf32_tf32_f32"), "int16"),
    **dict.fromkeys(("bfloat16", "fastest", "bf16_bf16_f32"), "bf16"),
}
_FINEST_FIRST = ("tensor", "int16", "bf16")


def precision_for(q: Any, request: Any) -> str:
    """JAX's requests are about float32, and other types keep their own precision."""
    return precision_of(request) if jax.numpy.result_type(q) == jax.numpy.float32 else "tensor"


def precision_of(request: Any = None) -> str:
    """For a `precision` argument. None and DEFAULT leave it to `jax.default_matmul_precision`.

    A request that is not known here gets exact products, as does JAX's own default on a CPU.
    """
    if isinstance(request, tuple | list) and not isinstance(request, jax.lax.DotAlgorithm):
        return min(map(precision_of, request), key=_FINEST_FIRST.index)
    if request is None or request is jax.lax.Precision.DEFAULT:
        request = jax.config.jax_default_matmul_precision
    return _BY_NAME.get(str(getattr(request, "name", request)).lower(), "tensor")
