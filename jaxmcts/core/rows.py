"""Reductions along a node's edges, in the forms that XLA compiles well for one row or many."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.core.transforms import vary
from jaxmcts.shapes import Array, Float, Int

_REDUCERS = {"sum": (lax.add, 0), "max": (lax.max, -np.inf), "min": (lax.min, np.inf)}


def reduce_together(*requests: tuple[str, Float[Array, "... K"]]) -> list[Float[Array, "... 1"]]:
    """The "sum", "max" or "min" of each array along its last axis, all in one pass."""
    arrays = tuple(array for _, array in requests)
    operations = [_REDUCERS[name][0] for name, _ in requests]
    starts = tuple(np.float32(_REDUCERS[name][1]) for name, _ in requests)

    def combine(left: Any, right: Any) -> tuple[Array, ...]:
        return tuple(operation(a, b) for operation, a, b in zip(operations, left, right))

    totals = lax.reduce(vary(arrays), vary(starts, arrays), combine, (arrays[0].ndim - 1,))
    return [total[..., None] for total in totals]


def best(scores: Float[Array, "... K"]) -> tuple[Int[Array, "..."], Float[Array, "..."]]:
    """The first highest of scores that hold no NaN: its index, and the score."""

    def flip(bits: Array) -> Array:  # Between float bits and integers in the same order.
        return bits ^ (bits >> 31 & 0x7FFFFFFF)

    def combine(left: Any, right: Any) -> tuple[Array, Array]:
        wins = (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))
        return lax.max(left[0], right[0]), lax.select(wins, left[1], right[1])

    axis = scores.ndim - 1
    ranks = flip(lax.bitcast_convert_type(scores, np.int32))
    operands = vary((ranks, lax.broadcasted_iota(np.int32, scores.shape, axis)))
    starts = vary((np.int32(-(2**31)), np.int32(0)), scores)
    rank, index = lax.reduce(operands, starts, combine, (axis,))
    return index, lax.bitcast_convert_type(flip(rank), np.float32)


def own_value(values: Float[Array, "... V"], player: Int[Array, "..."]) -> Float[Array, "..."]:
    """A player's part of a value: `V` is 1 for player 0's side of a zero-sum game, else `P`."""
    if values.shape[-1] == 1:
        return jnp.where(player == 0, values[..., 0], -values[..., 0])
    seats = lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1)
    return jnp.where(seats == player[..., None], values, 0).sum(-1)


def mix_bits(seed: Array, value: Any) -> Array:
    """Hashes a uint32 seed with an integer."""
    x = seed ^ (jnp.asarray(value).astype(jnp.uint32) + 1) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def unit_interval(bits: Array) -> Float[Array, "..."]:
    """Hashed bits as a number strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23
