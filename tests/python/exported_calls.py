"""Calls that cover every option and mask, as kept in tests/released/exported_programs.

A release that changes `Format.VERSION` or an operator's schema adds a file there, by running this
script with the name of a class and the file's path.
"""

import sys

import torch

import flashway as fw
import flashway.fla
import flashway.flash_attn
import flashway.torch

BATCH, TOKENS, HEADS = 2, 70, 4


def inputs():
    """q, k, v, a bias, a table, sinks and ids. They come from no generator, which might change."""

    def waves(step, *shape):
        return (torch.arange(torch.Size(shape).numel()) * step).sin().reshape(shape) + 0.25

    shapes = [(BATCH, TOKENS, heads, 8) for heads in (HEADS, 2, 2)]
    shapes += [(HEADS, TOKENS, TOKENS), (HEADS, 1, 9), (HEADS, 2)]
    floats = [waves(0.7 + i, *shape) for i, shape in enumerate(shapes)]
    return *floats, torch.arange(BATCH * TOKENS).reshape(BATCH, TOKENS) // 25 % 3 - 1


def masks(ids):
    index = torch.arange(TOKENS)
    same = ids[:, None, :, None] == ids[:, None, None, :]
    return [
        fw.Causal(),
        fw.Window(5, 2) | fw.Window(right=0) & fw.Chunked(50),
        ~fw.Chunked(16),
        fw.Prefix(9) | fw.Prefix(ids[0, 0] + 30) & ~fw.Prefix(ids[:, 0] + 20),
        *(fw.Segments(ids, ids.flip(1), padding) for padding in ("negative", "zero", "none")),
        *(fw.DenseMask(same, x) for x in ("prefer_segments", "require_segments", "keep_dense")),
        fw.PerHead([fw.Causal(), fw.Full(), index % 2 == 0, fw.Window(3, 3)]),
        fw.BlockSparse(torch.tensor([[0, -1], [2, 1]]), fw.BlockSizes(35, 24)),
        fw.Neighborhood((7, 10), (3, 3), (1, 2)),
        fw.Predicate(lambda sequence, head, p, j: (sequence + head + p + j) % 3 != 0),
        STORED,
    ]


STORED = fw.stored(fw.Causal() | fw.Prefix(64), (1, 1, TOKENS, TOKENS))


class EveryCall(torch.nn.Module):
    """Returns results with gradients, and results without."""

    def forward(self, q, k, v, bias, table, sinks, ids):
        def attend(*mask, **options):
            return fw.attention(q, k, v, *mask, **options)

        ends, causal = ids[:, 0] + 60, fw.Causal()
        starts = torch.tensor([0, 30, TOKENS])
        out, lse = attend(causal, sinks=fw.Sinks.shared(sinks[0]), return_lse=True)
        heads_first = [x.transpose(1, 2) for x in (q, k, v)]
        differentiable = [
            *map(attend, masks(ids)),
            out,
            lse,
            fw.attention(*heads_first, layout="bhsd", scale=0.2, soft_cap=1.5),
            fw.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), float_out=True),
            *(
                attend(bias=bias, bias_order=order, soft_cap=2.0)
                for order in ("after_cap", "before_cap", "before_scale")
            ),
            attend(bias=fw.Bias.relative(table, 3), sinks=sinks),
            attend(alibi_slopes=sinks[:, 0].detach().abs() / 8, precision="bf16"),
            attend(dropout=0.3, seed=2**63 + 5),
            attend(blocks=fw.BlockSizes(16, 32), backward_blocks=fw.BlockSizes(32, 16)),
            attend(
                causal,
                lengths=fw.Lengths.ranges(ends - 55, ends, ends - 50, ends + 5),
                positions=fw.Positions.bottom_right(3),
            ),
            attend(causal, positions=fw.Positions.offset(4, ends - 50)),
            attend(causal, positions=fw.Positions.offset(ends[0] - 50, 2)),
            fw.attention(q[:1], k[:1], v[:1], causal, lengths=fw.Lengths.packed(starts, starts)),
            fw.torch.scaled_dot_product_attention(*heads_first, bias[0], enable_gqa=True),
            fw.flash_attn.flash_attn_func(q[:, :9], k, v, causal=True, window_size=(20, 0)),
        ]
        q, k, v = q.detach(), k.detach(), v.detach()
        pools = [x.reshape(14, 10, 2, 8) for x in (k, v)]
        forward_only = [
            fw.attention(q, *pools, pages=torch.arange(14).flip(0).reshape(2, 7)),
            fw.attention(q, k, v, precision="int8"),
            fw.weights(
                q,
                k,
                lse.detach(),
                causal,
                sinks=fw.Sinks.shared(sinks[0].detach()),
                sum_over="queries",
            ),
        ]
        return differentiable, forward_only


class EveryDeltaRule(torch.nn.Module):
    """The same for the delta rule, and for the precision that `EveryCall` is older than."""

    def forward(self, q, k, v, bias, table, sinks, ids):
        q, k, v = k / 4, v / 4, q
        gates, state = -v.abs(), bias[None, :, :8, :8].expand(2, -1, -1, -1)
        beta, first_row = v[..., 1].sigmoid(), [x[:1] for x in (q, k, v, gates)]
        options = {"initial_state": state, "output_final_state": True}
        differentiable = [
            fw.fla.fused_recurrent_gated_delta_rule(q, k, v)[0],
            *fw.fla.chunk_gated_delta_rule(q, k, v, gates[..., 0], beta, scale=2.0, **options),
            *fw.fla.chunk_kda(
                *first_row,
                beta[:1],
                cu_seqlens=torch.tensor([0, 30, TOKENS]),
                use_qk_l2norm_in_kernel=True,
                state_v_first=True,
                **options,
            ),
            fw.attention(
                v, q, 4 * k, bias=fw.Bias.relative(table, 3), sinks=sinks, precision="int16"
            ),
        ]
        return differentiable, []


class EveryIndexer(torch.nn.Module):
    """Neither result has a gradient."""

    def forward(self, q, k, v, bias, table, sinks, ids):
        arrays, lengths = (q, k[:, :, :1], q[..., 0]), fw.Lengths.padded(kv=ids[:, 0] + 60)
        return [
            fw.top_keys(*arrays, 9, fw.Causal(), lengths=lengths, positions="bottom_right"),
            fw.key_scores(*arrays, fw.Window(5, 2)),
        ]


if __name__ == "__main__":
    exported = torch.export.export(globals()[sys.argv[1]](), inputs())
    exported.example_inputs = None
    for node in exported.graph.nodes:  # These hold the paths of this machine.
        for key in ("stack_trace", "from_node", "nn_module_stack", "torch_fn"):
            node.meta.pop(key, None)
    torch.export.save(exported, sys.argv[2])
