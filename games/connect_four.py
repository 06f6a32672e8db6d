"""Connect-4 on bitboards."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxmcts.games._bits import Words, pack, read_bits, read_planes, u32, zero_sum
from jaxmcts.games._symmetry import permute_grid
from jaxmcts.games._text import facts_of, name_of, numbered, parse_names, status_line, stones
from jaxmcts.shapes import Array, Bool, Float, Int

_NAMES = "1234567"
_CELLS = 8 * np.arange(5, -1, -1)[:, None] + np.arange(7)
_UPPER_ROWS, _TOP_ROW = u32(0x7F7F), u32(0x7F00)
_PLAYER_BIT, _LOST_BIT = 30, 31


def _has_four(low: Array, high: Array) -> Bool[Array, ""]:
    """Whether one side's stones hold a line. The unused eighth column stops lines wrapping."""
    lines = jnp.uint32(0)
    for stride in (1, 7, 8, 9):
        pairs_low = low & (low >> stride | high << (32 - stride))
        pairs_high = high & high >> stride
        lines |= pairs_low & (pairs_low >> 2 * stride | pairs_high << (32 - 2 * stride))
        if stride == 1:  # Only a horizontal line fits in the top two rows.
            lines |= pairs_high & pairs_high >> 2
    return lines != 0


@dataclasses.dataclass(frozen=True)
class ConnectFour:
    """Connect-4. An action is a column, 0 to 6, and is written 1 to 7.

    A state is four words: the low and high halves of the mover's stones, then the opponent's.
    A row is a byte, bottom row first. The last word's top bits hold the mover and whether the
    mover has lost.
    """

    num_actions: ClassVar[int] = 7
    num_players: ClassVar[int] = 2
    zero_sum: ClassVar[bool] = True
    num_symmetries: ClassVar[int] = 2
    max_return: ClassVar[float] = 1.0

    def init(self, key: Array) -> Words:
        """The empty board."""
        return jnp.zeros(4, jnp.uint32)

    def step(self, state: Words, action: Int[Array, ""]) -> Words:
        """Drops a stone."""
        low, high, other_low, other_high = state
        column = u32(0x01010101) << jnp.asarray(action).astype(jnp.uint32)
        free_low = column & ~(low | other_low)
        free_high = jnp.where(free_low == 0, column & ~(high | other_high) & _UPPER_ROWS, u32(0))
        low |= free_low & -free_low
        high |= free_high & -free_high
        player = ~other_high & u32(1 << _PLAYER_BIT)
        lost = _has_four(low, high).astype(jnp.uint32) << _LOST_BIT
        return pack([other_low, other_high & _UPPER_ROWS, low, high | player | lost])

    def to_play(self, state: Words) -> Int[Array, ""]:
        """The mover."""
        return (state[3] >> _PLAYER_BIT & 1).astype(jnp.int32)

    def _open_columns(self, state: Words) -> Array:
        return jnp.where(state[3] >> _LOST_BIT == 0, ~(state[1] | state[3]) & _TOP_ROW, u32(0))

    def legal_actions(self, state: Words) -> Bool[Array, "7"]:
        """The columns with room; none once the game is over."""
        return read_bits([self._open_columns(state)], 8 + np.arange(7))

    def is_terminal(self, state: Words) -> Bool[Array, ""]:
        """Whether there is a line of four, or the board is full."""
        return self._open_columns(state) == 0

    def rewards(self, state: Words) -> Float[Array, "2"]:
        """+1 for the winner and -1 for the loser."""
        return zero_sum(-(state[3] >> _LOST_BIT).astype(jnp.int32), self.to_play(state), "margin")

    def observe(self, state: Words) -> Float[Array, "6 7 2"]:
        """The mover's stones and the opponent's, top row first."""
        return read_planes(state, np.stack([_CELLS, 64 + _CELLS], axis=-1))

    def position_key(self, state: Words) -> Words:
        """The state itself."""
        return state

    def symmetry(
        self, observation: Array, per_action: Array, index: Int[Array, ""]
    ) -> tuple[Array, Array]:
        """Index 1 mirrors the board."""
        return (
            permute_grid(observation, (6, 7, 2), 2, index),
            permute_grid(per_action, (1, 7), 2, index),
        )

    def render(self, state: Words) -> str:
        """The board, with X for player 0."""
        facts = facts_of(self, state)
        lines = [" ".join(row) for row in [*stones(facts).tolist(), _NAMES]]
        return "\n".join([*lines, status_line(facts, "XO")])

    def format_move(self, action: int) -> str:
        """The column, from 1."""
        return name_of(action, _NAMES)

    def parse_moves(self, text: str) -> list[int]:
        """Reads columns, as in `4453`."""
        return parse_names(text, r"\d", numbered(_NAMES), "a column from 1 to 7")
