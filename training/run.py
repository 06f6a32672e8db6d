"""A learner's state, kept in step with an open folder: its metrics, its ratings and its saves."""

import dataclasses
import math
import time
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmcts import arena
from jaxmcts.leaves import Evaluator
from jaxmcts.training.adapter import Weights
from jaxmcts.training.files import replacing
from jaxmcts.training.folder import RunFolder, read_metrics
from jaxmcts.training.learner import Learner, TrainState
from jaxmcts.training.report import Metrics, draw_curves
from jaxmcts.training.settings import is_built_in
from jaxmcts.training.weights import NETWORK_FILE, save_network

DEFAULT_MINUTES = 10.0
RESERVED_METRICS = """iteration learning_rate games games_per_second episode_return episode_length
elo seconds""".split()
_WARM_UP_ITERATIONS = 10
_LAST_RATE = 0.02
_PROMOTION_ELO = 150
_ELO_DEVIATION = 347  # Of one game's result between equals.


class DivergedError(ValueError):
    """A loss, a parameter or an evaluation was not finite. The last checkpoint is intact."""


@dataclasses.dataclass
class Notes:
    """The part of a checkpoint that is not arrays."""

    minutes: float | None = DEFAULT_MINUTES
    iterations: int | None = None
    iteration: int = 0
    seconds: float = 0.0
    games: int = 0
    elo: float = 0.0
    rated_at: int = 0
    rival_elo: float = 0.0
    peak: float | None = None
    """The highest strength so far: Elo, or with one player the episodes' return."""
    best_iteration: int = 0

    @property
    def done(self) -> float:
        """The share of the nearer limit that is used up."""
        by_time = self.seconds / (60 * (self.minutes or math.inf))
        return min(max(by_time, self.iteration / (self.iterations or math.inf)), 1.0)


