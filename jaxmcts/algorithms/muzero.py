"""MuZero's ways to choose an edge."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxmcts.algorithms.gumbel import QTransform
from jaxmcts.rule import Node, Rule
from jaxmcts.shapes import Array, Float

_TIE_NOISE = 1e-7


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MuZeroRule(Rule):
    """PUCT as in Schrittwieser et al., 2020, appendix B. Ties are broken at random."""

    transform: QTransform
    pb_c_init: Float[Array, "T"]
    pb_c_base: Float[Array, "T"]

    def score(self, node: Node) -> Float[Array, "*lane K"]:
        base = self.pb_c_base[..., None]
        weight = self.pb_c_init[..., None] + jnp.log((node.visits + base + 1) / base)
        visits = node.edges.visits.astype(jnp.float32)
        bonus = jnp.sqrt(node.visits) * weight * node.edges.prior / (visits + 1)
        return self.transform(node) + bonus + _TIE_NOISE * node.uniforms()

    def precedence(self, node: Node) -> Float[Array, "*lane K"]:
        return self.pb_c_init[..., None] * node.edges.prior + _TIE_NOISE * node.uniforms()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AfterstateRule(Rule):
    """Stochastic MuZero (Antonoglou et al., 2022), where outcomes are the edges after the actions.

    A node has legal edges of only one kind. Visits to outcomes follow their probabilities.
    """

    decisions: MuZeroRule
    num_actions: int = dataclasses.field(metadata={"static": True})

    def score(self, node: Node) -> Float[Array, "*lane K"]:
        edges = node.edges
        by_chance = edges.prior / (edges.visits.astype(jnp.float32) + 1)
        if node.shown is not None:
            scores = self.decisions.score(node._replace(width=self.num_actions))
            return jnp.where(node.shown < self.num_actions, scores, by_chance)
        actions = jax.tree.map(lambda x: x[..., : self.num_actions], edges)
        scores = self.decisions.score(node._replace(edges=actions))
        return jnp.concatenate([scores, by_chance[..., self.num_actions :]], -1)

    def precedence(self, node: Node) -> Float[Array, "*lane K"]:
        is_action = node.edge_ids < self.num_actions
        return jnp.where(is_action, self.decisions.precedence(node), node.edges.prior)
