"""Unmodified engines give the same results on flashway as on ggml's own kernel."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
LLAMA_SOURCE = ROOT / ".deps/llama/vendor/llama.cpp"
SMOLLM2 = ROOT / ".deps/ggml-models/smollm2-f32.gguf"
QWEN = SMOLLM2.with_name("random-qwen3.5.gguf")
PERPLEXITY = BUILD / "llama/bin/llama-perplexity"
WAY_IN = f"-DCMAKE_PROJECT_ggml_INCLUDE={ROOT}/bindings/ggml/flashway.cmake"
TEXT = (ROOT / "LICENSE").read_text()
ON, OFF = "count", "0"


def run(setting, *command, **variables):
    environment = os.environ | {"FLASHWAY_GGML": setting} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def counts(log):
    found = re.search(r"flashway: served (\d+) calls, and left (\d+)", log)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def check_counts(setting, log):
    served, left = counts(log)
    assert (served > 0, left) == (setting == ON, 0), log[-3000:]


def test_all_of_ggmls_own_cases_pass_and_most_reach_flashway():
    done = run(ON, BUILD / "ggml/bin/test-backend-ops", "-b", "CPU", "-o", "FLASH_ATTN_EXT")
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    served, left = counts(done.stderr)
    print(f"{passed} of {cases} passed; {served} reached flashway")
    assert passed == cases == served + left
    assert served >= 0.95 * cases > 5000


def test_all_of_ggmls_cases_of_the_delta_rule_pass_on_flashway():
    operations = "GATED_DELTA_NET,GATED_DELTA_NET_CACHE_FUSION"
    done = run(ON, BUILD / "ggml/bin/test-backend-ops", "-b", "CPU", "-o", operations)
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    assert passed == cases > 50
    assert counts(done.stderr) == (cases, 0)


def test_all_of_ggmls_cases_of_the_indexer_pass_on_flashway():
    done = run(ON, BUILD / "ggml/bin/test-backend-ops", "-b", "CPU", "-o", "LIGHTNING_INDEXER")
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    print(f"{passed} of {cases} passed")
    assert passed == cases > 200
    assert counts(done.stderr) == (cases, 0)


def test_all_of_ggmls_cases_of_top_k_pass_and_the_large_ones_reach_flashway():
    done = run(ON, BUILD / "ggml/bin/test-backend-ops", "-b", "CPU", "-o", "TOP_K")
    passed, cases = map(int, re.search(r"(\d+)/(\d+) tests passed", done.stdout).groups())
    large = sum(int(k) >= 64 for k in re.findall(r"TOP_K\(.*,k=(\d+)", done.stdout))
    print(f"{passed} of {cases} passed; {large} are large")
    assert passed == cases > large > 50
    assert counts(done.stderr) == (large, 0)


def perplexity(setting, *flags, model=SMOLLM2, served=()):
    done = run(setting, PERPLEXITY, "-m", model, "-f", ROOT / "LICENSE", *flags)
    check_counts(setting, done.stderr)
    assert all(f"served were {operation}\n" in done.stderr for operation in served)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[1])


@pytest.fixture(scope="module")
def exact_logits(tmp_path_factory):
    path = tmp_path_factory.mktemp("exact") / "logits"
    perplexity(OFF, *f"-c 1024 -b 1024 -ctk f32 -ctv f32 --kl-divergence-base {path}".split())
    return path


@pytest.mark.parametrize("flags", ["-c 1024 -b 1024", "-c 256 -b 1024"], ids=["one", "four"])
@pytest.mark.parametrize("model", [SMOLLM2, QWEN], ids=["smollm2", "qwen"])
def test_perplexity_is_stocks_for_one_sequence_and_for_four(model, flags):
    ours, stock = (perplexity(setting, *flags.split(), model=model) for setting in (ON, OFF))
    print(f"{ours} against {stock}")
    assert ours == pytest.approx(stock, rel=1e-3)


# In each family's own unit: DeepSeek V4 counts groups of four tokens.
CHOSEN_KEYS = {"deepseek32": 64, "deepseek4": 64, "glm-dsa": 64, "glm5-next": 256, "qwen4exp": 256}


@pytest.mark.parametrize("flags", ["-c 512 -b 512", "-c 512 -b 2048"], ids=["one", "four"])
@pytest.mark.parametrize("family", CHOSEN_KEYS)
def test_perplexity_is_stocks_with_an_indexer(family, flags, tmp_path):
    # With the usual, smaller weights, the choice of keys would hardly move the perplexity.
    making = ["-a", f"^{family}$", "--seed", "1", "--stdev", "0.5", "--out", tmp_path]
    run(OFF, BUILD / "llama/bin/test-llama-archs", *making)

    def choosing(count, setting, *served):
        override = f"--chunks 4 --override-kv {family}.attention.indexer.top_k=int:{count}"
        model = tmp_path / f"{family}-moe.gguf"
        return perplexity(setting, *flags.split(), *override.split(), model=model, served=served)

    ours = choosing(CHOSEN_KEYS[family], ON, "LIGHTNING_INDEXER", "TOP_K")
    stock, with_all_keys = choosing(CHOSEN_KEYS[family], OFF), choosing(512, OFF)
    print(f"{ours} against {stock}, and {with_all_keys} with all keys")
    assert ours == pytest.approx(stock, rel=1e-3)
    assert with_all_keys != pytest.approx(stock, rel=2e-3)


@pytest.mark.parametrize(("weights", "cache"), [("f32", "bf16"), ("f32", "q8_0"), ("q8_0", "f16")])
def test_int16_is_no_further_from_an_exact_run_than_stock(weights, cache, exact_logits):
    def divergence(setting):
        model = SMOLLM2.with_name(f"smollm2-{weights}.gguf")
        flags = f"-ctk {cache} -ctv {cache} --kl-divergence --kl-divergence-base {exact_logits}"
        done = run(setting, PERPLEXITY, "-m", model, "-c", "1024", "-b", "1024", *flags.split())
        check_counts(setting, done.stderr)
        found = re.search(r"Mean +KLD: +([\d.]+) ± +([\d.]+)", done.stdout + done.stderr)
        return float(found[1]), float(found[2])

    (ours, _), (stock, standard_error) = divergence(ON), divergence(OFF)
    print(f"{ours} against {stock} ± {standard_error}")
    assert 0 < ours < stock + 2 * standard_error


def ask(port, path, body=None):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode()
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.load(answer)


def greedy_tokens(setting, model, prompts, flags, log):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [BUILD / "llama/bin/llama-server", "-m", model, "-c", "4096", *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "-np", str(len(prompts))]
    environment = os.environ | {"FLASHWAY_GGML": setting}
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as server:
        try:
            while server.poll() is None:
                try:
                    ask(port, "health")
                    break
                except urllib.error.URLError:
                    time.sleep(0.2)
            request = {"n_predict": 48, "temperature": 0, "ignore_eos": True, "return_tokens": True}
            with ThreadPoolExecutor(len(prompts)) as pool:
                answers = pool.map(
                    lambda p: ask(port, "completion", request | {"prompt": p}), prompts
                )
                tokens = [answer["tokens"] for answer in answers]
        finally:
            server.terminate()
    check_counts(setting, log.read_text())
    return tokens


@pytest.mark.parametrize(
    ("model", "sequences", "flags"),
    [
        (SMOLLM2, 1, ""),
        (SMOLLM2, 4, "--kv-unified"),
        (SMOLLM2, 4, "--no-kv-unified"),
        # Without flash attention, each call that is counted is one of the delta rule.
        (QWEN, 1, "-fa off -ctk f32 -ctv f32"),
        (QWEN, 4, "-fa off -ctk f32 -ctv f32"),
    ],
)
def test_the_server_gives_stocks_greedy_tokens(model, sequences, flags, tmp_path):
    prompts = [" ".join(TEXT[2000 * i :].split()[: 330 - 90 * i]) for i in range(sequences)]
    ours, stock = (greedy_tokens(s, model, prompts, flags.split(), tmp_path / s) for s in (ON, OFF))
    assert [len(tokens) for tokens in stock] == [48] * sequences
    assert ours == stock


def test_whisper_gives_its_stock_transcript():
    def transcript(setting):
        model = ROOT / ".deps/ggml-models/whisper-tiny.bin"
        speech = ROOT / ".deps/whisper/whisper.cpp/samples/jfk.wav"
        done = run(setting, BUILD / "whisper/bin/whisper-cli", "-m", model, speech)
        check_counts(setting, done.stderr)
        return done.stdout

    assert "ask not what your country" in transcript(OFF)
    assert transcript(ON) == transcript(OFF)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="it names x86's variants")
@pytest.mark.parametrize(
    ("variants", "line"), [("x64", "off, as this CPU back end"), ("x64 haswell", "on, with AVX2")]
)
def test_each_cpu_variant_gets_its_own_kernels(variants, line):
    build = BUILD / "llama-variants"
    flags = (
        "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON -DBUILD_SHARED_LIBS=ON"
    )
    run(ON, "cmake", "-S", LLAMA_SOURCE, "-B", build, WAY_IN, *flags.split())
    # The other twelve variants take a quarter of an hour more.
    for old in build.glob("bin/libggml-cpu-*"):
        old.unlink()
    targets = [f"ggml-cpu-{variant}" for variant in variants.split()]
    run(ON, "cmake", "--build", build, "--target", *targets)
    sources = [
        Path(__file__).with_name("one_call.cc"),
        LLAMA_SOURCE / "ggml/src/ggml-backend-reg.cpp",
    ]
    sources.append(LLAMA_SOURCE / "ggml/src/ggml-backend-dl.cpp")
    paths = [f"-I{LLAMA_SOURCE}/ggml/include", f"-L{build}/bin", f"-Wl,-rpath,{build}/bin"]
    run(ON, "c++", "-std=c++17", *sources, *paths, "-lggml-base", "-o", build / "bin/one_call")
    assert f"flashway: {line}" in run(ON, build / "bin/one_call").stderr


def test_pip_builds_llama_cpp_python_with_flashway(tmp_path):
    (package,) = (ROOT / ".deps/llama").glob("*.tar.gz")
    # Only the build matters here, and it is several times as quick without optimisation.
    flags = f"{WAY_IN} -DLLAVA_BUILD=OFF -DCMAKE_CXX_FLAGS_RELEASE=-O0"
    run(
        ON,
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-cache-dir",
        "--target",
        tmp_path,
        package,
        CMAKE_ARGS=flags,
    )
    program = f"from llama_cpp import Llama; model = Llama('{SMOLLM2}', flash_attn=True); "
    program += "print(model('The capital of France is', temperature=0)['choices'][0]['text'])"
    done = run(ON, sys.executable, "-c", program, PYTHONPATH=str(tmp_path))
    assert "Paris" in done.stdout
    check_counts(ON, done.stderr)
