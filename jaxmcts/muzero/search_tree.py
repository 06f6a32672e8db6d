"""The engine's tree, read through mctx's field names."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxmcts import tree as trees
from jaxmcts.result import Status, visit_shares
from jaxmcts.rule import Node, node_at
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import has, of_children

if TYPE_CHECKING:  # chex does not declare the constructors that it makes.
    from dataclasses import dataclass
else:
    from chex import dataclass

Extra = TypeVar("Extra")


@dataclass(frozen=True)
class SearchSummary:
    """The statistics of the roots."""

    visit_counts: Float[Array, "B A"]
    visit_probs: Float[Array, "B A"]
    """Shares of the visits, or the prior where there are none."""
    value: Float[Array, "B"]
    qvalues: Float[Array, "B A"]
    """0 where an action was not visited."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree(Generic[Extra]):
    """Finished searches of up to `N` nodes. Each of mctx's fields is computed when it is read.

    The batch axis may be indexed away with `jax.tree.map`, or mapped over.
    """

    nodes: trees.Tree
    """The engine's own tree."""
    root_invalid_actions: Bool[Array, "B A"]
    extra_data: Extra

    ROOT_INDEX: ClassVar[int] = 0
    NO_PARENT: ClassVar[int] = -1
    UNVISITED: ClassVar[int] = -1

    def replace(self, **changes: Any) -> "Tree":
        """A copy with other `nodes`, `root_invalid_actions` or `extra_data`."""
        return dataclasses.replace(self, **changes)

    @property
    def num_actions(self) -> int:
        """`A`."""
        return self.root_invalid_actions.shape[-1]

    @property
    def num_simulations(self) -> int:
        """`N - 1`."""
        return self.nodes.capacity - 1

    @property
    def status(self) -> Int[Array, "B"]:
        """`jaxmcts.Status` bits: no valid action at the root, or non-finite model output."""
        stuck = has(self.nodes.flags[..., 0], trees.TERMINAL).astype(jnp.int32)
        faulty = has(self.nodes.flags, trees.NON_FINITE).any(-1).astype(jnp.int32)
        return stuck * int(Status.TERMINAL_ROOT) | faulty * int(Status.NON_FINITE)

    @property
    def node_visits(self) -> Int[Array, "B N"]:
        """Simulations that reached each node, its own evaluation included."""
        return self.nodes.visits

    @property
    def raw_values(self) -> Float[Array, "B N"]:
        """The model's values."""
        return self.nodes.estimate

    @property
    def node_values(self) -> Float[Array, "B N"]:
        """The search's values."""
        return self.nodes.value_sum / jnp.maximum(self.nodes.visits, 1).astype(jnp.float32)

    @property
    def parents(self) -> Int[Array, "B N"]:
        """`NO_PARENT` at the root and at unused nodes."""
        return self.nodes.parent

    @property
    def action_from_parent(self) -> Int[Array, "B N"]:
        """The action that leads to each node. Chance outcome `c` appears as `A + c`."""
        return self.nodes.action

    @property
    def embeddings(self) -> Any:
        """The model's states, with leading axes `B N`."""
        return self.nodes.state

    @property
    def _child(self) -> Int[Array, "B N A"]:
        return self.nodes.child[..., : self.num_actions].astype(jnp.int32)

    @property
    def children_index(self) -> Int[Array, "B N A"]:
        """The node that each action leads to, or `UNVISITED`."""
        return jnp.where(self._child > 0, self._child, self.UNVISITED)

    @property
    def children_prior_logits(self) -> Float[Array, "B N A"]:
        """Logarithms of the priors, with float32's lowest number for a prior of 0."""
        prior = self.nodes.prior[..., : self.num_actions]
        logits = jnp.log(jnp.where(prior > 0, prior, 1))
        logits = jnp.where(prior > 0, logits, jnp.finfo(jnp.float32).min)
        return jnp.where(self.nodes.visits[..., None] > 0, logits, 0)

    @property
    def children_visits(self) -> Int[Array, "B N A"]:
        """Simulations that took each action."""
        return of_children(self.nodes.visits, self._child)

    @property
    def children_rewards(self) -> Float[Array, "B N A"]:
        """Each visited action's reward."""
        return of_children(self.nodes.reward[..., 0], self._child)

    @property
    def children_discounts(self) -> Float[Array, "B N A"]:
        """Each visited action's discount."""
        return of_children(self.nodes.discount, self._child)

    @property
    def children_values(self) -> Float[Array, "B N A"]:
        """The search's value of the node that each visited action leads to."""
        return of_children(self.node_values, self._child)

    def at_nodes(self, function: Callable[..., Any], indices: Any, *more: Any) -> Any:
        """`function(node, *more)` for one node of each tree, as a selection rule sees it."""
        count, shape = self.num_actions, self.nodes.size.shape
        nodes = self.nodes._replace(
            state=None, prior=self.nodes.prior[..., :count], child=self.nodes.child[..., :count]
        )

        def one(tree: trees.Tree, index: Array, *more: Any) -> Any:
            return function(node_at(tree, index), *more)

        for _ in shape:
            one = jax.vmap(one)
        return one(nodes, jnp.broadcast_to(jnp.asarray(indices, jnp.int32), shape), *more)

    def qvalues(self, indices: Any) -> Float[Array, "B A"]:
        """The returns of the actions at one node of each tree, and 0 where there is no visit."""
        return self.at_nodes(lambda node: node.q_value, indices)

    def summary(self) -> SearchSummary:
        """The statistics of the roots."""

        def summarize(root: Node) -> SearchSummary:
            return SearchSummary(
                visit_counts=root.visits.astype(jnp.float32),
                visit_probs=visit_shares(root.visits, root.prior),
                value=root.value,
                qvalues=root.q_value,
            )

        return self.at_nodes(summarize, self.ROOT_INDEX)
