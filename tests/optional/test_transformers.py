"""examples/generate against the transformers package, both in float32."""

import json
import subprocess

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 1100, 50


def test_logits_and_greedy_tokens_match(root, tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    text = (root / "LICENSE").read_text()
    prompt = AutoTokenizer.from_pretrained(folder).encode(text)[:PROMPT_TOKENS]
    assert len(prompt) == PROMPT_TOKENS

    flags = ["--tokens", str(NEW_TOKENS), "--past-the-end", "--logits", tmp_path / "logits"]
    lines = subprocess.check_output(
        [root / "build/release/bin/generate", folder, *flags],
        input=" ".join(map(str, prompt)),
        text=True,
    )
    tokens = [int(line) for line in lines.split()]
    assert len(tokens) == NEW_TOKENS

    # Each of our tokens has to be its best after the same earlier ones, which is greedy decoding.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        want = model(torch.tensor([prompt + tokens[:-1]])).logits[0].numpy()
    assert want[-NEW_TOKENS:].argmax(1).tolist() == tokens
    error = np.abs(np.fromfile(tmp_path / "logits", np.float32).reshape(want.shape) - want).max()
    print(f"largest difference in the logits: {error:.1e}")
    assert error <= 1e-3


TINY = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 8,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MISTRAL = TINY | {"model_type": "mistral"}
CONFIGS = {
    "plain": TINY,
    "tied, with a head of its own": TINY | {"tie_word_embeddings": True},
    "window": MISTRAL | {"sliding_window": 5},
    "no window": MISTRAL | {"sliding_window": None},
    "default window": {k: v for k, v in MISTRAL.items() if k != "num_key_value_heads"},
    "layer types": MISTRAL | ALTERNATING,
    "ministral": TINY | {"model_type": "ministral"} | ALTERNATING,
    "rope parameters": TINY | {"rope_theta": 50.0, "rope_parameters": {"rope_theta": 900.0}},
    "rope scaling beside them": TINY
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 900.0}, "rope_scaling": LLAMA3},
    "original length at the top": TINY
    | {
        "original_max_position_embeddings": 16,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512},
    },
}


def save_tiny_model(folder, config):
    """Random weights in shards, beside files that are no part of the model."""
    torch.manual_seed(1)
    sizes = {name: value for name, value in TINY.items() if name != "model_type"}
    model = LlamaForCausalLM(LlamaConfig(**sizes, initializer_range=0.1))
    model.save_pretrained(folder, max_shard_size="200KB")
    assert (folder / "model.safetensors.index.json").exists()
    for stray in ("consolidated.safetensors", "._model.safetensors"):
        (folder / stray).write_text("not weights")
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config))


def assert_same_generation(root, folder, prompt_tokens):
    """Returns the new tokens, without an end token."""
    prompt = np.random.default_rng(1).integers(TINY["vocab_size"], size=prompt_tokens).tolist()
    lines = subprocess.check_output(
        [root / "build/release/bin/generate", folder, "--tokens=12", "--logits", folder / "logits"],
        input=" ".join(map(str, prompt)),
        text=True,
    )
    tokens = [int(line) for line in lines.split()]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs = torch.tensor([prompt])
    text = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=12)
    ends = model.generation_config.eos_token_id
    assert tokens == [t for t in text[0, prompt_tokens:].tolist() if t not in np.ravel(ends)]
    with torch.no_grad():
        want = model(text[:, :-1]).logits[0].numpy()
    got = np.fromfile(folder / "logits", np.float32).reshape(want.shape)
    np.testing.assert_allclose(got, want, atol=1e-3)
    return tokens


@pytest.mark.parametrize("name", CONFIGS)
def test_configs_mean_the_same(root, tmp_path, name):
    save_tiny_model(tmp_path, CONFIGS[name])
    assert_same_generation(root, tmp_path, 4400 if name == "default window" else 40)


def test_end_tokens_are_the_same(root, tmp_path):
    save_tiny_model(tmp_path, TINY)
    tokens = assert_same_generation(root, tmp_path, 40)
    early, late = list(dict.fromkeys(tokens))[1:3]
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"eos_token_id": early}))
    assert assert_same_generation(root, tmp_path, 40) == tokens[: tokens.index(early)]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [late]}))
    assert assert_same_generation(root, tmp_path, 40) == tokens[: tokens.index(late)]
    (tmp_path / "generation_config.json").write_text("{}")
    assert assert_same_generation(root, tmp_path, 40) == tokens
