"""Converts SmolLM2, Whisper and a small random Qwen3.5, with each engine's own script."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

DEPS = Path(__file__).resolve().parents[2] / ".deps"
MODELS = DEPS / "ggml-models"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(name: str) -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def to_gguf(model: str | Path, work: Path, *flags: str) -> Path:
    result = work / "model.gguf"
    run(DEPS / "llama/vendor/llama.cpp/convert_hf_to_gguf.py", model, "--outfile", result, *flags)
    return result


def convert_smollm2(kind: str, work: Path) -> Path:
    return to_gguf(download(SMOLLM2), work, "--outtype", kind)


def convert_random_qwen(work: Path) -> Path:
    """Three layers of the gated delta rule and one of attention, with SmolLM2's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(SMOLLM2))
    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, log_rates in model.named_parameters():
        # With transformers' own rates a state is gone after one token, so it could be wrong unseen.
        if name.endswith("A_log"):
            log_rates.data = torch.linspace(-7, 0, len(log_rates))
    model.save_pretrained(work)
    tokenizer.save_pretrained(work)
    return to_gguf(work, work, "--outtype", "f32", "--no-mtp")


def convert_whisper(work: Path) -> Path:
    import numpy as np
    from transformers import WhisperFeatureExtractor

    model = download("openai/whisper-tiny")
    # The script looks for the mel filters where a checkout of OpenAI's Whisper has them.
    (work / "whisper/assets").mkdir(parents=True)
    filters = WhisperFeatureExtractor.from_pretrained(model).mel_filters.T.astype(np.float32)
    np.savez(work / "whisper/assets/mel_filters.npz", mel_80=filters)
    run(DEPS / "whisper/whisper.cpp/models/convert-h5-to-ggml.py", model, work, work)
    return work / "ggml-model.bin"


def run(*command: str | Path) -> None:
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")


def main() -> None:
    MODELS.mkdir(exist_ok=True)
    converters: dict[str, Callable[[Path], Path]] = {
        "smollm2-f32.gguf": partial(convert_smollm2, "f32"),
        "smollm2-q8_0.gguf": partial(convert_smollm2, "q8_0"),
        "random-qwen3.5.gguf": convert_random_qwen,
        "whisper-tiny.bin": convert_whisper,
    }
    for name, convert in converters.items():
        if (MODELS / name).exists():
            continue
        print(f"converting {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=MODELS) as folder:
            convert(Path(folder)).rename(MODELS / name)


if __name__ == "__main__":
    main()
