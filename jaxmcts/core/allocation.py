"""What one RMCTS node does: split budget among its edges, and combine their returns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.core import lanes
from jaxmcts.core.lanes import read
from jaxmcts.core.noise import RootNoise, noisy_prior
from jaxmcts.core.posterior import Posterior
from jaxmcts.core.rows import own_value, reduce_together
from jaxmcts.core.tree import CHANCE, Tree, has, of_children
from jaxmcts.shapes import Array, Float, Int


class Rounds(NamedTuple):
    """Which round this is, and of how many."""

    index: Int[Array, ""]
    count: int

    def part(self, remaining: Any) -> Int[Array, "..."]:
        """This round's part of the remaining budget."""
        left = self.count - self.index
        return (remaining + left - 1) // left

    def first_share(self, share: Int[Array, "*lane"]) -> Int[Array, "*lane"]:
        """How much of its share a new node accepts."""
        return share


def split_budget(
    weights: Float[Array, "*lane K"], amount: Int[Array, "*lane"], offset: Float[Array, "*lane"]
) -> Int[Array, "*lane K"]:
    """Systematic sampling: how many of the points `offset + i` fall in each edge's slice.

    The weights sum to 1 or less. They are summed as integers, so the shares always total `amount`
    and an edge of weight 0 gets none, whatever the order of the additions.
    """
    units = (weights * 2.0**30).astype(jnp.int32)
    ends = lanes.running_sum(units)
    total, amount = ends[..., -1:], amount[..., None]

    def points_below(end: Array) -> Array:
        fraction = end.astype(jnp.float32) / jnp.maximum(total, 1).astype(jnp.float32)
        reach = fraction * amount.astype(jnp.float32)
        count = reach.astype(jnp.int32) + (reach - jnp.floor(reach) > offset[..., None]).astype(
            "int32"
        )
        return jnp.where(end == total, amount, jnp.minimum(count, amount))

    return points_below(ends) - points_below(ends - units)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Allocation:
    """The settings of RMCTS, one a root."""

    c_puct: Float[Array, "T"]
    noise: RootNoise | None
    posterior: Posterior = dataclasses.field(metadata={"static": True})
    chance: bool = dataclasses.field(metadata={"static": True})
    extra: Any = None

    def _prior(self, tree: Tree, t: Array, node: Array) -> Float[Array, "*lane K"]:
        return jnp.maximum(
            noisy_prior(read(tree.prior, t, node), read(self.noise, t), node == 0), 0
        )

    def _posterior(self, prior: Array, q: Array, lam: Array) -> Float[Array, "*lane K"]:
        posterior = jax.vmap(self.posterior) if lam.ndim else self.posterior
        weights = posterior(prior, q, lam)
        if jnp.shape(weights) != prior.shape:
            raise ValueError(
                f"the posterior must return one weight an edge, [K] = {prior.shape[-1:]}"
            )
        return jnp.where(prior > 0, weights.astype(jnp.float32), 0)

    def weights(
        self,
        tree: Tree,
        gain: Array,
        value: Array,
        t: Array,
        node: Array,
        amount: Array,
        rounds: Rounds,
    ) -> Float[Array, "*lane K"]:
        """How a node divides an amount that arrives."""
        return self._prior(tree, t, node)

    def combine(
        self, tree: Tree, gain: Float[Array, "T N V"], t: Array, node: Array, first_value: Array
    ) -> tuple[Float[Array, "*lane K"], Float[Array, "*lane V"], Int[Array, "*lane"]]:
        """A node's posterior over its tried edges, its value and its visits."""
        child = read(tree.child, t, node).astype(jnp.int32)
        visits, gains = of_children(tree.visits, t, child), of_children(gain, t, child)
        prior = jnp.where(child > 0, self._prior(tree, t, node), 0)
        mass, below = reduce_together(("sum", prior), ("sum", visits.astype(jnp.float32)))
        q = own_value(gains, read(tree.player, t, node)[..., None])
        lam = read(self.c_puct, t) * jax.lax.rsqrt(jnp.maximum(below[..., 0], 1))
        weights = self._posterior(prior / jnp.maximum(mass, 1e-30), q, lam)
        if self.chance:
            is_chance = has(read(tree.flags, t, node), CHANCE)
            weights = lanes.keep(is_chance, visits.astype(jnp.float32), weights)
        parts = (("sum", weights * gains[..., i]) for i in range(gains.shape[-1]))
        total, *sums = reduce_together(("sum", weights), *parts)
        total = jnp.maximum(total, 1e-30)
        value = (first_value + below * jnp.concatenate(sums, -1) / total) / (below + 1)
        return weights / total, value, below[..., 0].astype(jnp.int32) + 1
