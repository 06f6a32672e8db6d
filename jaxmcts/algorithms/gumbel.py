"""Gumbel search: sequential halving at the root, and an improved policy below it."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmcts.algorithms.halving import Halving
from jaxmcts.algorithms.qtransforms import CompletedQ, QTransform
from jaxmcts.arrays import masked_softmax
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
_TIE = 2.0**-17
_BELOW_ANY_Q = -1e37
_PAPER = 16  # The candidates that the paper considers.
_STATIC = {"static": True}


def _logits(node: Node) -> Float[Array, "K"]:
    return jnp.where(node.prior > 0, jnp.log(jnp.maximum(node.prior, _TINY)), -1e9)


def _sure_first(node: Node) -> Node:
    """Breaks ties of Q: a sure gain comes before a lucky estimate, and a sure loss after it."""
    nudge = jnp.where(node.is_exact, _TIE * (node.q_value - node.value), 0)
    return node.replace(q_value=node.q_value + nudge)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GumbelRule:
    """The selection rules of Danihelka et al., 2022.

    Attributes:
        sigma: Puts returns on the scale of logits.
        noise: The Gumbel noise of the root's edges, or before `start`, perhaps only its scale.
        most_considered: The most candidates at the root.
        least_considered: If given, there are as many candidates as moves with at least half of an
            even share of the prior, but no fewer than this.
        resample: Whether `1 / sqrt(visits)` of a node's visits follow its prior, below the root.
            The improved policy never returns to an action that looked bad once, which with chance
            may have been bad luck.
        begun: Set by `start`. Halving does not count the visits that the root's edges had then.
        halving: Set by `start`, unless it depends on the root's prior.
    """

    sigma: QTransform
    noise: Float[Array, "*K"]
    most_considered: int = dataclasses.field(metadata=_STATIC)
    least_considered: int | None = dataclasses.field(default=None, metadata=_STATIC)
    resample: bool = dataclasses.field(default=False, metadata=_STATIC)
    begun: Any = None
    halving: Halving | None = None
    scores_keep_order: ClassVar[bool] = True

    def start(self, start: Start) -> "GumbelRule":
        noise = self.noise if self.noise.ndim else self.noise * gumbel_noise(start.key, start.legal)
        most, halving = min(self.most_considered, len(start.legal)), None
        if most <= (self.least_considered or most):
            halving = Halving.of(start, start.legal.sum(dtype=jnp.int32), most)
        begun = start._replace(key=None)
        return dataclasses.replace(self, noise=noise, begun=begun, halving=halving)

    def _halving(self, root: Node) -> Halving:
        if self.halving is not None:
            return self.halving
        legal = root.legal.sum(dtype=jnp.int32)
        plausible = (root.prior * legal.astype(jnp.float32) >= 0.5).sum(dtype=jnp.int32)
        count = jnp.maximum(plausible, jnp.minimum(legal, self.least_considered or 1))
        return Halving.of(self.begun, count, min(self.most_considered, root.num_edges))

    @property
    def root_width(self) -> int | None:
        return None if self.halving is None else self.most_considered

    def _among(self, root: Node, visits: Int[Array, ""]) -> Float[Array, "K"]:
        """`gumbel + logit + sigma(Q)` of the edges with this many visits in this search."""
        eligible = root.legal & (root.visits - root.listed(self.begun.visits) == visits)
        scores = root.listed(self.noise) + (_logits(root) + self.sigma(_sure_first(root)))
        return jnp.where(eligible, scores, -jnp.inf)

    def score_root(self, root: Node) -> Float[Array, "K"]:
        return self._among(root, self._halving(root).sweep(root.total_visits))

    def score(self, node: Node) -> Float[Array, "K"]:
        """The improved policy less each edge's share of the visits (equation 14)."""
        visits = node.visits.astype(jnp.float32)
        sigma = jnp.where(node.prior > 0, self.sigma(_sure_first(node)), _BELOW_ANY_Q)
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
        finalists = self._among(root, (root.visits - self.begun.visits).max())
        policy = masked_softmax(_logits(root) + self.sigma(root), root.legal)
        return jnp.argmax(finalists).astype(jnp.int32), policy


def gumbel(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    max_considered_actions: int | None = None,
    gumbel_scale: ArrayLike = 1.0,
    value_scale: ArrayLike = 0.1,
    maxvisit_init: ArrayLike = 50.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    capacity: int | None = None,
    max_depth: int | None = None,
    budget: ArrayLike | None = None,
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
        max_considered_actions: Candidates at the root. None is 16, or more where the prior favours
            more moves and the budget can try them all.
        gumbel_scale: The size of the noise. 0 plays without any.
        value_scale: See `sigma` above.
        maxvisit_init: See `sigma` above.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        capacity: Nodes a tree, as in `mcts`.
        max_depth: As in `mcts`.
        budget: As in `mcts`.

    Returns:
        A result whose `action` won the halving, and whose `policy` is
        `softmax(logit + sigma(Q))`.

    Example:
        >>> game, key = jaxmcts.games.ConnectFour(), jax.random.key(0)
        >>> root = functools.reduce(game.step, [0, 6, 0, 6, 0, 5], game.init(key))
        >>> result = jaxmcts.gumbel(game, jaxmcts.uniform_evaluator(game), root, key,
        ...                         num_simulations=32, gumbel_scale=0)
        >>> int(result.action)
        0
    """
    if max_considered_actions is None:  # The first sweep may take an eighth of the budget.
        most, least = max(count_option("num_simulations", num_simulations) // 8, _PAPER), _PAPER
    else:
        most, least = count_option("max_considered_actions", max_considered_actions), None
    options = dict(gumbel_scale=gumbel_scale, value_scale=value_scale, maxvisit_init=maxvisit_init)
    for name, value in options.items():
        check_range(name, value)

    def rules_for(batch: Batch) -> GumbelRule:
        scale, *settings = (batch.option(name, value) for name, value in options.items())
        sigma = CompletedQ(settings[0], settings[1], batch.option("epsilon", 0.0))
        return GumbelRule(sigma, scale, most, least, extras(game).is_chance is not None)

    return search_by_rule(
        *(game, evaluate, roots, key, rules_for),
        num_simulations=num_simulations,
        max_actions=max_actions,
        truncate=truncate,
        capacity=capacity,
        max_depth=max_depth,
        budget=budget,
    )
