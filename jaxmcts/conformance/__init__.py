"""The check that a game keeps the protocol's promises."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcts.conformance.facts import check_facts, facts_of
from jaxmcts.conformance.members import ConformanceError, check_members, check_shapes
from jaxmcts.conformance.optional import optional_checks
from jaxmcts.game import Game
from jaxmcts.models.foresight import foresight

__all__ = ["ConformanceError", "GameReport", "check_game"]


class GameReport(NamedTuple):
    """How much of a game `check_game` saw."""

    positions: int
    finished_games: int
    max_legal_actions: int


def check_game(
    game: Game, *, num_games: int = 32, max_steps: int = 200, seed: int = 0
) -> GameReport:
    """Plays random games under `jit` and `vmap`, and checks every member at every position.

    It checks the protocol, optional members included; it cannot know the game's rules. A name that
    is nearly a missing optional member's gets a warning.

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
    optional = check_members(game)
    check_shapes(game, optional)
    if reason := foresight(game, jax.eval_shape(game.init, jax.random.key(0))):
        raise ConformanceError(reason)

    init_key, world_key = jax.random.split(jax.random.key(seed))
    rng = np.random.default_rng(seed)
    describe = jax.jit(jax.vmap(lambda state: facts_of(game, optional, state)))
    step = jax.jit(jax.vmap(game.step))
    states = jax.jit(jax.vmap(game.init))(jax.random.split(init_key, num_games))
    checks = optional_checks(game, optional, describe, step, world_key)
    playing = np.ones(num_games, bool)
    actions: list[np.ndarray] = []
    positions = widest = 0

    def require(holds: Any, message: str) -> None:
        if (broken := np.flatnonzero(playing & ~np.asarray(holds))).size:
            path = [int(action[broken[0]]) for action in actions]
            raise ConformanceError(f"{message} (game {broken[0]}, after actions {path})")

    while playing.any() and len(actions) <= max_steps:
        facts = jax.device_get(describe(states))
        check_facts(game, facts, require)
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
