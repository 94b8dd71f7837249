"""Unedited pretrained models with "sdpa" and with "fw"."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import flashway.transformers
from contests import Contest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTS = (700, 90, 1010, 248)
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def _load(auto: Any, name: str, element_type: str) -> list[Any]:
    dtype = TYPES[element_type]
    return [auto.from_pretrained(name, dtype=dtype, attn_implementation=x) for x in ("sdpa", "fw")]


def cpu_has(precision: str) -> bool:
    """A precision that the CPU lacks means another one, and then gives that one's bits."""
    x = torch.randn(1, 256, 1, 64)
    names: tuple[Any, ...] = ("tensor", "int16", "bf16", "int8")
    results = [flashway.attention(x, x, x, precision=name) for name in names]
    place = names.index(precision)
    return not any(map(results[place].equal, results[:place]))


def manual_as_tokens(name: str, tokens: int) -> Any:
    """The first tokens of Python's own manual, as [1, tokens]."""
    from pydoc_data.topics import topics

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())
    return tokenizer(text, max_length=tokens, truncation=True, return_tensors="pt").input_ids


def contest_of(
    step: Callable[[Any], Any], sides: list[Any], repeats: int = 1, train: bool = False
) -> Contest:
    def way(side: Any) -> Any:
        with torch.inference_mode(not train):
            return step(side).detach().float().numpy()

    return Contest(partial(way, sides[0]), partial(way, sides[1]), repeats)


def prefill(element_type: str, tokens: int = 4096) -> Contest:
    ids = manual_as_tokens(SMOL, tokens)
    models = _load(transformers.AutoModelForCausalLM, SMOL, element_type)
    return contest_of(lambda model: model(ids, logits_to_keep=1).logits, models)


def decode(element_type: str, paged: Any = None, prompt: int = 4096) -> Contest:
    steps, ids = 8, manual_as_tokens(SMOL, prompt)
    models = _load(transformers.AutoModelForCausalLM, SMOL, element_type)
    with torch.inference_mode():
        filled = models[1](ids, logits_to_keep=1).past_key_values
        for number, layer in enumerate(filled.layers if paged is not None else ()):
            paged.update(layer.keys, layer.values, number)
    caches = (filled, copy.deepcopy(filled) if paged is None else paged)

    def step(side: Any) -> Any:
        model, cache = side
        logits = [model(ids[:, [n]], past_key_values=cache).logits for n in range(steps)]
        cache.crop(-steps)
        return torch.cat(logits)

    return contest_of(step, list(zip(models, caches, strict=True)), steps)


def paged_decode(element_type: Any, prompt: int = 4096) -> Contest:
    """`decode`, with a PagedCache of the model's type on our side."""
    return decode(element_type, flashway.transformers.PagedCache(), prompt)


short_decode = partial(decode, prompt=32)
short_paged_decode = partial(paged_decode, prompt=32)
short_prefill = partial(prefill, tokens=32)


def generate_batch(element_type: str) -> Contest:
    """Continuous batching of 16 prompts of 128 to 2,048 tokens, with 16 new tokens for each."""
    ids = manual_as_tokens(SMOL, 16 * 2048).view(16, 2048)
    prompts = [row[: 128 * (1 + 7 * number % 16)].tolist() for number, row in enumerate(ids)]
    settings = transformers.GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1)

    def step(model: Any) -> Any:
        # With the size of the cache given, no probe of the memory is timed.
        batching = transformers.ContinuousBatchingConfig(
            num_blocks=128, max_batch_tokens=2048, return_logprobs=True
        )
        results = model.generate_batch(prompts, settings, batching)
        return torch.tensor([result.logprobs[0] for result in results.values()])

    return contest_of(step, _load(transformers.AutoModelForCausalLM, SMOL, element_type))


def train(element_type: str) -> Contest:
    ids = manual_as_tokens(SMOL, sum(DOCUMENTS))
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]

    def step(model: Any) -> Any:
        model.train().zero_grad()
        model(ids, position_ids=positions, labels=ids, use_cache=False).loss.backward()
        return model.model.layers[15].self_attn.v_proj.weight.grad

    return contest_of(
        step, _load(transformers.AutoModelForCausalLM, SMOL, element_type), train=True
    )


def compiled_window(element_type: str) -> Contest:
    """One Mistral layer on "fw", with 16,384 tokens and a window of 512: eager, then compiled."""
    config = transformers.MistralConfig(
        vocab_size=1024,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=2,
        sliding_window=512,
    )
    options = {"dtype": TYPES[element_type], "attn_implementation": "fw"}
    model = transformers.AutoModel.from_config(config, **options).eval()
    ids = torch.arange(16384)[None] % config.vocab_size
    sides = [model, torch.compile(model, fullgraph=True)]
    return contest_of(lambda side: side(ids, use_cache=False)[0], sides)


def whisper(element_type: str) -> Contest:
    name = "openai/whisper-base"
    seconds = torch.arange(30 * 16000) / 16000
    chirp = torch.sin(200 * seconds**2).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(chirp, sampling_rate=16000, return_tensors="pt").input_features.to(
        TYPES[element_type]
    )
    return contest_of(
        lambda model: model.encoder(features)[0], _load(transformers.AutoModel, name, element_type)
    )


def ragged(element_type: str) -> Contest:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ids = manual_as_tokens(name, 16 * 512).view(16, 512)
    real = torch.arange(512) < torch.arange(32, 513, 32)[:, None]
    models = _load(transformers.AutoModel, name, element_type)
    return contest_of(lambda model: model(ids, attention_mask=real.long())[0][real], models)
