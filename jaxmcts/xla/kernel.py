"""Has XLA's CPU backend compile a loop of small operations to one native function.

Otherwise its runtime dispatches each operation, which is about eight times slower, and may hand it
to another thread, which is thirty times slower. Two things stand in the way:

- Before jax 0.12, XLA compiles a loop whole only if it is tiny or is in a marked call:
  `as_one_kernel`.
- From jax 0.12, with more than one thread, it gives up if two operations in the loop could run at
  once and each touches 256 KiB. Reading or writing one element counts as touching the whole
  table: `in_sequence`.

`tests/test_cpu_programs.py` checks both.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Literal, jaxprs_in_params

from jaxmcts.shapes import Array
from jaxmcts.xla.jaxprs import Replay
from jaxmcts.xla.transforms import vary, varying_axes

Carry = TypeVar("Carry")

_IS_OLD_XLA = jax.__version_info__ < (0, 12)

# A marked call must hold only what XLA's simple emitter supports: these primitives, on arrays
# too small to be handed to a library or to other threads.
_LARGEST_ARRAY = 2048
_PASS_TABLES = frozenset(
    "dynamic_update_slice jit optimization_barrier pvary reshape scan while".split()
)
_COMPUTE = frozenset(
    """abs add and bitcast_convert_type broadcast_in_dim clamp concatenate convert_element_type div
    dynamic_slice eq exp floor gather ge gt integer_pow iota le log lt max min mul ne neg not or
    population_count reduce reduce_and reduce_max reduce_min reduce_or reduce_sum rem rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign slice split sqrt squeeze stack
    stop_gradient sub transpose unstack xor
    """.split()
)

# Well below XLA's 256 KiB, since it adds up all the arrays that one operation touches.
_TABLE_BYTES = 2**13
_READS, _WRITES = ("dynamic_slice", "gather"), ("dynamic_update_slice", "scatter")


def _is_simple(jaxpr: Any) -> bool:
    def fits(equation: Any) -> bool:
        name = equation.primitive.name
        small = all(var.aval.size <= _LARGEST_ARRAY for var in equation.outvars)
        inner = all(map(_is_simple, jaxprs_in_params(equation.params)))
        return inner and (name in _PASS_TABLES or (small and name in _COMPUTE))

    return all(map(fits, jaxpr.eqns))


def fits_in_kernel(rows: Any) -> bool:
    """Whether one row of each of these arrays is small enough for a marked call to copy."""
    return all(math.prod(x.shape[1:]) <= _LARGEST_ARRAY for x in jax.tree.leaves(rows))


def _is_one_entry(table: Any) -> bool:
    return table.size <= 64 or len(table) == 1


def _has_one_cpu_device() -> bool:
    try:
        return jax.device_count("cpu") == 1
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out, so this branch will not be compiled.
        return False


def as_one_kernel(function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`function(carry)`, in a marked call where that helps and is safe."""
    # With several devices, the partitioner might put a collective inside the call.
    if not _IS_OLD_XLA or not _has_one_cpu_device():
        return function(carry)
    closed = jax.make_jaxpr(function)(carry)
    jaxpr, (tables, structure) = closed.jaxpr, jax.tree.flatten(carry)
    if not _is_simple(jaxpr):
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, closed.consts, *tables))
    written = [i for i, var in enumerate(jaxpr.outvars) if var is not jaxpr.invars[i]]

    @jax.jit
    def kernel(closure: list[Any], tables: list[Any]) -> Any:
        results = jax.core.eval_jaxpr(jaxpr, closure, *tables)
        # XLA aborts on a parameter that it has optimised away, so the call returns its inputs
        # too, behind barriers. Returning a table that is written in part would copy it.
        spare = [x for i, x in enumerate(tables) if i not in written or _is_one_entry(x)]
        return lax.optimization_barrier(([results[i] for i in written], closure, spare))

    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    inputs = lax.optimization_barrier((closed.consts, tables))  # Or constants are moved inside.
    results = lax.optimization_barrier(set_xla_metadata(kernel(*inputs), **marks))
    changes = dict(zip(written, results[0]))
    return jax.tree.unflatten(structure, [changes.get(i, table) for i, table in enumerate(tables)])


def _is_table(var: Any) -> bool:
    return var.aval.size * var.aval.dtype.itemsize >= _TABLE_BYTES


def _has_plain_numbers(var: Any) -> bool:
    return var.aval.size > 0 and not jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)


