"""On "fw", no layer of any kind lets one packed document change another's result."""

import functools
import inspect
import itertools
import pickle

import pytest
import torch
import transformers

import flashway as fw
import flashway.transformers
from flashway.transformers._one_pass import ONE_PASS_TYPES
from problems import assert_near
from tiny_models import (
    DELTA_RULE,
    IDS,
    IMAGE,
    IS_OLDER,
    config_or_skip,
    tiny_config,
    tiny_generator,
    tiny_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:flashway")
needs_newest = pytest.mark.skipif(IS_OLDER, reason="this transformers lacks the feature")

LENGTHS = [5, 1, 2, 6]
DOCUMENTS = IDS[:1].split(LENGTHS, 1)


def collated(**options):
    collate = transformers.DataCollatorWithFlattening(**options)
    batch = collate([{"input_ids": x[0].tolist()} for x in DOCUMENTS])
    return {name: value for name, value in batch.items() if name != "labels"}


MARKS = {
    "positions": collated(),
    "positions and offsets": collated(return_flash_attn_kwargs=True),
    "positions and seq_idx": collated(return_seq_idx=True),
    "offsets": collated(return_position_ids=False, return_flash_attn_kwargs=True),
    "seq_idx": collated(return_position_ids=False, return_seq_idx=True),
}
PACKED = MARKS["positions"]

HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
}
INDEXED = DELTA_RULE | INDEXER | {"layer_types": ["linear_attention", "indexed_attention"]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 4}
INKLING = {"swa_head_dim": 8, "rel_extent": 8, "sliding_window_size": 4}
# The default of some of these has no such layer among its first two, or does not shrink.
CHANGES = {
    "bailing_hybrid": HYBRID,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "gemma3n_text": {"num_kv_shared_layers": 0, "layer_types": ["full_attention"] * 2},
    "glm5_next_text": {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4} | HYBRID,
    "granitemoehybrid": MAMBA | HYBRID,
    "inkling2_loop_text": INKLING,
    "inkling2_text": INKLING,
    "kimi_linear": HYBRID | {"linear_head_dim": 8, "linear_num_heads": 4, "num_experts": 8},
    "kolibri1_1": {
        "layer_types": ["indexed_attention"] * 2,
        "head_dim": 16,
        "index_layers": [0],
        "index_num_heads": 2,
        "index_topk": 4,
        "index_compression": 2,
        "index_num_local_tokens": 1,
        "index_num_sink_tokens": 1,
        "kv_source_layers": [0, 0],
    },
    "lara_mini": DELTA_RULE,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "mobilebert": {"intra_bottleneck_size": 32},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 4},
    "olmo_hybrid": DELTA_RULE,
    "qwen3_5_moe_text": DELTA_RULE,
    "qwen4_exp_text": DELTA_RULE
    | INDEXER
    | {"ple_layer_ids": [1], "eos_token_id": 2, "ngram_vocab_size_base": 50},
    "qwen4_moe_text": INDEXED,
    "qwen4_text": INDEXED,
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "chunk_size": 4},
    "zaya": {"num_experts_per_tok": 1},
}
# With state spaces, convolutions, linear attention, n-grams, indexers or shifts of tokens.
MIXERS = """
    axk2 bamba convbert deepseek_v32 deepseek_v4 doge falcon_h1 falcon_mamba fnet gemma3n_text
    glm5_next_text glm_moe_dsa granitemoehybrid hy_v4 inkling2_loop_text inkling2_text inkling_text
    jamba kolibri1_1 lfm2 lfm2_moe lfm3 mamba mamba2 minimax minimax_m3_vl_text mobilebert
    nemotron_h qwen4_exp_text qwen4_moe_text qwen4_text recurrent_gemma rwkv xlstm zamba zamba2 zaya
"""
OTHERS = (
    "bloom codegen deberta-v2 falcon git gpt_neo gptj layoutlm markuplm moshi mpt splinter xglm"
)
WITH_PARTS = "gemma3 lfm2_vl llava paligemma qwen3_vl"
# The collator's default positions are not those that these have alone.
FIRST_POSITIONS = dict.fromkeys(
    ["camembert", "data2vec-text", "markuplm", "roberta", "xlm-roberta"], 1
)


def config_of(model_type, **changes):
    # In older releases, the last two differ between their own implementations of attention.
    if IS_OLDER and model_type in (*CHANGES, "glm_moe_dsa", "moshi"):
        pytest.skip(f"transformers {transformers.__version__} has no such {model_type}")
    return config_or_skip(model_type, **CHANGES.get(model_type, {}) | changes)


@functools.cache
def models(model_type):
    """Those with a head give logits."""
    config = config_of(model_type)
    is_decoder = not hasattr(config, "is_decoder") and tiny_generator(config) is not None
    make = tiny_generator if is_decoder else tiny_model
    return make(config, "eager"), make(config, "fw")


def alone(model):
    return torch.cat([model(x, use_cache=False)[0] for x in DOCUMENTS], 1)


