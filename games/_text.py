"""Move notation and board drawing, shared by the games."""

import re
from collections.abc import Iterable, Sequence
from string import ascii_lowercase
from typing import Any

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


def status_line(game: Game, state: State, players: Sequence[Any]) -> str:
    """Who moves, or who has won."""
    if not game.is_terminal(state):
        return f"{players[int(game.to_play(state))]} to play"
    rewards = np.asarray(game.rewards(state))
    return f"{players[int(rewards.argmax())]} wins" if rewards.any() else "draw"


def stones(game: Game, state: State) -> np.ndarray:
    """X, O or a dot for each cell, from the mover's and the opponent's planes."""
    planes = np.asarray(game.observe(state)) > 0
    mover = int(game.to_play(state))
    return np.select([planes[..., mover], planes[..., 1 - mover]], ["X", "O"], ".")
