"""A search for selection functions that may read any part of a tree, or draw from their keys.

No choice can be kept from one simulation to the next, so this walks all trees in step, on mctx's
own fields. Keys are split as mctx splits them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.models.learned import Model, Step
from jaxmcts.muzero.interface import LoopFn
from jaxmcts.muzero.one_node import Selection, TreeData, checked_action
from jaxmcts.muzero.search_tree import Tree, status_of, with_fields
from jaxmcts.shapes import Array, Int, Key
from jaxmcts.tree import NON_FINITE, has
from jaxmcts.xla.indexing import read, write
from jaxmcts.xla.transforms import anywhere, loop, vary


def split_for_simulation(key: Key[Array, ""]) -> tuple[Array, Array, Array]:
    """The key for later simulations, and this one's for selection and for the model."""
    later, for_selection, for_model = jax.random.split(key, 3)
    return later, for_selection, for_model


def _descend(
    selection: Selection, model: Model, tree: Tree, settings: Any, key: Array, max_depth: int
) -> tuple[Int[Array, "B"], Int[Array, "B"]]:
    """The node and the action at which each tree's simulation ends."""
    t = lax.iota(jnp.int32, len(tree.node_visits))

    def choose(key: Array, tree: Tree, settings: Any, node: Array, *depth: Array) -> Any:
        key, own = jax.random.split(key)
        function = selection.below if depth else selection.at_root
        return key, checked_action(
            function(model.as_given(own), tree, node, *depth, **settings), tree
        )

    def goes_on(node: Array, action: Array, depth: Array) -> Array:
        return (read(tree.children_index, t, node, action) != Tree.UNVISITED) & (depth < max_depth)

    def step(walk: Any) -> Any:
        going, keys, parent, action, depth = walk
        node = jnp.where(going, read(tree.children_index, t, parent, action), parent)
        keys, chosen = jax.vmap(choose, (0, 0, 0, 0, None))(keys, tree, settings, node, depth)
        action = jnp.where(going, chosen, action)
        return going & goes_on(node, action, depth + 1), keys, node, action, depth + 1

    root, depth = jnp.zeros_like(t), jnp.int32(1)
    keys, action = jax.vmap(choose)(jax.random.split(key, len(t)), tree, settings, root)
    start = goes_on(root, action, depth), keys, root, action, depth
    _, _, parent, action, _ = loop(lambda walk: anywhere(walk[0]), step, start, tree)
    return parent, action


def _set(tree: Tree, index: tuple[Array, ...], **values: Any) -> Tree:
    return with_fields(tree, **write({name: getattr(tree, name) for name in values}, index, values))


def _with_nodes(tree: Tree, node: Int[Array, "B"], step: Step) -> Tree:
    """Stores the model's answers. A node at the depth limit loses its earlier one."""
    t = lax.iota(jnp.int32, len(node))
    return _set(
        tree,
        (t, node),
        children_prior_logits=step.logits,
        raw_values=step.value,
        node_values=step.value,
        node_visits=read(tree.node_visits, t, node) + 1,
        embeddings=step.embedding,
    )


def _back_up(tree: Tree, leaf: Int[Array, "B"], value: Array) -> Tree:
    """Adds a return to each ancestor's mean. The loop carries only the fields that it changes."""
    t = lax.iota(jnp.int32, len(leaf))

    def step(walk: Any) -> Any:
        node, returned, own_value, own_visits, (values, visits, edge_values, edge_visits) = walk
        on = node != Tree.ROOT_INDEX
        parent, action = where_rows(
            on, read((tree.parents, tree.action_from_parent), t, node), (0, 0)
        )
        reward, discount = read((tree.children_rewards, tree.children_discounts), t, parent, action)
        returned, (mean, count) = reward + discount * returned, read((values, visits), t, parent)
        mean = (mean * count.astype(jnp.float32) + returned) / (count + 1).astype(jnp.float32)
        nodes = write((values, visits), (t, parent), (mean, count + 1), on)
        edges = write((edge_values, edge_visits), (t, parent, action), (own_value, own_visits), on)
        return parent, returned, mean, count + 1, (*nodes, *edges)

    names = "node_values", "node_visits", "children_values", "children_visits"
    tables = tuple(getattr(tree, name) for name in names)
    start = leaf, value, value, read(tree.node_visits, t, leaf), tables
    tables = loop(lambda walk: anywhere(walk[0] != Tree.ROOT_INDEX), step, start, tree)[-1]
    return with_fields(tree, **dict(zip(names, tables)))


def _blank(roots: Step, data: TreeData, nodes: int) -> Tree:
    def table(row: Array, fill: int = 0) -> Array:
        return jnp.full_like(row, fill, shape=(len(row), nodes, *row.shape[1:]))

    numbers, counts = table(roots.value), table(roots.flags)
    by_edge, counts_by_edge = table(roots.logits), table(roots.logits.astype(jnp.int32))
    return Tree(
        node_visits=counts,
        raw_values=numbers,
        node_values=numbers,
        parents=counts + Tree.NO_PARENT,
        action_from_parent=counts + Tree.NO_PARENT,
        children_index=counts_by_edge + Tree.UNVISITED,
        children_prior_logits=by_edge,
        children_visits=counts_by_edge,
        children_rewards=by_edge,
        children_discounts=by_edge,
        children_values=by_edge,
        embeddings=jax.tree.map(table, roots.embedding),
        root_invalid_actions=data.invalid_actions,
        extra_data=data.extra_data,
    )


def search_whole_trees(
    model: Model,
    roots: Step,
    selection: Selection,
    data: TreeData,
    key: Key[Array, ""],
    num_simulations: int,
    max_depth: int,
    loop_fn: LoopFn,
) -> Tree:
    """Simulation `i` makes node `i + 1`, unless it ends at the depth limit."""
    t = lax.iota(jnp.int32, len(roots.value))

    def simulate(number: Array, carry: Any) -> Any:
        key, tree, faulty = carry
        key, for_selection, for_model = split_for_simulation(key)
        parent, action = _descend(selection, model, tree, data.settings, for_selection, max_depth)
        known = read(tree.children_index, t, parent, action)
        leaf = jnp.where(known == Tree.UNVISITED, jnp.int32(number) + 1, known)
        step = lax.stop_gradient(model.step(read(tree.embeddings, t, parent), action, for_model))
        tree = _set(
            _with_nodes(tree, leaf, step), (t, leaf), parents=parent, action_from_parent=action
        )
        edge = dict(children_rewards=step.reward, children_discounts=step.discount)
        tree = _set(tree, (t, parent, action), children_index=leaf, **edge)
        faulty |= has(step.flags, NON_FINITE)
        return vary((key, _back_up(tree, leaf, step.value), faulty), carry)

    tree = _with_nodes(_blank(roots, data, num_simulations + 1), jnp.zeros_like(t), roots)
    start = vary((key, tree, has(roots.flags, NON_FINITE)), model.params)
    _, tree, faulty = loop_fn(0, num_simulations, simulate, start)
    return with_fields(tree, status=status_of(data.invalid_actions, faulty))
