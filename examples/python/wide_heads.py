"""Heads of 192 with values of 128, as in latent attention, forward and backward with no padding."""

from typing import Any

import jax
import numpy as np

import flashway as fw


def loss(q: Any, k: Any, v: Any) -> Any:
    return fw.attention(q, k, v, fw.Causal()).sum()


def main() -> None:
    random = np.random.default_rng(0)
    q, k, v = (
        random.normal(0.3, 1, (1, 300, 4, dim)).astype(np.float32) for dim in (192, 192, 128)
    )
    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(q, k, v)
    exact = fw.reference.gradients(np.ones_like(v), q, k, v, fw.Causal())
    for got, (name, want) in zip(gradients, exact.items(), strict=True):
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        print(f"d{name} has shape {got.shape} and error {error:.0e}")
    print(f"{fw.stats().calls} calls reached flashway")


if __name__ == "__main__":
    main()
