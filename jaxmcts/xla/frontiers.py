"""An accelerator's schedule: a simulation with no inner loop.

A GPU waits for the host at every test of a loop whose length depends on data, so walking a tree
level by level costs more than the network. Here each node stores two things instead:

- Its *ancestors*, so that one gather gives a whole path.
- Its *frontier*: the node and the edge at which a descent from it would end. The next leaf is the
  root's frontier.

All nodes of a path are updated and scored again at once. Each then either chooses its child on the
path, and has that child's frontier, or leaves the path. It leaves for an untried edge, or for a
subtree that has not changed, and whose stored frontier therefore still holds.

A node lists at most `D` ancestors. A longer path is handled in windows of `D` nodes, in a loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.xla.descent import enterable_child
from jaxmcts.xla.encodings import decoded
from jaxmcts.xla.indexing import On, read, write
from jaxmcts.xla.schedule import Forest, PathUpdate, Selector
from jaxmcts.xla.tables import Tables
from jaxmcts.xla.transforms import loop, vary


class Routes(NamedTuple):
    """The schedule's index, in the smallest integer type that holds it."""

    path: Int[Array, "M 1+D"]
    """The number of nodes from the root to this one, then this node, its parent, and so on.

    Places beyond the root hold 0. A root's length of 0 marks its tree's routes as out of date.
    """
    frontier: Int[Array, "M 2"]

    @classmethod
    def blank(cls, tables: Tables, window: int) -> "Routes":
        """Routes that are out of date, for paths in windows of up to `window` nodes."""
        (rows, width), window = tables.prior.shape, min(window, tables.capacity)
        dtype = np.min_scalar_type(max(tables.capacity, width))
        return cls(jnp.zeros((rows, 1 + window), dtype), jnp.zeros((rows, 2), dtype))

    @property
    def window(self) -> int:
        """`D`."""
        return self.path.shape[-1] - 1

    @property
    def longest(self) -> Int[Array, ""]:
        """The most nodes on any path."""
        return self.path[:, 0].max().astype(jnp.int32)


def _pass_along(step: Callable[[Any, Any], Any], first: Any, levels: Any, shape: Any) -> Any:
    """What reaches each level `[T D]`, if `message = step(message, level)` runs from level 0.

    Each level repeats the steps below it for itself. That is `D` times the arithmetic of a scan,
    and is element-wise, so XLA makes it one kernel. It also rounds as a loop does.
    """
    place, count = lax.broadcasted_iota(np.int32, shape, 1), shape[1] - 1

    def spread(values: Any) -> Any:
        return jax.tree.map(lambda x: jnp.broadcast_to(x[:, None], (*shape, *x.shape[1:])), values)

    def advance(messages: Any, level: Any) -> tuple[Any, None]:
        passed = step(messages, spread(level[1]))
        return vary(where_rows(place > level[0], passed, messages), messages), None

    by_level = jax.tree.map(lambda x: x.swapaxes(0, 1)[:count], levels)
    numbered = np.arange(count, dtype=np.int32), by_level
    return lax.scan(advance, vary(spread(first), levels), numbered, unroll=True)[0]


