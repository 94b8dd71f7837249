"""flashway.fla against the recurrence in float64, and under PyTorch's transformations."""

import random
from functools import partial

import pytest
import torch
from torch.nn.functional import normalize, softplus

import flashway as fw
from flashway import fla
from problems import assert_near

FUNCTIONS = [
    fla.chunk_gated_delta_rule,
    fla.fused_recurrent_gated_delta_rule,
    fla.chunk_kda,
    fla.fused_recurrent_kda,
]


def operands(per_channel=False, batch=2, tokens=37, sequences=None, dim=16, v_dim=12, seed=0):
    """Two key heads serve four heads, and the keys have a mean."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "q": normal(batch, tokens, 2, dim),
        "k": normalize(normal(batch, tokens, 2, dim) + 1, dim=-1),
        "v": normal(batch, tokens, 4, v_dim) + 0.5,
        "g": -0.2 * normal(batch, tokens, 4, *[dim] * per_channel).abs(),
        "beta": normal(batch, tokens, 4).sigmoid(),
        "initial_state": normal(sequences or batch, 4, dim, v_dim),
    }


def recurrence(q, k, v, g, beta, initial_state=None, scale=None, normalise=False):
    q, k = (x.double().repeat_interleave(v.shape[2] // k.shape[2], 2) for x in (q, k))
    if normalise:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    g = g.double() if g.ndim == 4 else g.double()[..., None]
    beta = beta.double() if beta.ndim == 4 else beta.double()[..., None]
    state = k.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
    state = state if initial_state is None else initial_state.double()
    outs = [v[:, :0].double()]
    for t in range(v.shape[1]):
        state = state * g[:, t, ..., None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], beta[:, t] * error)
        outs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state)[:, None])
    return torch.cat(outs, 1) * (scale or k.shape[3] ** -0.5), state


def loss_of(results):
    return sum((x.double() * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)


def with_gradients(function, inputs):
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(**leaves)
    return [*results, *torch.autograd.grad(loss_of(results), list(leaves.values()))]


def assert_all_near(got, want, tolerance=1e-5):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.shape == theirs.shape
        assert_near(ours.double(), theirs.double(), tolerance)


@pytest.mark.parametrize("seed", range(48))
def test_random_mixes_match_the_recurrence(seed, kernel_calls):
    choose = random.Random(seed).choice
    function, dtype = (
        FUNCTIONS[seed % 4],
        choose([torch.float32] * 2 + [torch.bfloat16, torch.half]),
    )
    sizes = {"tokens": choose([1, 3, 16, 50]), "dim": choose([7, 32]), "v_dim": choose([5, 32])}
    inputs = operands("kda" in function.__name__, seed=seed, **sizes)
    for name in ("q", "k", "v", "beta"):
        inputs[name] = inputs[name].to(dtype)
        if choose([False, True]):  # Tokens lie innermost after a convolution.
            inputs[name] = inputs[name].movedim(1, -1).contiguous().movedim(-1, 1)
    if choose([False, True]):
        del inputs["initial_state"]
    scale, normalise, v_first = choose([None, 0.7]), choose([False, True]), choose([False, True])

    def ours(initial_state=None, **tensors):
        if v_first and initial_state is not None:
            initial_state = initial_state.mT.contiguous()
        out, state = function(
            **tensors,
            scale=scale,
            initial_state=initial_state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalise,
            state_v_first=v_first,
        )
        assert (out.dtype, state.dtype) == (dtype, torch.float32)
        return out, state.mT if v_first else state

    with kernel_calls(2):
        got = with_gradients(ours, inputs)
    want = with_gradients(lambda **x: recurrence(**x, scale=scale, normalise=normalise), inputs)
    assert_all_near(got, want, 1e-5 if dtype is torch.float32 else 2 * torch.finfo(dtype).eps)
    with torch.no_grad(), kernel_calls(1):
        assert all(map(torch.equal, ours(**inputs), got))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_default_arguments_give_no_state(function):
    inputs = operands("kda" in function.__name__)
    del inputs["initial_state"]
    assert function(**inputs)[1] is None
    got = with_gradients(lambda **x: function(**x)[:1], inputs)
    assert_all_near(got, with_gradients(lambda **x: recurrence(**x)[:1], inputs))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_sequences_are_kept_apart(dtype):
    starts = [0, 20, 20, 21, 37]

    def one_by_one(initial_state, **tokens):
        results = [
            recurrence(**{name: x[:, a:b] for name, x in tokens.items()}, initial_state=state)
            for a, b, state in zip(starts, starts[1:], initial_state.split(1), strict=False)
        ]
        return torch.cat([x[0] for x in results], 1), torch.cat([x[1] for x in results])

    def packed(**inputs):
        offsets = torch.tensor(starts, dtype=dtype)
        return fla.chunk_kda(**inputs, cu_seqlens=offsets, output_final_state=True)

    inputs = operands(True, batch=1, sequences=4)
    want = with_gradients(one_by_one, inputs)
    assert_all_near(with_gradients(packed, inputs), want)
    assert_all_near(torch.func.jvp(lambda x: packed(**x), (inputs,), (inputs,))[0], want[:2])


@pytest.mark.parametrize(
    ("function", "bound"), [*((x, None) for x in FUNCTIONS), (fla.chunk_kda, -5.0)]
)
def test_gates_and_beta_from_their_logits(function, bound):
    inputs = operands("kda" in function.__name__)
    sides = inputs["g"].shape[2:]
    inputs |= {"A_log": torch.linspace(-3, 0, 4), "dt_bias": torch.linspace(-1, 1, sides.numel())}
    options = dict.fromkeys(
        ["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"], True
    )
    options |= {"lower_bound": bound, "safe_gate": True} if bound else {}

    def by_hand(g, beta, A_log, dt_bias, **rest):  # noqa: N803
        rate, g = A_log.exp()[:, None] if g.ndim == 4 else A_log.exp(), g + dt_bias.view(sides)
        g = bound * (rate * g).sigmoid() if bound else -rate * softplus(g)
        return recurrence(g=g, beta=2 * beta.sigmoid(), **rest)

    got = with_gradients(lambda **x: function(**x, **options, output_final_state=True), inputs)
    assert_all_near(got, with_gradients(by_hand, inputs))


def gated(function, bound=None, **options):
    options |= {"use_gate_in_kernel": True, "output_final_state": True}
    return partial(function, **options, **{"lower_bound": bound} if bound else {})


GATES = [*((x, None) for x in FUNCTIONS[::2]), (fla.fused_recurrent_kda, -5.0)]


@pytest.mark.parametrize(("function", "bound"), GATES)
@pytest.mark.parametrize("by_tokens", [False, True])
def test_unused_tokens_reach_no_gradient(function, bound, by_tokens):
    inputs = operands("kda" in function.__name__, batch=1, tokens=12, sequences=2)
    inputs |= {"A_log": torch.linspace(-1, 0, 4), "dt_bias": torch.ones(inputs["g"][0, 0].numel())}
    call = gated(
        function,
        bound,
        cu_seqlens=torch.tensor([2, 5, 9]),
        use_beta_sigmoid_in_kernel=True,
        use_qk_l2norm_in_kernel=True,
    )
    want = with_gradients(call, inputs)
    for name in ("q", "k", "v", "g", "beta"):
        inputs[name][:, :2], inputs[name][:, 9:] = torch.inf, torch.nan
    if by_tokens:
        got = [*torch.func.grad(lambda x: loss_of(call(**x)))(inputs).values()]
        assert_all_near(got, want[2:])
    else:
        assert_all_near(with_gradients(call, inputs), want)


@pytest.mark.parametrize(("function", "bound"), GATES)
def test_no_gate_overflows_where_float64_is_finite(function, bound):
    """Head 0 has ordinary gates from huge factors, 1 keeps all, and 2 and 3 forget at times."""
    inputs = operands("kda" in function.__name__, tokens=20)
    inputs["A_log"] = torch.tensor([110.0, 100, 100, 30])
    inputs["g"][:, :, 0] -= 111
    inputs["g"][:, :, 1] -= 200
    inputs["g"][:, ::3, 2:] += 1
    inputs["g"][:, 1::3, 2:] -= 200

    def by_hand(g, A_log, **rest):  # noqa: N803
        rate, g = A_log.double().exp().view(4, *[1] * (g.ndim - 3)), g.double()
        return recurrence(g=bound * (rate * g).sigmoid() if bound else -rate * softplus(g), **rest)

    want = with_gradients(by_hand, inputs)
    assert all(x.isfinite().all() for x in want)
    assert_all_near(with_gradients(gated(function, bound), inputs), want)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_gates_parameters_count_only_with_the_gate_in_the_kernel(function):
    inputs = operands("kda" in function.__name__)
    unused = {"A_log": torch.ones(4), "dt_bias": torch.ones(4)}
    unused |= {"lower_bound": -5.0} if "kda" in function.__name__ else {}
    assert_all_near(function(**inputs, **unused)[:1], recurrence(**inputs)[:1])


def test_only_chunk_kda_needs_a_parameter_for_its_gate():
    inputs = operands(per_channel=True)
    with pytest.raises(ValueError, match="needs A_log or lower_bound"):
        gated(fla.chunk_kda)(**inputs)
    want = recurrence(**inputs | {"g": -softplus(inputs["g"])})
    assert_all_near(gated(fla.fused_recurrent_kda)(**inputs), want)
    want = recurrence(**inputs | {"g": -2 * inputs["g"].sigmoid()})
    assert_all_near(gated(fla.chunk_kda, -2.0)(**inputs), want)


@pytest.mark.parametrize("function", FUNCTIONS[1::2])
def test_the_recurrent_functions_take_a_beta_for_each_channel(function):
    inputs = operands("kda" in function.__name__, tokens=9)
    inputs["beta"] = inputs["v"].cos().abs()
    with fw.profile() as profile:
        got = with_gradients(partial(function, output_final_state=True), inputs)
    assert_all_near(got, with_gradients(recurrence, inputs))
    assert profile.fallbacks == {"a beta for each channel of V": 1}


def test_a_beta_that_is_left_out_is_one_also_as_a_logit():
    q, k, v, g, beta, _ = operands().values()
    got = fla.fused_recurrent_gated_delta_rule(q, k, v, g, use_beta_sigmoid_in_kernel=True)
    assert_all_near(got[:1], recurrence(q, k, v, g, torch.ones_like(beta).sigmoid())[:1])


def test_the_recurrent_function_adds_its_two_gates_and_needs_none():
    q, k, v, gk, beta, _ = operands(True).values()
    g = operands(seed=1)["g"]
    got = fla.fused_recurrent_gated_delta_rule(q, k, v, g, gk, beta=beta)[0]
    assert_all_near([got], recurrence(q, k, v, gk + g[..., None], beta)[:1])
    got = fla.fused_recurrent_gated_delta_rule(q, k, v)[0]
    assert_all_near([got], recurrence(q, k, v, 0 * g, torch.ones_like(beta))[:1])


def test_no_tokens_pass_the_state_on():
    inputs = operands(tokens=0)
    out, state, *gradients = with_gradients(
        lambda **x: fla.chunk_gated_delta_rule(**x, output_final_state=True), inputs
    )
    assert out.shape == (2, 0, 4, 12) and torch.equal(state, inputs["initial_state"])
    assert torch.equal(gradients[-1], torch.arange(state.numel()).view(state.shape).cos())


def usual_call(**inputs):
    return fla.chunk_gated_delta_rule(
        **inputs, output_final_state=True, use_qk_l2norm_in_kernel=True
    )


def usual_recurrence(**inputs):
    return recurrence(**inputs, normalise=True)


def test_second_derivatives():
    def penalty(function):
        def gradients(**leaves):
            loss = loss_of(x.sin() for x in function(**leaves))
            return torch.autograd.grad(loss, list(leaves.values()), create_graph=True)

        return with_gradients(gradients, operands(tokens=9))

    assert_all_near(penalty(usual_call), penalty(usual_recurrence))


def test_torch_func_takes_the_slow_path_and_is_counted():
    inputs = operands(tokens=9)
    with fw.profile() as profile:
        got = torch.func.grad(lambda x: loss_of(usual_call(**x)))(inputs)
        mapped = torch.vmap(lambda x: usual_call(**x))({n: x[:, None] for n, x in inputs.items()})
    want = with_gradients(usual_recurrence, inputs)
    assert_all_near([*(x[:, 0] for x in mapped), *got.values()], want)
    assert sum(profile.fallbacks.values()) == 2


def test_compiled_with_changing_lengths(kernel_calls):
    compiled = torch.compile(usual_call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (20, 37):
        inputs = operands(tokens=tokens)
        with kernel_calls(2):
            got = with_gradients(compiled, inputs)
        assert all(map(torch.equal, got, with_gradients(usual_call, inputs)))


def test_exported_with_any_number_of_sequences():
    class Packed(torch.nn.Module):
        def forward(self, starts):
            return fla.chunk_gated_delta_rule(**inputs, cu_seqlens=starts)[0]

    inputs = operands(batch=1) | {"initial_state": None}
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Packed(), (torch.tensor([0, 9, 37]),), dynamic_shapes=shapes)
    starts = torch.tensor([0, 4, 20, 21, 37])
    assert torch.equal(program.module()(starts), Packed()(starts))


def test_safe_gate_only_describes_gates_that_the_caller_made():
    inputs = operands(per_channel=True)
    got = fla.chunk_kda(**inputs, safe_gate=True, lower_bound=-5.0)[0]
    assert torch.equal(got, fla.chunk_kda(**inputs)[0])
    with pytest.raises(ValueError, match="needs lower_bound"):
        fla.chunk_kda(**inputs, safe_gate=True, use_gate_in_kernel=True)


def test_the_operator_passes_pytorchs_checks():
    tensors = [x.requires_grad_() for x in operands().values()]
    operator = torch.ops.flashway.delta_rule.default
    torch.library.opcheck(operator, (*tensors, None, None, True, False, True))
    torch.library.opcheck(operator, (*tensors[:3], *[None] * 4, 0.5, False, True, False))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"q": torch.ones(2, 37, 2, 16).double()}, TypeError, "q is torch.float64"),
        ({"q": torch.ones(2, 37, 2, 16).half()}, TypeError, "expected one type"),
        ({"q": torch.ones(2, 37, 2, 16, device="meta")}, ValueError, "on meta"),
        ({"v": torch.ones(37, 4, 12)}, ValueError, "v has the shape"),
        (dict.fromkeys("qk", torch.ones(2, 37, 3, 16)), ValueError, "k's to divide v's"),
        ({"g": torch.ones(2, 37, 4, 16)}, ValueError, r"g has .* expected \[2, 37, 4\]"),
        ({"beta": torch.ones(2, 37, 4, 12)}, ValueError, "beta has the shape"),
        ({"state_v_first": True}, ValueError, "initial_state has the shape"),
        ({"cu_seqlens": torch.tensor([0, 9, 37])}, ValueError, "a batch of 1"),
        ({"cu_seqlens": torch.tensor([0.0, 37.0])}, TypeError, "cu_seqlens"),
        ({"scale": True}, TypeError, "scale is True"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel"),
        ({"use_gate_in_kernel": True}, ValueError, "needs A_log"),
        ({"use_gate_in_kernel": True, "A_log": torch.ones(3)}, ValueError, "A_log has the shape"),
        ({"return_intermediate_states": True}, NotImplementedError, "return_intermediate_states"),
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"head_first": True}, TypeError, "head_first"),
    ],
)
def test_refusals(change, error, words):
    with pytest.raises(error, match=words):
        fla.chunk_gated_delta_rule(**operands() | change)


def test_offsets_past_the_tokens_are_refused():
    with pytest.raises(ValueError, match="from 9 to 38"):
        fla.chunk_kda(**operands(True, batch=1, sequences=2), cu_seqlens=torch.tensor([0, 9, 38]))
