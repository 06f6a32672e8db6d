"""Flattens users' batch shapes to one tree axis, and restores them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.checks import check_range
from jaxmcts.pytrees import trace_anew
from jaxmcts.shapes import Array, Int, Key, Shaped

Pytree = TypeVar("Pytree")


def typed_key(key: Any) -> Key[Array, "..."]:
    """A typed or raw key as a typed one."""
    if jnp.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key):
        return key
    if getattr(key, "dtype", None) != np.uint32 or np.ndim(key) == 0:
        raise TypeError(f"key must be a JAX key, such as jax.random.key(0), got {key!r}")
    return jax.random.wrap_key_data(key)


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
        key = typed_key(key)
        if key.shape == self.shape:
            return key.reshape(self.size)
        if key.shape == ():
            return jax.random.split(key, self.size)
        raise ValueError(f"key must be one key, or one a root {self.shape}, but is {key.shape}")

    def option(self, name: str, value: Any, dtype: Any = jnp.float32) -> Shaped[Array, "T"]:
        """One number a root, from one number or one a root."""
        if np.shape(value) not in ((), self.shape):
            raise ValueError(
                f"{name} must be one number, or one a root {self.shape}, but is {np.shape(value)}"
            )
        return self.flatten(jnp.broadcast_to(jnp.asarray(value, dtype), self.shape))


def budget_option(
    batch: Batch, budget: Any, most: int, name: str = "budget"
) -> Int[Array, "T"] | None:
    """Each root's simulations, from 1 to `most`. A traced number is clipped to that range."""
    if budget is None:
        return None
    if not jnp.issubdtype(jnp.asarray(budget).dtype, jnp.integer):
        raise TypeError(f"{name} must be a whole number, or one a root, got {budget!r}")
    check_range(name, budget, most, positive=True)
    return jnp.clip(batch.option(name, budget, jnp.int32), 1, most)


def _explicit_axes(arguments: Any) -> tuple[Any, tuple[str, ...]]:
    """The mesh and its explicit axes over which any argument's tree axis is divided."""
    for leaf in jax.tree.leaves(arguments):
        sharding = jax.typeof(leaf).sharding
        if sharding.spec and (axes := sharding.spec[0]):
            return sharding.mesh, axes if isinstance(axes, tuple) else (axes,)
    return None, ()


def _on_each_device(function: Callable[..., Pytree], arguments: Any) -> Pytree:
    """`function(*arguments)`, where each device searches its own trees, with no collective."""
    mesh, axes = _explicit_axes(arguments)
    if not axes:
        return function(*arguments)
    # `shard_map` cannot close over arrays on explicit axes, such as an evaluator's parameters. So
    # the search is traced for one device's trees first, and its closure becomes an argument. The
    # `jit` keeps it one equation, whose types are not checked again until `reshard` renames them.
    divided, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P(axes), jax.P()))
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(divided.shard_shape(x.shape), x.dtype), arguments
    )
    with jax.sharding.use_abstract_mesh(mesh):
        jaxpr, closure, structure = trace_anew(jax.jit(function), *shapes)

    def local(closure: list[Array], inputs: list[Array]) -> list[Array]:
        results = jax.core.eval_jaxpr(jaxpr, [], *closure, *inputs)
        here = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        return [jnp.atleast_1d(x) for x in jax.sharding.reshard(results, here)]

    specs: Any = dict(in_specs=(whole.spec, divided.spec), out_specs=divided.spec)
    inputs = jax.sharding.reshard((closure, jax.tree.leaves(arguments)), (whole, divided))
    results = jax.shard_map(local, mesh=mesh, **specs, check_vma=False)(*inputs)
    return structure.unflatten(
        [x if v.aval.ndim else x.sum() for x, v in zip(results, jaxpr.outvars)]
    )


def run_flat(function: Callable[..., Pytree], batch: Batch, *arguments: Any) -> Pytree:
    """Compiles and runs `function` on arguments that lead with the tree axis, even an empty one.

    Results without a leading axis are counters. Nothing is cached between calls, so the search
    always sees the evaluator's current closure.
    """
    if batch.size:
        return jax.jit(lambda: _on_each_device(function, arguments))()
    single = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), arguments)
    return jax.tree.map(
        lambda x: jnp.zeros((0, *x.shape[1:]) if x.shape else (), x.dtype),
        jax.eval_shape(function, *single),
    )
