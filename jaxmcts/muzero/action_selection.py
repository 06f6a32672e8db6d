"""The policies' rules as selection functions for `search`. Each takes one tree, without `B`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.algorithms.gumbel import GumbelRule
from jaxmcts.algorithms.muzero import AfterstateRule, MuZeroRule
from jaxmcts.algorithms.qtransforms import QTransform
from jaxmcts.batch import typed_key
from jaxmcts.checks import count_option
from jaxmcts.hashing import seeds_of
from jaxmcts.muzero.one_node import NodeView
from jaxmcts.muzero.qtransforms import (
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from jaxmcts.muzero.search_tree import LOWEST, Tree, node_of, with_fields, without_outcomes
from jaxmcts.rule import Node, Start
from jaxmcts.shapes import Array, Float, Int

TreeTransform = Callable[[Tree, Any], Float[Array, "A"]]


def _best(node: Node, scores: Float[Array, "A"]) -> Int[Array, ""]:
    scores = jnp.where(node.legal, jnp.where(scores > LOWEST, scores, LOWEST), -jnp.inf)
    return jnp.argmax(scores).astype(jnp.int32)


def _bound(qtransform: TreeTransform, tree: Tree, index: Any) -> QTransform:
    """The Q-transform of one node of a tree, in the form that a rule takes."""

    def transform(node: Node) -> Float[Array, "A"]:
        values = jnp.asarray(qtransform(tree, index)).astype(jnp.float32)
        if values.shape != (tree.num_actions,):
            raise ValueError(
                f"qtransform must return shape [A] = ({tree.num_actions},), not {values.shape}"
            )
        return jnp.pad(values, (0, len(node.prior) - len(values)))  # For chance outcomes.

    return transform


def _tie_seed(rng_key: Array, tree: Tree) -> Array:
    """Leaves the key unused where it can, since that lets `search` keep each node's choice."""
    if isinstance(tree.node_visits, NodeView):
        return tree.node_visits.seed
    return seeds_of(typed_key(rng_key))


def muzero_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Any,
    depth: Any,
    *,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652.0,
    qtransform: TreeTransform = qtransform_by_parent_and_siblings,
) -> Int[Array, ""]:
    """The action that `muzero_policy` takes at a node. At depth 0 it is a valid one."""
    constants = jnp.float32(pb_c_init), jnp.float32(pb_c_base)
    node = node_of(tree, node_index, depth == 0, _tie_seed(rng_key, tree))
    return _best(node, MuZeroRule(_bound(qtransform, tree, node_index), *constants).score(node))


def afterstate_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Any,
    depth: Any,
    *,
    pb_c_init: Array,
    pb_c_base: Array,
    qtransform: TreeTransform,
) -> Int[Array, ""]:
    """The action, or the outcome, that `stochastic_muzero_policy` takes at a node."""
    count, decisions = len(tree.root_invalid_actions), without_outcomes(tree)
    invalid = jnp.pad(tree.root_invalid_actions, (0, tree.num_actions - count))
    tree = with_fields(tree, root_invalid_actions=invalid)
    node = node_of(tree, node_index, depth == 0, _tie_seed(rng_key, tree))
    decides = tree.embeddings.is_decision_node[node_index]
    node = node.replace(legal=node.legal & ((node.edge_index < count) == decides))
    rule = MuZeroRule(_bound(qtransform, decisions, node_index), pb_c_init, pb_c_base)
    return _best(node, AfterstateRule(rule, count).score(node))


def halving_rule(
    tree: Tree, node_index: Any, simulations: Any, considered: int, qtransform: TreeTransform
) -> tuple[GumbelRule, Node]:
    """Gumbel search's rule for a tree whose `extra_data` holds its noise, and the root."""
    root = node_of(tree, node_index, True)
    root = root.replace(total_visits=root.visits.sum(dtype=jnp.int32) + 1)
    noise = tree.extra_data.root_gumbel.astype(jnp.float32)
    rule = GumbelRule(_bound(qtransform, tree, node_index), noise, considered)
    budget = jnp.int32(simulations)
    return rule.start(Start(root.legal, 0 * root.visits, jnp.int32(1), budget, None)), root


def gumbel_muzero_root_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Any,
    *,
    num_simulations: ArrayLike,
    max_num_considered_actions: int,
    qtransform: TreeTransform = qtransform_completed_by_mix_value,
) -> Int[Array, ""]:
    """The next action of sequential halving. `tree.extra_data` is a `GumbelMuZeroExtraData`."""
    considered = count_option("max_num_considered_actions", max_num_considered_actions)
    rule, root = halving_rule(tree, node_index, num_simulations, considered, qtransform)
    return _best(root, rule.score_root(root))


def gumbel_muzero_interior_action_selection(
    rng_key: Array,
    tree: Tree,
    node_index: Any,
    depth: Any,
    *,
    qtransform: TreeTransform = qtransform_completed_by_mix_value,
) -> Int[Array, ""]:
    """The action whose share of the visits is furthest below that of the improved policy."""
    node = node_of(tree, node_index)
    rule = GumbelRule(_bound(qtransform, tree, node_index), jnp.float32(0), 1)
    return _best(node, rule.score(node))
