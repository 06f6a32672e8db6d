"""The textbook's schedule, for a CPU: walk down a tree scoring each node, and walk back up."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcts.shapes import Array
from jaxmcts.tree import TERMINAL, has
from jaxmcts.xla.indexing import On, read, write
from jaxmcts.xla.loops import cpu_loop, when
from jaxmcts.xla.schedule import Forest, PathUpdate, Selector
from jaxmcts.xla.tables import Tables


def enterable_child(tables: Tables, t: Array, node: Array, edge: Array) -> Array:
    """The child that an edge leads to if a descent goes on there, and otherwise 0."""
    child = jnp.maximum(read(tables.child, tables.row(t, node), edge).astype(jnp.int32), 0)
    return jnp.where(has(read(tables.facts, tables.row(t, child)).flags, TERMINAL), 0, child)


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
        def step(walk: tuple[Any, ...]) -> tuple[Any, ...]:
            node, below, message, table = walk
            tables, row = forest.tables.replace(totals=table), forest.tables.row(t, node)
            siblings = None
            if (needed := update.needs_siblings(message)) is not False:
                look = lambda *_: update.siblings(tables, t, node, below)  # noqa: E731
                siblings = when(needed, look, jax.tree.map(jnp.zeros_like, jax.eval_shape(look)))
            facts = read(tables.facts, row)
            totals, message = update.step(read(table, row), facts, siblings, message)
            return facts.parent, node, message, write(table, (row,), totals)

        start = node, jnp.zeros_like(node), message, forest.tables.totals
        totals = cpu_loop(lambda walk: walk[0] >= 0, step, start)[-1]
        return forest._replace(tables=forest.tables.replace(totals=totals))
