"""Othello on bitboards."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.games._bits import (
    Words,
    check_payoff,
    count_bits,
    pack,
    read_bits,
    read_planes,
    u32,
    zero_sum,
)
from jaxmcts.games._symmetry import permute_grid
from jaxmcts.games._text import (
    facts_of,
    name_of,
    numbered,
    parse_names,
    square_name,
    status_line,
    stones,
)
from jaxmcts.shapes import Array, Bool, Float, Int

Board = tuple[Array, Array]
"""The low and high halves of a set of squares."""

_NAMES = [square_name(row, column) for row in range(8) for column in range(8)]
_SQUARES = np.arange(64).reshape(8, 8)

# The four lines lie on an array axis that a reduction joins. Unrolled, XLA would recompute
# them for every consumer.
_STRIDES = np.array([1, 7, 8, 9], u32)
_NO_WRAP = np.array([0x7E7E7E7E, 0x7E7E7E7E, 0xFFFFFFFF, 0x7E7E7E7E], u32)


def _and(a: Board, b: Board) -> Board:
    return a[0] & b[0], a[1] & b[1]


def _or(a: Board, b: Board) -> Board:
    return a[0] | b[0], a[1] | b[1]


def _where(condition: Array, a: Board, b: Board) -> Board:
    return jnp.where(condition, a[0], b[0]), jnp.where(condition, a[1], b[1])


def _shift(board: Board, steps: int) -> Board:
    """Moves every square along each line; a negative `steps` goes towards a1."""
    low, high = board
    bits = _STRIDES * u32(abs(steps))
    if steps > 0:
        return low << bits, high << bits | low >> (32 - bits)
    return low >> bits | high << (32 - bits), high >> bits


def _runs(start: Board, discs: Board, way: int) -> Board:
    """Along each line, the unbroken runs of `discs` that begin next to `start`."""
    discs = discs[0] & _NO_WRAP, discs[1] & _NO_WRAP
    pairs = _and(discs, _shift(discs, way))
    run = _and(discs, _shift(start, way))
    run = _or(run, _and(discs, _shift(run, way)))
    for _ in range(2):
        run = _or(run, _and(pairs, _shift(run, 2 * way)))
    return run


def _join(*lines: Array) -> tuple[Array, ...]:
    """The union over the four lines of each argument, in one kernel."""
    return jax.lax.reduce(
        lines,
        (u32(0),) * len(lines),
        lambda a, b: tuple(x | y for x, y in zip(a, b, strict=True)),
        (0,),
    )


def _flips(move: Board, mine: Board, theirs: Board, way: int) -> Board:
    run = _runs(move, theirs, way)
    low, high = _and(_shift(run, way), mine)
    return jnp.where(low | high == 0, u32(0), run[0]), jnp.where(low | high == 0, u32(0), run[1])


def _reach(mine: Board, theirs: Board) -> Board:
    """Along each line, the squares just past a run that begins next to `mine`."""
    return _or(*(_shift(_runs(mine, theirs, way), way) for way in (1, -1)))


@dataclasses.dataclass(frozen=True)
class Othello:
    """Othello. An action is `8 * row + column`; a player who cannot move is skipped.

    A state is seven words: two each for the mover's discs, the opponent's discs and the legal
    moves, then the mover.

    Attributes:
        payoff: `"win"` pays +1, 0 or -1, and `"margin"` the difference in discs.
    """

    payoff: str = "win"

    num_actions: ClassVar[int] = 64
    num_players: ClassVar[int] = 2
    zero_sum: ClassVar[bool] = True
    num_symmetries: ClassVar[int] = 8

    def __post_init__(self) -> None:
        check_payoff(self.payoff)

    @property
    def max_return(self) -> float | None:
        """A win's payoff, where all wins pay alike."""
        return 1.0 if self.payoff == "win" else None

    def init(self, key: Array) -> Words:
        """The opening position, with black to play."""
        boards = [sum(1 << s for s in board) for board in ((28, 35), (27, 36), (19, 26, 37, 44))]
        halves = [half for board in boards for half in (board & 0xFFFFFFFF, board >> 32)]
        return jnp.asarray(np.array([*halves, 0], u32))

    def step(self, state: Words, action: Int[Array, ""]) -> Words:
        """Places a disc and flips those that it encloses."""
        mine, theirs, player = (state[0], state[1]), (state[2], state[3]), state[6]
        square = jnp.asarray(action).astype(jnp.uint32)
        move = u32(1) << square, u32(1) << (square ^ 32)  # A shift of 32 or more gives 0.
        low, high = _join(*_or(_flips(move, mine, theirs, 1), _flips(move, mine, theirs, -1)))
        mine = _or(_or(mine, move), (low, high))
        theirs = _and(theirs, (~low, ~high))

        empty = ~(mine[0] | theirs[0]), ~(mine[1] | theirs[1])
        reach = _join(*_reach(theirs, mine), *_reach(mine, theirs))
        replies, repeats = _and((reach[0], reach[1]), empty), _and((reach[2], reach[3]), empty)
        can_reply = replies[0] | replies[1] != 0
        return pack(
            [
                *_where(can_reply, theirs, mine),
                *_where(can_reply, mine, theirs),
                *_where(can_reply, replies, repeats),
                player ^ can_reply.astype(jnp.uint32),
            ]
        )

    def to_play(self, state: Words) -> Int[Array, ""]:
        """The mover; 0 is black."""
        return state[6].astype(jnp.int32)

    def legal_actions(self, state: Words) -> Bool[Array, "64"]:
        """The squares that enclose a disc."""
        return read_bits(state, 128 + _SQUARES.ravel())

    def is_terminal(self, state: Words) -> Bool[Array, ""]:
        """Whether neither player can move."""
        return state[4] | state[5] == 0

    def rewards(self, state: Words) -> Float[Array, "2"]:
        """The payoff at the end of the game, and 0 before it."""
        lead = count_bits([state[0], state[1]]) - count_bits([state[2], state[3]])
        lead = jnp.where(self.is_terminal(state), lead, 0)
        return zero_sum(lead, self.to_play(state), self.payoff)

    def observe(self, state: Words) -> Float[Array, "8 8 2"]:
        """The mover's discs and the opponent's, row 1 first."""
        return read_planes(state, np.stack([_SQUARES, 64 + _SQUARES], axis=-1))

    def position_key(self, state: Words) -> Words:
        """The state itself."""
        return state

    def symmetry(
        self, observation: Array, per_action: Array, index: Int[Array, ""]
    ) -> tuple[Array, Array]:
        """The eight rotations and reflections."""
        return (
            permute_grid(observation, (8, 8, 2), 8, index),
            permute_grid(per_action, (8, 8), 8, index),
        )

    def render(self, state: Words) -> str:
        """The board, with X for black and * for a legal move."""
        facts = facts_of(self, state)
        cells = stones(facts)
        cells[facts.legal.reshape(8, 8)] = "*"
        lines = [f"{number} {' '.join(row)}" for number, row in enumerate(cells.tolist(), 1)]
        score = f"X {(cells == 'X').sum()}, O {(cells == 'O').sum()}"
        return "\n".join(["  a b c d e f g h", *lines, f"{score}; {status_line(facts, 'XO')}"])

    def format_move(self, action: int) -> str:
        """The square, such as `f5`."""
        return name_of(action, _NAMES)

    def parse_moves(self, text: str) -> list[int]:
        """Reads squares, as in `f5d6`."""
        return parse_names(text, r"[a-z]\d+", numbered(_NAMES), "a square from a1 to h8")
