"""What random games show of a game, from which a run takes some of its defaults."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.game import Game
from jaxmcts.models.game import GameModel
from jaxmcts.training.lines import fits_lines
from jaxmcts.training.selfplay import SelfPlay, random_step

_GAMES, _MOVES = 32, 256


class Survey(NamedTuple):
    """The findings."""

    length: int
    """The median moves of a game."""
    value_scale: float
    """The root mean square of the returns that are not 0."""
    is_zero_sum: bool
    """Whether the players' returns summed to 0 in every game."""
    is_board: bool
    """Whether the observation is two planes of stones, which never share a cell."""


def _is_board(observations: Any) -> Any:
    first, *others = jax.tree.leaves(observations)
    if others or not fits_lines(first.shape[1:]):
        return False
    stones = first.astype(jnp.float32)
    return ((stones == 0) | (stones == 1)).all() & (stones.sum(-1) <= 1).all()


def survey_game(game: Game) -> Survey:
    """Plays some random games."""
    model = GameModel(game)

    @jax.jit
    def play(key: jax.Array) -> Any:
        def move(carry: Any, key: jax.Array) -> Any:
            states, live, scale = carry
            after = random_step(model, states, key)
            paid = scale[:, None] * after.reward
            is_board = _is_board(jax.vmap(game.observe)(states))
            return (after.state, live & after.live, scale * after.discount), (live, paid, is_board)

        states = SelfPlay(model, NotImplemented).start(key, _GAMES)
        start = states, jnp.ones(_GAMES, bool), jnp.ones(_GAMES, jnp.float32)
        return lax.scan(move, start, jax.random.split(key, _MOVES))[1]

    live, paid, is_board = jax.device_get(play(jax.random.key(0)))
    returns = paid.sum(0, dtype=float)
    is_zero_sum = model.extras.zero_sum or np.allclose(
        returns[:, 0], -returns[:, 1:].sum(1), atol=0
    )
    returns = returns[returns != 0]  # Draws and unfinished games say nothing of a reward's size.
    size = np.sqrt(np.mean(returns**2)) if returns.size else abs(model.extras.max_return or 1)
    return Survey(
        int(np.median(live.sum(0))), float(f"{size:.2g}"), bool(is_zero_sum), bool(is_board.all())
    )
