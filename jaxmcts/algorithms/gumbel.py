"""Gumbel search: sequential halving at the root, and an improved policy below it."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmcts.batch import Batch, flatten_roots, run_flat
from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator, masked_prior
from jaxmcts.mcts import grow, starting_tree
from jaxmcts.models.game import GameModel
from jaxmcts.noise import Keys, gumbel_noise, root_mask
from jaxmcts.result import SearchResult, restore, summarize
from jaxmcts.rule import Node, Rule, root_node
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import Tree, root_edges
from jaxmcts.truncation import truncate_actions
from jaxmcts.xla import loops as lanes
from jaxmcts.xla.reductions import reduce_one, reduce_together

_TINY = float(np.finfo(np.float32).tiny)
_LEAST = 1e-30
_LOWEST_LOGIT = -1e9
_ROUNDING = 1e-5  # Means of equal returns may differ by this share, which is not to be stretched.


class QTransform(Protocol):
    """Puts a node's returns on the scale of logits. A pytree whose leaves lead with `T`."""

    def __call__(self, node: Node) -> Float[Array, "*lane K"]:
        """A number for every edge, visited or not."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CompletedQ:
    """`(maxvisit_init + most visits) * value_scale * Q`, with the node's value for a missing Q."""

    value_scale: Float[Array, "T"]
    maxvisit_init: Float[Array, "T"]
    epsilon: Float[Array, "T"]
    rescale: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether each node's Q-values are first stretched to span 0 to 1."""
    mix: bool = dataclasses.field(default=True, metadata={"static": True})
    """Whether the node's value blends its estimate with its visited edges' prior-weighted mean."""

    def __call__(self, node: Node) -> Float[Array, "*lane K"]:
        edges = node.edges
        seen, visits, q = edges.visits > 0, edges.visits.astype(jnp.float32), edges.q_value
        prior = jnp.where(seen, jnp.maximum(edges.prior, _LEAST), 0)
        count, most, tried, mass, weighted, low, high = reduce_together(
            ("sum", visits),
            ("max", visits),
            ("sum", seen.astype(jnp.int32)),
            ("sum", prior),
            ("sum", prior * q),
            ("min", jnp.where(seen, q, jnp.inf)),
            ("max", jnp.where(seen, q, -jnp.inf)),
        )
        value = node.estimate
        if self.mix:
            value = (value + count * (weighted / jnp.maximum(mass, _TINY))) / (count + 1)
        completed = jnp.where(seen, q, value)
        slope = (self.maxvisit_init[..., None] + most) * self.value_scale[..., None]
        if not self.rescale:
            return completed * slope
        # A row without a legal action is completed too, so it widens the span as in mctx.
        all_seen = tried == (node.width or q.shape[-1])
        low = jnp.where(all_seen, low, jnp.minimum(low, value))
        high = jnp.where(all_seen, high, jnp.maximum(high, value))
        slope /= jnp.maximum(high - low, jnp.maximum(self.epsilon[..., None], _LEAST))
        return (completed - low) * jnp.where(high - low > _ROUNDING * abs(high), slope, 0)


def _prior_logits(prior: Float[Array, "... K"]) -> Float[Array, "... K"]:
    """Finite logarithms of priors."""
    return jnp.where(prior > 0, jnp.log(jnp.maximum(prior, _TINY)), _LOWEST_LOGIT)


