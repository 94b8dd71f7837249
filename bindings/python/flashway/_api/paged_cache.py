"""A cache that owns its pages, for NumPy arrays and PyTorch tensors."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np

from .._core import codes, native, numpy_frontend
from .._core.call import CachedSequences, SerialisedCall
from .._core.codes import Step, by_name
from .._core.locks import new_lock
from .._core.masks import Mask
from .._core.native import Array, library
from .._core.serialise import flag, serialise, weights_shape, write_lse
from .._core.settings import has_float_out, result_shapes
from .frontends import direct_way_for, eager_frontend_of
from .never_compiled import never_compiled

CacheType = Literal["f32", "bf16", "f16", "int8", "int4"]
_TYPES = by_name(codes.CacheType)
_AS_GIVEN = -1
_DIRECT_OPTIONS = {"layout", "scale", "soft_cap"}
_uninitialised_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _one_at_a_time(
    method: Callable[Concatenate["PagedCache", _Arguments], _Result],
) -> Callable[Concatenate["PagedCache", _Arguments], _Result]:
    """For a method that asks for lengths before it acts, which must not change in between."""

    @functools.wraps(method)
    def locked(
        self: "PagedCache", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        with self._lock:
            return method(self, *args, **kwargs)

    return locked


def _numbers(**numbers: int) -> SerialisedCall:
    call = SerialisedCall(numpy_frontend)
    for name, number in numbers.items():
        call.number(name, number)
    return call


def _in_c(**numbers: int) -> list[ctypes.c_int64]:
    for name, number in zip(numbers, _numbers(**numbers).code, strict=True):
        if not -(2**63) <= number < 2**63:  # ctypes would wrap it round.
            raise ValueError(f"flashway: {name} is {number}, which is no 64-bit integer")
    return [ctypes.c_int64(number) for number in numbers.values()]


@functools.lru_cache(maxsize=256, typed=True)
def _listed(*sequences: Any) -> tuple[Array, bytes] | None:
    """Python's own integers as an array, and its description, which borrows from it."""
    if not all(type(x) is int and 0 <= x < 2**63 for x in sequences):
        return None
    ids = np.array(sequences, np.int64)
    return ids, native.described_array(ids)


def _direct_ids(sequences: Any) -> tuple[Array, bytes] | None:
    if type(sequences) is int:
        return _listed(sequences)
    try:
        return _listed(*sequences) if type(sequences) is list else None
    except TypeError:  # Something in it has no hash, and so is no id.
        return None


def _write_batch(call: SerialisedCall, sequences: Array, counts: Array) -> None:
    call.integers("sequences", sequences, ".")
    call.code.append(int(counts is not None))
    if counts is not None:
        given = call.integers("counts", counts, ".", 1).shape[0]
        if given == 0 and 0 not in call.arrays[-2].shape:  # C++ would take them as left out.
            raise ValueError("flashway: counts is empty; expected one for each sequence, or None")


