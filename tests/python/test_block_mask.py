"""A BlockMask of FlexAttention as a mask."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

import flashway as fw
from problems import assert_near

DOCUMENTS = torch.stack([torch.arange(400) // 150, torch.arange(400) // 90])
MASK_MODS = {
    "causal": lambda b, h, q, k: q >= k,
    "window by head": lambda b, h, q, k: (q - k).abs() <= 20 + 70 * h,
    "documents": lambda b, h, q, k: (DOCUMENTS[b, q] == DOCUMENTS[b, k]) & (q >= k),
    "nothing": lambda b, h, q, k: q < -k,
}


def tensors(queries=300, keys=333):
    torch.manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
    return [(torch.randn(shape) + 0.5).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("block", [128, 48, (32, 200)], ids=str)
@pytest.mark.parametrize("name", MASK_MODS)
def test_the_output_and_the_gradients(name, block, kernel_calls):
    mask_mod, inputs = MASK_MODS[name], tensors()
    planes = (2 if name == "documents" else None, 4 if name == "window by head" else None)
    mask = create_block_mask(mask_mod, *planes, 300, 333, "cpu", block)
    with kernel_calls(2):
        out = fw.attention(*inputs, mask, layout="bhsd")
        got = torch.autograd.grad(out, inputs, out.detach().cos())
    dense = create_mask(mask_mod, 2, 4, 300, 333, "cpu")
    want = torch.nn.functional.scaled_dot_product_attention(*inputs, dense, enable_gqa=True)
    assert_near(out, want)
    for pair in zip(got, torch.autograd.grad(want, inputs, want.detach().cos()), strict=True):
        assert_near(*pair, 1e-4)


def test_listed_blocks_count_and_mask_mod_gets_the_real_head():
    counts, lists = torch.tensor([[[1, 2]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    mask = BlockMask.from_kv_blocks(
        counts, lists, BLOCK_SIZE=100, mask_mod=lambda b, h, q, k: k % 4 != h
    )
    index = torch.arange(200)
    dense = ((index[:, None] >= 100) | (index >= 100)) & (index % 4 != index[:4, None, None])
    inputs = tensors(200, 200)
    assert_near(*(fw.attention(*inputs, m & fw.Window(150), layout="bhsd") for m in (mask, dense)))


def test_tiles_are_skipped_and_the_mask_can_be_stored():
    mask = create_block_mask(MASK_MODS["causal"], None, None, 192, 192, "cpu")
    assert fw.tile_map(mask, 192, 192).tiles == ["+..", "#+.", "##+"]
    assert fw.tile_map(fw.stored(mask, (1, 1, 192, 192)), 192, 192).tiles == ["+..", "#+.", "##+"]


def test_it_compiles_whole(kernel_calls):
    mask, inputs = create_block_mask(MASK_MODS["documents"], 2, None, 300, 333, "cpu"), tensors()
    compiled = torch.compile(fw.attention, fullgraph=True, backend="aot_eager")
    with kernel_calls(2):
        assert_near(*(f(*inputs, mask, layout="bhsd") for f in (compiled, fw.attention)))


def test_a_mask_of_another_size_is_refused():
    mask = create_block_mask(MASK_MODS["causal"], 3, None, 300, 333, "cpu")
    with pytest.raises(ValueError, match="for 300 queries and 333 keys; expected 300 and 20"):
        fw.attention(*tensors(300, 20), mask, layout="bhsd")
    with pytest.raises(ValueError, match="a batch of 2"):
        fw.attention(*tensors(), mask, layout="bhsd")
