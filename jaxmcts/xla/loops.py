"""Runs one piece of per-item tree code in the way that suits the device.

Tree code is written for a *lane*: an index, and values that lead with that index's shape.

- On a CPU the index is a scalar and the items run one by one. XLA compiles such a loop of small
  operations to a single native function, so no item waits for a deeper one.
- Elsewhere the index is a vector and the items run in lockstep, by gathers and scatters.

`on` says which lanes are at work. It is plain `True` where that is known while tracing.

XLA repeats a read inside each of its users, and copies the whole table if one of them may run
after a write. So within one loop body, read a table after writing it, or use what was read only
for that write or in an inner loop.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.xla.kernel import as_one_kernel
from jaxmcts.xla.transforms import loop, vary

Carry = TypeVar("Carry")
Lane = TypeVar("Lane")
On = Bool[Array, "*lane"] | bool

ONE_BY_ONE_PLATFORM = "cpu"
_BLOCK = 16


def _scalar_start(table: Array, index: tuple[Any, ...]) -> list[Any]:
    start = [np.int32(i) if isinstance(i, int) else i for i in index]
    return start + [np.int32(0)] * (table.ndim - len(index))


def _is_scalar(index: tuple[Any, ...]) -> bool:
    return all(np.ndim(i) == 0 for i in index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A table to `read`, with its tree and node axes merged outside the loop that reads it.

    Merged inside, each index would be divided to undo the merge.
    """

    rows: Array
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, table: Array) -> "Flat":
        """The table with one row for each node."""
        return cls(table.reshape(-1, *table.shape[2:]), table.shape[1])


def read(tables: Any, *index: Any) -> Any:
    """`table[index]` of every leaf, for int32 indices that are in range and of one rank."""

    def one(table: Array | Flat) -> Array:
        if isinstance(table, Flat):
            return read(table.rows, index[0] * table.capacity + index[1], *index[2:])
        rest = table.shape[len(index) :]
        if _is_scalar(index):
            start, sizes = _scalar_start(table, index), (1,) * len(index) + rest
            piece = lax.dynamic_slice(table, start, sizes, allow_negative_indices=False)
            return lax.reshape(piece, rest)
        if len(index) == 2:  # One index vector saves XLA from joining two.
            return one(Flat.of(table))
        return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(one, tables, is_leaf=lambda x: isinstance(x, Flat))


def keep(on: On, new: Any, old: Any) -> Any:
    """`new` in the lanes that are on, and `old` in the others."""
    if isinstance(on, bool):
        return new if on else old

    def one(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(on, range(np.ndim(on), max(np.ndim(a), np.ndim(b)))), a, b)

    return jax.tree.map(one, new, old)


