"""The engine's tree, read through mctx's field names."""

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxmcts import tree as trees
from jaxmcts.result import Status, visit_shares
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import Edges, has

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


def _of_children(table: Array, child: Int[Array, "... *N A"]) -> Array:
    """A field `[... N]` for each edge's child, and 0 where there is none."""
    count = child.size // max(table[..., 0].size, 1)
    values = jnp.take_along_axis(table, child.reshape(*table.shape[:-1], count), -1, mode="clip")
    return jnp.where(child > 0, values.reshape(child.shape), 0)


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
        return _of_children(self.nodes.visits, self._child)

    @property
    def children_rewards(self) -> Float[Array, "B N A"]:
        """Each visited action's reward."""
        return _of_children(self.nodes.reward[..., 0], self._child)

    @property
    def children_discounts(self) -> Float[Array, "B N A"]:
        """Each visited action's discount."""
        return _of_children(self.nodes.discount, self._child)

    @property
    def children_values(self) -> Float[Array, "B N A"]:
        """The search's value of the node that each visited action leads to."""
        return _of_children(self.node_values, self._child)

    def node(self, indices: Any) -> Node:
        """One node of each tree, as a selection rule sees it."""
        nodes, rank = self.nodes, self.nodes.size.ndim
        indices = jnp.broadcast_to(jnp.asarray(indices, jnp.int32), nodes.size.shape)

        def pick(table: Array) -> Array:
            at = jnp.expand_dims(indices, range(rank, table.ndim))
            return jnp.take_along_axis(table, at, rank).squeeze(rank)

        child, prior = (pick(x)[..., : self.num_actions] for x in (nodes.child, nodes.prior))
        child = child.astype(jnp.int32)
        sums = (_of_children(table, child) for table in (nodes.visits, nodes.return_sum))
        tables = (nodes.visits, self.node_values, nodes.estimate)
        visits, value, estimate = (pick(x)[..., None].astype(jnp.float32) for x in tables)
        return Node(Edges(child, prior, *sums), indices == 0, visits, value, estimate)

    def qvalues(self, indices: Any) -> Float[Array, "B A"]:
        """The returns of the actions at one node of each tree, and 0 where there is no visit."""
        return self.node(indices).edges.q_value

    def summary(self) -> SearchSummary:
        """The statistics of the roots."""
        root = self.node(self.ROOT_INDEX)
        return SearchSummary(
            visit_counts=root.edges.visits.astype(jnp.float32),
            visit_probs=visit_shares(root.edges.visits, root.edges.prior),
            value=root.value[..., 0],
            qvalues=root.edges.q_value,
        )
