"""Models whose indexer chooses fewer keys than they have, on "fw" against their default."""

import pytest
import torch

import flashway as fw
import flashway.transformers
from flashway.transformers import _attention
from flashway.transformers._keys import Keys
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
    "hy_v4": LATENT,
    "qwen4_text": DELTA_RULE
    | {"layer_types": ["linear_attention", "indexed_attention"], "indexer_n_heads": 8}
    | {"indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"]}
    | {"index_n_heads": 2, "index_head_dim": 8, "index_block_size": 5, "index_topk_blocks": 2},
}


@pytest.fixture
def choices(monkeypatch):
    """For each call from which the kernels can gather, the most keys that a query is shown."""
    counts, attend = [], Keys.attend

    def record(keys, query, mask, bias, return_lse):
        if isinstance(mask, fw.BlockSparse):
            counts.append((mask.lists >= 0).sum(-1).max())
        elif bias is not None and bias.isneginf().any():
            counts.append(bias.isfinite().sum(-1).max())
        return attend(keys, query, mask, bias, return_lse)

    monkeypatch.setattr(Keys, "attend", record)
    return counts


def models(family):
    config = tiny_config(family, **FAMILIES[family])
    return tiny_generator(config, "fw"), tiny_generator(config)


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, 2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, choices, kernel_calls):
    ours, default = models(family)
    inputs = {"input_ids": IDS, "attention_mask": PADDING}
    with kernel_calls():
        got = outputs_and_gradient(ours, inputs)
    assert_same(got, outputs_and_gradient(default, inputs))
    assert len(choices) == ours.config.layer_types.count("indexed_attention")
    assert max(choices) <= TOKENS // 4


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family, cache, choices):
    options = {"input_ids": IDS[:2], "attention_mask": PADDING[:2], "cache_implementation": cache}
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    got, want = (model.generate(**options).logits for model in models(family))
    assert_same(got, want)
    assert choices


def test_blocks_are_kept_in_a_call_that_is_handed_back():
    ours, default = (model.double() for model in models("minimax_m3_vl_text"))
    for model in ours, default:
        model.set_experts_implementation("eager")
    with pytest.warns(UserWarning, match="handed back"):
        got = ours(IDS, attention_mask=PADDING).logits
    assert_near(got, default(IDS, attention_mask=PADDING).logits, 1e-6)


def test_blocks_are_kept_when_a_model_is_switched(choices):
    model = models("minimax_m3_vl_text")[1]
    want = model(IDS, attention_mask=PADDING).logits
    for name in "fw", "sdpa":
        model.set_attn_implementation(name)
        assert_near(model(IDS, attention_mask=PADDING).logits, want, 2e-4)
        assert len(choices) == 1


def test_blocks_without_their_mask_are_refused():
    q = torch.ones(1, 2, 8, 4)
    with pytest.raises(NotImplementedError, match="block_indices"):
        _attention.attention(torch.nn.Identity(), q, q, q, block_indices=torch.zeros(1, 2, 8, 1))
