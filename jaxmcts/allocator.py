"""An RMCTS allocator, and what it sees of a node."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp

from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float, Int


class Branching(NamedTuple):
    """One node with its `K` edges. `V` is as in `Tree`, and single values are the mover's."""

    prior: Float[Array, "K"]
    """0 where an edge is not legal. At a chance node, the outcomes' probabilities."""
    visits: Float[Array, "K"]
    returns: Float[Array, "K V"]
    """0 where an edge is untried."""
    q_value: Float[Array, "K"]
    is_exact: Bool[Array, "K"]
    """Whether an edge's return is terminal or proven."""
    variances: Float[Array, "K"]
    """Of the returns that each edge's simulations gave."""
    is_complete: Bool[Array, ""]
    """Whether every action that is legal has an edge, and every edge is exact."""
    root_variance: Float[Array, ""]
    """The root's `variance` after the last round, and 0 before that."""
    total_visits: Float[Array, ""]
    """The node's simulations, with all that it has been offered in this round."""
    value: Float[Array, ""]
    estimate: Float[Array, "V"]
    """The evaluator's value."""
    own_estimate: Float[Array, ""]
    """The mover's part of it."""
    is_root: Bool[Array, ""]
    is_chance: Bool[Array, ""] | bool

    @property
    def tried(self) -> Bool[Array, "K"]:
        """Which edges have had a simulation."""
        return self.visits > 0

    @property
    def variance(self) -> Float[Array, ""]:
        """Of the mover's returns over all simulations through the node, its evaluation included."""
        misses = jnp.where(self.tried, self.q_value - self.own_estimate, 0)
        count = self.visits.sum() + 1
        mean = (self.visits * misses).sum() / count
        return jnp.maximum((self.visits * (self.variances + misses**2)).sum() / count - mean**2, 0)


class Summary(NamedTuple):
    """What a node's children come to."""

    policy: Float[Array, "K"]
    value: Float[Array, "V"]
    is_proven: Bool[Array, ""] | bool = False


class Allocator(Protocol):
    """A way to spend a budget breadth-first, written for one node: a pytree of one tree's settings.

    In each round a budget enters at the root, and every node that gets some splits it among its
    edges. Then those nodes combine their children's returns, from the bottom up.
    """

    @property
    def rounds(self) -> int:
        """How many rounds there are."""

    def offer(self, remaining: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        """How much of the remaining budget enters the root in a round."""

    def accept(self, share: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        """How much of its share a new node takes. The rest returns to the remaining budget."""

    def split(self, node: Branching, budget: Float[Array, ""]) -> Float[Array, "K"]:
        """Each edge's part of a budget. The parts sum to 1."""

    def combine(self, node: Branching) -> Summary:
        """The node's policy and value."""

    def decide(self, root: Node, policy: Float[Array, "K"]) -> Float[Array, "K"]:
        """The search's policy, given the one that the root's last `combine` gave."""


def with_estimate(
    mean: Float[Array, "V"], estimate: Float[Array, "V"], visits: Array
) -> Float[Array, "V"]:
    """The mean return of `visits` simulations below a node, and of its own evaluation."""
    return mean + (estimate - mean) / (visits.astype(jnp.float32) + 1)
