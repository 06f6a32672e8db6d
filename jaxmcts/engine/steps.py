"""The steps of a simulation: select leaves, store them as nodes, and back their values up.

A leaf waits in a slot between selection and backup, and becomes a node only at backup, so
cancelling it leaves the tree exactly as it was.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.engine.backup import AddVirtualLoss, BackUp, RemoveVirtualLoss
from jaxmcts.engine.proofs import BackUpWithProofs, Return
from jaxmcts.shapes import Array, Bool, Int, Key
from jaxmcts.tree import Arrival, Evaluation, own_value
from jaxmcts.xla.indexing import read, write
from jaxmcts.xla.kernel import fits_in_kernel
from jaxmcts.xla.loops import for_each_row, for_each_slot
from jaxmcts.xla.schedule import Forest, PathUpdate, Schedule
from jaxmcts.xla.tables import Facts, Tables, marks_of

FREE, ROOT = -2, -1
"""`Pending.parent` of an empty slot, and of a slot that holds the root itself."""


class Pending(NamedTuple):
    """The leaves that have been selected and not yet backed up, in `S` slots a tree."""

    parent: Int[Array, "T S"]
    edge: Int[Array, "T S"]
    node: Int[Array, "T S"]
    """The leaf's node if it has one already, else 0."""

    @classmethod
    def none(cls, trees: int, slots: int) -> "Pending":
        """Empty slots."""
        zeros = jnp.zeros((trees, slots), jnp.int32)
        return cls(zeros + FREE, zeros, zeros)

    @property
    def taken(self) -> Bool[Array, "T S"]:
        """Which slots hold a leaf."""
        return self.parent != FREE

    @property
    def tree(self) -> Int[Array, "T S"]:
        """Each slot's tree."""
        return lax.broadcasted_iota(jnp.int32, self.parent.shape, 0)

    def without(self, which: Bool[Array, "T S"]) -> "Pending":
        """With these slots free."""
        return self._replace(parent=jnp.where(which, FREE, self.parent))


def _count_along_slots(flags: Bool[Array, "T S"]) -> Int[Array, "T S"]:
    counts = flags.astype(jnp.int32)
    return counts if flags.shape[1] == 1 else lax.cumsum(counts, 1)


def room(size: Int[Array, "T"], root_visits: Int[Array, "T"], capacity: int) -> Int[Array, "T"]:
    """How many more leaves fit in each tree. An unevaluated root has its place already."""
    return capacity - size + (root_visits == 0).astype(jnp.int32)


def select(
    schedule: Schedule,
    forest: Forest,
    pending: Pending,
    root_visits: Int[Array, "T"],
    quota: Int[Array, "T"],
) -> tuple[Forest, Pending]:
    """Fills up to `quota` free slots of each tree with leaves.

    A leaf is an unevaluated root, an edge with no node yet, or an edge to a node that cannot be
    entered: an exact one, or one at the depth limit. The quota must leave room for new nodes.
    """
    free, several = ~pending.taken, pending.parent.shape[1] > 1
    evaluated = root_visits > 0
    quota = jnp.where(evaluated, quota, jnp.minimum(quota, free.all(-1).astype(jnp.int32)))
    wanted = free & (_count_along_slots(free) <= quota[:, None])

    def fill(forest: Forest, t: Array, slot: Any) -> tuple[Forest, Pending]:
        wanted, evaluated, held = slot
        on = wanted & evaluated
        if several:
            on &= read(forest.tables.totals, forest.tables.row(t)).pending >= 0
        forest, parent, edge = schedule.find_leaf(forest, t, on)
        tables = forest.tables
        known = read(tables.child, tables.row(t, parent), edge).astype(jnp.int32)
        if several:
            child = write(tables.child, (tables.row(t, parent), edge), -1, on & (known == 0))
            last = jnp.where(on, jnp.where(known > 0, known, parent), -1)
            forest = forest._replace(tables=tables.replace(child=child))
            forest = schedule.update_path(forest, t, last, AddVirtualLoss(), known == 0)
        otherwise = where_rows(
            wanted & ~evaluated, Pending._make(np.array([ROOT, 0, 0], np.int32)), held
        )
        return forest, where_rows(on, Pending(parent, edge, known), otherwise)

    slots = wanted, jnp.broadcast_to(evaluated[:, None], wanted.shape), pending
    forest, pending = for_each_slot(fill, schedule.prepare(forest), slots, pending)
    return forest, lax.optimization_barrier(pending)


def _action(tables: Tables, t: Array, slot: Pending) -> Array:
    row = tables.row(t, jnp.maximum(slot.parent, 0))
    action = slot.edge if tables.action_id is None else read(tables.action_id, row, slot.edge)
    return jnp.where(slot.parent >= 0, action, -1)


def steps_to_leaves(tables: Tables, pending: Pending) -> tuple[Any, Int[Array, "TS"]]:
    """The state and action that lead to each slot's leaf. Action -1 stays at the root."""
    t, slot = jax.tree.map(jnp.ravel, (pending.tree, pending))
    return read(tables.state, tables.row(t, jnp.maximum(slot.parent, 0))), _action(tables, t, slot)