def _index_operand(equation: Any) -> int | None:
    """Which small integer operand steers an access to a table. None for other equations."""
    name, operands = equation.primitive.name, equation.invars
    if name not in (*_READS, *_WRITES, "while", "cond") or not any(map(_is_table, operands)):
        return None
    if name == "cond":  # The index of a choice of platform must stay a constant.
        return None if equation.params.get("branches_platforms") else 0
    if name != "while":
        return 2 if name == "dynamic_update_slice" else 1
    carried = range(
        equation.params["cond_nconsts"] + equation.params["body_nconsts"], len(operands)
    )
    scalars = (i for i in carried if operands[i].aval.shape == ())
    return next((i for i in scalars if operands[i].aval.dtype in (np.int32, np.bool_)), None)


def _zero_from(array: Array) -> Array:
    """0, in a form that XLA takes to depend on `array`, and that LLVM then folds away."""
    first = lax.reshape(lax.slice(array, (0,) * array.ndim, (1,) * array.ndim), ())
    number = lax.convert_element_type(first.real, np.int32)
    return lax.bitwise_and(lax.add(number, number), np.int32(1))


def held(array: Array) -> Array:
    """The array, computed once and at once, where XLA would compute it inside each of its users."""
    if not _IS_OLD_XLA:
        return lax.optimization_barrier(array)
    # Old versions drop barriers before they fuse, but never fuse a joint reduction into its users.
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if not (is_float or jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == np.bool_):
        return array
    bits = lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}") if is_float else array
    twice, zero = lax.broadcast(bits, (2,)), vary(np.zeros((), bits.dtype), bits)
    either = lambda a, b: (a[0] | b[0], a[1] | b[1])  # noqa: E731
    bits = lax.bitwise_or(*lax.reduce((twice, twice), (zero, zero), either, (0,)))
    return lax.bitcast_convert_type(bits, array.dtype) if is_float else bits


def after(table: Array, counts: Array) -> Array:
    """The same integers, which XLA takes to be known only once `table` has been written."""
    return held(counts | vary(_zero_from(table), counts))


def _reads_before_writes(equations: list[Any]) -> set[int]:
    """The places of the reads whose table is written later."""
    written: set[Any] = set()
    found = set()
    for equation in equations:
        name, operands = equation.primitive.name, equation.invars
        if name in _WRITES:
            written.update(var for var in operands[:1] if not isinstance(var, Literal))
        elif name == "while":
            constants = equation.params["cond_nconsts"] + equation.params["body_nconsts"]
            written.update(var for var in operands[constants:] if not isinstance(var, Literal))
        elif name == "jit" and equation.params["name"] == "kernel":
            written.update(var for var in operands if not isinstance(var, Literal))
    for equation in reversed(equations):  # A barrier's input is the table that it passes on.
        if equation.primitive.name == "optimization_barrier":
            pairs = zip(equation.invars, equation.outvars)
            written.update(a for a, b in pairs if b in written and not isinstance(a, Literal))
    for place, equation in enumerate(equations):
        name, table = equation.primitive.name, equation.invars[:1]
        if table and not isinstance(table[0], Literal) and table[0] in written:
            if name == "reshape":
                written.add(equation.outvars[0])
            elif name in _READS:
                found.add(place)
    return found


def in_sequence(function: Callable[[Carry], Any], carry: Carry) -> Any:
    """`function(carry)`, with its accesses to tables kept in the order in which they are written.

    Each access is made to depend on the one before, so that no two could run at once. What is read
    is also held: XLA would otherwise repeat the read inside each of its users, and copy the whole
    table if one of those runs after a write.
    """
    replay = Replay(function, carry)
    equations = replay.jaxpr.eqns
    operands = [*replay.jaxpr.outvars, *(var for e in equations for var in e.invars)]
    used = {var for var in operands if not isinstance(var, Literal)}
    early_reads = _reads_before_writes(equations)
    # Starting from the carry keeps XLA from moving a read out of its loop, and out of the sequence.
    previous = next((x for x in jax.tree.leaves(carry) if x.ndim == 0), None)
    for number, equation in enumerate(equations):
        inputs, place = replay.inputs(equation), None if _IS_OLD_XLA else _index_operand(equation)
        if place is not None and previous is not None:
            index = jnp.asarray(inputs[place])
            if varying_axes(previous) <= varying_axes(index):  # Or its type in shard_map changes.
                inputs[place] = index | _zero_from(previous).astype(index.dtype)
        outputs = replay.run(equation, inputs)
        if number in early_reads or (place is not None and equation.primitive.name in _READS):
            replay.record(equation, outputs := [held(outputs[0])])
        if place is not None:
            pairs = zip(outputs, equation.outvars)
            previous = next((x for x, v in pairs if v in used and _has_plain_numbers(v)), previous)
    return replay.result()
