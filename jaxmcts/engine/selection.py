"""Selection at one node: what a rule is shown, and how its scores become a choice of edge."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.hashing import mix_bits
from jaxmcts.noise import RootNoise, noisy_prior
from jaxmcts.rule import Node, is_built_in, shown_memory
from jaxmcts.shapes import Array, Bool, Float, Int, UInt
from jaxmcts.tree import CHANCE, NO_EDGE, TERMINAL, Edges, has
from jaxmcts.xla.indexing import read, read_children
from jaxmcts.xla.reductions import best, with_joint_reductions
from jaxmcts.xla.schedule import ShortList
from jaxmcts.xla.tables import Facts, Tables, Totals

_STATIC = {"static": True}


class Stored(NamedTuple):
    """What the tables hold about one node."""

    node: Int[Array, ""]
    totals: Totals
    facts: Facts
    edge: Int[Array, "K"] | None
    child: Int[Array, "K"]
    prior: Float[Array, "K"]
    children: Totals
    child_flags: Int[Array, "K"]


def is_open(prior: Array, child: Array, pending: Array) -> Bool[Array, "... K"]:
    """Which edges are legal and lead to a leaf that is not pending already."""
    return (prior >= 0) & (child >= 0) & (pending >= 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Selector:
    """A rule, and the engine's own part in selection. Every array leads with the tree axis.

    Attributes:
        rule: Each tree's `Rule`.
        seeds: For the draws at chance nodes, and for `Node.uniforms`.
        noise: Mixed into the root's prior.
        virtual_loss: What a pending simulation costs. None where a tree has one leaf at a time.
        chance: Whether the trees can hold chance nodes.
        max_depth: The most edges between a root and a leaf.
        max_return: The game's, for a rule that proves values.
        renews_leaves: Whether a node at the depth limit is replaced by the model's latest answer,
            as in mctx.
    """

    rule: Any
    seeds: UInt[Array, "T"]
    noise: RootNoise | None = None
    virtual_loss: Float[Array, "T"] | None = None
    chance: bool = dataclasses.field(default=False, metadata=_STATIC)
    max_depth: int | None = dataclasses.field(default=None, metadata=_STATIC)
    max_return: float | None = dataclasses.field(default=None, metadata=_STATIC)
    renews_leaves: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def is_ordered(self) -> bool:
        """Whether the rule tries a node's untried edges in a fixed order."""
        return is_built_in(self.rule)

    @property
    def proves(self) -> bool:
        """Whether the rule uses proofs."""
        return getattr(self.rule, "uses_proofs", False)

    @property
    def root_width(self) -> int | None:
        """The most edges that a new root will visit, if the rule says. Chance has no limit."""
        return None if self.chance else getattr(self.rule, "root_width", None)

    @property
    def has_root_rule(self) -> bool:
        """Whether roots are scored by another formula than the other nodes."""
        return hasattr(self.rule, "score_root")

    def view(self, stored: Stored, is_root: Any, num_edges: int = 0) -> Node:
        """The node as its rule sees it. A pending simulation counts as a visit that lost."""
        totals, children, proves = (
            stored.totals,
            stored.children,
            stored.totals.proofs is not None,
        )
        is_exact = children.is_exact
        is_terminal = has(stored.child_flags, TERMINAL) if proves else is_exact
        is_proven = proves and is_root is not False and totals.is_exact
        if not self.is_ordered:  # A user's `~node.is_root` must not meet a Python bool.
            is_root, is_proven = jnp.asarray(is_root), jnp.asarray(is_proven)
        prior = noisy_prior(stored.prior, self.noise, is_root)
        edges = Edges(
            stored.child, prior, children.visits, children.return_sum, is_exact, is_terminal
        )
        node = Node.of(
            edges,
            totals.visits,
            totals.value_sum,
            0.0 if totals.squares is None else totals.squares,
            estimate=stored.facts.estimate,
            is_proven=is_proven,
            is_root=is_root,
            depth=stored.facts.depth,
            memory=shown_memory(self.rule, children.memory, children.visits),
            seed=mix_bits(self.seeds, stored.node),
        )
        if self.virtual_loss is not None:
            lost_return = -self.virtual_loss
            if getattr(self.rule, "is_scale_free", False):  # Its unit and its 0 are the node's.
                lost_return = node.value + lost_return * node.deviation
            pending = jnp.where(is_exact & proves, 0, children.pending)
            edges = edges._replace(
                visits=edges.visits + pending,
                return_sum=edges.return_sum + lost_return * pending.astype(jnp.float32),
            )
            total = totals.visits + abs(totals.pending)
            node = node.replace(visits=edges.visits, q_value=edges.q_value, total_visits=total)
        if stored.edge is not None:
            node = node.replace(edge_index=stored.edge, num_edges=num_edges, is_short=True)
        return node

    def _or_by_chance(self, scores: Array, node: Node, facts: Facts) -> Float[Array, "K"]:
        """At a chance node, each outcome's visits stay within one of its proportion."""
        if not self.chance:
            return scores
        by_chance = node.prior / (node.visits.astype(jnp.float32) + node.uniforms())
        return jnp.where(has(facts.flags, CHANCE), by_chance, scores)

    def _untried_order(self, node: Node, stored: Stored) -> Float[Array, "K"]:
        """The ranks of the untried edges, and -inf for the others."""
        order = self._or_by_chance(self.rule.untried_order(node), node, stored.facts)
        return jnp.where(node.legal & (stored.child == 0), order, -jnp.inf)

    def _rule_scores(self, node: Node) -> Float[Array, "K"]:
        if not self.has_root_rule or node.is_root is False:
            return self.rule.score(node)
        at_root = self.rule.score_root(node)
        return (
            at_root
            if node.is_root is True
            else jnp.where(node.is_root, at_root, self.rule.score(node))
        )

    def _scores(self, stored: Stored, is_root: Any, num_edges: int) -> Float[Array, "K"]:
        """Finite scores of the edges that may be chosen, and -inf for the others."""
        node = self.view(stored, is_root, num_edges)
        allowed = node.legal
        if self.virtual_loss is not None:
            allowed = is_open(stored.prior, stored.child, stored.children.pending)
        if stored.edge is not None:
            allowed &= stored.edge >= 0
        elif self.is_ordered and not self.rule.scores_keep_order:
            order = self._untried_order(node, stored)
            allowed &= (stored.child > 0) | (order == order.max())
        scores = self._or_by_chance(self._rule_scores(node), node, stored.facts)
        lowest = jnp.finfo(jnp.float32).min  # An allowed edge wins even with -inf or NaN.
        return jnp.where(allowed, jnp.where(scores > lowest, scores, lowest), -jnp.inf)

    def at_nodes(
        self,
        function: Callable[["Selector", Stored], Any],
        tables: Tables,
        t: Array,
        node: Array,
        edges: ShortList | None = None,
    ) -> Any:
        """`function(selector, stored)` for each of these nodes, with its own tree's selector."""
        row = tables.row(t, node)
        child, prior = read((tables.child, tables.prior), row) if edges is None else edges[1:]
        child, edge = child.astype(jnp.int32), None if edges is None else edges.edge
        children, below = read_children((tables.totals, tables.facts), tables.row(t), child)
        totals, facts = read((tables.totals, tables.facts), row)
        stored = Stored(node, totals, facts, edge, child, prior, children, below.flags)
        for _ in range(node.ndim):
            function = jax.vmap(function)
        return with_joint_reductions(function)(read(self, t), stored)

    def choose(
        self,
        tables: Tables,
        t: Array,
        node: Array,
        is_root: bool | None = None,
        edges: ShortList | None = None,
    ) -> Int[Array, "..."]:
        """The edge that the next simulation takes from each node. Ties go to the lowest."""

        def scores_of(selector: Selector, stored: Stored) -> Array:
            at_root = stored.node == 0 if is_root is None else is_root
            return selector._scores(stored, at_root, tables.prior.shape[-1])

        scores = self.at_nodes(scores_of, tables, t, node, edges)
        edge = best(scores, edges and edges.edge)
        return edge if edges is None else jnp.maximum(edge, 0)

    def next_untried(self, tables: Tables, t: Array, node: Array) -> tuple[Array, Array, Array]:
        """Below the root, the next untried edge, its prior, and the summed prior of the others."""

        def find(selector: Selector, stored: Stored) -> tuple[Array, Array, Array]:
            width = len(stored.prior)
            node = selector.view(stored, False)
            order = selector._untried_order(node, stored)
            top, mass = order.max(), jnp.where(order > -jnp.inf, node.prior, 0).sum()
            edge = jnp.where(order == top, node.edge_index, width - 1).min()
            prior = jnp.where((order == top) & (top > -jnp.inf), node.prior, NO_EDGE).max()
            return edge, prior, jnp.where(prior > 0, jnp.maximum(mass - prior, 0), 0)

        return self.at_nodes(find, tables, t, node)

    def root_order(self, tables: Tables) -> Float[Array, "T K"]:
        """With a `root_width`, the ranks of the roots' edges, with -inf for illegal ones."""

        def rank(selector: Selector, stored: Stored) -> Array:
            root = selector.view(stored, True)
            return jnp.where(root.legal, selector.rule.root_order(root), -jnp.inf)

        t = jax.lax.iota(jnp.int32, len(tables.size))
        return self.at_nodes(rank, tables, t, jnp.zeros_like(t))
