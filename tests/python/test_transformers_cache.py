"""fw.transformers.PagedCache against each model's default cache, and continuous batching."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import transformers

import flashway as fw
import flashway.transformers
from flashway.transformers import PagedCache
from problems import assert_near
from tiny_models import IDS, IS_OLDER, VOCABULARY, generated, tiny_config, tiny_generator

needs_newest = pytest.mark.skipif(IS_OLDER, reason="this transformers lacks the feature")
pytestmark = pytest.mark.usefixtures("_without_gradients")
RELEASED = Path(__file__).parents[1] / "released/saved_caches"
LONG = torch.randint(5, VOCABULARY, (2, 230), generator=torch.Generator().manual_seed(5))


@pytest.fixture
def _without_gradients():
    with torch.no_grad():
        yield


def pair(model_type, **changes):
    config = tiny_config(model_type, **changes)
    if IS_OLDER and model_type == "gemma2":  # There the default is SDPA, which drops the soft cap.
        config.attn_logit_softcapping = None
    return tiny_generator(config), tiny_generator(config, "fw")


def assert_same_generation(got, want, share=2e-4):
    assert torch.equal(got.sequences, want.sequences)
    assert_near(torch.stack(got.logits), torch.stack(want.logits), share)


def logits_in_steps(model, cache, steps, padding=None):
    """Reads the next tokens of LONG, so many at a time."""
    found = []
    for count in steps:
        end = cache.get_seq_length() + count
        mask = None if padding is None else padding[:, :end]
        ids = LONG[:, end - count : end]
        found.append(model(ids, attention_mask=mask, past_key_values=cache).logits)
    return torch.cat(found, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_by_default_it_is_lossless_and_has_no_limit(dtype):
    cache, tokens = PagedCache(), torch.randn(1, 1, 70000, 4).to(dtype)
    keys, values = cache.update(tokens, -tokens, 0)
    assert torch.equal(keys, tokens) and torch.equal(values, -tokens)
    assert cache.layers[0].pages.bytes_used() < 1.1 * 70000 * 2 * 16 * dtype.itemsize


@pytest.mark.parametrize("model_type", ["bart", "t5", "whisper"])
@pytest.mark.parametrize("beams", [1, 3])
def test_encoder_decoders(model_type, beams):
    default, ours = pair(model_type)
    want = generated(default, num_beams=beams)
    for model in (default, ours):
        for cache in (PagedCache(), transformers.EncoderDecoderCache(PagedCache(), PagedCache())):
            assert_same_generation(generated(model, past_key_values=cache, num_beams=beams), want)
            assert cache.cross_attention_cache.layers[1].pages.bytes_used() > 0
        assert type(cache) is transformers.EncoderDecoderCache


@pytest.mark.parametrize("model_type", ["gpt2", "bert"])
def test_a_decoder_that_is_given_an_encoders_states(model_type):
    default, ours = pair(model_type, add_cross_attention=True, is_decoder=True)
    states = {"encoder_hidden_states": torch.randn(3, 5, 32)}
    want = default(IDS, **states).logits[:, 9:]
    for model in (default, ours):
        cache = PagedCache()
        model(IDS[:, :9], **states, past_key_values=cache)
        assert_near(model(IDS[:, 9:], **states, past_key_values=cache).logits, want, 2e-4)
        assert cache.cross_attention_cache.get_seq_length() == 5


@needs_newest
@pytest.mark.parametrize("model_type", ["lfm2", "jamba", "qwen3_5_text", "falcon_h1"])
def test_hybrids_with_beams(model_type, kernel_calls):
    default, ours = pair(model_type)
    cache, want = PagedCache(), generated(default, num_beams=2)
    with kernel_calls():
        assert_same_generation(generated(ours, past_key_values=cache, num_beams=2), want)
    assert_same_generation(generated(default, past_key_values=PagedCache(), num_beams=2), want)
    assert cache.layers[1].pages.bytes_used() > 0


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "llama4_text"])
def test_each_layer_keeps_its_own_window(model_type, monkeypatch):
    default, ours = pair(model_type, max_position_embeddings=256)
    padding = (torch.arange(230) >= torch.tensor([[0], [68]])).long()
    steps = [70, 1, 1, 5, 50, *[1] * 70, 20]
    want = logits_in_steps(
        default, transformers.DynamicCache(config=default.config), steps, padding
    )
    for model in (default, ours):
        cache = PagedCache()
        assert_near(logits_in_steps(model, cache, steps, padding), want, 2e-4)
        free_of_the_past = [x.pages.length(0) < 100 for x in cache.layers]
        assert free_of_the_past == cache.is_sliding and any(cache.is_sliding)
    monkeypatch.delattr(fw.PagedCache, "_read_into")  # Decoding attends to the pages in place.
    logits_in_steps(ours, cache, [1, 1], padding)


def test_a_window_fits_one_page_for_each_row():
    default, ours = pair("mistral", sliding_window=8, max_position_embeddings=256)
    got = logits_in_steps(ours, PagedCache(max_tokens=128), [1] * 140)
    assert_near(got, default(LONG[:, :140]).logits, 2e-4)


@needs_newest
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3_5_text"])
def test_assisted_generation_rolls_back(model_type):
    default, ours = pair(model_type, max_position_embeddings=256)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "do_sample": False}
    prompt = LONG[:1, :55].repeat(1, 2)
    got = ours.generate(prompt, past_key_values=PagedCache(), prompt_lookup_num_tokens=9, **options)
    assert torch.equal(got, default.generate(prompt, **options))


def saved(cache):
    file = io.BytesIO()
    torch.save(cache, file)
    return file.getvalue()


def through_torch(cache):
    with torch.serialization.safe_globals([transformers.EncoderDecoderCache]):
        return torch.load(io.BytesIO(saved(cache)), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [5, 4000])
def test_a_saved_cache_has_the_defaults_size_and_the_same_bits(dtype, tokens):
    keys = torch.randn(2, 3, tokens, 40).to(dtype)
    keys[0, 0, 1, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    default, ours, int8 = (
        transformers.DynamicCache(),
        PagedCache(),
        PagedCache(None, "int8", "int8"),
    )
    for cache in (default, ours, int8):
        cache.update(keys, -keys, 0)
    assert len(saved(ours)) <= len(saved(default)) + 512  # That is for the names of attributes.
    assert len(saved(int8)) <= int8.layers[0].pages.bytes_used() * 1.001 + 4096
    for cache in (ours, int8):
        loaded = torch.load(io.BytesIO(saved(cache)), weights_only=True)
        for got, want in zip(*(x.update(keys, keys, 0) for x in (loaded, cache)), strict=True):
            assert torch.equal(got.view(torch.uint8), want.view(torch.uint8))


def test_rows_that_share_pages_share_them_when_loaded():
    cache, keys = PagedCache(max_tokens=128), torch.randn(1, 1, 128, 16)
    cache.update(keys, -keys, 0)
    cache.batch_repeat_interleave(8)
    assert len(saved(cache)) < 3 * keys.nbytes
    assert torch.equal(through_torch(cache).layers[0].values, -keys.expand(8, -1, -1, -1))


@needs_newest
def test_an_indexers_layers_are_saved_and_can_record_their_past():
    default, ours = pair("deepseek_v32")
    want, cache = (
        logits_in_steps(default, transformers.DynamicCache(config=default.config), [9, 2]),
        PagedCache(),
    )
    logits_in_steps(ours, cache, [9])
    cache = through_torch(cache)
    cache.activate_past_recording()
    logits_in_steps(ours, cache, [3])
    cache = through_torch(cache)
    cache.crop(-3)
    assert_near(logits_in_steps(ours, cache, [2]), want[:, 9:], 2e-4)


def test_a_deep_copy_reads_no_page(monkeypatch):
    cache, keys = PagedCache(), torch.randn(1, 1, 128, 16)
    cache.update(keys, -keys, 0)
    with monkeypatch.context() as patch:
        patch.setattr(fw.PagedCache, "_read_into", None)
        patch.setattr(fw.PagedCache, "__getstate__", None)
        twin = copy.deepcopy(cache)
    assert torch.equal(twin.layers[0].keys, keys)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, through_torch])
@pytest.mark.parametrize(
    "model_type", ["gemma2", *(pytest.param(x, marks=needs_newest) for x in ("falcon_h1", "lfm2"))]
)
def test_a_prompt_is_reused(duplicate, model_type):
    default, ours = pair(model_type, max_position_embeddings=256)
    prompt = duplicate(PagedCache())
    logits_in_steps(ours, prompt, [70, 1])
    want = default(LONG[:, :80]).logits[:, 71:]
    for _ in range(2):
        assert_near(logits_in_steps(ours, duplicate(prompt), [1] * 9), want, 2e-4)
    assert prompt.get_seq_length() == 71


@needs_newest
@pytest.mark.parametrize("self_attention", [None, PagedCache, transformers.DynamicCache])
@pytest.mark.parametrize("implementation", [None, "fw"])
def test_options_reach_a_cross_attention_cache_that_the_model_replaces(
    self_attention, implementation
):
    cache = PagedCache(keys="int8")
    if self_attention:
        cache = transformers.EncoderDecoderCache(self_attention(), cache)
    generated(tiny_generator(tiny_config("t5gemma"), implementation), past_key_values=cache)
    for kept in (cache, copy.deepcopy(cache)):
        assert kept.cross_attention_cache.layers[0].storage.keys == "int8"


def test_a_cross_attention_cache_that_the_caller_assigns_keeps_its_own_options():
    model, cache = pair("t5")[1], PagedCache(keys="int8")
    model(input_ids=IDS, decoder_input_ids=IDS[:, :1], past_key_values=cache)
    cache.cross_attention_cache = assigned = PagedCache(keys="f16")
    assert cache.cross_attention_cache is assigned


@pytest.mark.parametrize("is_in_parts", [False, True])
def test_an_encoder_decoders_cache_is_copied(is_in_parts):
    model, cache = pair("t5")[1], PagedCache()
    if is_in_parts:
        cache = transformers.EncoderDecoderCache(cache, PagedCache())
    step = {"input_ids": IDS, "decoder_input_ids": IDS[:, :1]}
    model(**step, past_key_values=cache)
    got = [
        model(**step, past_key_values=x).logits
        for x in (through_torch(cache), (copy.deepcopy if is_in_parts else copy.copy)(cache))
    ]
    want = model(**step, past_key_values=cache).logits
    assert torch.equal(got[0], want) and torch.equal(got[1], want)


@pytest.mark.parametrize(
    "name",
    [
        "version_1_transformers.pickle",
        "version_2_transformers.pickle",
        "transformers_plain.pt",
        "transformers_pages.pt",
    ],
)
def test_a_file_of_each_version_still_loads(name):
    if name.endswith(".pt"):
        cache = torch.load(RELEASED / name, weights_only=True)
    else:
        cache = pickle.loads((RELEASED / name).read_bytes())
    if name.startswith("version_2"):  # Its two parts hold the same.
        assert cache.cross_attention_cache.get_seq_length() == 71
        cache = cache.self_attention_cache
    tokens = torch.arange(72.0).view(1, 1, 72, 1).bfloat16()
    for layer, seen in ((0, 4), (1, 72)):  # The first has a window of 4.
        keys, values = cache.update(tokens[:, :, 71:], -tokens[:, :, 71:], layer)
        assert torch.equal(keys, tokens[:, :, -seen:]) and torch.equal(values, -keys)


def test_keys_that_are_kept_assigned_or_written_to():
    tokens = torch.randn(2, 1, 6, 4)
    results = []
    for cache in (transformers.DynamicCache(), PagedCache()):
        kept = cache.update(tokens, -tokens, 0)[0]
        cache.reorder_cache(torch.tensor([1, 1]))
        layer = cache.layers[0]
        layer.keys[:, :, -1] = 7
        cache.update(tokens, tokens, 0)
        layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
        assert cache.get_seq_length() == 10
        results.append(torch.cat([kept, *cache.update(tokens, tokens, 0)], 2))
    assert torch.equal(*results)


def test_keys_that_a_cache_gave_can_be_assigned_and_edited_later():
    tokens = torch.randn(2, 1, 6, 4)
    results = []
    for cache in (transformers.DynamicCache(), PagedCache()):
        cache.update(tokens, -tokens, 0)
        layer = cache.layers[0]
        snapshot = layer.keys, layer.values
        cache.update(2 * tokens, tokens, 0)
        layer.keys, layer.values = snapshot
        assert cache.get_seq_length() == 6
        keys = layer.keys
        copy.deepcopy(cache)
        keys[:, :, 0] = 7
        results.append(torch.cat(cache.update(tokens, tokens, 0), 2))
        layer.keys = layer.values = None
        layer.is_initialized = False
        assert cache.get_seq_length() == 0
    assert torch.equal(*results)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_iterating_gives_the_default_caches_keys_values_and_windows(model_type):
    default, ours = pair(model_type)
    want, got = transformers.DynamicCache(config=default.config), PagedCache()
    default(IDS, past_key_values=want)
    ours(IDS, past_key_values=got)
    torch.testing.assert_close(list(got), list(want))


@pytest.mark.parametrize(
    "model_type", ["deepseek_v3", "gemma2", pytest.param("falcon_h1", marks=needs_newest)]
)
def test_the_first_tokens_set_the_shapes_after_early_initialization(model_type):
    default, ours = pair(model_type)
    caches = transformers.DynamicCache(config=default.config), PagedCache(config=ours.config)
    for cache in caches:
        cache.early_initialization(1, 4, 8, torch.float32, "cpu")
    want = logits_in_steps(default, caches[0], [9, 1])
    assert_near(logits_in_steps(ours, caches[1], [9, 1]), want, 2e-4)


def test_a_reset_cache_takes_the_next_models_layers():
    cache = PagedCache()
    pair("mistral")[1](IDS, past_key_values=cache)
    cache.reset()
    default, ours = pair("llama")
    want = logits_in_steps(default, transformers.DynamicCache(), [9, 1, 1])
    assert_near(logits_in_steps(ours, cache, [9, 1, 1]), want, 2e-4)


@needs_newest
def test_a_reset_cache_of_an_encoder_decoder_takes_the_next_models_layers():
    cache = PagedCache()
    generated(pair("t5gemma")[1], past_key_values=cache)
    assert any(cache.self_attention_cache.is_sliding)
    cache.reset()
    default, ours = pair("t5")
    assert_same_generation(generated(ours, past_key_values=cache), generated(default))
    assert not any(cache.self_attention_cache.is_sliding)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_full_cache_goes_on_only_if_its_layers_agree(model_type):
    model, cache = pair(model_type, max_position_embeddings=256)[1], PagedCache(max_tokens=128)
    want = logits_in_steps(model, PagedCache(), [56, 2])
    logits_in_steps(model, cache, [56])
    with pytest.raises(fw.CacheFull):
        logits_in_steps(model, cache, [14])
    if model_type == "gemma2":  # Its first layer has a window, and so had room.
        with pytest.raises(ValueError, match="layers hold different tokens"):
            logits_in_steps(model, cache, [2])
        cache.reset()
        logits_in_steps(model, cache, [56])
    assert_near(logits_in_steps(model, cache, [2]), want[:, 56:], 1e-5)


@pytest.mark.parametrize("implementation", [None, "fw"])
def test_a_compiled_step_gives_the_eager_result(implementation):
    model = tiny_generator(tiny_config("mistral", num_hidden_layers=1), implementation)
    torch.compiler.reset()
    compiled, cache = torch.compile(model, backend="eager"), PagedCache()
    got = logits_in_steps(compiled, cache, [9, 1, 1])
    assert_near(got, model(LONG[:, :11]).logits, 1e-5)
    assert cache.is_sliding == [True]


class Renamed(transformers.MistralPreTrainedModel):
    """Its argument is called `cache` in any release of transformers, and its head fails."""

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.MistralModel(config)

    def forward(self, input_ids, cache=None):
        self.model(input_ids, past_key_values=cache)
        raise MemoryError


@pytest.mark.parametrize("implementation", ["sdpa", "fw"])
@pytest.mark.parametrize("name", ["past_key_values", pytest.param("cache", marks=needs_newest)])
def test_either_name_of_the_argument(name, implementation):
    model, cache = tiny_generator(tiny_config("mistral"), implementation), PagedCache()
    assert_same_generation(generated(model, **{name: cache}), generated(model))
    assert cache.get_seq_length() == 18 and all(cache.is_sliding)
    cache = PagedCache()
    model(IDS, **{name: cache})
    assert cache.get_seq_length() == 14 and cache.is_sliding == [True, True]


@pytest.mark.parametrize("implementation", ["sdpa", "fw"])
@pytest.mark.parametrize("is_positional", [False, True])
def test_a_model_of_ones_own_that_names_it_cache(implementation, is_positional):
    model, cache = Renamed(tiny_config("mistral", attn_implementation=implementation)), PagedCache()
    with pytest.raises(MemoryError):
        model(IDS, cache) if is_positional else model(IDS, cache=cache)
    with pytest.raises(ValueError, match="in the middle of a step"):
        model(IDS, cache=cache)


@pytest.mark.parametrize("implementation", [None, "fw"])
def test_a_dropped_cache_is_freed_without_the_garbage_collector(implementation):
    model, cache = tiny_generator(tiny_config("llama"), implementation), PagedCache()
    gc.disable()
    try:
        generated(model, past_key_values=cache, num_beams=2)
        model(IDS[:1].expand(4, -1), past_key_values=cache)
        reference = weakref.ref(cache)
        del cache
        if implementation is None:  # The frame of the last call holds it until the next is made.
            PagedCache()
        assert reference() is None
    finally:
        gc.enable()


UNTOUCHED = """
import transformers
from tiny_models import generated, tiny_config, tiny_generator

