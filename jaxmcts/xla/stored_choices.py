"""Selection by stored choices, for new trees that take one leaf at a time.

A node's choice changes only when a simulation passes through it. So a descent just follows
stored choices, and the nodes that it passed are scored afterwards, many at once, where scoring on
the way down would wait for each node in turn.

Untried edges are tried in a fixed order. So with many actions, a node is scored on a short row of
its children and its next untried edge, for as long as they fit.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.engine.pending import FREE, ROOT, Pending
from jaxmcts.rule import Node, Rule, choose, for_selection, node_at, untried_order
from jaxmcts.shapes import Array, Bool, Float, Int, UInt
from jaxmcts.tree import NO_EDGE, TERMINAL, Tree, edges_to, has
from jaxmcts.xla import loops as lanes
from jaxmcts.xla.loops import Flat, On, add, append, read, write
from jaxmcts.xla.reductions import reduce_together
from jaxmcts.xla.transforms import vary

_WIDE = 16  # From this many edges, short rows save a CPU more than their upkeep costs.
_SHORT = 8
_MOST_CHILDREN = _SHORT - 2  # Then come the next untried edge, and the sum of the others.

Stale = tuple[Int[Array, "M"], Int[Array, ""]]
"""Nodes to score again, as `t * N + node`, and their number."""


class ShortRows(NamedTuple):
    """Each node's edges in the order of trying. The last column sums the priors left out."""

    edge: Int[Array, "T N W"]
    child: Int[Array, "T N W"]
    prior: Float[Array, "T N W"]
    children: Int[Array, "T N"]
    stale: Stale


class Choices(NamedTuple):
    """What each node chooses at its next visit, and what the last descents left to do."""

    edge: Int[Array, "T N"]
    child: Int[Array, "T N"]
    """The node that `edge` leads to, or 0."""
    stale: Stale
    ends: Int[Array, "T 2"]
    """The last leaf and its parent."""
    short: ShortRows | None
    shortlist: tuple[Int[Array, "T C"], Rule] | None
    """The only edges that the roots can choose, and the rule for rows of those."""


def first_choices(tree: Tree, rule: Rule, chance: bool) -> Choices:
    """For trees that hold only their roots. No choice is made yet."""
    zeros, shape = jnp.zeros_like(tree.visits), (*tree.visits.shape, _SHORT)
    stale = jnp.zeros(zeros.size + 1, jnp.int32), jnp.int32(0)
    choices = Choices(zeros, zeros, stale, jnp.zeros((len(zeros), 2), jnp.int32), None, None)
    if tree.prior.shape[-1] < _WIDE or jax.default_backend() != "cpu":
        return choices
    links, priors = jnp.zeros(shape, jnp.int32), jnp.full(shape, NO_EDGE, jnp.float32)
    shortlist = None if chance else jax.eval_shape(rule.shortlist, tree)  # Or it cuts outcomes.
    return choices._replace(
        short=ShortRows(links - 1, links, priors, zeros, stale),
        shortlist=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shortlist),
    )


def update_shortlist(choices: Choices, tree: Tree, rule: Rule, now: Bool[Array, ""]) -> Choices:
    """Draws up the shortlist if `now` is set, as it must be once the roots are evaluated."""
    if choices.shortlist is None:
        return choices
    kept = choices.shortlist
    return choices._replace(
        shortlist=jax.lax.cond(now, lambda: vary(rule.shortlist(tree), kept), lambda: kept)
    )


