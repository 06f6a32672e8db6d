"""AlphaZero's search."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.algorithms.self_scaling import SelfScalingRule
from jaxmcts.batch import Batch
from jaxmcts.checks import check_finite, check_range
from jaxmcts.game import Game, least_return
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import search_by_rule
from jaxmcts.result import SearchResult
from jaxmcts.rule import Node, Rule
from jaxmcts.shapes import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PuctRule:
    """The textbook's PUCT: an edge scores `Q + c_puct * prior * sqrt(N) / (1 + n)`.

    Attributes:
        c_puct: The weight of exploration, on the scale of the values.
        first_play: An untried edge's Q. None is the node's mean return.
    """

    c_puct: Float[Array, ""]
    first_play: Float[Array, ""] | None = None
    scores_keep_order: ClassVar[bool] = False

    def score(self, node: Node) -> Float[Array, "K"]:
        visits, total = node.visits.astype(jnp.float32), node.total_visits.astype(jnp.float32)
        untried = node.value if self.first_play is None else self.first_play
        q_value = jnp.where(node.visits > 0, node.q_value, untried)
        return q_value + self.c_puct * jnp.sqrt(total) * node.prior / (1 + visits)

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        return jnp.where(self.c_puct > 0, node.prior, 0)


def puct_rules(game: Game, batch: Batch, c_puct: Any, first_play: Any) -> Rule:
    """Each root's rule, from users' values."""
    if isinstance(first_play, str):
        if first_play not in ("parent", "zero"):
            raise ValueError(f'first_play must be "parent", "zero" or a number, got {first_play!r}')
        first_play = 0.0 if first_play == "zero" else None
    else:
        check_finite("first_play", first_play)
    untried = None if first_play is None else batch.option("first_play", first_play)
    if c_puct is None:
        return SelfScalingRule(untried, least_return(game))
    check_range("c_puct", c_puct)
    return PuctRule(batch.option("c_puct", c_puct), untried)


def puct(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    c_puct: ArrayLike | None = None,
    first_play: str | ArrayLike = "parent",
    leaves_per_call: int = 1,
    virtual_loss: ArrayLike = 1.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    capacity: int | None = None,
    max_depth: int | None = None,
    budget: ArrayLike | None = None,
) -> SearchResult:
    """Searches by PUCT (Silver et al., 2018), and by Max^n where players' returns are unrelated.

    Each simulation follows the legal action with the highest
    `Q + c_puct * prior * sqrt(N) / (1 + n)`, where `Q` is the mean return for the mover. By
    default each node takes `c_puct` from the spread of its own returns, exact values are proven,
    and the move is the one with the best lower bound. `mcts` describes the other arguments.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape, or a `Tree` to continue.
        key: One key, or one a root.
        num_simulations: New simulations a root. A new root's own evaluation is one of them.
        c_puct: A number, on the scale of the values, gives the textbook's search: it proves
            nothing, plays the most visited move, and its `policy` is the visit shares.
        first_play: An untried action's `Q`: the node's mean value ("parent"), "zero", or a number.
        leaves_per_call: As in `mcts`.
        virtual_loss: Without `c_puct`, it counts standard deviations below the node's value.
        max_actions: As in `mcts`.
        truncate: As in `mcts`.
        temperature: As in `mcts`.
        dirichlet_fraction: As in `mcts`.
        dirichlet_alpha: As in `mcts`.
        capacity: As in `mcts`.
        max_depth: As in `mcts`.
        budget: As in `mcts`.

    Example:
        >>> game, key = jaxmcts.games.ConnectFour(), jax.random.key(0)
        >>> root = functools.reduce(game.step, [0, 6, 0, 6, 0, 5], game.init(key))
        >>> result = jaxmcts.puct(game, jaxmcts.uniform_evaluator(game), root, key,
        ...                       num_simulations=64)
        >>> int(result.action), bool(result.proven[0])
        (0, True)
    """
    return search_by_rule(
        *(game, evaluate, roots, key),
        lambda batch: puct_rules(game, batch, c_puct, first_play),
        num_simulations=num_simulations,
        leaves_per_call=leaves_per_call,
        virtual_loss=virtual_loss,
        max_actions=max_actions,
        truncate=truncate,
        temperature=temperature,
        dirichlet_fraction=dirichlet_fraction,
        dirichlet_alpha=dirichlet_alpha,
        capacity=capacity,
        max_depth=max_depth,
        budget=budget,
    )
