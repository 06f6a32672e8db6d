"""A selection rule, and what it sees of a node."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxmcts.arrays import at_least_rounding
from jaxmcts.hashing import mix_bits, unit_interval
from jaxmcts.shapes import Array, Bool, Float, Int, Key, UInt
from jaxmcts.tree import PROVEN, Edges, Tree, edges_at, has

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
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
    is_terminal: Bool[Array, "K"]
    """Whether an edge has been found to end the game."""
    is_exact: Bool[Array, "K"]
    """Whether `q_value` is known for sure: the edge is terminal, or its value has been proven."""
    total_visits: Int[Array, ""]
    """The node's simulations, its own evaluation included."""
    value: Float[Array, ""]
    """Their mean return."""
    deviation: Float[Array, ""]
    """The standard deviation of their returns. It is never 0."""
    estimate: Float[Array, ""]
    """The evaluator's value."""
    is_proven: Bool[Array, ""]
    """Whether `value` is known for sure. Only a root is searched on after that."""
    is_root: Bool[Array, ""]
    depth: Int[Array, ""]
    """The edges between the root and this node."""
    memory: Any
    """For a rule that has `remember`, each edge's memory, with the leading axis `K`."""
    seed: UInt[Array, ""]
    edge_index: Int[Array, "K"]
    """Each entry's place among the node's edges: 0 to `K - 1`, unless `is_short`."""
    num_edges: int = dataclasses.field(metadata=_STATIC)
    is_short: bool = dataclasses.field(default=False, metadata=_STATIC)
    """Whether only some of the `num_edges` are shown. That happens to built-in rules alone."""

    @classmethod
    def of(
        cls,
        edges: Edges,
        visits: Int[Array, ""],
        value_sum: Float[Array, ""],
        squares: Float[Array, ""] | float,
        **fields: Any,
    ) -> "Node":
        """The view of a node that has these statistics, and these other fields."""
        count = jnp.maximum(visits, 1).astype(jnp.float32)
        value = value_sum / count
        return cls(
            prior=jnp.maximum(edges.prior, 0),
            legal=edges.legal,
            visits=edges.visits,
            q_value=edges.q_value,
            is_terminal=edges.is_terminal,
            is_exact=edges.is_exact,
            total_visits=visits,
            value=value,
            deviation=at_least_rounding(jnp.sqrt(squares / count), value),
            edge_index=jax.lax.iota(jnp.int32, len(edges.prior)),
            num_edges=len(edges.prior),
            **fields,
        )

    def replace(self, **changes: Any) -> "Node":
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def key(self) -> Key[Array, ""]:
        """A random key, which differs for each node and for each of its visits."""
        words = jnp.stack([self.seed, self.total_visits.astype(jnp.uint32)])
        return jax.random.wrap_key_data(words, impl="threefry2x32")

    def uniforms(self) -> Float[Array, "K"]:
        """A random number in (0, 1) for each edge, the same at every visit."""
        return unit_interval(mix_bits(self.seed, self.edge_index))

    def listed(self, values: Array) -> Array:
        """The entries, of an array with one for each of the node's edges, that this view shows."""
        return values[self.edge_index] if self.is_short else values


class Start(NamedTuple):
    """One tree as its search begins. Its root may not have been evaluated yet."""

    legal: Bool[Array, "K"]
    """Which of the root's edges hold an action."""
    visits: Int[Array, "K"]
    """What the root's edges have from earlier searches."""
    total_visits: Int[Array, ""]
    """0 at a root that has not been evaluated, which then spends a simulation on that."""
    num_simulations: Int[Array, ""]
    """This tree's budget."""
    key: Any
    """A random key of this tree's own."""


