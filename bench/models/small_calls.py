"""One small step of decoding, where Python's overhead outweighs the kernels, against PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashway as fw
import flashway.torch
from contests import Contest

REPEATS = 200
HEADS, KV_HEADS, KEYS, DIM = 9, 3, 40, 64


def _tensors(element_type: str) -> list[Any]:
    dtype = torch.float32 if element_type == "f32" else torch.bfloat16
    shapes = ((HEADS, 1), (KV_HEADS, KEYS), (KV_HEADS, KEYS))
    return [torch.randn(1, *shape, DIM, dtype=dtype) for shape in shapes]


def _contest(tensors: list[Any], ours: Callable[[], Any]) -> Contest:
    def repeated(step: Callable[[], Any]) -> Any:
        with torch.inference_mode():
            for _ in range(REPEATS):
                out = step()
        return out.float().numpy()

    def theirs() -> Any:
        return sdpa(*tensors, enable_gqa=True)

    return Contest(lambda: repeated(theirs), lambda: repeated(ours), REPEATS)


def small_attention(element_type: str) -> Contest:
    q, k, v = tensors = _tensors(element_type)
    return _contest(tensors, lambda: fw.attention(q, k, v, layout="bhsd"))


def small_sdpa(element_type: str) -> Contest:
    tensors = _tensors(element_type)
    return _contest(
        tensors, lambda: fw.torch.scaled_dot_product_attention(*tensors, enable_gqa=True)
    )


def small_switch(element_type: str) -> Contest:
    tensors = _tensors(element_type)
    contest = _contest(tensors, lambda: sdpa(*tensors, enable_gqa=True))
    contest.around_ours = fw.torch.activate
    return contest


def small_cache(element_type: Any) -> Contest:
    q, k, v = tensors = _tensors(element_type)
    cache = fw.PagedCache(
        kv_heads=KV_HEADS, dim=DIM, max_tokens=KEYS, keys=element_type, values=element_type
    )
    sequence = cache.add_sequence()
    cache.append(sequence, k, v, layout="bhsd")
    return _contest(tensors, lambda: cache.attend(sequence, q, layout="bhsd"))
