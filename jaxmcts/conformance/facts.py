"""What a game says about a batch of positions, and the promises that hold at each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.game import Extras, Game, State, extras


class Facts(NamedTuple):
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


def facts_of(game: Game, optional: Extras, state: State) -> Facts:
    """Asks the game about one state."""
    return Facts(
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


def finite(tree: Any) -> np.ndarray:
    """For each game, whether all of `tree` is finite."""
    return _rows(lambda leaf: np.isfinite(leaf.astype(np.float32)), tree)


def same(a: Any, b: Any) -> np.ndarray:
    """For each game, whether the two trees are equal."""
    return _rows(np.equal, a, b)


def check_facts(game: Game, facts: Facts, require: Require) -> None:
    """Checks one position of each game."""
    over, chance, odds = facts.is_terminal, facts.is_chance, facts.chance_probabilities
    in_range = (facts.to_play >= 0) & (facts.to_play < game.num_players)
    require(over | in_range, f"to_play must be 0 to {game.num_players - 1}")
    require(over | chance | facts.legal_actions.any(1), "a live state has no legal action")
    require(finite(facts.rewards), "rewards must be finite")
    require(finite(facts.observe), "observe must be finite")
    if game.num_players == 2 and extras(game).zero_sum:
        balanced = np.isclose(facts.rewards[:, 0], -facts.rewards[:, 1], atol=0)
        require(balanced, "the game declares zero_sum, so its rewards must be zero-sum")
    require(~(over & chance), "is_chance must be false at a terminal state")
    proper = (odds >= 0).all(1) & np.isclose(odds.sum(1), 1, atol=1e-4)
    require(~chance | proper, "chance_probabilities must be non-negative and sum to 1")
