"""Loops over independent items, such as trees or queued nodes, in the form that suits the device.

A loop's step is written once, for an index and values that lead with that index's shape.

- On a CPU the index is a scalar, and the items run one by one in a single native function, so no
  item waits for a deeper one.
- On an accelerator the index is a vector, and the items run in lockstep.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.xla.indexing import On, read, write
from jaxmcts.xla.kernel import as_one_kernel, in_sequence
from jaxmcts.xla.transforms import loop, vary

Carry = TypeVar("Carry")

_BLOCK = 16  # Items that a CPU computes together, where each has too few numbers for its vectors.


def cpu_loop(
    condition: Callable[[Carry], Any], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """A `while` loop that a CPU runs on one thread. `condition` must not read a table."""
    return loop(condition, lambda carry: in_sequence(body, carry), carry)


def repeat(count: int, body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`body` applied `count` times. A GPU runs a loop of known length without asking the host."""
    if count == 1:
        return body(carry)
    return lax.scan(lambda c, _: (vary(body(c), c), None), vary(carry), length=count)[0]


def _count(
    start: Any, stop: Any, step: Callable[[Carry, Array], Carry], carry: Carry, stride: int = 1
) -> Carry:
    first = vary(jnp.asarray(start, jnp.int32), carry)
    body = lambda c: (c[0] + stride, step(c[1], c[0]))  # noqa: E731
    return cpu_loop(lambda c: c[0] < stop, body, (first, carry))[1]


def one_by_one(start: Any, stop: Any, step: Callable[[Carry, Array], Carry], carry: Carry) -> Carry:
    """For a CPU, `carry = step(carry, index)` for each index from `start` up to `stop`."""
    if isinstance(stop, int) and stop == 1:
        # XLA would dissolve a loop of one step, and dispatch its operations one at a time.
        stop = lax.optimization_barrier(np.int32(1))
    return as_one_kernel(lambda c: _count(start, stop, step, c), vary(carry, (start, stop)))


def for_each(
    start: Int[Array, ""] | int,
    stop: Int[Array, ""],
    step: Callable[[Carry, Int[Array, "*index"], On], Carry],
    carry: Carry,
    *,
    most: int,
) -> Carry:
    """`carry = step(carry, index, on)` for up to `most` items, from `start` up to `stop`."""

    def run(platform: Platform, carry: Carry) -> Carry:
        if platform is Platform.CPU:
            return one_by_one(start, stop, lambda c, index: step(c, index, True), carry)
        index = start + lax.iota(np.int32, most)
        return step(carry, jnp.maximum(jnp.minimum(index, stop - 1), 0), index < stop)

    return for_platform(run, vary(carry, (start, stop)))


def for_each_row(step: Callable[[Carry, Any], Carry], carry: Carry, rows: Any) -> Carry:
    """`carry = step(carry, row)` for each row of a pytree."""

    def run(platform: Platform, carry: Carry) -> Carry:
        if platform is Platform.ACCELERATOR:
            return step(carry, rows)
        count = len(jax.tree.leaves(rows)[0])
        return one_by_one(0, count, lambda c, index: step(c, read(rows, index)), carry)

    return for_platform(run, vary(carry, rows))


