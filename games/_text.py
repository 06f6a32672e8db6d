"""Move notation and board drawing, shared by the games."""

import functools
import re
from collections.abc import Iterable, Sequence
from string import ascii_lowercase
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcts.game import Game, State


def square_name(row: int, column: int) -> str:
    """A column letter and a row number; a1 is the top left."""
    return f"{ascii_lowercase[column]}{row + 1}"


def name_of(action: int, names: Sequence[str]) -> str:
    """The name of an action id."""
    if not 0 <= action < len(names):
        raise ValueError(f"action must be 0 to {len(names) - 1}, got {action}")
    return names[action]


def parse_names(text: str, pattern: str, ids: dict[str, int], expected: str) -> list[int]:
    """Splits `text` into moves that match `pattern`, in either case, and looks up their ids."""
    moves = re.findall(rf"{pattern}|[^\s,]+", text.lower())
    for number, move in enumerate(moves, 1):
        if move not in ids:
            raise ValueError(f"cannot read move {number}, {move!r}: expected {expected}")
    return [ids[move] for move in moves]


def numbered(names: Iterable[str]) -> dict[str, int]:
    """Action ids by name."""
    return {name: action for action, name in enumerate(names)}


class Facts(NamedTuple):
    """What the rules say of one position."""

    observation: Any
    legal: Any
    mover: Any
    over: Any
    rewards: Any


@functools.partial(jax.jit, static_argnums=0)
def _facts(game: Game, state: State) -> Facts:
    members = game.observe, game.legal_actions, game.to_play, game.is_terminal, game.rewards
    return Facts(*(member(state) for member in members))


def facts_of(game: Game, state: State) -> Facts:
    """NumPy arrays from one compiled call, since drawing a tree takes thousands of positions."""
    return Facts(*map(np.asarray, _facts(game, state)))


def status_line(facts: Facts, players: Sequence[Any]) -> str:
    """Who moves, or who has won."""
    if not facts.over:
        return f"{players[int(facts.mover)]} to play"
    return f"{players[int(facts.rewards.argmax())]} wins" if facts.rewards.any() else "draw"


def stones(facts: Facts, first_plane: int = 0, blank: str = ".") -> np.ndarray:
    """X, O or a blank for each cell, from the mover's plane and the opponent's after it."""
    planes, mover = facts.observation[..., first_plane:] > 0, int(facts.mover)
    return np.where(planes[..., mover], "X", np.where(planes[..., 1 - mover], "O", blank))
