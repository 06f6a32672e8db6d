"""What a search returns."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts import tree as trees
from jaxmcts.arrays import normalized
from jaxmcts.batch import Batch
from jaxmcts.shapes import Array, Bool, Float, Int, Key
from jaxmcts.tree import Tree, edges_at, has


class Status(enum.IntEnum):
    """The bits of `SearchResult.status`."""

    TERMINAL_ROOT = 1
    """The game is over at the root, or no action is legal. `action` is -1."""
    NON_FINITE = 2
    """The evaluator gave a NaN or infinite value, taken as 0, or a NaN or +inf legal logit."""
    TREE_FULL = 4
    """The tree filled before the simulations were spent: raise `capacity`."""
    CHANCE_ROOT = 8
    """Chance moves at the root. `action` is -1, and `value` is the expectation."""
    INCONSISTENT_WORLD = 16
    """`belief_search` left out a world that contradicts the view."""


class Stats(NamedTuple):
    """Counters for the whole batch."""

    evaluator_calls: Int[Array, ""]
    evaluator_rows: Int[Array, ""]
    """Positions given to the evaluator, padding included."""
    nodes: Int[Array, ""]
    terminal_nodes: Int[Array, ""]
    truncated_nodes: Int[Array, ""]
    """Nodes that lost a legal action to `max_actions`."""


class SearchResult(NamedTuple):
    """Moves and training targets, with the batch shape of the roots."""

    action: Int[Array, "..."]
    """A legal action id, or -1 where no player moves."""
    policy: Float[Array, "... A"]
    """The training target. Exactly 0 on illegal actions."""
    value: Float[Array, "..."]
    """The return still to come, for the root's mover."""
    q_value: Float[Array, "... A"]
    """Each action's return for the root's mover, and 0 where it was not visited."""
    visit_count: Int[Array, "... A"]
    status: Int[Array, "..."]
    """`Status` bits, 0 when all is well."""
    tree: Tree
    stats: Stats

    @property
    def proven(self) -> Bool[Array, "... A"]:
        """Which actions' `q_value` is exact: they end the game, or the search has proven them.

        None is after `belief_search`, whose worlds are only samples.
        """
        tree, is_tried = self.tree, self.visit_count > 0
        if tree.size.ndim != self.action.ndim:
            return jnp.zeros_like(is_tried)
        is_exact, count = edges_at(tree).is_exact, is_tried.shape[-1]
        if tree.action_id is None:
            return is_exact[..., :count] & is_tried
        exact_ids = jnp.where(is_exact, tree.action_id[..., 0, :], -1)[..., None]
        ids = jnp.arange(count, dtype=jnp.int32).reshape((1,) * is_exact.ndim + (count,))
        return (exact_ids == ids).any(-2) & is_tried


def visit_shares(visits: Int[Array, "T K"], prior: Float[Array, "T K"]) -> Float[Array, "T K"]:
    """Each edge's share of the visits, or the prior where there are none."""
    visited = (visits > 0).any(-1, keepdims=True)
    return normalized(jnp.where(visited, visits.astype(jnp.float32), jnp.maximum(prior, 0)))


def tempered(
    policy: Float[Array, "T K"],
    prior: Float[Array, "T K"],
    temperature: Float[Array, "T"],
    own: Int[Array, "T"] | None = None,
) -> Float[Array, "T K"]:
    """`policy ** (1 / temperature)`, normalised.

    Temperature 0 picks a rule's `own` edge, or else the highest policy, then the highest prior,
    then the lowest id.
    """
    top = policy.max(-1, keepdims=True)
    choice = jnp.argmax(jnp.where(policy == top, prior, -2), -1) if own is None else own
    greedy = jax.nn.one_hot(choice, policy.shape[-1], dtype=jnp.float32)
    warm = temperature[:, None] > 0
    inside = (policy > 0) & (policy < top)
    ratio = jnp.where(inside, policy / jnp.where(top > 0, top, 1), 1)
    weights = jnp.exp(jnp.log(ratio) / jnp.where(warm, temperature[:, None], 1))
    warm &= top > 0
    return normalized(
        jnp.where(
            warm, jnp.where(policy > 0, weights, 0), greedy * (prior >= 0).astype(jnp.float32)
        )
    )


def draw_edge(
    policy: Float[Array, "T K"],
    prior: Float[Array, "T K"],
    temperature: Float[Array, "T"] | None,
    keys: Key[Array, "T"],
    own: Int[Array, "T"] | None = None,
) -> Int[Array, "T"]:
    """Draws from the tempered policy. One uniform number decides, so compaction changes nothing."""
    heat = jnp.zeros_like(policy[:, 0]) if temperature is None else temperature
    weights = tempered(policy, prior, heat, own)
    if temperature is None:
        return jnp.argmax(weights, -1).astype(jnp.int32)
    point = jax.vmap(lambda key: jax.random.uniform(key, (1,), jnp.float32))(keys)
    ends = jnp.cumsum(weights, -1)
    last = jnp.where(weights > 0, ends, 0).max(-1, keepdims=True)
    return jnp.argmax((weights > 0) & (ends >= point * last), -1).astype(jnp.int32)


def _bit(on: Array, status: Status) -> Array:
    return on.astype(jnp.int32) * int(status)


def root_value(tree: Tree) -> Float[Array, "T"]:
    """The mean of each root's backups, for its mover."""
    return tree.value_sum[:, 0] / jnp.maximum(tree.visits[:, 0], 1).astype(jnp.float32)


def summarize(
    tree: Tree,
    num_actions: int,
    edge: Int[Array, "T"],
    policy: Float[Array, "T K"],
    calls: Int[Array, ""],
    rows: Int[Array, ""],
    full: Bool[Array, "T"] | bool = False,
) -> SearchResult:
    """The result by action id, from the chosen root edge and the policy over root edges."""
    edges, flags = edges_at(tree), tree.flags[:, 0]
    moves = ~has(flags, trees.TERMINAL | trees.CHANCE)
    t = jnp.arange(len(edge), dtype=jnp.int32)

    def by_action(values: Array) -> Array:
        values = jnp.where(moves[:, None], values, 0)
        if tree.action_id is None:
            return values[:, :num_actions]
        ids = jnp.where(edges.legal, tree.action_id[:, 0], num_actions)
        spread = jnp.zeros_like(values, shape=(len(edge), num_actions))
        return spread.at[t[:, None], ids].set(values, mode="drop")

    def count(bit: int) -> Array:
        return has(tree.flags, bit).sum(dtype=jnp.int32)

    status = (
        _bit(has(flags, trees.TERMINAL), Status.TERMINAL_ROOT)
        | _bit(has(flags, trees.CHANCE), Status.CHANCE_ROOT)
        | _bit(has(tree.flags, trees.NON_FINITE).any(-1), Status.NON_FINITE)
        | _bit(moves & full, Status.TREE_FULL)
    )
    nodes = tree.size.sum(dtype=jnp.int32)
    return SearchResult(
        action=jnp.where(moves, trees.action_at(tree, jnp.zeros_like(t), edge), -1),
        policy=by_action(policy),
        value=root_value(tree),
        q_value=by_action(edges.q_value),
        visit_count=by_action(edges.visits),
        status=status,
        tree=tree,
        stats=Stats(calls, rows, nodes, count(trees.TERMINAL), count(trees.TRUNCATED)),
    )


def restore(batch: Batch, result: SearchResult) -> SearchResult:
    """Gives a result the roots' batch shape."""
    return SearchResult._make([*batch.restore(result[:-1]), result.stats])
