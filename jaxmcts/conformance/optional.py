"""The checks of optional members, which follow the games from move to move."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.conformance.facts import Facts, Require, finite, same
from jaxmcts.conformance.members import ConformanceError
from jaxmcts.game import Extras, Game, State
from jaxmcts.shapes import Array

Check = Callable[[State, Facts, np.ndarray, list[np.ndarray], Require], None]
"""Takes the states, their facts, which games are in play, the actions so far, and `require`."""


def optional_checks(
    game: Game, optional: Extras, describe: Callable, step: Callable, key: Array
) -> list[Check]:
    """The checks that this game's members call for."""
    checks = [_text_check(optional)]
    if optional.position_key:
        checks.append(_key_check(optional.position_key))
    if optional.action_features:
        checks.append(_feature_check(optional.action_features))
    if optional.symmetry:
        checks += _symmetry_checks(game, optional, describe, step)
    if optional.view:
        checks.append(_hidden_check(game, describe, key))
    return checks


def _text_check(optional: Extras) -> Check:
    """Every legal move's name reads back as that move, and states render."""
    named: set[int] = set()

    def call(name: str, argument: Any) -> Any:
        try:
            return getattr(optional, name)(argument)
        except Exception as error:
            raise ConformanceError(f"{name} raised {error!r} on {argument!r}") from error

    def check(states: State, facts: Facts, playing: Any, actions: list, require: Require) -> None:
        deciding = playing & ~facts.is_terminal & ~facts.is_chance
        for action in set(np.flatnonzero(facts.legal_actions[deciding].any(0)).tolist()) - named:
            named.add(action)
            if not isinstance(text := call("format_move", action), str):
                raise ConformanceError(f"format_move must return a str, got {text!r}")
            if optional.parse_moves and (read := list(call("parse_moves", text))) != [action]:
                raise ConformanceError(
                    f"format_move({action}) is {text!r}, which parse_moves reads as {read}"
                )
        if optional.render and playing[0]:
            picture = call("render", jax.tree.map(lambda leaf: leaf[0], states))
            require(isinstance(picture, str), "render must return a str")

    return check


def _key_check(position_key: Callable) -> Check:
    """States that share a key are alike."""
    keys_of = jax.jit(jax.vmap(position_key))
    known: dict[bytes, int] = {}

    def check(states: State, facts: Facts, playing: Any, actions: list, require: Require) -> None:
        leaves, alike = jax.tree.leaves(facts), np.ones_like(playing)
        for row, key in enumerate(np.asarray(keys_of(states))):
            if playing[row]:
                digest = hash(b"".join(leaf[row].tobytes() for leaf in leaves))
                alike[row] = known.setdefault(key.tobytes(), digest) == digest
        require(alike, "position_key is the same for two states that differ")

    return check


def _feature_check(action_features: Callable) -> Check:
    features = jax.jit(jax.vmap(action_features))

    def check(states: State, facts: Facts, playing: Any, actions: list, require: Require) -> None:
        sound = finite(features(states, facts.legal_actions.argmax(1).astype(np.int32)))
        require(facts.is_terminal | facts.is_chance | sound, "action_features must be finite")

    return check


def _symmetry_checks(
    game: Game, optional: Extras, describe: Callable, step: Callable
) -> list[Check]:
    """Each symmetry permutes the actions, and playing the permuted actions gives the image."""
    assert optional.symmetry
    transform = jax.jit(jax.vmap(optional.symmetry, in_axes=(0, None, None)))
    ids = np.arange(game.num_actions, dtype=np.float32)
    # An outcome's image is unknown, and so is that of whatever the observation hides.
    replayable = not optional.is_chance and not optional.view

    def checker(index: int) -> Check:
        twins: State = None
        aligned = np.zeros(0, bool)

        def check(
            states: State, facts: Facts, playing: Any, actions: list, require: Require
        ) -> None:
            nonlocal twins, aligned
            image, sources = jax.device_get(transform(facts.observe, ids, np.int32(index)))
            require((np.sort(sources) == ids).all(1), f"symmetry {index} must permute per_action")
            if index == 0:
                unchanged = same(image, facts.observe) & (sources == ids).all(1)
                require(unchanged, "symmetry 0 must be the identity")
            elif replayable:
                if actions:
                    twins = step(twins, np.int32(np.argmax(sources == actions[-1][:, None], 1)))
                else:  # Only a start that is its own image can be replayed.
                    twins, aligned = states, same(image, facts.observe)
                twin = jax.device_get(describe(twins))
                legal = np.take_along_axis(facts.legal_actions, sources.astype(int), 1)
                agrees = same((image, facts.rewards), (twin.observe, twin.rewards))
                agrees &= facts.is_terminal | same(legal, twin.legal_actions)
                require(agrees | ~aligned, f"symmetry {index} disagrees with the rules")

        return check

    return [checker(index) for index in range(optional.num_symmetries)]


def _hidden_check(game: Any, describe: Callable, key: Array) -> Check:
    """Sampled worlds agree with the view, and the mover cannot tell them from the truth."""

    @jax.jit
    def sample(states: State, players: Array, time: Array) -> tuple[Any, ...]:
        view, fits = jax.vmap(game.view), jax.vmap(game.is_consistent)
        views = view(states, players)
        keys = jax.random.split(jax.random.fold_in(key, time), len(players))
        worlds = jax.vmap(game.sample_world)(views, keys)
        others = jax.tree.map(lambda leaf: jnp.roll(leaf, 1, axis=0), states)
        verdicts = [fits(views, candidates) for candidates in (states, worlds, others)]
        return worlds, views, view(worlds, players), *verdicts

    def check(states: State, facts: Facts, playing: Any, actions: list, require: Require) -> None:
        skip = facts.is_terminal | facts.is_chance
        worlds, views, views_again, true_fits, world_fits, other_fits = sample(
            states, facts.to_play, np.int32(len(actions))
        )
        require(skip | true_fits, "is_consistent rejects the state that the view came from")
        require(skip | same(views, views_again), "sample_world gives a world with another view")
        require(skip | world_fits, "is_consistent rejects a world from sample_world")
        world = jax.device_get(describe(worlds))
        for name in ("to_play", "is_terminal", "legal_actions", "observe"):
            alike = same(getattr(facts, name), getattr(world, name))
            require(skip | alike, f"{name} depends on what the mover's view hides")
        other = jax.tree.map(lambda leaf: np.roll(leaf, 1, axis=0), facts)
        differs = (other.to_play == facts.to_play) & ~same(other.observe, facts.observe)
        require(
            skip | ~(differs & other_fits), "is_consistent accepts a state that the view rules out"
        )

    return check
