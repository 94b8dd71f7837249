"""Runs the blocks of docs/recipes.md, and compares each with the same model without flashway."""

import copy
import re
from pathlib import Path

import pytest
import torch

from problems import assert_near

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
BLOCKS = {
    section.split()[0]: blocks
    for section in PAGE.split("\n## ")
    if (blocks := re.findall(r"```python\n(.*?)```", section, re.DOTALL))
}


def run_recipe(library):
    """The variables that the library's blocks leave."""
    pytest.importorskip(library.replace("-", "_"), reason="only requirements.txt has this library")
    torch.manual_seed(0)
    names = {}
    exec("\n".join(BLOCKS[library]), names)
    return names


def test_each_recipe_has_a_test():
    assert list(BLOCKS) == ["sentence-transformers", "peft", "diffusers", "timm"]


def test_sentence_transformers(kernel_calls):
    with kernel_calls(2 * 6):
        recipe = run_recipe("sentence-transformers")
    model, texts = recipe["model"], recipe["texts"]
    stock = type(model)(recipe["name"], device="cpu")
    with kernel_calls(0):
        want = stock.encode(texts)
    assert_near(recipe["padded"], want)
    assert_near(recipe["packed"], want)
    real_tokens = stock.preprocess(texts)["attention_mask"].sum()
    assert recipe["batch"]["input_ids"].shape == (1, real_tokens)

    model[0].unpad_inputs = True
    assert len(model.preprocess(texts)["input_ids"]) == 2, "it unpads now, so shorten the recipe"


def test_peft(kernel_calls):
    with kernel_calls(2 * 2):
        recipe = run_recipe("peft")
    model, stock = recipe["model"], copy.deepcopy(recipe["model"])
    stock.set_attn_implementation("sdpa")
    stock.zero_grad()
    rows = [torch.tensor([x["input_ids"]]) for x in recipe["documents"]]
    with kernel_calls(0):
        total = sum(stock(x, labels=x).loss * (x.numel() - 1) for x in rows)
        want = total / sum(x.numel() - 1 for x in rows)
        want.backward()
    assert_near(recipe["loss"], want)
    gradients = [
        torch.cat([x.grad.flatten() for x in side.parameters() if x.requires_grad])
        for side in (model, stock)
    ]
    assert gradients[1].any()
    assert_near(*gradients)


def test_diffusers(kernel_calls):
    with kernel_calls(2 * 10):
        recipe = run_recipe("diffusers")
    with kernel_calls(0), torch.inference_mode():
        want = recipe["model"](recipe["latents"], 500, recipe["prompt"]).sample
    assert_near(recipe["noise"], want)


def test_timm(kernel_calls):
    with kernel_calls(12):
        recipe = run_recipe("timm")
    with kernel_calls(0), torch.inference_mode():
        assert_near(recipe["logits"], recipe["model"](recipe["images"]))
