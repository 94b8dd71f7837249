"""Models whose indexer chooses fewer keys than they have, on "fw" against their default."""

import pytest
import torch

import flashway as fw
import flashway.transformers
from flashway.transformers import _attention
from problems import assert_near
from tiny_models import (
    DELTA_RULE,
    IS_OLDER,
    VOCABULARY,
    outputs_and_gradient,
    tiny_config,
    tiny_generator,
)

pytestmark = pytest.mark.skipif(IS_OLDER, reason="its indexers have another form")

TOKENS = 48
IDS = torch.randint(5, VOCABULARY, (3, TOKENS), generator=torch.Generator().manual_seed(0))
PADDING = torch.tensor([[1] * TOKENS, [0] * 7 + [1] * (TOKENS - 7), [1] * 30 + [0] * (TOKENS - 30)])
LATENT = {"index_topk": 6, "index_n_heads": 8, "index_head_dim": 16}
FAMILIES = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT,
    "qwen4_text": DELTA_RULE
    | {"layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 8}
    | {"indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"]}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 5, "index_topk_blocks": 2},
}


@pytest.fixture
def lists(monkeypatch):
    """The lists that calls of the kernels were given."""
    given = []

    def record(chosen, size):
        given.append(chosen)
        return fw.BlockSparse(chosen, size)

    monkeypatch.setattr(_attention, "BlockSparse", record)
    return given


def models(family):
    config = tiny_config(family, **FAMILIES[family])
    return tiny_generator(config, "fw"), tiny_generator(config)


def assert_same(got, want, tolerance=2e-4):
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, lists, kernel_calls):
    ours, default = models(family)
    inputs = {"input_ids": IDS, "attention_mask": PADDING}
    with kernel_calls():
        got = outputs_and_gradient(ours, inputs)
    assert_same(got, outputs_and_gradient(default, inputs))
    assert len(lists) == ours.config.layer_types.count("indexed_attention")
    assert all(x.shape[-1] <= TOKENS // 4 for x in lists)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family, cache, lists):
    options = {"input_ids": IDS[:2], "attention_mask": PADDING[:2], "cache_implementation": cache}
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(**options).logits for model in models(family))
    assert_same(got, want)
    assert lists


def test_blocks_are_kept_in_a_call_that_is_handed_back():
    ours, default = (model.double() for model in models("minimax_m3_vl_text"))
    for model in ours, default:
        model.set_experts_implementation("eager")
    with pytest.warns(UserWarning, match="handed back"):
        got = ours(IDS, attention_mask=PADDING).logits
    assert_near(got, default(IDS, attention_mask=PADDING).logits, 1e-6)


def test_blocks_are_kept_when_a_model_is_switched(lists):
    model = models("minimax_m3_vl_text")[1]
    want = model(IDS, attention_mask=PADDING).logits
    for name in "fw", "sdpa":
        model.set_attn_implementation(name)
        assert_near(model(IDS, attention_mask=PADDING).logits, want, 2e-4)
        assert len(lists) == 1


def test_blocks_without_their_mask_are_refused():
    q = torch.ones(1, 2, 8, 4)
    with pytest.raises(NotImplementedError, match="block_indices"):
        _attention.attention(torch.nn.Identity(), q, q, q, block_indices=torch.zeros(1, 2, 8, 1))


@pytest.mark.parametrize(
    ("key", "value", "uses_lists"),
    [(3, -torch.inf, True), (3, 2.0, False), (20, 0.0, False), (0, 0.0, True)],
    ids=["hides_a_chosen_key", "adds_to_one", "shows_another", "shows_the_first"],
)
def test_the_mask_wins_over_the_indices(key, value, uses_lists, lists):
    q, k, v = torch.randn(3, 1, 2, 32, 8, generator=torch.Generator().manual_seed(0))
    indices = torch.tensor([3, 9, 9, 17, -1, 32]).expand(1, 32, -1)
    mask = torch.full((1, 1, 32, 32), torch.finfo(torch.float32).min)
    mask[..., [3, 9, 17]] = 0
    mask[..., key] = value
    got, _ = _attention.attention(torch.nn.Identity(), q, k, v, mask, indices=indices)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    assert_near(got.transpose(1, 2), want, 1e-5)
    assert bool(lists) == uses_lists
