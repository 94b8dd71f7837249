"""One small step of decoding, where Python's overhead outweighs the kernels, against PyTorch's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashway as fw
import flashway.torch
from contests import Contest

REPEATS = 400
HEADS, KV_HEADS, KEYS, DIM = 9, 3, 40, 64

Step = Callable[[], Any]


def _tensors(element_type: str) -> list[Any]:
    dtype = torch.float32 if element_type == "f32" else torch.bfloat16
    shapes = ((HEADS, 1), (KV_HEADS, KEYS), (KV_HEADS, KEYS))
    return [torch.randn(1, *shape, DIM, dtype=dtype) for shape in shapes]


def _contest(theirs: Sequence[Step], ours: Sequence[Step], gradients: bool = False) -> Contest:
    def repeated(steps: Sequence[Step]) -> Any:
        with torch.inference_mode(not gradients):
            for step in list(steps) * (REPEATS // len(steps)):
                out = step()
        return torch.as_tensor(out).detach().float().numpy()

    return Contest(partial(repeated, theirs), partial(repeated, ours), REPEATS)


def _theirs(*tensors: Any) -> Step:
    return partial(sdpa, *tensors, enable_gqa=True)


def _ours(*arrays: Any, **options: Any) -> Step:
    return partial(fw.attention, *arrays, layout="bhsd", **options)


def _switched(steps: Sequence[Step], gradients: bool = False) -> Contest:
    contest = _contest(steps, steps, gradients)
    contest.around_ours = fw.torch.activate
    return contest


def _with_backward(forward: Step, tensors: list[Any]) -> Step:
    d_out = tensors[0].detach().cos()
    return lambda: torch.autograd.grad(forward(), tensors, d_out)[0]


def small_attention(element_type: str) -> Contest:
    tensors = _tensors(element_type)
    return _contest([_theirs(*tensors)], [_ours(*tensors)])


def small_sdpa(element_type: str) -> Contest:
    tensors = _tensors(element_type)
    ours = partial(fw.torch.scaled_dot_product_attention, *tensors, enable_gqa=True)
    return _contest([_theirs(*tensors)], [ours])


def small_switch(element_type: str) -> Contest:
    return _switched([_theirs(*_tensors(element_type))])


def small_cache(element_type: str) -> Contest:
    q, k, v = _tensors(element_type)
    cache = fw.PagedCache(kv_heads=KV_HEADS, dim=DIM)
    sequence = cache.add_sequence()
    cache.append(sequence, k, v, layout="bhsd")
    return _contest([_theirs(q, k, v)], [partial(cache.attend, sequence, q, layout="bhsd")])


def small_bias(element_type: str) -> Contest:
    tensors = _tensors(element_type)
    bias = torch.randn(1, HEADS, 1, KEYS, dtype=tensors[0].dtype)
    return _contest([_theirs(*tensors, bias)], [_ours(*tensors, bias=bias)])


def small_numpy(element_type: str) -> Contest:
    """NumPy has no bfloat16 of its own, so the second type is float16."""
    tensors = [x if element_type == "f32" else x.half() for x in _tensors("f32")]
    return _contest([_theirs(*tensors)], [_ours(*(x.numpy() for x in tensors))])


def small_recorded(element_type: str) -> Contest:
    """Forward alone, while autograd records it."""
    tensors = [x.requires_grad_() for x in _tensors(element_type)]
    return _contest([_theirs(*tensors)], [_ours(*tensors)], gradients=True)


def small_gradients(element_type: str) -> Contest:
    tensors = [x.requires_grad_() for x in _tensors(element_type)]
    theirs, ours = (_with_backward(way(*tensors), tensors) for way in (_theirs, _ours))
    return _contest([theirs], [ours], gradients=True)


def small_switch_gradients(element_type: str) -> Contest:
    tensors = [x.requires_grad_() for x in _tensors(element_type)]
    return _switched([_with_backward(_theirs(*tensors), tensors)], gradients=True)


def small_first_call(element_type: str) -> Contest:
    """Each call has strides of its own, so that none finds a plan, as in a step's first layer."""
    q, k, v = _tensors(element_type)
    keys = [k.as_strided(k.shape, (n, *k.stride()[1:])) for n in range(REPEATS)]
    theirs, ours = ([way(q, x, v) for x in keys] for way in (_theirs, _ours))
    return _contest(theirs, ours)
