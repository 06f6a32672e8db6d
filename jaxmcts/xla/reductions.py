"""Reductions along a node's edges, in the forms that XLA compiles well.

XLA's CPU backend vectorises a joint reduction of several arrays, but runs a single reduction of
one row an element at a time, and a float maximum also tests each element for NaN. So formulas are
written with plain `sum`, `max` and `min`, and `with_joint_reductions` rewrites them for a CPU.
The GPU compiler does best with the plain form.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Float, Int
from jaxmcts.xla.jaxprs import Replay
from jaxmcts.xla.transforms import vary

Result = TypeVar("Result")

_OPERATIONS = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
_MOST = 7  # In one pass. With more, LLVM no longer unrolls it, and it takes twice as long.


def _neutral(name: str, dtype: Any) -> np.ndarray:
    if name == "reduce_sum":
        return np.zeros((), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(limits.min if name == "reduce_max" else limits.max, dtype)


def _flip_negatives(bits: Array) -> Array:
    """Converts between a float's bits and an integer that sorts as the float does."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _reduce_together(requests: list[tuple[str, Array]]) -> list[Array]:
    """Reduces arrays of one shape along their last axis, in one pass."""
    if len(requests) == 1:  # A reduction needs two operands to count as a joint one.
        return [lax.max(*_reduce_together(requests * 2))]
    names, arrays = zip(*requests)
    compared = [name != "reduce_sum" and array.dtype == np.float32 for name, array in requests]
    arrays = tuple(
        _flip_negatives(lax.bitcast_convert_type(x, np.int32)) if as_integer else x
        for x, as_integer in zip(arrays, compared)
    )
    starts = tuple(_neutral(name, x.dtype) for name, x in zip(names, arrays))

    def combine(left: Any, right: Any) -> tuple[Array, ...]:
        return tuple(_OPERATIONS[name](a, b) for name, a, b in zip(names, left, right))

    totals = lax.reduce(vary(arrays), vary(starts, arrays), combine, (arrays[0].ndim - 1,))
    return [
        lax.bitcast_convert_type(_flip_negatives(x), np.float32) if as_integer else x
        for x, as_integer in zip(totals, compared)
    ]


def _reduces_a_row(equation: Any) -> bool:
    if equation.primitive.name not in _OPERATIONS:
        return False
    operand = equation.invars[0].aval
    last_axis = tuple(equation.params["axes"]) == (operand.ndim - 1,)
    return last_axis and operand.dtype in (np.float32, np.int32)


def _is_plain_loop(equation: Any) -> bool:
    """Whether it is a `while` loop whose condition `vmap` has not batched."""
    return (
        equation.primitive.name == "while" and not equation.params["cond_jaxpr"].out_avals[0].ndim
    )


def _rewritten_loop(equation: Any, inputs: list[Any]) -> list[Array]:
    condition, body = (jaxpr_as_fun(equation.params[f"{x}_jaxpr"]) for x in ("cond", "body"))
    first = equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: condition(*inputs[:first], *carry)[0],
        with_joint_reductions(lambda carry: body(*inputs[first:second], *carry)),
        inputs[second:],
    )


def _with_joint_reductions(function: Callable[..., Result], *args: Any) -> Result:
    replay = Replay(function, *args)
    waiting: list[Any] = list(replay.jaxpr.eqns)
    while waiting:  # Runs all that needs no further reduction, and then the reductions together.
        later, by_shape = [], collections.defaultdict(list)
        for equation in waiting:
            if not replay.is_ready(equation):
                later.append(equation)
            elif _reduces_a_row(equation):
                by_shape[equation.invars[0].aval.shape].append(equation)
            elif _is_plain_loop(equation):
                replay.record(equation, _rewritten_loop(equation, replay.inputs(equation)))
            else:
                replay.run(equation)
        groups = [g[i : i + _MOST] for g in by_shape.values() for i in range(0, len(g), _MOST)]
        for group in groups:
            requests = [(e.primitive.name, jnp.asarray(replay.inputs(e)[0])) for e in group]
            for equation, total in zip(group, _reduce_together(requests)):
                replay.record(equation, [total])
        waiting = later
    return replay.result()


def with_joint_reductions(function: Callable[..., Result]) -> Callable[..., Result]:
    """The same function, whose independent reductions along the last axis share a pass on a CPU.

    Floats are then compared by their bits, so a maximum or minimum may pass over a NaN.
    """

    def run(platform: Platform, *args: Any) -> Result:
        on_cpu = platform is Platform.CPU
        return _with_joint_reductions(function, *args) if on_cpu else function(*args)

    return functools.partial(for_platform, run)


def _best(platform: Platform, scores: Array, places: Array | None) -> Int[Array, "..."]:
    if places is None and platform is Platform.ACCELERATOR:
        return lax.argmax(scores, scores.ndim - 1, np.int32)
    if places is None:
        places = lax.broadcasted_iota(np.int32, scores.shape, scores.ndim - 1)
    # Two joint reductions have no branch, and take a CPU half the time of `argmax`.
    top, last = _reduce_together([("reduce_max", scores), ("reduce_max", places)])
    tied = jnp.where(scores == top[..., None], places, last[..., None])
    return _reduce_together([("reduce_min", tied)])[0]


def best(
    scores: Float[Array, "... K"], places: Int[Array, "... K"] | None = None
) -> Int[Array, "..."]:
    """The lowest place, by default the index, that has the highest of scores that hold no NaN."""
    return for_platform(_best, scores, places)
