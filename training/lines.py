"""What a stone would do on each empty cell of a board, along its row, column and diagonals.

Many board games turn on such lines, and a small network learns them slowly and never exactly.
Each row of the board is the bits of an integer here, so they cost far less than a layer.
"""

import functools
import operator
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Float, UInt

Cells = UInt[Array, "H 2 L"]
"""A set of cells for each of the two sides. The batch comes last, so a CPU vectorises over it."""
Look = Callable[[int, int], Cells]
"""`(down, right) ->` the cells from which a stone lies that far away."""

LARGEST_SIDE, PLANES = 19, 6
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


def _makes_a_run(own: Look, length: int) -> Cells:
    """Where one more stone would be part of a run of this length."""
    places = []
    for down, right in _DIRECTIONS:
        for first in range(1 - length, 1):
            steps = [step for step in range(first, first + length) if step]
            places.append(
                functools.reduce(operator.and_, [own(n * down, n * right) for n in steps])
            )
    return functools.reduce(operator.or_, places)


def _encloses(own: Look, other: Look, longest: int) -> Cells:
    """Where one more stone would have an unbroken run of the other side's between it and its own."""
    places = []
    for down, right in (*_DIRECTIONS, *((-down, -right) for down, right in _DIRECTIONS)):
        closed = np.uint32(0)  # Whether the run goes on past step `n`, and is closed there.
        for n in range(longest, 0, -1):
            closed = other(n * down, n * right) & (own((n + 1) * down, (n + 1) * right) | closed)
        places.append(closed)
    return functools.reduce(operator.or_, places)


def with_lines(board: Float[Array, "L H W 2"]) -> Float[Array, "L W H 6"]:
    """Each side's stones, where it would make a run, and where it would enclose the other's.

    A run has four stones, or three on a board with no room for four, or five on one larger than 8.
    """
    rows, height, width, _ = board.shape
    size, columns = max(height, width, 3), np.arange(width, dtype=np.uint32)
    bits = (board > 0).astype(jnp.uint32) << columns[None, None, :, None]
    stones = bits.sum(2, dtype=jnp.uint32).transpose(1, 2, 0)
    own, other = _looking_for(stones, size - 1), _looking_for(stones[:, ::-1], size - 1)
    empty, length = ~(own(0, 0) | other(0, 0)), min(size, 4) if size <= 8 else 5
    found = stones, empty & _makes_a_run(own, length), empty & _encloses(own, other, size - 2)
    # Without the barrier, XLA works the lines out again for every column that it unpacks.
    words = jnp.concatenate(lax.optimization_barrier(found), 1).reshape(-1, rows).T
    planes = words[:, None] >> columns[None, :, None] & np.uint32(1)
    return planes.reshape(rows, width, height, PLANES).astype(jnp.float32)
