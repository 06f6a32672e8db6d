"""Random numbers by hashing, for draws inside a search, where `jax.random` would cost too much."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array, Float, Key, UInt


def mix_bits(seed: UInt[Array, "..."], value: Any) -> UInt[Array, "..."]:
    """Hashes a uint32 seed with an integer."""
    x = seed ^ (jnp.asarray(value).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def unit_interval(bits: UInt[Array, "..."]) -> Float[Array, "..."]:
    """Hashed bits as a number strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def uniforms(seeds: UInt[Array, "..."], count: int) -> Float[Array, "... count"]:
    """`count` numbers strictly between 0 and 1 for each seed."""
    places = jax.lax.broadcasted_iota(np.int32, (*seeds.shape, count), seeds.ndim)
    return unit_interval(mix_bits(seeds[..., None], places))


def seeds_of(keys: Key[Array, "..."]) -> UInt[Array, "..."]:
    """A seed for each key."""
    words = jax.random.key_data(keys)
    return mix_bits(mix_bits(words[..., 0], 0), words[..., -1])
