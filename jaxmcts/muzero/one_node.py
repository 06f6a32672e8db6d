"""Runs mctx's selection functions on the engine, if they read only the node that they are given.

Such a function's choice changes only when a simulation passes its node, which every schedule
relies on. To find out, it is traced on a tree whose fields allow nothing but `field[node_index]`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmcts.hashing import mix_bits
from jaxmcts.muzero.search_tree import Tree
from jaxmcts.pytrees import with_explicit_closure
from jaxmcts.shapes import Array, Int, UInt
from jaxmcts.xla.indexing import read, read_children
from jaxmcts.xla.reductions import with_joint_reductions
from jaxmcts.xla.tables import Tables


class Selection(NamedTuple):
    """A search's selection functions. Each also gets one tree's settings, as keywords."""

    at_root: Callable[..., Array]
    """`(key, tree, node_index) -> action`."""
    below: Callable[..., Array]
    """`(key, tree, node_index, depth) -> action`."""


class TreeData(NamedTuple):
    """What belongs to each tree as a whole."""

    invalid_actions: Array
    extra_data: Any
    settings: dict[str, Array]


class NodeView:
    """Stands for a field of a tree, of which only one node's row may be read."""

    def __init__(self, row: Array, index: Array, size: int, is_root: bool, seed: Array) -> None:
        self._row, self._index, self._is_root, self.seed = row, index, is_root, seed
        self.shape, self.dtype, self.ndim = (size, *row.shape), row.dtype, row.ndim + 1

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is self._index or (self._is_root and type(first) is int and first == 0):
            return self._row[tuple(rest)]
        if first is Ellipsis and len(rest) < self.ndim:
            return NodeView(self._row[index], self._index, self.shape[0], self._is_root, self.seed)
        self._refuse()

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("the function reads more than one node")

    # Python would answer these without an error. Every other operation fails by itself.
    __eq__ = __ne__ = __bool__ = __iter__ = __array__ = _refuse
    __hash__ = object.__hash__


class _Row(NamedTuple):
    """One node."""

    fields: dict[str, Any]
    node: Int[Array, ""]
    depth: Int[Array, ""]
    seed: UInt[Array, ""]


def _rows(tables: Tables, t: Array, node: Array, seeds: Array) -> _Row:
    """These nodes' rows of mctx's fields. The engine's state is the embedding and the logits."""
    tables_of_rows = tables.state, tables.child, tables.totals, tables.facts
    (embedding, logits), child, totals, facts = read(tables_of_rows, tables.row(t, node))
    child = child.astype(jnp.int32)
    below, entered = read_children((tables.totals, tables.facts), tables.row(t), child)
    value, values = (
        x.value_sum / jnp.maximum(x.visits, 1).astype("float32") for x in (totals, below)
    )
    fields = dict(
        node_visits=totals.visits,
        raw_values=facts.estimate,
        node_values=value,
        parents=facts.parent,
        action_from_parent=facts.action,
        children_index=jnp.where(child > 0, child, Tree.UNVISITED),
        children_prior_logits=logits,
        children_visits=below.visits,
        children_rewards=entered.reward[..., 0],
        children_discounts=entered.discount,
        children_values=values,
        embeddings=embedding,
    )
    return _Row(fields, node, facts.depth, mix_bits(read(seeds, t), node))


def checked_action(action: Any, tree: Tree) -> Int[Array, ""]:
    """A selection function's result, kept within the tree's edges."""
    if jnp.shape(action) != ():
        raise ValueError(f"a selection function must return one action, not {jnp.shape(action)}")
    return jnp.clip(jnp.asarray(action).astype(jnp.int32), 0, tree.num_actions - 1)


def _select(
    selection: Selection, size: int, is_root: bool, key: Any, data: TreeData, row: _Row
) -> Any:
    fields = jax.tree.map(lambda x: NodeView(x, row.node, size, is_root, row.seed), row.fields)
    tree = Tree(**fields, root_invalid_actions=data.invalid_actions, extra_data=data.extra_data)
    if is_root:
        return checked_action(selection.at_root(key, tree, row.node, **data.settings), tree)
    return checked_action(selection.below(key, tree, row.node, row.depth, **data.settings), tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FunctionSelector:
    """The engine's `Selector`, for functions that read one node. Arrays lead with the tree axis."""

    functions: dict[bool, Any]
    """`(data, row) -> action`, by whether the node is a root."""
    data: TreeData
    seeds: UInt[Array, "B"]

    rule = max_depth = root_width = None
    chance = proves = is_ordered = renews_leaves = False
    has_root_rule = True

    @classmethod
    def of(
        cls, selection: Selection, tables: Tables, data: TreeData, seeds: Array, key: Array
    ) -> "FunctionSelector | None":
        """None if a function reads another node, or its key, which must then be mctx's own."""
        zero, functions = jnp.int32(0), {}
        example = read(data, zero), _rows(tables, zero, zero, seeds)
        for is_root in (True, False):
            select = functools.partial(_select, selection, tables.capacity, is_root)
            try:
                jaxpr = jax.make_jaxpr(select)(key, *example).jaxpr
            except Exception:  # A real fault is raised again, when the whole tree is passed.
                return None
            if dce_jaxpr(jaxpr, [True])[1][0]:
                return None
            functions[is_root] = with_explicit_closure(functools.partial(select, key), *example)
        return cls(jax.tree.map(lambda x: lax.broadcast(x, seeds.shape), functions), data, seeds)

    def choose(
        self, tables: Tables, t: Array, node: Array, is_root: bool | None = None, edges: None = None
    ) -> Int[Array, "..."]:
        """The edge that the next simulation takes from each node."""

        def one(functions: dict[bool, Any], data: TreeData, row: _Row) -> Array:
            if is_root is not None:
                return functions[is_root](data, row)
            return jnp.where(row.node == 0, functions[True](data, row), functions[False](data, row))

        for _ in range(node.ndim):
            one = jax.vmap(one)
        own = read((self.functions, self.data), t)
        return with_joint_reductions(one)(*own, _rows(tables, t, node, self.seeds))
