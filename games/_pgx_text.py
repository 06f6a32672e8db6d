"""The boards of pgx's games as text. pgx turns most boards to face the mover; these do not turn."""

from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any

import numpy as np

from jaxmcts.games._text import Facts, status_line

Lines = list[str]


def _table(
    cells: Any, width: int, labels: Sequence[Any] = (), heading: Sequence[Any] = ()
) -> Lines:
    """Right-aligned columns, with a label before each row and a heading above them."""
    rows = [heading, *np.asarray(cells).tolist()]
    lines = [" ".join(str(cell).rjust(width) for cell in row) for row in rows]
    if labels:
        margin = max(len(str(label)) for label in labels)
        lines = [f"{label:>{margin}} {line}" for label, line in zip(["", *labels], lines)]
    return lines if heading else lines[1:]


def _stones(board: np.ndarray) -> np.ndarray:
    return np.where(board > 0, "X", np.where(board < 0, "O", "."))


def _points(board: np.ndarray) -> Lines:
    """A square board, positive for X. A point's action id is its row's label plus its column's."""
    size = round(board.size**0.5)
    cells = _stones(board).reshape(size, size)
    return _table(cells, len(str(size - 1)), range(0, board.size, size), range(size))


def _signed(seats: np.ndarray) -> np.ndarray:
    return np.where(seats < 0, 0, 1 - 2 * seats)


def _unturned(state: Any) -> np.ndarray:
    """A board that is positive for the mover, made positive for X."""
    return state._x.board * (1 - 2 * state.current_player)


def _hex(state: Any) -> Lines:
    heading, *rows = _points(_unturned(state))
    return [heading, *(row[:4] + " " * number + row[4:] for number, row in enumerate(rows))]


def _chess(board: np.ndarray, seat: int) -> Lines:
    size = round(board.size**0.5)
    ranks = board.reshape(size, size).T
    letters = np.array(list(".PNBRQKkqrbnp"))[-ranks if seat else ranks[::-1]]
    return _table(letters, 1, range(size, 0, -1), ascii_lowercase[:size])


def _shogi(board: np.ndarray, hands: np.ndarray, seat: int, files: int, pieces: str) -> Lines:
    """`pieces` names the mover's codes, which the opponent's follow. Player 0 has the capitals."""
    names = pieces.split(), pieces.lower().split()
    letters = np.array([*names[seat], *names[1 - seat], "."])[board[::-1] if seat else board]
    held = (
        "".join(name * count for name, count in zip(names[side], hands[side ^ seat].tolist()))
        for side in (0, 1)
    )
    rows = _table(letters.reshape(files, -1)[::-1].T, max(map(len, names[0])))
    return [*rows, f"in hand: {''.join(held) or '-'}"]


def _tiles(state: Any) -> Lines:
    return _table(np.where(state._board, (1 << state._board).astype(str), ".").reshape(4, 4), 4)


def _backgammon(state: Any) -> Lines:
    """X moves up from point 1, and O down from point 24."""
    board = state._board
    if state.current_player:
        board = -board[np.r_[23:-1:-1, 25, 24, 27, 26]]
    men = [f"{stone}{abs(count) or ''}" for stone, count in zip(_stones(board), board)]
    points = _table([range(13, 25), men[12:24], men[11::-1], range(12, 0, -1)], 3)
    return [*points, f"bar X {board[24]}, O {-board[25]}; off X {board[26]}, O {-board[27]}"]


_BOARDS: dict[str, Callable[[Any], Lines]] = {
    "2048": _tiles,
    "animal_shogi": lambda s: _shogi(s._board, s._hand, s._turn, 3, "P B R K G"),
    "backgammon": _backgammon,
    "chess": lambda s: _chess(s._x.board, s._x.color),
    "connect_four": lambda s: _table(_stones(_signed(s._x.board)).reshape(6, 7), 1, (), range(7)),
    "gardner_chess": lambda s: _chess(s._board, s._turn),
    "go": lambda s: _points(s._x.board),
    "hex": _hex,
    "othello": lambda s: _points(_unturned(s)),
    "shogi": lambda s: _shogi(
        s._x.board, s._x.hand, s._x.color, 9, "P L N S B R G K +P +L +N +S +B +R"
    ),
    "tic_tac_toe": lambda s: _points(_signed(s._x.board)),
}
_SIDES = dict.fromkeys(("chess", "gardner_chess"), ("white", "black"))
_SIDES |= dict.fromkeys(("shogi", "animal_shogi"), ("black", "white"))


def render(name: str, state: Any, waiting: bool) -> str:
    """The board of pgx's state, in NumPy arrays, and a caption. `waiting` is for chance."""
    facts = Facts(None, None, state.current_player, state.terminated, state.rewards)
    caption = status_line(facts, _SIDES.get(name, "XO"))
    if name == "2048":
        caption = "no move left" if facts.over else "a tile comes" if waiting else "to play"
    elif name == "backgammon" and not facts.over:
        dice = "-".join(str(die + 1) for die in state._playable_dice if die >= 0)
        caption = caption.replace("play", "roll") if waiting else f"{caption} {dice}"
    return "\n".join([*_BOARDS[name](state), caption])
