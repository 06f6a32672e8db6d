"""An RMCTS allocator, and what it sees of a node."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp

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
    total_visits: Float[Array, ""]
    """The node's simulations, with all that it has been offered in this round."""
    value: Float[Array, ""]
    estimate: Float[Array, "V"]
    """The evaluator's value."""
    is_root: Bool[Array, ""]
    is_chance: Bool[Array, ""] | bool

    @property
    def tried(self) -> Bool[Array, "K"]:
        """Which edges have had a simulation."""
        return self.visits > 0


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


def with_estimate(
    mean: Float[Array, "V"], estimate: Float[Array, "V"], visits: Array
) -> Float[Array, "V"]:
    """The mean return of `visits` simulations below a node, and of its own evaluation."""
    return mean + (estimate - mean) / (visits.astype(jnp.float32) + 1)
