"""Random draws at the root.

Numbers are dealt to legal edges in order, so a search draws the same ones whether or not its
edges are compacted.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.arrays import masked_softmax
from jaxmcts.batch import Batch
from jaxmcts.checks import check_range, is_static_zero
from jaxmcts.hashing import seeds_of, uniforms
from jaxmcts.shapes import Array, Bool, Float, Key

_PROPOSALS = 4


def split_each(keys: Key[Array, "T"], count: int) -> tuple[Key[Array, "T"], ...]:
    """`count` new keys from each key. `jax.debug_key_reuse` cannot follow a transposition."""
    return jax.vmap(lambda key: tuple(jax.random.split(key, count)))(keys)


class Keys(NamedTuple):
    """A root's key, split by use."""

    leaves: Key[Array, "T"]
    noise: Key[Array, "T"]
    action: Key[Array, "T"]

    @classmethod
    def split(cls, keys: Key[Array, "T"]) -> "Keys":
        """Splits each key."""
        return cls(*split_each(keys, 3))


class RootNoise(NamedTuple):
    """Dirichlet noise. It is mixed in when a root's prior is read, and never stored."""

    fraction: Float[Array, "T"]
    sample: Float[Array, "T K"]


def noisy_prior(
    prior: Float[Array, "... K"], noise: RootNoise | None, is_root: Bool[Array, "..."] | bool = True
) -> Float[Array, "... K"]:
    """The prior that a search follows. Rows that hold no action stay negative."""
    if noise is None or is_root is False:
        return prior
    fraction = jnp.where(is_root, noise.fraction, 0)[..., None]
    return jnp.where(prior >= 0, prior + fraction * (noise.sample - prior), prior)


def _deal(draws: Float[Array, "... K"], mask: Bool[Array, "... K"]) -> Float[Array, "... K"]:
    rank = jnp.cumsum(mask.astype(jnp.int32), -1, dtype=jnp.int32) - 1
    return jnp.take_along_axis(draws, jnp.maximum(rank, 0), -1, mode="clip")


def _log_gamma(key: Key[Array, ""], alpha: Float[Array, ""], count: int) -> Float[Array, "count"]:
    """Logarithms of Gamma(alpha) draws, by Marsaglia and Tsang's method, without a loop.

    `jax.random.loggamma` loops over its elements on a CPU, which takes longer than a short
    search. Here all proposals are rejected for under 1 draw in 100,000, which then takes `d`.
    """
    tiny = jnp.finfo(jnp.float32).tiny
    uniform = jax.random.uniform(key, (count, 2 * _PROPOSALS + 1), jnp.float32, tiny)
    normal = jax.scipy.special.ndtri(uniform[:, :_PROPOSALS])
    d = alpha + 2 / 3  # For Gamma(alpha + 1). The last uniform brings it down to Gamma(alpha).
    root = 1 + normal * jax.lax.rsqrt(9 * d)
    log_v = 3 * jnp.log(jnp.maximum(root, 1e-10))
    logs = jnp.log(uniform[:, _PROPOSALS:])
    accept = logs[:, :-1] < normal**2 / 2 + d * (log_v - jnp.expm1(log_v))
    first = jnp.take_along_axis(jnp.where(accept, log_v, 0), accept.argmax(-1)[:, None], -1)[:, 0]
    return jnp.log(d) + first + logs[:, -1] / alpha


def dirichlet(
    keys: Key[Array, "T"], alpha: Float[Array, "T"], mask: Bool[Array, "T K"]
) -> Float[Array, "T K"]:
    """A symmetric Dirichlet draw over the edges in `mask`."""
    draws = jax.vmap(_log_gamma, (0, 0, None))(keys, alpha, mask.shape[-1])
    return masked_softmax(_deal(draws, mask), mask)


def gumbel_noise(keys: Key[Array, "..."], mask: Bool[Array, "... K"]) -> Float[Array, "... K"]:
    """A standard Gumbel draw for each edge in `mask`. `jax.random` would slow a short search."""
    return _deal(-jnp.log(-jnp.log(uniforms(seeds_of(keys), mask.shape[-1]))), mask)


class Exploration(NamedTuple):
    """The options of PUCT and RMCTS that add randomness, one a root. None is off."""

    temperature: Float[Array, "T"] | None
    fraction: Float[Array, "T"] | None
    alpha: Float[Array, "T"] | None

    @classmethod
    def of(cls, batch: Batch, temperature: Any, fraction: Any, alpha: Any) -> "Exploration":
        """Checks users' values."""
        check_range("temperature", temperature)
        check_range("dirichlet_fraction", fraction, 1)
        if alpha is not None:
            check_range("dirichlet_alpha", alpha, positive=True)
        return cls(
            None if is_static_zero(temperature) else batch.option("temperature", temperature),
            None if is_static_zero(fraction) else batch.option("dirichlet_fraction", fraction),
            None if alpha is None else batch.option("dirichlet_alpha", alpha),
        )

    def noise(self, keys: Key[Array, "T"], mask: Bool[Array, "T K"]) -> RootNoise | None:
        """Draws the noise. Without an alpha, it is 10 over the number of legal actions."""
        if self.fraction is None:
            return None
        count = mask.sum(-1, dtype=jnp.float32)
        alpha = 10 / jnp.maximum(count, 1) if self.alpha is None else self.alpha
        return RootNoise(jnp.where(count > 0, self.fraction, 0), dirichlet(keys, alpha, mask))