def write(tables: Any, index: tuple[Any, ...], values: Any, on: On = True) -> Any:
    """Sets `table[index]` of every leaf in the lanes that are on, which must not collide."""

    def one(table: Array, value: Any) -> Array:
        value = jnp.asarray(value, table.dtype)
        if _is_scalar(index):
            value = value if on is True else lax.select(on, *vary((value, read(table, *index))))
            piece, start = lax.expand_dims(value, range(len(index))), _scalar_start(table, index)
            return lax.dynamic_update_slice(table, piece, start, allow_negative_indices=False)
        at = (jnp.where(on, index[0], len(table)), *index[1:])
        return table.at[at].set(value, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(one, tables, values)


def add(table: Array, index: tuple[Any, ...], amount: Any, on: On = True) -> Array:
    """Adds to `table[index]` in the lanes that are on, which must not collide."""
    return write(table, index, read(table, *index) + amount, on)


def _count(
    start: Any, stop: Any, step: Callable[[Carry, Array], Carry], carry: Carry, stride: int = 1
) -> Carry:
    first = vary(jnp.asarray(start, jnp.int32), carry)
    body = lambda c: (c[0] + stride, step(c[1], c[0]))  # noqa: E731
    return loop(lambda c: c[0] < stop, body, (first, carry))[1]


def _opaque(stop: Any) -> Any:
    """A bound of 1, hidden. XLA would dissolve the loop, and spread its reads among their users."""
    return lax.optimization_barrier(np.int32(1)) if isinstance(stop, int) and stop == 1 else stop


def _by_platform(on_cpu: Callable[[Carry], Carry], elsewhere: Any, carry: Carry) -> Carry:
    kernel = {ONE_BY_ONE_PLATFORM: lambda carry: as_one_kernel(on_cpu, carry)}
    return lax.platform_dependent(carry, default=elsewhere, **kernel)


def for_each(
    start: Any,
    stop: Any,
    step: Callable[[Carry, Int[Array, "*lane"], On], Carry],
    carry: Carry,
    *,
    width: int,
) -> Carry:
    """Runs `carry = step(carry, index, on)` for independent items from `start` up to `stop`.

    Args:
        start: The first index.
        stop: One past the last.
        step: The work for one lane.
        carry: The tables that `step` writes.
        width: How many items run together in lockstep.
    """
    end = _opaque(stop)

    def one_by_one(carry: Carry) -> Carry:
        return _count(start, end, lambda c, index: step(c, index, True), carry)

    def block(carry: Carry, first: Array) -> Carry:
        index = first + lax.iota(np.int32, width)
        return step(carry, jnp.minimum(index, stop - 1), index < stop)

    def lockstep(carry: Carry) -> Carry:
        if isinstance(start, int) and isinstance(stop, int) and stop - start == width:
            return step(carry, vary(start + lax.iota(np.int32, width), carry), True)
        return _count(start, stop, block, carry, width)

    return _by_platform(one_by_one, lockstep, vary(carry, (start, stop)))


def in_blocks(
    count: Any,
    compute: Callable[[Int[Array, "L"]], Any],
    store: Callable[[Carry, Any, On], Carry],
    carry: Carry,
    *,
    row_size: int,
    typical: int,
) -> Carry:
    """`for_each` for arithmetic that a CPU too does best for several items at once.

    Args:
        count: The items are 0 up to this.
        compute: Gives a row for each of a vector of items, and must not read `carry`.
        store: `(carry, row, on) -> carry`, for one lane.
        carry: The tables that `store` writes.
        row_size: The numbers in each item's arrays, which limits a CPU's block.
        typical: About the most that `count` comes to, if it is traced.
    """
    most, end = count if isinstance(count, int) else typical, _opaque(count)

    def blocks(width: int, keep_rows: Callable[..., Carry], carry: Carry) -> Carry:
        def block(carry: Carry, first: Array) -> Carry:
            rows = compute(jnp.minimum(first + lax.iota(np.int32, width), count - 1))
            return keep_rows(carry, rows, jnp.minimum(count - first, width))

        return _count(0, count, block, carry, width)

    def row_by_row(carry: Carry, rows: Any, live: Array) -> Carry:
        return _count(0, live, lambda c, row: store(c, read(rows, row), True), carry)

    def on_cpu(carry: Carry) -> Carry:
        if row_size > _BLOCK or most == 1:  # A long row fills the vector unit by itself.
            return _count(0, end, lambda c, item: store(c, compute(item), True), carry)
        return blocks(min(most, _BLOCK), row_by_row, carry)

    def all_rows(carry: Carry, rows: Any, live: Array) -> Carry:
        return store(carry, rows, lax.iota(np.int32, most) < live)

    return _by_platform(on_cpu, lambda c: blocks(most, all_rows, c), vary(carry, count))


def locate(names: Int[Array, "*lane"], capacity: int) -> tuple[Array, Array]:
    """The tree and the node that `t * capacity + node` names."""
    return lax.div(names, np.int32(capacity)), lax.rem(names, np.int32(capacity))


def repeat(
    going: Callable[[Lane], Bool[Array, "*lane"]],
    step: Callable[[Carry, Lane, On], tuple[Carry, Lane]],
    tables: Carry,
    lane: Lane,
) -> tuple[Carry, Lane]:
    """Runs `tables, lane = step(tables, lane, on)` in each lane for as long as `going(lane)`."""

    def body(carry: tuple[Carry, Lane]) -> tuple[Carry, Lane]:
        on = going(carry[1])
        tables, lane = step(*carry, on if on.ndim else True)
        return tables, keep(on, lane, carry[1]) if on.ndim else lane

    return loop(lambda carry: going(carry[1]).any(), body, (tables, lane))


def when(on: On, step: Callable[[Carry, On], Carry], tables: Carry) -> Carry:
    """Runs `tables = step(tables, on)`. A single lane that is off skips it."""
    if np.ndim(on) or on is True:
        return step(tables, on)
    # Not `lax.cond`: its branches may copy the tables, and before jax 0.12 may abort a kernel.
    return loop(lambda c: c[0], lambda c: (~c[0], step(c[1], True)), (jnp.asarray(on), tables))[1]


def running_sum(values: Int[Array, "*lane K"]) -> Int[Array, "*lane K"]:
    """The cumulative sum along the last axis."""
    if values.ndim > 1:
        return lax.cumsum(values, values.ndim - 1)

    def step(total: Array, value: Array) -> tuple[Array, Array]:
        return (total + value,) * 2

    return lax.scan(step, vary(jnp.zeros((), values.dtype), values), values)[1]


def for_each_true(
    mask: Bool[Array, "*lane K"],
    step: Callable[[Carry, Any, Int[Array, "*sub"], On], Carry],
    carry: Carry,
    lane: Any,
) -> Carry:
    """Runs `carry = step(carry, lane, k, on)` as a lane of its own for each true `mask[k]`.

    Leaves of `lane` with a last axis of `K` arrive as their element `k`, and the rest unchanged.
    """
    width = mask.shape[-1]
    if mask.ndim > 1:
        flat = lambda x: jnp.broadcast_to(x.reshape(len(x), -1), mask.shape).ravel()  # noqa: E731
        edge = flat(lax.broadcasted_iota(np.int32, mask.shape, 1))
        return step(carry, jax.tree.map(flat, lane), edge, mask.ravel())

    def for_word(carry: Carry, word: Array) -> Carry:
        first = jnp.minimum(word * size, width - size)  # The last word may overlap the one before.
        flags = lax.dynamic_slice(mask, [first], [size], allow_negative_indices=False)
        bits = (flags.astype(jnp.uint32) << lax.iota(np.uint32, size)).sum(dtype=jnp.uint32)

        def visit(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            bits, carry = state
            k = word * size + lax.population_count(~bits & (bits - 1)).astype(jnp.int32)
            picked = jax.tree.map(lambda x: read(x, k) if x.ndim else x, lane)
            return bits & (bits - 1), step(carry, picked, k, True)

        bits >>= (word * size - first).astype(jnp.uint32)
        return loop(lambda state: state[0] > 0, visit, (bits, carry))[1]

    size = min(width, 32)
    return _count(0, -(-width // size), for_word, vary(carry, mask))


def claim(counts: Int[Array, "G"], group: Int[Array, "*lane"], on: On) -> tuple[Array, Array]:
    """Gives each lane that is on the next free number of its group: `(counts, numbers)`."""
    if group.ndim == 0:
        counts = add(counts, (group,), 1, on)
        return counts, read(counts, group) - 1
    key = jnp.where(on, group, len(counts))
    order = jnp.argsort(key, stable=True)
    sizes = jnp.zeros_like(counts).at[key].add(1, mode="drop")
    starts = running_sum(sizes[None])[0] - sizes
    place = jnp.zeros_like(group).at[order].set(lax.iota(np.int32, len(group)))
    return counts + sizes, place + read(counts - starts, group)


def append(items: Any, length: Int[Array, ""], values: Any, on: On) -> tuple[Any, Int[Array, ""]]:
    """Appends each lane's values, where it is on, to arrays that have a spare place at the end."""
    shape = np.shape(jax.tree.leaves(values)[0])
    count = jnp.broadcast_to(jnp.asarray(on, jnp.int32), shape)
    if not shape:
        return write(items, (length,), values), length + count
    ends = length + lax.cumsum(count)
    return write(items, (ends - 1,), values, on), ends[-1]
