"""The tree engine: select a leaf, expand it, back its value up.

PUCT, Gumbel search, the pool and the learned-model policies differ only in their `Rule`. A leaf
waits in a slot between selection and backup, and becomes a node only at backup, so cancelling
it leaves the tree exactly as it was.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.rule import Rule, choose, for_selection, node_at
from jaxmcts.shapes import Array, Bool, Float, Int, Key, UInt
from jaxmcts.tree import (
    TERMINAL,
    Arrival,
    Evaluation,
    Tree,
    action_of,
    evaluated_fields,
    has,
    of_children,
    put,
)
from jaxmcts.xla import loops as lanes
from jaxmcts.xla.kernel import LARGEST_ARRAY
from jaxmcts.xla.loops import On, add, keep, read, write
from jaxmcts.xla.reductions import mix_bits, own_value
from jaxmcts.xla.transforms import fold_vmap, loop, vary

FREE, ROOT = -2, -1
"""`Pending.parent` of an empty slot, and of a slot that holds the root itself."""


class Pending(NamedTuple):
    """The leaves that have been selected and not yet backed up, in `S` slots a tree."""

    parent: Int[Array, "T S"]
    edge: Int[Array, "T S"]
    node: Int[Array, "T S"]
    """The leaf's node if it has one already, else 0."""
    paths: Int[Array, "T N"] | None
    """Pending paths through each node; negated while nothing below it is left to select.

    None with one slot, where no selection ever meets a pending path.
    """

    @property
    def taken(self) -> Bool[Array, "T S"]:
        """Which slots hold a leaf."""
        return self.parent != FREE


def no_pending(tree: Tree, slots: int) -> Pending:
    """Empty slots."""
    free = jnp.full_like(tree.visits, FREE, shape=(len(tree.size), slots))
    paths = jnp.zeros_like(tree.visits) if slots > 1 else None
    return Pending(free, jnp.zeros_like(free), jnp.zeros_like(free), paths)


def _for_each_slot(step: Callable[..., Any], carry: Any, shape: tuple[int, ...]) -> Any:
    """Runs `step(carry, t, slot)` over the trees, and over each tree's slots in order."""
    trees, slots = shape

    def for_tree(carry: Any, t: Array, _: On) -> Any:
        first = jnp.zeros_like(t)
        if slots == 1:
            return step(carry, t, first)
        body = lambda c: (c[0] + 1, step(c[1], t, first + c[0]))  # noqa: E731
        return loop(lambda c: c[0] < slots, body, (jnp.int32(0), carry))[1]

    return lanes.for_each(0, trees, for_tree, carry, width=trees)


def _count_along_slots(flags: Bool[Array, "T S"]) -> Int[Array, "T S"]:
    counts = flags.astype(jnp.int32)
    return counts if flags.shape[1] == 1 else lax.cumsum(counts, 1)


def _count_path(
    paths: Array, tree: Tree, t: Array, parent: Array, node: Array, on: On, change: int
) -> Array:
    """Changes the pending count of every node on a slot's path, and opens those nodes again."""

    def step(paths: Array, node: Array, on: On) -> tuple[Array, Array]:
        at = (t, jnp.maximum(node, 0))
        return write(paths, at, abs(read(paths, *at)) + change, on), read(tree.parent, *at)

    last = keep(on, jnp.where(node > 0, node, jnp.maximum(parent, 0)), -1)
    return lanes.repeat(lambda node: node >= 0, step, paths, last)[0]


def _choose(
    tree: Tree, paths: Array | None, rule: Rule, seeds: Array, t: Array, index: Array, chance: bool
) -> tuple[Array, On]:
    """The edge to take from a node, and whether any edge was open."""
    node = for_selection(node_at(tree, t, index), tree, seeds, t, index, chance)
    edges, is_open = node.edges, node.edges.legal
    if paths is None:
        return choose(rule, node, is_open)[0], True
    below = of_children(paths, t, edges.child)
    through = abs(read(paths, t, index))[..., None]
    node = node._replace(pending=(through.astype(jnp.float32), below.astype(jnp.float32)))
    return choose(rule, node, is_open & (edges.child >= 0) & (below >= 0))


class _Descent(NamedTuple):
    node: Int[Array, "*lane"]
    edge: Int[Array, "*lane"]
    below: Int[Array, "*lane"]
    depth: Int[Array, "*lane"]
    going: Bool[Array, "*lane"]