others = [tiny_generator(tiny_config(x)) for x in ("bart", "mistral")]
parts = [part for model in others for part in model.modules()]
caches = (transformers.DynamicCache, transformers.EncoderDecoderCache)
classes = {base for kind in (*map(type, parts), *caches) for base in kind.__mro__}

def everything():
    named = {f"{x.__name__}.{name}": y for x in classes for name, y in vars(x).items()}
    code = {x: y for x, y in named.items() if callable(y) or isinstance(y, classmethod | property)}
    own = [(type(x), vars(x).keys() & {"forward", "generate"}) for x in parts]
    hooks = [len(x._forward_hooks) + len(x._forward_pre_hooks) for x in parts]
    return code | {"parts": own, "hooks": hooks}

def changes_since(before):
    now = everything()
    return {name for name in now | before if now.get(name) != before.get(name)}

before = everything()
import flashway.transformers
listed = ("get_correct_attn_implementation", "post_init", "__setstate__")
assert changes_since(before) == {f"PreTrainedModel.{x}" for x in listed}, changes_since(before)
before = everything()
for model in (*others, tiny_generator(tiny_config("llama"), "fw")):
    cache = flashway.transformers.PagedCache()
    generated(model, past_key_values=cache)
    assert cache.get_seq_length() > 0
