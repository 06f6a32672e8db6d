"""Policies that trade a node's returns against its prior."""

from collections.abc import Callable

import jax.numpy as jnp

from jaxmcts.shapes import Array, Float
from jaxmcts.xla.reductions import reduce_one, reduce_together
from jaxmcts.xla.transforms import loop

Posterior = Callable[[Float[Array, "K"], Float[Array, "K"], Float[Array, ""]], Float[Array, "K"]]
"""`(prior, q, lam) -> weights` for one node.

`prior` sums to 1 and is 0 on actions to leave out. The search normalises the weights.
"""

_NEWTON_STEPS = 30
_NEWTON_TOLERANCE = 2e-6
_LEAST = 1e-20  # Priors below this would overflow the derivative.


def _gaps(prior: Array, q: Array, lam: Array) -> Float[Array, "K"]:
    """How far each return is below the best, in units of `lam`."""
    top = reduce_one("max", jnp.where(prior > _LEAST, q, -jnp.inf))
    return jnp.where(prior > _LEAST, jnp.minimum((top - q) / jnp.maximum(lam, _LEAST), 1e30), 1e30)


def regularized_posterior(
    prior: Float[Array, "K"], q: Float[Array, "K"], lam: Float[Array, ""]
) -> Float[Array, "K"]:
    """`lam * prior / (u - q)`, for the one `u > max q` that makes it sum to 1.

    It maximises `policy . q - lam * KL(prior, policy)` (Grill et al., 2020). Newton's method finds
    `(u - max q) / lam`, which float32 resolves where it cannot resolve `u`. It starts left of the
    root and works on the reciprocal of the sum, which is nearly linear, so it rises monotonically.
    """
    gaps = _gaps(prior, q, lam)

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        delta, _, steps = carry
        inverse = 1 / (delta + gaps)
        total, slope = reduce_together(("sum", prior * inverse), ("sum", prior * inverse * inverse))
        return delta + total * (total - 1) / slope, total[0] - 1, steps + 1

    def going(carry: tuple[Array, Array, Array]) -> Array:
        return (carry[1] > _NEWTON_TOLERANCE) & (carry[2] < _NEWTON_STEPS)

    start = reduce_one("max", prior - gaps)
    return prior / (loop(going, improve, (start, jnp.float32(1), jnp.int32(0)))[0] + gaps)


def softmax_posterior(
    prior: Float[Array, "K"], q: Float[Array, "K"], lam: Float[Array, ""]
) -> Float[Array, "K"]:
    """Weights `prior * exp(q / lam)`, which maximise `policy . q - lam * KL(policy, prior)`."""
    return prior * jnp.exp(-_gaps(prior, q, lam))
