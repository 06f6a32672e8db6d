"""Lets objects that mix arrays with other things pass through `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax


class _Same:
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
        return isinstance(other, _Same) and self._key == other._key


def split_arrays(tree: Any) -> tuple[list[Any], Any]:
    """A pytree's arrays, and all the rest as one hashable value."""
    leaves, structure = jax.tree.flatten(tree)
    static = [None if isinstance(x, jax.Array | np.ndarray) else _Same(x) for x in leaves]
    return [x for x, same in zip(leaves, static) if same is None], (structure, tuple(static))


def join_arrays(arrays: Any, rest: Any) -> Any:
    """Undoes `split_arrays`."""
    (structure, static), arrays = rest, iter(arrays)
    return structure.unflatten([x.value if x else next(arrays) for x in static])


def with_explicit_closure(function: Callable[..., Any], *example: Any) -> jax.tree_util.Partial:
    """The function as a pytree, whose leaves are the traced arrays that it closes over.

    `jax.closure_convert` would leave in the closure those that are not being differentiated.
    """
    # JAX caches traces by function, so a new one sees what the closure holds today.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*example)  # noqa: PLW0108
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shapes)
    constants = [None if isinstance(x, jax.core.Tracer) else x for x in closed.consts]

    def call(traced: list[Any], *args: Any) -> Any:
        rest = iter(traced)
        closure = [next(rest) if x is None else x for x in constants]
        return jax.tree.unflatten(
            structure, jax.core.eval_jaxpr(jaxpr, closure, *jax.tree.leaves(args))
        )

    traced = [x for x in closed.consts if isinstance(x, jax.core.Tracer)]
    return jax.tree_util.Partial(call, lax.stop_gradient(traced))
