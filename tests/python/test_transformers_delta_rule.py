"""transformers' models with layers of the gated delta rule, on "fw" against their default."""

import pickle

import pytest
import torch

import flashway as fw
import flashway.transformers
from problems import assert_near
from tiny_models import (
    DELTA_RULE,
    IDS,
    IS_OLDER,
    generated,
    outputs_and_gradient,
    tiny_config,
    tiny_generator,
    tiny_inputs,
    tiny_model,
)

pytestmark = pytest.mark.skipif(IS_OLDER, reason="its layers pass no keywords to the delta rule")

LAYERS = ["linear_attention", "linear_attention", "full_attention"]
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
FAMILIES = {
    "qwen3_5_text": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE,
    "qwen3_next": DELTA_RULE,
    "olmo_hybrid": DELTA_RULE,
    "lara_mini": DELTA_RULE,
    "qwen4_text": DELTA_RULE,
    "qwen4_moe_text": DELTA_RULE,
    "qwen4_exp_text": DELTA_RULE | INDEXER,
    "kimi_linear": {},
    "bailing_hybrid": {},
    "glm5_next_text": {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4},
}


def config_of(model_type="qwen3_5_text"):
    changes = FAMILIES[model_type] | {"layer_types": LAYERS, "num_hidden_layers": len(LAYERS)}
    return tiny_config(model_type, **changes)


