"""An accelerator's schedule: a simulation with no inner loop.

A GPU waits for the host at every test of a loop whose length depends on data, so walking a tree
level by level costs more than the network. Here each node stores two things instead:

- Its *ancestors*, so that one gather gives a whole path.
- Its *frontier*: the node at which a descent from it would end. The next leaf is at the edge that
  the root's frontier chooses.

All nodes of a path are updated and scored again at once. Each then either chooses its child on the
path, and has that child's frontier, or leaves the path. It leaves for an untried edge, or for a
subtree that has not changed, and whose stored frontier therefore still holds.

A node lists at most `D` ancestors. A longer path is handled in windows of `D` nodes, in a loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.platforms import Platform
from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.xla.chunks import drain
from jaxmcts.xla.descent import Climb, step_up
from jaxmcts.xla.encodings import decoded
from jaxmcts.xla.indexing import On, read, write
from jaxmcts.xla.schedule import Forest, PathUpdate, Selector
from jaxmcts.xla.tables import Tables, split_tree_axis
from jaxmcts.xla.transforms import loop, vary


class Routes(NamedTuple):
    """The schedule's index, in the smallest integer type that holds it."""

    path: Int[Array, "M 1+D"]
    """The number of nodes from the root to this one, then this node, its parent, and so on.

    Places beyond the root hold 0. A root's length of 0 marks its tree's routes as out of date.
    """
    choice: Int[Array, "M 2"]
    """The node's frontier, and the edge that it chooses itself.

    Below the root, a frontier of 0 says that no descent enters: the node is exact, or too deep.
    """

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


def _context(update: PathUpdate, first: Any, tables: Tables, *places: Array) -> Any:
    """Each level's context, or zeros beyond the update's reach if it can do without."""
    count = places[0].shape[1]
    if not 0 < update.reach < count or update.needs_context(first) is True:
        return update.context(tables, *places)
    near = update.context(tables, *(x[:, : update.reach + 1] for x in places))
    rest = [(0, 0), (0, count - update.reach - 1)]
    return jax.tree.map(lambda x: jnp.pad(x, rest + [(0, 0)] * (x.ndim - 2)), near)


def _messages(update: PathUpdate, first: Any, levels: Any, shape: Any) -> Any:
    """What reaches each level `[T D]` of the paths, given each one's totals, facts and context."""
    (trees, count), near = shape, None
    reach = min(update.reach, count - 1)
    if reach:
        start = jax.tree.map(lambda x: x[:, : reach + 1], levels)
        near = _pass_along(
            lambda m, x: update.step(x[0], x[1], x[2], m)[1], first, start, (trees, reach + 1)
        )
        first = jax.tree.map(lambda x: x[:, -1], near)
    relays = jax.tree.map(lambda x: x[:, reach:], update.relay(*levels))
    far = _pass_along(lambda message, relay: relay(message), first, relays, (trees, count - reach))
    if near is None:
        return far
    return jax.tree.map(lambda a, b: jnp.concatenate([a[:, :-1], b], 1), near, far)