def embedded(model, with_nan):
    embeddings = model.get_input_embeddings()(IDS[:1]).detach()
    if with_nan:
        embeddings[0, 6] = torch.nan
    return embeddings.requires_grad_()


OUTSIDE_THE_THIRD = [*range(6), *range(8, 14)]


@pytest.mark.parametrize(
    "model_type", [*sorted(ONE_PASS_TYPES), *f"{MIXERS} {OTHERS} {WITH_PARTS}".split()]
)
@torch.no_grad()
def test_each_way_to_mark_documents_gives_each_its_own_result(model_type):
    default, ours = models(model_type)
    want, first = alone(default), FIRST_POSITIONS.get(model_type, 0)
    for marks in MARKS.values():
        if "position_ids" in marks:
            marks = marks | {"position_ids": marks["position_ids"] + first}
        assert_near(ours(**marks)[0], want, 2e-4)
    if model_type in ONE_PASS_TYPES and not IS_OLDER:
        # A NaN shows any path between two tokens, however faint it is.
        def spoil(_, __, embeddings):
            return embeddings.index_fill(1, torch.tensor(6), torch.nan)

        with ours.get_input_embeddings().register_forward_hook(spoil), fw.profile() as profile:
            got = ours(IDS[:1], position_ids=PACKED["position_ids"] + first)[0]
        assert got[0, 7].isnan().any()
        assert_near(got[:, OUTSIDE_THE_THIRD], want[:, OUTSIDE_THE_THIRD], 2e-4)
        assert 0 < profile.calls <= 4 and not profile.fallbacks


@pytest.mark.parametrize(
    ("model_type", "way"),
    [
        *itertools.product(
            ["qwen3_5_text", "llama"], ["plain", "float64", "torch.func", "weights"]
        ),
        ("kimi_linear", "plain"),
        ("lfm2", "plain"),
        pytest.param("qwen3_5_text", "compiled", marks=needs_newest),
    ],
)
def test_a_nan_reaches_no_other_documents_result_or_gradient(model_type, way):
    config = config_of(model_type, experts_implementation="eager")
    dtype = torch.float64 if way == "float64" else torch.float32
    default, ours = (tiny_model(config, x).to(dtype) for x in ("eager", "fw"))
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    options = {"position_ids": PACKED["position_ids"], "output_attentions": way == "weights"}

    def packed(x):
        return call(inputs_embeds=x, **options)[0]

    def apart(x):
        return torch.cat([default(inputs_embeds=y)[0] for y in x.split(LENGTHS, 1)], 1)

    def with_gradient(run, x):
        if way == "torch.func":
            out, pull_back = torch.func.vjp(run, x)
            return out, pull_back(out.cos())[0]
        out = run(x)
        return out, torch.autograd.grad(out.sin().sum(), x)[0]

    got, want = (
        with_gradient(packed, embedded(ours, True)),
        with_gradient(apart, embedded(ours, False)),
    )
    for ours, theirs in zip(got, want, strict=True):
        assert ours[0, 7].isnan().any()
        assert_near(ours[:, OUTSIDE_THE_THIRD], theirs[:, OUTSIDE_THE_THIRD], 1e-3)


@pytest.mark.parametrize("model_type", ["mamba", "bloom", "lfm2_moe", "lfm2_vl"])
def test_the_loss_and_its_gradients_are_those_of_the_documents(model_type):
    default, ours = models(model_type)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": x[0]} for x in DOCUMENTS])
    want = torch.nn.functional.cross_entropy(alone(default)[0, :-1], batch["labels"][0, 1:])
    got = ours(**batch).loss
    assert_near(got, want, 2e-4)
    gradients = (
        torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]
        for loss, model in ((got, ours), (want, default))
    )
    assert_near(*gradients, 2e-4)


def test_each_layers_states_weights_and_routes_are_laid_out_as_in_one_pass():
    config = tiny_config("mixtral")
    options = dict.fromkeys(
        ["output_attentions", "output_hidden_states", "output_router_logits"], True
    )
    positions = torch.stack([PACKED["position_ids"][0], torch.arange(14) % 7])
    want, got = (
        tiny_model(config, x)(IDS[:2], position_ids=positions, use_cache=False, **options)
        for x in ("eager", "fw")
    )
    torch.testing.assert_close(dict(got), dict(want), atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text", "lfm2", "bloom"])
@torch.no_grad()
def test_rows_with_padding_or_that_start_within_a_document(model_type):
    default, ours = (x.base_model for x in models(model_type))
    mask = torch.tensor([[1] * 11 + [0] * 3, [0] * 2 + [1] * 12, [1] * 14])
    rows = [[*range(5), *range(6), 0, 0, 0], [0, 0, *range(3), *range(9)], [3, 4, *range(12)]]
    got = ours.forward(IDS, attention_mask=mask, position_ids=torch.tensor(rows))[0]
    for row, tokens in enumerate([slice(5, 11), slice(5, 14), slice(2, 14)]):
        assert_near(got[row, tokens], default(IDS[row : row + 1, tokens])[0][0], 2e-4)


@needs_newest
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "lfm2"])
@torch.no_grad()
def test_a_mask_of_pairs_that_agrees_with_the_positions(model_type):
    default, ours = models(model_type)
    mask = torch.block_diag(*(torch.ones(n, n) for n in LENGTHS)).tril().bool()[None, None]
    assert_near(ours(**PACKED, attention_mask=mask)[0], alone(default), 2e-4)


