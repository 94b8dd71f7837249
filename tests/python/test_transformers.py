"""attn_implementation="fw" against the default attention, on tiny random models."""

import copy
import inspect

import pytest
import torch
import transformers
from transformers import masking_utils

import flashway as fw
import flashway.transformers
from problems import assert_near, assert_values
from tiny_models import uses_the_interface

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
FAMILIES = DECODERS | ENCODERS | TRANSLATORS | {"falcon": {}}

IDS = torch.randint(3, 40, (3, 14), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(14) >= torch.tensor([[0], [3], [9]])).long()


def models(family, reference=None):
    """The same weights with the default attention, or with `reference`, and with ours."""
    if family == "gemma2":  # Where its default is SDPA, that drops the soft cap.
        reference = "eager"
    auto = transformers.AutoModelForCausalLM
    if family in ENCODERS | TRANSLATORS:
        auto = (
            transformers.AutoModelForMaskedLM
            if family in ENCODERS
            else transformers.AutoModelForSeq2SeqLM
        )
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    pair = []
    for name in (reference, "fw"):
        torch.manual_seed(0)
        pair.append(auto.from_config(copy.deepcopy(config), attn_implementation=name).eval())
    if not uses_the_interface(pair[1]):
        pytest.skip(f"{family} does its own attention in transformers {transformers.__version__}")
    return pair


def causal_mask(config, embeddings, padding=None, cache=None, **options):
    """transformers 5.4 has another name and another place for the cache."""
    create = masking_utils.create_causal_mask
    name = "cache" if "cache" in inspect.signature(create).parameters else "past_key_values"
    return create(config, embeddings, padding, **{name: cache}, **options)


def assert_same(pair, **inputs):
    """The logits of all positions, and the gradients of all weights."""
    results = []
    for model in pair:
        logits = model(**inputs).logits
        gradients = torch.autograd.grad(
            logits.sin().sum(), list(model.parameters()), materialize_grads=True
        )
        results.append((logits, torch.cat([x.flatten() for x in gradients])))
    for want, got in zip(*results, strict=True):
        assert_near(got, want, 2e-4)


@pytest.fixture
def no_dense_mask(monkeypatch):
    """Fails if "fw" makes a mask for every pair."""
    sdpa_mask = masking_utils.sdpa_mask  # The mask for eager attention is made from it too.

    def only_for_one_query(batch_size, q_length, *arguments, **options):
        assert q_length == 1 or options["config"]._attn_implementation != "fw"
        return sdpa_mask(batch_size, q_length, *arguments, **options)

    monkeypatch.setattr(masking_utils, "sdpa_mask", only_for_one_query)


