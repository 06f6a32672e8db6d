"""Tables that are stored as integers, and that `read` and `write` convert a row at a time."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Int

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A pytree of 32-bit numbers and vectors, side by side in one row for each item.

    Writing a row is one launch on a GPU and one cache line on a CPU, whatever its fields.
    """

    stored: Int[Array, "M W"]
    structure: Any = dataclasses.field(metadata=_STATIC)
    fields: tuple[tuple[tuple[int, ...], Any], ...] = dataclasses.field(metadata=_STATIC)
    """Each leaf's shape within a row, and its dtype."""

    @classmethod
    def of(cls, tables: Any) -> "Packed":
        """Packs arrays that lead with the item axis."""
        leaves, structure = jax.tree.flatten(tables)
        empty = cls(leaves[0], structure, tuple((x.shape[1:], x.dtype) for x in leaves))
        return dataclasses.replace(empty, stored=empty.encode(tables))

    def encode(self, values: Any) -> Int[Array, "... W"]:
        """The rows for fields that have equal leading axes."""
        words = []
        for value, (shape, dtype) in zip(self.structure.flatten_up_to(values), self.fields):
            bits = lax.bitcast_convert_type(jnp.asarray(value, dtype), np.int32)
            words.append(bits if shape else bits[..., None])
        return jnp.concatenate(words, -1)

    def decode(self, rows: Int[Array, "... W"]) -> Any:
        """Undoes `encode`."""
        return self.decode_by(lambda column: rows[..., column])

    def decode_by(self, word: Callable[[int], Int[Array, "..."]]) -> Any:
        """`decode`, given a function that fetches one column of the rows."""
        columns, leaves = itertools.count(), []
        for shape, dtype in self.fields:
            words = [word(next(columns)) for _ in range(math.prod(shape))]
            leaves.append(
                lax.bitcast_convert_type(jnp.stack(words, -1) if shape else words[0], dtype)
            )
        return self.structure.unflatten(leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bits:
    """An array of a narrow type, such as bfloat16, float8 or int4, as unsigned integers.

    XLA's CPU backend has no in-place write for such types. It would convert or unpack the whole
    table around each write.
    """

    stored: Array
    dtype: Any = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, table: Array) -> "Bits | Array":
        """The table as `Bits` if its type needs that."""
        is_float = jnp.issubdtype(table.dtype, jnp.floating)
        if not is_float and not jnp.issubdtype(table.dtype, jnp.integer):
            return table
        if jax.dtypes.itemsize_bits(table.dtype) >= (32 if is_float else 8):
            return table
        return cls(cls(table, table.dtype).encode(table), table.dtype)

    @property
    def _unsigned(self) -> Any:
        return jnp.dtype(f"uint{jax.dtypes.itemsize_bits(self.dtype)}")

    def encode(self, values: Any) -> Array:
        """The values' bits, in whole bytes."""
        bits = lax.bitcast_convert_type(jnp.asarray(values, self.dtype), self._unsigned)
        return bits.astype(f"uint{8 * self.dtype.itemsize}")

    def decode(self, bits: Array) -> Array:
        """Undoes `encode`."""
        return lax.bitcast_convert_type(bits.astype(self._unsigned), self.dtype)


def is_encoded(table: Any) -> bool:
    """Whether a table is `Packed` or `Bits`."""
    return isinstance(table, Packed | Bits)


def decoded(tables: Any) -> Any:
    """The pytree with every encoded table as ordinary arrays."""
    return jax.tree.map(
        lambda x: x.decode(x.stored) if is_encoded(x) else x, tables, is_leaf=is_encoded
    )
