"""Hands out leaves."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.checks import count_option
from jaxmcts.engine import steps
from jaxmcts.evaluators import uniform_evaluator
from jaxmcts.leaves import Leaves
from jaxmcts.models.game import ChanceRun, GameModel
from jaxmcts.pool.state import Pool, Slots
from jaxmcts.shapes import Array, Bool, Int, Key, UInt
from jaxmcts.tree import TERMINAL, Arrival, Evaluation
from jaxmcts.xla.indexing import read
from jaxmcts.xla.kernel import held
from jaxmcts.xla.transforms import vary


class Selection(NamedTuple):
    """Leaves to evaluate. The live rows come first, tree by tree, and the rest are padding."""

    leaves: Leaves
    leaf_id: UInt[Array, "L 2"]
    """A 64-bit number, low word first, that no other leaf of this pool has had. 0 on padding."""
    tree_id: Int[Array, "L"]
    """-1 on padding."""
    live: Bool[Array, "L"]


def _even_quota(pool: Pool, limit: Int[Array, ""] | None) -> Int[Array, "T"]:
    """How many leaves each tree tries for: the lowest common cap at which they reach `limit`."""
    slots = pool.pending.parent.shape[1]
    quota = jnp.where(pool.finished, 0, jnp.minimum(pool.room, slots - pool.pending_count))
    if limit is None:
        return quota
    most = jnp.where(pool.root_visits > 0, quota, jnp.minimum(quota, 1))
    totals = jnp.minimum(most[None], lax.iota(np.int32, slots)[:, None]).sum(-1, dtype=jnp.int32)
    return jnp.minimum(quota, (totals < limit).sum(dtype=jnp.int32))


def _within_limit(
    work: Int[Array, "T"], new: Bool[Array, "T S"], live: Bool[Array, "T S"], limit: Array
) -> Bool[Array, "T S"]:
    """The new leaves that come before `limit` live ones have.

    Every tree's first leaf precedes any second one, and then the tree with less work goes first.
    """

    def first_ones() -> Array:
        turn, slot = lax.cumsum(new.astype(jnp.int32), 1).ravel(), lax.iota(np.int32, new.size)
        order = lax.sort(vary((turn, work.repeat(new.shape[1]), slot)), num_keys=3)[-1]
        counts = read(live.ravel(), order).astype(jnp.int32)
        before = jnp.zeros_like(order).at[order].set(lax.cumsum(counts) - counts)
        return new & (before < limit).reshape(new.shape)

    return lax.cond(live.sum(dtype=jnp.int32) > limit, first_ones, lambda: new)


def _unasked_evaluation(
    model: GameModel, arrival: Arrival, run: ChanceRun, keys: Key[Array, "TS"]
) -> Evaluation:
    """Evaluates the rows that are not live. Constants let XLA drop the work of the others."""
    flags = arrival.flags if model.extras.is_chance else jnp.full_like(arrival.flags, TERMINAL)
    leaves = jax.tree.map(lambda x: x.repeat(len(keys), 0), model.leaves(model.padding(), keys[:1]))
    run = run._replace(flags=jnp.full_like(run.flags, TERMINAL))
    answer = uniform_evaluator(model.game)(leaves)
    return model.interpret(arrival.state, flags, run, leaves, *answer)


def _next_ids(pool: Pool) -> tuple[UInt[Array, "TS 2"], UInt[Array, "2"]]:
    """An id for every slot from the next unused block, and the block's last id."""
    low = (pool.last_id[0] | pool.slot_mask) + np.uint32(1)
    high = pool.last_id[1] + (low == 0).astype(jnp.uint32)
    lows = low | lax.iota(np.uint32, len(pool.slots.leaf_id))
    ids = jnp.stack([lows, jnp.broadcast_to(high, lows.shape)], -1)
    return ids, jnp.stack([low | pool.slot_mask, high])


@functools.partial(jax.jit, static_argnums=2)
def _select(pool: Pool, limit: Int[Array, ""] | None, rows: int) -> tuple[Pool, Selection]:
    model, (num_trees, slots) = pool.model, pool.pending.parent.shape
    visits, free = pool.root_visits, ~pool.pending.taken
    work = visits - pool.inherited + pool.pending_count
    pool = pool.apply(steps.select, visits, _even_quota(pool, limit))
    new = pool.pending.taken & free

    keys = steps.leaf_keys(pool.keys, visits, slots)
    arrival = model.step(
        *jax.tree.map(held, steps.steps_to_leaves(pool.forest.tables, pool.pending))
    )
    run = model.run_chance(arrival.state, arrival.flags, keys, model.padding())
    live = new & run.live.reshape(new.shape) & (pool.pending.node == 0)  # A known leaf is exact.
    if limit is not None:
        kept = _within_limit(work, new, live, limit)
        pool = pool.apply(steps.cancel, new & ~kept)
        new, live = kept, live & kept
    pool = pool.apply(
        steps.back_up, new & ~live, arrival, _unasked_evaluation(model, arrival, run, keys)
    )

    live, (ids, last_id) = live.ravel(), _next_ids(pool)
    kept_slots = where_rows(
        live, Slots(ids, arrival, run if model.has_chance else None), pool.slots
    )
    place = jnp.where(live, lax.cumsum(live.astype(jnp.int32)) - 1, rows)
    every = lax.iota(np.int32, num_trees * slots)
    slot = jnp.full_like(place, -1, shape=rows).at[place].set(every, mode="drop")
    state, keys, ids = read((run.state, model.keys_after_chance(keys), ids), jnp.maximum(slot, 0))
    used = slot >= 0
    selection = Selection(
        model.leaves(state, keys), where_rows(used, ids, np.uint32(0)), slot // slots, used
    )
    return pool.replace(slots=kept_slots, last_id=last_id), selection


def select_leaves(
    pool: Pool, max_leaves: int | Int[Array, ""] | None = None
) -> tuple[Pool, Selection]:
    """Fills each tree's free slots with distinct leaves, which stay pending until their backup.

    An unevaluated root yields one leaf, itself. A visit that ends at a terminal or proven state is
    backed up here and takes no row. A leaf that would not fit in its tree is not selected.

    Args:
        pool: The pool.
        max_leaves: The most live rows. They are spread evenly over the trees, and the remainder
            goes to those that have searched least since their last move.

    Returns:
        The new pool, and `T * max_pending_leaves_per_tree` rows, or `max_leaves` rows if that is
        fewer and is not traced.
    """
    rows = len(pool.slots.leaf_id)
    if isinstance(max_leaves, jax.core.Tracer):
        return _select(pool, max_leaves.astype(jnp.int32), rows)
    if max_leaves is None or (limit := count_option("max_leaves", max_leaves)) >= rows:
        return _select(pool, None, rows)
    return _select(pool, np.int32(limit), limit)
