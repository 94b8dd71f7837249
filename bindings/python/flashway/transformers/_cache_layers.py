"""Layers of a transformers cache that keep their keys and values in pages.

Each behaves as the default layer of its kind, and gives lazy tensors in place of that one's.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from .._api.paged_cache import CacheType, PagedCache
from .._core.native import CacheFull
from ..torch._private import is_under_compile
from ._lazy import LazyTensor, Recipe, plain

_PAGE_TOKENS = 64
_LOSSLESS: dict[torch.dtype, CacheType] = {
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
}
# Before transformers had this class, each hybrid model had a cache of its own.
_StateLayer: Any = getattr(cache_utils, "LinearAttentionLayer", object)
_Form = tuple[int, int, torch.dtype]
"""The heads, head size and type of keys or of values."""


class Storage(NamedTuple):
    """The options of a cache. None is the default: no limit, and the model's own types."""

    max_tokens: int | None = None
    keys: CacheType | None = None
    values: CacheType | None = None


@dataclass(eq=False)
class Stored:
    """The last `tokens` of each sequence, a batch row each, with `earlier` tokens before them."""

    cache: PagedCache
    sequences: list[int]
    earlier: int
    tokens: int
    forms: tuple[_Form, _Form]

    def read(self) -> tuple[Tensor, Tensor]:
        keys, values = (torch.empty(x.shape, dtype=x.dtype, device="cpu") for x in self.lazily())
        for sequence, k, v in zip(self.sequences, keys, values, strict=True):
            self.cache._read_into(sequence, self.earlier, k.transpose(0, 1), v.transpose(0, 1))
        return keys, values

    @functools.cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.read()

    @property
    def was_read(self) -> bool:
        return "tensors" in vars(self)

    def lazily(self) -> tuple[Tensor, Tensor]:
        (heads, k_dim, k_type), (_, v_dim, v_type) = self.forms
        rows = len(self.sequences), heads, self.tokens
        return (
            LazyTensor((*rows, k_dim), k_type, Recipe((self, 0), lambda: self.tensors[0])),
            LazyTensor((*rows, v_dim), v_type, Recipe((self, 1), lambda: self.tensors[1])),
        )


def _plain_if_compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled code can take no lazy tensor, and cannot follow a change to the pages."""

    @torch.compiler.disable
    def eager(*args: Any, **kwargs: Any) -> Any:
        return [None if x is None else plain(x) for x in method(*args, **kwargs)]

    @functools.wraps(method)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (eager if is_under_compile() else method)(*args, **kwargs)

    return either


def _shown_tensor(side: int) -> Any:
    """The property for a layer's keys or values."""

    def assign(layer: "PagedLayer", tensor: Any) -> None:
        layer._was_assigned |= tensor is not layer._show()[side]
        layer._shown[side] = tensor

    return property(lambda layer: layer._show()[side], assign)


