"""One position, stepped and searched from the host. Each job is a single compiled call."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.arena.agent import Agent
from jaxmcts.game import Game, State, extras
from jaxmcts.inspection import principal_variation
from jaxmcts.models.game import GameModel
from jaxmcts.result import SearchResult, Status
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import CHANCE, TERMINAL
from jaxmcts.view import one_tree


class Position(NamedTuple):
    """A state and what the rules say of it, in NumPy arrays."""

    state: State
    mover: Int[np.ndarray, ""]
    over: Bool[np.ndarray, ""]
    chance: Bool[np.ndarray, ""]
    legal: Bool[np.ndarray, "A"]
    odds: Float[np.ndarray, "num_outcomes"] | None
    rewards: Float[np.ndarray, "P"]


@functools.partial(jax.jit, static_argnums=0)
def _arrive(game: Game, state: State, action: Int[Array, ""], seed: Int[Array, ""]) -> Position:
    """The position after `action`, or with -1 the start."""
    model, first = GameModel(game), game.init(jax.random.key(seed))
    state = jax.tree.map(lambda x, y: jnp.where(action < 0, x, y)[None], first, state)
    node = model.step(state, action[None])
    odds = model.outcome_probabilities(node.state) if model.extras.is_chance else None
    over, chance = node.flags & TERMINAL != 0, node.flags & CHANCE != 0
    legal, rewards = model.legal_actions(node.state), jax.vmap(game.rewards)(node.state)
    fields = node.state, node.player, over, chance, legal, odds, rewards
    return Position(*jax.tree.map(lambda x: x[0], fields))


def start(game: Game, seed: int) -> Position:
    """The starting position."""

    def zeros(like: Any) -> Any:  # NumPy's compile nothing, but hold no random key.
        is_key = jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key)
        return (jnp.zeros if is_key else np.zeros)(like.shape, like.dtype)

    blank = jax.tree.map(zeros, GameModel(game).state_type)
    return jax.device_get(_arrive(game, blank, np.int32(-1), np.int32(seed)))


def step(game: Game, position: Position, action: int) -> Position:
    """The position after an action or an outcome. Raises `ValueError` if it is not legal."""
    if position.over:
        raise ValueError("the game is already over")
    allowed: Any = position.odds if position.chance else position.legal
    if not 0 <= action < len(allowed):
        raise ValueError(f"{action} is not an id from 0 to {len(allowed) - 1}")
    if not allowed[action]:
        text = extras(game)
        name = (text.format_outcome if position.chance else text.format_move)(action)
        raise ValueError(f"{name} is not legal here")
    return jax.device_get(_arrive(game, position.state, np.int32(action), np.int32(0)))


def parse_moves(game: Game, text: str) -> list[int]:
    """Reads the game's notation, or ids where it has none."""
    if parse := extras(game).parse_moves:
        return parse(text)
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise ValueError(f"cannot read {text!r}: this game's moves are action ids, such as 0")
    return [int(word) for word in words]


def replay(game: Game, text: str, seed: int) -> list[Position]:
    """The start, and the position after each move in `text`."""
    actions, line = parse_moves(game, text), [start(game, seed)]
    for number, action in enumerate(actions, 1):
        try:
            line.append(step(game, line[-1], action))
        except ValueError as error:
            raise ValueError(f"move {number}: {error}") from None
    return line


@functools.partial(jax.jit, static_argnums=0)
def _analyse(game: Game, agent: Agent, state: State, seed: Int[Array, ""]) -> Any:
    states = jax.tree.map(lambda x: x[None], state)
    result = agent.think(game, states, jax.random.key(seed)[None])
    result = one_tree(result, (0,) * result.tree.size.ndim)
    return result, principal_variation(result)


def analyse(
    game: Game, agent: Agent, position: Position, seed: int
) -> tuple[SearchResult, Int[np.ndarray, "length"]]:
    """A search's result and principal variation. Under fog the tree is the first world's."""
    if position.over:
        raise ValueError("the game is over, so there is no move to search for")
    if position.chance:
        raise ValueError("chance moves next: add its outcome to the moves")
    result, line = jax.device_get(_analyse(game, agent, position.state, np.int32(seed)))
    if result.status & Status.NON_FINITE:
        raise ValueError("the network gave a NaN or an infinite number")
    return result, line
