"""Puts flashway behind PyTorch's own attention.

Most calls reach the flash operator for CPUs, whose kernels are replaced. That leaves autograd,
torch.func and Inductor seeing the operator that they know. PyTorch sends the rest to its unfused
path before that, so those are taken at scaled_dot_product_attention itself.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .._core import native
from .._core.masks import Causal
from .._core.serialise import SerialisedCall, serialise
from .._core.stats import count_fallback
from .._core.switch import Undo
from . import _frontend
from ._sdpa import scaled_dot_product_attention

_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _run(step: int, call: SerialisedCall, arrays: list[Tensor], wanted: int = 0) -> None:
    native.run(step, native.packed(call.code, call.reals, call.arrays + arrays, True), wanted)


def _serialise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> SerialisedCall:
    if dropout_p != 0:
        raise ValueError("flashway: PyTorch's flash operator for CPUs takes no dropout")
    mask = Causal() if is_causal else None
    with torch.autocast(
        "cpu", enabled=False
    ):  # The operator's results have the types of its inputs.
        return serialise(
            _frontend,
            q,
            k,
            v,
            mask,
            layout="bhsd",
            scale=scale,
            bias=attn_mask,
            positions="top_left",
        )


def _forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False, **options: Any
) -> tuple[Tensor, Tensor]:
    """The results have the strides that Inductor expects."""
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    _run(native.FORWARD, _serialise(q, k, v, dropout_p, is_causal, **options), [out, lse])
    # PyTorch's own backward, which runs after deactivate(), wants 0 for a row without keys.
    stored = lse.new_empty(q.shape[0], q.shape[2], q.shape[1]).transpose(1, 2)
    return out, torch.nan_to_num(lse, torch.nan, torch.inf, 0, out=stored)


def _backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *settings: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    gradients = [
        torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device="cpu") for x in (q, k, v)
    ]
    wanted = native.Q | native.K | native.V
    _run(
        native.BACKWARD,
        _serialise(q, k, v, *settings, **options),
        [out, lse, d_out, *gradients],
        wanted,
    )
    return tuple(gradients)


def _route(q: Tensor, *arguments: Any, **options: Any) -> Any:
    if torch._fused_sdp_choice(q, *arguments, **options) != SDPBackend.FLASH_ATTENTION.value:
        if q.dtype not in _TYPES:
            count_fallback(native.type_name(q.dtype))
        elif not torch.backends.cuda.flash_sdp_enabled():  # That flag serves the CPU too.
            count_fallback("sdpa_kernel excludes flash attention")
        elif _frontend.is_transformed():
            count_fallback("an unfused case under torch.func or forward mode")
        else:
            return scaled_dot_product_attention(q, *arguments, **options)
    return _SDPA.decompose(q, *arguments, **options)


def override() -> Undo:
    library = torch.library.Library("aten", "IMPL")

    def replace(operator: Any, kernel: Any) -> None:
        original = torch.library.get_kernel(operator, "CPU")

        def choose(keys: Any, first: Tensor, *arguments: Any, **options: Any) -> Any:
            if first.dtype in _TYPES:
                return kernel(first, *arguments, **options)
            count_fallback(native.type_name(first.dtype))
            return original.call_boxed(keys, first, *arguments, **options)

        library.impl(operator, choose, "CPU", with_keyset=True, allow_override=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        replace(_FLASH, _forward)
        replace(_FLASH_BACKWARD, _backward)
        for key in ("AutogradCPU", "CPU"):
            library.impl(_SDPA, _route, key, allow_override=True)
    # In eval mode, that path of MultiheadAttention and TransformerEncoderLayer skips all of these.
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)

    def undo() -> None:
        library._destroy()
        torch.backends.mha.set_fastpath_enabled(had_fast_path)

    return undo
