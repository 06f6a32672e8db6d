"""The checks that play no game: which members there are, and their shapes and dtypes."""

import dataclasses
import difflib
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcts.game import Extras, Game, extras


class ConformanceError(ValueError):
    """A game breaks the protocol. The message names the member and the cause."""


def check_members(game: Game) -> Extras:
    """Checks the game object and its numbers, and returns its optional members."""
    try:
        optional = extras(game)
    except (TypeError, ValueError) as error:
        raise ConformanceError(str(error)) from error
    try:
        hash(game)
    except TypeError as error:
        raise ConformanceError(
            f"the game must be hashable, as a frozen dataclass of plain values is: {error}"
        ) from error
    for name in ("num_actions", "num_players", "num_outcomes", "num_symmetries", "end_turn_action"):
        value = getattr(game, name, None)
        if value is not None and not isinstance(value, int):
            raise ConformanceError(f"{name} must be a Python int, got {type(value).__name__}")
    if optional.end_turn_action not in (None, *range(game.num_actions)):
        raise ConformanceError(
            f"end_turn_action must be 0 to {game.num_actions - 1}, got {optional.end_turn_action}"
        )
    if not 0 <= optional.discount <= 1:
        raise ConformanceError(f"discount must be 0 to 1, got {optional.discount}")
    if optional.is_chance and optional.num_outcomes < 1:
        raise ConformanceError(f"num_outcomes must be at least 1, got {optional.num_outcomes}")
    if optional.num_symmetries < 1:
        raise ConformanceError(f"num_symmetries must be at least 1, got {optional.num_symmetries}")
    _warn_of_misspellings(game)
    return optional


def _warn_of_misspellings(game: Game) -> None:
    """A misspelt optional member is otherwise ignored in silence. It may be a helper, so warn."""
    known = [field.name for field in dataclasses.fields(Extras)]
    missing = [name for name in known if not hasattr(game, name)]
    for name in dir(game):
        if name not in known and not name.startswith("_"):
            for meant in difflib.get_close_matches(name, missing, n=1, cutoff=0.9):
                message = f"the game has {name}, which nothing reads: did you mean {meant}?"
                warnings.warn(message, stacklevel=4)


def check_shapes(game: Game, optional: Extras) -> None:
    """Traces each member, alone and under `vmap`, and checks what it returns."""
    spec = jax.ShapeDtypeStruct

    def signature(tree: Any) -> tuple[Any, list[str]]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves]

    def show(tree: Any) -> str:
        structure, leaves = signature(tree)
        return repr(structure.unflatten(leaves)).replace("'", "")

    def trace(name: str, *args: Any, returns: Any = None) -> Any:
        member = getattr(game, name)
        try:
            result = jax.eval_shape(member, *args)
            batch = jax.tree.map(lambda leaf: spec((2, *leaf.shape), leaf.dtype), args)
            jax.eval_shape(jax.vmap(member), *batch)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            if isinstance(error, jax.errors.TracerBoolConversionError):
                cause += " Write jnp.where, &, | and ~ in place of if, and, or and not."
            raise ConformanceError(f"{name} fails under jit or vmap: {cause}") from error
        if not jax.tree.leaves(result):
            raise ConformanceError(f"{name} must return arrays, got {result!r}")
        if returns is not None and signature(result) != signature(returns):
            raise ConformanceError(f"{name} must return {show(returns)}, got {show(result)}")
        return result

    key = jax.eval_shape(lambda: jax.random.key(0))
    integer, flag = spec((), jnp.int32), spec((), jnp.bool_)
    state = trace("init", key)
    trace("step", state, integer, returns=state)
    trace("to_play", state, returns=integer)
    trace("legal_actions", state, returns=spec((game.num_actions,), jnp.bool_))
    trace("is_terminal", state, returns=flag)
    trace("rewards", state, returns=spec((game.num_players,), jnp.float32))
    observation = trace("observe", state)
    if optional.action_features:
        trace("action_features", state, integer)
    if optional.position_key:
        words = trace("position_key", state)
        if getattr(words, "dtype", None) != jnp.uint32 or words.ndim != 1:
            raise ConformanceError(f"position_key must return uint32[W], got {show(words)}")
    if optional.symmetry:
        per_action = spec((game.num_actions,), jnp.float32)
        trace("symmetry", observation, per_action, integer, returns=(observation, per_action))
    if optional.is_chance:
        trace("is_chance", state, returns=flag)
        trace("chance_probabilities", state, returns=spec((optional.num_outcomes,), jnp.float32))
    if optional.view:
        view = trace("view", state, integer)
        trace("sample_world", view, key, returns=state)
        trace("is_consistent", view, state, returns=flag)
