"""Under torch.compile, the masks of "fw" keep their structure and give the default's results."""

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import flashway.transformers  # noqa: F401
from problems import assert_near
from tiny_models import VOCABULARY, config_or_skip, outputs_and_gradient, tiny_model

TOKENS = 301  # Enough for a tensor of all pairs to be larger than any other.
IDS = torch.randint(5, VOCABULARY, (3, TOKENS), generator=torch.Generator().manual_seed(0))
# One row is whole, one is padded on the left, and one on the right.
PADDING = torch.tensor([[1] * TOKENS, [0] * 9 + [1] * (TOKENS - 9), [1] * 6 + [0] * (TOKENS - 6)])
PADDED = {"input_ids": IDS, "attention_mask": PADDING}
DOCUMENTS = IDS[:1].split([17, 1, TOKENS - 18], 1)


class Graphs:
    """A back end that keeps the graphs of forward and backward, and runs them as they are."""

    def __init__(self):
        torch.compiler.reset()
        self.nodes = []
        self.backend = aot_autograd(fw_compiler=self.keep)

    def keep(self, graph, _):
        self.nodes += graph.graph.nodes
        return make_boxed_func(graph.forward)

    def assert_structured(self):
        assert any(x.target is torch.ops.flashway.attention.default for x in self.nodes)
        if torch.__version__ < (2, 16):
            pytest.skip("this torch.compile cannot look into transformers' mask functions")
        tensors = {x: x.meta["val"] for x in self.nodes if torch.is_tensor(x.meta.get("val"))}
        assert [x for x, y in tensors.items() if y.numel() >= TOKENS**2 and not y.is_meta] == []


def models(model_type):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2 * TOKENS, "moe_layers": []}
    config = config_or_skip(model_type, **sizes, use_cache=False, dropout=0.0)
    return tiny_model(config), tiny_model(config, "fw")


def assert_same(default, ours, **inputs):
    results = (outputs_and_gradient(model, inputs) for model in (ours, default))
    for got, want in zip(*results, strict=True):
        assert_near(got, want, 2e-4)


@pytest.mark.parametrize("model_type", ["mistral", "bert", "gemma2", "llama4_text"])
def test_padding_windows_and_chunks(model_type, kernel_calls):
    (default, ours), graphs = models(model_type), Graphs()
    ours.compile(fullgraph=True, backend=graphs.backend)
    with kernel_calls():
        assert_same(default, ours, **PADDED)
    graphs.assert_structured()


def test_one_graph_serves_other_lengths_and_padding(kernel_calls):
    (default, ours), graphs = models("mistral"), Graphs()
    ours.compile(fullgraph=True, dynamic=True, backend=graphs.backend)
    with kernel_calls(4):
        assert_same(default, ours, **PADDED)
        with torch.compiler.set_stance("fail_on_recompile"):
            ids, mask = IDS[:2, :40].clone(), PADDING[[2, 0], :40].clone()
            assert_same(default, ours, input_ids=ids, attention_mask=mask)
    graphs.assert_structured()


@pytest.mark.parametrize(
    ("model_type", "marks"),
    [("mistral", ["position_ids"]), ("llama", ["cu_seq_lens_q", "cu_seq_lens_k"])],
)
def test_packed_documents(model_type, marks, kernel_calls):
    (default, ours), graphs = models(model_type), Graphs()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    packed = collate([{"input_ids": x[0].tolist()} for x in DOCUMENTS])
    ours.compile(fullgraph=True, backend=graphs.backend)
    with kernel_calls(2):
        got = ours(IDS[:1], **{name: packed[name] for name in marks})[0]
        want = torch.cat([default(x)[0] for x in DOCUMENTS], 1)
        torch.stack([got, want]).sin().sum().backward()
    assert_near(got, want, 2e-4)
    assert_near(ours.embed_tokens.weight.grad, default.embed_tokens.weight.grad, 2e-4)
    graphs.assert_structured()


def test_a_prompt_in_chunks_with_a_static_cache(kernel_calls):
    (default, ours), graphs = models("llama"), Graphs()
    cache = transformers.StaticCache(ours.config, max_cache_len=2 * TOKENS)
    ids, mask = IDS.repeat(1, 2), PADDING.repeat(1, 2)
    with torch.no_grad(), kernel_calls(2):
        ours(**PADDED, past_key_values=cache, use_cache=True)
        ours.compile(fullgraph=True, backend=graphs.backend)
        got = ours(IDS, mask, past_key_values=cache, use_cache=True)[0]
        assert_near(got, default(ids, mask)[0][:, TOKENS:], 2e-4)
    graphs.assert_structured()


def compiled_in(way, hook=None):
    """Two models whose attention has this hook, of which ours is compiled, and its graphs."""
    if torch.__version__ < (2, 16) and (hook, way) in BEYOND_THE_OLDEST_COMPILER:
        pytest.skip("the oldest PyTorch and transformers cannot compile this as one graph")
    # transformers cannot compile Mistral's checkpoints.
    pair, graphs = models("opt" if way == "checkpoints" else "mistral"), Graphs()
    if way == "a graph break":
        hook = torch.compiler.disable(hook or (lambda *_: None))
    for model in pair:
        layer = model.get_decoder().layers[0]
        if hook:
            layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    if way == "checkpoints":
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.train()
    part = layer if way == "layer by layer" else model
    part.compile(fullgraph=way == "whole" or hook is None, backend=graphs.backend)
    return *pair, graphs


@pytest.mark.parametrize("way", ["checkpoints", "a graph break", "layer by layer"])
def test_a_mask_that_passes_from_graph_to_graph(way, kernel_calls):
    default, ours, graphs = compiled_in(way)
    with kernel_calls():
        assert_same(default, ours, **PADDED)
    graphs.assert_structured()
    with torch.profiler.profile(profile_memory=True) as profile:  # Nor is it made between graphs.
        ours(**PADDED)
    assert 0 < max(x.self_cpu_memory_usage for x in profile.events()) < 3 * TOKENS**2


def read(layer, args, kwargs):
    mask = kwargs["attention_mask"]
    return args, {**kwargs, "attention_mask": mask[..., : mask.shape[-1]] & mask.flip(0)}


def edit(layer, args, kwargs):
    kwargs["attention_mask"][1][..., 12] = False


BEYOND_THE_OLDEST_COMPILER = [(None, "checkpoints"), (None, "layer by layer"), (edit, "whole")]


@pytest.mark.parametrize(
    ("hook", "way"),
    [
        (read, "whole"),
        (edit, "whole"),
        (edit, "checkpoints"),
        (edit, "a graph break"),
        (read, "layer by layer"),
    ],
)
def test_a_model_that_reads_or_edits_its_mask(hook, way, kernel_calls):
    default, ours, _ = compiled_in(way, hook)
    with kernel_calls():
        assert_same(default, ours, **PADDED)
