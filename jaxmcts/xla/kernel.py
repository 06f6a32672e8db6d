"""Has XLA's CPU backend compile a loop of small operations to one native function.

From jax 0.12 it does so unasked. Earlier versions do it only for tiny loops, and run the rest
about eight times slower, unless the loop is in a call that is marked.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

Carry = TypeVar("Carry")

# A marked call must hold only what XLA's simple emitter supports: these primitives, on arrays
# too small to be handed to a library or to other threads.
LARGEST_ARRAY = 2048
_PASS_TABLES = frozenset("dynamic_update_slice jit pvary reshape scan while".split())
_COMPUTE = frozenset(
    """abs add and bitcast_convert_type broadcast_in_dim clamp concatenate convert_element_type div
    dynamic_slice eq exp floor gather ge gt iota le log lt max min mul ne neg not or
    population_count reduce
    reduce_and reduce_max reduce_min reduce_or reduce_sum rem rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign slice sqrt squeeze stop_gradient sub
    transpose xor
    """.split()
)


def _is_simple(jaxpr: Any) -> bool:
    def fits(equation: Any) -> bool:
        name = equation.primitive.name
        small = all(var.aval.size <= LARGEST_ARRAY for var in equation.outvars)
        inner = all(map(_is_simple, jaxprs_in_params(equation.params)))
        return inner and (name in _PASS_TABLES or (small and name in _COMPUTE))

    return all(map(fits, jaxpr.eqns))


def _is_one_entry(table: Any) -> bool:
    return table.size <= 64 or table.shape[:2] == (1, 1)


def as_one_kernel(function: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`function(carry)`, in a marked call where that helps and is safe."""
    # With several devices, the partitioner might put a collective inside the call.
    if jax.__version_info__ >= (0, 12) or jax.device_count("cpu") > 1:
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
