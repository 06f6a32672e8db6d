"""Reads and writes of tables, at one index or at an array of them.

With scalar indices these are slices, which a CPU compiles into its loops. With arrays they are
gathers and scatters. `on` says which indices are in use, and is plain `True` if all are.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.xla.encodings import Packed, is_encoded
from jaxmcts.xla.transforms import vary

On = Bool[Array, "*index"] | bool


def _is_scalar(index: tuple[Any, ...]) -> bool:
    return all(np.ndim(i) == 0 for i in index)


def _slice_start(table: Array, index: tuple[Any, ...]) -> list[Any]:
    start = [np.int32(i) if isinstance(i, int) else i for i in index]
    return start + [np.int32(0)] * (table.ndim - len(index))


def read(tables: Any, *index: Any) -> Any:
    """`table[index]` of every leaf, for int32 indices that are in range and of one rank."""

    def one(table: Any) -> Any:
        if isinstance(table, Packed) and not _is_scalar(index):
            # A gather copies element by element, so one for each field skips the unused ones.
            (row,) = index
            return table.decode_by(lambda i: read(table.stored, row, jnp.full_like(row, i)))
        if is_encoded(table):
            return table.decode(one(table.stored))
        if not _is_scalar(index):
            return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        rest = table.shape[len(index) :]
        start, sizes = _slice_start(table, index), (1,) * len(index) + rest
        return lax.reshape(
            lax.dynamic_slice(table, start, sizes, allow_negative_indices=False), rest
        )

    return jax.tree.map(one, tables, is_leaf=is_encoded)


def write(tables: Any, index: tuple[Any, ...], values: Any, on: On = True) -> Any:
    """Sets `table[index]` of every leaf. The indices in use must all differ."""

    def one(table: Any, value: Any) -> Any:
        if is_encoded(table):
            return dataclasses.replace(table, stored=one(table.stored, table.encode(value)))
        value = jnp.asarray(value, table.dtype)
        if _is_scalar(index):
            value = value if on is True else lax.select(on, *vary((value, read(table, *index))))
            piece, start = lax.expand_dims(value, range(len(index))), _slice_start(table, index)
            return lax.dynamic_update_slice(table, piece, start, allow_negative_indices=False)
        # Each unused index goes to its own place past the end. Unless a scatter's indices are
        # unique, `--xla_gpu_deterministic_ops` sorts them first.
        row = index[0]
        if on is not True:
            row = jnp.where(on, row, len(table) + lax.iota(np.int32, row.size).reshape(row.shape))
        at = table.at[(row, *index[1:])]
        return at.set(value, mode="drop", unique_indices=True, wrap_negative_indices=False)

    return jax.tree.map(one, tables, values, is_leaf=is_encoded)


def read_children(
    tables: Any, root_row: Int[Array, "*index"], child: Int[Array, "*index K"]
) -> Any:
    """The entries of each edge's child, and zeros where there is none. Tables have a row a node."""

    def gather(platform: Platform, tables: Any) -> Any:
        # XLA flattens a gather's indices, and a CPU finds an edge's place again by division. That
        # is cheapest when the edges lead, since the other axes are more often powers of two.
        axis = 0 if platform is Platform.CPU else root_row.ndim
        rows = jnp.expand_dims(root_row, axis) + jnp.moveaxis(abs(child), -1, axis)
        return jax.tree.map(lambda x: jnp.moveaxis(x, axis, root_row.ndim), read(tables, rows))

    def masked(values: Array) -> Array:
        # A product, since a CPU would branch on a selection. `abs` above is there for that too.
        present = (child > 0).astype(values.dtype)
        return values * jnp.expand_dims(present, range(child.ndim, values.ndim))

    return jax.tree.map(masked, for_platform(gather, tables))


def append(items: Any, length: Int[Array, ""], values: Any, on: On) -> tuple[Any, Int[Array, ""]]:
    """Appends the values in use to lists that have a spare place at the end."""
    shape = np.shape(jax.tree.leaves(values)[0])
    count = jnp.broadcast_to(jnp.asarray(on, jnp.int32), shape)
    if not shape:
        return write(items, (length,), values), length + count
    ends = length + lax.cumsum(count)
    return write(items, (ends - 1,), values, on), ends[-1]
