"""Importing this module gives transformers `attn_implementation="fw"`.

The name avoids "flash" and "sdpa", which transformers takes for those implementations.
"""

from .._core.requirements import require

require("torch", "transformers")

from transformers import AttentionInterface, AttentionMaskInterface

from ._attention import attention
from ._batching import allow_continuous_batching

# Pickles name these classes here.
from ._cache import EncoderDecoderCacheWithPages, PagedCache, PagedEncoderDecoderCache  # noqa: F401
from ._cache_layers import PagedHybridLayer, PagedLayer  # noqa: F401
from ._masks import make_mask
from ._models import prepare_new_models
from ._modes import NAME

__all__ = ["PagedCache"]

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
prepare_new_models()
allow_continuous_batching(NAME)
