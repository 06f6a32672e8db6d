"""Ways to put a node's returns on a fixed scale."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Float

_TINY = float(np.finfo(np.float32).tiny)
_LEAST = 1e-30
_ROUNDING = 2.0**-21  # Means of equal returns may differ by this share, which is not stretched.


class QTransform(Protocol):
    """A pytree of one tree's settings."""

    def __call__(self, node: Node) -> Float[Array, "K"]:
        """A number for every edge, visited or not."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MinMaxQ:
    """Q between known bounds, and 0 where there is no visit."""

    min_value: Float[Array, ""]
    max_value: Float[Array, ""]

    def __call__(self, node: Node) -> Float[Array, "K"]:
        q = (node.q_value - self.min_value) / (self.max_value - self.min_value)
        return jnp.where(node.visits > 0, q, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SiblingQ:
    """Q between the lowest and highest of the node's value and its visited edges' returns."""

    epsilon: Float[Array, ""]

    def __call__(self, node: Node) -> Float[Array, "K"]:
        q = jnp.where(node.visits > 0, node.q_value, node.value)
        low, high = jnp.minimum(q.min(), node.value), jnp.maximum(q.max(), node.value)
        return jnp.where(node.visits > 0, (q - low) / jnp.maximum(high - low, self.epsilon), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompletedQ:
    """`(maxvisit_init + most visits) * value_scale * Q`, with the node's value for a missing Q.

    These are equations 8, 10 and 33 of Danihelka et al., 2022.
    """

    value_scale: Float[Array, ""]
    maxvisit_init: Float[Array, ""]
    epsilon: Float[Array, ""]
    rescale: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether each node's Q-values are first stretched to span 0 to 1."""
    mix: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether the node's value blends its estimate with its visited edges' prior-weighted mean."""

    def __call__(self, node: Node) -> Float[Array, "K"]:
        tried, visits, q = node.visits > 0, node.visits.astype(jnp.float32), node.q_value
        value = node.estimate
        if self.mix:
            prior = jnp.where(tried, jnp.maximum(node.prior, _LEAST), 0)
            mean = (prior * q).sum() / jnp.maximum(prior.sum(), _TINY)
            value = (value + visits.sum() * mean) / (visits.sum() + 1)
        completed = jnp.where(tried, q, value)
        slope = (self.maxvisit_init + visits.max()) * self.value_scale
        if not self.rescale:
            return completed * slope
        # An illegal edge is completed too, so it widens the span as it does in mctx.
        all_tried = tried.sum(dtype=jnp.int32) == node.num_edges
        low, high = jnp.where(tried, q, jnp.inf).min(), jnp.where(tried, q, -jnp.inf).max()
        low = jnp.where(all_tried, low, jnp.minimum(low, value))
        high = jnp.where(all_tried, high, jnp.maximum(high, value))
        slope /= jnp.maximum(high - low, jnp.maximum(self.epsilon, _LEAST))
        return (completed - low) * jnp.where(high - low > _ROUNDING * abs(high), slope, 0)
