"""What the bitboard games share. Their states are one short vector of uint32 words."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Bool, Float, Int, UInt

Words = UInt[Array, "W"]

u32 = np.uint32


def pack(words: Sequence[Array]) -> Words:
    """One vector of `words`. Under `vmap`, `jnp.stack` adds a transpose that XLA computes twice."""
    return jnp.concatenate([word[None] for word in words])


def bit_masks(positions: np.ndarray, num_words: int) -> np.ndarray:
    """For each word, a mask for each of `positions`: `32 * word + bit`, or -1 for no bit."""
    bit = u32(1) << (positions % 32).astype(u32)
    return np.stack([np.where(positions // 32 == word, bit, u32(0)) for word in range(num_words)])


def read_bits(words: Sequence[Array] | Words, positions: np.ndarray) -> Bool[Array, "..."]:
    """The bits at fixed `positions`. Masking each word vectorises where a gather would not."""
    found = jnp.zeros(positions.size, jnp.uint32)
    for word, masks in enumerate(bit_masks(positions.ravel(), len(words))):
        if masks.any():
            found |= words[word] & masks
    return (found != 0).reshape(positions.shape)


def read_planes(words: Words, positions: np.ndarray) -> Float[Array, "..."]:
    """`read_bits` as float32."""

    def planes(platform: Platform, flat: Array) -> Array:
        # The barrier keeps a CPU's loop flat, and so vectorised. It would cost a GPU a launch.
        flat = jax.lax.optimization_barrier(flat) if platform is Platform.CPU else flat
        return flat.reshape(positions.shape)

    return for_platform(planes, read_bits(words, positions.ravel()).astype(jnp.float32))


def count_bits(words: Sequence[Array]) -> Int[Array, ""]:
    """How many bits are set in all of `words`."""
    return sum((jnp.bitwise_count(word).astype(jnp.int32) for word in words), jnp.int32(0))


def check_payoff(payoff: str) -> None:
    """Refuses an unknown payoff rule."""
    if payoff not in ("win", "margin"):
        raise ValueError(f'payoff must be "win" or "margin", got {payoff!r}')


def zero_sum(lead: Int[Array, ""], player: Int[Array, ""], payoff: str) -> Float[Array, "2"]:
    """Both players' rewards when `player` ends `lead` ahead."""
    lead = jnp.sign(lead) if payoff == "win" else lead
    return jnp.where(jnp.arange(2, dtype=jnp.int32) == player, lead, -lead).astype(jnp.float32)