def agree(*numbers: float) -> list[float]:
    """Each number's maximum over the hosts, so that all take the same decisions."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(0).tolist()


class Run:
    """Resumes from the folder's checkpoint, or starts. All hosts call every method.

    Attributes:
        state: The learner's.
        rival: The earlier network against which Elo is measured.
        best: The latest network that was not clearly weaker than the strongest so far.
        saved: The iteration of the last checkpoint.
    """

    def __init__(self, learner: Learner, folder: RunFolder) -> None:
        self.learner, self.folder, self.writes = learner, folder, jax.process_index() == 0
        if folder.checkpoints.iterations():
            self._restore()
        else:
            self.state, self.notes = learner.init(folder.start), Notes()
            self.rival = self.best = self.state.weights
        self.saved = self._resumed_at = self.notes.iteration
        self._before_changes = self.evaluator() if folder.changes else None
        if self.writes:
            folder.rewind(self.saved)

    def _restore(self) -> None:
        like = self.learner.state_type()
        wanted = like._asdict() | {"rival": like.weights, "best": like.weights}
        optional = ("optimizer",) if "optimizer" in self.folder.changes else ()
        parts, notes = self.folder.checkpoints.restore(wanted, optional)
        self.notes = Notes(**notes)
        if parts.keys() != wanted.keys():  # A run of format 1, or another optimiser.
            new = self.learner.init(Weights(parts["params"], parts.get("statistics")).by_path())
            uncounted = new.episodes._replace(is_counted=~new.episodes.is_counted)
            parts = new._replace(episodes=uncounted)._asdict() | parts
        self.state = TrainState._make(parts[name] for name in TrainState._fields)
        self.rival, self.best = parts["rival"], parts.get("best") or self.state.weights
        if "best" not in parts:
            self.notes.best_iteration = self.notes.iteration

    def evaluator(self, weights: Weights | None = None) -> Evaluator:
        """A network with its arrays on the host. By default it is the one that plays."""
        weights = weights or self.state.weights
        return self.learner.evaluator(
            *jax.tree.map(lambda x: np.array(x.addressable_data(0)), weights)
        )

    def _learning_rate(self) -> float | None:
        """None for a user's optimiser, which has its own."""
        if not is_built_in("optimizer", self.learner.settings.optimizer):
            return None
        warmth = (self.notes.iteration + 1) / _WARM_UP_ITERATIONS
        share = min(1, warmth, 1 - self.notes.done + _LAST_RATE)
        return share * self.learner.settings.learning_rate

    def iterate(self) -> Metrics:
        """Runs an iteration, and returns what it measured."""
        notes, start, rate = self.notes, time.monotonic(), self._learning_rate()
        played = self.state.weights if self.learner.game.num_players == 1 else None
        self.state, progress = self.learner.iterate(self.state, 1.0 if rate is None else rate)
        losses, games, episodes, finite = jax.tree.map(np.asarray, progress)
        if not finite:
            kept = f"iteration {self.saved} is kept in" if self.saved else "nothing was saved to"
            raise DivergedError(
                f"the loss or the network is not finite in iteration {notes.iteration + 1}, and"
                f" {kept} {self.folder.path}: check the game's rewards and observations, or go on"
                " with a lower learning rate"
            )
        returns, lengths = episodes[episodes[:, 1] > 0].T.astype(float)
        if played and 2 * len(returns) > len(episodes):  # The first to end are no fair sample.
            self._consider(played, returns.mean(), returns.std() / math.sqrt(len(returns)))
        notes.iteration += 1
        notes.games += int(games)
        return {
            "iteration": notes.iteration,
            **{name: float(x) if np.isfinite(x) else None for name, x in losses.items()},
            "learning_rate": rate,
            "games": notes.games,
            "games_per_second": int(games) / (time.monotonic() - start),
            "episode_return": float(returns.mean()) if len(returns) else None,
            "episode_length": float(lengths.mean()) if len(returns) else None,
        }

    def _consider(self, weights: Weights, strength: float, error: float) -> None:
        """Measures are noisy, and a later network is usually better, so it wins a near tie."""
        notes = self.notes
        notes.peak = float(strength if notes.peak is None else max(notes.peak, strength))
        if strength >= notes.peak - 2 * error:
            self.best, notes.best_iteration = weights, notes.iteration

    def rate(self) -> None:
        """Plays the policy against an earlier self, which moves up once it is well beaten."""
        learner, notes, lead = self.learner, self.notes, -math.inf
        count = 2 * learner.settings.num_games // learner.devices
        if self.writes:
            self.folder.keep_network(notes.iteration, self.evaluator())
            now, earlier = [
                arena.Agent(None, evaluate, batch_size=count, temperature=0.25)
                for evaluate in jax.device_put([self.evaluator(), self.evaluator(self.rival)])
            ]
            key = jax.random.key(notes.iteration)
            options: Any = dict(opening_moves=0, num_games=count, max_moves=500)
            score = arena.match(learner.game, now, earlier, key, **options).score
            lead = arena.elo((score * count + 0.5) / (count + 1))
        (lead,) = agree(lead)
        notes.elo, notes.rated_at = notes.rival_elo + lead, notes.iteration
        if learner.game.num_players > 1:
            # Games between near-greedy policies repeat, so they count as fewer.
            self._consider(self.state.weights, notes.elo, 2 * _ELO_DEVIATION / math.sqrt(count))
        if lead > _PROMOTION_ELO:
            self.rival, notes.rival_elo = self.state.weights, notes.elo

    def save(self) -> None:
        """Writes a checkpoint if there is anything new, and then all that users read."""
        folder, notes = self.folder, self.notes
        if notes.peak is None:  # Nothing has been measured yet.
            self.best, notes.best_iteration = self.state.weights, notes.iteration
        if notes.iteration > self.saved:
            if self.writes:
                if folder.changes and self._before_changes:
                    folder.keep_network(self._resumed_at, self._before_changes)
                folder.record_changes(self._resumed_at)
            parts = self.state._asdict() | {"rival": self.rival, "best": self.best}
            folder.checkpoints.save(notes.iteration, parts, dataclasses.asdict(notes))
            self.saved = notes.iteration
        if self.writes:
            save_network(self.evaluator(), folder.path / NETWORK_FILE)
            folder.keep_network("best", self.evaluator(self.best))
            folder.thin_history()
            if history := read_metrics(folder.path):
                with replacing(folder.path / "learning_curve.png") as file:
                    draw_curves(file, history, self.learner.game.num_players)
