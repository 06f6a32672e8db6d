"""Reads the pool's roots, and moves them on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch
from jaxmcts.checks import check_range
from jaxmcts.engine.reuse import can_play, move_roots
from jaxmcts.hashing import seeds_of
from jaxmcts.noise import Keys
from jaxmcts.pool.backup import abort_search
from jaxmcts.pool.state import Pool
from jaxmcts.result import root_value, tempered, visit_shares
from jaxmcts.rule import decided
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import CHANCE, NO_EDGE, TERMINAL, edges_at, has


class RootPolicy(NamedTuple):
    """The completed work at each root, by row of `action_id`."""

    action_id: Int[Array, "T K"]
    """Ascending. -1 pads a truncated list, and fills the rows of a terminal or chance root."""
    action_mask: Bool[Array, "T K"]
    visit_count: Int[Array, "T K"]
    policy: Float[Array, "T K"]
    """The tempered policy. Before any visit the prior stands in, and before that, uniform."""
    root_value: Float[Array, "T"]
    """The mean of the root's backups, for its mover."""
    root_visit_count: Int[Array, "T"]
    """The root's own evaluation included."""
    root_player: Int[Array, "T"]
    total_legal_action_count: Int[Array, "T"]
    action_truncated: Bool[Array, "T"]


class RootValues(NamedTuple):
    """What is known of each root's moves, by row of `RootPolicy.action_id`."""

    q_value: Float[Array, "T K"]
    """The return for the root's mover, and 0 where there is no visit."""
    proven: Bool[Array, "T K"]
    """Whether that is exact."""


@jax.jit
def root_values(pool: Pool) -> RootValues:
    """Reads the roots' returns. Pending leaves are never counted."""
    tree = pool.tree
    edges = jax.tree.map(lambda x: x[:, : pool.model.kept_actions], edges_at(tree))
    is_chance = has(tree.flags[:, 0], CHANCE)
    return RootValues(*where_rows(is_chance, (0, False), (edges.q_value, edges.is_exact)))


def root_policy(pool: Pool, temperature: ArrayLike = 1.0) -> RootPolicy:
    """Reads the roots. Pending leaves are never counted.

    Args:
        pool: The pool.
        temperature: One number, or one a tree. `policy` is proportional to `puct`'s, or the
            rule's, to the power `1 / temperature`. 0 picks the move that it would play.
    """
    check_range("temperature", temperature)
    return _read_roots(pool, Batch(pool.inherited.shape).option("temperature", temperature))


@jax.jit
def _read_roots(pool: Pool, temperature: Float[Array, "T"]) -> RootPolicy:
    tree = pool.tree
    moves = ~has(tree.flags[:, 0], TERMINAL | CHANCE)
    rows = pool.model.action_rows(jax.tree.map(lambda x: x[:, 0], tree.state))
    action_id, mask, total, truncated = where_rows(moves, tuple(rows), (-1, False, 0, False))
    edges = jax.tree.map(lambda x: x[:, : pool.model.kept_actions], edges_at(tree))
    visits = jnp.where(mask, edges.visits, 0)
    prior = jnp.where(mask, where_rows(tree.visits[:, 0] > 0, edges.prior, 1), NO_EDGE)
    policy, own = visit_shares(visits, prior), None
    if hasattr(pool.rule, "decide"):
        own, chosen = decided(pool.rule, tree, seeds_of(pool.keys))
        is_known = moves & (tree.visits[:, 0] > 0)
        own, policy = where_rows(
            is_known, (own, chosen[:, : mask.shape[1]]), (mask.argmax(-1).astype(jnp.int32), policy)
        )
    return RootPolicy(
        action_id=action_id,
        action_mask=mask,
        visit_count=visits,
        policy=tempered(policy, prior, temperature, own),
        root_value=root_value(tree),
        root_visit_count=tree.visits[:, 0],
        root_player=tree.player[:, 0],
        total_legal_action_count=total,
        action_truncated=truncated,
    )


@jax.jit
def illegal_actions(pool: Pool, actions: Int[Array, "T"]) -> Bool[Array, "T"]:
    """Which actions `advance` would refuse."""
    return ~can_play(pool.model, pool.tree, actions) & (actions != -1)


@jax.jit
def advance(pool: Pool, actions: Int[Array, "T"]) -> tuple[Pool, Bool[Array, "T"]]:
    """Moves each root on by an action id, and keeps the subtree below it.

    Every pending leaf is cancelled. At a chance root the action is the outcome, and -1 leaves a
    tree where it is.

    Returns:
        The new pool, and which actions were illegal. Those trees stay where they are too.
    """
    actions = jnp.asarray(actions)
    if actions.shape not in ((), pool.inherited.shape) or not jnp.issubdtype(
        actions.dtype, jnp.integer
    ):
        raise ValueError(
            f"actions must be integers of shape [T] = {pool.inherited.shape},"
            f" but are {actions.dtype} {actions.shape}"
        )
    actions = jnp.broadcast_to(actions.astype(jnp.int32), pool.inherited.shape)
    moved, pool = can_play(pool.model, pool.tree, actions), abort_search(pool)
    tree = move_roots(pool.model, pool.tree, actions)
    # Leaves' keys are folded from visit counts, which start again at a new root.
    keys = jax.vmap(jax.random.fold_in, (0, None))(pool.keys, np.uint32(2**32 - 1))
    key_data = where_rows(moved, jax.random.key_data(keys), pool.key_data)
    inherited = where_rows(moved, tree.visits[:, 0], pool.inherited)
    illegal = illegal_actions(pool, actions)
    pool = pool.with_tree(tree).replace(key_data=key_data, inherited=inherited)
    rule = where_rows(moved, pool.restarted(Keys.split(keys).noise), pool.started_rule)
    return pool.replace(started_rule=rule), illegal
