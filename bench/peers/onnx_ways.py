"""ONNX Runtime's three attention operators."""

from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from cases import (
    WINDOW,
    Array,
    Attempt,
    Case,
    Tensors,
    Ways,
    additive_mask,
    aligned,
    from_head_major,
    group_choices,
    head_major,
    swap_layout,
)


def version() -> str:
    return str(onnxruntime.__version__)


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    if case.type != "f32" or case.direction != "forward":
        return {}  # Its CPU operators have no bf16 and no backward.
    share_one_pool(threads)
    found: Ways = {}
    if case.masking is not None:
        found["MultiHeadAttention"] = partial(multi_head, case, tensors, token_major=True)
        for groups in group_choices(case):
            if groups != "repeated":
                found[f"Attention, {groups} KV heads"] = partial(standard, case, tensors, groups)
    if case.masking == "none":
        # These bypass its flash kernel, but save a decoding step the transposing of its cache.
        way = partial(multi_head, case, tensors, token_major=False)
        found["MultiHeadAttention, head-major K and V"] = way
    if case.dim == case.v_dim and (case.mask in ("causal", "window") or case.queries == 1):
        found["GroupQueryAttention"] = partial(group_query, case, tensors)
    return found


@cache
def share_one_pool(threads: int) -> None:
    """With a pool each, one session's idle threads would spin while the next one works."""
    onnxruntime.set_global_thread_pool_sizes(threads, 1)


@cache
def load(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options)


def session(node: Any, inputs: dict[str, Array], outputs: dict[str, Array]) -> Any:
    """Returns a function that runs the node on these arrays, in place.

    The model leaves the sizes open, so that a case's pieces share a session and its scratch memory.
    """

    def describe(arrays: dict[str, Array]) -> list[Any]:
        types = {"float32": TensorProto.FLOAT, "int32": TensorProto.INT32}
        return [
            helper.make_tensor_value_info(name, types[array.dtype.name], [None] * array.ndim)
            for name, array in arrays.items()
        ]

    model = helper.make_model(
        helper.make_graph([node], "attention", describe(inputs), describe(outputs)),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
        ir_version=11,
    )
    runtime = load(model.SerializeToString())
    binding = runtime.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
    return lambda _alive=(inputs, outputs): runtime.run_with_iobinding(binding)


def merge_heads(array: Array) -> Array:
    return aligned(array.reshape(*array.shape[:2], -1))


def multi_head(case: Case, tensors: Tensors, token_major: bool) -> Attempt:
    groups = group_choices(case)[-1]
    q, k, v = head_major(case, tensors, groups)
    inputs = {"q": merge_heads(swap_layout(q)), "k": k, "v": v}
    if token_major:
        inputs |= {"k": merge_heads(swap_layout(k)), "v": merge_heads(swap_layout(v))}
    names = list(inputs)
    if case.chunk:
        inputs["mask"] = additive_mask(case, groups)
        names += ["", "", "mask"]
    node = helper.make_node(
        "MultiHeadAttention",
        names,
        ["out"],
        domain="com.microsoft",
        num_heads=q.shape[1],
        unidirectional=int(case.masking == "flag"),
    )
    out = aligned(np.zeros((case.batch, q.shape[2], q.shape[1], case.v_dim), np.float32))
    run = session(node, inputs, {"out": out.reshape(*out.shape[:2], -1)})
    return Attempt(run, lambda _: [from_head_major(case, swap_layout(out))])


def standard(case: Case, tensors: Tensors, groups: str) -> Attempt:
    q, k, v = head_major(case, tensors, groups)
    inputs = {"q": q, "k": k, "v": v}
    if case.chunk:
        inputs["mask"] = additive_mask(case, groups)
    node = helper.make_node("Attention", list(inputs), ["out"], is_causal=case.masking == "flag")
    out = aligned(np.zeros((*q.shape[:3], case.v_dim), np.float32))
    run = session(node, inputs, {"out": out})
    return Attempt(run, lambda _: [from_head_major(case, out)])


def group_query(case: Case, tensors: Tensors) -> Attempt:
    """The past and the present cache share their memory, so a step copies only the new keys."""
    new = slice(case.keys - case.queries, None)
    inputs = {
        "q": merge_heads(tensors.q),
        "k": merge_heads(tensors.k[:, new]),
        "v": merge_heads(tensors.v[:, new]),
        "past_k": swap_layout(tensors.k),
        "past_v": swap_layout(tensors.v),
        "last_key": np.full(case.batch, case.keys - 1, np.int32),
        "keys": np.array([case.keys], np.int32),
    }
    out = merge_heads(np.zeros_like(tensors.d_out))
    outputs = {"out": out, "present_k": inputs["past_k"], "present_v": inputs["past_v"]}
    node = helper.make_node(
        "GroupQueryAttention",
        list(inputs),
        list(outputs),
        domain="com.microsoft",
        num_heads=case.heads,
        kv_num_heads=case.kv_heads,
        local_window_size=WINDOW if case.mask == "window" else -1,
    )
    run = session(node, inputs, outputs)
    return Attempt(run, lambda _: [out.reshape(tensors.d_out.shape)])
