"""Importing this module gives transformers `attn_implementation="fw"`.

The name avoids "flash" and "sdpa", which transformers takes for those implementations.
"""

from .._core.requirements import require

require("torch", "transformers")

import torch
from transformers import AttentionInterface, AttentionMaskInterface, EncoderDecoderCache

from ._attention import attention
from ._batching import allow_continuous_batching
from ._cache import PagedCache, PagedEncoderDecoderCache
from ._cache_layers import PagedHybridLayer, PagedLayer
from ._masks import make_mask
from ._models import prepare_new_models
from ._modes import NAME

__all__ = ["PagedCache"]
EncoderDecoderCacheWithPages = EncoderDecoderCache  # Pickles of version 0.3 hold this name.

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
prepare_new_models()
allow_continuous_batching(NAME)
torch.serialization.add_safe_globals(
    [PagedCache, PagedEncoderDecoderCache, PagedHybridLayer, PagedLayer]
)
