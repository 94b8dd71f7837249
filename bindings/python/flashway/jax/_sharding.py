"""How a call splits over a mesh: by batch rows, by heads and along mapped axes, never by tokens.

Each array has a letter for each axis, as in `SerialisedCall.axes`. A digit is an axis of a vmap.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule
from jax.sharding import PartitionSpec

Shape = tuple[int, ...]
MeshAxes = tuple[str, ...]


class Split:
    """Takes the letters and shapes of all arrays, with q's first."""

    def __init__(
        self, axes: Sequence[str], shapes: Sequence[Shape], heads_stay_whole: bool
    ) -> None:
        self._arrays = [list(zip(*pair, strict=True)) for pair in zip(axes, shapes, strict=True)]
        sizes: dict[str, set[int]] = {}
        for array in self._arrays:
            for letter, size in array:
                if size != 1 and letter != ".":
                    sizes.setdefault(letter, set()).add(size)
        # A page table with spare rows makes two sizes for the batch, which then cannot be cut.
        self._sizes = {letter: min(found) for letter, found in sizes.items() if len(found) == 1}
        if heads_stay_whole or "h" not in self._sizes:
            self._sizes = {
                letter: size for letter, size in self._sizes.items() if letter not in "hk"
            }
        self._mesh_axes: dict[str, MeshAxes] = {}

    def _letters(self) -> list[list[str | None]]:
        """None for an axis that stays whole, as one that broadcasts does."""
        return [
            [letter if size != 1 and letter in self._sizes else None for letter, size in array]
            for array in self._arrays
        ]

    def shardy_rule(self, operands: int) -> SdyShardingRule:
        """Tells the compiler which axes belong together."""
        group = self._sizes["h"] // self._sizes["k"] if "k" in self._sizes else 1
        heads = CompoundFactor("h", "g") if group > 1 else "h"
        whole: list[str] = []

        def factor(letter: str | None) -> Any:
            if letter is None:
                whole.append(f"w{len(whole)}")
                return whole[-1]
            return {"h": heads, "k": "h"}.get(letter, f"a{letter}")

        mappings = [ArrayMapping(*map(factor, letters)) for letters in self._letters()]
        sizes = {"g": group} if group > 1 else {}
        return SdyShardingRule(tuple(mappings[:operands]), tuple(mappings[operands:]), **sizes)

    def follow(self, specs: Sequence[PartitionSpec], mesh: Any) -> list[PartitionSpec]:
        """Each array's spec. The first operand that splits a kind of axis decides for all."""
        self._mesh_axes = {}
        for letters, spec in zip(self._letters(), specs, strict=False):
            for letter, entry in zip(letters, spec, strict=False):
                if letter is None or entry is None:
                    continue
                kind = "h" if letter == "k" else letter
                names = entry if isinstance(entry, tuple) else (entry,)
                parts = math.prod(mesh.shape[name] for name in names)
                divides = (
                    self._sizes.get("k" if kind == "h" else kind, self._sizes[kind]) % parts == 0
                )
                if divides and not set(names) & set(self.mesh_axes()):
                    self._mesh_axes.setdefault(kind, names)
        by_letter: dict[str | None, MeshAxes | None] = {"k": self._mesh_axes.get("h")}
        by_letter.update(self._mesh_axes.items())
        return [PartitionSpec(*map(by_letter.get, letters)) for letters in self._letters()]

    def summed(self, result: Any, spec: PartitionSpec) -> Any:
        """What all shards along an axis add to, such as a bias's gradient, gets their sum."""
        axes = self.mesh_axes(outside=spec)
        return jax.lax.psum(result, axes) if axes else result

    def mesh_axes(self, outside: PartitionSpec = PartitionSpec()) -> MeshAxes:  # noqa: B008
        """Those that `follow` split along, less those in a spec."""
        used = {
            name
            for entry in outside
            if entry
            for name in (entry if isinstance(entry, tuple) else (entry,))
        }
        return tuple(
            name for names in self._mesh_axes.values() for name in names if name not in used
        )