def _refuse_gradients(call: SerialisedCall) -> None:
    if (
        any(getattr(x, "requires_grad", False) for x in call.arrays)
        and sys.modules["torch"].is_grad_enabled()
    ):
        raise NotImplementedError("flashway: a PagedCache has no gradients; use torch.no_grad()")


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

    @never_compiled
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
        call = _numbers(kv_heads=kv_heads, dim=dim, v_dim=v_dim or 0)
        for name, kind in (("keys", keys), ("values", values)):
            call.code.append(_AS_GIVEN) if kind is None else call.choice(name, kind, _TYPES)
        call.code += _numbers(
            max_tokens=max_tokens or 0, window=window or 0, roll_back_depth=roll_back_depth
        ).code
        self._settings = {
            "kv_heads": kv_heads,
            "dim": dim,
            "max_tokens": max_tokens,
            "v_dim": v_dim,
            "window": window,
            "roll_back_depth": roll_back_depth,
        }
        handle = ctypes.c_void_p()
        request = native.packed(call.code, call.reals, [])
        native.raise_for(library.flashway_python_cache_create(request, ctypes.byref(handle)))
        self._own(handle)

    def _own(self, handle: ctypes.c_void_p) -> None:
        self._handle = handle
        weakref.finalize(self, native.free_cache, handle)
        self._lock = new_lock()

    @never_compiled
    def __copy__(self) -> "PagedCache":
        handle = ctypes.c_void_p()
        self._call(library.flashway_cache_copy, ctypes.byref(handle))
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._own(handle)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        return self.__copy__()

    @_one_at_a_time
    def __getstate__(self) -> tuple[dict[str, Any], bytes]:
        """Pickles are a stored format: this state, and this class under its public name."""
        names = {code: name for name, code in _TYPES.items()}
        keys, values = map(
            names.get, self._ask(library.flashway_python_cache_stated_types, results=2)
        )
        settings = {**self._settings, "keys": keys, "values": values}
        return settings, self._saved_by(library.flashway_python_cache_save_all)

    def __setstate__(self, state: tuple[dict[str, Any], bytes]) -> None:
        settings, saved = state
        PagedCache.__init__(self, **settings)
        self._call(library.flashway_python_cache_restore, saved, ctypes.c_int64(len(saved)))

    @_one_at_a_time
    def _saved_by(self, function: Any, *arguments: Any) -> bytes:
        (size,) = self._ask(function, *arguments, None, ctypes.c_int64(0))
        saved = _uninitialised_bytes(None, size)
        self._ask(function, *arguments, saved, ctypes.c_int64(size))
        return bytes(saved)

    def _call(self, function: Any, *arguments: Any) -> None:
        """Calls a native function whose first argument is this cache."""
        with self._lock:
            native.raise_for(function(self._handle, *arguments))

    def _run(self, function: Any, call: SerialisedCall, *more: int) -> None:
        on_torch_threads = call.frontend is not numpy_frontend
        request = native.packed(call.code, call.reals, call.arrays, on_torch_threads)
        self._call(function, request, *more)

    def _ask(self, function: Any, *arguments: Any, results: int = 1) -> list[int]:
        found = [ctypes.c_int64() for _ in range(results)]
        self._call(function, *arguments, *map(ctypes.byref, found))
        return [x.value for x in found]

    @never_compiled
    def add_sequence(self) -> int:
        """Returns the id of an empty sequence."""
        return self._ask(library.flashway_cache_add_sequence)[0]

    @never_compiled
    def fork(self, sequence: int) -> int:
        """Returns the id of a copy, which shares the pages."""
        return self._ask(library.flashway_cache_fork, *_in_c(sequence=sequence))[0]

    @never_compiled
    def release(self, sequence: int) -> None:
        """Frees a sequence. Its id is refused from then on."""
        self._call(library.flashway_cache_release, *_in_c(sequence=sequence))

    @never_compiled
    def save(self, sequence: int) -> bytes:
        """A sequence as bytes, from which `load` resumes it bit for bit, on any CPU."""
        return self._saved_by(library.flashway_cache_save, *_in_c(sequence=sequence))

    @never_compiled
    def load(self, saved: bytes | bytearray | memoryview) -> int:
        """Adds a sequence that a cache of the same shape, types and window saved. Returns its id.

        It takes any contiguous buffer, such as a mapped file.
        """
        array = np.frombuffer(saved, np.uint8)
        address, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_int64(array.size)
        return self._ask(library.flashway_cache_load, address, size)[0]

    @never_compiled
    def roll_back(self, sequence: int, tokens: int) -> None:
        """Forgets the last tokens."""
        self._call(library.flashway_cache_roll_back, *_in_c(sequence=sequence, tokens=tokens))

    @never_compiled
    def keep(self, sequence: int, start: int, numbers: Array) -> None:
        """Of the tokens from position `start` on, keeps those with these rising numbers."""
        call = _numbers(sequence=sequence, start=start)
        call.integers("numbers", np.asarray(numbers), ".", 1)
        self._run(library.flashway_python_cache_keep, call)

    @never_compiled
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
        if counts is None and (direct := direct_way_for(k)) and (ids := _direct_ids(sequences)):
            request = direct.append_to_cache(ids[1], k, v, layout)
            if request is not None:
                return self._call(library.flashway_python_cache_append, request)
        call = SerialisedCall(eager_frontend_of(k))
        call.choice("layout", layout, {"bshd": 0, "bhsd": 1})
        _write_batch(call, sequences, counts)
        call.tensor("k", k, "....", 4)
        call.tensor("v", v, "....", 4)
        _refuse_gradients(call)
        return self._run(library.flashway_python_cache_append, call)

    @never_compiled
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
        if (
            counts is None
            and return_lse is False
            and options.keys() <= _DIRECT_OPTIONS
            and (direct := direct_way_for(q))
            and (ids := _direct_ids(sequences))
            and (ready := direct.attend_to_cache(ids[1], q, self._shapes[1][1], mask, **options))
        ):
            self._call(library.flashway_python_cache_attend, ready[0], Step.FORWARD)
            return ready[1]
        return self._attend(sequences, q, mask, counts, flag("return_lse", return_lse), options)

    @_one_at_a_time
    def _attend(
        self,
        /,
        sequences: Array,
        q: Array,
        mask: Mask | Array,
        counts: Array,
        return_lse: bool,
        options: dict[str, Any],
    ) -> Array:
        call = self._serialise(sequences, q, mask, counts, options)
        frontend = eager_frontend_of(q)
        q = call.arrays[0]
        shape, rows = result_shapes(call.code, q, q)
        out = frontend.empty(q, (*shape[:3], self._shapes[1][1]), has_float_out(call.code))
        lse = frontend.empty(q, rows, True)
        call.arrays += (out, lse)
        self._run(library.flashway_python_cache_attend, call, Step.FORWARD)
        return (out, lse) if return_lse else out

    @never_compiled
    @_one_at_a_time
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
        call = self._serialise(sequences, q, mask, counts, {**options, "dropout": 0.0})
        write_lse(call, lse)
        result = eager_frontend_of(q).empty(q, weights_shape(call, sum_over), True)
        call.arrays.append(result)
        self._run(library.flashway_python_cache_attend, call, Step.WEIGHTS)
        return result

    def _serialise(
        self, sequences: Array, q: Array, mask: Mask | Array, counts: Array, options: dict[str, Any]
    ) -> SerialisedCall:
        if options.get("backward_blocks") is not None:
            raise ValueError("flashway: a PagedCache has no backward, and so no backward_blocks")
        cached = CachedSequences([self.length(x) for x in np.ravel(np.asarray(sequences))], counts)
        call = serialise(eager_frontend_of(q), q, q, q, mask, cached=cached, **options)
        _write_batch(call, sequences, counts)
        _refuse_gradients(call)
        return call

    @never_compiled
    @_one_at_a_time
    def read(self, /, sequence: int) -> tuple[Array, Array]:
        """A sequence's keys and values, as float32 NumPy arrays of [tokens, KV heads, dim]."""
        start = self.first_held(sequence)
        tokens = self.length(sequence) - start
        k, v = (np.empty((tokens, *shape), np.float32) for shape in self._shapes)
        self._read_into(sequence, start, k, v)
        return k, v

    def _read_into(self, sequence: int, start: int, k: Array, v: Array) -> None:
        """Fills new arrays or tensors of [tokens, KV heads, dim], from position `start` on."""
        call = _numbers(sequence=sequence, start=start)
        call.arrays += (k, v)
        self._run(library.flashway_python_cache_read, call)

    @never_compiled
    def length(self, sequence: int) -> int:
        """The position of the sequence's next token."""
        return self._ask(library.flashway_cache_length, *_in_c(sequence=sequence), results=2)[0]

    @never_compiled
    def first_held(self, sequence: int) -> int:
        """The position of the first token that the sequence still holds: 0 without a window."""
        return self._ask(library.flashway_cache_length, *_in_c(sequence=sequence), results=2)[1]

    @never_compiled
    def free_tokens(self) -> int:
        """The tokens that fit the free pages: 2⁶³ - 1, without `max_tokens`."""
        return self._ask(library.flashway_cache_usage, results=2)[0]

    @never_compiled
    def bytes_used(self) -> int:
        """The size of the pages that sequences hold."""
        return self._ask(library.flashway_cache_usage, results=2)[1]