class Rule(Protocol):
    """A way to choose edges, written for one node: a pytree of one tree's settings and state.

    These members are optional:

    | Member | Meaning |
    |---|---|
    | `start(start: Start) -> Rule` | The rule for one tree's search, with any state that it needs |
    | `score_root(root) -> [K]` | Takes the place of `score` at the root |
    | `backup(node) -> value` | The node's value, from its edges, in place of its mean return |
    | `decide(root) -> (edge, policy [K])` | The move and the training target |
    | `blank_memory` | A pytree of numbers or vectors: an untried edge's `node.memory` |
    | `remember(memory, edge_return) -> memory` | One edge's memory after a visit |
    | `uses_proofs = True` | Exact values are proven, and no simulation enters a proven node |
    """

    def score(self, node: Node) -> Float[Array, "K"]:
        """Scores a node's edges. The legal edge with the highest score is taken."""


def is_built_in(rule: Any) -> bool:
    """Whether a rule follows the private protocol below. A subclass of one that does, does not.

    `untried_order(node) -> [K]` promises that of the untried edges, the rule chooses none but
    those that rank highest. Below the root, a CPU then scores a wide node on a short list: its
    tried edges, its next untried edge, and an entry with `edge_index` -1 that holds the summed
    prior of the rest. `scores_keep_order` is False if adding a small prior to a large Q may round
    that order away, and the engine then enforces it.

    `root_order(root) -> [K]` and `root_width` promise that a new root visits only the `root_width`
    edges that rank highest, so a CPU scores just those.

    Such a rule never reads `depth` or `memory`, reads `deviation` only if it `is_scale_free`, and
    may get a Python bool for `is_root` and `is_proven`.
    """
    return "untried_order" in vars(type(rule))


def shown_memory(rule: Any, stored: Any, visits: Int[Array, "K"]) -> Any:
    """The memory of a node's edges, with the rule's blank one where there is no visit."""
    if stored is None or not hasattr(rule, "remember"):
        return None

    def one(rows: Array, blank: Array) -> Array:
        tried = jnp.expand_dims(visits > 0, range(1, rows.ndim))
        return jnp.where(tried, rows, blank[None])

    return jax.tree.map(one, stored, rule.blank_memory)


def node_at(
    tree: Tree, index: Int[Array, ""] | int = 0, rule: Any = None, seed: UInt[Array, ""] | int = 0
) -> Node:
    """A node of one finished tree, as a rule sees it, but with a `depth` of 0."""
    index = jnp.asarray(index, jnp.int32)
    tables = tree.visits, tree.value_sum, tree.squares, tree.estimate, tree.flags
    *totals, estimate, flags = (table[index] for table in tables)
    edges = edges_at(tree, index)
    memory = jax.tree.map(lambda table: table[jnp.maximum(edges.child, 0)], tree.memory)
    return Node.of(
        edges,
        *totals,
        estimate=estimate,
        is_proven=has(flags, PROVEN),
        is_root=index == 0,
        depth=jnp.zeros_like(index),
        memory=shown_memory(rule, memory, edges.visits),
        seed=jnp.asarray(seed, jnp.uint32),
    )


def started(
    rules: Any, trees: Tree, legal: Bool[Array, "T K"], budget: Int[Array, "T"], keys: Array
) -> Any:
    """Each tree's rule after its `start` method, if it has one."""
    if not hasattr(rules, "start"):
        return rules
    start = Start(legal, edges_at(trees).visits, trees.visits[:, 0], budget, keys)
    return jax.vmap(lambda rule, start: rule.start(start))(rules, start)


def decided(
    rules: Any, trees: Tree, seeds: UInt[Array, "T"], prior: Float[Array, "T K"] | None = None
) -> tuple[Int[Array, "T"], Float[Array, "T K"]]:
    """The edge and the policy that each tree's rule decides on. `prior` is the roots' noisy one."""

    def decide(rule: Any, tree: Tree, seed: Array, prior: Array | None) -> Any:
        root = node_at(tree, 0, rule, seed)
        return rule.decide(root if prior is None else root.replace(prior=jnp.maximum(prior, 0)))

    return jax.vmap(decide)(rules, trees, seeds, prior)
