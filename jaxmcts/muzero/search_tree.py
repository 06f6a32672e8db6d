"""Search trees with mctx's fields."""

from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts import tree as trees
from jaxmcts.arrays import masked_softmax
from jaxmcts.result import Status, visit_shares
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import Edges, has, of_children

if TYPE_CHECKING:  # chex does not declare the constructors that it makes.
    from dataclasses import dataclass
else:
    from chex import dataclass

Extra = TypeVar("Extra")

LOWEST = float(np.finfo(np.float32).min)
"""The logit of an action that may not be taken."""


@dataclass(frozen=True)
class SearchSummary:
    """The statistics of the roots."""

    visit_counts: Float[Array, "B A"]
    visit_probs: Float[Array, "B A"]
    """Shares of the visits, or the prior where there are none."""
    value: Float[Array, "B"]
    qvalues: Float[Array, "B A"]
    """0 where an action was not visited."""


@dataclass(frozen=True)
class Tree(Generic[Extra]):
    """Searches of up to `N` nodes. A Q-transform or selection function gets one, without `B`."""

    node_visits: Int[Array, "B N"]
    """Simulations that reached each node, its own evaluation included."""
    raw_values: Float[Array, "B N"]
    """The model's values."""
    node_values: Float[Array, "B N"]
    """The search's values."""
    parents: Int[Array, "B N"]
    """`NO_PARENT` at the root and at unused nodes."""
    action_from_parent: Int[Array, "B N"]
    """The action that leads to each node. Chance outcome `c` appears as `A + c`."""
    children_index: Int[Array, "B N A"]
    """The node that each action leads to, or `UNVISITED`."""
    children_prior_logits: Float[Array, "B N A"]
    children_visits: Int[Array, "B N A"]
    children_rewards: Float[Array, "B N A"]
    children_discounts: Float[Array, "B N A"]
    children_values: Float[Array, "B N A"]
    """The search's value of the node that each visited action leads to."""
    embeddings: Any
    """The model's states, with leading axes `B N`."""
    root_invalid_actions: Bool[Array, "B A"]
    extra_data: Extra
    status: Any = None
    """After a search, `jaxmcts.Status` bits `[B]`: no valid action, or non-finite model output."""

    ROOT_INDEX: ClassVar[int] = 0
    NO_PARENT: ClassVar[int] = -1
    UNVISITED: ClassVar[int] = -1

    @property
    def num_actions(self) -> int:
        """`A`."""
        return self.children_index.shape[-1]

    @property
    def num_simulations(self) -> int:
        """`N - 1`."""
        return self.node_visits.shape[-1] - 1

    def qvalues(self, indices: Any) -> Float[Array, "B A"]:
        """The returns of the actions at one node of each tree, and 0 where there is no visit."""
        return at_nodes(_qvalues, self, indices)

    def summary(self) -> SearchSummary:
        """The statistics of the roots."""

        def summarize(tree: Tree, index: Array) -> SearchSummary:
            root = node_of(tree, index, True)
            return SearchSummary(
                visit_counts=root.visits.astype(jnp.float32),
                visit_probs=visit_shares(root.visits, root.prior),
                value=root.value,
                qvalues=root.q_value,
            )

        return at_nodes(summarize, self, self.ROOT_INDEX)


CHILD_FIELDS = [name for name in Tree.__annotations__ if name.startswith("children_")]


def at_nodes(function: Any, tree: Tree, indices: Any, *more: Any) -> Any:
    """`function(one tree, index, *more)` for trees of any batch shape."""
    shape = tree.node_visits.shape[:-1]
    if not shape:
        return function(tree, indices, *more)
    for _ in shape:
        function = jax.vmap(function)
    return function(tree, jnp.broadcast_to(jnp.asarray(indices, jnp.int32), shape), *more)


def _qvalues(tree: Tree, index: Any) -> Float[Array, "A"]:
    discounted = tree.children_discounts[index] * tree.children_values[index]
    return tree.children_rewards[index] + discounted


def node_of(tree: Tree, index: Any, is_root: Any = False, seed: Any = 0) -> Node:
    """A node of one tree, as a rule sees it. Invalid actions are illegal if it `is_root`."""
    visits, logits = tree.children_visits[index], tree.children_prior_logits[index]
    legal = ~(jnp.asarray(tree.root_invalid_actions).astype(bool) & is_root)
    never = jnp.zeros_like(legal)
    prior = masked_softmax(logits.astype(jnp.float32), ~never)
    node = Node.of(
        Edges(visits, jnp.where(legal, prior, trees.NO_EDGE), visits, prior, never, never),
        *(tree.node_visits[index], jnp.float32(0), 0.0),
        estimate=tree.raw_values[index],
        is_proven=False,
        is_root=is_root,
        depth=None,
        memory=None,
        seed=jnp.asarray(seed, jnp.uint32),
    )
    return node.replace(q_value=_qvalues(tree, index), value=tree.node_values[index])


def logits_of(prior: Float[Array, "... A"]) -> Float[Array, "... A"]:
    """The logarithms of priors, and `LOWEST` for those of 0."""
    return jnp.where(prior > 0, jnp.log(jnp.where(prior > 0, prior, 1)), LOWEST)


def status_of(invalid: Array, faulty: Bool[Array, "B"]) -> Int[Array, "B"]:
    """The `status` field."""
    stuck = invalid.astype(bool).all(-1).astype(jnp.int32)
    return stuck * int(Status.TERMINAL_ROOT) | faulty.astype(jnp.int32) * int(Status.NON_FINITE)


def from_engine(nodes: trees.Tree, invalid: Array, extra_data: Any, logits: Any = None) -> Tree:
    """The engine's trees. Without the model's `logits`, those of the priors stand in."""
    child = nodes.child.astype(jnp.int32)
    values = nodes.value_sum / jnp.maximum(nodes.visits, 1).astype(jnp.float32)
    if logits is None:
        logits = jnp.where(nodes.visits[..., None] > 0, logits_of(nodes.prior), 0)
    return Tree(
        node_visits=nodes.visits,
        raw_values=nodes.estimate,
        node_values=values,
        parents=nodes.parent,
        action_from_parent=nodes.action,
        children_index=jnp.where(child > 0, child, Tree.UNVISITED),
        children_prior_logits=logits,
        children_visits=of_children(nodes.visits, child),
        children_rewards=of_children(nodes.reward[..., 0], child),
        children_discounts=of_children(nodes.discount, child),
        children_values=of_children(values, child),
        embeddings=nodes.state,
        root_invalid_actions=invalid,
        extra_data=extra_data,
        status=status_of(invalid, has(nodes.flags, trees.NON_FINITE).any(-1)),
    )


def with_fields(tree: Tree, **changes: Any) -> Tree:
    """`tree.replace`, which type checkers do not know of."""
    return tree.replace(**changes)  # type: ignore[attr-defined]


def without_outcomes(tree: Tree) -> Tree:
    """A tree without the edges that follow its actions: the outcomes of Stochastic MuZero."""
    count = tree.root_invalid_actions.shape[-1]
    return with_fields(tree, **{name: getattr(tree, name)[..., :count] for name in CHILD_FIELDS})