def select(
    tree: Tree,
    pending: Pending,
    rule: Rule,
    seeds: UInt[Array, "T"],
    quota: Int[Array, "T"],
    *,
    chance: bool,
    max_depth: int | None = None,
) -> tuple[Tree, Pending]:
    """Fills up to `quota` free slots of each tree with leaves.

    A leaf is an unevaluated root, an edge with no node yet, or an edge to a node that cannot be
    entered: a terminal one, or one at `max_depth`. The caller's quota must leave room for the new
    nodes. `chance` says whether the trees can hold chance nodes.
    """

    def batched(batch: Any) -> tuple[Array, Pending]:
        tree, pending, rule, seeds, wanted = batch

        def fill(carry: Any, t: Array, slot: Array) -> Any:
            child, pending = carry
            view, own_rule = tree._replace(child=child), read(rule, t)

            def descend(paths: Array | None, start: _Descent) -> _Descent:
                def step(_: None, at: _Descent, on: On) -> tuple[None, _Descent]:
                    node = jnp.maximum(at.node, 0)
                    edge, found = _choose(view, paths, own_rule, seeds, t, node, chance)
                    below = jnp.maximum(read(child, t, node, edge).astype(jnp.int32), 0)
                    enter = found & (below > 0) & ~has(read(tree.flags, t, below), TERMINAL)
                    if max_depth is not None:
                        enter &= at.depth + 1 < max_depth
                    node, edge = jnp.where(enter, below, node), keep(found, edge, -1)
                    return None, _Descent(node, edge, below, at.depth + 1, enter)

                return lanes.repeat(lambda at: at.going, step, None, start)[1]

            def descend_or_close(paths: Array, start: _Descent, on: On) -> tuple[Array, _Descent]:
                """Where all below a node is pending, closes it, to start again from its parent."""
                end = descend(paths, start)
                stuck, at = end.edge < 0, (t, jnp.maximum(end.node, 0))
                paths = write(paths, at, -abs(read(paths, *at)), stuck & on)
                above = jnp.where(end.node == 0, FREE, read(tree.parent, *at))
                return paths, keep(
                    stuck, _Descent(above, zero, zero, end.depth - 2, above >= 0), end
                )

            zero, on = jnp.zeros_like(t), read(wanted, t, slot)
            grown = read(tree.visits, t, zero) > 0
            first = jnp.where(on, jnp.where(grown, zero, ROOT), FREE)
            start = _Descent(first, zero, zero, zero, on & grown)
            if pending.paths is None:
                paths, end = None, descend(None, start)
            else:
                paths, end = lanes.repeat(
                    lambda at: at.going, descend_or_close, pending.paths, start
                )
            found = end.node != FREE
            if paths is not None:
                paths = _count_path(paths, tree, t, end.node, end.below, found, 1)
                edge = (t, jnp.maximum(end.node, 0), end.edge)
                child = write(child, edge, -1, (end.node >= 0) & (end.below == 0))
            return child, Pending._make([*write(pending[:3], (t, slot), end[:3], found), paths])

        return _for_each_slot(fill, vary((tree.child, pending), batch), wanted.shape)

    free = ~pending.taken
    # An unevaluated root yields one leaf, itself.
    quota = jnp.where(
        tree.visits[:, 0] > 0, quota, jnp.minimum(quota, free.all(-1).astype("int32"))
    )
    wanted = free & (_count_along_slots(free) <= quota[:, None])
    child, pending = fold_vmap(batched, (tree._replace(state=None), pending, rule, seeds, wanted))
    return tree if pending.paths is None else tree._replace(child=child), pending


def slot_steps(tree: Tree, pending: Pending) -> tuple[Any, Int[Array, "TS"]]:
    """The state and action that lead to each slot's leaf. Action -1 stays at the root."""
    t = lax.broadcasted_iota("int32", pending.parent.shape, 0).ravel()
    parent, edge = pending.parent.ravel(), pending.edge.ravel()
    node = jnp.maximum(parent, 0)
    # XLA would read a lone row again inside each of its users, and so copy the tables.
    twice = (x.repeat(2) if len(x) == 1 else x for x in (t, node, edge))
    t, node, edge = twice
    state, action = read(tree.state, t, node), action_of(tree, t, node, edge)
    state, action = jax.tree.map(lambda x: x[: len(parent)], (state, action))
    return state, jnp.where(parent >= 0, action, -1)


def slot_keys(keys: Key[Array, "T"], tree: Tree, slots: int) -> Key[Array, "TS"]:
    """A key for each slot, which depends only on the tree's own key and progress."""
    fold = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
    return fold(keys, tree.visits[:, :1] * slots + lax.iota("int32", slots)[None]).ravel()


