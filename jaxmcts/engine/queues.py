"""The state of a breadth-first search: its nodes, and the queues that all roots share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.engine.repeats import Seen
from jaxmcts.shapes import Array, Float, Int
from jaxmcts.tree import PROVEN, Arrival, Tree, own_value
from jaxmcts.xla.encodings import Bits, Packed, decoded
from jaxmcts.xla.indexing import On, append
from jaxmcts.xla.tables import merge_tree_axis, split_tree_axis, without_size


class Queue(NamedTuple):
    """Items from `head` up to `tail` are waiting. Earlier ones stay in their places."""

    items: Any
    head: Int[Array, ""]
    tail: Int[Array, ""]

    @property
    def waiting(self) -> Int[Array, ""]:
        """How many."""
        return self.tail - self.head

    def push(self, values: Any, on: On) -> "Queue":
        """Adds the values that are in use."""
        items, tail = append(self.items, self.tail, values, on)
        return Queue(items, self.head, tail)

    def places(self, size: int) -> Int[Array, "size"]:
        """The places of the next `size` items. The last item stands in for missing ones."""
        return jnp.maximum(jnp.minimum(self.head + lax.iota(jnp.int32, size), self.tail - 1), 0)

    def after(self, count: Int[Array, ""]) -> "Queue":
        """The queue without its next `count` items."""
        return self._replace(head=self.head + count)


class Outcome(NamedTuple):
    """What is known of a node's worth."""

    value: Float[Array, "... V"]
    edge_return: Float[Array, "... V"]
    """The return of the edge that leads to the node."""
    variance: Float[Array, "..."]
    """Of that return, over the node's simulations."""
    flags: Int[Array, "..."]
    """`TERMINAL` or `PROVEN` where that is exact."""


class Nodes(NamedTuple):
    """`T` trees of `N` nodes, with node `n` of tree `t` in row `t * N + n`.

    Fields that are written at one stage share a table.
    """

    state: Any
    origin: Packed
    """The parent and the action."""
    arrival: Packed
    """An `Arrival` without its state."""
    evaluation: Packed
    """The evaluator's value, and its flags."""
    outcome: Packed
    prior: Float[Array, "M K"]
    action_id: Int[Array, "M K"] | None
    child: Int[Array, "M K"]
    visits: Int[Array, "M"]
    size: Int[Array, "T"]

    @classmethod
    def of(cls, tree: Tree) -> "Nodes":
        """The nodes of trees that hold only their roots."""
        rows = merge_tree_axis(without_size(tree))
        values, flags = jnp.zeros_like(rows.reward), jnp.zeros_like(rows.flags)
        return cls(
            jax.tree.map(Bits.of, rows.state),
            Packed.of((rows.parent, rows.action)),
            Packed.of(Arrival(None, rows.reward, rows.discount, rows.player, rows.flags)),
            Packed.of((values, flags)),
            Packed.of(Outcome(values, values, rows.estimate, flags)),
            *(rows.prior, rows.action_id, rows.child, rows.visits, tree.size),
        )

    def tree(self) -> Tree:
        """The trees in their public form, where values are sums, each for one player."""
        shape = len(self.size), len(self.visits) // len(self.size)
        nodes = split_tree_axis(decoded(without_size(self)), shape)
        (parent, action), (estimate, faults) = nodes.origin, nodes.evaluation
        arrival, outcome, visits = nodes.arrival, nodes.outcome, nodes.visits.astype(jnp.float32)
        above = jnp.take_along_axis(arrival.player, jnp.maximum(parent, 0), 1, mode="clip")
        return Tree(
            state=nodes.state,
            reward=arrival.reward,
            discount=arrival.discount,
            player=arrival.player,
            flags=arrival.flags | faults | outcome.flags & PROVEN,
            parent=parent,
            action=action,
            visits=nodes.visits,
            estimate=own_value(estimate, arrival.player),
            value_sum=visits * own_value(outcome.value, arrival.player),
            return_sum=visits * own_value(outcome.edge_return, above),
            prior=nodes.prior,
            child=nodes.child,
            action_id=nodes.action_id,
            size=self.size,
            squares=visits * outcome.variance / jnp.maximum(arrival.discount**2, 1e-30),
            mean_return=outcome.edge_return,
            rounding=jnp.zeros((*shape, 2), jnp.float32),
        )


class Work(NamedTuple):
    """A search in progress. `L` is a little more than the number of nodes."""

    nodes: Nodes
    policy: Float[Array, "T K"]
    """The roots' posteriors."""
    created: Queue
    """Every node's row, in order of creation. The waiting ones have no state yet."""
    to_evaluate: Queue
    """Places in `created`."""
    finished: Int[Array, ""]
    """How many of `created` have their first value, and have queued any budget that is left."""
    to_split: Queue
    """This round's nodes that have a budget to split, as `(row, budget)`."""
    block_start: Int[Array, "L"]
    """At the last place of each block of `to_split`, its first. A block holds no node's parent."""
    last_child: Int[Array, "L"] | None
    """With one round on a CPU, the last node that each split made."""
    seen: Seen | None
    calls: Int[Array, ""]
    rows: Int[Array, ""]
