"""Programs that a release exported run the same in this one."""

from pathlib import Path

import pytest
import torch

from exported_calls import EveryCall, EveryDeltaRule, EveryIndexer, inputs
from flashway._core import codes

FOLDER = Path(__file__).parents[1] / "released" / "exported_programs"


def results(module):
    *floats, ids = inputs()
    differentiable, forward_only = module(*(x.requires_grad_() for x in floats), ids)
    loss = sum(x.float().nan_to_num(0, 0, 0).sin().sum() for x in differentiable)
    return [*differentiable, *forward_only, *torch.autograd.grad(loss, floats)]


def assert_todays_bits(got, module):
    for number, (stored, today) in enumerate(zip(got, results(module), strict=True)):
        assert today.abs().max() > 0.1 and torch.equal(stored, today), number


@pytest.mark.parametrize("version", range(1, codes.Format.VERSION + 1))
def test_each_version_gives_todays_bits(version, kernel_calls):
    program = torch.export.load(FOLDER / f"version_{version}.pt2")
    first_codes = {
        node.args[1][0] for node in program.graph.nodes if "flashway" in str(node.target)
    }
    assert first_codes == ({0, 1} if version == 1 else {version})
    with kernel_calls():
        got = results(program.module())
    assert_todays_bits(got, EveryCall())


def test_the_delta_rule_gives_todays_bits(kernel_calls):
    with kernel_calls(8):
        got = results(torch.export.load(FOLDER / "delta_rule.pt2").module())
    assert_todays_bits(got, EveryDeltaRule())


def test_the_indexer_gives_todays_bits(kernel_calls):
    with kernel_calls(2):
        got = torch.export.load(FOLDER / "indexer.pt2").module()(*inputs())
    for stored, today in zip(got, EveryIndexer()(*inputs()), strict=True):
        assert today.max() > 1 and torch.equal(stored, today)


def test_a_later_version_and_a_damaged_call_are_refused():
    x = torch.ones(1, 2, 1, 2)
    with pytest.raises(ValueError, match="version 3 of the operators' arguments"):
        torch.ops.flashway.attention([x, x, x], [3, 0, 0], [0.0] * 3)
    with pytest.raises(ValueError, match="an option that this release"):
        torch.ops.flashway.attention([x, x, x], [2, 999, 1, 0, 0], [0.0] * 3)
    for code in ([], [0, 0, 0], [2], [2, 1], [2, 0]):
        with pytest.raises(ValueError, match=r"not those that flashway\.attention made"):
            torch.ops.flashway.attention([x, x, x], code, [0.0] * 3)