@pytest.mark.parametrize("marks", MARKS)
@torch.no_grad()
def test_images_among_documents_of_a_model_with_several_parts(marks):
    config = tiny_config("llava", image_token_index=4, text_config=config_of("lfm2").to_dict())
    default, ours = (tiny_generator(config, x) for x in (None, "fw"))
    images = torch.randn(2, 3, IMAGE, IMAGE, generator=torch.Generator().manual_seed(0))
    texts = [torch.cat([x[0], torch.full((16,), 4), x[0]]) for x in DOCUMENTS[2:]]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    batch = collate([{"input_ids": x} for x in texts])
    got = ours(**{name: batch[name] for name in MARKS[marks]}, pixel_values=images).logits
    want = [default(x[None], y[None]).logits for x, y in zip(texts, images, strict=True)]
    assert_near(got, torch.cat(want, 1), 2e-4)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama4_text", {"floor_scale": 4, "attn_scale": 2.0, "no_rope_layers": [0, 0]}),
        (
            "llama",
            {
                "max_position_embeddings": 5,
                "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
            },
        ),
    ],
)
@torch.no_grad()
def test_models_that_treat_long_rows_otherwise(model_type, changes):
    default, ours = (tiny_model(tiny_config(model_type, **changes), x) for x in (None, "fw"))
    assert_near(ours(**PACKED)[0], alone(default), 2e-4)


class Shift(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


class ShiftedBody(transformers.LlamaModel):
    def forward(self, input_ids, **options):
        return (Shift()(super().forward(input_ids, **options)[0]),)


class ShiftedHead(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **options):
        return (Shift()(super().forward(input_ids, **options)[0]),)


def with_shifted_layer(config):
    model = transformers.LlamaModel(config)
    model.layers[0].mlp = Shift()
    return model


@pytest.mark.parametrize("make", [ShiftedBody, ShiftedHead, with_shifted_layer])
@torch.no_grad()
def test_code_from_elsewhere_under_a_known_type(make):
    default, ours = (make(tiny_config("llama", attn_implementation=x)) for x in ("eager", "fw"))
    ours.load_state_dict(default.state_dict())
    for marks in MARKS.values():
        assert_near(ours(**marks)[0], alone(default), 2e-4)


def test_a_pickled_model_keeps_them_apart_where_its_class_is_as_transformers_made_it(monkeypatch):
    default, ours = models("mamba")
    for kind in (type(ours), type(ours.base_model)):
        monkeypatch.setattr(kind, "forward", inspect.unwrap(kind.forward))
    assert_near(pickle.loads(pickle.dumps(ours))(**PACKED)[0], alone(default), 2e-4)


@torch.no_grad()
def test_compiled_code_and_vmap_refuse_only_a_packed_batch_that_they_cannot_keep_apart():
    default, ours = models("lfm2")

    def logits(positions):
        return ours(IDS[:1], position_ids=positions).logits

    for run in (
        torch.compile(logits, fullgraph=True, backend="aot_eager"),
        lambda positions: torch.vmap(logits)(positions[None])[0],
    ):
        assert_near(run(torch.arange(14)[None]), default(IDS[:1]).logits, 2e-4)
        with pytest.raises((RuntimeError, ValueError), match="has to run them one by one"):
            run(PACKED["position_ids"])


def filled_cache():
    return models("llama")[0](IDS[:1]).past_key_values


@pytest.mark.parametrize(
    ("model_type", "more", "message"),
    [
        ("lfm2", lambda: {"use_cache": True}, "cannot honour use_cache"),
        (
            "gptj",
            lambda: {"past_key_values": filled_cache()},
            "its argument (cache|past_key_values)",
        ),
        ("llama", lambda: {"past_key_values": filled_cache()}, "its cache has other keys"),
        ("llama", lambda: {"seq_idx": torch.zeros(1, 3)}, r"seq_idx is \[1, 3\]"),
        ("t5", lambda: {"decoder_input_ids": IDS[:1]}, "has an encoder and a decoder"),
        ("roberta", dict, "position_ids_start=1"),
        ("mpnet", dict, "position_ids_start=2"),
        ("yoso", dict, "position_ids_start=2"),
    ],
)
def test_refusals(model_type, more, message):
    with pytest.raises(ValueError, match=message):
        tiny_model(tiny_config(model_type), "fw")(**PACKED, **more())