def leaf_keys(keys: Key[Array, "T"], root_visits: Int[Array, "T"], slots: int) -> Key[Array, "TS"]:
    """A key for each slot, which depends only on the tree's own key and progress."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
    return fold(keys, root_visits[:, None] * slots + lax.iota(jnp.int32, slots)[None]).ravel()


def _update_paths(
    schedule: Schedule, forest: Forest, nodes: Int[Array, "T S"], update: PathUpdate, messages: Any
) -> Forest:
    def step(forest: Forest, t: Array, slot: Any) -> tuple[Forest, tuple[()]]:
        return schedule.update_path(forest, t, slot[0], update, slot[1]), ()

    return for_each_slot(step, forest, (nodes, messages))[0]


def _link(tables: Tables, t: Array, slot: Pending, child: Any, on: Array) -> Tables:
    """Points the edges of these slots' leaves at `child`."""
    edge = tables.row(t, jnp.maximum(slot.parent, 0)), slot.edge
    return tables.replace(child=write(tables.child, edge, child, on))


def cancel(
    schedule: Schedule, forest: Forest, pending: Pending, which: Bool[Array, "T S"]
) -> tuple[Forest, Pending]:
    """Drops the leaves in these slots. Free slots are ignored."""
    if which.shape[1] > 1:  # A lone leaf has left no mark.
        marked = which & (pending.parent >= 0)
        tables = _link(forest.tables, pending.tree, pending, 0, marked & (pending.node == 0))
        forest = forest._replace(tables=tables)
        last = jnp.where(marked, jnp.where(pending.node > 0, pending.node, pending.parent), -1)
        forest = _update_paths(schedule, forest, last, RemoveVirtualLoss(), None)
    return forest, pending.without(which)


def back_up(
    schedule: Schedule,
    forest: Forest,
    pending: Pending,
    which: Bool[Array, "T S"],
    arrival: Arrival,
    evaluation: Evaluation,
) -> tuple[Forest, Pending]:
    """Stores the leaves in these slots and backs their values up. Free slots are ignored.

    `arrival` and `evaluation` have a row for every slot, tree by tree.
    """
    tables, several, which = forest.tables, which.shape[1] > 1, which & pending.taken
    is_new = which & (pending.parent >= 0) & (pending.node == 0)
    sizes = tables.size[:, None] + _count_along_slots(is_new)
    # Without the barrier, XLA computes these again in each user, and so must copy the old sizes.
    node, is_new, which, sizes = lax.optimization_barrier(
        (jnp.where(is_new, sizes - 1, pending.node), is_new, which, sizes)
    )
    is_stored, selector = which & (pending.node == 0), schedule.selector
    if selector.renews_leaves and not several:
        is_stored = which
    slots = jax.tree.map(jnp.ravel, (pending.tree, pending, node, is_new, is_stored))

    # Read before the loop, since a read of this table inside it would make a CPU copy the table.
    actions = _action(tables, slots[0], slots[1])

    def store(forest: Forest, leaf: Any) -> Forest:
        (t, slot, node, is_new, on), action, arrival, evaluation = leaf
        tables, parent = forest.tables, jnp.maximum(slot.parent, 0)
        above = read(tables.facts, tables.row(t, parent))
        facts = Facts(
            reward=arrival.reward,
            discount=arrival.discount,
            marks=marks_of(arrival.flags | evaluation.flags, above.player, arrival.player),
            parent=slot.parent,
            action=action,
            estimate=own_value(evaluation.value, arrival.player),
            depth=None if above.depth is None else jnp.where(slot.parent < 0, 0, above.depth + 1),
        )
        fields = dict(facts=facts, prior=evaluation.prior, action_id=evaluation.action_id)
        fields |= {} if arrival.state is None else {"state": arrival.state}
        old = {name: getattr(tables, name) for name in fields}
        tables = tables.replace(**write(old, (tables.row(t, node),), fields, on))
        forest = forest._replace(tables=_link(tables, t, slot, node, is_new))
        return schedule.add_nodes(forest, t, node, parent, is_new)

    if not fits_in_kernel(arrival.state):
        rows = tables.row(pending.tree, node).ravel()
        tables = tables.replace(
            state=write(tables.state, (rows,), arrival.state, is_stored.ravel())
        )
        arrival = arrival._replace(state=None)
    forest = forest._replace(tables=tables.replace(size=sizes[:, -1]))
    forest = for_each_row(store, forest, (slots, actions, arrival, evaluation))

    value: Any = evaluation.value.reshape(*which.shape, -1)
    update: Any = BackUp(selector)
    if selector.proves:
        update, value = BackUpWithProofs(update), Return.of_leaf(value)
    forest = _update_paths(schedule, forest, jnp.where(which, node, -1), update, value)
    return forest, pending.without(which)
