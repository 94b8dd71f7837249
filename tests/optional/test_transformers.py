"""examples/generate against the transformers package, both in float32."""

import subprocess

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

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