def assert_same(got, want, tolerance=2e-4):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_layer_trains_and_decodes_on_the_kernels(model_type, kernel_calls):
    default, ours = (tiny_model(config_of(model_type), x) for x in (None, "fw"))
    inputs = tiny_inputs(default)
    with kernel_calls(2 * len(LAYERS)):
        got = outputs_and_gradient(ours, inputs)
    with kernel_calls(0):
        assert_same(got, outputs_and_gradient(default, inputs))

    @torch.no_grad()
    def in_steps(model):
        cache, outs = None, []
        for ids in IDS.split([8, 1, 1, 4], 1):
            result = model(ids, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            outs.append(result.last_hidden_state)
        return outs

    with kernel_calls(4 * len(LAYERS)):
        assert_same(in_steps(ours), in_steps(default))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_generation(options, kernel_calls):
    want = generated(tiny_generator(config_of()), **options)
    with kernel_calls(5 * len(LAYERS)):
        got = generated(tiny_generator(config_of(), "fw"), **options)
    assert torch.equal(got.sequences, want.sequences)
    assert_same(got.logits, want.logits)


def test_drafted_tokens_roll_back(kernel_calls):
    prompt = IDS[:1, :4].repeat(1, 3)
    options = {"max_new_tokens": 8, "do_sample": False, "prompt_lookup_num_tokens": 3}
    want = tiny_generator(config_of()).generate(prompt, **options)
    with kernel_calls():
        assert torch.equal(tiny_generator(config_of(), "fw").generate(prompt, **options), want)


def test_the_text_part_of_a_model_with_several(kernel_calls):
    config = tiny_config("qwen3_5", text_config=config_of().to_dict())
    want = tiny_model(config)(IDS).last_hidden_state
    with kernel_calls(len(LAYERS)):
        assert_same([tiny_model(config, "fw")(IDS).last_hidden_state], [want])


def test_gradient_checkpointing(kernel_calls):
    default, ours = (tiny_model(config_of(), x).train() for x in (None, "fw"))
    ours.gradient_checkpointing_enable()
    inputs = {"input_ids": IDS, "use_cache": False}
    with kernel_calls(3 * len(LAYERS)):
        assert_same(outputs_and_gradient(ours, inputs), outputs_and_gradient(default, inputs))


@torch.no_grad()
def test_bfloat16_and_autocast_are_as_near_to_float32_as_the_default(kernel_calls):
    def errors(implementation):
        model = tiny_model(config_of(), implementation)
        with torch.autocast("cpu"):
            mixed = model(IDS).last_hidden_state
        return [(x - exact).norm() for x in (mixed, model.bfloat16()(IDS).last_hidden_state)]

    exact = tiny_model(config_of())(IDS).last_hidden_state
    with kernel_calls(2 * len(LAYERS)):
        assert all(0 < a < 1.5 * b for a, b in zip(errors("fw"), errors(None), strict=True))


@torch.no_grad()
def test_compiled_and_exported(kernel_calls):
    model, options = tiny_model(config_of(), "fw"), {"use_cache": False}
    want = tiny_model(config_of())(IDS, **options).last_hidden_state
    exported = torch.export.export(model, (IDS,), options).module()
    for traced in (torch.compile(model, fullgraph=True, backend="aot_eager"), exported):
        with kernel_calls(len(LAYERS)):
            assert_same([traced(IDS, **options).last_hidden_state], [want])


def test_a_model_that_leaves_fw_leaves_the_kernels(kernel_calls):
    model = tiny_model(config_of(), "fw")
    with kernel_calls(len(LAYERS)):
        model(IDS)
    model.set_attn_implementation("sdpa")
    with kernel_calls(0):
        model(IDS)


@pytest.mark.filterwarnings("ignore:flashway")
def test_float64_goes_back_and_is_counted():
    default, ours = (tiny_model(config_of(), x).double() for x in (None, "fw"))
    with fw.profile() as profile:
        assert_same([ours(IDS).last_hidden_state], [default(IDS).last_hidden_state])
    assert profile.fallbacks == {"float64": len(LAYERS)}


LENGTHS = [5, 1, 2, 6]
OFFSETS = torch.tensor([0, *LENGTHS]).cumsum(0).int()
POSITIONS = {"position_ids": torch.cat([torch.arange(n) for n in LENGTHS])[None]}
FLASH = POSITIONS | {
    "cu_seq_lens_q": OFFSETS,
    "cu_seq_lens_k": OFFSETS,
    "seq_idx": torch.arange(len(LENGTHS)).repeat_interleave(torch.tensor(LENGTHS))[None],
}


@pytest.mark.parametrize("marks", [POSITIONS, FLASH], ids=["positions", "offsets"])
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear"])
def test_packed_documents_give_what_each_gives_alone(model_type, marks, kernel_calls):
    def with_gradients(model, out):
        weights = list(model.layers[0].parameters())
        return [out, *torch.autograd.grad(out.sin().sum(), weights, materialize_grads=True)]

    default, ours = (tiny_model(config_of(model_type), x) for x in (None, "fw"))
    alone = [default(ids).last_hidden_state for ids in IDS[:1].split(LENGTHS, 1)]
    with kernel_calls(2 * len(LAYERS)):
        got = with_gradients(ours, ours(IDS[:1], **marks).last_hidden_state)
    assert_same(got, with_gradients(default, torch.cat(alone, 1)), 1e-3)


@torch.no_grad()
def test_packed_documents_in_a_compiled_model(kernel_calls):
    model, options = tiny_model(config_of(), "fw"), POSITIONS | {"use_cache": False}
    want = model(IDS[:1], **options).last_hidden_state
    with kernel_calls(len(LAYERS)):
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS[:1], **options)
    assert_same([got.last_hidden_state], [want])


@torch.no_grad()
def test_the_last_document_of_each_row_leaves_its_state():
    default, ours = (tiny_model(config_of(), x) for x in (None, "fw"))
    positions = torch.stack([POSITIONS["position_ids"][0], torch.arange(14) % 9])
    got = ours(IDS[:2], position_ids=positions).past_key_values.get_recurrent_state(1)
    for row, start in enumerate([8, 9]):
        want = default(IDS[row : row + 1, start:]).past_key_values.get_recurrent_state(1)
        assert_near(got[row], want[0], 2e-4)


@pytest.mark.filterwarnings("ignore:flashway")
def test_positions_without_values():
    model = tiny_model(config_of(), "fw")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(mode.from_tensor(IDS), **POSITIONS, use_cache=False)[0].shape == (3, 14, 32)


def test_models_can_be_pickled_after_a_call(kernel_calls):
    default, ours = (tiny_model(config_of(), x) for x in (None, "fw"))
    ours(IDS)
    default, ours = pickle.loads(pickle.dumps((default, ours)))
    with kernel_calls(len(LAYERS)):
        assert_same([ours(IDS).last_hidden_state], [default(IDS).last_hidden_state])
