"""Tiny random transformers models of any type, and inputs for them."""

import copy
import inspect
import re
import sys

import pytest
import torch
import transformers
from huggingface_hub.errors import StrictDataclassFieldValidationError

IS_OLDER = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)
TOKENS, VOCABULARY, IMAGE, MEL_BINS = 14, 96, 32, 16
IDS = torch.randint(5, VOCABULARY, (3, TOKENS), generator=torch.Generator().manual_seed(0))
# One row is whole, one is padded on the left, and one on the right.
PADDING = torch.tensor([[1] * TOKENS, [0] * 5 + [1] * (TOKENS - 5), [1] * 6 + [0] * (TOKENS - 6)])

# A config's field gets the value of the first pattern that matches its name.
SIZES = {
    r"vocab_size(_per_layer_input)?|(src|tgt|decoder)_vocab_size": VOCABULARY,
    r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 2,
    r"num_(key_value|kv)_heads": 2,
    r"(num_|n_)?(encoder_|decoder_)?(attention_)?heads?": 4,
    r"hidden_size|d_model|n_embd|(embed|emb|hidden|word_embed_proj)_dim|dim|embedding_size": 32,
    r"(input_|output_)embedding_size|pooler_hidden_size|projection_dim|output_hidden_size": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|mlp_dim": 32,
    r"head_dim|d_kv|d_head|kv_channels|v_head_dim|qk_(rope|nope)_head_dim|(q|kv)_lora_rank": 8,
    r"rotary_dim": 4,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_k|moe_topk|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"sliding_window|attention_chunk_size|window_size|local_attention": 4,
    r"max_position_embeddings|n_positions|max_(source|target)_positions": 64,
    r"image_size": IMAGE,
    r"patch_size": 8,
    r"num_mel_bins|input_feat_per_channel|feature_projection_input_dim": MEL_BINS,
    r"num_conv_pos_embeddings|num_conv_pos_embedding_groups": 4,
    r"pad_token_id|pad_index": 0,
    r"(bos|decoder_start|cls)_token_id": 1,
    r"(eos|sep)_token_id": 2,
}
SHORT_CONVOLUTIONS = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4)}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# What the patterns get wrong for a type.
CHANGES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "swin": {"depths": [2, 1], "num_heads": [2, 4], "patch_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_next": DELTA_RULE,
    "falcon_h1": {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 8,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "whisper": {"begin_suppress_tokens": None},
    "codegen": {"n_embd": 64},
}


def _tiny_fields(kind):
    default = kind()
    fields = {}
    for name in inspect.signature(kind.__init__).parameters:
        value = vars(default).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = {"model_type": value.model_type, **_tiny_fields(type(value))}
        elif type(value) is int or (value is None and name in ("num_key_value_heads", "head_dim")):
            size = next((n for pattern, n in SIZES.items() if re.fullmatch(pattern, name)), None)
            if size is not None:
                fields[name] = size
    if hasattr(default, "conv_stride") and hasattr(default, "conv_dim"):
        fields |= SHORT_CONVOLUTIONS
    if getattr(default, "kv_lora_rank", None):  # Latent attention has no grouped heads.
        fields["num_key_value_heads"] = 4
    return fields


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**{**_tiny_fields(kind), **CHANGES.get(model_type, {}), **changes})


def config_or_skip(model_type, **changes):
    if IS_OLDER and model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    try:
        config = tiny_config(model_type, **changes)
    except StrictDataclassFieldValidationError as error:
        if not IS_OLDER:
            raise
        pytest.skip(f"this transformers refuses its own default config: {error}")
    if IS_OLDER and model_type in ("gemma2", "t5gemma", "vaultgemma"):
        # There the default is SDPA, which drops the soft cap.
        config._attn_implementation = "eager"
    return config


def tiny_model(config, implementation=None, auto=transformers.AutoModel):
    """The weights depend only on the config, and are large enough for attention to matter."""
    options = {} if implementation is None else {"attn_implementation": implementation}
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), dtype=torch.float32, **options).eval()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point():
                noise = torch.randn(weight.shape, generator=generator)
                if weight.ndim > 1:
                    weight.copy_(noise * weight[0].numel() ** -0.5)
                else:
                    weight.add_(0.1 * noise)
    return model


def tiny_generator(config, implementation=None):
    """The model with the head that generates text, or None if its type has none."""
    for mapping, auto in (
        ("SPEECH_SEQ_2_SEQ", transformers.AutoModelForSpeechSeq2Seq),
        ("SEQ_TO_SEQ_CAUSAL_LM", transformers.AutoModelForSeq2SeqLM),
        ("IMAGE_TEXT_TO_TEXT", transformers.AutoModelForImageTextToText),
        ("CAUSAL_LM", transformers.AutoModelForCausalLM),
    ):
        if type(config) in getattr(transformers, f"MODEL_FOR_{mapping}_MAPPING"):
            return tiny_model(config, implementation, auto)
    return None


def generated(model, **options):
    """Five greedy steps with their logits, for rows that are padded on the left."""
    inputs = {"input_ids": IDS[:2], "attention_mask": PADDING[:2]}
    if model.config.is_encoder_decoder:
        inputs = {x: y for x, y in tiny_inputs(model).items() if not x.startswith("decoder")}
        options["decoder_start_token_id"] = 1
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "use_cache": True}
    return model.generate(
        **inputs, **settings, **options, output_logits=True, return_dict_in_generate=True
    )


def tiny_inputs(model):
    """Three rows for `forward`, with padding if the model takes a mask."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(2)

    def normal(*shape):
        return torch.randn(3, *shape, generator=generator) + 0.5

    def right_padding(length):
        return (torch.arange(length) < torch.tensor([[length], [length - 9], [length // 2]])).long()

    if "input_values" in takes and hasattr(config, "conv_stride"):
        inputs = {"input_values": normal(400), "attention_mask": right_padding(400)}
    elif "input_features" in takes and config.model_type == "whisper":
        inputs = {"input_features": normal(MEL_BINS, 2 * config.max_source_positions)}
    elif "input_features" in takes and "input_ids" not in takes:
        inputs = {"input_features": normal(64, MEL_BINS), "attention_mask": right_padding(64)}
    elif "input_ids" in takes:
        inputs = {"input_ids": IDS, "attention_mask": PADDING}
    else:
        inputs = {}
    if "pixel_values" in takes and (not inputs or "return_loss" in takes):
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        inputs["pixel_values"] = normal(*frames, getattr(config, "num_channels", 3), IMAGE, IMAGE)
    if "decoder_input_ids" in takes:
        inputs |= {"decoder_input_ids": IDS[:, :9], "decoder_attention_mask": PADDING[:, :9]}
    return inputs


def outputs_and_gradient(model, inputs):
    """The model's float tensors at all positions, and a gradient by all its weights."""
    torch.manual_seed(3)  # Some models draw numbers even in `eval()`.
    result = model(**inputs)
    outputs = [x for x in result.values() if torch.is_tensor(x) and x.is_floating_point()]
    generator = torch.Generator().manual_seed(4)
    loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs)
    weights = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return [*outputs, torch.cat([x.flatten() for x in gradients])]


def uses_the_interface(model):
    """Older releases of transformers have more models that do their own attention."""
    files = {sys.modules[type(part).__module__] for part in model.modules()}
    return any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)
