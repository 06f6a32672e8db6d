"""The default PUCT: it finds the values' scale itself, and uses what it has proven.

Every Q is measured from the node's mean return, in standard deviations of the node's returns, so
neither the values' scale nor their offset matters. docs/searching.md gives the formulas.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.arrays import normalized
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float, Int

# Fitted on Connect-4 and Othello, in standard deviations.
_EXPLORATION, _ROOT_EXPLORATION = 2.9, 4.6
_UNTRIED_PENALTY = 0.25  # Times the prior that has been tried, as in Leela Zero.
_SURPRISE, _SURPRISE_WEIGHT = 3.0, 0.25
_DEEPEST = 6.0  # No estimate counts as further below the mean, so every edge is tried again.
_STANDARD_ERRORS = 2.0  # Taken from a Q, for its lower bound.
_PRIOR_WEIGHT, _VISITS_WEIGHT = 0.07, 0.05  # Of their logarithms, in the choice of a move.

_NEVER = -1e30  # A score below any other that is allowed.
_ROUNDING = 2.0**-21  # Exact returns that are equal may differ by this share, as means.


def _advantage(node: Node, q_value: Array) -> Float[Array, "K"]:
    return (q_value - node.value) / node.deviation


def _at_least(q_value: Array, level: Any) -> Bool[Array, "K"]:
    return q_value >= level - _ROUNDING * abs(level)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SelfScalingRule:
    """PUCT on standardised returns, with proofs, and a move chosen by its lower bound.

    Attributes:
        first_play: An untried edge's Q. None is a little below the node's mean return.
        least_return: No return is lower, so an edge that surely earns it is a proven loss.
    """

    first_play: Float[Array, ""] | None = None
    least_return: float | None = dataclasses.field(default=None, metadata={"static": True})
    scores_keep_order: ClassVar[bool] = True
    is_scale_free: ClassVar[bool] = True
    uses_proofs: ClassVar[bool] = True

    def _is_lost(self, node: Node) -> Bool[Array, "K"]:
        if self.least_return is None:
            return jnp.zeros_like(node.is_exact)
        return node.is_exact & _at_least(-node.q_value, -self.least_return)

    def score(self, node: Node) -> Float[Array, "K"]:
        """`(Q - mean) / deviation + c * prior * sqrt(N) / (1 + n)`, with no bonus if Q is exact."""
        visits, total = node.visits.astype(jnp.float32), node.total_visits.astype(jnp.float32)
        tried = node.visits > 0
        if self.first_play is None:
            untried = -_UNTRIED_PENALTY * jnp.where(tried, node.prior, 0).sum()
            # If the tried edges are far worse than the evaluator said, a good one may be untried.
            surprise = _advantage(node, node.estimate) - _SURPRISE
            untried += _SURPRISE_WEIGHT * jnp.maximum(surprise, 0)
        else:
            untried = _advantage(node, self.first_play)
        c = jnp.where(node.is_root, jnp.float32(_ROOT_EXPLORATION), jnp.float32(_EXPLORATION))
        bonus = jnp.where(node.is_exact, 0, c * jnp.sqrt(total) * node.prior / (1 + visits))
        # Visits to an exact edge all return the same, which must not pass for a small spread.
        repeats = jnp.where(node.is_exact, visits - 1, 0).sum()
        per_unit = jnp.sqrt(1 - repeats / jnp.maximum(total, 1)) / node.deviation
        advantage = (node.q_value - node.value) * per_unit
        advantage = jnp.where(node.is_exact, advantage, jnp.maximum(advantage, -_DEEPEST))
        # Measured from the untried edges, so that no prior among them is too small to count.
        scores = jnp.where(tried, advantage - untried, 0) + bonus
        scores = jnp.where(self._is_lost(node), _NEVER, scores)
        if node.is_proven is False:
            return scores
        # A proven root has simulations to spare. Some try each move once, in case it wins at once.
        may_try = ~tried & (2 * node.visits.max() > node.total_visits)
        spare = jnp.where(node.is_exact, scores, jnp.where(may_try, -_NEVER, -jnp.inf))
        return jnp.where(node.is_proven, spare, scores)

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        return node.prior

    def decide(self, root: Node) -> tuple[Int[Array, ""], Float[Array, "K"]]:
        """The move, and visit shares in which it leads and moves known to be worse have none."""
        visits, tried = root.visits.astype(jnp.float32), root.visits > 0
        q_value = jnp.where(tried, root.q_value, root.value)

        # The best move whose return is an estimate. Untried ones come last, in order of prior.
        bound = _advantage(root, q_value) - _STANDARD_ERRORS * lax.rsqrt(jnp.maximum(visits, 1))
        bound += _PRIOR_WEIGHT * jnp.log(root.prior + 1e-9) + _VISITS_WEIGHT * jnp.log1p(visits)
        is_open = root.legal & ~root.is_exact
        bound = jnp.where((is_open & tried).any(), jnp.where(tried, bound, _NEVER), root.prior)
        guess = jnp.argmax(jnp.where(is_open, bound, -jnp.inf))

        # The best exact move. Among equals, a win comes at once and a loss as late as it can.
        best = jnp.where(root.is_exact, q_value, _NEVER).max()
        is_best = root.is_exact & _at_least(q_value, best)
        haste = jnp.where(root.is_terminal, jnp.sign(q_value), 0)
        rank = haste * root.total_visits.astype(jnp.float32) + visits + root.prior
        sure = jnp.argmax(jnp.where(is_best, rank, -jnp.inf))

        is_better = is_best.any() & (best > q_value[guess]) & ~self._is_lost(root)[sure]
        is_sure = root.is_proven | is_better | ~is_open.any()
        edge = jnp.where(is_sure, sure, guess).astype(jnp.int32)

        is_worse = root.is_exact & ~_at_least(q_value, q_value[edge])
        is_worse |= jnp.where(root.is_proven, is_open, self._is_lost(root) & ~is_sure)
        weights = jnp.where(is_worse, 0, visits)
        is_chosen = root.edge_index == edge
        lead = jnp.maximum(weights, jnp.where(is_chosen, 0, weights).max() + 1)
        weights = jnp.where(is_chosen, lead, weights)
        # As long as no move that is worth playing has been tried, the prior is all there is.
        weights = jnp.where(tried[edge], weights, jnp.where(is_open, root.prior, 0))
        weights = jnp.where(weights.any(), weights, is_chosen.astype(jnp.float32))
        return edge, normalized(weights)
