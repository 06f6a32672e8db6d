"""Lets objects that mix arrays with other things pass through `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


class Static:
    """Makes anything a static argument of `jit`: by value if it has a hash, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), value)
        try:
            hash(self._key)
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


def split_arrays(tree: Any) -> tuple[list[Any], Any]:
    """A pytree's arrays, and all the rest as one hashable value."""
    leaves, structure = jax.tree.flatten(tree)
    static = [None if isinstance(x, jax.Array | np.ndarray) else Static(x) for x in leaves]
    return [x for x, same in zip(leaves, static) if same is None], (structure, tuple(static))


def join_arrays(arrays: Any, rest: Any) -> Any:
    """Undoes `split_arrays`."""
    (structure, static), arrays = rest, iter(arrays)
    return structure.unflatten([x.value if x else next(arrays) for x in static])


def trace_anew(function: Callable[..., Any], *args: Any) -> tuple[Any, list[Any], Any]:
    """A function's jaxpr, what it closes over, and the structure of its result.

    The jaxpr takes the closure as its first arguments, and so keeps no tracer alive.
    """
    # JAX caches traces by function, so a new one sees what the closure holds today.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)  # noqa: PLW0108
    inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
    jaxpr = closed.jaxpr.replace(constvars=[], invars=inputs)
    return jaxpr, list(closed.consts), jax.tree.structure(shapes)


def with_explicit_closure(function: Callable[..., Any], *example: Any) -> jax.tree_util.Partial:
    """The function as a pytree, whose leaves are the traced arrays that it closes over.

    `jax.closure_convert` would leave in the closure those that are not being differentiated.
    """
    jaxpr, closure, structure = trace_anew(function, *example)
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in closure]

    def call(traced: list[Any], *args: Any) -> Any:
        rest = iter(traced)
        inputs = [next(rest) if x is None else x for x in constants] + jax.tree.leaves(args)
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, [], *inputs))

    traced = [x for x in closure if isinstance(x, jax.core.Tracer)]
    return jax.tree_util.Partial(call, lax.stop_gradient(traced))
