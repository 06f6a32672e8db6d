"""Finds random numbers that a game draws from its state, which a search would foresee."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxmcts.game import Game, State, extras
from jaxmcts.pytrees import trace_anew

Sources = frozenset[int]
"""The leaves of the state that a value depends on, by their places."""

_DRAWS = frozenset("random_bits random_gamma rng_bit_generator threefry2x32".split())
_RULES = "step", "rewards", "is_terminal", "legal_actions", "to_play"


def _union(sources: Any) -> Sources:
    return frozenset().union(*sources)


def _follow(jaxpr: Any, inputs: list[Sources], drawn: set[int]) -> list[Sources]:
    """The sources of a jaxpr's outputs. Those of each random draw's key are added to `drawn`."""
    known = dict(zip(jaxpr.invars, inputs))

    def sources(variables: Any) -> Iterator[Sources]:
        none: Sources = frozenset()
        return (none if isinstance(v, Literal) else known.get(v, none) for v in variables)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(sources(equation.invars))
        inner, everything = list(jaxprs_in_params(equation.params)), _union(operands)
        outputs = [everything] * len(equation.outvars)
        if name in _DRAWS:
            drawn |= operands[0]
        elif name == "jit":
            outputs = _follow(inner[0], operands, drawn)
        elif name == "cond":
            branches = [_follow(branch, operands[1:], drawn) for branch in inner]
            outputs = [_union((operands[0], *sides)) for sides in zip(*branches)]
        else:  # In a loop, any input may reach any other.
            for body in inner:
                _follow(body, [everything] * len(body.invars), drawn)
        known.update(zip(equation.outvars, outputs))
    return list(sources(jaxpr.outvars))


def _trace(function: Callable[..., Any], state: State, *more: Any) -> tuple[set[int], Sources]:
    """The state's leaves that `function(state, *more)` draws from, and all that it reads."""
    jaxpr, closure, _ = trace_anew(function, state, *more)
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    places = [frozenset([i]) for i in range(len(jax.tree.leaves(state)))]
    none: list[Sources] = [frozenset()]
    inputs = none * len(closure) + places + none * len(more)
    drawn: set[int] = set()
    return drawn, _union(_follow(jaxpr, inputs, drawn))


def foresight(game: Game, state: State) -> str | None:
    """Why a search of this game would know its random draws in advance, if it would.

    `state` gives the shapes of one state.
    """
    members, number = extras(game), np.int32(0)
    if members.players_know_draws:
        return None
    for name in _RULES:
        drawn, _ = _trace(getattr(game, name), state, *([number] if name == "step" else []))
        if drawn and members.view:  # Each sampled world draws its own, from what views leave out.
            drawn = set() if drawn - _trace(members.view, state, number)[1] else drawn
        if drawn:
            paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
            fields = ", ".join(f"state{paths[i]}" for i in sorted(drawn))
            return (
                f"{type(game).__name__}.{name} draws random numbers from {fields}, so a search"
                " would foresee every draw. Make the draws chance states (is_chance,"
                " chance_probabilities and num_outcomes); or leave the key out of a view, and"
                " search sampled worlds with belief_search; or, if players may know the draws,"
                " declare players_know_draws = True"
            )
    return None
