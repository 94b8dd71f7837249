"""Downloads SmolLM2 and Whisper, and converts them with each engine's own script."""

import subprocess
import sys
import tempfile
from pathlib import Path

DEPS = Path(__file__).resolve().parents[2] / ".deps"
MODELS = DEPS / "ggml-models"


def download(name: str) -> str:
    from huggingface_hub import snapshot_download

    return str(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def convert_smollm2(kind: str, work: Path) -> Path:
    result = work / "model.gguf"
    script = DEPS / "llama/vendor/llama.cpp/convert_hf_to_gguf.py"
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    run(script, model, "--outtype", kind, "--outfile", result)
    return result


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
    for name in ("smollm2-f32.gguf", "smollm2-q8_0.gguf", "whisper-tiny.bin"):
        if (MODELS / name).exists():
            continue
        print(f"converting {name}", file=sys.stderr)
        model, kind = Path(name).stem.split("-")
        with tempfile.TemporaryDirectory(dir=MODELS) as folder:
            work = Path(folder)
            made = convert_whisper(work) if model == "whisper" else convert_smollm2(kind, work)
            made.rename(MODELS / name)


if __name__ == "__main__":
    main()
