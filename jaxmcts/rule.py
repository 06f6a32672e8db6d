"""A selection rule, and what it sees of a node."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxmcts.hashing import mix_bits, unit_interval
from jaxmcts.shapes import Array, Bool, Float, Int, Key, UInt
from jaxmcts.tree import Edges, Tree, edges_at


@dataclasses.dataclass(frozen=True)
class Node:
    """One node with its `K` edges. Values are its mover's."""

    prior: Float[Array, "K"]
    """0 where an edge is not legal. The root's includes its Dirichlet noise."""
    legal: Bool[Array, "K"]
    visits: Int[Array, "K"]
    """Each edge's simulations, pending ones included."""
    q_value: Float[Array, "K"]
    """Each edge's mean return, and 0 where it is untried. A pending simulation counts as a loss."""
    total_visits: Int[Array, ""]
    """The node's simulations, its own evaluation included."""
    value: Float[Array, ""]
    """Their mean return."""
    estimate: Float[Array, ""]
    """The evaluator's value."""
    is_root: Bool[Array, ""] | bool
    edge_index: Int[Array, "K"]
    """Each entry's place among the node's edges: 0 to `K - 1`, unless `is_short`."""
    num_edges: int
    seed: UInt[Array, ""]
    is_short: bool = False
    """Whether only some of the `num_edges` are shown, as to an `OrderedRule` or a `HalvingRule`."""

    @classmethod
    def of(
        cls,
        edges: Edges,
        visits: Int[Array, ""],
        value_sum: Float[Array, ""],
        estimate: Float[Array, ""],
        is_root: Bool[Array, ""] | bool,
        seed: UInt[Array, ""] | int = 0,
    ) -> "Node":
        """The view of a node that has these statistics."""
        return cls(
            prior=jnp.maximum(edges.prior, 0),
            legal=edges.legal,
            visits=edges.visits,
            q_value=edges.q_value,
            total_visits=visits,
            value=value_sum / jnp.maximum(visits, 1).astype(jnp.float32),
            estimate=estimate,
            is_root=is_root,
            edge_index=jax.lax.iota(jnp.int32, len(edges.prior)),
            num_edges=len(edges.prior),
            seed=jnp.asarray(seed, jnp.uint32),
        )

    def uniforms(self) -> Float[Array, "K"]:
        """A random number in (0, 1) for each edge, the same at every visit."""
        return unit_interval(mix_bits(self.seed, self.edge_index))

    def listed(self, values: Array) -> Array:
        """The entries, of an array with one for each of the node's edges, that this view shows."""
        return values[self.edge_index] if self.is_short else values


class Start(NamedTuple):
    """One tree as its search begins. Its root may not have been evaluated yet."""

    legal: Bool[Array, "K"]
    visits: Int[Array, "K"]
    """What the root's edges have from earlier searches."""
    total_visits: Int[Array, ""]
    """0 at a root that has not been evaluated, which then spends a simulation on that."""
    num_simulations: Int[Array, ""]
    key: Key[Array, ""]


class Rule(Protocol):
    """A way to choose edges, written for one node: a pytree of one tree's settings."""

    def score(self, node: Node) -> Float[Array, "K"]:
        """Scores a node's edges. The legal edge with the highest score is taken."""


class OrderedRule(Rule, Protocol):
    """A rule that tries a node's untried edges in a fixed order.

    Below the root, a CPU then scores a wide node on a short list: its tried edges, its next
    untried edge, and one entry with `edge_index` -1 that holds the summed prior of the rest.
    """

    scores_keep_order: ClassVar[bool]
    """False if adding a small prior to a large Q may round the order away. It is then enforced."""

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        """Of the untried edges, the rule chooses none but those that rank highest here."""


class HalvingRule(Rule, Protocol):
    """A rule that only ever visits a few of a new root's edges. A CPU scores just those."""

    @property
    def most_considered(self) -> int:
        """How many."""

    def root_order(self, root: Node) -> Float[Array, "K"]:
        """They are the legal edges that rank highest here, before any has a visit."""


def node_at(tree: Tree, index: Int[Array, ""] | int = 0) -> Node:
    """A node of one finished tree, as a rule sees it."""
    index = jnp.asarray(index, jnp.int32)
    visits, value_sum, estimate = (x[index] for x in (tree.visits, tree.value_sum, tree.estimate))
    return Node.of(edges_at(tree, index), visits, value_sum, estimate, index == 0)


def started(
    rules: Any, trees: Tree, legal: Bool[Array, "T K"], num_simulations: int, keys: Key[Array, "T"]
) -> Any:
    """Each tree's rule after its `start` method, if it has one."""
    if not hasattr(rules, "start"):
        return rules
    budget = jnp.full_like(trees.size, num_simulations)
    start = Start(legal, edges_at(trees).visits, trees.visits[:, 0], budget, keys)
    return jax.vmap(lambda rule, start: rule.start(start))(rules, start)


def decided(rules: Any, trees: Tree) -> tuple[Int[Array, "T"], Float[Array, "T K"]]:
    """The edge and the policy that each tree's rule gives by its `decide` method."""
    return jax.vmap(lambda rule, tree: rule.decide(node_at(tree)))(rules, trees)
