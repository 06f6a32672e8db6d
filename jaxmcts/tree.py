"""The fixed-capacity tree that every search fills."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array, Bool, Float, Int

# The bits of `Tree.flags`.
TERMINAL, CHANCE, TRUNCATED, NON_FINITE, PROVEN, BY_PRIOR = 1, 2, 4, 8, 16, 32

NO_EDGE = -1.0
"""The prior of a row that holds no legal action."""

MAX_NODES = 2**31 - 2**20
"""Nodes in a batch of trees, which int32 must index with room for padding."""


class Tree(NamedTuple):
    """Search trees of up to `N` nodes, with `K` edges a node. Node 0 is the root.

    A child always comes after its parent. An edge's statistics stand in the node that it leads to.
    `V` is 1 with one player or two zero-sum ones, and the value is player 0's. Else it is `P`.
    """

    state: Any
    """The position, with leading axes `... N`."""
    reward: Float[Array, "... N V"]
    """Paid on entering the node."""
    discount: Float[Array, "... N"]
    """Multiplies the node's value in its parent's return."""
    player: Int[Array, "... N"]
    """The mover."""
    flags: Int[Array, "... N"]
    """1 terminal, 2 chance, 4 truncated, 8 non-finite evaluator output, 16 proven value.

    32, at the root: the tree's visits follow the prior alone, as in one round of RMCTS.
    """
    parent: Int[Array, "... N"]
    """-1 at the root."""
    action: Int[Array, "... N"]
    """The id of the action or outcome that leads here from the parent."""
    visits: Int[Array, "... N"]
    """Simulations that reached the node, its own evaluation included.

    They go on to its children, unless they find it proven or at the depth limit.
    """
    estimate: Float[Array, "... N"]
    """The evaluator's value, for the node's mover."""
    value_sum: Float[Array, "... N"]
    """`visits` times the return still to come, for the node's mover."""
    return_sum: Float[Array, "... N"]
    """`visits` times the return of the edge that leads here, for the parent's mover."""
    prior: Float[Array, "... N K"]
    """The prior, without noise. -1 on rows that hold no legal action."""
    child: Int[Array, "... N K"]
    """The node that each edge leads to. 0 if there is none yet, and -1 while it is pending."""
    action_id: Int[Array, "... N K"] | None
    """Each edge's action id. None when nothing is compacted, and edge `a` is action `a`."""
    size: Int[Array, "..."]
    """Nodes in use."""
    squares: Float[Array, "... N"]
    """The summed squared deviations of the returns in `value_sum`, or 0 if they were not kept."""
    mean_return: Float[Array, "... N V"]
    """The return of the edge that leads here, for every player. Exact where the value is proven."""
    rounding: Float[Array, "... N 2"]
    """What rounding has left out of `value_sum` and of `return_sum`, to be made up for later."""
    memory: Any = None
    """With leading axes `... N`, what the rule has remembered of the edge that leads here."""

    @property
    def capacity(self) -> int:
        """`N`."""
        return self.visits.shape[-1]


class Arrival(NamedTuple):
    """What a step says of the nodes that it leads to. The fields are the tree's."""

    state: Any
    reward: Float[Array, "L V"]
    discount: Float[Array, "L"]
    player: Int[Array, "L"]
    flags: Int[Array, "L"]


class Evaluation(NamedTuple):
    """What the evaluator says of nodes."""

    prior: Float[Array, "L K"]
    action_id: Int[Array, "L K"] | None
    value: Float[Array, "L V"]
    flags: Int[Array, "L"]


class Edges(NamedTuple):
    """The edges of a node, with their statistics."""

    child: Int[Array, "... K"]
    prior: Float[Array, "... K"]
    visits: Int[Array, "... K"]
    return_sum: Float[Array, "... K"]
    is_exact: Bool[Array, "... K"]
    """Whether the edge's return is known for sure: its child is terminal or proven."""
    is_terminal: Bool[Array, "... K"]

    @property
    def legal(self) -> Bool[Array, "... K"]:
        """Which rows hold an action."""
        return self.prior >= 0

    @property
    def q_value(self) -> Float[Array, "... K"]:
        """Mean returns for the node's mover, and 0 where there is no visit."""
        return self.return_sum / jnp.maximum(self.visits, 1).astype(jnp.float32)


def has(flags: Array, bits: int) -> Bool[Array, "..."]:
    """Whether any of `bits` is set."""
    return flags & bits != 0


def own_value(values: Float[Array, "... V"], player: Int[Array, "..."]) -> Float[Array, "..."]:
    """A player's part of a value: `V` is 1 for player 0's side of a zero-sum game, else `P`."""
    if values.shape[-1] == 1:
        return jnp.where(player == 0, values[..., 0], -values[..., 0])
    seats = jax.lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1)
    return jnp.where(seats == player[..., None], values, 0).sum(-1)


