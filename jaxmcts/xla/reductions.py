"""Reductions along a node's edges, in the forms that XLA compiles well for one row or many."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Float, Int
from jaxmcts.xla.transforms import vary

_OPERATIONS = {"sum": lax.add, "max": lax.max, "min": lax.min}


def _neutral(name: str, dtype: Any) -> np.ndarray:
    top = np.inf if jnp.issubdtype(dtype, np.floating) else np.iinfo(dtype).max
    return np.asarray({"sum": 0, "max": -top, "min": top}[name], dtype)


def _flip(bits: Array) -> Array:
    """Converts between a float's bits and an integer, keeping the order."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def reduce_together(*requests: tuple[str, Float[Array, "... K"]]) -> list[Float[Array, "... 1"]]:
    """The "sum", "max" or "min" of each array along its last axis, all in one pass.

    On a CPU, XLA vectorises a joint reduction of one long row, and not a single one. Floats are
    compared as integers, which needs no test for NaN: the arrays must hold none.
    """
    names, arrays = zip(*requests)
    ranked = [name != "sum" and array.dtype == np.float32 for name, array in requests]
    arrays = tuple(
        _flip(lax.bitcast_convert_type(x, np.int32)) if rank else x
        for x, rank in zip(arrays, ranked)
    )
    starts = tuple(_neutral(name, x.dtype) for name, x in zip(names, arrays))

    def combine(left: Any, right: Any) -> tuple[Array, ...]:
        return tuple(_OPERATIONS[name](a, b) for name, a, b in zip(names, left, right))

    totals = lax.reduce(vary(arrays), vary(starts, arrays), combine, (arrays[0].ndim - 1,))
    return [
        (lax.bitcast_convert_type(_flip(x), np.float32) if rank else x)[..., None]
        for x, rank in zip(totals, ranked)
    ]


def reduce_one(name: str, array: Float[Array, "... K"]) -> Float[Array, "... 1"]:
    """One such reduction, done twice over so that it is a joint one."""
    return lax.max(*reduce_together((name, array), (name, array)))


def best(
    scores: Float[Array, "... K"], places: Int[Array, "... K"] | None = None
) -> tuple[Int[Array, "..."], Float[Array, "..."]]:
    """The highest of scores that hold no NaN: its lowest place (by default, index), and the score.

    Two joint reductions have no branch, and take half the time of `argmax`.
    """
    if places is None:
        places = lax.broadcasted_iota(np.int32, scores.shape, scores.ndim - 1)
    top, last = reduce_together(("max", scores), ("max", places))
    first, top = reduce_together(("min", jnp.where(scores == top, places, last)), ("max", scores))
    return first[..., 0], top[..., 0]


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
