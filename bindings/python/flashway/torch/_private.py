"""PyTorch's private interfaces. For a new release, check these and _core/block_mask.py first."""

import contextlib
import ctypes
import sys
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctorchFunctionalizeAPI
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
UNFUSED = torch.ops.aten._scaled_dot_product_attention_math.default
MULTI_HEAD_ATTENTION = torch.ops.aten._native_multi_head_attention.default

BEFORE_TORCH_FUNC = "FuncTorchDynamicLayerFrontMode"
"""A kernel under this dispatch key runs before any transform, as if it were the user's Python."""

_recent_kernels: deque[Any] = deque(maxlen=4096)
"""PyTorch frees a kernel that is removed, even while another thread waits in it for the GIL."""

below_autograd = torch._C._AutoDispatchBelowAutograd
allows_flash = torch._C._get_flash_sdp_enabled
has_amx = torch.cpu._is_amx_tile_supported()
# A small call asks all of these, and finding each through `torch` would take as long as asking it.
_is_compiling, _is_grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_is_tracing, _is_profiling = torch._C._is_tracing, torch.autograd._profiler_enabled
_is_transformed = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_may_autocast = torch._C._is_any_autocast_enabled
_fp32_precision = torch._C._get_fp32_precision_getter
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_FUNCTIONALIZE = torch._C.DispatchKey.Functionalize


def allows_bf16() -> bool:
    """Whether float32 matmuls on the CPU may round to bfloat16. "medium" sets this too."""
    return bool(_fp32_precision("mkldnn", "matmul") == "bf16")


def thread_pool_functions() -> list[int | None]:
    """The addresses of two functions of PyTorch's stable C interface."""
    library = ctypes.CDLL(torch._C.__file__)
    functions = library.torch_parallel_for, library.torch_get_num_threads
    return [ctypes.cast(function, ctypes.c_void_p).value for function in functions]


def fuses_shapes(q_shape: Sequence[int], kv_shape: Sequence[int]) -> bool:
    """Whether PyTorch takes its flash operator for contiguous float tensors of these shapes."""
    with _disable_current_modes(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        q, kv = (torch.empty(x, dtype=torch.float32, device="cpu") for x in (q_shape, kv_shape))
        return bool(torch._fused_sdp_choice(q, kv, kv) == SDPBackend.FLASH_ATTENTION.value)


def replace_kernels(*kernels: tuple[Any, str, Callable[..., Any], bool]) -> Callable[[], None]:
    """Each is (operator, dispatch key, function, whether that takes the keys). Returns the undo."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator, key, function, takes_keys in kernels:
            library.impl(operator, function, key, with_keyset=takes_keys, allow_override=True)
            runs_under = "CPU" if key == "CompositeImplicitAutograd" else key
            _recent_kernels.append(torch.library.get_kernel(operator, runs_under))
    return library._destroy  # type: ignore[no-any-return]


def is_in_torch_func() -> bool:
    return bool(_is_transformed())


def functionalizing_levels() -> list[bool]:
    """For each transform of torch.func from the outermost on, whether it is `functionalize`."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    return [x.key() == torch._C._functorch.TransformType.Functionalize for x in stack]


def below_functionalize(operator: Any, arrays: list[Tensor], *rest: Any) -> list[Tensor]:
    """Runs an operator that changes no tensor, where `functionalize` is the innermost transform."""
    level = FunctorchFunctionalizeAPI(retrieve_current_functorch_interpreter())
    plain = level.unwrap_tensors(tuple(arrays))
    with level.redispatch_to_next():
        results = operator(list(plain), *rest)
    return list(level.wrap_tensors(tuple(results)))


def is_in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


@contextlib.contextmanager
def outer_tangents_followed() -> Iterator[None]:
    """PyTorch runs a `jvp` method with forward mode off, and an outer `jvp` would then see 0."""
    with forward_ad._set_fwd_grad_enabled(is_in_torch_func()):
        yield


def is_watched() -> bool:
    """Whether a transform, any kind of mode, the tracer or the profiler must see each operator."""
    return bool(
        _is_transformed()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _has_function_mode()
        or _is_included(_PRE_DISPATCH)
        or _is_included(_FUNCTIONALIZE)
        or _is_tracing()
        or _is_profiling()
    )


def has_saving_hooks() -> bool:
    """Checkpointing has such hooks, and needs a second forward to save the same tensors."""
    return _saving_hooks(True) is not None


def settings() -> Hashable:
    """As `Frontend.settings`."""
    if _is_compiling() or is_watched():
        return None
    casts = _may_autocast() and (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))
    gradients = _is_grad_enabled() and (has_saving_hooks(),)
    return gradients, casts, _fp32_precision("mkldnn", "matmul"), allows_flash()


def are_plain(*tensors: Any) -> bool:
    """Whether they may bypass the dispatcher, which costs more than a small call."""
    kinds = Tensor, torch.nn.Parameter
    return settings() is not None and all(type(x) in kinds and x.is_cpu for x in tensors)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_unobserved(*tensors: Any) -> bool:
    """Whether nothing would miss an operator on these tensors, not even autograd."""
    return are_plain(*tensors) and not needs_gradients(*tensors)


def is_recorded() -> bool:
    """Whether operators are going into a graph, which may run later under other settings."""
    return _is_compiling() or (is_watched() and (_is_tracing() or get_proxy_mode() is not None))


def has_dispatch_of_its_own(tensor: Tensor) -> bool:
    """Whether it is of a subclass such as DTensor, which has rules for PyTorch's operators only."""
    kind = type(tensor)
    return not (
        kind is Tensor
        or issubclass(kind, FakeTensor | FunctionalTensor)
        or kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def nested_like(model: Tensor, tokens: Tensor) -> Tensor:
    """The rows of `tokens`, cut into the sequences of a contiguous nested tensor."""
    return torch._nested_view_from_buffer(
        tokens.reshape(-1),
        model._nested_tensor_size(),
        model._nested_tensor_strides(),
        model._nested_tensor_storage_offsets(),
    )


def nested_lengths(tensor: Tensor) -> Sequence[int]:
    lengths: list[int] = tensor._nested_tensor_size()[:, 0].tolist()
    return lengths


def is_under_compile() -> bool:
    """Also in a frame that torch.compile has skipped, whose callees it still traces."""
    return _is_compiling() or _frame_callback() is not None


def watch_multi_head(on_weights: Callable[[], None]) -> Callable[[], None]:
    """Reports each call in which `MultiheadAttention` writes attention out, to return its weights.

    It wraps a helper of `multi_head_attention_forward`, which tracers know by its identity.
    """
    check = torch.nn.functional._mha_shape_check

    def check_and_report(query: Tensor, *others: Any) -> Any:
        is_seen = query.is_cpu and not torch.compiler.is_dynamo_compiling()
        if is_seen and sys._getframe(1).f_locals.get("need_weights"):
            on_weights()
        return check(query, *others)

    check_and_report.__prepare_scriptable__ = lambda: check  # type: ignore[attr-defined]
    torch.nn.functional._mha_shape_check = check_and_report
    return lambda: setattr(torch.nn.functional, "_mha_shape_check", check)
