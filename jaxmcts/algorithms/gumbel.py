"""Gumbel search: sequential halving at the root, and an improved policy below it."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmcts.algorithms.qtransforms import CompletedQ, QTransform
from jaxmcts.arrays import masked_softmax, where_rows
from jaxmcts.batch import Batch
from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game, extras
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import search_by_rule
from jaxmcts.noise import gumbel_noise
from jaxmcts.result import SearchResult
from jaxmcts.rule import Node, Start
from jaxmcts.shapes import Array, Float, Int

_TINY = float(np.finfo(np.float32).tiny)
_STATIC = {"static": True}


def _logits(node: Node) -> Float[Array, "K"]:
    return jnp.where(node.prior > 0, jnp.log(jnp.maximum(node.prior, _TINY)), -1e9)


class Halving(NamedTuple):
    """The phases of sequential halving. Each sweeps over its candidates, and the last goes on."""

    start: Int[Array, "phases"]
    """The root's visits when the phase begins."""
    candidates: Int[Array, "phases"]
    earlier_sweeps: Int[Array, "phases"]

    @classmethod
    def of(cls, start: Start, most: int) -> "Halving":
        """Splits the budget evenly over `log2(candidates)` phases (Algorithm 2)."""
        count = jnp.clip(start.legal.sum(dtype=jnp.int32), 1, most)
        halved = count >> lax.iota(jnp.int32, most.bit_length())
        candidates = jnp.maximum(halved, jnp.minimum(count, 2))
        phases = jnp.maximum(32 - lax.clz(count - 1), 1)  # ceil(log2(count))
        budget = start.num_simulations - (start.total_visits == 0).astype(jnp.int32)
        sweeps = jnp.maximum(budget // (phases * candidates), 1)
        spent, swept = (lax.cumsum(x) - x for x in (sweeps * candidates, sweeps))
        return cls(jnp.maximum(start.total_visits, 1) + spent, candidates, swept)

    def sweep(self, root_visits: Int[Array, ""]) -> Int[Array, ""]:
        """Which sweep is under way. It visits the edges that have had this many visits."""
        phases = [jax.tree.map(lambda x, i=i: x[i], self) for i in range(len(self.start))]
        now = phases[0]
        for phase in phases[1:]:
            now = where_rows(phase.start <= root_visits, phase, now)
        return now.earlier_sweeps + lax.div(root_visits - now.start, now.candidates)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GumbelRule:
    """The selection rules of Danihelka et al., 2022.

    Attributes:
        sigma: Puts returns on the scale of logits.
        noise: The Gumbel noise of the root's edges, or before `start`, perhaps only its scale.
        most_considered: Candidates at the root.
        resample: Whether `1 / sqrt(visits)` of a node's visits follow its prior, below the root.
            The improved policy never returns to an action that looked bad once, which with chance
            may have been bad luck.
        halving: Set by `start`.
        earlier_visits: What the root's edges had before this search, which halving does not count.
    """

    sigma: QTransform
    noise: Float[Array, "*K"]
    most_considered: int = dataclasses.field(metadata=_STATIC)
    resample: bool = dataclasses.field(default=False, metadata=_STATIC)
    halving: Any = None
    earlier_visits: Any = None
    scores_keep_order: ClassVar[bool] = True

    def start(self, start: Start) -> "GumbelRule":
        noise = self.noise if self.noise.ndim else self.noise * gumbel_noise(start.key, start.legal)
        halving = Halving.of(start, min(self.most_considered, len(start.legal)))
        return dataclasses.replace(self, noise=noise, halving=halving, earlier_visits=start.visits)

    def _among(self, root: Node, visits: Int[Array, ""]) -> Float[Array, "K"]:
        """`gumbel + logit + sigma(Q)` of the edges with this many visits in this search."""
        eligible = root.legal & (root.visits - root.listed(self.earlier_visits) == visits)
        return jnp.where(
            eligible, root.listed(self.noise) + (_logits(root) + self.sigma(root)), -jnp.inf
        )

    def score_root(self, root: Node) -> Float[Array, "K"]:
        return self._among(root, self.halving.sweep(root.total_visits))

    def score(self, node: Node) -> Float[Array, "K"]:
        """The improved policy less each edge's share of the visits (equation 14)."""
        visits = node.visits.astype(jnp.float32)
        sigma = jnp.where(node.prior > 0, self.sigma(node), -1e37)  # Below a Q of any scale.
        weights = node.prior * jnp.exp(sigma - sigma.max())
        policy = weights * (1 / jnp.maximum(weights.sum(), _TINY))
        if self.resample:
            policy += (node.prior - policy) * lax.rsqrt(1 + visits.sum())
        return policy - visits / (1 + visits.sum())

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        return node.prior

    def root_order(self, root: Node) -> Float[Array, "K"]:
        return self.noise + _logits(root)

    def decide(self, root: Node) -> tuple[Int[Array, ""], Float[Array, "K"]]:
        """The edge that won the halving, and the improved policy (equation 11)."""
        finalists = self._among(root, (root.visits - self.earlier_visits).max())
        policy = masked_softmax(_logits(root) + self.sigma(root), root.legal)
        return jnp.argmax(finalists).astype(jnp.int32), policy


def gumbel(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    max_considered_actions: int = 16,
    gumbel_scale: ArrayLike = 1.0,
    value_scale: ArrayLike = 0.1,
    maxvisit_init: ArrayLike = 50.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    capacity: int | None = None,
) -> SearchResult:
    """Searches as in Gumbel AlphaZero (Danihelka et al., 2022), which suits small budgets.

    Candidates are sampled from the prior without replacement, and halved in phases by
    `gumbel + logit + sigma(Q)`, where `sigma(Q)` is `(maxvisit_init + most visits) * value_scale`
    times the node's Q-values stretched to span 0 to 1. So values may have any scale. In a
    game with chance, a shrinking share of visits below the root follows the prior, so that values
    tend to their expectations.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape, or a `Tree` to continue.
        key: One key, or one a root.
        num_simulations: New simulations a root. A new root's own evaluation is one of them.
        max_considered_actions: Candidates at the root.
        gumbel_scale: The size of the noise. 0 plays without any.
        value_scale: See `sigma` above.
        maxvisit_init: See `sigma` above.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        capacity: Nodes a tree, as in `puct`.

    Returns:
        A result whose `action` won the halving, and whose `policy` is
        `softmax(logit + sigma(Q))`.
    """
    considered = count_option("max_considered_actions", max_considered_actions)
    options = dict(gumbel_scale=gumbel_scale, value_scale=value_scale, maxvisit_init=maxvisit_init)
    for name, value in options.items():
        check_range(name, value)

    def rules_for(batch: Batch) -> GumbelRule:
        scale, *settings = (batch.option(name, value) for name, value in options.items())
        sigma = CompletedQ(settings[0], settings[1], batch.option("epsilon", 1e-8))
        return GumbelRule(sigma, scale, considered, extras(game).is_chance is not None)

    return search_by_rule(
        *(game, evaluate, roots, key, rules_for),
        num_simulations=num_simulations,
        max_actions=max_actions,
        truncate=truncate,
        capacity=capacity,
    )
