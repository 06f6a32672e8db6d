"""What a learned model returns, and what a policy does. `B` counts roots, and `C` outcomes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from jaxmcts.models.learned import RecurrentFn as RecurrentFn
from jaxmcts.muzero.search_tree import Tree
from jaxmcts.shapes import Array, Float, Int

if TYPE_CHECKING:  # chex does not declare the constructors that it makes.
    from dataclasses import dataclass
else:
    from chex import dataclass

Extra = TypeVar("Extra")
RecurrentState = Any


@dataclass(frozen=True)
class RootFnOutput:
    """The model's view of the positions to search."""

    prior_logits: Float[Array, "B A"]
    value: Float[Array, "B"]
    embedding: RecurrentState
    """A pytree whose leaves lead with `B`."""


@dataclass(frozen=True)
class RecurrentFnOutput:
    """One step of the model. The action's return is `reward + discount * value`."""

    reward: Float[Array, "B"]
    discount: Float[Array, "B"]
    """0 ends the episode, and a negative one hands the turn to an opponent."""
    prior_logits: Float[Array, "B A"]
    value: Float[Array, "B"]


@dataclass(frozen=True)
class DecisionRecurrentFnOutput:
    """The afterstate that an action leads to, before chance has moved."""

    chance_logits: Float[Array, "B C"]
    afterstate_value: Float[Array, "B"]


@dataclass(frozen=True)
class ChanceRecurrentFnOutput:
    """The state that an outcome leads to. Its return is `reward + discount * value`."""

    action_logits: Float[Array, "B A"]
    value: Float[Array, "B"]
    reward: Float[Array, "B"]
    discount: Float[Array, "B"]


@dataclass(frozen=True)
class GumbelMuZeroExtraData:
    """`search_tree.extra_data` after a Gumbel search."""

    root_gumbel: Float[Array, "B A"]


@dataclass(frozen=True)
class PolicyOutput(Generic[Extra]):
    """A move and a training target for each root."""

    action: Int[Array, "B"]
    """A valid action, or -1 where there is none."""
    action_weights: Float[Array, "B A"]
    """The policy target. Exactly 0 on invalid actions."""
    search_tree: Tree[Extra]


LoopFn = Callable[[int, int, Callable[[Any, Any], Any], Any], Any]
"""A function like `jax.lax.fori_loop`."""

RootActionSelectionFn = Callable[[Array, Tree, Any], Int[Array, ""]]
"""`(key, tree, node_index) -> action`, for one tree."""

InteriorActionSelectionFn = Callable[[Array, Tree, Any, Any], Int[Array, ""]]
"""`(key, tree, node_index, depth) -> action`, for one tree."""