class PagedLayer(cache_utils.CacheLayerMixin):
    """With a `sliding_window`, it lets go of whole pages that no later query can see."""

    __module__ = "flashway.transformers"  # Pickles hold this name, and those of the attributes.
    is_croppable = True
    keys, values = _shown_tensor(0), _shown_tensor(1)
    _was_assigned = False

    def __init__(self, storage: Storage, sliding_window: int | None = None) -> None:
        self.storage = storage
        self.sliding_window = sliding_window
        self.is_sliding = sliding_window is not None
        self.is_initialized = False
        self.record_past = False
        self.pages: Any = None  # A PagedCache, from the first tokens on.
        self._sequences: list[int] = []
        self._held = 0  # Asking the pages for it would cost as much as a short step.
        self._dropped = 0
        self._shown: list[Any] = []  # `keys` and `values`, as the caller got or set them.
        self._lent: list[weakref.ref[Stored]] = []

    def _state(self) -> dict[str, Any]:
        self._take_edits()
        return vars(self) | {"_shown": [], "_lent": []}

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        twin = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self._state(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """The tokens are in tensors, which `torch.save` writes as they are."""
        state = self._state() | {"storage": tuple(self.storage)}
        # Plain tensors are smaller than lossless pages, unless rows were forked and share those.
        if self._held and self._sequences[0] == 0 and self.storage[1:] == (None, None):
            tokens = [plain(x) for x in self._lend(self._held)]
            state.update(pages=None, _shown=tokens, _was_assigned=True)
        elif self.pages is not None:
            settings, saved = self.pages.__getstate__()
            state["pages"] = settings, torch.frombuffer(bytearray(saved), dtype=torch.uint8)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, storage=Storage(*state["storage"]))
        if isinstance(state["pages"], tuple):
            settings, saved = state["pages"]
            self.pages = PagedCache.__new__(PagedCache)
            self.pages.__setstate__((settings, saved.numpy()))
        self._take_edits()

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        _check_tokens(key_states, value_states)
        keys, values = ((x.shape[1], x.shape[3], x.dtype) for x in (key_states, value_states))
        self._forms, self.dtype, self.device = (keys, values), key_states.dtype, key_states.device
        self.pages = PagedCache(
            kv_heads=key_states.shape[1],
            dim=key_states.shape[3],
            v_dim=value_states.shape[3],
            max_tokens=self.storage.max_tokens,
            keys=self.storage.keys or _LOSSLESS[key_states.dtype],
            values=self.storage.values or _LOSSLESS[value_states.dtype],
        )
        self._sequences = [self.pages.add_sequence() for _ in key_states]
        self.is_initialized = True

    @_plain_if_compiled
    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._before_change()
        earlier = self._seen_by_next()
        self._append(key_states, value_states)
        return self._lend(earlier + key_states.shape[2])

    def _append(self, keys: Tensor, values: Tensor) -> None:
        # As in the default layer, the first tokens set the shapes, whatever was announced.
        if not self.is_initialized or not self._dropped + self._held:
            self.lazy_initialization(keys, values)
        self._check(keys, values)
        unseen = 0 if self.record_past else self._held - self._seen_by_next()
        if unseen >= _PAGE_TOKENS:
            self._drop(unseen - unseen % _PAGE_TOKENS)
        try:
            self.pages.append(self._sequences, keys, values, layout="bhsd")
        except CacheFull:
            if unseen % _PAGE_TOKENS == 0:
                raise
            self._drop(unseen % _PAGE_TOKENS)
            self.pages.append(self._sequences, keys, values, layout="bhsd")
        self._held += keys.shape[2]

    def _check(self, keys: Tensor, values: Tensor) -> None:
        if keys.shape[0] != len(self._sequences):
            raise ValueError(
                f"flashway: the PagedCache holds {len(self._sequences)} batch rows, "
                f"and was given {keys.shape[0]}"
            )
        for given, held in ((keys.dtype, self._forms[0][2]), (values.dtype, self._forms[1][2])):
            if given is not held and held is not torch.float32:
                raise TypeError(f"flashway: the PagedCache holds {held}, and was given {given}")

    def _drop(self, tokens: int) -> None:
        for sequence in self._sequences if tokens else ():
            self.pages.keep(sequence, 0, range(tokens, self._held))
        self._held, self._dropped = self._held - tokens, self._dropped + tokens

    def _seen_by_next(self) -> int:
        """How many of the tokens that are held the next query may see."""
        window = self.sliding_window
        return self._held if window is None else min(self._held, window - 1)

    def _lend(self, tokens: int) -> tuple[Tensor, Tensor]:
        stored = Stored(self.pages, self._sequences, self._held - tokens, tokens, self._forms)
        self._lent.append(weakref.ref(stored))
        return stored.lazily()

    def _before_change(self) -> None:
        """A lazy tensor that someone has kept is made now, while the pages still hold it."""
        if self._shown:
            self._take_edits()
            self._shown = []
        for reference in self._lent:
            if stored := reference():
                _ = stored.tensors
        self._lent.clear()

    @_plain_if_compiled
    def _show(self) -> list[Any]:
        if not self._shown:
            self._shown = [*self._lend(self._seen_by_next())] if self.is_initialized else [None] * 2
        return self._shown

    def _was_written_to(self) -> bool:
        if not self._shown or self._shown[0] is None:
            return False
        stored = self._shown[0].recipe.source[0]
        return stored.was_read and not all(map(torch.equal, stored.tensors, stored.read()))

    def _take_edits(self) -> None:
        """Stores `keys` and `values` anew, if the caller has assigned or written to them."""
        if not self._was_assigned and not self._was_written_to():
            return
        if all(x is None for x in self._shown):
            PagedLayer.reset(self)
            return
        if any(x is None for x in self._shown):
            raise ValueError("flashway: a layer of a PagedCache has only one of keys and values")
        edited = PagedLayer(self.storage, self.sliding_window)
        edited._append(plain(self._shown[0]), plain(self._shown[1]))
        if self.is_sliding:
            edited._dropped = max(0, self._dropped + self._held - edited._held)
        self.__dict__.update(vars(edited), record_past=self.record_past, _was_assigned=False)

    def contents(self) -> tuple[int, list[int]] | None:
        """Changes when tokens are added or removed, and when rows are chosen."""
        length = self.get_seq_length()
        return (length, self._sequences) if length else None

    def is_whole(self) -> bool:
        """False if a change has reached the pages, but not every row or not the count."""
        return all(self.pages.length(x) == self._held for x in self._sequences)

    def get_seq_length(self) -> int:
        if self._was_assigned:
            self._take_edits()
        return self._dropped + self._held

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        return self._seen_by_next() + query_length, length - self._seen_by_next()

    def get_max_length(self) -> int:
        return -1 if self.sliding_window is None else self.sliding_window

    get_max_cache_shape = get_max_length  # Its name in transformers 5.4.

    def activate_past_recording(self, **_: Any) -> None:
        """From now on, pages are let go only in `crop`."""
        self.record_past = True

    @torch.compiler.disable
    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                f"flashway: crop was given {tokens_to_remove}; expected minus the tokens to remove"
            )
        self._before_change()
        most = self._held - (self._seen_by_next() if self._dropped else 0)
        if -tokens_to_remove > most and self._dropped:
            raise ValueError(
                f"flashway: crop can remove at most {most} tokens here, as a window has let "
                "keys go; call activate_past_recording() before the tokens that may be removed"
            )
        removed = min(-int(tokens_to_remove), most)
        for sequence in self._sequences:
            self.pages.roll_back(sequence, removed)
        self._held -= removed
        self._drop((self._held - self._seen_by_next()) // _PAGE_TOKENS * _PAGE_TOKENS)

    @torch.compiler.disable
    def batch_select_indices(self, indices: Any) -> None:
        self._before_change()
        if not self._held:
            return
        old = self._sequences
        self._sequences = [self.pages.fork(x) for x in torch.tensor(old)[indices].tolist()]
        for sequence in old:
            self.pages.release(sequence)

    def reorder_cache(self, beam_idx: Any) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._before_change()
        self.reorder_cache(torch.arange(len(self._sequences)).repeat_interleave(repeats))

    @torch.compiler.disable
    def reset(self) -> None:
        self._shown, self._was_assigned = [], False
        self._before_change()
        for sequence in self._sequences:
            self.pages.release(sequence)
        self._sequences, self._held, self._dropped = [], 0, 0
        self.is_initialized = False


class PagedHybridLayer(PagedLayer, _StateLayer):
    """For a layer that has a recurrent state beside its keys. The state is transformers' own."""

    __module__ = "flashway.transformers"

    def __init__(self, storage: Storage, sliding_window: int | None, number_of_states: int) -> None:
        _StateLayer.__init__(self, number_of_states=number_of_states)
        PagedLayer.__init__(self, storage, sliding_window)

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
        if keys_and_values:
            PagedLayer.lazy_initialization(self, *keys_and_values)
        else:
            _StateLayer.lazy_initialization(self, **states)

    def activate_past_recording(self, **options: Any) -> None:
        _StateLayer.activate_past_recording(self, **options)

    def crop(self, tokens_to_remove: int) -> None:
        _StateLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def batch_select_indices(self, indices: Any) -> None:
        _StateLayer.reorder_cache(self, torch.arange(len(self._sequences))[indices])
        PagedLayer.batch_select_indices(self, indices)

    def reset(self) -> None:
        _StateLayer.reset(self)
        PagedLayer.reset(self)


def _check_tokens(keys: Tensor, values: Tensor) -> None:
    for x in (keys, values):
        if x.dtype not in _LOSSLESS or not x.is_cpu:
            raise TypeError(
                f"flashway: a PagedCache cannot hold {x.dtype} on {x.device}; "
                "expected float32, bfloat16 or float16 on the CPU"
            )
    if not keys.ndim == values.ndim == 4 or keys.shape[:3] != values.shape[:3]:
        raise ValueError(
            f"flashway: a PagedCache cannot hold keys of {list(keys.shape)} and values of "
            f"{list(values.shape)}; expected [batch, heads, tokens, dim], alike but for dim"
        )
