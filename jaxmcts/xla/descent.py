"""The textbook's schedule, for a CPU: walk down a tree scoring each node, and walk back up."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.arrays import where_rows
from jaxmcts.shapes import Array
from jaxmcts.xla.encodings import Packed
from jaxmcts.xla.indexing import On, read, write
from jaxmcts.xla.loops import cpu_loop, when
from jaxmcts.xla.schedule import Forest, PathUpdate, Selector
from jaxmcts.xla.tables import Tables


def enterable_child(tables: Tables, t: Array, node: Array, edge: Array) -> Array:
    """The child that an edge leads to if a descent goes on there, and otherwise 0."""
    child = jnp.maximum(read(tables.child, tables.row(t, node), edge).astype(jnp.int32), 0)
    return jnp.where(read(tables.totals, tables.row(t, child)).is_exact, 0, child)


class Climb(NamedTuple):
    """An update on its way up a path. `node` is -1 once it has passed the root."""

    node: Array
    below: Array
    message: Any
    totals: Packed


def step_up(tables: Tables, t: Array, update: PathUpdate, climb: Climb) -> Climb:
    """Updates the next node of one path, or of each unfinished path of a batch."""
    on: On = True if t.ndim == 0 else climb.node >= 0
    node = climb.node if on is True else jnp.maximum(climb.node, 0)
    tables, row, context = tables.replace(totals=climb.totals), tables.row(t, node), None
    if (needed := update.needs_context(climb.message)) is not False:
        look = lambda *_: update.context(tables, t, node, climb.below)  # noqa: E731
        context = when(needed, look, jax.tree.map(jnp.zeros_like, jax.eval_shape(look)))
    totals, facts = read((climb.totals, tables.facts), row)
    totals, message = update.step(totals, facts, context, climb.message)
    parent = where_rows(on, facts.parent, -1)
    return Climb(parent, node, message, write(climb.totals, (row,), totals, on))


@dataclasses.dataclass(frozen=True)
class Descent:
    """A `Schedule` that stores nothing."""

    selector: Selector

    def prepare(self, forest: Forest) -> Forest:
        return forest

    def find_leaf(self, forest: Forest, t: Array, on: On) -> tuple[Forest, Array, Array]:
        tables, selector = forest.tables, self.selector

        def visit(node: Array, depth: Array, is_root: bool | None) -> tuple[Array, ...]:
            edge = selector.choose(tables, t, node, is_root)
            below = enterable_child(tables, t, node, edge)
            going = below > 0
            if selector.max_depth is not None:
                going &= depth + 1 < selector.max_depth
            return going, below, depth + 1, node, edge

        zero = jnp.zeros_like(t)
        walk: tuple[Array, ...] = (jnp.asarray(on), zero, zero, zero, zero)
        if selector.has_root_rule:  # Then each step computes only its own formula.
            going, *rest = visit(zero, zero, True)
            walk = (going & on, *rest)

        def step(walk: tuple[Array, ...]) -> tuple[Array, ...]:
            _, node, depth, *_ = walk
            return visit(node, depth, False if selector.has_root_rule else None)

        *_, node, edge = cpu_loop(lambda walk: walk[0], step, walk)
        return forest, node, edge

    def add_nodes(self, forest: Forest, t: Array, node: Array, parent: Array, on: On) -> Forest:
        return forest

    def update_path(
        self, forest: Forest, t: Array, node: Array, update: PathUpdate, message: Any
    ) -> Forest:
        step = functools.partial(step_up, forest.tables, t, update)
        start = Climb(node, jnp.zeros_like(node), message, forest.tables.totals)
        totals = cpu_loop(lambda climb: climb.node >= 0, step, start).totals
        return forest._replace(tables=forest.tables.replace(totals=totals))
