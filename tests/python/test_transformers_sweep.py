"""Many types of transformers models, on "fw" and under the switch, against their default."""

import pytest
import torch

import flashway as fw
import flashway.torch
import flashway.transformers
from problems import assert_near
from tiny_models import (
    IDS,
    IMAGE,
    IS_OLDER,
    config_or_skip,
    generated,
    outputs_and_gradient,
    tiny_config,
    tiny_generator,
    tiny_inputs,
    tiny_model,
    uses_the_interface,
)

DECODERS = """
    afmoe apertus arcee biogpt bitnet codegen cohere cohere2 ctrl deepseek_v3 deepseek_v32 diffllama
    doge ernie4_5 exaone4 falcon gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe glm_moe_dsa
    gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe helium hunyuan_v1_dense
    inkling_text jetmoe lfm2 llama llama4_text mimo_v2_flash minimax minimax_m2 ministral mistral
    mixtral modernbert-decoder moshi nanochat nemotron olmo olmo2 olmo3 olmoe opt persimmon phi phi3
    phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_vl_text seed_oss smollm3 stablelm starcoder2
    vaultgemma
"""
ENCODERS = """
    albert bert camembert data2vec-text distilbert electra ernie eurobert layoutlm markuplm
    mobilebert modernbert nomic_bert roberta splinter xlm-roberta
"""
ENCODER_DECODERS = """
    bart bigbird_pegasus blenderbot longt5 m2m_100 marian mbart mt5 nllb-moe pegasus pegasus_x
    plbart switch_transformers t5 t5gemma t5gemma2 umt5
"""
VISION = """
    altclip beit clip deit dinov2 gemma3 ijepa llava owlvit paligemma pixtral siglip swin videomae
    vit vit_mae vivit yolos
"""
AUDIO = """
    data2vec-audio hubert nemotron_asr_streaming_encoder parakeet_encoder sew speech_to_text
    unispeech wav2vec2 wav2vec2-bert wav2vec2-conformer whisper
"""
# These do their own attention.
UNSERVED = """
    bloom data2vec-vision deberta-v2 git gpt_neo mpnet mpt
    sam_hq_vision_model sam_vision_model xglm xlnet
"""
SERVED = (DECODERS + ENCODERS + ENCODER_DECODERS + VISION + AUDIO).split()
HYBRIDS = "falcon_h1 jamba qwen3_5_text qwen3_next"
OTHER_GENERATORS = " bloom gemma3 git gpt_neo llava mpt paligemma speech_to_text whisper xglm"
GENERATORS = (DECODERS + ENCODER_DECODERS + HYBRIDS + OTHER_GENERATORS).split()
GENERATORS.remove("qwen3_vl_text")  # It has no head of its own.


@pytest.mark.parametrize("model_type", SERVED + UNSERVED.split())
def test_no_difference(model_type, recwarn):
    config = config_or_skip(model_type)
    default = tiny_model(config)
    inputs = tiny_inputs(default)
    want = outputs_and_gradient(default, inputs)
    assert all(x.isfinite().all() for x in want)
    assert want[-1].any()

    with fw.profile() as on_fw:
        got = outputs_and_gradient(tiny_model(config, "fw"), inputs)
    assert_same(got, want)
    has_warned = any('cannot use "fw"' in str(x.message) for x in recwarn)
    is_served = model_type in SERVED and (not IS_OLDER or uses_the_interface(default))
    assert bool(on_fw.calls) == is_served
    assert has_warned == bool(on_fw.fallbacks) == (not is_served)

    with fw.torch.activate(), fw.profile() as switched:
        got = outputs_and_gradient(default, inputs)
    assert_same(got, want)
    if is_served and default.config._attn_implementation == "sdpa":
        assert switched.calls


@pytest.mark.filterwarnings("ignore:flashway")
@pytest.mark.parametrize("model_type", GENERATORS)
def test_generation_from_a_paged_cache(model_type):
    config = config_or_skip(model_type)
    default, cache = tiny_generator(config), fw.transformers.PagedCache()
    if IS_OLDER and model_type == "t5gemma":
        pytest.skip("this transformers cannot generate with it, whatever the cache")
    if model_type == "minimax" or (IS_OLDER and model_type in ["lfm2", *HYBRIDS.split()]):
        with pytest.raises(ValueError, match="needs a cache of its own class"):
            generated(default, past_key_values=cache)
        return
    want = generated(default)
    got = generated(tiny_generator(config, "fw"), past_key_values=cache)
    assert torch.equal(got.sequences, want.sequences)
    assert_same(got.logits, want.logits)
    assert cache.get_seq_length() > 0


@pytest.mark.parametrize("model_type", ["gemma3", "llava", "paligemma"])
def test_an_image_among_the_text(model_type, kernel_calls):
    """Gemma 3 and PaliGemma let the image's tokens see each other."""
    config = tiny_config(model_type, image_token_index=4)
    config.mm_tokens_per_image = 4
    count = 4 if model_type == "gemma3" else 16
    is_image = torch.zeros(3, 24, dtype=torch.bool)
    is_image[:, 4 : 4 + count] = True
    inputs = {
        "input_ids": torch.cat([IDS, IDS], 1)[:, :24].masked_fill(is_image, 4),
        "attention_mask": (torch.arange(24) >= torch.tensor([[0], [1], [3]])).long(),
        "pixel_values": torch.randn(3, 3, IMAGE, IMAGE, generator=torch.Generator().manual_seed(0)),
    }
    if model_type != "llava":
        inputs["token_type_ids"] = (is_image if model_type == "gemma3" else ~is_image).long()
    want = outputs_and_gradient(tiny_model(config), inputs)
    with kernel_calls():
        assert_same(outputs_and_gradient(tiny_model(config, "fw"), inputs), want)


def assert_same(got, want):
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 2e-4)
