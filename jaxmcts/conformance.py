"""The check that a game keeps the protocol's promises."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.game import Extras, Game, State, extras
from jaxmcts.shapes import Array


class ConformanceError(ValueError):
    """A game breaks the protocol. The message names the member and the cause."""


class GameReport(NamedTuple):
    """How much of a game `check_game` saw."""

    positions: int
    finished_games: int
    max_legal_actions: int


class _Facts(NamedTuple):
    """What a game says about a state."""

    to_play: Any
    legal_actions: Any
    is_terminal: Any
    rewards: Any
    observe: Any
    is_chance: Any
    chance_probabilities: Any


Require = Callable[[Any, str], None]
"""Takes a truth value for each game in play, and the message for one that is false."""


def check_game(
    game: Game, *, num_games: int = 32, max_steps: int = 200, seed: int = 0
) -> GameReport:
    """Plays random games under `jit` and `vmap`, and checks every member at every position.

    It checks the protocol, optional members included; it cannot know the game's rules.

    Args:
        game: The game to check.
        num_games: How many games to play, in one batch.
        max_steps: Where to leave a game that has not ended, which is not an error.
        seed: Seeds the starting states and the moves.

    Returns:
        Counts of what was seen.

    Raises:
        ConformanceError: The first fault found, with the actions that lead to it.
    """
    if num_games < 1 or max_steps < 1:
        raise ValueError(f"num_games and max_steps must be positive, got {num_games}, {max_steps}")
    optional = _check_members(game)
    _check_shapes(game, optional)

    init_key, world_key = jax.random.split(jax.random.key(seed))
    rng = np.random.default_rng(seed)
    describe = jax.jit(jax.vmap(lambda state: _facts(game, optional, state)))
    step = jax.jit(jax.vmap(game.step))
    states = jax.jit(jax.vmap(game.init))(jax.random.split(init_key, num_games))
    checks = _optional_checks(game, optional, describe, step, world_key)
    playing = np.ones(num_games, bool)
    actions: list[np.ndarray] = []
    positions = widest = 0

    def require(holds: Any, message: str) -> None:
        if (broken := np.flatnonzero(playing & ~np.asarray(holds))).size:
            path = [int(action[broken[0]]) for action in actions]
            raise ConformanceError(f"{message} (game {broken[0]}, after actions {path})")

    while playing.any() and len(actions) <= max_steps:
        facts = jax.device_get(describe(states))
        _check_facts(game, facts, require)
        if optional.max_return is not None:
            last_reward = np.where(facts.is_terminal, facts.rewards.max(-1), -np.inf)
            require(last_reward <= optional.max_return, "a final reward is above max_return")
        for check in checks:
            check(states, facts, playing, actions, require)
        positions += int(playing.sum())
        playing &= ~facts.is_terminal
        deciding = playing & ~facts.is_chance
        widest = max(widest, int(facts.legal_actions[deciding].sum(1).max(initial=0)))
        action = _draw(rng, facts.legal_actions)
        actions.append(np.where(facts.is_chance, _draw(rng, facts.chance_probabilities), action))
        states = step(states, actions[-1])
    return GameReport(positions, int((~playing).sum()), widest)


def _draw(rng: np.random.Generator, weights: np.ndarray) -> np.ndarray:
    """An index for each row, in proportion to its weights."""
    with np.errstate(all="ignore"):  # Rows that are not used may hold anything.
        return np.argmax(weights / rng.exponential(size=weights.shape), axis=1).astype(np.int32)


def _facts(game: Game, optional: Extras, state: State) -> _Facts:
    return _Facts(
        game.to_play(state),
        game.legal_actions(state),
        game.is_terminal(state),
        game.rewards(state),
        game.observe(state),
        optional.is_chance(state) if optional.is_chance else False,
        optional.chance_probabilities(state) if optional.chance_probabilities else jnp.ones(1),
    )


def _rows(test: Callable[..., Any], *trees: Any) -> np.ndarray:
    """For each game, whether `test` holds for every element of the trees."""
    results = jax.tree.leaves(jax.tree.map(test, *jax.device_get(trees)))
    return np.all([np.reshape(r, (len(r), -1)).all(1) for r in results], axis=0)


def _finite(tree: Any) -> np.ndarray:
    return _rows(lambda leaf: np.isfinite(leaf.astype(np.float32)), tree)


def _same(a: Any, b: Any) -> np.ndarray:
    return _rows(np.equal, a, b)


def _check_members(game: Game) -> Extras:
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
    return optional


def _check_shapes(game: Game, optional: Extras) -> None:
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


def _check_facts(game: Game, facts: _Facts, require: Require) -> None:
    over, chance, odds = facts.is_terminal, facts.is_chance, facts.chance_probabilities
    in_range = (facts.to_play >= 0) & (facts.to_play < game.num_players)
    require(over | in_range, f"to_play must be 0 to {game.num_players - 1}")
    require(over | chance | facts.legal_actions.any(1), "a live state has no legal action")
    require(_finite(facts.rewards), "rewards must be finite")
    require(_finite(facts.observe), "observe must be finite")
    if game.num_players == 2:
        balanced = np.isclose(facts.rewards[:, 0], -facts.rewards[:, 1])
        require(balanced, "two players' rewards must be zero-sum")
    require(~(over & chance), "is_chance must be false at a terminal state")
    proper = (odds >= 0).all(1) & np.isclose(odds.sum(1), 1, atol=1e-4)
    require(~chance | proper, "chance_probabilities must be non-negative and sum to 1")


Check = Callable[[State, _Facts, np.ndarray, list[np.ndarray], Require], None]
"""Takes the states, their facts, which games are in play, the actions so far, and `require`."""


def _optional_checks(
    game: Game, optional: Extras, describe: Callable, step: Callable, key: Array
) -> list[Check]:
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

    def check(states: State, facts: _Facts, playing: Any, actions: list, require: Require) -> None:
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

    def check(states: State, facts: _Facts, playing: Any, actions: list, require: Require) -> None:
        leaves, alike = jax.tree.leaves(facts), np.ones_like(playing)
        for row, key in enumerate(np.asarray(keys_of(states))):
            if playing[row]:
                digest = hash(b"".join(leaf[row].tobytes() for leaf in leaves))
                alike[row] = known.setdefault(key.tobytes(), digest) == digest
        require(alike, "position_key is the same for two states that differ")

    return check


def _feature_check(action_features: Callable) -> Check:
    features = jax.jit(jax.vmap(action_features))

    def check(states: State, facts: _Facts, playing: Any, actions: list, require: Require) -> None:
        finite = _finite(features(states, facts.legal_actions.argmax(1).astype(np.int32)))
        require(facts.is_terminal | facts.is_chance | finite, "action_features must be finite")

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
            states: State, facts: _Facts, playing: Any, actions: list, require: Require
        ) -> None:
            nonlocal twins, aligned
            image, sources = jax.device_get(transform(facts.observe, ids, np.int32(index)))
            require((np.sort(sources) == ids).all(1), f"symmetry {index} must permute per_action")
            if index == 0:
                unchanged = _same(image, facts.observe) & (sources == ids).all(1)
                require(unchanged, "symmetry 0 must be the identity")
            elif replayable:
                if actions:
                    twins = step(twins, np.int32(np.argmax(sources == actions[-1][:, None], 1)))
                else:  # Only a start that is its own image can be replayed.
                    twins, aligned = states, _same(image, facts.observe)
                twin = jax.device_get(describe(twins))
                legal = np.take_along_axis(facts.legal_actions, sources.astype(int), 1)
                agrees = _same((image, facts.rewards), (twin.observe, twin.rewards))
                agrees &= facts.is_terminal | _same(legal, twin.legal_actions)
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

    def check(states: State, facts: _Facts, playing: Any, actions: list, require: Require) -> None:
        skip = facts.is_terminal | facts.is_chance
        worlds, views, views_again, true_fits, world_fits, other_fits = sample(
            states, facts.to_play, np.int32(len(actions))
        )
        require(skip | true_fits, "is_consistent rejects the state that the view came from")
        require(skip | _same(views, views_again), "sample_world gives a world with another view")
        require(skip | world_fits, "is_consistent rejects a world from sample_world")
        world = jax.device_get(describe(worlds))
        for name in ("to_play", "is_terminal", "legal_actions", "observe"):
            same = _same(getattr(facts, name), getattr(world, name))
            require(skip | same, f"{name} depends on what the mover's view hides")
        other = jax.tree.map(lambda leaf: np.roll(leaf, 1, axis=0), facts)
        differs = (other.to_play == facts.to_play) & ~_same(other.observe, facts.observe)
        require(
            skip | ~(differs & other_fits), "is_consistent accepts a state that the view rules out"
        )

    return check
