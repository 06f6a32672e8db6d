"""Replays a traced function one equation at a time, for the rewrites that XLA needs."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmcts.pytrees import trace_anew


class Replay:
    """A function's equations without the unused ones, and the values known so far."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        jaxpr, closure, self._structure = trace_anew(function, *args)
        self.jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        self._values = dict(zip(self.jaxpr.invars, [*closure, *jax.tree.leaves(args)]))

    def _value(self, var: Any) -> Any:
        return var.val if isinstance(var, Literal) else self._values[var]

    def is_ready(self, equation: JaxprEqn) -> bool:
        """Whether all of an equation's inputs are known."""
        return all(isinstance(var, Literal) or var in self._values for var in equation.invars)

    def inputs(self, equation: JaxprEqn) -> list[Any]:
        """An equation's inputs."""
        return [self._value(var) for var in equation.invars]

    def record(self, equation: JaxprEqn, outputs: list[Any]) -> None:
        """Takes these values as an equation's outputs."""
        self._values.update(zip(equation.outvars, outputs))

    def run(self, equation: JaxprEqn, inputs: list[Any] | None = None) -> list[Any]:
        """Applies an equation to its own inputs or to others, and records its outputs."""
        primitive, inputs = equation.primitive, self.inputs(equation) if inputs is None else inputs
        with equation.ctx.manager:
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
        outputs = outputs if primitive.multiple_results else [outputs]
        self.record(equation, outputs)
        return outputs

    def result(self) -> Any:
        """What the function returns, once every equation has its outputs."""
        return self._structure.unflatten(map(self._value, self.jaxpr.outvars))