@dataclasses.dataclass(frozen=True)
class Frontiers:
    """A `Schedule`. Unless `deep`, every path must fit in one window."""

    selector: Selector
    deep: bool

    def _choose(
        self, tables: Tables, t: Array, node: Array, depth: Array
    ) -> tuple[Int[Array, "... 2"], Int[Array, "..."]]:
        """Each node with the edge that it chooses, and the child to enter there, or 0."""
        edge = self.selector.choose(tables, t, node)
        below = enterable_child(tables, t, node, edge)
        if self.selector.max_depth is not None:
            below = jnp.where(depth + 1 < self.selector.max_depth, below, 0)
        return jnp.stack([node, edge], -1), below

    def rebuild(self, forest: Forest, nodes: int) -> Forest:
        """Computes the routes of each tree's first `nodes` nodes, by pointer doubling."""
        tables, routes = forest
        shape = len(tables.size), nodes
        t, node = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        parent = decoded(tables.facts).parent.reshape(-1, tables.capacity)[:, :nodes]

        def at(table: Array, nodes: Array) -> Array:
            return read(table, t, nodes)

        above, depth, path = (
            jnp.maximum(parent, 0),
            (parent >= 0).astype(jnp.int32),
            node[..., None],
        )
        path = path.astype(routes.path.dtype)
        for _ in range((nodes - 1).bit_length()):
            if path.shape[-1] < routes.window:
                path = jnp.concatenate([path, at(path, above)], -1)[..., : routes.window]
            above, depth = at(above, above), depth + at(depth, above)
        path = jnp.pad(path, [(0, 0), (0, 0), (0, routes.window - path.shape[-1])])
        path = jnp.concatenate([(depth[..., None] + 1).astype(path.dtype), path], -1)

        choice, below = self._choose(tables, t, node, depth)
        end = jnp.where(below > 0, below, node)
        for _ in range((nodes - 1).bit_length()):
            end = at(end, end)
        routes = write(routes, (tables.row(t, node),), Routes(path, at(choice, end)))
        return Forest(tables, routes)

    def prepare(self, forest: Forest) -> Forest:
        return forest

    def find_leaf(self, forest: Forest, t: Array, on: On) -> tuple[Forest, Array, Array]:
        frontier = read(forest.index.frontier, forest.tables.row(t)).astype(jnp.int32)
        return forest, frontier[:, 0], frontier[:, 1]

    def add_nodes(self, forest: Forest, t: Array, node: Array, parent: Array, on: On) -> Forest:
        tables, routes = forest
        above = read(routes.path, tables.row(t, parent))
        own = above[:, :1] + 1, node[:, None].astype(above.dtype), above[:, 1:-1]
        path = write(routes.path, (tables.row(t, node),), jnp.concatenate(own, -1), on)
        return Forest(tables, routes._replace(path=path))

    def _update_window(
        self, t: Array, update: PathUpdate, walk: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """Updates up to `D` nodes from `first` upwards, and returns where to go on."""
        first, came_from, message, (tables, routes) = walk
        path = read(routes.path, tables.row(t, jnp.maximum(first, 0))).astype(jnp.int32)
        node = path[:, 1:]
        depth = path[:, :1] - 1 - lax.broadcasted_iota(np.int32, node.shape, 1)
        on: Bool[Array, "T D"] = (first[:, None] >= 0) & (depth >= 0)
        t = jnp.broadcast_to(t[:, None], node.shape)
        row, on_path = tables.row(t, node), jnp.concatenate([came_from[:, None], node[:, :-1]], 1)

        totals, facts = read((tables.totals, tables.facts), row)
        levels = totals, facts, update.siblings(tables, t, node, on_path)
        messages = _pass_along(lambda m, x: update.step(*x, m)[1], message, levels, node.shape)
        totals, messages = update.step(*levels, messages)
        tables = tables.replace(totals=write(tables.totals, (row,), totals, on))

        choice, below = self._choose(tables, t, node, depth)
        stored = read(routes.frontier, tables.row(t, below)).astype(jnp.int32)
        own = where_rows(below > 0, stored, choice)
        # The first node's child has its frontier in the table already, like one off the path.
        place = lax.broadcasted_iota(np.int32, (*node.shape, routes.window), 2)
        leaves_path = ((below == 0) | (below != on_path))[:, None] & (place <= place.swapaxes(1, 2))
        source = jnp.where(leaves_path, place, 0).max(-1)
        frontier = jnp.take_along_axis(own, source[..., None], 1, mode="promise_in_bounds")
        routes = routes._replace(frontier=write(routes.frontier, (row,), frontier, on))

        following = jnp.where(on[:, -1], facts.parent[:, -1], -1)
        message = jax.tree.map(lambda x: x[:, -1], messages)
        return following, node[:, -1], message, Forest(tables, routes)

    def update_path(
        self, forest: Forest, t: Array, node: Array, update: PathUpdate, message: Any
    ) -> Forest:
        def window(walk: tuple[Any, ...]) -> tuple[Any, ...]:
            return self._update_window(t, update, walk)

        start = node, jnp.zeros_like(node), message, forest
        if not self.deep:
            return window(start)[-1]
        return loop(lambda walk: (walk[0] >= 0).any(), window, start)[-1]
