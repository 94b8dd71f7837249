"""Flash attention for CPUs, on NumPy arrays, PyTorch tensors and JAX arrays.

`attention` is the call. Each adapter is a module of its own, which imports only its framework:
`flashway.torch`, `.flash_attn`, `.transformers`, `.jax`, `.flax` and `.keras`.
"""

from . import reference
from ._arguments import BlockSizes, Lengths, Pages, Positions, Sinks
from ._attention import attention
from ._masks import (
    Causal,
    Chunked,
    DenseMask,
    Full,
    Mask,
    PerHead,
    Predicate,
    Prefix,
    Segments,
    Window,
)
from ._native import CacheFull, active_target
from ._paged_cache import PagedCache
from ._stats import Stats, stats
from ._tile_map import TileMap, tile_map
from ._tune import BlockTiming, Tuning, tune

__all__ = [
    "BlockSizes",
    "BlockTiming",
    "CacheFull",
    "Causal",
    "Chunked",
    "DenseMask",
    "Full",
    "Lengths",
    "Mask",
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
    "tile_map",
    "tune",
]
