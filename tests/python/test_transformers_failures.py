"""After an exception, a transformers PagedCache holds what it held, or refuses to go on."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import flashway as fw
import flashway.transformers
from flashway.transformers import PagedCache
from problems import assert_near
from tiny_models import IDS, IS_OLDER, tiny_config, tiny_generator

needs_newest = pytest.mark.skipif(IS_OLDER, reason="its hybrids have caches of their own")
HYBRIDS = [pytest.param(x, marks=needs_newest) for x in ("qwen3_5_text", "deepseek_v32")]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def step(model, cache, tokens, call=None):
    inputs = {"input_ids": IDS[:, tokens]}
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": IDS, "decoder_input_ids": IDS[:, tokens]}
    return (model if call is None else call)(**inputs, past_key_values=cache).logits


@pytest.fixture(params=["fw", None])
def filled(request):
    """Only a model on "fw" tells the cache of its calls, so each test also runs on the default."""

    def fill(model_type, cache=None):
        model = tiny_generator(tiny_config(model_type), request.param)
        cache = PagedCache() if cache is None else cache
        step(model, cache, slice(8))
        return model, cache

    return fill


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def assert_refuses_until_reset(model, cache):
    for held in (copy.copy(cache), pickle.loads(pickle.dumps(cache)), cache):
        with pytest.raises(ValueError, match="in the middle of a step"):
            step(model, held, slice(8, 9))
    cache.reset()
    assert_near(step(model, cache, slice(9)), step(model, None, slice(9)), 2e-4)


@pytest.mark.parametrize("model_type", ["llama", "bart", *HYBRIDS])
@pytest.mark.parametrize("place", ["between layers", "in the head"])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt, ValueError])
def test_an_exception_in_a_model(filled, model_type, place, error):
    model, cache = filled(model_type)
    part = model.lm_head if place == "in the head" else model.get_decoder().layers[1]
    with part.register_forward_pre_hook(failing(error)), pytest.raises(error):
        step(model, cache, slice(8, 9))
    assert_refuses_until_reset(model, cache)


@pytest.mark.parametrize("by_hand", [False, True])
def test_no_memory_for_the_second_layer(filled, by_hand):
    model, cache = filled("llama")
    keys = cache.layers[0].keys[:, :, :1]
    cache.layers[1].update = failing(MemoryError)
    with pytest.raises(MemoryError):
        [cache.update(keys, keys, x) for x in (0, 1)] if by_hand else step(model, cache, [8])
    del cache.layers[1].update
    assert_refuses_until_reset(model, cache)


def test_an_interrupt_right_after_the_pages_took_the_tokens(filled, monkeypatch):
    model, cache = filled("llama")
    append = fw.PagedCache.append
    with monkeypatch.context() as patch:
        interrupt = failing(KeyboardInterrupt)
        patch.setattr(fw.PagedCache, "append", lambda *x, **y: interrupt(append(*x, **y)))
        with pytest.raises(KeyboardInterrupt):
            step(model, cache, slice(8, 9))
    assert_refuses_until_reset(model, cache)


@pytest.mark.parametrize("is_new_class", [False, True])
@pytest.mark.parametrize("implementation", ["fw", None])
def test_an_exception_in_a_direct_call_of_forward(is_new_class, implementation):
    config = tiny_config("llama")
    model, cache = tiny_generator(config, implementation), PagedCache(config=config)
    if is_new_class:

        class Later(transformers.LlamaPreTrainedModel):
            def forward(self, **inputs):
                states = self.model(**inputs).last_hidden_state
                return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(states))

        model.__class__ = Later
    with model.lm_head.register_forward_hook(failing(MemoryError)), pytest.raises(MemoryError):
        step(model, cache, slice(8), model.forward)
    with pytest.raises(ValueError, match="in the middle of a step"):
        step(model, cache, slice(8), model.forward)


def test_an_interrupt_between_the_steps_of_generate(filled):
    model, cache = filled("llama")
    processors = transformers.LogitsProcessorList([failing(KeyboardInterrupt)])
    with pytest.raises(KeyboardInterrupt):
        model.generate(IDS, past_key_values=cache, max_new_tokens=3, logits_processor=processors)
    assert_refuses_until_reset(model, cache)


CHANGES = {
    "crop": -2,
    "reorder_cache": torch.tensor([2, 0, 1]),
    "batch_select_indices": torch.tensor([2, 0, 1]),
    "batch_repeat_interleave": 2,
}


@pytest.mark.parametrize("method", [*CHANGES, "reset"])
@pytest.mark.parametrize("kind", ["decoder", "encoder-decoder", "two parts"])
def test_an_exception_in_a_change_to_all_layers(filled, method, kind):
    parts = transformers.EncoderDecoderCache(PagedCache(), PagedCache())
    model, cache = filled(
        "llama" if kind == "decoder" else "bart", parts if kind == "two parts" else None
    )
    if kind == "decoder":
        second = cache.layers[1]
    elif method == "crop":
        second = cache.self_attention_cache.layers[1]
    else:
        second = cache.cross_attention_cache
    setattr(second, method, failing(MemoryError))
    with pytest.raises(MemoryError):
        getattr(cache, method)(*([CHANGES[method]] if method in CHANGES else []))
    delattr(second, method)
    assert_refuses_until_reset(model, cache)


def test_an_exception_before_any_change_costs_nothing(filled):
    model, cache = filled("llama")
    first = model.model.layers[0]
    with first.register_forward_pre_hook(failing(MemoryError)), pytest.raises(MemoryError):
        step(model, cache, slice(8, 9))
    with pytest.raises(IndexError):
        cache.reorder_cache(torch.tensor([0, 1, 3]))
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.generate(IDS, past_key_values=cache, max_new_tokens=-1)
    assert_near(step(model, cache, slice(8, 9)), step(model, None, slice(9))[:, 8:], 2e-4)


def test_a_reset_right_after_an_exception_holds(filled):
    model, cache = filled("bart")
    with model.lm_head.register_forward_hook(failing(MemoryError)), pytest.raises(MemoryError):
        step(model, cache, slice(8, 9))
    cache.reset()
    assert_near(step(model, cache, slice(9)), step(model, None, slice(9)), 2e-4)


def test_an_exception_that_generate_catches(filled):
    model, cache = filled("llama")

    def look_ahead(_, scores):
        with model.lm_head.register_forward_hook(failing(MemoryError)), pytest.raises(MemoryError):
            step(model, cache, [0])
        return scores

    processors = transformers.LogitsProcessorList([look_ahead])
    with pytest.raises(ValueError, match="in the middle of a step"):
        model.generate(IDS, past_key_values=cache, max_new_tokens=3, logits_processor=processors)


def test_a_step_that_another_thread_sees_running_has_not_failed(filled):
    model, cache = filled("llama")
    with ThreadPoolExecutor(1) as other:

        def ask(*_):
            assert other.submit(cache.get_seq_length).result() == 9

        with model.lm_head.register_forward_hook(ask):
            step(model, cache, slice(8, 9))
    assert_near(step(model, cache, slice(9, 10)), step(model, None, slice(10))[:, 9:], 2e-4)


@needs_newest
def test_a_model_with_only_recurrent_layers_refuses_too():
    model, cache = tiny_generator(tiny_config("mamba")), PagedCache()
    with model.lm_head.register_forward_hook(failing(MemoryError)), pytest.raises(MemoryError):
        model(IDS, cache=cache)
    with pytest.raises(ValueError, match="in the middle of a step"):
        model(IDS, cache=cache)


@pytest.mark.parametrize("implementation", ["fw", None])
def test_an_exception_in_a_compiled_model(implementation):
    model, cache = (
        tiny_generator(tiny_config("llama", num_hidden_layers=1), implementation),
        PagedCache(),
    )
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager")
    fail = torch.compiler.disable(failing(MemoryError))
    with model.lm_head.register_forward_hook(fail), pytest.raises(MemoryError):
        step(model, cache, slice(8), compiled)
    assert_refuses_until_reset(model, cache)
