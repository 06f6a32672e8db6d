"""What a selection rule sees of a node, and how its scores become a choice of edge."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax

from jaxmcts.shapes import Array, Bool, Float, Int, UInt
from jaxmcts.tree import CHANCE, Edges, Tree, edges_of, has
from jaxmcts.xla.loops import keep, read
from jaxmcts.xla.reductions import best, mix_bits, reduce_one, unit_interval


class Node(NamedTuple):
    """What a rule knows of a node. Values are its mover's, and per-node fields end in an axis."""

    edges: Edges
    is_root: Bool[Array, "*lane"] | bool
    visits: Float[Array, "*lane 1"]
    value: Float[Array, "*lane 1"]
    estimate: Float[Array, "*lane 1"]
    pending: tuple[Float[Array, "*lane 1"], Float[Array, "*lane K"]] | None = None
    """Pending paths through the node and through each edge. None with one slot a tree."""
    seed: UInt[Array, "*lane"] | None = None
    is_chance: Bool[Array, "*lane"] | None = None
    """None where no node is."""
    shown: Int[Array, "*lane K"] | None = None
    """Which edges these are, if not all in order. -1 stands for all untried ones left out."""
    width: int | None = None
    """With `shown`, how many edges there are in all."""

    @property
    def edge_ids(self) -> Int[Array, "*lane K"]:
        """Each edge's place among all of the node's."""
        shape = self.edges.prior.shape
        every = lax.broadcasted_iota("int32", shape, len(shape) - 1)
        return every if self.shown is None else self.shown

    def uniforms(self) -> Float[Array, "*lane K"]:
        """During selection, a random number in (0, 1) for each edge, the same at every visit."""
        assert self.seed is not None
        return unit_interval(mix_bits(self.seed[..., None], self.edge_ids))


class Rule(Protocol):
    """A way to choose edges: a pytree whose leaves lead with the tree axis.

    Its methods are called with the leaves narrowed to the lane's tree.
    """

    def score(self, node: Node) -> Float[Array, "*lane K"]:
        """Scores a node's edges. Below the root, the scores change only as the node does."""

    def precedence(self, node: Node) -> Float[Array, "*lane K"]:
        """Only the untried edges with the most of this may be chosen. It never changes."""

    def shortlist(self, tree: Tree) -> tuple[Int[Array, "T C"], "Rule"] | None:
        """The few edges that new roots will ever choose, and the rule for rows of those alone."""
        return None


def node_at(tree: Tree, t: Array, index: Array, edges: Edges | None = None) -> Node:
    """One node in each lane, with all of its edges unless some are given."""
    visits, value_sum, estimate = (
        read(table, t, index)[..., None].astype(jnp.float32)
        for table in (tree.visits, tree.value_sum, tree.estimate)
    )
    value = value_sum / jnp.maximum(visits, 1)
    return Node(edges or edges_of(tree, t, index), index == 0, visits, value, estimate)


def root_node(tree: Tree) -> Node:
    """The `T` roots, as a rule sees them."""
    t = lax.iota("int32", len(tree.size))
    return node_at(tree, t, jnp.zeros_like(t))


def for_selection(
    node: Node, tree: Tree, seeds: UInt[Array, "T"], t: Array, index: Array, chance: bool
) -> Node:
    """The node with its seed, and with its kind if the trees can hold chance nodes."""
    is_chance = has(read(tree.flags, t, index), CHANCE) if chance else None
    return node._replace(seed=mix_bits(read(seeds, t), index), is_chance=is_chance)


def _or_by_chance(scores: Array, node: Node, taken: Any) -> Float[Array, "*lane K"]:
    """At a chance node, each outcome's visits stay within one of its proportion."""
    if node.is_chance is None:
        return scores
    return keep(node.is_chance, node.edges.prior / (taken + node.uniforms()), scores)


def untried_order(rule: Rule, node: Node) -> Float[Array, "*lane K"]:
    """The precedence of the untried edges, and -inf for the others."""
    untried = node.edges.legal & (node.edges.child == 0)
    return jnp.where(untried, _or_by_chance(rule.precedence(node), node, 0), -jnp.inf)


def choose(
    rule: Rule, node: Node, is_open: Bool[Array, "*lane K"]
) -> tuple[Int[Array, "*lane"], Bool[Array, "*lane"]]:
    """The open edge to take from a node, and whether there is one. Ties go to the lowest."""
    edges = node.edges
    if node.shown is None:
        # A score may round small priors away, so the order of untried edges is kept apart.
        order = untried_order(rule, node)
        is_open &= (edges.child > 0) | (order == reduce_one("max", order))
    taken = edges.visits.astype(jnp.float32) + (node.pending[1] if node.pending else 0)
    scores = _or_by_chance(rule.score(node), node, taken)
    lowest = jnp.finfo(jnp.float32).min  # An open edge wins even if its score is -inf or NaN.
    scores = jnp.where(is_open, jnp.where(scores > lowest, scores, lowest), -jnp.inf)
    edge, score = best(scores, node.edge_ids)
    return edge, score > -jnp.inf