@pytest.mark.parametrize("family", DECODERS | ENCODERS | TRANSLATORS)
@pytest.mark.parametrize(
    "mask", [torch.ones_like(LEFT), LEFT, LEFT.flip(1)], ids=["none", "left", "right"]
)
def test_padding(family, mask, kernel_calls, no_dense_mask):
    inputs = {"input_ids": IDS, "attention_mask": mask}
    if family in TRANSLATORS:
        inputs["decoder_input_ids"] = IDS[:, :6]
    with kernel_calls():
        assert_same(models(family), **inputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_documents_that_the_default_keeps_apart(family, kernel_calls, no_dense_mask):
    positions = torch.cat([torch.arange(n) for n in (3, 9, 2)]).expand(3, -1)
    with kernel_calls():
        assert_same(models(family), input_ids=IDS, position_ids=positions, use_cache=False)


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
    default, ours = models(family)
    monkeypatch.delattr(fw.PagedCache, "_read_into")  # The pages are attended to where they lie.
    with kernel_calls():
        got = generate(ours, fw.transformers.PagedCache(), num_beams=beams)
    want = generate(default, num_beams=beams)
    assert torch.equal(got.sequences, want.sequences)
    assert_near(torch.stack(got.logits), torch.stack(want.logits), 2e-4)


def test_a_paged_cache_quantises_rolls_back_and_serves_any_attention():
    default, ours = models("llama")
    want = default(IDS).logits[:, 9:]
    for model in (default, ours):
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
    default, ours = models(family)
    cache = ours(IDS[:, :9], attention_mask=LEFT[:, :9]).past_key_values
    got = ours(IDS[:, 9:], attention_mask=LEFT, past_key_values=cache).logits
    assert_near(got, default(IDS, attention_mask=LEFT).logits[:, 9:], 2e-4)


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
        mask = causal_mask(config, v[0], cache=cache)
        out, _ = transformers.AttentionInterface()["fw"](
            None, 0 * v, *cache.update(0 * v, v, 0), mask
        )
        assert_values(out, want)


def test_unknown_and_edited_masks():
    config = transformers.LlamaConfig(attn_implementation="fw")
    v = torch.arange(1.0, 4).view(1, 1, 3, 1)
    unknown = causal_mask(config, v[0], and_mask_function=lambda b, h, p, j: j != 1)
    edited = causal_mask(config, v[0])
    edited[..., 1] = False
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
    default, ours = models("mistral")
    with kernel_calls(4):
        assert_same(
            (default, torch.compile(ours, fullgraph=True, backend="aot_eager")),
            input_ids=IDS,
            attention_mask=LEFT,
            use_cache=False,
        )


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_padded_rows_without_gradients(family, kernel_calls, no_dense_mask):
    with torch.no_grad(), kernel_calls():
        want, got = (model(IDS, attention_mask=LEFT).logits for model in models(family))
    assert_near(got, want, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_padded_rows_with_a_position_bias_in_16_bits(dtype, has_gradients, kernel_calls):
    """The lowest float16 is too small to even out the weights of a row that is all padding."""
    inputs = {"decoder_input_ids": IDS, "decoder_attention_mask": LEFT}
    with torch.set_grad_enabled(has_gradients), kernel_calls():
        want, got = (model.to(dtype)(IDS, **inputs).logits for model in models("t5"))
    assert_near(got, want, 8 * torch.finfo(dtype).eps)


def test_the_soft_cap_is_honoured():
    capped, ours = models("gemma2")
    got = ours(IDS).logits
    assert_near(got, capped(IDS).logits, 2e-4)
    for layer in capped.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert (got - capped(IDS).logits).abs().max() > 0.1


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bool), ("gpt_oss", torch.float32)])
def test_a_model_that_reads_its_mask_gets_the_default_one(family, dtype):
    want, got = (causal_mask(model.config, torch.ones(3, 14, 32), LEFT) for model in models(family))
    assert got.dtype == dtype
    assert torch.equal(got.logical_not(), want.logical_not())
    assert torch.equal(got, want)


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt2", "opt", "falcon", "gpt_neox", "bert", "bart"]
)
@pytest.mark.parametrize("mask", [None, LEFT.flip(1)], ids=["none", "right"])
def test_output_attentions(family, mask):
    inputs = {"input_ids": IDS, "attention_mask": mask, "output_attentions": True}
    name = "attentions"
    if family in TRANSLATORS:
        inputs["decoder_input_ids"], name = IDS, "cross_attentions"
    eager, ours = models(family, "eager")
    with torch.no_grad(), fw.profile() as profile:
        want, got = (torch.stack(model(**inputs)[name]) for model in (eager, ours))
    assert profile.calls
    assert not profile.fallbacks
    real = 1 if mask is None else mask[:, None, :, None]
    assert_near(got * real, want * real, 1e-4)


@pytest.mark.filterwarnings("ignore:flashway")
def test_output_attentions_with_sinks():
    with torch.no_grad(), fw.profile() as profile:
        want, got = (model(IDS, output_attentions=True).attentions for model in models("gpt_oss"))
    assert profile.fallbacks.keys() == {"output_attentions with sinks"}
    assert_near(got[1], want[1])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.filterwarnings("ignore:flashway")
def test_output_attentions_have_gradients(family, checkpoints):
    gradients = []
    with fw.profile() as profile:
        for model in models(family, "eager"):
            if checkpoints:
                model.train().gradient_checkpointing_enable({"use_reentrant": False})
            torch.manual_seed(0)
            torch.stack(model(IDS, output_attentions=True).attentions).square().sum().backward()
            gradients.append(model.get_input_embeddings().weight.grad)
    assert (profile.calls, profile.fallbacks.keys()) == (0, {"output_attentions with gradients"})
    assert_near(gradients[1], gradients[0], 2e-4)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.filterwarnings("ignore:flashway")
def test_asking_for_the_weights_changes_no_logit(family):
    default, ours = models(family)
    got = ours(IDS, attention_mask=LEFT, output_attentions=True).logits
    assert_near(got, default(IDS, attention_mask=LEFT).logits, 2e-4)
    assert ours(IDS).attentions is None


def test_output_attentions_from_a_paged_cache():
    eager, ours = models("llama", "eager")
    paged = fw.transformers.PagedCache(keys="f32", values="f32")
    with torch.no_grad():
        got = ours(IDS, past_key_values=paged, output_attentions=True).attentions
        assert_near(got[1], eager(IDS, output_attentions=True).attentions[1], 1e-4)