assert not changes_since(before), changes_since(before)
"""


def test_the_import_makes_only_the_listed_patches_and_a_cache_makes_none():
    program = f"import sys; sys.path[:0] = {sys.path!r}\n{UNTOUCHED}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_refusals():
    with pytest.raises(ValueError, match="keys is 'fp8'"):
        PagedCache(keys="fp8")
    with pytest.raises(TypeError, match="max_tokens"):
        PagedCache("int8")
    model = pair("mistral", max_position_embeddings=256)[1]
    cache = PagedCache()
    logits_in_steps(model, cache, [70, 1])
    with pytest.raises(ValueError, match="holds 2 batch rows, and was given 1"):
        model(IDS[:1, :2], past_key_values=cache)
    with pytest.raises(ValueError, match="at most 4 tokens"):
        cache.crop(-5)
    assert cache.get_seq_length() == 71
    with pytest.raises(fw.CacheFull):
        model(LONG, past_key_values=PagedCache(max_tokens=128))
    with pytest.raises(TypeError, match=r"cannot hold torch\.float64"):
        model.double()(IDS, past_key_values=PagedCache())


@needs_newest
def test_options_are_refused_for_a_layer_without_pages():
    with pytest.raises(ValueError, match="DynamicCompressedLayer, which has no pages"):
        pair("deepseek_v32")[1](IDS, past_key_values=PagedCache(keys="int8"))


@needs_newest
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2", "gpt_oss", "diffllama"])
def test_continuous_batching_gives_each_prompts_own_tokens(model_type, kernel_calls):
    default, ours = pair(model_type, max_position_embeddings=256)
    prompts = [LONG[0, :length].tolist()[::-1] for length in (1, 90, 7, 33)]
    settings = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    # So few tokens in a step that one prompt is read in parts, beside others that decode.
    batching = transformers.ContinuousBatchingConfig(max_batch_tokens=40, num_blocks=32)
    with kernel_calls():
        results = ours.generate_batch(prompts, settings, batching)
    assert len(results) == len(prompts)
    for prompt, result in zip(prompts, results.values(), strict=True):
        want = default.generate(torch.tensor([prompt]), generation_config=settings)
        assert result.generated_tokens == want[0, len(prompt) :].tolist()
