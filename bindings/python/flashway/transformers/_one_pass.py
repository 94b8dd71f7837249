"""The models that are known to keep packed documents apart in one pass over their row.

Their tokens meet only in layers that flashway computes. tests/python/test_transformers_mixers.py
proves that of each type. Leaving a type out costs only speed.
"""

from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from ._modes import IS_RECENT, NAME, constant_for_model
from ._private import implementation_of

_WITH_ATTENTION = """
    afmoe albert apertus arcee bert biogpt bitnet camembert cohere cohere2 cohere2_moe ctrl
    data2vec-text deepseek_v3 diffllama distilbert electra ernie ernie4_5 ernie4_5_moe eurobert
    exaone4 exaone_moe flex_olmo gemma gemma2 gemma3_text gemma4_text glm glm4 glm4_moe
    glm4_moe_lite gpt2 gpt_bigcode gpt_neox gpt_oss granite granite_swa granitemoe gte helium
    hunyuan_v1_dense hunyuan_v1_moe internlm3 jetmoe llama llama4_text mimo_v2_flash minicpm3
    minimax_m2 ministral mistral mixtral modernbert modernbert-decoder nanochat nemotron nomic_bert
    olmo olmo2 olmo3 olmoe opt persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe
    qwen3_vl_moe_text qwen3_vl_text roberta seed_oss smollm3 stablelm starcoder2 vaultgemma
    xlm-roberta
"""
_WITH_DELTA_RULE = """
    bailing_hybrid kimi_linear lara_mini olmo_hybrid qwen3_5_moe_text qwen3_5_text qwen3_next
"""
# In older releases, no keyword of the model reaches its delta rule.
_DELTA_RULE_TYPES = frozenset(_WITH_DELTA_RULE.split() if IS_RECENT else ())
ONE_PASS_TYPES = frozenset(_WITH_ATTENTION.split()) | _DELTA_RULE_TYPES
# The layers of these packages take each token by itself, or only hold other layers.
_OF_SINGLE_TOKENS = (
    *(f"torch.nn.modules.{x}" for x in ("activation", "container", "dropout", "linear")),
    *(f"torch.nn.modules.{x}" for x in ("module", "normalization", "sparse")),
    "peft.",
    "torch.ao.",
    "torch.distributed.",
    "transformers.activations",
    "transformers.integrations.",
    "transformers.pytorch_utils",
)


@constant_for_model
def has_only_known_layers(model: PreTrainedModel) -> bool:
    kind = model.config.model_type
    if kind not in ONE_PASS_TYPES or implementation_of(model) != NAME or is_from_elsewhere(model):
        return False
    own = [_file_of(model)]
    if kind in _DELTA_RULE_TYPES:
        own.append("torch.nn.modules.conv")
    return _are_from(model.modules(), *own)


@constant_for_model
def adds_only_a_head(model: PreTrainedModel, part: PreTrainedModel) -> bool:
    """Whether the model's layers outside that part take each token by itself."""
    return _are_from(set(model.modules()) - {model, *part.modules()})


@constant_for_model
def is_from_elsewhere(model: PreTrainedModel) -> bool:
    """Remote code and subclasses can do anything under a known `model_type`."""
    return not _file_of(model).startswith("transformers.")


def depends_on_the_length(config: Any, tokens: int) -> bool:
    """Whether a row of so many tokens may change how the model treats a short document in it."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):  # The longest document sets the angles.
        limit = rope.get("original_max_position_embeddings") or config.max_position_embeddings
        return bool(tokens > limit)
    # Llama 4 scales late queries by their index, whatever their positions say.
    return bool(getattr(config, "attn_temperature_tuning", False) and tokens >= config.floor_scale)


def _are_from(layers: Iterable[torch.nn.Module], *files: str) -> bool:
    return all(_file_of(layer).startswith((*files, *_OF_SINGLE_TOKENS)) for layer in layers)


def _file_of(layer: torch.nn.Module) -> str:
    return getattr(layer.forward, "__module__", None) or ""
