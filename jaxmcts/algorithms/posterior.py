"""Policies that trade a node's returns against its prior."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.allocator import Branching
from jaxmcts.arrays import at_least_rounding, normalized
from jaxmcts.platforms import Platform, for_platform
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float

Posterior = Callable[[Float[Array, "K"], Float[Array, "K"], Float[Array, ""]], Float[Array, "K"]]
"""`(prior, q, lam) -> weights` for one node.

`prior` sums to 1 and is 0 on actions to leave out. The search normalises the weights.
"""

_SLACK, _STANDARD_ERRORS = 0.25, 2.0  # In deviations, by which a move may be below the mean.
_LEAST_OF_SPAN = 0.1
_STEPS = 8
_TOLERANCE = 2e-6
_LEAST = 1e-20  # Smaller priors count as 0, since float32 could not hold the steps below.


def _gaps(prior: Array, q: Array, lam: Array) -> Float[Array, "K"]:
    """How far each return is below the best, in units of `lam`."""
    top = jnp.where(prior > _LEAST, q, -jnp.inf).max()
    return jnp.where(prior > _LEAST, jnp.minimum((top - q) / jnp.maximum(lam, _LEAST), 1e30), 1e30)


def _improve(prior: Array, gaps: Array, delta: Array) -> tuple[Array, Array]:
    """A step towards the `delta` at which `sum(prior / (delta + gaps))` is 1, and the sum so far.

    Growing `delta` to `delta * (1 + s)` divides each term by `1 + s * x`, where `x` is
    `delta / (delta + gap)`. The step merges the terms into two that have the same sum, and the same
    mean and variance of `x`, one of them at `x = 1`. Then `s` solves a quadratic. The two terms
    never exceed the true sum (Gauss-Radau quadrature), so `delta` rises monotonically.
    """
    inverse = 1 / (delta + gaps)
    terms, x = prior * inverse, delta * inverse
    total = terms.sum()
    mean = (terms * x).sum() / total
    variance = jnp.maximum((terms * x * x).sum() / total - mean**2, 0)
    other_x = jnp.maximum(mean - variance / jnp.maximum(1 - mean, 1e-30), 0)
    linear, excess = 1 + other_x - total * (1 + other_x - mean), jnp.maximum(total - 1, 0)
    root = jnp.sqrt(linear**2 + 4 * other_x * excess)
    # Each form of the solution is free of cancellation on its side of 0.
    above, below = 2 * excess, linear + root
    above = jnp.where(linear > 0, above, root - linear)
    below = jnp.where(linear > 0, below, 2 * other_x)
    return jnp.minimum(delta + delta * above / jnp.maximum(below, 1e-30), 1), total


def regularized_posterior(
    prior: Float[Array, "K"], q: Float[Array, "K"], lam: Float[Array, ""]
) -> Float[Array, "K"]:
    """`lam * prior / (u - q)`, for the one `u > max q` that makes it sum to 1.

    It maximises `policy . q - lam * KL(prior, policy)` (Grill et al., 2020). The unknown is
    `(u - max q) / lam`, which float32 resolves where it cannot resolve `u`.
    """
    gaps = _gaps(prior, q, lam)

    def solve(platform: Platform, delta: Array) -> Array:
        if platform is Platform.ACCELERATOR:  # A test of convergence would cost more than a step.
            for _ in range(_STEPS):
                delta = _improve(prior, gaps, delta)[0]
            return delta
        return lax.while_loop(
            lambda c: (c[1] > 1 + _TOLERANCE) & (c[2] < _STEPS),
            lambda c: (*_improve(prior, gaps, c[0]), c[2] + 1),
            (delta, delta + 2, jnp.int32(0)),
        )[0]

    return prior / (for_platform(solve, jnp.maximum((prior - gaps).max(), _LEAST)) + gaps)


def softmax_posterior(
    prior: Float[Array, "K"], q: Float[Array, "K"], lam: Float[Array, ""]
) -> Float[Array, "K"]:
    """Weights `prior * exp(q / lam)`, which maximise `policy . q - lam * KL(policy, prior)`."""
    return prior * jnp.exp(-_gaps(prior, q, lam))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weighing:
    """A posterior, with the scale of its `lam`.

    Attributes:
        c_puct: The scale.
        posterior: Weighs the edges.
        scale: What `c_puct` is in units of: the "values" themselves, the "span" of a node's
            Q-values, or the "deviation" of the returns.
    """

    c_puct: Float[Array, ""]
    posterior: Posterior = dataclasses.field(metadata={"static": True})
    scale: str = dataclasses.field(default="values", metadata={"static": True})

    def unit(
        self, node: Branching, q: Float[Array, "K"], counted: Bool[Array, "K"]
    ) -> Float[Array, ""]:
        """The scale at a node whose counted edges have these returns."""
        if self.scale == "values":
            return self.c_puct
        low, high = jnp.where(counted, q, 1e37).min(), jnp.where(counted, q, -1e37).max()
        if self.scale == "deviation":
            # The root's spread steadies that of a node with few visits, once a round has found it.
            at_root = jnp.where(node.root_variance > 0, node.root_variance, node.variance)
            deviation = jnp.sqrt((node.variance + at_root) / 2)
            # Visits that crowd on one steady edge must not shrink it until the others get none.
            deviation = jnp.maximum(deviation, _LEAST_OF_SPAN * (high - low))
            return self.c_puct * at_least_rounding(deviation, node.value)
        # Returns that differ only by rounding stay equal.
        return self.c_puct * jnp.maximum(high - low, 1e-4 * jnp.maximum(abs(low), abs(high)))

    def final_policy(self, root: Node, policy: Float[Array, "K"]) -> Float[Array, "K"]:
        """By default, the root's posterior without the moves that are clearly below its mean.

        Many good moves share their weight, so a bad one with a high prior may outweigh each.
        """
        if self.scale != "deviation":
            return policy
        advantage = jnp.where(root.visits > 0, (root.q_value - root.value) / root.deviation, 0)
        error = lax.rsqrt(jnp.maximum(root.visits, 1).astype(jnp.float32))
        upper_bound = advantage + _SLACK + jnp.where(root.is_exact, 0, _STANDARD_ERRORS * error)
        return normalized(jnp.where(upper_bound >= (policy * advantage).sum(), policy, 0))

    def __call__(self, prior: Array, q: Array, lam: Array) -> Float[Array, "K"]:
        """The posterior's weights over the edges that have any prior."""
        weights = self.posterior(normalized(prior), q, lam)
        if jnp.shape(weights) != prior.shape:
            raise ValueError(f"the posterior must return one weight an edge, [K] = {prior.shape}")
        return jnp.where(prior > 0, weights.astype(jnp.float32), 0)
