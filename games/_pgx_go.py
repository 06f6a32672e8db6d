"""Moves in Go, on pgx's state.

A point of its board holds 0, or the number of a chain, which is negative for white. pgx compares
every point with every chain to count liberties; this gathers them in one pass.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Bool, Float, Int


def _around(values: Array, size: int, edge: Any) -> Array:
    """Each point's four neighbours, `[4, size * size]`, with `edge` for those off the board."""
    grid = jnp.pad(values.reshape(size, size), 1, constant_values=edge)
    sides = grid[:-2, 1:-1], grid[2:, 1:-1], grid[1:-1, :-2], grid[1:-1, 2:]
    return jnp.concatenate([side[None] for side in sides]).reshape(4, -1)


def _own_sign(x: Any) -> Int[Array, ""]:
    return 1 - 2 * x.color


def _place(x: Any, point: Int[Array, ""], size: int) -> Any:
    """Puts down a stone, joins its chains, and takes the chains that it leaves no liberty."""
    points, sign = jnp.arange(size**2, dtype=jnp.int32), _own_sign(x)
    beside = _around(points, size, -1).T[point]
    board = jnp.asarray(x.board) * sign  # The mover's chains are positive.
    chains = jnp.where(beside >= 0, board[beside], 0)
    members = lax.optimization_barrier(chains)[:, None] == board[None]

    breathes = _around(lax.optimization_barrier((board == 0) & (points != point)), size, False).any(
        0
    )
    taken = members & ((chains < 0) & ~(members & breathes[None]).any(1))[:, None]
    joined = (members & (chains > 0)[:, None]).any(0) | (points == point)
    number = jnp.min(jnp.where(chains > 0, chains, point + 1), initial=point + 1)
    count = taken.sum(dtype=jnp.int32)  # As in pgx, a chain counts once for each side it touches.
    is_ko = ((beside < 0) | (chains < 0)).all() & (count == 1)
    return x._replace(
        board=sign * jnp.where(joined, number, jnp.where(taken.any(0), 0, board)),
        num_captured=x.num_captured + jnp.where(np.arange(2) == x.color, count, 0),
        consecutive_pass_count=jnp.int32(0),
        ko=jnp.where(is_ko, jnp.max(jnp.where(taken, points[None], 0)), -1),
    )


def play(x: Any, action: Int[Array, ""], size: int) -> Any:
    """The position after a stone or a pass, with its history."""
    from pgx._src.games.go import _compute_hash, _is_psk

    passed = x._replace(consecutive_pass_count=x.consecutive_pass_count + 1, ko=jnp.int32(-1))
    x = jax.tree.map(partial(jnp.where, action < size**2), _place(x, action, size), passed)
    x = x._replace(board=lax.optimization_barrier(x.board))
    x = x._replace(
        board_history=jnp.concatenate([jnp.sign(x.board)[None], x.board_history[:-1]]),
        hash_history=x.hash_history.at[x.step_count].set(_compute_hash(x)),
    )
    return x._replace(is_psk=_is_psk(x), step_count=x.step_count + 1)


def legal_actions(x: Any, size: int) -> Bool[Array, "size*size+1"]:
    """The empty points where a stone would have a liberty, apart from a ko; and passing."""
    points, empty = np.arange(size**2, dtype=np.int32), x.board == 0

    def highest(order: np.ndarray) -> Array:
        near = _around(jnp.where(empty, order, -(size**2)), size, -(size**2)).max(0)
        return jax.ops.segment_max(near, abs(x.board), size**2 + 1)

    # A chain has one liberty if its highest and its lowest are the same.
    in_atari = (highest(points) == -highest(-points))[abs(x.board)]
    helps = empty | (in_atari == (x.board * _own_sign(x) < 0))
    mask = empty & _around(lax.optimization_barrier(helps), size, False).any(0) & (points != x.ko)
    return jnp.append(mask, True)


def rewards(rules: Any, x: Any, over: Bool[Array, ""]) -> Float[Array, "2"]:
    """Pgx's rewards. Under `vmap`, a loop can skip the scoring where `lax.cond` cannot."""

    def score(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Reading the carry keeps XLA from moving the work out of the loop.
        return ~carry[0], rules.rewards(x._replace(board=jnp.where(carry[0], x.board, 0)))

    nothing = jnp.zeros_like(x.num_captured, jnp.float32)
    return lax.while_loop(lambda carry: carry[0], score, (over, nothing))[1]
