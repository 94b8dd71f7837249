"""Flash attention for CPUs, on NumPy arrays, PyTorch tensors and JAX arrays.

`attention` is the call. Each adapter is a module of its own, which imports only its framework:
`flashway.torch`, `.flash_attn`, `.transformers`, `.jax`, `.flax` and `.keras`.
"""

from . import reference
from ._arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from ._attention import attention, weights
from ._masks import (
    BlockSparse,
    Causal,
    Chunked,
    DenseMask,
    Full,
    Mask,
    Neighborhood,
    PerHead,
    Predicate,
    Prefix,
    Segments,
    Window,
)
from ._native import CacheFull, active_target
from ._paged_cache import PagedCache
from ._stats import Stats, stats
from ._stored import stored
from ._tile_map import TileMap, tile_map
from ._tune import BlockTiming, Tuning, tune

__all__ = [
    "Bias",
    "BlockSizes",
    "BlockSparse",
    "BlockTiming",
    "CacheFull",
    "Causal",
    "Chunked",
    "DenseMask",
    "Full",
    "Lengths",
    "Mask",
    "Neighborhood",
    "PagedCache",
    "Pages",
    "PerHead",
    "Positions",
    "Predicate",
    "Prefix",
    "Segments",
    "Sinks",
    "Stats",
    "TileMap",
    "Tuning",
    "Window",
    "active_target",
    "attention",
    "reference",
    "stats",
    "stored",
    "tile_map",
    "tune",
    "weights",
]