@dataclasses.dataclass(frozen=True)
class Frontiers:
    """A `Schedule`. Unless `deep`, every path must fit in one window."""

    selector: Selector
    deep: bool

    def _choose(
        self, tables: Tables, t: Array, node: Array, settled: Array, depth: Array
    ) -> tuple[Array, Array, Array]:
        """Each node's edge, the child there or 0, and its frontier unless that child is entered."""
        edge = self.selector.choose(tables, t, node)
        child = jnp.maximum(read(tables.child, tables.row(t, node), edge).astype(jnp.int32), 0)
        is_entered = ~settled | (node == 0)
        if self.selector.max_depth is not None:
            is_entered &= depth < self.selector.max_depth
        return edge, jnp.where(is_entered, child, 0), jnp.where(is_entered, node, 0)

    def rebuild(self, forest: Forest, nodes: int) -> Forest:
        """Computes the routes of each tree's first `nodes` nodes, by pointer doubling."""
        tables, routes = forest
        shape = len(tables.size), nodes
        t, node = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        whole = split_tree_axis(decoded((tables.totals, tables.facts)), (shape[0], tables.capacity))
        totals, facts = jax.tree.map(lambda x: x[:, :nodes], whole)
        parent = facts.parent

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

        edge, child, own = self._choose(tables, t, node, totals.is_exact, depth)
        frontier = jnp.where((child > 0) & (at(own, child) > 0), child, own)
        for _ in range((nodes - 1).bit_length()):
            frontier = jnp.where(frontier > 0, at(frontier, frontier), 0)
        routes = write(
            routes, (tables.row(t, node),), Routes(path, jnp.stack([frontier, edge], -1))
        )
        return Forest(tables, routes)

    def prepare(self, forest: Forest) -> Forest:
        return forest

    def find_leaf(self, forest: Forest, t: Array, on: On) -> tuple[Forest, Array, Array]:
        tables, routes = forest
        node = read(routes.choice, tables.row(t))[:, 0].astype(jnp.int32)
        return forest, node, read(routes.choice, tables.row(t, node))[:, 1].astype(jnp.int32)

    def add_nodes(self, forest: Forest, t: Array, node: Array, parent: Array, on: On) -> Forest:
        tables, routes = forest
        above = read(routes.path, tables.row(t, parent))
        own = above[:, :1] + 1, node[:, None].astype(above.dtype), above[:, 1:-1]
        path = write(routes.path, (tables.row(t, node),), jnp.concatenate(own, -1), on)
        return Forest(tables, routes._replace(path=path))

    def _update_window(
        self, t: Array, update: PathUpdate | None, walk: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        """Updates and scores up to `D` nodes from `first` upwards, and returns where to go on."""
        first, came_from, message, (tables, routes) = walk
        path = read(routes.path, tables.row(t, jnp.maximum(first, 0))).astype(jnp.int32)
        node = path[:, 1:]
        depth = path[:, :1] - 1 - lax.broadcasted_iota(np.int32, node.shape, 1)
        on: Bool[Array, "T D"] = (first[:, None] >= 0) & (depth >= 0)
        t = jnp.broadcast_to(t[:, None], node.shape)
        row, on_path = tables.row(t, node), jnp.concatenate([came_from[:, None], node[:, :-1]], 1)

        totals, facts = read((tables.totals, tables.facts), row)
        if update is not None:
            levels = totals, facts, _context(update, message, tables, t, node, on_path)
            totals, messages = update.step(*levels, _messages(update, message, levels, node.shape))
            tables = tables.replace(totals=write(tables.totals, (row,), totals, on))
            message = jax.tree.map(lambda x: x[:, -1], messages)

        edge, child, own = self._choose(tables, t, node, totals.is_exact, depth)
        stored = read(routes.choice, tables.row(t, child))[..., 0].astype(jnp.int32)
        # The first node's child has its frontier in the table already, like one off the path.
        stays = (child > 0) & (child == on_path) & (node != first[:, None])
        own = jnp.where((child > 0) & ~stays & (stored > 0), stored, own)

        def inherit(below: Array, own: Array) -> Array:  # The complement marks a node that stays.
            return jnp.where(own >= 0, own, jnp.where(below > 0, below, ~own))

        own = jnp.where(stays, ~own, own)
        frontier = inherit(_pass_along(inherit, jnp.zeros_like(first), own, node.shape), own)
        routes = routes._replace(
            choice=write(routes.choice, (row,), jnp.stack([frontier, edge], -1), on)
        )

        following = jnp.where(on[:, -1], facts.parent[:, -1], -1)
        return following, node[:, -1], message, Forest(tables, routes)

    def update_path(
        self, forest: Forest, t: Array, node: Array, update: PathUpdate, message: Any
    ) -> Forest:
        window = functools.partial(self._update_window, t, update)
        if update.reads_updated_child:  # Then the totals change level by level, in a loop.
            climb = Climb(node, jnp.zeros_like(node), message, forest.tables.totals)
            step = functools.partial(step_up, forest.tables, t, update)
            climb = drain(Platform.ACCELERATOR, lambda c: (c.node >= 0).any(), step, climb)
            forest = forest._replace(tables=forest.tables.replace(totals=climb.totals))
            window = functools.partial(self._update_window, t, None)
        start = node, jnp.zeros_like(node), message, forest
        if not self.deep:
            return window(start)[-1]
        return loop(lambda walk: (walk[0] >= 0).any(), window, start)[-1]
