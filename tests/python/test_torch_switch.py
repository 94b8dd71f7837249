"""Programs give with activate() what they give without: values, gradients, strides and types."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import flashway as fw
import flashway.torch
from flashway.torch import scaled_dot_product_attention as ours
from problems import assert_near, run_python

SHARES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 8e-3}


def assert_same(got, want, share=1e-4):
    assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
    assert_near(got, want, share)


def strides_of(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def draw_tensor(rng, shape, dtype):
    """With a mean, an outlier channel, and its leading axes in any order in memory."""
    order = list(range(len(shape) - (rng.random() < 0.9)))
    rng.shuffle(order)
    order += range(len(order), len(shape))
    x = torch.randn(shape) + torch.randn(shape[-1]) / 2
    x[..., 0] *= 2
    return torch.empty_permuted(shape, order, dtype=dtype).copy_(x)


def draw_mask(rng, shape, dtype):
    """Some of its rows hide every key."""
    shape = [rng.choice([1, n, n]) for n in shape[:-1]] + [shape[-1]]
    visible = torch.rand(shape[-rng.choice([2, len(shape)]) :]) < 0.7
    visible &= torch.rand(*visible.shape[:-1], 1) < rng.choice([0.8, 1])
    kind = rng.choice(["bool", "infinite", "lowest", "bias"])
    if kind == "bool":
        return visible
    if kind == "bias":
        return torch.randn(visible.shape, dtype=dtype).requires_grad_(rng.random() < 0.5)
    hidden = -torch.inf if kind == "infinite" else torch.finfo(dtype).min
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, hidden)


def draw_call(rng):
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    batch = rng.choice([(2,), (2,), (1,), (), (2, 2)])
    kv_heads, group = rng.randint(1, 3), rng.choice([1, 1, 2])
    queries, keys, dim = rng.randint(2, 80), rng.randint(2, 80), rng.randint(2, 24)
    tensors = [
        draw_tensor(rng, (*batch, heads, tokens, size), dtype).requires_grad_()
        for heads, tokens, size in (
            (kv_heads * group, queries, dim),
            (kv_heads, keys, dim),
            (kv_heads, keys, rng.choice([dim, dim, dim, 5])),
        )
    ]
    options = {"scale": rng.choice([None, 0.3]), "enable_gqa": group > 1 and kv_heads > 1}
    if rng.random() < 0.6:
        tensors.append(draw_mask(rng, (*tensors[0].shape[:-1], keys), dtype))
    else:
        options["is_causal"] = rng.random() < 0.5
    return tensors, options


def with_gradients(out, tensors):
    d_out = 1e-3 * torch.arange(out.numel()).reshape(out.shape).cos()
    inputs = [x for x in tensors if x.requires_grad]
    return [out, *torch.autograd.grad(out, inputs, d_out.to(out.dtype) * 64)]


@pytest.mark.parametrize("seed", range(300))
def test_a_random_call(seed, kernel_calls):
    torch.manual_seed(seed)
    tensors, options = draw_call(random.Random(seed))
    want = with_gradients(theirs(*tensors, **options), tensors)
    with fw.profile() as profile, fw.torch.activate():
        got = with_gradients(theirs(*tensors, **options), tensors)
    assert set(profile.fallbacks) <= {"the gradient of a row that a finite mask hides wholly"}
    assert profile.calls + len(profile.fallbacks) == 2
    share = SHARES[want[0].dtype]
    for pair in zip(got, want, strict=True):
        assert_same(*pair, share)
    with kernel_calls(2):
        direct = ours(*tensors, **options)
        with torch.no_grad():
            without_graph = ours(*tensors, **options)
    for out in (got[0], direct, without_graph):
        assert_same(out, want[0], share)
        assert strides_of(out) == strides_of(want[0])


def draw_model(rng):
    """A module, and a function that runs it on [3, 12, 16] with masks that users pass."""
    lengths = torch.tensor([12, rng.randint(1, 12), rng.randint(1, 12)])
    padding = torch.arange(12) >= lengths[:, None] if rng.random() < 0.7 else None
    causal = torch.ones(12, 12).triu(1).bool() if rng.random() < 0.4 else None
    sizes = {"d_model": 16, "nhead": 2, "dim_feedforward": 16, "dropout": 0.0, "batch_first": True}
    sizes |= {"norm_first": rng.random() < 0.3, "activation": "gelu"}
    kind = rng.choice(["attention", "layer", "encoder", "decoder"])
    if kind == "attention":
        model = nn.MultiheadAttention(16, 2, batch_first=True, add_bias_kv=rng.random() < 0.2)
        return model, lambda x: model(x, x, x, padding, need_weights=False, attn_mask=causal)[0]
    if kind == "decoder":
        model = nn.TransformerDecoderLayer(**sizes)
        return model, lambda x: model(x, x.flip(1), causal, memory_key_padding_mask=padding)
    model = nn.TransformerEncoderLayer(**sizes)
    if kind == "encoder":
        model = nn.TransformerEncoder(model, 2, enable_nested_tensor=not sizes["norm_first"])
    return model, lambda x: model(x, causal, padding)


def in_mode(mode, model, run, x):
    model.train(mode not in ("no_grad", "inference"))
    if mode in ("no_grad", "inference"):
        with torch.no_grad() if mode == "no_grad" else torch.inference_mode():
            return [run(x)]
    if mode == "per-sample gradients":
        return [torch.vmap(torch.func.grad(lambda x: run(x).sin().sum()))(torch.stack([x, -x]))]
    with torch.autocast("cpu", enabled=mode == "autocast"):
        out = run(x)
    return with_gradients(out, [x, next(model.parameters())])


@pytest.mark.filterwarnings("ignore:.*(nested tensors|batching rule)")
@pytest.mark.parametrize("seed", range(100))
def test_a_random_model(seed, kernel_calls):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    model, run = draw_model(rng)
    mode = rng.choice(["train", "no_grad", "inference", "autocast", "per-sample gradients"])
    x = draw_tensor(rng, (3, 12, 16), torch.float32).requires_grad_(mode in ("train", "autocast"))
    want = in_mode(mode, model, run, x)
    with kernel_calls(), fw.torch.activate():
        got = in_mode(mode, model, run, x)
    for pair in zip(got, want, strict=True):
        assert_same(*pair, 5e-2 if mode == "autocast" else 1e-4)
    assert strides_of(got[0]) == strides_of(want[0])


@pytest.mark.parametrize("dtype", SHARES)
@pytest.mark.parametrize("v_dim", [8, 5], ids=["fused", "unfused"])
def test_a_whole_row_of_the_lowest_number(dtype, v_dim):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 2, 70, dim, dtype=dtype).requires_grad_() for dim in (8, 8, v_dim)]
    mask = torch.full((70, 70), torch.finfo(dtype).min, dtype=dtype).triu()
    want = with_gradients(theirs(*tensors, mask), tensors)
    with fw.profile() as profile, fw.torch.activate():
        got = with_gradients(theirs(*tensors, mask), tensors)
    assert profile.calls > 0 and want[0][:, :, 0].abs().max() > 0.05
    assert_same(got[0][:, :, 0], want[0][:, :, 0], SHARES[dtype])
    for pair in zip(got, want, strict=True):
        assert_same(*pair, SHARES[dtype])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_leaves_zeros_in_its_padding(kernel_calls):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, batch_first=True), 2).eval()
    padding = torch.arange(128) >= torch.tensor([128, 16, 32, 20, 50, 24, 40, 30])[:, None]
    x = torch.randn(8, 128, 32)
    with torch.no_grad():
        want = encoder(x, src_key_padding_mask=padding)
        with kernel_calls(2), fw.torch.activate():
            got = encoder(x, src_key_padding_mask=padding)
    assert not got[padding].any()
    assert_same(got, want)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("need_weights", [False, True])
def test_nested_tensors_into_multihead_attention(need_weights):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.randn(n, 16) for n in (5, 9)])
    with torch.no_grad():
        want = layer(x, x, x, need_weights=need_weights)
        with fw.profile() as profile, fw.torch.activate():
            got = layer(x, x, x, need_weights=need_weights)
    assert_same(got[0].to_padded_tensor(0), want[0].to_padded_tensor(0))
    if need_weights:
        assert_same(got[1], want[1])
        assert profile.fallbacks == {"need_weights=True": 1}
    else:
        assert got[1] is None and (profile.calls, profile.fallbacks) == (1, {})


def test_the_fused_layer_gives_nan_to_a_row_without_keys_as_pytorch_does(kernel_calls):
    layer = nn.MultiheadAttention(16, 2, batch_first=True).eval()
    x, padding = torch.randn(2, 4, 16), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]]).bool()
    with torch.no_grad():
        want = layer(x, x, x, padding, need_weights=False)[0]
        with kernel_calls(1), fw.torch.activate():
            assert_same(layer(x, x, x, padding, need_weights=False)[0], want)


@pytest.mark.parametrize("function", [theirs, ours])
def test_a_result_with_dropout_can_be_viewed_and_changed_in_place(function, kernel_calls):
    x = torch.randn(2, 9, 3, 8).transpose(1, 2).requires_grad_()
    with kernel_calls(2), fw.torch.activate():
        out = function(x, x, x, dropout_p=0.1)
        out += 1
        out.view(6, 9, 8).sum().backward()
    assert x.grad.abs().max() > 0.1


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("function", [theirs, ours])
@pytest.mark.parametrize("v_dim", [8, 5], ids=["fused", "unfused"])
def test_tensor_subclasses(function, v_dim, kernel_calls):
    tensors = [torch.randn(1, 2, 9, dim) for dim in (8, 8, v_dim)]
    want, doubled = theirs(*tensors), theirs(*(2 * x for x in tensors))
    with fw.torch.activate():
        with kernel_calls(1):
            tagged = function(*(x.as_subclass(Tagged) for x in tensors))
        both = function(*(TwoTensor(x, 2 * x) for x in tensors))
    assert_same(tagged, want.as_subclass(Tagged))
    assert_same(both.a, want)
    assert_same(both.b, doubled)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("function", [theirs, ours])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors_go_back_to_pytorch(function, layout):
    rows = [torch.randn(n, 2, 8) for n in (5, 9)]
    x = torch.nested.nested_tensor(rows, layout=layout).transpose(1, 2)
    x = x.contiguous() if layout == torch.strided else x
    with fw.torch.activate():
        got = function(x, x, x)
    for out, row in zip(got.unbind(), rows, strict=True):
        assert_near(out, theirs(*[row.transpose(0, 1)] * 3))


def test_our_function_hands_float64_to_pytorch():
    x = torch.randn(1, 2, 9, 8, dtype=torch.float64)
    with fw.profile() as profile:
        assert torch.equal(ours(x, x, x), theirs(x, x, x))
    assert (profile.calls, profile.fallbacks) == (0, {"float64": 1})


def test_a_bad_call_raises_pytorchs_own_error():
    x = torch.randn(1, 2, 9, 8)
    with fw.torch.activate(), pytest.raises(RuntimeError, match="size"):
        theirs(x, x[..., :3], x)


@pytest.mark.parametrize("function", [theirs, ours])
@pytest.mark.parametrize("v_dim", [8, 5], ids=["fused", "unfused"])
def test_flops_are_counted(function, v_dim, kernel_calls):
    tensors = [torch.randn(2, 3, 9, dim, requires_grad=True) for dim in (8, 8, v_dim)]
    # PyTorch 2.10 counts nothing for its fused operator, so ours is held to the unfused count.
    backends = [SDPBackend.MATH] + ([] if function is ours else [SDPBackend.FLASH_ATTENTION])
    with sdpa_kernel(backends), FlopCounterMode(display=False) as want:
        theirs(*tensors)
    with kernel_calls(1), fw.torch.activate(), FlopCounterMode(display=False) as got:
        function(*tensors)
    assert got.get_total_flops() == want.get_total_flops()
    with FlopCounterMode(display=False) as both_passes:
        ours(*tensors).sum().backward()
    assert both_passes.get_total_flops() == 2 * 6 * 81 * (4 * 8 + 3 * v_dim)


class Attend(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x, x, x[..., :5], is_causal=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Flatten(0, 1), nn.TransformerEncoderLayer(8, 2, 8)),
        Attend(theirs),
        Attend(ours),
    ],
    ids=["layer", "unfused", "our function"],
)
def test_export_to_onnx(model, dynamo, tmp_path):
    import onnxruntime

    x, model = torch.randn(1, 2, 9, 8), copy.deepcopy(model).eval()
    with fw.torch.activate():
        torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_near(got, model(x))


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_program_exported_under_the_switch_is_pytorchs_own(decomposed):
    x, tokens = torch.randn(1, 2, 9, 8), {2: torch.export.Dim("tokens", min=2)}
    with fw.torch.activate():
        exported = torch.export.export(Attend(theirs), (x,), dynamic_shapes=(tokens,))
        exported = exported.run_decompositions() if decomposed else exported
    assert "flashway" not in str(exported.graph)
    x = torch.randn(1, 2, 14, 8)
    assert_near(exported.module()(x), Attend(theirs)(x))


@pytest.mark.parametrize("function", [theirs, ours])
@pytest.mark.parametrize("v_dim", [8, 5], ids=["fused", "unfused"])
def test_symbolic_shapes_compile_once(function, v_dim, kernel_calls):
    torch.compiler.reset()

    def attend(function, x):
        return function(x, x, x[..., :v_dim], is_causal=True)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 14):
        x = torch.randn(2, tokens, 3, 8).transpose(1, 2)
        stance = torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile")
        with kernel_calls(1), fw.torch.activate(), stance:
            got = compiled(function, x)
        assert_same(got, attend(theirs, x))
        assert strides_of(got) == strides_of(attend(theirs, x))


@pytest.mark.parametrize("backend", [None, SDPBackend.MATH])
def test_pytorchs_choice_of_kernel_is_foreseen(backend):
    from flashway.torch._sdpa import pytorch_fuses

    with torch.nn.attention.sdpa_kernel(backend) if backend else contextlib.nullcontext():
        for seed in range(200):
            tensors, options = draw_call(random.Random(seed))
            fused = torch._fused_sdp_choice(*tensors, **options) == SDPBackend.FLASH_ATTENTION.value
            assert pytorch_fuses(*[*tensors, None][:4], 0.0, options["enable_gqa"]) == fused, seed


def test_the_switch_may_go_on_and_off_while_another_thread_attends():
    code = """
import sys, threading, torch, flashway.torch as fw
sys.setswitchinterval(1e-5)
x, is_over = torch.ones(1, 1, 2, 8), False
def attend():
    while not is_over:
        assert torch.nn.functional.scaled_dot_product_attention(x, x, x).sum() == 16
    print("ended")
thread = threading.Thread(target=attend)
thread.start()
for _ in range(300):
    with fw.activate():
        pass
is_over = True
thread.join()
"""
    assert run_python("-c", code) == "ended\n"


def test_a_checkpoint_is_recomputed_after_the_switch_is_off():
    x = torch.randn(2, 3, 9, 8, requires_grad=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    with fw.torch.activate():
        attend(x, x, x)
        out = torch.utils.checkpoint.checkpoint(attend, x, x, x, use_reentrant=False)
    got, want = (torch.autograd.grad(y.square().sum(), x)[0] for y in (out, attend(x, x, x)))
    assert_near(got, want, 1e-5)
