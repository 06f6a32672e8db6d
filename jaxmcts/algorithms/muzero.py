"""MuZero's ways to choose an edge."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxmcts.algorithms.qtransforms import QTransform
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Float

_TIE_NOISE = 1e-7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MuZeroRule:
    """PUCT as in Schrittwieser et al., 2020, equation 2. Ties are broken at random."""

    transform: QTransform
    pb_c_init: Float[Array, ""]
    pb_c_base: Float[Array, ""]
    scores_keep_order: ClassVar[bool] = False

    def score(self, node: Node) -> Float[Array, "K"]:
        visits, total = node.visits.astype(jnp.float32), node.total_visits.astype(jnp.float32)
        weight = self.pb_c_init + jnp.log((total + self.pb_c_base + 1) / self.pb_c_base)
        bonus = jnp.sqrt(total) * weight * node.prior / (visits + 1)
        return self.transform(node) + bonus + _TIE_NOISE * node.uniforms()

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        return self.pb_c_init * node.prior + _TIE_NOISE * node.uniforms()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AfterstateRule:
    """Stochastic MuZero (Antonoglou et al., 2022), where outcomes are the edges after the actions.

    A node has legal edges of only one kind. Visits to outcomes follow their probabilities.
    """

    decisions: MuZeroRule
    num_actions: int = dataclasses.field(metadata={"static": True})
    scores_keep_order: ClassVar[bool] = False

    def score(self, node: Node) -> Float[Array, "K"]:
        by_rule = self.decisions.score(node.replace(num_edges=self.num_actions))
        by_chance = node.prior / (node.visits.astype(jnp.float32) + 1)
        return jnp.where(node.edge_index < self.num_actions, by_rule, by_chance)

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        is_action = node.edge_index < self.num_actions
        return jnp.where(is_action, self.decisions.untried_order(node), node.prior)