def for_each_slot(
    step: Callable[[Carry, Int[Array, "*index"], Any], tuple[Carry, Any]],
    carry: Carry,
    inputs: Any,
    outputs: Any = (),
) -> tuple[Carry, Any]:
    """Runs `carry, output = step(carry, t, input)` for every tree, over its slots in order.

    `inputs` and `outputs` have the leading axes `T S`. Only the types of `outputs` matter.
    """
    trees, slots = jax.tree.leaves(inputs)[0].shape[:2]

    def slot_by_slot(carry: tuple[Carry, Any], item: Array) -> tuple[Carry, Any]:
        at = lax.div(item, np.int32(slots)), lax.rem(item, np.int32(slots))
        state, output = step(carry[0], at[0], read(inputs, *at))
        return state, write(carry[1], at, output)

    def all_trees(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
        return vary(step(carry, vary(lax.iota(np.int32, trees), carry), inputs), carry)

    def run(platform: Platform, carry: Carry, outputs: Any) -> tuple[Carry, Any]:
        if platform is Platform.CPU:
            return one_by_one(0, trees * slots, slot_by_slot, (carry, outputs))
        if slots == 1:
            carry, outputs = all_trees(carry, jax.tree.map(lambda x: x[:, 0], inputs))
            return carry, jax.tree.map(lambda x: x[:, None], outputs)
        by_slot = jax.tree.map(lambda x: x.swapaxes(0, 1), inputs)
        carry, outputs = lax.scan(all_trees, carry, by_slot)
        return carry, jax.tree.map(lambda x: x.swapaxes(0, 1), outputs)

    return for_platform(run, *vary((carry, outputs), inputs))


def in_blocks(
    count: Any,
    compute: Callable[[Int[Array, "*index"]], Any],
    store: Callable[[Carry, Any], Carry],
    carry: Carry,
    *,
    row_size: int,
    most: int = _BLOCK,
) -> Carry:
    """For a CPU, `carry = store(carry, compute(item))` for each item from 0 up to `count`.

    `compute` must not read `carry`. Where its arrays have few numbers an item, `row_size`, it is
    given several items at once, but no more than `most`.
    """
    width = min(count if isinstance(count, int) else most, _BLOCK)
    if row_size > _BLOCK or width == 1:
        return one_by_one(0, count, lambda c, item: store(c, compute(item)), carry)

    def block(carry: Carry, first: Array) -> Carry:
        rows = compute(jnp.minimum(first + lax.iota(np.int32, width), count - 1))
        live = jnp.minimum(count - first, width)
        return _count(0, live, lambda c, row: store(c, read(rows, row)), carry)

    return as_one_kernel(lambda c: _count(0, count, block, c, width), vary(carry, count))


def when(on: On, step: Callable[[Carry, On], Carry], carry: Carry) -> Carry:
    """`carry = step(carry, on)`, which a CPU skips for an item that is not in use."""
    if np.ndim(on) or on is True:
        return step(carry, on)
    # Not `lax.cond`: its branches may copy the tables, and before jax 0.12 may abort a kernel.
    return cpu_loop(lambda c: c[0], lambda c: (~c[0], step(c[1], True)), (jnp.asarray(on), carry))[
        1
    ]


def running_sum(values: Int[Array, "*index K"]) -> Int[Array, "*index K"]:
    """The cumulative sum along the last axis. `cumsum` cannot be part of a CPU's kernel."""
    if values.ndim > 1:
        return lax.cumsum(values, values.ndim - 1)

    def step(total: Array, value: Array) -> tuple[Array, Array]:
        return (total + value,) * 2

    return lax.scan(step, vary(jnp.zeros((), values.dtype), values), values)[1]


def for_each_true(
    mask: Bool[Array, "*index K"],
    step: Callable[[Carry, Any, Int[Array, "*index"], On], Carry],
    carry: Carry,
    values: Any,
) -> Carry:
    """Runs `carry = step(carry, values, k, on)` as an item of its own for each true `mask[k]`.

    Leaves of `values` with a last axis of `K` arrive as their element `k`, and the rest unchanged.
    """
    width = mask.shape[-1]
    if mask.ndim > 1:
        flat = lambda x: jnp.broadcast_to(x.reshape(len(x), -1), mask.shape).ravel()  # noqa: E731
        edge = flat(lax.broadcasted_iota(np.int32, mask.shape, 1))
        return step(carry, jax.tree.map(flat, values), edge, mask.ravel())

    # A CPU packs the mask into 32-bit words, and visits each word's set bits from the lowest.
    def for_word(carry: Carry, word: Array) -> Carry:
        first = jnp.minimum(word * size, width - size)  # The last word may overlap the one before.
        flags = lax.dynamic_slice(mask, [first], [size], allow_negative_indices=False)
        bits = (flags.astype(jnp.uint32) << lax.iota(np.uint32, size)).sum(dtype=jnp.uint32)

        def visit(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
            bits, carry = state
            k = word * size + lax.population_count(~bits & (bits - 1)).astype(jnp.int32)
            picked = jax.tree.map(lambda x: read(x, k) if x.ndim else x, values)
            return bits & (bits - 1), step(carry, picked, k, True)

        bits >>= (word * size - first).astype(jnp.uint32)
        return cpu_loop(lambda state: state[0] > 0, visit, (bits, carry))[1]

    size = min(width, 32)
    return _count(0, -(-width // size), for_word, vary(carry, mask))


def take_numbers(
    counts: Int[Array, "G"], group: Int[Array, "*index"], on: On
) -> tuple[Int[Array, "G"], Int[Array, "*index"]]:
    """Gives each item in use the next number of its group, and returns the groups' new counts.

    A group's items must stand together, and groups in ascending order.
    """
    if group.ndim == 0:
        number = read(counts, group)
        return write(counts, (group,), number + jnp.asarray(on, jnp.int32)), number
    used = jnp.asarray(on, jnp.int32)
    before = lax.cumsum(used) - used
    differs = group[1:] != group[:-1]
    is_first, is_last = (jnp.pad(differs, pad, constant_values=True) for pad in ((1, 0), (0, 1)))
    number = read(counts, group) + before - lax.cummax(jnp.where(is_first, before, 0))
    return write(counts, (group,), number + used, is_last), number
