"""Flattens users' batch shapes to one tree axis, and restores them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Float, Key

Pytree = TypeVar("Pytree")


@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch shape."""

    shape: tuple[int, ...]

    @classmethod
    def of(cls, items: Any, one: Any, name: str = "roots") -> "Batch":
        """The batch shape that leads every leaf of `items`, given the shapes of one item."""
        shapes = set()
        for leaf, single in zip(jax.tree.leaves(items), jax.tree.leaves(one), strict=True):
            rank = np.ndim(leaf) - len(single.shape)
            if rank < 0 or np.shape(leaf)[rank:] != single.shape:
                raise ValueError(
                    f"{name} hold an array of shape {np.shape(leaf)}, which is no batch of the"
                    f" game's {single.shape}"
                )
            shapes.add(np.shape(leaf)[:rank])
        if len(shapes) != 1:
            raise ValueError(f"the arrays in {name} need one batch shape, but have {shapes}")
        return cls(shapes.pop())

    @property
    def size(self) -> int:
        """`T`."""
        return math.prod(self.shape)

    def flatten(self, items: Pytree) -> Pytree:
        """Merges the batch axes into one, and cuts the gradient."""
        rank = len(self.shape)
        arrays = jax.tree.map(jnp.asarray, items)
        flat = jax.tree.map(lambda x: x.reshape(self.size, *x.shape[rank:]), arrays)
        return lax.stop_gradient(flat)

    def restore(self, items: Pytree) -> Pytree:
        """Undoes `flatten`."""
        return jax.tree.map(lambda x: x.reshape((*self.shape, *x.shape[1:])), items)

    def keys(self, key: Array) -> Key[Array, "T"]:
        """One typed key a root, from one key or one a root, typed or raw."""
        if not jnp.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key):
            if getattr(key, "dtype", None) != np.uint32 or np.ndim(key) == 0:
                raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}")
            key = jax.random.wrap_key_data(key)
        if key.shape == self.shape:
            return key.reshape(self.size)
        if key.shape == ():
            return jax.random.split(key, self.size)
        raise ValueError(f"key must be one key, or one a root {self.shape}, but is {key.shape}")

    def option(self, name: str, value: Any) -> Float[Array, "T"]:
        """One number a root, from one number or one a root."""
        if np.shape(value) not in ((), self.shape):
            raise ValueError(
                f"{name} must be one number, or one a root {self.shape}, but is {np.shape(value)}"
            )
        return self.flatten(jnp.broadcast_to(jnp.asarray(value, jnp.float32), self.shape))


def run_flat(function: Callable[..., Pytree], batch: Batch, *arguments: Any) -> Pytree:
    """Compiles and runs `function` on arguments that lead with the tree axis, even an empty one.

    Results without a leading axis are counters. Nothing is cached between calls, so the search
    always sees the evaluator's current closure.
    """
    if batch.size:
        return jax.jit(lambda: function(*arguments))()
    single = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), arguments)
    return jax.tree.map(
        lambda x: jnp.zeros((0, *x.shape[1:]) if x.shape else (), x.dtype),
        jax.eval_shape(function, *single),
    )
