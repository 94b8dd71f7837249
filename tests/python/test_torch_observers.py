"""Whatever records or rewrites PyTorch's operators sees each call, however small it is."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import flashway as fw
import flashway.torch
from flashway import fla, flash_attn
from problems import assert_near


def sdpa(function):
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors), is_causal=True)


def step_with_a_cache(q, k, v):
    caches, turns = (k.clone(), v.clone()), q[0, :, 0, :2]
    new = (q[:, :1], *caches, v[:, :1], k[:, :1], turns.cos(), turns.sin())
    return flash_attn.flash_attn_with_kvcache(*new, cache_seqlens=3)


CALLS = {
    "attention": lambda q, k, v: fw.attention(q, k, v, fw.Causal()),
    "with options": lambda q, k, v: fw.attention(q, k, v, sinks=q[0, 0, :, 0]),
    "weights": lambda q, k, v: fw.weights(q, k, fw.attention(q, k, v, return_lse=True)[1]),
    "sdpa": sdpa(flashway.torch.scaled_dot_product_attention),
    "switch": sdpa(torch.nn.functional.scaled_dot_product_attention),
    "flash_attn": flash_attn.flash_attn_func,
    "kv cache": step_with_a_cache,
    "delta rule": lambda q, k, v: fla.fused_recurrent_gated_delta_rule(q, k / 4, v)[0],
}


def exported(function, tensors):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    return torch.export.export(Module(), tensors, strict=False).module()


RECORDERS = {
    "make_fx": lambda f, tensors: make_fx(f)(*tensors),
    "pre-dispatch": lambda f, tensors: make_fx(f, pre_dispatch=True)(*tensors),
    "functionalize": lambda f, tensors: make_fx(torch.func.functionalize(f))(*tensors),
    "export": exported,
}


def operands(seed):
    return tuple(torch.randn(3, 2, 6, 2, 8, generator=torch.Generator().manual_seed(seed)).clone())


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("call", CALLS)
def test_a_graph_computes_the_result_for_other_inputs(call, recorder):
    want = CALLS[call](*operands(1))
    with flashway.torch.activate():
        graph = RECORDERS[recorder](lambda q, k, v: CALLS[call](q, k, v), operands(0))
        assert_near(graph(*operands(1)), want)


@pytest.mark.parametrize("call", ["sdpa", "switch"])
def test_functionalize_goes_with_gradients_in_either_order(call):
    def loss(q, k, v):
        k = k.clone()
        k[0].mul_(2)
        return CALLS[call](q, k, v).sin().sum()

    grad, functionalize = torch.func.grad, torch.func.functionalize
    want = grad(loss)(*operands(0))
    with flashway.torch.activate():
        assert_near(grad(functionalize(loss))(*operands(0)), want)
        assert_near(functionalize(grad(loss))(*operands(0)), want)


@pytest.mark.parametrize("call", [name for name in CALLS if name != "switch"])
def test_a_function_mode_sees_the_operator(call):
    class Names(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(str(function))
            return function(*args, **kwargs or {})

    names = []
    with Names():
        CALLS[call](*operands(0))
    assert {"flashway.attention.default", "flashway.delta_rule.default"} & set(names)