class Halving(NamedTuple):
    """The phases of sequential halving. Each sweeps over its candidates, and the last goes on."""

    start: Int[Array, "T phases"]
    """The root's visits when the phase begins."""
    alive: Int[Array, "T phases"]
    earlier_sweeps: Int[Array, "T phases"]

    @classmethod
    def of(cls, candidates: Array, most: int, visits: Array, simulations: int) -> "Halving":
        """For `T` roots with these visits, of which an unevaluated one spends a simulation."""
        count, visits = jnp.maximum(candidates, 1)[:, None], visits[:, None]
        halved = count >> jax.lax.iota("int32", most.bit_length())[None]
        alive = jnp.maximum(halved, jnp.minimum(count, 2))
        phases = jnp.maximum(32 - jax.lax.clz(count - 1), 1)
        budget = simulations - (visits == 0).astype(jnp.int32)
        sweeps = jnp.maximum(budget // (phases * alive), 1)
        spent, swept = (jax.lax.cumsum(x, 1) - x for x in (sweeps * alive, sweeps))
        return cls(jnp.maximum(visits, 1) + spent, alive, swept)

    def due(self, visits: Int[Array, "*lane 1"]) -> Int[Array, "*lane 1"]:
        """The next simulation goes to a root edge that has had this many in this search."""
        begun = self.start <= visits
        start, alive, sweeps = reduce_together(
            ("max", jnp.where(begun, self.start, 0)),
            ("min", jnp.where(begun, self.alive, self.alive[..., :1])),
            ("max", jnp.where(begun, self.earlier_sweeps, 0)),
        )
        return sweeps + jax.lax.div(visits - start, alive)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GumbelRule(Rule):
    """The selection rules of Danihelka et al., 2022."""

    transform: QTransform
    noise: Float[Array, "T K"]
    halving: Halving
    earlier_visits: Int[Array, "T K"]
    """What the root's edges had before this search, which halving does not count."""
    most_considered: int = dataclasses.field(metadata={"static": True})
    resample: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether `1 / sqrt(visits)` of a node's visits follow its prior, below the root.

    The improved policy never returns to an action that looked bad once, which with chance may
    have been bad luck.
    """

    @classmethod
    def start(
        cls,
        tree: Tree,
        transform: QTransform,
        noise: Float[Array, "T K"],
        legal: Bool[Array, "T K"],
        most_considered: int,
        simulations: int,
    ) -> "GumbelRule":
        """The rule for `simulations` more, of which an unevaluated root takes one."""
        most_considered = min(most_considered, legal.shape[-1])
        candidates = jnp.minimum(legal.sum(-1, dtype=jnp.int32), most_considered)
        halving = Halving.of(candidates, most_considered, tree.visits[:, 0], simulations)
        return cls(transform, noise, halving, root_edges(tree).visits, most_considered)

    def _contest(self, node: Node, logits: Array, visits: Int[Array, "*lane 1"]) -> Array:
        """The scores of the root edges that have had this many visits in this search."""
        eligible = node.edges.visits - self.earlier_visits == visits
        return jnp.where(eligible & node.edges.legal, self.noise + logits, -jnp.inf)

    def score(self, node: Node) -> Float[Array, "*lane K"]:
        edges, sigma = node.edges, self.transform(node)

        def at_root() -> Array:
            due = self.halving.due(node.visits.astype(jnp.int32))
            return self._contest(node, _prior_logits(edges.prior) + sigma, due)

        def below_root() -> Array:
            visits, possible = edges.visits.astype(jnp.float32), edges.prior > 0
            masked = jnp.where(possible, sigma, -1e37)  # Below a Q of any scale.
            top, count = reduce_together(("max", masked), ("sum", visits))
            weights = jnp.maximum(edges.prior, 0) * jnp.exp(masked - top)
            policy = weights * (1 / jnp.maximum(reduce_one("sum", weights), _TINY))
            if self.resample:
                policy += (edges.prior - policy) * jax.lax.rsqrt(1 + count)
            return policy - visits / (1 + count)

        if isinstance(node.is_root, bool):  # Tracing the other would be wasted.
            return at_root() if node.is_root else below_root()
        return lanes.keep(node.is_root, at_root(), below_root())

    def precedence(self, node: Node) -> Float[Array, "*lane K"]:
        return lanes.keep(node.is_root, jnp.zeros_like(node.edges.prior), node.edges.prior)

    def shortlist(self, tree: Tree) -> tuple[Int[Array, "T C"], "GumbelRule"] | None:
        prior = tree.prior[:, 0]
        if prior.shape[-1] <= 2 * self.most_considered:
            return None
        scores = jnp.where(prior >= 0, self.noise + _prior_logits(prior), -jnp.inf)
        edges = truncate_actions(jnp.ones_like(prior, bool), self.most_considered, logits=scores)[0]
        noise = jnp.take_along_axis(self.noise, edges, 1, mode="clip")
        return edges, dataclasses.replace(self, noise=noise, earlier_visits=0 * edges)

    def decide(self, tree: Tree) -> tuple[Int[Array, "T"], Float[Array, "T K"]]:
        """The edge that won the halving, and the improved policy."""
        node = root_node(tree)
        logits = _prior_logits(node.edges.prior) + self.transform(node)
        most = (node.edges.visits - self.earlier_visits).max(-1, keepdims=True)
        edge = jnp.argmax(self._contest(node, logits, most), -1).astype(jnp.int32)
        return edge, jnp.maximum(masked_prior(logits, node.edges.legal), 0)


def completed_q(batch: Batch, value_scale: Any, maxvisit_init: Any) -> CompletedQ:
    """Checks users' values."""
    options = {"value_scale": value_scale, "maxvisit_init": maxvisit_init, "epsilon": 1e-8}
    for name, value in options.items():
        check_range(name, value)
    arrays: dict[str, Any] = {name: batch.option(name, value) for name, value in options.items()}
    return CompletedQ(**arrays)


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
    model = GameModel(game, max_actions, truncate)
    num_simulations = count_option("num_simulations", num_simulations)
    considered = count_option("max_considered_actions", max_considered_actions)
    check_range("gumbel_scale", gumbel_scale)
    batch, roots = flatten_roots(model, roots)
    fresh = not isinstance(roots, Tree)

    def search(roots: Any, keys: Keys, scale: Array, transform: CompletedQ) -> SearchResult:
        tree = starting_tree(model, roots, num_simulations, capacity)
        legal = root_mask(model, tree)
        noise = scale[:, None] * gumbel_noise(keys.noise, legal)
        rule = GumbelRule.start(tree, transform, noise, legal, considered, num_simulations)
        rule = dataclasses.replace(rule, resample=model.extras.is_chance is not None)
        tree, growth = grow(model, evaluate, tree, rule, keys.leaves, num_simulations, fresh)
        return summarize(tree, game.num_actions, *rule.decide(tree), *growth)

    options = (
        batch.option("gumbel_scale", gumbel_scale),
        completed_q(batch, value_scale, maxvisit_init),
    )
    return restore(batch, run_flat(search, batch, roots, Keys.split(batch.keys(key)), *options))