def _child_dtype(trees: int, capacity: int) -> type:
    if max(trees, 1) * capacity > MAX_NODES:
        raise ValueError(
            f"{trees} trees of {capacity} nodes pass the int32 index range of {MAX_NODES} nodes:"
            " search fewer roots at a time, or with fewer simulations"
        )
    return np.int16 if capacity <= 2**15 else np.int32


def init_tree(roots: Arrival, capacity: int, width: int, compact: bool) -> Tree:
    """Trees that hold only their roots, not yet evaluated."""
    trees = len(roots.flags)
    nodes, edges = (trees, capacity), (trees, capacity, width)
    child = jnp.zeros(edges, _child_dtype(trees, capacity))

    def first(row: Array) -> Array:
        table = jnp.zeros_like(row, shape=(*nodes, *row.shape[1:]))
        return jax.lax.dynamic_update_slice_in_dim(table, row[:, None], 0, axis=1)

    counts, sums = jnp.zeros(nodes, jnp.int32), jnp.zeros(nodes, jnp.float32)
    return Tree(
        **jax.tree.map(first, roots)._asdict(),
        parent=counts - 1,
        action=counts - 1,
        visits=counts,
        estimate=sums,
        value_sum=sums,
        return_sum=sums,
        prior=jnp.full(edges, NO_EDGE, jnp.float32),
        child=child,
        action_id=jnp.full(edges, -1, jnp.int32) if compact else None,
        size=jnp.ones(trees, jnp.int32),
        squares=sums,
        mean_return=jnp.zeros((*nodes, roots.reward.shape[-1]), jnp.float32),
        rounding=jnp.zeros((*nodes, 2), jnp.float32),
    )


def blank_nodes(tree: Tree, capacity: int) -> Tree:
    """Trees like these, with `capacity` unused nodes each."""
    roots = Arrival(*(getattr(tree, name) for name in Arrival._fields))
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x[:, 0]), roots)
    blank = init_tree(zeros, capacity, tree.prior.shape[-1], tree.action_id is not None)
    return with_memory(blank, jax.tree.map(lambda x: x[0, 0], tree.memory))


def with_memory(tree: Tree, like: Any) -> Tree:
    """The trees with empty tables for a rule's memory, given one edge's."""
    tables = jax.tree.map(lambda x: jnp.zeros((*tree.visits.shape, *x.shape), x.dtype), like)
    return tree._replace(memory=tables)


def resize(tree: Tree, capacity: int) -> Tree:
    """The same `T` trees with room for `capacity` nodes, which is no fewer than they had."""
    if capacity < tree.capacity:
        raise ValueError(f"capacity {capacity} is below the tree's own, {tree.capacity}")
    if capacity == tree.capacity:
        return tree

    def fill(blank: Array, old: Array) -> Array:
        if old.ndim == 1:  # The sizes.
            return old
        return jnp.concatenate([old.astype(blank.dtype), blank[:, tree.capacity :]], 1)

    return jax.tree.map(fill, blank_nodes(tree, capacity), tree)


def at_node(table: Array, node: Int[Array, "..."]) -> Array:
    """One node's entry of a field, in each tree of any batch shape."""
    index = jnp.expand_dims(node, range(node.ndim, table.ndim))
    return jnp.take_along_axis(table, index, node.ndim, mode="clip").squeeze(node.ndim)


def of_children(table: Array, child: Int[Array, "... *N K"]) -> Array:
    """A field `[... N]` for each edge's child, and 0 where there is none."""
    count = child.size // max(table[..., 0].size, 1)
    values = jnp.take_along_axis(table, child.reshape(*table.shape[:-1], count), -1, mode="clip")
    return jnp.where(child > 0, values.reshape(child.shape), 0)


def edges_at(tree: Tree, node: Int[Array, "..."] | None = None) -> Edges:
    """The edges of one node in each tree of any batch shape. None is the root."""
    child, prior = (
        table[..., 0, :] if node is None else at_node(table, node)
        for table in (tree.child, tree.prior)
    )
    child = child.astype(jnp.int32)
    visits, total, flags = (
        of_children(x, child) for x in (tree.visits, tree.return_sum, tree.flags)
    )
    return Edges(child, prior, visits, total, has(flags, TERMINAL | PROVEN), has(flags, TERMINAL))


def depths(parent: Int[Array, "T N"]) -> Int[Array, "T N"]:
    """The edges between each node and its root, found by pointer doubling."""
    above, depth = jnp.maximum(parent, 0), (parent >= 0).astype(jnp.int32)
    for _ in range((parent.shape[1] - 1).bit_length()):
        further, more = (jnp.take_along_axis(x, above, 1, mode="clip") for x in (above, depth))
        above, depth = further, depth + more
    return depth


def action_at(tree: Tree, node: Int[Array, "..."], edge: Int[Array, "..."]) -> Int[Array, "..."]:
    """The action id of one edge in each tree."""
    return edge if tree.action_id is None else at_node(at_node(tree.action_id, node), edge)
