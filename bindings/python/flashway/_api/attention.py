"""The calls."""

from collections.abc import Sequence
from typing import Any, Literal

from .._core.arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from .._core.codes import Step
from .._core.masks import Mask
from .._core.native import Array
from .._core.plans import Plan, planned
from .._core.serialise import flag, serialise, weights_shape, write_lse
from .frontends import frontend_of


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Mask | Array = None,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    soft_cap: float | None = None,
    bias: Bias | Array = None,
    bias_order: Literal["after_cap", "before_cap", "before_scale"] = "after_cap",
    alibi_slopes: Array = None,
    sinks: Sinks | Array = None,
    dropout: float = 0.0,
    seed: Any = None,
    lengths: Lengths | None = None,
    positions: Positions | Literal["top_left", "bottom_right"] | None = None,
    pages: Pages | Array = None,
    precision: Literal["tensor", "int16", "bf16", "int8"] | None = None,
    blocks: BlockSizes | None = None,
    backward_blocks: BlockSizes | None = None,
    float_out: bool = False,
    return_lse: bool = False,
) -> Array:
    """softmax(scale * q kᵀ) v, for NumPy arrays, PyTorch tensors or JAX arrays on the CPU.

    In PyTorch and JAX the output and `lse` have gradients by q, k, v, the bias and the sinks,
    except with pages or int8. A query that sees no key gets the output 0.

    Args:
        q: [batch, queries, heads, dim], in float32, bfloat16 or float16, with any strides.
        k: [batch, keys, KV heads, dim]. The KV heads divide the heads.
        v: [batch, keys, KV heads, V dim].
        mask: A `Mask`, or bools that broadcast to [batch, heads, queries, keys]. True is visible.
            With PyTorch tensors, also a `BlockMask` of FlexAttention.
        layout: "bhsd" puts the heads before the tokens, in q, k, v and the output.
        scale: 1 / sqrt(dim) unless given.
        soft_cap: c in c * tanh(logit / c).
        bias: Added to the logits: an array that broadcasts like a mask, or `Bias.relative`.
            -inf hides a pair.
        bias_order: Where the bias enters.
        alibi_slopes: [heads] or [sequences, heads]. Subtracts slope * distance. No gradient.
        sinks: `Sinks`, or their logits for each head.
        dropout: The share of the weights that is dropped.
        seed: Decides which: an integer, or a JAX key. Left out, it is drawn from NumPy's or
            PyTorch's global generator. JAX has none.
        lengths: Which tokens are used.
        positions: Needed where a sequence has more keys than queries, or fewer, and the mask, the
            bias or ALiBi reads positions. "bottom_right" makes the queries the last tokens.
        pages: `Pages`, or its table.
        precision: How far the matmuls may round their operands, where that is faster: "tensor" not
            beyond q's type, or to "int16", "bf16" or "int8". Channels share an integer's scale, so
            a large one costs the others their digits, and "int8" has no gradients. None is
            "tensor", or "bf16" where PyTorch's or JAX's setting allows that for float32.
        blocks: The block sizes.
        backward_blocks: Those of the backward pass, if they differ.
        float_out: Makes the output float32, whatever the inputs are.
        return_lse: Also returns the log of the softmax's denominator, [batch, heads, queries].

    Returns:
        The output, [batch, queries, heads, V dim], of the same kind as q; or that and `lse`.

    Raises:
        ValueError, TypeError: For a bad argument, which the message names.
    """
    values = layout, scale, soft_cap, bias, bias_order, alibi_slopes, sinks, dropout, seed, lengths
    call = q, k, v, mask, return_lse, *values, positions, pages, precision, blocks, backward_blocks
    out, lse = planned(frontend_of(q).settings(), _plan_in_order, *call, float_out)
    return (out, lse) if return_lse else out


_OPTIONS = tuple(name for name in attention.__kwdefaults__ or () if name != "return_lse")


def _plan_in_order(q: Array, k: Array, v: Array, mask: Any, return_lse: bool, *values: Any) -> Plan:
    """Takes a value for each of the options, whose names would only lengthen the signature."""
    return plan_attention(q, k, v, mask, return_lse, dict(zip(_OPTIONS, values, strict=True)))


def plan_attention(
    q: Array, k: Array, v: Array, mask: Mask | Array, return_lse: bool, options: dict[str, Any]
) -> Plan:
    """For the options of `serialise`. Its result is the output and `lse`."""
    frontend = frontend_of(q)
    call = serialise(frontend, q, k, v, mask, **options)
    return Plan(frontend.forward_for(call, flag("return_lse", return_lse)), call.arrays)


def weights(
    q: Array,
    k: Array,
    lse: Array,
    mask: Mask | Array = None,
    *,
    sum_over: str | Sequence[str] = (),
    **options: Any,
) -> Array:
    """The attention weights before dropout, as float32 [batch, heads, queries, keys].

    `lse` is what `attention` returned for the same arguments. Each axis that `sum_over` names, of
    "batch", "heads", "queries" and "keys", is summed to size 1, and no more memory than that is
    needed. Asking for a gradient through the weights raises an error.
    """
    frontend = frontend_of(q)
    call = serialise(frontend, q, k, k, mask, **{**options, "dropout": 0.0})
    shape = weights_shape(call, sum_over)
    write_lse(call, lse)
    return frontend.result_of(Step.WEIGHTS, call, shape)
