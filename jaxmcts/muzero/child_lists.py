"""Gumbel selection whose cost at a node follows its children, and not the number of actions.

Unvisited edges all have the same completed Q, so a node tries them in order of prior, and the
root in order of noisy logit. The descent therefore needs only a node's children, its best
unvisited prior and their sum. It makes the same choices as `GumbelRule.score`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.core import lanes
from jaxmcts.core.engine import FREE, Pending
from jaxmcts.core.lanes import On, keep, read, write
from jaxmcts.core.transforms import fold_vmap, vary
from jaxmcts.core.tree import TERMINAL, Tree, has
from jaxmcts.search.gumbel import CompletedQ, GumbelRule, Totals, prior_logits
from jaxmcts.shapes import Array, Bool, Float, Int


class ChildLists(NamedTuple):
    """An index of each node's children, newest first. Node 0 ends a list."""

    first: Int[Array, "T N"]
    sibling: Int[Array, "T N"]
    prior: Float[Array, "T N"]
    """Of the edge that leads to the node."""
    best_open: Float[Array, "T N"]
    """The highest prior of the unvisited edges, or -1 if there is none."""
    open_mass: Float[Array, "T N"]
    """The sum of their priors."""
    root_scores: Float[Array, "T A"]
    """Logits plus Gumbel noise."""
    score: Float[Array, "T N"]
    """Of a root's child, its entry in `root_scores`."""
    has_invalid: Bool[Array, "T"]
    """Whether the root has an invalid action, which counts as an unvisited edge of prior 0."""


class _Child(NamedTuple):
    node: Int[Array, "*lane"]
    visits: Float[Array, "*lane"]
    q: Float[Array, "*lane"]
    prior: Float[Array, "*lane"]


def suits(rule: Any) -> bool:
    """Whether lists serve this rule. An accelerator is faster with whole rows."""
    gumbel = isinstance(rule, GumbelRule) and isinstance(rule.transform, CompletedQ)
    return gumbel and jax.default_backend() == "cpu"


def start(tree: Tree, rule: GumbelRule) -> ChildLists:
    """The lists of trees that hold only their evaluated roots."""
    links, priors = jnp.zeros_like(tree.visits), jnp.zeros_like(tree.estimate)
    scores = rule.noise + prior_logits(tree.prior[:, 0])
    has_invalid = (tree.prior[:, 0] < 0).any(-1)
    return ChildLists(links, links, priors, priors, priors, scores, priors, has_invalid)


def _choose(
    tree: Tree, lists: ChildLists, transform: CompletedQ, due: Array, t: Array, node: Array
) -> Int[Array, "*lane"]:
    """The child to enter from a node that has children, or 0 for its next unvisited edge."""

    def fold(on: On, step: Callable[[Any, _Child], Any], total: Any) -> Any:
        def advance(_: None, lane: Any, __: On) -> Any:
            at, total = lane
            visits = jnp.maximum(read(tree.visits, t, at), 1).astype(jnp.float32)
            child = _Child(
                at, visits, read(tree.return_sum, t, at) / visits, read(lists.prior, t, at)
            )
            return None, (read(lists.sibling, t, at), step(total, child))

        first = jnp.where(on, read(lists.first, t, node), 0)
        return lanes.repeat(lambda lane: lane[0] > 0, advance, None, (first, total))[1][1]

    def count(sums: Totals, child: _Child) -> Totals:
        return sums._replace(
            most=jnp.maximum(sums.most, child.visits),
            mass=sums.mass + child.prior,
            weighted=sums.weighted + child.prior * child.q,
            low=jnp.minimum(sums.low, child.q),
            high=jnp.maximum(sums.high, child.q),
        )

    def highest(on: Array, score: Callable[[_Child], Array], best: Any) -> Any:
        def compare(best: Any, child: _Child) -> Any:
            own = score(child)
            return keep(own >= best[1], (child.node, own), best)

        return fold(on, compare, best)

    zero, is_root = jnp.zeros_like(node, jnp.float32), node == 0
    best_open, open_mass = read((lists.best_open, lists.open_mass), t, node)
    visits = read(tree.visits, t, node).astype(jnp.float32)
    fewest = (best_open < 0).astype(jnp.float32)
    totals = fold(
        True, count, Totals(visits - 1, zero, zero, zero, zero + 3e38, zero - 3e38, fewest)
    )
    rows = jax.tree.map(lambda x: x[..., None], (totals, read(tree.estimate, t, node)))
    value, low, slope = (x[..., 0] for x in transform.completion(*rows))

    def contest(child: _Child) -> Array:
        score = read(lists.score, t, child.node)
        return jnp.where(child.visits == due, score + (child.q - low) * slope, -jnp.inf)

    top = jnp.where(open_mass > 0, jnp.maximum(totals.high, value), totals.high)
    unvisited = jnp.exp(jnp.minimum(value - top, 0) * slope)

    def weight(child: _Child) -> Array:
        return child.prior * jnp.exp((child.q - top) * slope)

    total = fold(~is_root, lambda total, child: total + weight(child), open_mass * unvisited)
    total = jnp.maximum(total, 1e-37)
    opening = jnp.where(~is_root & (best_open >= 0), best_open * unvisited / total, -jnp.inf)
    best = highest(is_root, contest, (jnp.zeros_like(node), opening))
    return highest(~is_root, lambda child: weight(child) / total - child.visits / visits, best)[0]


