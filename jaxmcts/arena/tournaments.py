"""Several agents, each against all the others, and their ratings."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcts.arena.agent import Agent
from jaxmcts.arena.matches import match
from jaxmcts.game import Game
from jaxmcts.shapes import Array, Float

_ELO_PER_LOGIT = 400 / math.log(10)
_NEWTON_STEPS = 50


class Standings(NamedTuple):
    """A tournament of `N` agents, in the order given."""

    elo: Float[np.ndarray, "N"]
    """The ratings that best predict all the scores. The first agent's is 0."""
    elo_error: Float[np.ndarray, "N"]
    """The standard error of each rating's distance from their mean."""
    scores: Float[np.ndarray, "N N"]
    """Each row's agent's score against each column's."""
    payoff: Float[np.ndarray, "N"]
    """Each agent's mean payoff a game. With one player, that is its episodes' return."""


def fit_ratings(scores: Float[np.ndarray, "N N"], games: int) -> tuple[np.ndarray, np.ndarray]:
    """The Bradley-Terry model's ratings in Elo, and their standard errors.

    Each pair is given one drawn game more, so that a clean sweep has a finite rating.
    """
    wins, ratings = scores * games + 0.5, np.zeros(len(scores))
    for _ in range(_NEWTON_STEPS):
        expected = 1 / (1 + np.exp(ratings[None] - ratings[:, None]))
        weights = (games + 1) * expected * (1 - expected)
        covariance = np.linalg.pinv(np.diag(weights.sum(1)) - weights, rcond=1e-10)
        ratings += np.clip(covariance @ (wins - (games + 1) * expected).sum(1), -1, 1)
    return _ELO_PER_LOGIT * (ratings - ratings[0]), _ELO_PER_LOGIT * np.sqrt(covariance.diagonal())


def tournament(
    game: Game,
    agents: Sequence[Agent],
    key: Array,
    *,
    num_games: int,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Standings:
    """Plays a match between every two agents.

    Args:
        game: The rules.
        agents: Two or more. Those that differ only in their weights share one compiled search.
        key: Decides the openings, the dice and the searches' randomness.
        num_games: In each match.
        progress: Called with the number of finished matches, and of all matches.
        **options: For `match`, such as `opening_moves`.
    """
    if len(agents) < 2:
        raise ValueError(f"a tournament needs two agents or more, got {len(agents)}")
    pairs = list(itertools.combinations(range(len(agents)), 2))
    scores, payoff = np.full((len(agents),) * 2, 0.5), np.zeros(len(agents))
    for number, (i, j) in enumerate(pairs):
        match_key = jax.random.fold_in(key, number)
        result = match(game, agents[i], agents[j], match_key, num_games=num_games, **options)
        scores[i, j], scores[j, i] = result.score, 1 - result.score
        assert result.payoffs is not None
        _, games, players = result.payoffs.shape
        is_first = np.eye(games, players) > 0  # It has seat `s` in game `s`.
        payoff[[i, j]] += [result.payoffs[:, seats].mean() for seats in (is_first, ~is_first)]
        if progress:
            progress(number + 1, len(pairs))
    return Standings(*fit_ratings(scores, result.num_games), scores, payoff / (len(agents) - 1))
