"""What a stone would do on each empty cell of a board, along its row, column and diagonals.

Many board games turn on such lines, and a small network learns them slowly and never exactly.
Each row of the board is the bits of an integer here, so they cost far less than a layer.
"""

import functools
import itertools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Float, UInt

Cells = UInt[Array, "H 2 L"]
"""A set of cells for each of the two sides. The batch comes last, so a CPU vectorises over it."""
Look = Callable[[int, int], Cells]
"""`(down, right) ->` the cells from which one of a set lies that far away."""

LARGEST_SIDE, PLANES = 19, 8
_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)


def fits_lines(shape: tuple[int, ...]) -> bool:
    """Whether an observation of this shape may be a board, with a plane for each side's stones."""
    return len(shape) == 3 and shape[2] == 2 and max(shape) <= LARGEST_SIDE


def _looking_for(stones: Cells, reach: int) -> Look:
    # Without the barrier, XLA tests the board's edge at every use, and does not vectorise.
    padded = lax.optimization_barrier(jnp.pad(stones, [(reach, reach), (0, 0), (0, 0)]))

    def look(down: int, right: int) -> Cells:
        rows = padded[reach + down : reach + down + len(stones)]
        return rows >> np.uint32(right) if right >= 0 else rows << np.uint32(-right)

    return look


def _makes_a_run(own: Look, empty: Look, length: int) -> tuple[Cells, Cells]:
    """Where one more stone would complete a run of this length, and where it leaves one gap."""
    complete = one_gap = none = jnp.zeros_like(own(0, 0))
    for (down, right), first in itertools.product(_DIRECTIONS, range(1 - length, 1)):
        full, nearly = ~none, none  # The run's other cells, so far.
        for n in sorted(set(range(first, first + length)) - {0}):
            stone, gap = own(n * down, n * right), empty(n * down, n * right)
            full, nearly = full & stone, nearly & stone | full & gap
        complete, one_gap = complete | full, one_gap | nearly
    return complete, one_gap


def _encloses(own: Look, other: Look, longest: int) -> Cells:
    """Where one more stone would close off an unbroken run of the other side's."""
    places = []
    for down, right in (*_DIRECTIONS, *((-down, -right) for down, right in _DIRECTIONS)):
        closed = jnp.zeros_like(own(0, 0))  # Whether a run goes on past step `n`, and is closed.
        for n in range(longest, 0, -1):
            closed = other(n * down, n * right) & (own((n + 1) * down, (n + 1) * right) | closed)
        places.append(closed)
    return functools.reduce(operator.or_, places)


def with_lines(board: Float[Array, "L H W 2"]) -> Float[Array, "L W H 8"]:
    """For each side: its stones, and where it would complete a run, nearly do so, or enclose.

    A run has four stones, or three on a board with no room for four, or five on one larger than 8.
    """
    rows, height, width, _ = board.shape
    size, columns = max(height, width, 3), np.arange(width, dtype=np.uint32)
    bits = (board > 0).astype(jnp.uint32) << columns[None, None, :, None]
    stones = bits.sum(2, dtype=jnp.uint32).transpose(1, 2, 0)
    own, other = _looking_for(stones, size - 1), _looking_for(stones[:, ::-1], size - 1)
    free = ~(stones | stones[:, ::-1]) & np.uint32(2**width - 1)
    runs = _makes_a_run(own, _looking_for(free, size - 1), min(size, 4) if size <= 8 else 5)
    found = stones, *(free & cells for cells in (*runs, _encloses(own, other, size - 2)))
    # Without the barrier, XLA works the lines out again for every column that it unpacks.
    words = jnp.concatenate(lax.optimization_barrier(found), 1).reshape(-1, rows).T
    planes = words[:, None] >> columns[None, :, None] & np.uint32(1)
    return planes.reshape(rows, width, height, PLANES).astype(jnp.float32)
