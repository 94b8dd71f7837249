"""Attention in JAX and Keras, with flashway and without."""

import ctypes
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

import flashway as fw
import flashway.jax
import flashway.keras
from contests import Contest, Way, one_round
from flashway._core import codes, native, numpy_frontend
from flashway._core.serialise import serialise

TYPES = {"f32": "float32", "bf16": "bfloat16"}


def _peak_growth(way: Any) -> int:
    """The bytes by which a call raises this process's resident memory, at its peak."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    ctypes.CDLL(None).malloc_trim(0)  # Memory that was freed before would not show again.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    way()
    return resident("VmHWM") - before


def _from_cpp(q: Any, k: Any, v: Any, lengths: Any) -> Way:
    """The C++ library's forward and backward on its own threads, into buffers that are kept."""
    q, k, v, lengths = map(np.asarray, (q, k, v, lengths))
    call = serialise(
        numpy_frontend, q, k, v, fw.Causal(), lengths=fw.Lengths.padded(lengths, lengths)
    )
    results = [np.empty_like(q), np.empty((1, q.shape[2], q.shape[1]), np.float32)]
    gradients = [np.ones_like(q), *map(np.empty_like, (q, k, v))]

    def way() -> Any:
        arrays = call.arrays + results
        native.library.run(codes.Step.FORWARD, call.code, call.reals, arrays, 0)
        wanted = codes.Wanted.D_Q | codes.Wanted.D_K | codes.Wanted.D_V
        native.library.run(codes.Step.BACKWARD, call.code, call.reals, arrays + gradients, wanted)
        return gradients[1]

    return way


def causal(element_type: str) -> Contest:
    """Forward and backward for 4 heads of 64, on 8192 causal tokens whose last 1024 are padding."""
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 8192, 4, 64), TYPES[element_type])
    lengths = jnp.array([7168])

    def way(function: Any) -> Way:
        def loss(q: Any, k: Any, v: Any, lengths: Any) -> Any:
            padding = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
            return function(q, k, v, is_causal=True, **padding).sum()

        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, k, v, lengths).compile()
        return lambda: np.asarray(compiled(q, k, v, lengths)[0], np.float32)

    ours = way(fw.jax.dot_product_attention)

    def remark() -> str:
        scratch = (_peak_growth(ours) - 3 * q.nbytes) / 2**20
        (in_jax, in_cpp), _results = one_round(Contest(ours, _from_cpp(q, k, v, lengths)))
        return f"{scratch:.0f} MiB of scratch; {in_jax / in_cpp:.2f} times the time from C++"

    return Contest(way(jax.nn.dot_product_attention), ours, remark=remark)


def keras_layer(element_type: str) -> Contest:
    """MultiHeadAttention with 8 heads of 64, on 2048 causal tokens whose last 256 are padding."""
    dtype = TYPES[element_type]
    tokens = keras.Input((2048,), dtype="int32")
    x = keras.layers.Embedding(1000, 512, mask_zero=True, dtype=dtype)(tokens)
    model = keras.Model(
        tokens, keras.layers.MultiHeadAttention(8, 64, dtype=dtype)(x, x, use_causal_mask=True)
    )
    batch = np.random.default_rng(0).integers(1, 1000, (1, 2048), np.int32) * (
        np.arange(2048) < 1792
    )
    weights = [variable.value for variable in model.trainable_variables]

    def way() -> Way:
        call = jax.jit(lambda weights, batch: model.stateless_call(weights, [], batch)[0])
        compiled = call.lower(weights, batch).compile()
        return lambda: np.asarray(compiled(weights, batch), np.float32)

    theirs = way()
    with fw.keras.activate():
        return Contest(theirs, way())
