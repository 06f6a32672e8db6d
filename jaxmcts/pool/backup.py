"""Takes pending leaves back, with their evaluations or without."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.checks import check_shape
from jaxmcts.engine import steps
from jaxmcts.models.game import GameModel
from jaxmcts.pool.state import Pool
from jaxmcts.shapes import Array, Float, Int, UInt
from jaxmcts.tree import NON_FINITE, has
from jaxmcts.xla.indexing import read


class Fault(enum.IntEnum):
    """Why `expand_and_backup` ignored a row."""

    NONE = 0
    """The row is sound, or is padding."""
    NOT_PENDING = 1
    """The id was never handed out, or its leaf has been backed up or cancelled."""
    REPEATED = 2
    """An earlier row has the same id."""
    NON_FINITE = 3
    """The value is NaN or infinite, or a legal logit is NaN or +inf. The leaf stays pending."""


def answer_shapes(
    model: GameModel, count: int, values: Any = None
) -> list[tuple[str, tuple[int, ...], str]]:
    """The name, shape and meaning of the logits and of the values for `count` leaves.

    With two players, the values may have either shape, and `values` shows which.
    """
    players = model.game.num_players
    by_player = players > 2 or (players == 2 and np.shape(values)[1:] == (2,))
    return [
        ("logits", (count, model.kept_actions), "[L, max_actions]"),
        ("values", (count, players), "[L, P]") if by_player else ("values", (count,), "[L]"),
    ]


def _locate(pool: Pool, leaf_id: UInt[Array, "L 2"]) -> tuple[Int[Array, "L"], Int[Array, "TS"]]:
    """Each row's slot, or `TS` if its leaf is not pending, and each slot's first row, or `L`."""
    if leaf_id.shape[1:] != (2,) or leaf_id.dtype != np.uint32:
        raise ValueError(
            f"leaf_id must be rows of a selection's, uint32 [L, 2],"
            f" but is {leaf_id.dtype} {leaf_id.shape}"
        )
    count, slots = len(leaf_id), len(pool.slots.leaf_id)
    slot = jnp.minimum((leaf_id[:, 0] & pool.slot_mask).astype(jnp.int32), slots - 1)
    held, taken = read((pool.slots.leaf_id, pool.pending.taken.ravel()), slot)
    slot = jnp.where(taken & (held == leaf_id).all(-1), slot, slots)
    none = jnp.full_like(slot, count, shape=slots)
    return slot, none.at[slot].min(lax.iota(np.int32, count), mode="drop")


@functools.partial(jax.jit, static_argnames="all_or_nothing")
def expand_and_backup(
    pool: Pool,
    leaf_id: UInt[Array, "L 2"],
    logits: Float[Array, "L K"],
    values: Float[Array, "L *P"],
    *,
    all_or_nothing: bool = False,
) -> tuple[Pool, Int[Array, "L"]]:
    """Turns pending leaves into nodes, and backs their values up.

    Args:
        pool: The pool.
        leaf_id: Any pending leaves, in any order. Padding rows are skipped.
        logits: By row of the leaves' `action_id`. A legal one may be -inf, and all -inf is uniform.
        values: The return still to come: `[L]` for the mover, or `[L, P]` by player id, as from an
            evaluator.
        all_or_nothing: Ignore every row if one has a fault.

    Returns:
        The new pool, and each row's `Fault`. A row with a fault is ignored.
    """
    model, count, arrival = pool.model, len(leaf_id), pool.slots.arrival
    slot, row = _locate(pool, leaf_id)
    answer: Any = [
        lax.stop_gradient(check_shape(name, array, shape, meaning))
        for array, (name, shape, meaning) in zip(
            (logits, values), answer_shapes(model, count, values)
        )
    ]
    if count == 0:
        return pool, slot
    keys = pool.keys.repeat(pool.pending.parent.shape[1])  # Nothing below draws from them.
    run = pool.slots.run or model.run_chance(arrival.state, arrival.flags, keys, model.padding())
    leaves, answer = model.leaves(run.state, keys), read(answer, jnp.minimum(row, count - 1))
    evaluation = model.interpret(arrival.state, arrival.flags, run, leaves, *answer)

    unsound = has(evaluation.flags, NON_FINITE)
    first, spoiled = read((row, unsound), jnp.minimum(slot, len(row) - 1))
    faults = jnp.zeros_like(slot)
    for found, fault in (
        (spoiled, Fault.NON_FINITE),
        (first != lax.iota(np.int32, count), Fault.REPEATED),
        (slot == len(row), Fault.NOT_PENDING),
        ((leaf_id == 0).all(-1), Fault.NONE),
    ):
        faults = jnp.where(found, np.int32(fault), faults)
    which = ((row < count) & ~unsound).reshape(pool.pending.parent.shape)
    if all_or_nothing:
        which &= ~faults.any()
    return pool.apply(steps.back_up, which, arrival, evaluation), faults


@jax.jit
def cancel_leaves(pool: Pool, leaf_id: UInt[Array, "L 2"]) -> Pool:
    """Releases these leaves as if they had never been selected. Other ids are ignored."""
    which = (_locate(pool, leaf_id)[1] < len(leaf_id)).reshape(pool.pending.parent.shape)
    return pool.apply(steps.cancel, which)


@jax.jit
def abort_search(pool: Pool) -> Pool:
    """Releases every pending leaf, and keeps all completed work."""
    return pool.apply(steps.cancel, pool.pending.taken)
