"""A match's score, its intervals and Elo."""

import dataclasses
import math

import numpy as np

from jaxmcts.shapes import Float

_Z = 1.96  # 95% intervals.


def elo(score: float) -> float:
    """The rating difference that predicts `score`. It is infinite at 0 and 1."""
    if score <= 0 or score >= 1:
        return math.copysign(math.inf, score - 0.5)
    return 400 * math.log10(score / (1 - score))


@dataclasses.dataclass(frozen=True)
class MatchResult:
    """A match, from the first agent's side. Intervals are 95%, with an opening as one sample."""

    scores: Float[np.ndarray, "openings seats"]
    """1 for a win and 0.5 for a draw. With more players, the mean against each other seat."""
    margins: Float[np.ndarray, "openings seats"]
    """The payoff. With one player, or two that are not zero-sum, less the second agent's in the
    same seat; with three or more, less the mean."""
    evaluator_calls: tuple[float, float]
    """Each agent's mean calls a search. A search's `batch_size` positions share them."""
    moves: tuple[int, int]
    """The moves that each agent made."""
    searched: tuple[int, int]
    """The positions that each agent searched, with those that only filled a batch."""
    unfinished: int
    """Games stopped at `max_moves`, and scored by their rewards until then."""
    payoffs: Float[np.ndarray, "openings seats P"] | None = None
    """Each game's summed rewards, by player id."""

    @property
    def num_games(self) -> int:
        """How many games were played."""
        return self.scores.size

    @property
    def score(self) -> float:
        """The mean score, from 0 to 1. Equal agents get 0.5, with any number of players."""
        return float(self.scores.mean())

    @property
    def score_interval(self) -> tuple[float, float]:
        """Adds two won and two lost openings, so that a short or one-sided match is not sure."""
        samples = np.append(self.scores.mean(1), [0, 0, 1, 1])
        centre, reach = samples.mean(), _Z * samples.std() / math.sqrt(len(samples))
        return float(max(centre - reach, 0)), float(min(centre + reach, 1))

    @property
    def elo(self) -> float:
        """The rating difference that predicts the score."""
        return elo(self.score)

    @property
    def elo_interval(self) -> tuple[float, float]:
        """The score's interval, as rating differences."""
        low, high = self.score_interval
        return elo(low), elo(high)

    @property
    def margin(self) -> float:
        """The mean margin."""
        return float(self.margins.mean())

    @property
    def margin_error(self) -> float:
        """Its standard error, which is infinite with one opening."""
        samples = self.margins.mean(1)
        return math.sqrt(samples.var(ddof=1) / len(samples)) if len(samples) > 1 else math.inf

    def __str__(self) -> str:
        (low, high), (least, most) = self.score_interval, self.elo_interval
        return (
            f"score {self.score:.1%} ({low:.1%} to {high:.1%}),"
            f" Elo {self.elo:+.0f} ({least:+.0f} to {most:+.0f}),"
            f" margin {self.margin:+.2f} ± {self.margin_error:.2f}, {self.num_games} games"
        )


def outcomes(payoff: Float[np.ndarray, "openings seats P"]) -> tuple[np.ndarray, np.ndarray]:
    """The first agent's scores and margins. It has seat `s` in an opening's game `s`."""
    players = payoff.shape[-1]
    if players == 1:
        margins = np.repeat(payoff[:, 0] - payoff[:, 1], 2, axis=1)
        return 0.5 + np.sign(margins) / 2, margins
    if players == 2 and not np.allclose(payoff[..., 0], -payoff[..., 1], atol=0):
        # The other player's loss is no gain, so each agent is measured against the other's payoff
        # in the same seat.
        own, other = (np.diagonal(x, axis1=1, axis2=2) for x in (payoff, payoff[:, ::-1]))
        return 0.5 + np.sign(own - other) / 2, own - other
    leads = np.diagonal(payoff, axis1=1, axis2=2)[..., None] - payoff
    return 0.5 + np.sign(leads).sum(-1) / (2 * (players - 1)), leads.mean(-1)
