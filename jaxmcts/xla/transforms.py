"""Keeps searches fast and well typed under `vmap`, `grad` and `shard_map`."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmcts.pytrees import trace_anew
from jaxmcts.shapes import Array, Bool

Carry = TypeVar("Carry")


def varying_axes(array: Any) -> frozenset[str]:
    """The `shard_map` axes over which an array's value differs."""
    return jax.typeof(array).manual_axis_type.varying


def vary(tree: Carry, like: Any = ()) -> Carry:
    """Marks every leaf as varying over each `shard_map` axis that a leaf here or in `like` does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves((tree, like))))

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def loop(
    condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry, like: Any = ()
) -> Carry:
    """`lax.while_loop`, for a carry whose leaves may come to depend on each other and on `like`."""
    return lax.while_loop(condition, lambda c: vary(body(c), c), vary(carry, like))


@custom_vmap
def anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any flag is set, across `vmap` axes too.

    A loop whose condition is batched selects between the old and new carry at every step. With
    this condition it runs on for everyone instead, so its body must leave finished work alone.
    """
    return jnp.any(flags)


anywhere.def_vmap(lambda size, batched, flags: (anywhere(flags), False))


def _merge(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def _split(tree: Any, groups: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(groups, x.shape[0] // groups, *x.shape[1:]), tree)


def fold_vmap(
    function: Callable[..., Carry], batch: Any, *shared: "Captured", rows_in_order: bool = False
) -> Carry:
    """Calls `function(batch, *shared)`, so that `vmap` lengthens the batch instead of adding axes.

    Every leaf of `batch` and of the result has equally many rows for each batch item, and
    `function` closes over no tracer. `rows_in_order` promises that `function` gives `shared`
    equally many rows of each batch item, in order, so that each mapped closure can serve its own.
    Without that, mapped closures leave no common batch, and the calls run in turn.
    """
    folded = custom_vmap(function)

    @folded.def_vmap
    def rule(size: int, mapped: Any, *arguments: Any) -> tuple[Any, Any]:
        def spread(x: Array, is_mapped: bool) -> Array:
            return x if is_mapped else lax.broadcast(x, (size,))

        def call_at(index: Array) -> Any:
            return folded(*jax.tree.map(lambda x, m: x[index] if m else x, arguments, mapped))

        mapped = tuple(mapped)
        if size == 0 or (not rows_in_order and any(jax.tree.leaves(mapped[1:]))):
            result = lax.map(call_at, jnp.arange(size))
        else:
            longer = _merge(jax.tree.map(spread, arguments[0], mapped[0]))
            functions = arguments[1:]
            if rows_in_order:
                functions = tuple(f.grouped(size, m) for f, m in zip(functions, mapped[1:]))
            result = _split(folded(longer, *functions), size)
        return result, jax.tree.map(lambda _: True, result)

    return folded(batch, *shared)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of rows, traced, with the arrays that it closed over as its pytree leaves."""

    closures: dict[int, list[Array]]  # By row count.
    jaxprs: tuple[tuple[int, Any], ...] = dataclasses.field(metadata={"static": True})
    result: Any = dataclasses.field(metadata={"static": True})
    reads: tuple[bool, ...] = dataclasses.field(metadata={"static": True})  # By argument.
    groups: tuple[Any, ...] = dataclasses.field(default=(), metadata={"static": True})
    """For each `vmap` axis, outermost first: its size, and which closures lead with it."""

    def grouped(self, size: int, mapped: "Captured") -> "Captured":
        """The function for `size` equal groups of rows, given which closures differ by group."""
        axes = tuple(0 if flag else None for flag in jax.tree.leaves(mapped))
        return dataclasses.replace(self, groups=((size, axes), *self.groups))

    def __call__(self, *rows: Any) -> Any:
        """Applies the function to a row count that was captured, or to a multiple of one."""
        if self.groups:
            (size, axes), *groups = self.groups
            closures, inner = jax.tree.flatten(dataclasses.replace(self, groups=tuple(groups)))

            def call_group(closures: tuple[Array, ...], rows: Any) -> Any:
                return jax.tree.unflatten(inner, closures)(*rows)

            return _merge(jax.vmap(call_group, (axes, 0))(tuple(closures), _split(rows, size)))
        leaves = jax.tree.leaves(rows)
        count = len(leaves[0])
        size, jaxpr = next((n, j) for n, j in reversed(self.jaxprs) if count % n == 0)

        def call(leaves: list[Array]) -> list[Array]:
            return jax.core.eval_jaxpr(jaxpr, [], *self.closures[size], *leaves)

        if count == size:
            return self.result.unflatten(call(leaves))
        return self.result.unflatten(_merge(jax.vmap(call)(_split(leaves, count // size))))


def capture(function: Callable[..., Any], row: tuple[Any, ...], sizes: Iterable[int]) -> Captured:
    """Traces `function` now, for each number of rows, and cuts the gradient to its closure.

    Args:
        function: Takes and returns pytrees whose leaves lead with the row axis.
        row: The arguments for one row. Only their types matter.
        sizes: The row counts.
    """
    closures, jaxprs = {}, []
    for size in sorted(set(sizes)):
        rows = jax.tree.map(lambda x, n=size: lax.broadcast(x, (n,)), row)
        jaxpr, closure, result = trace_anew(function, *rows)
        closures[size] = lax.stop_gradient([jnp.asarray(x) for x in closure])
        jaxprs.append((size, jaxpr))
    varied = vary(row, closures)  # Under shard_map, later rows vary as the closure does.
    if any(a is not b for a, b in zip(jax.tree.leaves(varied), jax.tree.leaves(row))):
        return capture(function, varied, closures.keys())
    _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    by_argument = jax.tree.unflatten(jax.tree.structure(row), used[len(closure) :])
    reads = tuple(any(jax.tree.leaves(flags)) for flags in by_argument)
    return Captured(closures, tuple(jaxprs), result, reads)