@dataclasses.dataclass(frozen=True)
class Chooser:
    """Brings choices up to date with the trees."""

    tree: Any
    """The trees' `Flat` tables."""
    rule: Rule
    seeds: UInt[Array, "T"]
    chance: bool

    @classmethod
    def of(cls, tree: Tree, *fields: Any) -> "Chooser":
        """The chooser for these trees."""
        return cls(Tree._make([None, *jax.tree.map(Flat.of, tree[1:-1]), None]), *fields)

    @property
    def _width(self) -> int:
        return self.tree.prior.rows.shape[-1]

    def _node(self, t: Array, index: Array, *row: Array, is_root: bool = False) -> Node:
        """A node with all of its edges, or with a row of them: `edge, child, prior`."""
        edges = edges_to(self.tree, t, *row[1:]) if row else None
        node = node_at(self.tree, t, index, edges)._replace(is_root=is_root)
        if row:
            node = node._replace(shown=row[0], width=self._width)
        return for_selection(node, self.tree, self.seeds, t, index, self.chance)

    def _note_untried(self, choices: Choices) -> Choices:
        """Finds the next untried edge of each new leaf, and of its parent if rows are short."""
        short = choices.short
        nodes = choices.ends if short else choices.ends[:, :1]

        def compute(item: Array) -> Any:
            t, index = lanes.locate(item, nodes.shape[1])[0], read(nodes.ravel(), item)
            node = self._node(t, index)
            order = untried_order(read(self.rule, t), node)
            prior = node.edges.prior
            top, mass = reduce_together(
                ("max", order), ("sum", jnp.where(order > -jnp.inf, prior, 0))
            )
            edge, prior = reduce_together(
                ("min", jnp.where(order == top, node.edge_ids, prior.shape[-1] - 1)),
                ("max", jnp.where(order == top, prior, NO_EDGE)),
            )
            prior = jnp.where(top > -jnp.inf, prior, NO_EDGE)
            rest = jnp.where(prior > 0, jnp.maximum(mass - prior, 0), 0)
            return t, index, edge[..., 0], prior[..., 0], rest[..., 0]

        def store(tables: Any, row: Any, on: On) -> Any:
            (t, index, edge, prior, rest), (chosen, rows) = row, tables
            if short is not None:
                at = (t, index, jnp.minimum(read(short.children, t, index), _MOST_CHILDREN))
                edges, priors = write(rows, at, (edge, prior), on)
                last = jnp.full_like(t, _SHORT - 1)
                rows = edges, write(priors, (t, index, last), rest, on)
            return write(chosen, (t, index), edge, on), rows

        tables = choices.edge, short and (short.edge, short.prior)
        edge, rows = self._in_blocks(nodes.size, compute, store, tables, self._width)
        short = short and short._replace(edge=rows[0], prior=rows[1])
        return choices._replace(edge=edge, short=short)

    def _in_blocks(self, count: Any, compute: Any, store: Any, tables: Any, width: int) -> Any:
        typical = 8 * len(self.seeds)
        return lanes.in_blocks(count, compute, store, tables, row_size=width, typical=typical)

    def _choice(self, rule: Rule, t: Array, index: Array, node: Node) -> Any:
        edge, _ = choose(read(rule, t), node, node.edges.legal & (node.edge_ids >= 0))
        return (t, index), (edge, read(self.tree.child, t, index, edge))

    def _score_roots(self, tables: Any, shortlist: Any) -> Any:
        shown, rule = shortlist or (None, self.rule)

        def compute(t: Array) -> Any:
            root, row = jnp.zeros_like(t), ()
            if shortlist:
                edge = read(shown, t)
                at = t[..., None], root[..., None], edge
                row = edge, *read((self.tree.child, self.tree.prior), *at)
            return self._choice(rule, t, root, self._node(t, root, *row, is_root=True))

        width = self._width if shown is None else shown.shape[-1]
        return self._in_blocks(len(self.seeds), compute, _store_choice, tables, width)

    def _score(self, tables: Any, stale: Stale, short: ShortRows | None = None) -> Any:
        rows = () if short is None else jax.tree.map(Flat.of, short[:3])

        def compute(item: Array) -> Any:
            t, index = lanes.locate(read(stale[0], item), self.tree.prior.capacity)
            return self._choice(self.rule, t, index, self._node(t, index, *read(rows, t, index)))

        width = _SHORT if short else self._width
        return self._in_blocks(stale[1], compute, _store_choice, tables, width)

    def refresh(self, choices: Choices) -> Choices:
        """The choices after the last descents' backup."""
        choices = self._note_untried(choices)  # A parent's choice is then overwritten.
        tables = self._score(self._score_roots(choices[:2], choices.shortlist), choices.stale)
        if choices.short is not None:
            tables = self._score(tables, choices.short.stale, choices.short)
        return choices._replace(edge=tables[0], child=tables[1])


def _store_choice(tables: Any, row: Any, on: On) -> Any:
    return write(tables, row[0], row[1], on)


def follow(
    tree: Tree, choices: Choices, wanted: Bool[Array, "T"], max_depth: int | None
) -> tuple[Choices, Pending]:
    """A leaf for each wanted tree, as `engine.select` would find it."""
    edge, child, short = choices.edge, choices.child, choices.short

    def descend(carry: Any, t: Array, _: On) -> Any:
        lists, slots, ends, links = carry
        zero, asked = jnp.zeros_like(t), read(wanted, t)
        grown = asked & (read(tree.visits, t, zero) > 0)

        def going(lane: Any) -> Array:
            _, below, depth = lane
            enter = (below > 0) & ~has(read(tree.flags, t, below), TERMINAL)
            return enter if max_depth is None else enter & (depth < max_depth)

        def step(lists: Any, lane: Any, on: On) -> Any:
            _, node, depth = lane
            below, name = read(child, t, node), t * tree.capacity + node
            owners = [True]
            if short is not None:
                children = read(links[0], t, node) + (below == 0).astype(jnp.int32)
                owners = [children > _MOST_CHILDREN, children <= _MOST_CHILDREN]
            lists = [append(x[0], x[1], name, on & own) for x, own in zip(lists, owners)]
            return lists, (node, below, depth + 1)

        def link(links: Any, on: On) -> Any:
            children = add(links[0], (t, parent), 1, on)
            column = jnp.clip(read(children, t, parent) - 1, 0, _MOST_CHILDREN)
            return children, write(links[1], (t, parent, column), leaf, on)

        start = zero, jnp.where(grown, read(child, t, zero), 0), zero + 1
        lists, (parent, known, _) = lanes.repeat(going, step, lists, start)
        new = grown & (known == 0)
        leaf = jnp.where(new, read(tree.size, t), known)
        slot = jnp.where(grown, parent, jnp.where(asked, ROOT, FREE)), read(edge, t, parent), known
        ends = write(write(ends, (t, zero), leaf), (t, zero + 1), parent)
        return lists, write(slots, (t, zero), slot), ends, links and lanes.when(new, link, links)

    lists = [(x.stale[0], jnp.int32(0)) for x in (choices, short) if x is not None]
    slots = (jnp.zeros_like(choices.ends[:, :1]),) * 3
    start: Any = lists, slots, choices.ends, short and (short.children, short.child)
    lists, slots, ends, links = lanes.for_each(0, len(wanted), descend, start, width=len(wanted))
    short = short and short._replace(children=links[0], child=links[1], stale=lists[1])
    return choices._replace(stale=lists[0], ends=ends, short=short), Pending._make([*slots, None])
