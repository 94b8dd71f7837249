"""The problems that every library is given, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DOCUMENTS = (1500, 300, 700, 2048, 90, 1010, 512, 1200, 832)
WINDOW = 1024
# For the patterns: the keys of a listed block, the side of a grid and of its window, and the
# furthest distance in a relative bias.
BLOCK, GRID, NEIGHBOURS, REACH = 64, 64, 7, 128
# The fields of a Case that lead each C interface's struct, in its order.
SIZES = ("batch", "heads", "kv_heads", "queries", "keys", "dim", "v_dim")


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    v_dim: int
    mask: str = "none"  # Or causal, packed or window.
    type: str = "f32"  # Or bf16.
    direction: str = "forward"
    # The queries line up with the last keys, which most causal flags cannot say.
    chunk: bool = False
    # Or blocks, lists, grid, stored, relative, score or weights, which FlexAttention alone has.
    pattern: str = ""
    # How far the products may round: "tensor" not beyond the type, "reduced" as far as a library's
    # own setting for floats allows, and "int8" to bytes, which zentorch alone has.
    precision: str = "tensor"

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def segment_ids(self) -> Array:
        return np.repeat(np.arange(len(DOCUMENTS), dtype=np.int32), DOCUMENTS)

    @property
    def query_block(self) -> int:
        return 1 if self.pattern == "lists" else BLOCK

    def lists(self) -> Array:
        """[query blocks, n]: an eighth of the key blocks, at random."""
        draws = np.random.RandomState(2).rand(self.queries // self.query_block, self.keys // BLOCK)
        return aligned(draws.argsort()[:, : self.keys // BLOCK // 8].astype(np.int32))

    def table(self) -> Array:
        """[heads, distances]"""
        return np.random.RandomState(3).randn(self.heads, 2 * REACH + 1).astype(np.float32)

    def visible(self) -> Array:
        """[queries, keys]"""
        if self.pattern in ("blocks", "lists"):
            listed = (self.lists()[..., None] == np.arange(self.keys // BLOCK)).any(1)
            return np.asarray(listed.repeat(self.query_block, 0).repeat(BLOCK, 1))
        if self.pattern in ("grid", "stored"):
            centres = np.arange(GRID).clip(NEIGHBOURS // 2, GRID - 1 - NEIGHBOURS // 2)
            near = np.abs(centres[:, None] - np.arange(GRID)) <= NEIGHBOURS // 2
            return np.kron(near, near)
        if self.mask == "none":
            return np.ones((self.queries, self.keys), bool)
        past = self.keys - self.queries
        seen = np.tri(self.queries, self.keys, past, dtype=bool)
        if self.mask == "window":
            seen &= ~np.tri(self.queries, self.keys, past - WINDOW, dtype=bool)
        if self.mask == "packed":
            seen &= self.segment_ids()[:, None] == self.segment_ids()
        return seen

    @property
    def masking(self) -> str | None:
        """How a plain attention operator gets the mask: as none, a flag, or an additive tensor.

        None for a whole window or packed row, where that tensor would hide seven pairs in eight.
        """
        return "additive" if self.chunk else {"none": "none", "causal": "flag"}.get(self.mask)

    @cache  # noqa: B019 - there are few cases, and counting the pairs is slow.
    def operations(self) -> float:
        forward = self.direction == "forward"
        width = self.dim + self.v_dim if forward else 3 * self.dim + 2 * self.v_dim
        return 2.0 * width * self.batch * self.heads * int(self.visible().sum())


DENSE = (
    Case("bert", 8, 12, 12, 512, 512, 64, 64),
    Case("llama-1b", 1, 32, 8, 2048, 2048, 64, 64, "causal"),
    Case("long", 1, 8, 2, 4096, 4096, 128, 128, "causal"),
    Case("full", 1, 8, 8, 2048, 2048, 128, 128),
    Case("deepseek", 1, 8, 8, 2048, 2048, 192, 128, "causal"),
    Case("gemma", 1, 8, 1, 2048, 2048, 256, 256, "causal"),
)
OTHERS = (
    Case("packed", 1, 8, 2, 8192, 8192, 64, 64, "packed"),
    Case("window", 1, 8, 2, 8192, 8192, 64, 64, "window"),
    Case("decode", 1, 32, 8, 1, 16384, 128, 128),
    Case("decode-4", 1, 32, 8, 4, 16384, 128, 128),
    Case("many-short", 64, 12, 12, 32, 32, 64, 64),
)
PATTERNS = (
    Case("blocks", 1, 8, 8, 4096, 4096, 128, 128, pattern="blocks"),
    Case("lists", 1, 16, 1, 1024, 8192, 128, 128, pattern="lists"),
    Case("grid", 1, 8, 8, GRID**2, GRID**2, 64, 64, pattern="grid"),
    Case("stored", 1, 8, 8, GRID**2, GRID**2, 64, 64, pattern="stored"),
    Case("relative", 1, 8, 8, 2048, 2048, 64, 64, pattern="relative"),
    Case("score", 1, 8, 8, 2048, 2048, 64, 64, pattern="score"),
    Case("weights", 1, 8, 8, 2048, 2048, 64, 64, pattern="weights"),
)


@dataclass
class Tensors:
    """Floats, [batch, seq, heads, dim]."""

    q: Array
    k: Array
    v: Array
    d_out: Array


@dataclass
class Attempt:
    """One way for a library to compute a case. Only `run` is timed."""

    run: Callable[[], object]
    # From what a run returned: the output, or dQ, dK and dV, as floats in [batch, seq, heads, dim].
    results: Callable[[Any], list[Array]]


# A library's ways, by name. Each is set up when it is called, and raises if it cannot do the case.
Ways = dict[str, Callable[[], Attempt]]


def aligned(array: Array) -> Array:
    """A contiguous copy that starts on a cache line, as tensor libraries allocate."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    skip = -memory.ctypes.data % 64
    copy = memory[skip : skip + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def swap_layout(array: Array) -> Array:
    """Between [batch, seq, heads, dim] and [batch, heads, seq, dim]."""
    return aligned(array.swapaxes(1, 2))


def to_type(array: Array, element_type: str) -> Array:
    """numpy has no bf16, so those are 16-bit integers. Truncates."""
    if element_type == "f32":
        return aligned(array)
    return aligned((array.view(np.uint32) >> 16).astype(np.uint16))


def to_float(array: Array) -> Array:
    if array.dtype == np.float32:
        return array
    return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


@cache
def additive_mask(case: Case, groups: str) -> Array:
    """[1, 1, queries, keys] in the case's type. Equal chunks share one, as in a user's loop."""
    rows = np.where(case.visible(), np.float32(0), np.float32(-np.inf))
    return to_type(np.tile(rows, (1, 1, case.group if groups == "folded" else 1, 1)), case.type)


def random_tensors(case: Case) -> Tensors:
    """The same in every process, and exact in the case's type."""
    generator = np.random.RandomState(1)  # Its stream is fixed for all versions of numpy.
    pattern = to_float(to_type(generator.standard_normal(1000003).astype(np.float32), case.type))

    def draw(seq: int, heads: int, dim: int) -> Array:
        start = np.roll(pattern, generator.randint(len(pattern)))
        return np.resize(start, (case.batch, seq, heads, dim))

    return Tensors(
        draw(case.queries, case.heads, case.dim),
        draw(case.keys, case.kv_heads, case.dim),
        draw(case.keys, case.kv_heads, case.v_dim),
        draw(case.queries, case.heads, case.v_dim),
    )


def head_major(case: Case, tensors: Tensors, groups: str) -> tuple[Array, Array, Array]:
    """Q, K and V as [batch, heads, seq, dim], with the KV heads shared, repeated or folded.

    Folding makes the heads of a group into more queries, which a causal flag would misread.
    """
    q, k, v = (swap_layout(array) for array in (tensors.q, tensors.k, tensors.v))
    if groups == "folded":
        q = q.reshape(case.batch, case.kv_heads, -1, case.dim)
    if groups == "repeated":
        k, v = (aligned(np.repeat(array, case.group, axis=1)) for array in (k, v))
    return q, k, v


def from_head_major(case: Case, out: Array) -> Array:
    return swap_layout(out.reshape(case.batch, case.heads, case.queries, -1)[..., : case.v_dim])


def group_choices(case: Case) -> list[str]:
    if case.group == 1:
        return ["shared"]
    return ["shared", "repeated" if case.masking == "flag" else "folded"]
