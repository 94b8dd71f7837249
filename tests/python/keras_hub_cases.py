"""KerasHub's models, tiny and random, with the switch off and on. test_keras_hub.py runs these."""

import inspect

import keras
import keras_hub
import numpy as np
import pytest

import flashway as fw
import flashway.keras
from problems import assert_near

ON_JAX = keras.backend.backend() == "jax"
LAYERS, TOKENS, WORDS = 1 if ON_JAX else 2, 12, 40
SIZES = {
    "vocabulary_size": WORDS,
    "num_layers": LAYERS,
    "hidden_dim": 16,
    "intermediate_dim": 16,
    "head_dim": 8,
    "image_size": None,
    "num_key_value_heads": 2,
    "num_experts": 2,
    "top_k": 2,
    "moe_intermediate_dim": 8,
    "shared_expert_intermediate_dim": 8,
    "max_sequence_length": TOKENS,
    "sliding_window": 4,
    "sliding_window_size": 4,
    "dropout": 0.0,
} | dict.fromkeys(("num_heads", "num_query_heads", "num_attention_heads"), 4)
SIZES |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (SIZES | {"layer_types": ["full_attention"] * LAYERS}).items()
}
GEMMA2 = {
    "attention_logit_soft_cap": 1.5,
    "use_sliding_window_attention": True,
    "query_head_dim_normalize": False,
}
# The prefix of each model's classes, and its options.
UNDER_JIT = {
    "Gemma": ("Gemma", {"num_key_value_heads": 1}),
    "Gemma 2": ("Gemma", GEMMA2 | {"num_layers": 2}),
    "Gemma 3": ("Gemma3", GEMMA2),
    **{name: (name, {}) for name in ("Mixtral", "Llama", "Mistral", "Qwen", "GPT2")},
}
# Compiling is slow, so these run only on PyTorch.
OTHERS = {
    "Gemma 4": ("Gemma4", {"attention_logit_soft_cap": 1.5, "sliding_window_pattern": 2}),
    "QwenMoe": ("QwenMoe", {"use_sliding_window_attention": True}),
    **{name: (name, {}) for name in ("Qwen3", "Qwen3Moe", "Phi3", "OPT")},
    "GPTNeoX": ("GPTNeoX", {"rotary_percentage": 0.5}),
}
MODELS = UNDER_JIT if ON_JAX else UNDER_JIT | OTHERS

IDS = np.random.default_rng(0).integers(1, WORDS, (3, TOKENS), np.int32)
PLACES = np.arange(TOKENS)
# Padding on the left, and padding that is longer than the window, both leave rows with no key.
PADDING = np.stack([PLACES < 12, PLACES < 5, PLACES >= 3])


def make_backbone(prefix, **options):
    keras.utils.set_random_seed(0)
    kind = getattr(keras_hub.models, f"{prefix}Backbone")
    taken = inspect.signature(kind.__init__).parameters
    backbone = kind(**{name: size for name, size in SIZES.items() if name in taken} | options)
    # The initial weights are so small that attention would hardly matter.
    rng = np.random.default_rng(1)
    backbone.set_weights([x + rng.normal(0, 0.3, x.shape) for x in backbone.get_weights()])
    return backbone


def make_model(prefix, **options):
    model = getattr(keras_hub.models, f"{prefix}CausalLM")(
        backbone=make_backbone(prefix, **options), preprocessor=None
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.SGD(1.0), loss, weighted_metrics=None, sampler="greedy", jit_compile=ON_JAX
    )
    return model


def inputs_of(model):
    known = {
        "token_ids": IDS,
        "padding_mask": PADDING.astype(np.int32),
        "segment_ids": 0 * IDS,
        "position_ids": 0 * IDS + PLACES.astype(np.int32),
    }
    return {
        name: known[name.removeprefix("encoder_").removeprefix("decoder_")] for name in model.input
    }


def flat(arrays):
    return np.concatenate([keras.ops.convert_to_numpy(x).ravel() for x in arrays])


@pytest.fixture(autouse=True)
def unfused_pytorch():
    """For an empty row, PyTorch's fused backward is too large by the number of keys."""
    if ON_JAX:
        yield
        return
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH):
        yield


@pytest.mark.parametrize("name", MODELS)
def test_generate_and_fit(name, kernel_calls):
    prefix, options = MODELS[name]
    model = make_model(prefix, **options)
    weights = model.get_weights()
    prompted = np.array([[6], [5], [8]]) > PLACES

    def generate():
        prompts = {"token_ids": IDS * prompted, "padding_mask": prompted}
        if prefix == "Gemma3":  # Its preprocessor gives text an empty array of images.
            prompts["images"] = np.zeros((3, 0, 1, 1, 3), np.float32)
        return model.generate(prompts, stop_token_ids=None)["token_ids"]

    def fit():
        """The loss counts the padding too."""
        model.fit(inputs_of(model), np.roll(IDS, -1, 1), batch_size=3, shuffle=False, verbose=0)
        change = flat(model.get_weights()) - flat(weights)
        model.set_weights(weights)
        return change

    tokens, change = generate(), fit()
    with fw.keras.activate():
        with kernel_calls():
            before = fw.stats().calls
            assert np.array_equal(generate(), tokens)
        # XLA may leave out the last layer's attention for the prompt, whose result is not used.
        assert fw.stats().calls - before >= LAYERS * (TOKENS - 5) + LAYERS - 1
        with kernel_calls():
            assert_near(fit(), change, 2e-4)


@pytest.mark.skipif(ON_JAX, reason="compiling is slow")
@pytest.mark.parametrize(
    ("prefix", "calls"),
    [
        *((name, LAYERS) for name in ("Bert", "Roberta", "DistilBert")),
        ("Bart", 3 * LAYERS),
        *((name, 0) for name in ("Falcon", "Bloom", "GptOss", "T5", "T5Gemma", "DebertaV3")),
    ],
)
def test_which_other_backbones_reach_the_kernels(prefix, calls, kernel_calls):
    backbone = make_backbone(prefix)
    want = flat(keras.tree.flatten(backbone(inputs_of(backbone))))
    with fw.keras.activate(), kernel_calls(calls):
        assert_near(flat(keras.tree.flatten(backbone(inputs_of(backbone)))), want, 1e-4)


@pytest.mark.skipif(ON_JAX, reason="compiling is slow")
def test_gemma_drops_weights_only_in_training(kernel_calls):
    layer = make_backbone("Gemma", dropout=0.5).transformer_layers[0].attention
    x = np.random.default_rng(0).normal(size=(1, TOKENS, 16)).astype(np.float32)
    mask = np.tri(TOKENS, dtype=np.int32)[None]
    want = flat([layer(x, attention_mask=mask)])
    with fw.keras.activate(), kernel_calls(3):
        assert_near(flat([layer(x, attention_mask=mask)]), want)
        first, second = (flat([layer(x, attention_mask=mask, training=True)]) for _ in range(2))
    assert min(np.abs(first - x).max() for x in (want, second)) > 0.1 * np.abs(want).max()


@pytest.mark.skipif(ON_JAX, reason="compiling is slow")
def test_a_layer_that_has_changed_is_handed_back(monkeypatch):
    backbone = make_backbone("Gemma", num_layers=1)
    layer = type(backbone.transformer_layers[0].attention)
    original = layer._compute_attention
    monkeypatch.setattr(layer, "_compute_attention", lambda *x, **named: original(*x, **named))
    with fw.keras.activate():
        backbone(inputs_of(backbone))
    assert fw.stats().fallbacks["KerasHub has changed its CachedGemmaAttention"] == 1
