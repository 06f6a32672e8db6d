"""Evaluators that need no training."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmcts.arrays import where_rows
from jaxmcts.checks import count_option
from jaxmcts.game import Game
from jaxmcts.hashing import mix_bits, seeds_of
from jaxmcts.leaves import Evaluator, Leaves
from jaxmcts.models.game import GameModel
from jaxmcts.shapes import Array
from jaxmcts.tree import TERMINAL, has, own_value
from jaxmcts.xla.transforms import anywhere, loop


def _check_not_leaves(game: Any, name: str) -> None:
    if isinstance(game, Leaves):
        raise TypeError(f"{name} makes an evaluator: give the search {name}(game)")


def uniform_evaluator(game: Game) -> Evaluator:
    """Equal priors and the value 0, so that a search learns from rewards alone."""
    _check_not_leaves(game, "uniform_evaluator")
    players = () if game.num_players <= 2 else (game.num_players,)

    def evaluate(leaves: Leaves) -> tuple[Array, Array]:
        logits = jnp.zeros(leaves.action_mask.shape, jnp.float32)
        return logits, jnp.zeros((len(logits), *players), jnp.float32)

    return evaluate


def rollout_evaluator(game: Game, *, num_rollouts: int = 1, max_steps: int = 1000) -> Evaluator:
    """Equal priors, and as value the mean return of random play.

    Args:
        game: The rules.
        num_rollouts: Games played from each leaf.
        max_steps: Steps after which a game is left, with the rewards that it has paid so far.
    """
    _check_not_leaves(game, "rollout_evaluator")
    model, uniform = GameModel(game), uniform_evaluator(game)
    count = count_option("num_rollouts", num_rollouts)
    max_steps = count_option("max_steps", max_steps)

    def evaluate(leaves: Leaves) -> tuple[Array, Array]:
        state, seeds = jax.tree.map(
            lambda x: x.repeat(count, 0), (leaves.state, seeds_of(leaves.key))
        )
        seeds = mix_bits(seeds, jnp.arange(len(seeds), dtype=jnp.int32) % count)

        def going(carry: Any) -> Array:
            return (carry[0] < max_steps) & anywhere(~has(carry[2], TERMINAL))

        def play(carry: Any) -> Any:
            steps, state, flags, total, scale = carry
            live = ~has(flags, TERMINAL)
            action = model.random_action(state, flags, mix_bits(seeds, steps))
            node = model.step(state, jnp.where(live, action, -1))
            total = where_rows(live, total + scale[:, None] * node.reward, total)
            return steps + 1, node.state, node.flags, total, scale * node.discount

        start = model.describe(state)
        zero, one = jnp.zeros_like(start.reward), jnp.ones_like(start.discount)
        total = loop(going, play, (jnp.int32(0), state, start.flags, zero, one), seeds)[3]
        value = total.reshape(len(leaves.to_play), count, -1).mean(1)
        if model.num_values == 1:
            value = own_value(value, leaves.to_play)
        return uniform(leaves)[0], value

    return evaluate
