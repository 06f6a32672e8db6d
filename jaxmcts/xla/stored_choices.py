"""A CPU's schedule for new trees that take one leaf a call.

A node's choice changes only when a simulation passes through it. So a descent just follows stored
choices, and the nodes that it passed are scored afterwards, many at once. Scoring on the way down
would wait for each node's result before it could start on the next.

With many actions and a built-in rule, a node is scored on a short list of its children and its
next untried edge, for as long as they fit.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Int
from jaxmcts.tree import NO_EDGE
from jaxmcts.truncation import truncate_actions
from jaxmcts.xla.descent import Descent, enterable_child
from jaxmcts.xla.encodings import Packed
from jaxmcts.xla.indexing import On, append, read, write
from jaxmcts.xla.loops import cpu_loop, in_blocks, when
from jaxmcts.xla.schedule import Forest, ShortList
from jaxmcts.xla.tables import Tables
from jaxmcts.xla.transforms import vary

_WIDE = 16  # From this many edges, short lists save more than their upkeep costs.
_SHORT = 8
_MOST_CHILDREN = _SHORT - 2  # Then come the next untried edge, and the sum of the others.


class Stale(NamedTuple):
    """The rows of nodes that must be scored again."""

    rows: Int[Array, "M"]
    length: Int[Array, ""]

    def push(self, row: Array, on: On) -> "Stale":
        """Adds a row if `on`."""
        return Stale(*append(self.rows, self.length, row, on))

    def emptied(self) -> "Stale":
        """Without any."""
        return self._replace(length=jnp.zeros_like(self.length))


class ShortLists(NamedTuple):
    """Each node's edges in the order in which they were tried."""

    lists: ShortList
    children: Int[Array, "M"]
    stale: Stale
    last_leaves: Int[Array, "T 2"]
    """Each tree's last leaf and its parent, whose next untried edges are yet to be found."""


class Candidates(NamedTuple):
    """The only edges that the roots will visit."""

    edge: Int[Array, "T C"]
    calls: Int[Array, ""]


class Choices(NamedTuple):
    """The schedule's index."""

    choice: Packed
    """The edge that each node takes at its next visit, and the child to enter, or 0."""
    stale: Stale
    short: ShortLists | None
    candidates: Candidates | None


def _store_choice(choice: Packed, found: Any) -> Packed:
    return write(choice, found[:1], found[1])


