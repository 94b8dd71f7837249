"""Downloads a model, tokenizes a prompt, and streams what the C++ example generates."""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

# Only the tokenizer is needed, so transformers need not warn that PyTorch is missing.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(name: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    # Some models keep a second copy of their weights, such as consolidated.safetensors.
    wanted = ["*.json", "*.jinja", "model*.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # noqa: BLE001 - the client has many kinds, and all mean the same.
        sys.exit(f"{name} is not a folder, and downloading it failed: {error}")


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).is_file():
            sys.exit(f"{folder / name} is missing")
    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the tokenizer in {folder}: {error}")


def encode(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    if raw or not tokenizer.chat_template:
        return list(tokenizer.encode(prompt))
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return list(tokenizer.encode(text, add_special_tokens=False))


def stream(command: list[str], prompt: list[int], tokenizer: Any) -> int:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as model:
        assert model.stdin and model.stdout and model.stderr
        # A model that fails to load closes its input, and its own message says why.
        with contextlib.suppress(BrokenPipeError), model.stdin:
            model.stdin.write(" ".join(map(str, prompt)))
        tokens: list[int] = []
        shown = 0
        for line in model.stdout:
            tokens.append(int(line))
            # A character may span tokens: hold back the replacement mark until it is whole.
            text = tokenizer.decode(tokens).rstrip("\ufffd")
            print(text[shown:], end="", flush=True)
            shown = len(text)
        print("\n" if tokens else "", model.stderr.read(), sep="", end="", file=sys.stderr)
    return model.returncode


def main() -> int:
    parser = argparse.ArgumentParser(prog="./run generate", description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a folder or a Hugging Face name")
    parser.add_argument("--tokens", type=int, default=200, help="the most tokens to generate")
    parser.add_argument(
        "--cache",
        default="f32",
        choices=["f32", "bf16", "f16", "int8", "int4"],
        help="how keys and values are stored",
    )
    parser.add_argument(
        "--prompt-cache",
        type=Path,
        metavar="FILE",
        help="keep the prompt in this file, and reuse as much of the last one as it shares",
    )
    parser.add_argument("--raw", action="store_true", help="continue the text; no chat template")
    parser.add_argument("--program", required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    folder = find_model(arguments.model)
    tokenizer = load_tokenizer(folder)
    command = [arguments.program, str(folder), "--tokens", str(arguments.tokens)]
    command += ["--cache", arguments.cache]
    if arguments.prompt_cache is not None:
        command.append(f"--prompt-cache={arguments.prompt_cache}")
    return stream(command, encode(tokenizer, arguments.prompt, arguments.raw), tokenizer)


if __name__ == "__main__":
    sys.exit(main())
