"""A cache that owns its pages, for NumPy arrays and PyTorch tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from .._core.call import SerialisedCall
from .._core.codes import CacheType as CacheTypeCode
from .._core.codes import Step, by_name
from .._core.locks import new_lock
from .._core.masks import Mask
from .._core.native import Array, library
from .._core.plans import planned
from .._core.serialise import weights_shape, write_lse
from .cache_calls import batch_of, integers, plan_append, plan_attend, serialise_on_cache
from .frontends import ANY_ARRAYS, eager_frontend_of
from .never_compiled import never_compiled

CacheType = Literal["f32", "bf16", "f16", "int8", "int4"]
_TYPES = by_name(CacheTypeCode)
_AS_GIVEN = -1


def _numbers(**numbers: int) -> SerialisedCall:
    call = SerialisedCall(ANY_ARRAYS)
    for name, number in numbers.items():
        call.number(name, number)
    return call


@never_compiled
class PagedCache:
    """One layer's keys and values for many sequences, in a pool of `max_tokens` or one that grows.

    Memory is committed as it is used. With a `window`, a query sees at most that many keys, older
    pages are freed, and a sequence can always go back to `roll_back_depth` short of its longest.
    A method that raises has changed nothing. Calls on one cache run one at a time.

    Without `keys` and `values`, it keeps the types of the first tokens that it is given or loads.

    In `append` and `attend`, `sequences` is an id or a list of ids. With `counts`, their tokens lie
    end to end in a batch of 1. Without, each has a batch row, or else one token of a single row.

    A copy or an unpickled cache has the same ids. A copy shares each page until one side writes.
    """

    __module__ = "flashway"

    def __init__(
        self,
        *,
        kv_heads: int,
        dim: int,
        max_tokens: int | None = None,
        v_dim: int | None = None,
        keys: CacheType | None = None,
        values: CacheType | None = None,
        window: int | None = None,
        roll_back_depth: int = 64,
    ) -> None:
        for name, size in (("max_tokens", max_tokens), ("v_dim", v_dim), ("window", window)):
            if size is not None and not size:  # C++ would take 0 as left out.
                raise ValueError(f"flashway: {name} is {size}; expected 1 or more, or None")
        self._shapes = (kv_heads, dim), (kv_heads, v_dim or dim)
        self._settings: dict[str, Any] = {
            "kv_heads": kv_heads,
            "dim": dim,
            "v_dim": v_dim,
            "max_tokens": max_tokens,
            "window": window,
            "roll_back_depth": roll_back_depth,
        }
        optional = {name: self._settings[name] or 0 for name in ("v_dim", "max_tokens", "window")}
        call = _numbers(**self._settings | optional)
        for name, kind in (("keys", keys), ("values", values)):
            call.code.append(_AS_GIVEN) if kind is None else call.choice(name, kind, _TYPES)
        self._handle, self._lock = library.cache_create(*call.code), new_lock()

    def __copy__(self) -> "PagedCache":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _handle=self._call(library.cache_copy), _lock=new_lock())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        return self.__copy__()

    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        """Pickles are a stored format: this state, and this class under its public name."""
        names = {code: name for name, code in _TYPES.items()}
        with self._lock:
            keys, values = map(names.get, library.cache_stated_types(self._handle))
            saved = library.cache_save(self._handle, None)
        return {**self._settings, "keys": keys, "values": values}, saved

    def __setstate__(self, state: tuple[dict[str, Any], Any]) -> None:
        settings, saved = state
        PagedCache.__init__(self, **settings)
        self._call(library.cache_restore, np.frombuffer(saved, np.uint8))

    def _call(self, function: Callable[..., Any], *more: Any, **numbers: int) -> Any:
        """Calls a native function on this cache, these integers, and then the other arguments."""
        with self._lock:
            return function(self._handle, *_numbers(**numbers).code, *more)

    def add_sequence(self) -> int:
        """Returns the id of an empty sequence."""
        return int(self._call(library.cache_add_sequence))

    def fork(self, sequence: int) -> int:
        """Returns the id of a copy, which shares the pages."""
        return int(self._call(library.cache_fork, sequence=sequence))

    def release(self, sequence: int) -> None:
        """Frees a sequence. Its id is refused from then on."""
        self._call(library.cache_release, sequence=sequence)

    def save(self, sequence: int) -> bytes:
        """A sequence as bytes, from which `load` resumes it bit for bit, on any CPU."""
        return bytes(self._call(library.cache_save, sequence=sequence))

    def load(self, saved: bytes | bytearray | memoryview) -> int:
        """Adds a sequence that a cache of the same shape, types and window saved. Returns its id.

        It takes any contiguous buffer, such as a mapped file.
        """
        return int(self._call(library.cache_load, np.frombuffer(saved, np.uint8)))

    def roll_back(self, sequence: int, tokens: int) -> None:
        """Forgets the last tokens."""
        self._call(library.cache_roll_back, sequence=sequence, tokens=tokens)

    def keep(self, sequence: int, start: int, numbers: Array) -> None:
        """Of the tokens from position `start` on, keeps those with these rising numbers."""
        kept = integers("numbers", numbers, 1)
        self._call(library.cache_keep, kept, sequence=sequence, start=start)

    def append(
        self,
        sequences: Array,
        k: Array,
        v: Array,
        *,
        counts: Array = None,
        layout: Literal["bshd", "bhsd"] = "bshd",
    ) -> None:
        """Converts and adds keys and values. Raises `CacheFull` if they do not fit."""
        batch = batch_of(sequences, counts)
        with self._lock:
            planned(eager_frontend_of(k).settings(), plan_append, self._handle, batch, k, v, layout)

    def attend(
        self,
        /,
        sequences: Array,
        q: Array,
        mask: Mask | Array = None,
        *,
        counts: Array = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Array:
        """`attention` for queries that are each sequence's last tokens.

        It takes the same options, but for `lengths`, `pages`, `positions` and the block sizes. The
        key axis of a mask or a bias counts positions, up to the longest of the sequences.
        """
        batch = batch_of(sequences, counts)
        # A mask without fields cannot depend on the lengths, so its plan outlives an append.
        is_bare = mask is None or (isinstance(mask, Mask) and not vars(mask))
        with self._lock:
            lengths = () if is_bare else self._lengths(batch[0])
            call = self._handle, self._shapes[1][1], return_lse, batch, lengths, q, mask, options
            return planned(eager_frontend_of(q).settings(), plan_attend, *call)

    def weights(
        self,
        /,
        sequences: Array,
        q: Array,
        lse: Array,
        mask: Mask | Array = None,
        *,
        counts: Array = None,
        sum_over: str | Sequence[str] = (),
        **options: Any,
    ) -> Array:
        """`flashway.weights` for an `attend` that returned this `lse`."""
        batch = batch_of(sequences, counts)
        with self._lock:
            lengths = self._lengths(batch[0])
            call = serialise_on_cache(batch, lengths, q, mask, {**options, "dropout": 0.0})
            write_lse(call, lse)
            result = eager_frontend_of(q).allocator(q, weights_shape(call, sum_over), True)(q)
            arrays = [*call.arrays, result]
            library.cache_attend(self._handle, *batch, Step.WEIGHTS, call.code, call.reals, arrays)
        return result

    def _lengths(self, sequences: Sequence[int]) -> list[int]:
        return [library.cache_length(self._handle, x) for x in sequences]

    def read(self, /, sequence: int) -> tuple[Array, Array]:
        """A sequence's keys and values, as float32 NumPy arrays of [tokens, KV heads, dim]."""
        with self._lock:
            start = self.first_held(sequence)
            tokens = self.length(sequence) - start
            k, v = (np.empty((tokens, *shape), np.float32) for shape in self._shapes)
            self._read_into(sequence, start, k, v)
        return k, v

    def _read_into(self, sequence: int, start: int, k: Array, v: Array) -> None:
        """Fills new arrays or tensors of [tokens, KV heads, dim], from position `start` on."""
        self._call(library.cache_read, k, v, sequence=sequence, start=start)

    def length(self, sequence: int) -> int:
        """The position of the sequence's next token."""
        return int(self._call(library.cache_length, sequence=sequence))

    def first_held(self, sequence: int) -> int:
        """The position of the first token that the sequence still holds: 0 without a window."""
        return int(self._call(library.cache_first_held, sequence=sequence))

    def free_tokens(self) -> int:
        """The tokens that fit the free pages: 2⁶³ - 1, without `max_tokens`."""
        return int(self._call(library.cache_free_tokens))

    def bytes_used(self) -> int:
        """The size of the pages that sequences hold."""
        return int(self._call(library.cache_bytes_used))
