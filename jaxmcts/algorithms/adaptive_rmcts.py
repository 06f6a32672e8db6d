"""RMCTS in several rounds, each of which follows the returns that the earlier ones found.

A node is optimistic about little-visited edges when it splits a budget, and pessimistic when it
combines returns. Exact values are proven. docs/choosing.md gives the formulas.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.algorithms.posterior import Weighing
from jaxmcts.allocator import Branching, Summary, with_estimate
from jaxmcts.arrays import normalized, weighted_mean
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float, Int

# Fitted on Connect-4 and Othello. Values are in units of `c_puct`.
_OPTIMISM, _PESSIMISM = 0.35, 1.0  # Added to a return, or taken from it, over sqrt(its visits).
_UNTRIED_PENALTY = 0.04
_EXPLORE_LAM, _ROOT_EXPLORE_LAM = 1.1, 2.0  # Over sqrt(the node's visits).
_COMBINE_LAM, _COMBINE_DECAY = 4.2, 0.85  # Over the node's visits to that power.
_CREDIT = 0.7  # How much of its visits so far counts against an edge's target.
_GROWTH = 1.6  # An edge is not offered more in one round than this times its visits.


def _uncertainty(node: Branching) -> Float[Array, "K"]:
    return jnp.where(node.is_exact, 0, lax.rsqrt(jnp.maximum(node.visits, 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AdaptiveAllocator:
    """An `Allocator`.

    Attributes:
        weigh: The posterior and its scale.
        rounds: At least 2.
        max_return: An exact return this high proves its node, whatever the other edges hold.
    """

    weigh: Weighing
    rounds: int = dataclasses.field(metadata={"static": True})
    max_return: float | None = dataclasses.field(default=None, metadata={"static": True})

    def offer(self, remaining: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        """Twice an even part, since much of it comes back: `ceil(2 remaining / (left + 1))`."""
        left = self.rounds - round
        whole, rest = jnp.divmod(remaining, left + 1)
        return jnp.minimum(2 * whole + (2 * rest + left) // (left + 1), remaining)

    def accept(self, share: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        """Until the last round a new node takes one simulation, so a round needs one call."""
        return jnp.where(round < self.rounds - 1, 1, share)

    def _proof(self, node: Branching) -> tuple[Bool[Array, ""], Float[Array, "K"]]:
        """Whether the node's value is exact, and then the weights of its best edges."""
        best = jnp.where(node.is_exact, node.q_value, -jnp.inf).max()
        is_proven = node.is_complete
        if self.max_return is not None:
            is_proven |= (best >= self.max_return) & jnp.logical_not(node.is_chance)
        return is_proven, jnp.where(node.is_exact & (node.q_value == best), node.prior + 1e-20, 0)

    def split(self, node: Branching, budget: Float[Array, ""]) -> Float[Array, "K"]:
        """By how far each edge is behind its share of an optimistic posterior."""
        q = jnp.where(node.tried, node.q_value, node.value)
        unit, total = self.weigh.unit(node, q, node.prior > 0), node.total_visits + budget
        bonus = jnp.where(node.tried, _OPTIMISM * _uncertainty(node), -_UNTRIED_PENALTY)
        lam = jnp.where(node.is_root, unit * _ROOT_EXPLORE_LAM, unit * _EXPLORE_LAM)
        open_prior = jnp.where(node.is_exact, 0, node.prior)
        target = normalized(self.weigh(open_prior, q + unit * bonus, lam * lax.rsqrt(total)))

        deficit = normalized(jnp.maximum(target * total - _CREDIT * node.visits, 0)) * budget
        deficit = jnp.where(node.tried, jnp.minimum(deficit, _GROWTH * node.visits), deficit)
        weights = jnp.where(*self._proof(node), deficit * jnp.sqrt(deficit))
        weights = jnp.where(node.is_chance, node.prior * total - node.visits, weights)
        # The prior stands in where a posterior gave no weight at all.
        return normalized(jnp.where(weights > 0, weights, 0) + 1e-20 * node.prior)

    def combine(self, node: Branching) -> Summary:
        """Weighs the tried edges by a pessimistic posterior, or takes the proven value."""
        prior, spent = jnp.where(node.tried, node.prior, 0), node.visits.sum()
        unit = self.weigh.unit(node, node.q_value, node.tried)
        lam = unit * _COMBINE_LAM * jnp.exp(-_COMBINE_DECAY * jnp.log(jnp.maximum(spent, 1)))
        weights = self.weigh(prior, node.q_value - unit * _PESSIMISM * _uncertainty(node), lam)
        is_proven, best = self._proof(node)
        # An outcome's visits depend on what came back from it, so they are no fair sample.
        weights = jnp.where(node.is_chance, prior, jnp.where(is_proven, best, weights))
        mean = weighted_mean(weights, node.returns)
        value = jnp.where(is_proven, mean, with_estimate(mean, node.estimate, spent))
        return Summary(normalized(weights), value, is_proven)

    def decide(self, root: Node, policy: Float[Array, "K"]) -> Float[Array, "K"]:
        return self.weigh.final_policy(root, policy)