def _release(
    finish: Callable[[Tree, Array, On, Any], Tree],
    tree: Tree,
    pending: Pending,
    which: Bool[Array, "T S"],
    nodes: Int[Array, "T S"],
    rows: Any = None,
) -> tuple[Tree, Pending]:
    """Frees these taken slots and their virtual loss.

    Each one's edge is pointed at its entry in `nodes`, and `finish(tree, t, on, row)` is called.
    """

    def batched(batch: Any) -> tuple[Tree, Array | None]:
        tree, pending, which, nodes, rows = batch

        def release(carry: Any, t: Array, slot: Array, on: On) -> Any:
            tree, paths = carry
            parent, edge, known, node = read((*pending[:3], nodes), t, slot)
            # The root's slot writes 0 to the root's first edge, which holds 0.
            child = write(tree.child, (t, jnp.maximum(parent, 0), edge), node, on)
            tree = finish(tree._replace(child=child), t, on, read(rows, t, slot))
            if paths is not None:
                paths = _count_path(paths, tree, t, parent, known, on, -1)
            return tree, paths

        def step(carry: Any, t: Array, slot: Array) -> Any:
            return lanes.when(read(which, t, slot), lambda c, on: release(c, t, slot, on), carry)

        return _for_each_slot(step, vary((tree, pending.paths), batch), which.shape)

    tree, paths = fold_vmap(batched, (tree, pending, which, nodes, rows))
    return tree, pending._replace(parent=jnp.where(which, FREE, pending.parent), paths=paths)


def cancel(tree: Tree, pending: Pending, which: Bool[Array, "T S"]) -> tuple[Tree, Pending]:
    """Drops the leaves in these slots. Free slots are ignored."""
    return _release(lambda tree, *_: tree, tree, pending, which & pending.taken, pending.node)


def _add_returns(tree: Tree, t: Array, leaf: Array, value: Float[Array, "*lane V"]) -> Tree:
    """Counts a visit, and adds its return, at every node from `leaf` to the root. -1 is no leaf."""

    def step(sums: Any, lane: Any, on: On) -> tuple[Any, Any]:
        node, value = lane
        at = (t, jnp.maximum(node, 0))
        parent = read(tree.parent, *at)
        gain = read(tree.reward, *at) + read(tree.discount, *at)[..., None] * value
        amounts = (
            1,
            own_value(value, read(tree.player, *at)),
            own_value(gain, read(tree.player, t, jnp.maximum(parent, 0))),
        )
        return tuple(add(table, at, x, on) for table, x in zip(sums, amounts)), (parent, gain)

    sums = (tree.visits, tree.value_sum, tree.return_sum)
    sums, _ = lanes.repeat(lambda lane: lane[0] >= 0, step, sums, (leaf, value))
    return tree._replace(visits=sums[0], value_sum=sums[1], return_sum=sums[2])


def back_up(
    tree: Tree, pending: Pending, which: Bool[Array, "T S"], nodes: tuple[Arrival, Evaluation]
) -> tuple[Tree, Pending]:
    """Stores the leaves in these slots and backs their values up. Free slots are ignored.

    `nodes` has one row for every slot, tree by tree.
    """

    def store(tree: Tree, t: Array, on: On, row: Any) -> Tree:
        node, fields, value = row
        return _add_returns(put(tree, t, node, on, **fields), t, keep(on, node, -1), value)

    which &= pending.taken
    new = which & (pending.parent >= 0) & (pending.node == 0)
    sizes = tree.size[:, None] + _count_along_slots(new)
    places = jnp.where(new, sizes - 1, pending.node)
    arrival, evaluation = nodes
    fields = arrival._asdict() | evaluated_fields(evaluation, arrival.player, arrival.flags)
    fields |= {"parent": pending.parent.ravel(), "action": slot_steps(tree, pending)[1]}
    rows = (places.ravel(), fields, evaluation.value)
    rows = jax.tree.map(lambda x: x.reshape(*which.shape, *x.shape[1:]), rows)
    tree = tree._replace(size=sizes[:, -1])
    if all(x.size <= LARGEST_ARRAY * which.size for x in jax.tree.leaves(arrival.state)):
        return _release(store, tree, pending, which, places, rows)

    # Large states stay out of the loop over trees, which is fast only on small arrays.
    states, new_states = tree.state, rows[1].pop("state")
    tree, pending = _release(store, tree._replace(state=None), pending, which, places, rows)
    at = lax.broadcasted_iota("int32", which.shape, 0), places
    return tree._replace(state=write(states, at, new_states, which)), pending


def room(tree: Tree, limit: Any) -> Int[Array, "T"]:
    """How many more leaves fit in `limit` nodes. An unevaluated root has its place already."""
    return limit - tree.size + (tree.visits[:, 0] == 0).astype(jnp.int32)


def seeds_of(keys: Key[Array, "T"]) -> UInt[Array, "T"]:
    """The seeds of hashed draws."""
    words = jax.random.key_data(keys)
    return mix_bits(mix_bits(words[:, 0], 0), words[:, -1])
