"""Dots-and-Boxes on bitboards."""

import dataclasses
import functools
from string import ascii_lowercase
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from jaxmcts.games._bits import (
    Words,
    bit_masks,
    check_payoff,
    count_bits,
    pack,
    read_bits,
    read_planes,
    zero_sum,
)
from jaxmcts.games._symmetry import images, permute
from jaxmcts.games._text import facts_of, name_of, parse_names, square_name, status_line, stones
from jaxmcts.shapes import Array, Bool, Float, Int

MAX_SIDE = 15
"""The most boxes in a row or column: two rows of dots must fit in a word."""


@dataclasses.dataclass(frozen=True)
class DotsAndBoxes:
    """Dots-and-Boxes. Actions are the horizontal edges row by row, then the vertical ones.

    A move is written as its two dots, such as `a1b1`. Whoever completes a box moves again.

    A state is the observation's four planes, a bit for each dot, then the mover. A plane takes
    a word for each band of rows; the default board is one band. Neighbouring bands both hold
    the edges between them, so a word decides its own boxes.

    Attributes:
        rows: Boxes down the board.
        columns: Boxes across it.
        payoff: `"win"` pays +1, 0 or -1, and `"margin"` the difference in boxes.
    """

    rows: int = 4
    columns: int = 4
    payoff: str = "win"

    num_players: ClassVar[int] = 2
    zero_sum: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_payoff(self.payoff)
        for name, side in (("rows", self.rows), ("columns", self.columns)):
            if side not in range(1, MAX_SIDE + 1):
                raise ValueError(f"{name} must be 1 to {MAX_SIDE}, got {side!r}")

    @property
    def num_actions(self) -> int:
        """The number of edges."""
        return 2 * self.rows * self.columns + self.rows + self.columns

    @property
    def num_symmetries(self) -> int:
        """8 for a square board, else 4."""
        return 8 if self.rows == self.columns else 4

    @property
    def _band_rows(self) -> int:
        return 32 // (self.columns + 1) - 1

    @property
    def _bands(self) -> int:
        return -(-self.rows // self._band_rows)

    @functools.cached_property
    def _used(self) -> np.ndarray:
        """Which cells of the observation are not padding."""
        used = np.ones((self.rows + 1, self.columns + 1, 4), bool)
        used[-1, :, 1:] = used[:, -1, 0] = used[:, -1, 2:] = False
        return used

    @functools.cached_property
    def _edges(self) -> tuple[np.ndarray, ...]:
        """The row, column and plane of each action."""
        plane, row, column = np.nonzero(self._used[..., :2].transpose(2, 0, 1))
        return row, column, plane

    def _positions(self, upper: bool = False) -> np.ndarray:
        """The bit of each cell of the observation. `upper` takes shared edges' other copy."""
        row, column, plane = np.indices(self._used.shape)
        band = np.clip((row - (upper & (plane == 0))) // self._band_rows, 0, self._bands - 1)
        bit = (row - band * self._band_rows) * (self.columns + 1) + column
        return np.where(self._used, 32 * (plane * self._bands + band) + bit, -1)

    def _boxes(self, state: Words) -> tuple[list[Array], list[Array]]:
        """The mover's words and the opponent's."""
        n = self._bands
        return [state[i] for i in range(2 * n, 3 * n)], [state[i] for i in range(3 * n, 4 * n)]

    @property
    def max_return(self) -> float | None:
        """A win's payoff, where all wins pay alike."""
        return 1.0 if self.payoff == "win" else None

    def init(self, key: Array) -> Words:
        """The empty board."""
        return jnp.zeros(4 * self._bands + 1, jnp.uint32)

    def step(self, state: Words, action: Int[Array, ""]) -> Words:
        """Draws an edge and claims the boxes that it completes."""
        n = self._bands
        lower, upper = (bit_masks(self._positions(up)[self._edges], 2 * n) for up in (False, True))
        edges = [
            state[i] | jnp.take(masks, action, mode="clip") for i, masks in enumerate(lower | upper)
        ]
        mine, theirs = self._boxes(state)
        gained = jnp.uint32(0)
        for band, (across, down) in enumerate(zip(edges[:n], edges[n:], strict=True)):
            closed = across & across >> (self.columns + 1) & down & down >> 1
            gained |= closed & ~(mine[band] | theirs[band])
            mine[band] = closed & ~theirs[band]
        passes = gained == 0
        boxes = [jnp.where(passes, a, b) for a, b in zip(theirs + mine, mine + theirs, strict=True)]
        return pack([*edges, *boxes, state[4 * n] ^ passes.astype(jnp.uint32)])

    def to_play(self, state: Words) -> Int[Array, ""]:
        """The mover."""
        return state[4 * self._bands].astype(jnp.int32)

    def legal_actions(self, state: Words) -> Bool[Array, "A"]:
        """The edges not yet drawn."""
        return ~read_bits(state, self._positions()[self._edges])

    def is_terminal(self, state: Words) -> Bool[Array, ""]:
        """Whether every box is taken."""
        mine, theirs = self._boxes(state)
        return count_bits(mine + theirs) == self.rows * self.columns

    def rewards(self, state: Words) -> Float[Array, "2"]:
        """The payoff at the end of the game, and 0 before it."""
        mine, theirs = self._boxes(state)
        lead = jnp.where(self.is_terminal(state), count_bits(mine) - count_bits(theirs), 0)
        return zero_sum(lead, self.to_play(state), self.payoff)

    def observe(self, state: Words) -> Float[Array, "rows+1 columns+1 4"]:
        """Horizontal edges, vertical edges, the mover's boxes and the opponent's."""
        return read_planes(state, self._positions())

    def position_key(self, state: Words) -> Words:
        """The state itself."""
        return state

    def symmetry(
        self, observation: Array, per_action: Array, index: Int[Array, ""]
    ) -> tuple[Array, Array]:
        """The board's rotations and reflections."""
        cells = np.arange(self._used.size).reshape(self._used.shape)
        parts = cells[:, :-1, 0], cells[:-1, :, 1], cells[:-1, :-1, 2:]
        sources = np.stack([cells] * self.num_symmetries)
        moved = zip(*(images(part, self.num_symmetries) for part in parts), strict=True)
        for i, (across, down, boxes) in enumerate(moved):
            if i >= 4:  # A transpose exchanges the two kinds of edge.
                across, down = down, across
            sources[i, :, :-1, 0], sources[i, :-1, :, 1] = across, down
            sources[i, :-1, :-1, 2:] = boxes
        action_at = np.zeros(cells.size, int)
        action_at[cells[self._edges]] = np.arange(self.num_actions)
        actions = action_at[sources.reshape(len(sources), -1)[:, cells[self._edges]]]
        return permute(observation, sources, index), permute(per_action, actions, index)

    def render(self, state: Words) -> str:
        """The board, with X in player 0's boxes."""
        facts = facts_of(self, state)
        planes, owners = facts.observation > 0, stones(facts, first_plane=2, blank=" ")
        lines = ["   " + "   ".join(ascii_lowercase[: self.columns + 1])]
        for row, cells in enumerate(planes):
            lines.append(f"{row + 1:2} " + "".join("+---" if c[0] else "+   " for c in cells))
            walls = np.where(cells[:, 1], "|", " ")
            boxes = zip(walls, owners[row], strict=True)
            lines.append("   " + "".join(f"{wall} {owner} " for wall, owner in boxes))
        score = f"X {(owners == 'X').sum()}, O {(owners == 'O').sum()}"
        lines[-1] = f"{score}; {status_line(facts, 'XO')}"
        return "\n".join(line.rstrip() for line in lines)

    @functools.cached_property
    def _dots(self) -> list[tuple[str, str]]:
        """The two ends of each edge."""
        return [
            (square_name(row, column), square_name(row + down, column + 1 - down))
            for row, column, down in zip(*self._edges, strict=True)
        ]

    def format_move(self, action: int) -> str:
        """The edge's two dots, such as `a1b1`."""
        return name_of(action, [a + b for a, b in self._dots])

    def parse_moves(self, text: str) -> list[int]:
        """Reads pairs of dots, in either order, as in `a1b1 b2-b1`."""
        ids = {name: i for i, (a, b) in enumerate(self._dots) for name in (a + b, b + a)}
        last = square_name(self.rows, self.columns)
        expected = f"two neighbouring dots from a1 to {last}, such as a1b1"
        return parse_names(text.replace("-", ""), r"[a-z]\d+[a-z]\d+", ids, expected)
