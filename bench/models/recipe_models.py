"""The recipes of docs/recipes.md, each against its library's default attention."""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import peft
import timm
import torch
import transformers
from sentence_transformers import SentenceTransformer

import flashway.torch
from contests import Contest
from torch_models import SMOL, TYPES, contest_of, manual_as_tokens

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS, BATCH = 48, 16
DOCUMENTS = (350, 45, 505, 124)


def _switched(step: Callable[[Any], Any], model: Any) -> Contest:
    contest = contest_of(step, [model.eval()] * 2)
    contest.around_ours = flashway.torch.activate
    return contest


def recipe_embed(element_type: str, packs: bool = False) -> Contest:
    """`encode` sorts its texts by length, so padding costs less the more batches there are."""
    dtype, rng = TYPES[element_type], random.Random(0)
    models = [
        SentenceTransformer(
            MINI_LM, device="cpu", model_kwargs={"attn_implementation": x, "dtype": dtype}
        )
        for x in ("sdpa", "fw")
    ]
    rows = manual_as_tokens(MINI_LM, TEXTS * 256).view(TEXTS, 256)
    texts = [models[0].tokenizer.decode(row[: round(2 ** rng.uniform(3, 8))]) for row in rows]
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )

    def packed(model: Any, texts: list[str]) -> Any:
        ids = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length).input_ids
        batch = collate([{"input_ids": row} for row in ids])
        del batch["labels"]
        return model.eval()(batch)["sentence_embedding"]

    def step(model: Any) -> Any:
        if packs and model is models[1]:
            return torch.cat([packed(model, texts[n : n + BATCH]) for n in range(0, TEXTS, BATCH)])
        return model.encode(texts, batch_size=BATCH, convert_to_tensor=True)

    return contest_of(step, models)


recipe_embed_packed = partial(recipe_embed, packs=True)


def recipe_lora(element_type: str) -> Contest:
    """Both sides pack. Without a cache, "sdpa" finds the documents in the positions."""
    # A sixth of the layers and of the vocabulary keeps attention's share of the arithmetic.
    config = transformers.AutoConfig.from_pretrained(SMOL, num_hidden_layers=5, vocab_size=8192)
    ids = manual_as_tokens(SMOL, sum(DOCUMENTS))[0] % config.vocab_size
    documents = [{"input_ids": x.tolist()} for x in ids.split(DOCUMENTS)]
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)

    def load(attention: str) -> Any:
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=TYPES[element_type], attn_implementation=attention
        )
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8)).train()

    def step(model: Any) -> Any:
        model.zero_grad()
        model(**batch, use_cache=False).loss.backward()
        return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])

    return contest_of(step, [load("sdpa"), load("fw")], train=True)


def recipe_unet(element_type: str) -> Contest:
    """A narrow U-Net in Stable Diffusion's layout, on the latents of 512 by 512 pixels."""
    dtype = TYPES[element_type]
    torch.manual_seed(0)
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=1,
        attention_head_dim=(2, 4, 8, 8),  # Despite its name, this counts the heads.
        cross_attention_dim=768,
    ).type(dtype)
    latents, prompt = torch.randn(1, 4, 64, 64, dtype=dtype), torch.randn(1, 77, 768, dtype=dtype)
    return _switched(lambda model: model(latents, 500, prompt).sample, model)


def recipe_vit(element_type: str, pixels: int = 224, batch: int = 8) -> Contest:
    dtype = TYPES[element_type]
    torch.manual_seed(0)
    model = timm.create_model("vit_small_patch16_224", img_size=pixels).to(dtype)
    images = torch.randn(batch, 3, pixels, pixels, dtype=dtype)
    return _switched(lambda model: model(images), model)


recipe_vit_large_image = partial(recipe_vit, pixels=768, batch=1)