def _descend(batch: Any, max_depth: int | None) -> tuple[Int[Array, "T"], ...]:
    """Each tree's last node, its chosen child if that is at `max_depth`, and its newest child."""
    tree, lists, transform, due = batch

    def descend(ends: Any, t: Array, on: On) -> Any:
        own_transform, own_due = read((transform, due), t)

        def step(_: None, lane: Any, __: On) -> Any:
            node, _, depth, _ = lane
            below = _choose(tree, lists, own_transform, own_due, t, node)
            enter = below > 0 if max_depth is None else (below > 0) & (depth + 1 < max_depth)
            going = enter & (read(lists.first, t, below) > 0)
            return None, (
                jnp.where(enter, below, node),
                jnp.where(enter, 0, below),
                depth + 1,
                going,
            )

        zero = jnp.zeros_like(t)
        end = lanes.repeat(lambda lane: lane[3], step, None, (zero, zero, zero, own_due > 0))[1]
        return write(ends, (t,), (*end[:2], read(lists.first, t, end[0])), on)

    ends = vary((jnp.zeros_like(tree.size),) * 3, batch)
    return lanes.for_each(0, len(due), descend, ends, width=len(due))


def select(
    tree: Tree, lists: ChildLists, rule: GumbelRule, visits: Int[Array, "T"], max_depth: int | None
) -> tuple[ChildLists, Pending]:
    """A leaf for each live tree, and the lists as they stand once it has been backed up.

    `visits` are the roots'. Reading them from the tree here would make XLA copy that table.
    """
    live, t = ~has(tree.flags[:, 0], TERMINAL), lax.iota("int32", len(tree.size))
    due = jnp.where(live, rule.due(visits), 0).astype(jnp.float32)
    batch = (tree, lists, rule.transform, due)
    parent, known, newest = fold_vmap(lambda batch: _descend(batch, max_depth), batch)

    prior, child = read((tree.prior, tree.child), t, parent)
    prior = jnp.where(child == 0, prior, -1)
    order = jnp.where(prior < 0, -jnp.inf, keep(parent == 0, lists.root_scores, prior))
    ids = lax.broadcasted_iota("float32", prior.shape, 1)
    score = order.max(-1)
    edge = jnp.where(order == score[:, None], ids, jnp.inf).min(-1)
    rest = jnp.where(ids == edge[:, None], -1, prior)
    edge = edge.astype(jnp.int32)
    best_open = jnp.where((parent == 0) & lists.has_invalid, 0, rest.max(-1))

    new, above, below = live & (known == 0), (t, parent), (t, tree.size)
    own_prior = jnp.maximum(read(prior, t, edge), 1e-30)
    lists = lists._replace(
        sibling=write(lists.sibling, below, newest, new),
        prior=write(lists.prior, below, own_prior, new),
        score=write(lists.score, below, score, new),
        first=write(lists.first, above, tree.size, new),
        best_open=write(lists.best_open, above, best_open, new),
        open_mass=write(lists.open_mass, above, jnp.maximum(rest, 0).sum(-1), new),
    )
    if max_depth is not None:
        edge = jnp.where(known > 0, read(tree.action, t, known), edge)
    return lists, Pending(
        jnp.where(live, parent, FREE)[:, None], edge[:, None], known[:, None], None
    )
