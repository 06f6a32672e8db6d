"""Finds positions that a search has met before, so that each is evaluated once."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmcts.hashing import mix_bits
from jaxmcts.shapes import Array, Int, UInt
from jaxmcts.xla.indexing import read

_BUCKETS_PER_NODE = 6


class Seen(NamedTuple):
    """A hash table over the places of a queue. A bucket keeps the first position that lands in it.

    Keys are compared whole, so a collision can only cost a second evaluation.
    """

    buckets: Int[Array, "B"]
    keys: UInt[Array, "M W"]
    first: Int[Array, "M"]
    """The first place that holds each place's position."""


def nothing_seen(places: int, words: int) -> Seen:
    """An empty table for keys of `words` uint32."""
    buckets = jnp.full(min(_BUCKETS_PER_NODE * places, 2**30), places, jnp.int32)
    return Seen(buckets, jnp.zeros((places, words), jnp.uint32), jnp.zeros(places, jnp.int32))


def first_occurrence(
    seen: Seen, keys: UInt[Array, "L W"], start: Int[Array, ""], count: Int[Array, ""]
) -> tuple[Seen, Int[Array, "L"]]:
    """Records the keys of `count` places from `start`, and finds where each first occurred."""
    keys, places = keys.astype(jnp.uint32), start + lax.iota(jnp.int32, len(keys))
    salts = mix_bits(jnp.uint32(0), lax.broadcasted_iota("int32", keys.shape, 1))
    hashes = mix_bits(salts, keys).sum(-1, dtype=jnp.uint32)
    bucket = lax.rem(hashes, jnp.uint32(len(seen.buckets))).astype(jnp.int32)
    entries = jnp.where(places < start + count, places, len(seen.first))
    buckets = seen.buckets.at[bucket].min(entries, mode="promise_in_bounds")
    known = lax.dynamic_update_slice_in_dim(seen.keys, keys, start, 0)
    candidate = jnp.minimum(read(buckets, bucket), places)
    first = jnp.where((read(known, candidate) == keys).all(-1), candidate, places)
    return Seen(buckets, known, lax.dynamic_update_slice_in_dim(seen.first, first, start, 0)), first
