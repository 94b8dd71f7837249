"""OpenVINO's ScaledDotProductAttention."""

from functools import cache, partial
from typing import Any

import openvino
from openvino import opset13 as ops

from cases import (
    Attempt,
    Case,
    Tensors,
    Ways,
    additive_mask,
    from_head_major,
    group_choices,
    head_major,
    to_float,
    to_type,
)

core = openvino.Core()


def version() -> str:
    return str(openvino.__version__).split("-")[0]


def ways(case: Case, tensors: Tensors, threads: int) -> Ways:
    if case.direction != "forward" or case.masking is None:
        return {}
    # The operator broadcasts one KV head, but knows no other groups.
    choices = group_choices(case)
    if 1 < case.kv_heads < case.heads:
        choices = ["folded", "repeated"] if case.chunk else choices[1:]
    return {
        f"{groups} KV heads": partial(attempt, case, tensors, threads, groups) for groups in choices
    }


@cache
def compile_model(
    shapes: tuple[tuple[int, ...], ...], element_type: str, hint: str, causal: bool, threads: int
) -> Any:
    element = getattr(openvino.Type, element_type)
    parameters = [ops.parameter(list(shape), element) for shape in shapes]
    node = ops.scaled_dot_product_attention(*parameters, causal=causal)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": hint,
        "PERFORMANCE_HINT": "LATENCY",
    }
    return core.compile_model(openvino.Model([node], parameters), "CPU", settings)


def attempt(case: Case, tensors: Tensors, threads: int, groups: str) -> Attempt:
    arrays = [to_type(array, case.type) for array in head_major(case, tensors, groups)]
    if case.chunk:
        arrays.append(additive_mask(case, groups))
    shapes = tuple(array.shape for array in arrays)
    hint = "bf16" if case.precision == "reduced" else case.type
    model = compile_model(shapes, case.type, hint, case.masking == "flag", threads)
    request = model.create_infer_request()
    element = getattr(openvino.Type, case.type)
    for number, array in enumerate(arrays):
        request.set_input_tensor(number, openvino.Tensor(array, array.shape, element))
    return Attempt(
        lambda _alive=arrays: request.infer(share_outputs=True),  # type: ignore[misc]
        lambda _: [from_head_major(case, to_float(request.get_output_tensor().data))],
    )
