"""attn_implementation="fw" against eager attention, on tiny random models."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import flashway as fw
import flashway.transformers
from problems import assert_near, assert_values

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "qwen3": GROUPED,
    "gemma2": {
        **GROUPED,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.5,
        "query_pre_attn_scalar": 4,
    },
    "gpt_oss": {**GROUPED, **EXPERTS, "sliding_window": 5},
    "llama4_text": {**GROUPED, **EXPERTS, "attention_chunk_size": 4, "intermediate_size_mlp": 32},
    "gpt2": {},
    "gpt_neox": {},
    "phi": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
}
ENCODERS = {"bert": {}, "modernbert": {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}}
TRANSLATORS = {
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.2},
}
# These accept the name, and then do their own attention with the mask.
OUTSIDERS = {"bloom": {}, "mpt": {}}
FAMILIES = DECODERS | ENCODERS | TRANSLATORS | OUTSIDERS

IDS = torch.randint(3, 40, (3, 14), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(14) >= torch.tensor([[0], [3], [9]])).long()


def models(family):
    """The same weights with eager attention and with ours."""
    auto = transformers.AutoModelForCausalLM
    if family in ENCODERS | TRANSLATORS:
        auto = (
            transformers.AutoModelForMaskedLM
            if family in ENCODERS
            else transformers.AutoModelForSeq2SeqLM
        )
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    pair = []
    for name in ("eager", "fw"):
        torch.manual_seed(0)
        pair.append(auto.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    return pair


def assert_same(pair, real, **inputs):
    """The logits of the real tokens, and the gradients of all weights."""
    results = []
    for model in pair:
        logits = model(**inputs).logits[real]
        gradients = torch.autograd.grad(
            logits.sin().sum(), list(model.parameters()), materialize_grads=True
        )
        results.append((logits, torch.cat([x.flatten() for x in gradients])))
    for want, got in zip(*results, strict=True):
        assert_near(got, want, 2e-4)


@pytest.fixture
def no_dense_mask(monkeypatch):
    """Fails if "fw" makes a mask for every pair."""
    eager_mask = masking_utils.eager_mask

    def only_for_one_query(batch, queries, *arguments, **options):
        assert queries == 1
        return eager_mask(batch, queries, *arguments, **options)

    monkeypatch.setattr(masking_utils, "eager_mask", only_for_one_query)


@pytest.mark.parametrize("family", DECODERS | ENCODERS | TRANSLATORS)
@pytest.mark.parametrize(
    "mask", [torch.ones_like(LEFT), LEFT, LEFT.flip(1)], ids=["none", "left", "right"]
)
def test_padding(family, mask, kernel_calls, no_dense_mask):
    inputs = {"input_ids": IDS, "attention_mask": mask}
    real = mask.bool()
    if family in TRANSLATORS:
        inputs["decoder_input_ids"], real = IDS[:, :6], ...
    with kernel_calls():
        assert_same(models(family), real, **inputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text"])
def test_packed_documents(family, kernel_calls, no_dense_mask):
    positions = torch.cat([torch.arange(n) for n in (3, 9, 2)]).expand(3, -1)
    with kernel_calls():
        assert_same(models(family), ..., input_ids=IDS, position_ids=positions, use_cache=False)


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "gemma2", "gpt_oss", "llama4_text", "gpt2", "t5"]
)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(family, cache, kernel_calls, no_dense_mask):
    options = {
        "max_new_tokens": 6,
        "cache_implementation": cache,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    if family == "t5":
        options["decoder_start_token_id"] = 1
    with kernel_calls():
        want, got = (
            model.generate(IDS, attention_mask=LEFT, **options).logits for model in models(family)
        )
    assert_near(torch.stack(got), torch.stack(want), 2e-4)


def generate(model, cache=None, **options):
    options = {
        "max_new_tokens": 8,
        "output_logits": True,
        "return_dict_in_generate": True,
        **options,
    }
    return model.generate(IDS, attention_mask=LEFT, past_key_values=cache, **options)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "llama4_text", "gpt2"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_from_a_paged_cache(family, beams, kernel_calls, monkeypatch):
    eager, ours = models(family)
    monkeypatch.delattr(fw.PagedCache, "read")  # The pages are attended to where they lie.
    with kernel_calls(2 * 8):
        got = generate(ours, fw.transformers.PagedCache(keys="f32", values="f32"), num_beams=beams)
    want = generate(eager, num_beams=beams)
    assert torch.equal(got.sequences, want.sequences)
    assert_near(torch.stack(got.logits), torch.stack(want.logits), 2e-4)


def test_a_paged_cache_quantises_rolls_back_and_serves_any_attention():
    eager, ours = models("llama")
    want = eager(IDS).logits[:, 9:]
    for model in (eager, ours):
        cache = fw.transformers.PagedCache(keys="int8", values="int8")
        with torch.no_grad():
            model(IDS[:, :12], past_key_values=cache)
            cache.crop(-3)
            got = model(IDS[:, 9:], past_key_values=cache).logits
        assert_near(got, want, 0.03)
        assert not torch.allclose(got, want, atol=1e-4)
        cache.reset()
        assert cache.get_seq_length() == 0 == cache.layers[0].pages.bytes_used()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_prompt_in_chunks(family, no_dense_mask):
    eager, ours = models(family)
    cache = ours(IDS[:, :9], attention_mask=LEFT[:, :9]).past_key_values
    got = ours(IDS[:, 9:], attention_mask=LEFT, past_key_values=cache).logits
    assert_near(got, eager(IDS, attention_mask=LEFT).logits[:, 9:], 2e-4)


@pytest.mark.parametrize("family", OUTSIDERS)
def test_a_model_with_its_own_attention_gets_the_mask_that_it_expects(family, kernel_calls):
    with kernel_calls(0):
        assert_same(models(family), LEFT.bool(), input_ids=IDS, attention_mask=LEFT)


def test_left_padding_gives_the_logits_of_the_tokens_alone():
    model = models("llama")[1]
    mask = torch.tensor([[0, 0, 1, 1, 1]])
    padded = model(torch.tensor([[0, 0, 5, 6, 7]]), mask, (mask.cumsum(1) - 1).clamp(min=0))
    assert_near(padded.logits[:, 2:], model(torch.tensor([[5, 6, 7]])).logits)


def test_a_static_caches_empty_slots_are_hidden():
    config = transformers.LlamaConfig(
        hidden_size=1,
        num_attention_heads=1,
        num_hidden_layers=1,
        head_dim=2,
        attn_implementation="fw",
    )
    cache = transformers.StaticCache(config, max_cache_len=8)
    for values, want in (([1.0, 2, 3], [1, 1.5, 2]), ([4.0], [2.5])):
        v = torch.tensor(values).view(1, 1, -1, 1)
        mask = masking_utils.create_causal_mask(config, v[0], None, cache)
        out, _ = transformers.AttentionInterface()["fw"](
            None, 0 * v, *cache.update(0 * v, v, 0), mask
        )
        assert_values(out, want)


def test_unknown_and_edited_masks():
    config = transformers.LlamaConfig(attn_implementation="fw")
    v = torch.arange(1.0, 4).view(1, 1, 3, 1)
    unknown = masking_utils.create_causal_mask(
        config, v[0], None, None, and_mask_function=lambda b, h, p, j: j != 1
    )
    edited = masking_utils.create_causal_mask(config, v[0], None, None)
    edited[..., 1] = -torch.inf
    for mask in (unknown, edited):
        assert_values(
            transformers.AttentionInterface()["fw"](None, 0 * v, 0 * v, v, mask)[0], [1, 1, 2]
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, no_dense_mask):
    pair = models("llama")
    for model in pair:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(IDS, LEFT.flip(1), labels=IDS).loss.backward()
    assert_near(*(model.model.embed_tokens.weight.grad for model in reversed(pair)), 2e-4)


def test_a_model_compiles_whole(kernel_calls):
    eager, ours = models("mistral")
    with kernel_calls(4):
        assert_same(
            (eager, torch.compile(ours, fullgraph=True, backend="aot_eager")),
            LEFT.bool(),
            input_ids=IDS,
            attention_mask=LEFT,
            use_cache=False,
        )


def test_what_is_not_computed_is_refused():
    with pytest.raises(NotImplementedError, match="block_indices"):
        models("llama")[1](IDS, block_indices=IDS)
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(NotImplementedError, match="indices"):
        fw.transformers._attention(None, x, x, x, None, indices=torch.zeros(1, 2, 1))


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "bert", "t5"])
def test_output_attentions(family, kernel_calls):
    inputs = {"input_ids": IDS, "attention_mask": LEFT.flip(1), "output_attentions": True}
    name = "attentions"
    if family in TRANSLATORS:
        inputs["decoder_input_ids"], name = IDS, "cross_attentions"
    with kernel_calls():
        want, got = (torch.stack(model(**inputs)[name]) for model in models(family))
    real = inputs["attention_mask"][:, None, :, None]
    assert_near(got * real, want * real, 1e-4)


def test_output_attentions_from_a_paged_cache():
    eager, ours = models("llama")
    paged = fw.transformers.PagedCache(keys="f32", values="f32")
    with torch.no_grad():
        got = ours(IDS, past_key_values=paged, output_attentions=True).attentions
        assert_near(got[1], eager(IDS, output_attentions=True).attentions[1], 1e-4)
