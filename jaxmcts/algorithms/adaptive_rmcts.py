"""What one RMCTS node does: split budget among its edges, and combine their returns.

With one round this is the paper's algorithm. With more, a node is optimistic about little-visited
edges when it splits budget and pessimistic when it combines returns, and exact values are proven.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.algorithms.posterior import Posterior
from jaxmcts.noise import RootNoise, noisy_prior
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import CHANCE, PROVEN, TERMINAL, Tree, has, of_children
from jaxmcts.xla import loops as lanes
from jaxmcts.xla.loops import keep, read
from jaxmcts.xla.reductions import own_value, reduce_one, reduce_together

# The settings of adaptive rounds, fitted on Connect-4 and Othello. Values are in units of `c_puct`.
_OPTIMISM, _PESSIMISM = 0.35, 1.0  # Added to a return, or taken from it, over sqrt(its visits).
_UNTRIED_PENALTY = 0.04
_EXPLORE_LAM, _ROOT_EXPLORE_LAM = 1.1, 2.0  # Over sqrt(the node's visits).
_COMBINE_LAM, _COMBINE_DECAY = 4.2, 0.85  # Over the node's visits to that power.
_CREDIT = 0.7  # How much of its visits so far counts against an edge's due.
_GROWTH = 1.6  # An edge is not offered more in one round than this times its visits.

_LEAST = 1e-30
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Which round this is, and of how many."""

    index: Int[Array, ""]
    count: int

    def part(self, remaining: Int[Array, "T"]) -> Int[Array, "T"]:
        """What this round offers: about twice an even part, since much of it comes back."""
        left = self.count - self.index
        twice = jnp.ceil(remaining.astype(jnp.float32) * 2 / (left + 1).astype(jnp.float32))
        return jnp.where(left > 1, jnp.minimum(twice.astype(jnp.int32), remaining), remaining)

    def accepted(self, share: Any) -> Int[Array, "*lane"]:
        """What a new node takes of its share.

        Before the last round it takes one simulation, so that a round needs one evaluator call.
        """
        return share if self.count == 1 else jnp.where(self.index < self.count - 1, 1, share)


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


class _Children(NamedTuple):
    """A node's edges. Returns are its mover's, and 0 where the edge is untried."""

    prior: Float[Array, "*lane K"]
    tried: Bool[Array, "*lane K"]
    visits: Float[Array, "*lane K"]
    gains: Float[Array, "*lane K V"]
    q: Float[Array, "*lane K"]
    exact: Bool[Array, "*lane K"]
    """Whether the return is terminal or proven."""
    of_chance: Bool[Array, "*lane"]

    @property
    def doubt(self) -> Float[Array, "*lane K"]:
        return jnp.where(self.exact, 0, lax.rsqrt(jnp.maximum(self.visits, 1)))


class Summary(NamedTuple):
    """What a node's children come to."""

    policy: Float[Array, "*lane K"]
    value: Float[Array, "*lane V"]
    visits: Int[Array, "*lane"]
    proven: Bool[Array, "*lane"] | None


