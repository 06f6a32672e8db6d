"""AlphaZero's search."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.batch import Batch, flatten_roots, run_flat
from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import grow, starting_tree
from jaxmcts.models.game import GameModel
from jaxmcts.noise import Exploration, Keys, RootNoise, noisy_prior, root_mask
from jaxmcts.result import SearchResult, draw_edge, restore, summarize, visit_shares
from jaxmcts.rule import Node, Rule
from jaxmcts.shapes import Array, Float
from jaxmcts.tree import Tree, root_edges


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PuctRule(Rule):
    """Scores an edge by `Q + c_puct * prior * sqrt(N) / (1 + n)`."""

    c_puct: Float[Array, "T"]
    virtual_loss: Float[Array, "T"]
    noise: RootNoise | None
    first_play: str = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, batch: Batch, c_puct: Any, first_play: str, virtual_loss: Any) -> "PuctRule":
        """Checks users' values."""
        check_range("c_puct", c_puct)
        check_range("virtual_loss", virtual_loss)
        if first_play not in ("parent", "zero"):
            raise ValueError(f'first_play must be "parent" or "zero", got {first_play!r}')
        loss = batch.option("virtual_loss", virtual_loss)
        return cls(batch.option("c_puct", c_puct), loss, None, first_play)

    def score(self, node: Node) -> Float[Array, "*lane K"]:
        visits, total = node.edges.visits.astype(jnp.float32), node.edges.return_sum
        node_visits = node.visits
        if node.pending:
            node_visits, visits = node_visits + node.pending[0], visits + node.pending[1]
            total -= self.virtual_loss[..., None] * node.pending[1]
        untried = node.value if self.first_play == "parent" else 0
        q_value = jnp.where(visits > 0, total / jnp.maximum(visits, 1), untried)
        prior = noisy_prior(node.edges.prior, self.noise, node.is_root)
        return q_value + self.c_puct[..., None] * jnp.sqrt(node_visits) * prior / (1 + visits)

    def precedence(self, node: Node) -> Float[Array, "*lane K"]:
        prior = noisy_prior(node.edges.prior, self.noise, node.is_root)
        return jnp.where(self.c_puct[..., None] > 0, prior, 0)


def puct(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    c_puct: ArrayLike = 1.5,
    first_play: str = "parent",
    leaves_per_call: int = 1,
    virtual_loss: ArrayLike = 1.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    capacity: int | None = None,
) -> SearchResult:
    """Searches by PUCT (Silver et al., 2018), and by Max^n with three or more players.

    Each simulation follows the legal action with the highest
    `Q + c_puct * prior * sqrt(N) / (1 + n)`, where `Q` is the mean return for the mover. Ties go
    to the lowest id. Options that are numbers may be traced, and may be given one a root.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape, or a `Tree` to continue.
        key: One key, or one a root.
        num_simulations: New simulations a root. A new root's own evaluation is one of them.
        c_puct: The weight of exploration, on the scale of the values.
        first_play: An unvisited action's `Q`: the node's mean value ("parent"), or "zero".
        leaves_per_call: Leaves of each tree in one evaluator call.
        virtual_loss: What a pending path costs on each of its edges, with several leaves a call.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        temperature: `action` is drawn from `policy ** (1 / temperature)`. 0 takes the most
            visits, then the highest prior, then the lowest id.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration. None is 10 over the number of legal actions.
        capacity: Nodes a tree. None makes room for every simulation, so a continued tree grows:
            fix it to keep one shape inside `scan`.

    Returns:
        A result whose `policy` is the visit shares.
    """
    model = GameModel(game, max_actions, truncate)
    num_simulations = count_option("num_simulations", num_simulations)
    slots = min(count_option("leaves_per_call", leaves_per_call), num_simulations)
    batch, roots = flatten_roots(model, roots)
    fresh = not isinstance(roots, Tree)
    rule = PuctRule.of(batch, c_puct, first_play, virtual_loss)
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(roots: Any, keys: Keys, rule: PuctRule, exploration: Exploration) -> SearchResult:
        tree = starting_tree(model, roots, num_simulations, capacity)
        noise = exploration.noise(keys.noise, root_mask(model, tree))
        rule = dataclasses.replace(rule, noise=noise)
        tree, growth = grow(model, evaluate, tree, rule, keys.leaves, num_simulations, fresh, slots)
        edges = root_edges(tree)
        prior = noisy_prior(edges.prior, noise)
        policy = visit_shares(edges.visits, prior)
        edge = draw_edge(policy, prior, exploration.temperature, keys.action)
        return summarize(tree, game.num_actions, edge, policy, *growth)

    keys = Keys.split(batch.keys(key))
    return restore(batch, run_flat(search, batch, roots, keys, rule, exploration))
