"""Legal chess moves from pins and attacked squares, for pgx's board.

pgx plays 200 candidate moves to see which leave the king safe; this reads the same answer off
bitboards. The mover's pieces are positive and move up. A square is `8 * file + rank`. A set of
squares is two uint32 words on the leading axis, so `[2, 64]` is a set for each square.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.games._bits import bit_masks, u32
from jaxmcts.shapes import Array, Bool, Int, UInt

PAWN, KNIGHT, BISHOP, ROOK, QUEEN, KING = range(1, 7)

_SQUARES = np.arange(64, dtype=np.int32)
_BIT = bit_masks(_SQUARES, 2)
# Steps in file and rank. Even ones are a rook's, and the first four raise the square's number.
_DIRECTIONS = np.array([(0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1), (-1, 0), (-1, 1)])
_STRAIGHT, _RISING = np.arange(8) % 2 == 0, np.arange(8) < 4


def _sets(members: np.ndarray) -> np.ndarray:
    """Bool `[..., 64]` as sets, `[2, ...]`."""
    return np.moveaxis(members.astype(u32) @ _BIT.T, -1, 0)


class _Tables(NamedTuple):
    rays: np.ndarray  # [2, direction, square]
    between: np.ndarray  # [king, 2, square]: strictly between the two.
    spoke: np.ndarray  # [king, 2, square]: the king's ray that passes the square.
    knight: np.ndarray  # [2, square], as are the rest.
    king: np.ndarray
    push: np.ndarray
    double_push: np.ndarray
    pawn: np.ndarray
    enemy_pawn: np.ndarray


@functools.cache
def _tables() -> _Tables:
    file, rank = (axis[None] - axis[:, None] for axis in divmod(_SQUARES, 8))
    distance = np.maximum(abs(file), abs(rank))
    rays = np.stack([(file == f * distance) & (rank == r * distance) for f, r in _DIRECTIONS])
    rays &= distance > 0
    spoke = (rays[:, :, :, None] & rays[:, :, None]).any(0)
    between = spoke & (distance[:, None] < distance[:, :, None])
    return _Tables(
        rays=_sets(rays),
        between=_sets(between).swapaxes(0, 1),
        spoke=_sets(spoke).swapaxes(0, 1),
        knight=_sets(abs(file * rank) == 2),
        king=_sets(distance == 1),
        push=_sets((file == 0) & (rank == 1)),
        double_push=_sets((file == 0) & (rank == 2) & (_SQUARES[:, None] % 8 == 1)),
        pawn=_sets((abs(file) == 1) & (rank == 1)),
        enemy_pawn=_sets((abs(file) == 1) & (rank == -1)),
    )


def _keep(where: Array, sets: Array | np.ndarray) -> Array:
    """Each square's set, or the empty set where the square's flag is false."""
    return jnp.where(where[None], sets, u32(0))


def _union(sets: Array) -> Array:
    """The union along axis 1, which stays as an axis of one."""
    return lax.reduce(sets, u32(0), lax.bitwise_or, (1,))[:, None]


def _meets(a: Array | np.ndarray, b: Array | np.ndarray) -> Array:
    return jnp.not_equal(a[0] & b[0] | a[1] & b[1], 0)


def _single(square: Array) -> Array:
    """The set of one square, `[2, 1]`; empty if the square is negative."""
    return u32(1) << (square - np.array([[0], [32]], np.int32)).astype(jnp.uint32)


def _slides(rays: Array, occupied: Array) -> Array:
    """The union of each square's rays, each cut after its first occupied square."""
    rising = _RISING[None, :, None]
    blockers = rays & occupied[:, None]
    reach = jnp.where(rising, blockers ^ (blockers - 1), ~(u32(2**31 - 1) >> lax.clz(blockers)))
    earlier = np.where(rising == np.array([False, True])[:, None, None], _tables().rays[::-1], 0)
    shadowed = earlier & occupied[::-1, None] != 0
    return _union(jnp.where(shadowed, u32(0), rays & reach))[:, 0]


def legal_targets(
    board: Int[Array, "64"], castling: Bool[Array, "2"], en_passant: Int[Array, ""]
) -> UInt[Array, "2 64"]:
    """Where the piece on each square may move.

    Args:
        board: Pieces by square.
        castling: The mover's rights, queenside first.
        en_passant: The square that a pawn has just passed over, or -1.
    """
    tables = _tables()
    piece, mine, theirs = abs(board), board > 0, board < 0
    own, enemy = _union(_keep(mine, _BIT)), _union(_keep(theirs, _BIT))
    king_square = jnp.max(jnp.where(board == KING, _SQUARES, 0))
    king, occupied = _single(king_square), own | enemy

    slider = np.where(_STRAIGHT, ROOK, BISHOP).astype(np.int32)[:, None]
    rays = _keep((piece[None] == slider) | (piece[None] == QUEEN), tables.rays)
    leaps = _keep(piece == KNIGHT, tables.knight) | _keep(piece == KING, tables.king)
    leaps |= _keep(board == PAWN, tables.pawn) | _keep(board == -PAWN, tables.enemy_pawn)
    # The enemy sees through the king, who cannot retreat along the line of a check.
    attacks = leaps | _slides(rays, occupied & ~_keep(theirs, king))
    danger = _union(_keep(theirs, attacks))

    between = jnp.asarray(tables.between)[king_square]
    aims = theirs & _meets(_union(rays)[:, 0] | leaps, king)
    screens = lax.population_count(between & occupied)
    screens = screens[0] + screens[1]
    pinned = _union(_keep(aims & (screens == 1), between))
    ignores_check = _union(_keep(aims & (screens == 0), ~(between | _BIT)))

    pushes = tables.push | _keep(~_meets(tables.push, occupied), tables.double_push)
    moves = jnp.where((board == PAWN)[None], attacks & enemy | pushes & ~occupied, attacks & ~own)
    off_pin = _keep(_meets(pinned, _BIT), ~jnp.asarray(tables.spoke)[king_square])
    moves &= ~jnp.where((board == KING)[None], danger, ignores_check | off_pin)

    def special_moves(source: Array, right: Array, corner: Array, *castle: Array) -> Array:
        """Adds one side's capture en passant and its castling."""
        # En passant empties two squares at once, so test the king after it.
        after = occupied & ~(_single(source) | _single(en_passant - 1)) | _single(en_passant)
        exposed = jnp.any(aims & _meets(after, _BIT) & ~_meets(after, between))
        captures = (source == _SQUARES) & (board == PAWN) & (en_passant >= 0) & ~exposed
        gap, path, target = castle
        castles = right & (corner == ROOK) & ~_meets(occupied, gap) & ~_meets(danger, path)
        castles &= (_SQUARES == 32) & (board == KING)
        return _keep(mine, moves | _keep(captures, _single(en_passant)) | _keep(castles, target))

    # Ending on a reduction stops XLA from recomputing all this for each action of the mask.
    files = ("bcd", "fg"), ("cde", "efg"), ("c", "g")
    sides = jax.vmap(special_moves, out_axes=1)(
        en_passant + np.array([-9, 7], np.int32),
        castling,
        board[::56],
        *(jnp.asarray(np.stack([_first_rank(side) for side in pair])) for pair in files),
    )
    return _union(sides)[:, 0]


def _first_rank(files: str) -> np.ndarray:
    return _sets(np.isin(_SQUARES, [8 * "abcdefgh".index(file) for file in files]))[:, None]
