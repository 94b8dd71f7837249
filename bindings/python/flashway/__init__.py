"""Flash attention for CPUs, on NumPy arrays, PyTorch tensors and JAX arrays.

`attention` is the call. Each adapter is a module of its own, which imports only its framework:
`flashway.torch`, `.flash_attn`, `.fla`, `.transformers`, `.jax`, `.flax` and `.keras`.
"""

from . import reference
from ._api.attention import attention, weights
from ._api.indexer import key_scores, top_keys
from ._api.paged_cache import PagedCache
from ._api.stored import stored
from ._api.tile_map import TileMap, tile_map
from ._api.tune import BlockTiming, Tuning, tune
from ._core.arguments import Bias, BlockSizes, Lengths, Pages, Positions, Sinks
from ._core.masks import (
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
from ._core.native import CacheFull, active_target
from ._core.native import library as _library
from ._core.stats import Profile, Stats, profile, stats

__version__: str = _library.version()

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
    "Profile",
    "Segments",
    "Sinks",
    "Stats",
    "TileMap",
    "Tuning",
    "Window",
    "active_target",
    "attention",
    "key_scores",
    "profile",
    "reference",
    "stats",
    "stored",
    "tile_map",
    "top_keys",
    "tune",
    "weights",
]