@dataclasses.dataclass(frozen=True)
class StoredChoices(Descent):
    """A `Schedule` that backs up as `Descent` does."""

    def start(self, tables: Tables) -> Forest:
        """For trees that hold only their roots."""
        rows, width = tables.prior.shape
        zeros = jnp.zeros(rows, jnp.int32)
        stale, short = Stale(jnp.zeros(rows + len(tables.size), jnp.int32), jnp.int32(0)), None
        if width >= _WIDE and self.selector.is_ordered:
            links = jnp.zeros((rows, _SHORT), jnp.int32)
            lists = ShortList(links - 1, links, jnp.full(links.shape, NO_EDGE, jnp.float32))
            short = ShortLists(lists, zeros, stale, jnp.zeros((len(tables.size), 2), jnp.int32))
        trees, most, candidates = len(tables.size), self.selector.root_width, None
        # Listing them is a native call, which would split the one kernel that a lone tree runs in.
        if most is not None and width > 2 * most and trees > 1:
            candidates = Candidates(jnp.zeros((trees, most), jnp.int32), jnp.int32(0))
        return Forest(tables, Choices(Packed.of((zeros, zeros)), stale, short, candidates))

    def _list_candidates(self, tables: Tables, candidates: Candidates) -> Candidates:
        def listed() -> Array:
            order, most = self.selector.root_order(tables), candidates.edge.shape[1]
            return vary(
                truncate_actions(jnp.ones_like(order, bool), most, logits=order)[0], candidates
            )

        # Roots have their priors from the start, or after the first call.
        edge = lax.cond(candidates.calls < 2, listed, lambda: candidates.edge)
        return Candidates(edge, candidates.calls + 1)

    def _extend_short_lists(self, tables: Tables, choices: Choices) -> Choices:
        """Lists the next untried edge of each last leaf and its parent. A leaf will choose it."""
        short = choices.short
        assert short is not None

        def compute(item: Array) -> Any:
            t, node = item >> 1, read(short.last_leaves, item >> 1, item & 1)
            return tables.row(t, node), *self.selector.next_untried(tables, t, node)

        def store(carry: Any, found: Any) -> Any:
            (choice, edges, priors), (row, edge, prior, rest) = carry, found
            column = jnp.minimum(read(short.children, row), _MOST_CHILDREN)
            edges, priors = write((edges, priors), (row, column), (edge, prior))
            priors = write(priors, (row, _SHORT - 1), rest)
            return write(choice, (row,), (edge, jnp.zeros_like(edge))), edges, priors

        carry = choices.choice, short.lists.edge, short.lists.prior
        count, width = short.last_leaves.size, tables.prior.shape[-1]
        choice, edge, prior = in_blocks(count, compute, store, carry, row_size=width)
        lists = short.lists._replace(edge=edge, prior=prior)
        return choices._replace(choice=choice, short=short._replace(lists=lists))

    def _choice(
        self, tables: Tables, t: Array, node: Array, is_root: bool, edges: ShortList | None
    ) -> Any:
        edge = self.selector.choose(tables, t, node, is_root, edges)
        return tables.row(t, node), (edge, enterable_child(tables, t, node, edge))

    def _score_roots(self, tables: Tables, choice: Packed, candidates: Candidates | None) -> Packed:
        def compute(t: Array) -> Any:
            edges = None
            if candidates is not None:
                edge = read(candidates.edge, t)
                row = jnp.broadcast_to(tables.row(t)[..., None], edge.shape)
                edges = ShortList(edge, *read((tables.child, tables.prior), row, edge))
            return self._choice(tables, t, jnp.zeros_like(t), True, edges)

        width = (tables.prior if candidates is None else candidates.edge).shape[-1]
        return in_blocks(len(tables.size), compute, _store_choice, choice, row_size=width)

    def _score(
        self, tables: Tables, choice: Packed, stale: Stale, lists: ShortList | None = None
    ) -> Packed:
        def compute(item: Array) -> Any:
            row, capacity = read(stale.rows, item), np.int32(tables.capacity)
            t, node = lax.div(row, capacity), lax.rem(row, capacity)
            return self._choice(tables, t, node, False, read(lists, row))

        width = tables.prior.shape[-1] if lists is None else _SHORT
        typical = 8 * len(tables.size)
        return in_blocks(stale.length, compute, _store_choice, choice, row_size=width, most=typical)

    def prepare(self, forest: Forest) -> Forest:
        """Renews the choices of the nodes that the last simulations passed."""
        tables, choices = forest
        if choices.short is not None:  # This comes first, since it sets the parents' choices too.
            choices = self._extend_short_lists(tables, choices)
        choice, stale, short, candidates = choices
        candidates = candidates and self._list_candidates(tables, candidates)
        choice = self._score(tables, self._score_roots(tables, choice, candidates), stale)
        if short is not None:
            choice = self._score(tables, choice, short.stale, short.lists)
            short = short._replace(stale=short.stale.emptied())
        return Forest(tables, Choices(choice, stale.emptied(), short, candidates))

    def find_leaf(self, forest: Forest, t: Array, on: On) -> tuple[Forest, Array, Array]:
        (tables, (choice, stale, short, candidates)), limit = forest, self.selector.max_depth

        def going(walk: Any) -> Array:
            below, depth = walk[:2]
            return below > 0 if limit is None else (below > 0) & (depth < limit)

        def step(walk: Any) -> Any:
            node, depth, _, _, stale, stale_short = walk
            row = tables.row(t, node)
            (edge, below), fits = read(choice, row), False
            if short is not None:  # The descent may end here, and add a child.
                fits = read(short.children, row) + (below == 0).astype(jnp.int32) <= _MOST_CHILDREN
                stale_short = stale_short.push(row, fits)
            return below, depth + 1, node, edge, stale.push(row, jnp.logical_not(fits)), stale_short

        zero, (edge, below) = jnp.zeros_like(t), read(choice, tables.row(t))
        start = jnp.where(on, below, 0), zero + 1, zero, edge, stale, short and short.stale
        _, _, parent, edge, stale, stale_short = cpu_loop(going, step, start)

        row = tables.row(t, parent)
        known = read(tables.child, row, edge).astype(jnp.int32)
        is_new = on & (known == 0)
        leaf = jnp.where(is_new, read(tables.size, t), 0)
        if short is None:
            choices = Choices(choice, stale.push(tables.row(t, leaf), is_new), None, candidates)
            return Forest(tables, choices), parent, edge

        def list_child(carry: Any, _: On) -> Any:
            count = read(carry[0], row)
            at = row, jnp.minimum(count, _MOST_CHILDREN)
            return write(carry[0], (row,), count + 1), write(carry[1], at, leaf)

        children, links = when(is_new, list_child, (short.children, short.lists.child))
        # A leaf at the depth limit is evaluated again, but no descent goes on from it.
        last = write(short.last_leaves, (t,), jnp.stack([leaf, jnp.where(is_new, parent, 0)]))
        short = ShortLists(short.lists._replace(child=links), children, stale_short, last)
        return Forest(tables, Choices(choice, stale, short, candidates)), parent, edge
