"""The action mask and the observation of pgx's chess, in forms that XLA compiles well."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.games._bits import bit_masks
from jaxmcts.games._chess_moves import PAWN
from jaxmcts.shapes import Array, Bool, Float, Int, UInt


def action_mask(board: Int[Array, "64"], targets: UInt[Array, "128"]) -> Bool[Array, "4672"]:
    """73 planes for each square, of which the first nine are underpromotions."""
    from pgx._src.games.chess import FROM_PLANE

    masks = bit_masks(np.asarray(FROM_PLANE), 2)
    pawn = -(board == PAWN).astype(jnp.uint32)
    fits = pawn[:, None] | -(np.arange(73) >= 9).astype(np.uint32)[None]
    low, high = targets[:64, None], targets[64:, None]
    mask = fits & (low & masks[0] | high & masks[1]) != 0
    return jax.lax.optimization_barrier(mask).ravel()  # A flat loop would divide by 73.


def observation(x: Any) -> Float[Array, "8 8 119"]:
    """Pgx's planes, written once in their final order instead of stacked and transposed."""
    from pgx._src.games.chess import MAX_TERMINATION_STEPS

    low, high = jax.lax.optimization_barrier(jnp.asarray(x.hash_history).T)
    repeats = jnp.sum((low[:8, None] == low[None]) & (high[:8, None] == high[None]), 1) > 1
    repeats &= low[:8] | high[:8] != 0
    steps = jnp.float32(x.step_count) / MAX_TERMINATION_STEPS
    clock = jnp.float32(x.halfmove_count) / 100
    parts = ~repeats, repeats, x.color, steps, x.castling_rights, clock
    values = jnp.concatenate([jnp.ravel(jnp.float32(part)) for part in parts])
    values = jax.lax.optimization_barrier(values)
    # Planes that hold one number. Ending on a reduction stops XLA redoing this for each square.
    places = np.r_[12:112:14, 13:112:14, 112:119][:, None] == np.arange(119)
    planes = jnp.max(jnp.where(places, values[:, None], 0), 0)

    # A square's last eight pieces fit in a word, four bits each.
    ages = np.arange(0, 32, 4, dtype=np.uint32)
    pieces = jnp.sum(jnp.uint32(x.board_history + 6) << ages[:, None], 0, jnp.uint32)
    # Each age has a plane for each piece, then two that code 15 leaves to `planes`.
    shifts = np.pad(np.repeat(ages, 14), (0, 7))
    codes = np.array([*range(7, 13), *range(5, -1, -1), 15, 15] * 8 + [15] * 7, np.uint32)
    found = jnp.rot90(pieces.reshape(8, 8))[..., None] >> shifts[None, None] & 15
    return jnp.where(found == codes[None, None], jnp.float32(1), planes[None, None])