def _shares_of(weights: Float[Array, "*lane K"]) -> Float[Array, "*lane K"]:
    return weights / jnp.maximum(reduce_one("sum", weights), _LEAST)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Allocation:
    """The settings of RMCTS.

    Attributes:
        c_puct: The scale of `lam`, one a root.
        noise: Mixed into the root's prior.
        posterior: Weighs the edges.
        chance: Whether the trees can hold chance nodes.
        max_return: An exact return this high proves its node, whatever the other edges hold.
        scale_free: Whether `c_puct` is in units of the span of each node's returns.
    """

    c_puct: Float[Array, "T"]
    noise: RootNoise | None
    posterior: Posterior = dataclasses.field(metadata=_STATIC)
    chance: bool = dataclasses.field(default=False, metadata=_STATIC)
    max_return: float | None = dataclasses.field(default=None, metadata=_STATIC)
    scale_free: bool = dataclasses.field(default=False, metadata=_STATIC)

    def _prior(self, tree: Tree, t: Array, node: Array) -> Float[Array, "*lane K"]:
        prior = noisy_prior(read(tree.prior, t, node), read(self.noise, t), node == 0)
        return jnp.maximum(prior, 0)

    def _children(self, tree: Tree, gain: Array, t: Array, node: Array) -> _Children:
        child = read(tree.child, t, node).astype(jnp.int32)
        visits, gains, flags = (of_children(x, t, child) for x in (tree.visits, gain, tree.flags))
        q = own_value(gains, read(tree.player, t, node)[..., None])
        exact = has(flags, TERMINAL | PROVEN)
        prior, of_chance = self._prior(tree, t, node), has(read(tree.flags, t, node), CHANCE)
        return _Children(prior, child > 0, visits.astype("float32"), gains, q, exact, of_chance)

    def _unit(self, t: Array, q: Array, counted: Array) -> Float[Array, "*lane 1"]:
        c_puct = read(self.c_puct, t)[..., None]
        if not self.scale_free:
            return c_puct
        low, high = reduce_together(
            ("min", jnp.where(counted, q, 1e37)), ("max", jnp.where(counted, q, -1e37))
        )
        # Returns that differ only by rounding stay equal.
        return c_puct * jnp.maximum(high - low, 1e-4 * jnp.maximum(abs(low), abs(high)))

    def _weigh(self, prior: Array, q: Array, lam: Array) -> Float[Array, "*lane K"]:
        posterior = jax.vmap(self.posterior) if prior.ndim > 1 else self.posterior
        weights = posterior(_shares_of(prior), q, lam[..., 0])
        if jnp.shape(weights) != prior.shape:
            raise ValueError(
                f"the posterior must return one weight an edge, [K] = {prior.shape[-1:]}"
            )
        return jnp.where(prior > 0, weights.astype(jnp.float32), 0)

    def _proof(self, edges: _Children) -> tuple[Bool[Array, "*lane"], Float[Array, "*lane K"]]:
        """Whether the node's value is exact, and then the weights of its best edges."""
        unsettled, top = reduce_together(
            ("max", jnp.where(edges.exact, 0, edges.prior)),
            ("max", jnp.where(edges.exact, edges.q, -jnp.inf)),
        )
        proven = unsettled <= _LEAST
        if self.max_return is not None:
            proven |= (top >= self.max_return) & ~edges.of_chance[..., None]
        return proven[..., 0], jnp.where(edges.exact & (edges.q == top), edges.prior, 0)

    def weights(
        self,
        tree: Tree,
        gain: Array,
        value: Array,
        at: tuple[Array, Array],
        amount: Array,
        rounds: Rounds,
    ) -> Float[Array, "*lane K"]:
        """How a node divides an amount that arrives."""
        if rounds.count == 1:
            return self._prior(tree, *at)
        edges, amount = self._children(tree, gain, *at), amount[..., None].astype(jnp.float32)
        own = own_value(read(value, *at), read(tree.player, *at))[..., None]
        q, unsettled = jnp.where(edges.tried, edges.q, own), jnp.where(edges.exact, 0, edges.prior)
        unit = self._unit(at[0], q, edges.prior > 0)
        hope = q + unit * jnp.where(edges.tried, _OPTIMISM * edges.doubt, -_UNTRIED_PENALTY)
        total = read(tree.visits, *at)[..., None].astype(jnp.float32) + amount
        lam = keep(at[1] == 0, unit * _ROOT_EXPLORE_LAM, unit * _EXPLORE_LAM) * lax.rsqrt(total)
        target = _shares_of(self._weigh(unsettled, hope, lam))
        due = _shares_of(jnp.maximum(target * total - _CREDIT * edges.visits, 0)) * amount
        due = jnp.where(edges.tried, jnp.minimum(due, _GROWTH * edges.visits), due)
        weights = keep(*self._proof(edges), due * jnp.sqrt(due))
        if self.chance:
            behind = jnp.maximum(edges.prior * total - edges.visits, 0)
            weights = keep(edges.of_chance, behind, weights)
        # The prior stands in where a posterior gave no weight at all.
        return _shares_of(jnp.where(weights > 0, weights, 0) + 1e-20 * edges.prior)

    def combine(
        self, tree: Tree, gain: Array, first_value: Array, at: tuple[Array, Array], rounds: Rounds
    ) -> Summary:
        """Weighs a node's tried edges by the posterior, and averages in its own evaluation."""
        edges, adaptive = self._children(tree, gain, *at), rounds.count > 1
        prior = jnp.where(edges.tried, edges.prior, 0)
        below = reduce_one("sum", edges.visits)
        unit, spent = self._unit(at[0], edges.q, edges.tried), jnp.maximum(below, 1)
        first_weight, proven = jnp.ones_like(below), None
        if adaptive:
            lam = unit * _COMBINE_LAM * jnp.exp(-_COMBINE_DECAY * jnp.log(spent))
            weights = self._weigh(prior, edges.q - unit * _PESSIMISM * edges.doubt, lam)
            proven, best = self._proof(edges)
            weights, first_weight = keep(proven, (best, 0), (weights, first_weight))
        else:
            weights = self._weigh(prior, edges.q, unit * lax.rsqrt(spent))
        if self.chance:  # One round's shares are unbiased. Later rounds' depend on what came back.
            weights = keep(edges.of_chance, prior if adaptive else edges.visits, weights)
        parts = (("sum", weights * edges.gains[..., i]) for i in range(edges.gains.shape[-1]))
        total, *sums = reduce_together(("sum", weights), *parts)
        total = jnp.maximum(total, _LEAST)
        mean = jnp.concatenate(sums, -1) / total
        value = mean + (first_value - mean) * first_weight / (below + 1)
        return Summary(weights / total, value, below[..., 0].astype(jnp.int32) + 1, proven)
