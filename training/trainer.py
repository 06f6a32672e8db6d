"""Trains in a folder until a limit, measuring strength and saving on the way."""

import contextlib
import dataclasses
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxmcts.checks import check_range, count_option
from jaxmcts.conformance import ConformanceError, check_game
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.training import arena
from jaxmcts.training.folder import RunFolder, read_metrics, replacing
from jaxmcts.training.learner import Learner
from jaxmcts.training.network import Params
from jaxmcts.training.report import Metrics, draw_curves, progress_bar
from jaxmcts.training.settings import name_search
from jaxmcts.training.weights import NETWORK_FILE, write_network

DEFAULT_MINUTES = 10.0
_WARM_UP_ITERATIONS = 10
_DECAY_SHARE, _LAST_RATE = 0.7, 0.02
_PROMOTION_ELO = 150


class DivergedError(ValueError):
    """A loss, a parameter or an evaluation was not finite. The last checkpoint is intact."""


@dataclasses.dataclass
class _Notes:
    """The part of a checkpoint that is not arrays."""

    minutes: float | None = DEFAULT_MINUTES
    iterations: int | None = None
    iteration: int = 0
    seconds: float = 0.0
    games: int = 0
    elo: float = 0.0
    rated_at: int = 0
    rival_elo: float = 0.0

    @property
    def done(self) -> float:
        """The share of the nearer limit that is used up."""
        by_time = self.seconds / (60 * (self.minutes or math.inf))
        return min(max(by_time, self.iteration / (self.iterations or math.inf)), 1.0)


def _on_host(params: Params) -> Params:
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)), params)


def _agree(*numbers: float) -> list[float]:
    """Each number's maximum over the hosts, so that all take the same decisions."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.float32)).max(0).tolist()


@contextlib.contextmanager
def _deferred_signals(quiet: bool) -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into an event. A second one acts as usual."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    usual = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(*_: Any) -> None:
        asked.set()
        restore()
        if not quiet:  # Not `print`, which the signal may have interrupted.
            os.write(2, b"\nStopping after this iteration. Ctrl-C again stops without saving.\n")

    for number in usual:
        signal.signal(number, defer)
    try:
        yield asked
    finally:
        restore()


def _report_faults(game: Game) -> None:
    """A faulty game often trains without an error, on nonsense. Some faults are harmless."""
    if not type(game).__module__.startswith("jaxmcts."):
        try:
            check_game(game)
        except ConformanceError as error:
            print(f"Warning: check_game finds a fault in this game: {error}", file=sys.stderr)


class _Run:
    """A learner's state, kept in step with an open folder."""

    def __init__(self, learner: Learner, folder: RunFolder) -> None:
        self.learner, self.folder, self.writes = learner, folder, jax.process_index() == 0
        like = learner.state_type()
        if found := folder.restore({"state": like, "rival": like.params}):
            self.state, self.rival = found[0]["state"], found[0]["rival"]
            self.notes = _Notes(**found[1])
        else:
            self.state, self.notes = learner.init(), _Notes()
            self.rival = self._snapshot()
        self.saved = self.notes.iteration
        if self.writes:
            folder.rewind_metrics(self.saved)

    def _snapshot(self) -> Params:
        return jax.jit(lambda params: jax.tree.map(jnp.copy, params))(self.state.average)

    def evaluator(self) -> Evaluator:
        return self.learner.evaluator(_on_host(self.state.average))

    def iterate(self) -> Metrics:
        notes, start = self.notes, time.monotonic()
        warmth = (notes.iteration + 1) / _WARM_UP_ITERATIONS
        share = min(1, warmth, (1 - notes.done) / _DECAY_SHARE + _LAST_RATE)
        rate = share * self.learner.settings.learning_rate
        self.state, progress = self.learner.iterate(self.state, rate)
        (policy, value), games, finite = jax.tree.map(lambda x: np.asarray(x).item(), progress)
        if not finite:
            kept = f"iteration {self.saved} is kept in" if self.saved else "nothing was saved to"
            raise DivergedError(
                f"the loss or the network is not finite in iteration {notes.iteration + 1}, and"
                f" {kept} {self.folder.path}: check the game's rewards and observations, or start"
                " a run with a lower learning rate"
            )
        notes.iteration += 1
        notes.games += games
        return {
            "iteration": notes.iteration,
            "loss": policy + value,
            "policy_loss": policy,
            "value_loss": value,
            "learning_rate": rate,
            "games": notes.games,
            "games_per_second": games / (time.monotonic() - start),
        }

    def rate(self) -> None:
        """Plays the policy against an earlier self, which moves up once it is well beaten."""
        learner, notes, lead = self.learner, self.notes, -math.inf
        if self.writes:
            count = 2 * learner.settings.num_games // learner.devices
            now, earlier = [
                arena.Agent(None, learner.evaluator(params), batch_size=count, temperature=0.25)
                for params in jax.device_put([_on_host(self.state.average), _on_host(self.rival)])
            ]
            key = jax.random.key(notes.iteration)
            options: Any = dict(opening_moves=0, num_games=count, max_moves=500)
            score = arena.match(learner.game, now, earlier, key, **options).score
            lead = arena.elo((score * count + 0.5) / (count + 1))
        (lead,) = _agree(lead)
        notes.elo, notes.rated_at = notes.rival_elo + lead, notes.iteration
        if lead > _PROMOTION_ELO:
            self.rival, notes.rival_elo = self._snapshot(), notes.elo

    def save(self) -> None:
        if self.notes.iteration > self.saved:
            arrays = {"state": self.state, "rival": self.rival}
            self.folder.save(self.notes.iteration, arrays, dataclasses.asdict(self.notes))
            self.saved = self.notes.iteration
        if self.writes:
            with replacing(self.folder.path / NETWORK_FILE) as file:
                architecture = self.learner.network.architecture
                write_network(file, architecture, _on_host(self.state.average))
            if history := read_metrics(self.folder.path):
                with replacing(self.folder.path / "learning_curve.png") as file:
                    draw_curves(file, history)

    def describe(self) -> str:
        settings, device, hosts = self.learner.settings, jax.devices()[0], jax.process_count()
        size = sum(x.size for x in jax.tree.leaves(self.state.params))
        return (
            f"Device: {self.learner.devices} x {device.device_kind}"
            f"{f' on {hosts} hosts' if hosts > 1 else ''}, {settings.dtype}."
            f" Network: {settings.network}, {size:,} parameters."
            f" Search: {name_search(settings.search)}, {settings.num_simulations} simulations."
            + (f"\nResuming after iteration {self.saved}." if self.saved else "")
        )


def train(
    game: Game,
    out: str | os.PathLike[str],
    *,
    minutes: float | None = None,
    iterations: int | None = None,
    checkpoint_seconds: float = 120.0,
    quiet: bool = False,
    on_iteration: Callable[[Metrics, Evaluator], None] | None = None,
    **settings: Any,
) -> Evaluator:
    """Trains a network by self-play, or resumes the run in `out`.

    Ctrl-C and SIGTERM finish the iteration, save, and raise `KeyboardInterrupt`. On several hosts,
    call `jax.distributed.initialize` and then this on each, with a folder that all of them see.

    Args:
        game: The rules. A new run prints any fault that `check_game` finds in a game of your own.
        out: The run's folder: new, empty, or this run's own.
        minutes: The run's total time, compilation included.
        iterations: Its total iterations. With both limits the run ends at the first. With neither
            it keeps the limits that it had, or 10 minutes.
        checkpoint_seconds: The time between checkpoints.
        quiet: Print nothing.
        on_iteration: Called with each line of `metrics.jsonl`, and the network at that point.
        **settings: Fields of `Settings`. The rest are the run's own, or suit the game and device.

    Returns:
        The trained network.

    Raises:
        ValueError: A setting is wrong or conflicts with the run's, or the folder is in other use.
            Nothing has been written.
        DivergedError: The loss or the network stopped being finite.
    """
    start = time.monotonic()
    if minutes is not None:
        check_range("minutes", minutes, positive=True)
    if iterations is not None:
        iterations = count_option("iterations", iterations)
    check_range("checkpoint_seconds", checkpoint_seconds)
    folder = RunFolder(out, game, settings)
    learner = Learner(game, folder.settings)
    like = learner.state_type()
    learner.play.trace(like.average, like.games, like.iteration)  # Checks the search's options.
    quiet = quiet or jax.process_index() > 0
    if folder.is_new and not quiet:
        _report_faults(game)

    with folder.open(), _deferred_signals(quiet) as asked:
        run, stop = _Run(learner, folder), 0.0
        notes = run.notes
        if minutes or iterations:
            notes.minutes, notes.iterations = minutes and float(minutes), iterations
        start, saved_at = start - notes.seconds, notes.seconds
        if not quiet:
            finished = "\nThe run has reached its limit: raise it to go on." * (notes.done == 1)
            print(run.describe() + finished, file=sys.stderr)
        with progress_bar(quiet or notes.done == 1) as show:
            while notes.done < 1 and not stop:
                if notes.seconds - saved_at > checkpoint_seconds:
                    run.save()
                    saved_at = notes.seconds
                metrics = run.iterate()
                notes.seconds, stop = _agree(time.monotonic() - start, asked.is_set())
                if notes.done == 1 or notes.iteration > notes.rated_at * 1.1 + 2:
                    run.rate()
                metrics |= {"elo": notes.elo, "seconds": notes.seconds}
                if run.writes:
                    folder.log(metrics)
                show(notes.done, metrics)
                if on_iteration:
                    on_iteration(metrics, run.evaluator())
        run.save()
    if not quiet:
        print(f"Saved iteration {run.saved} in {folder.path}.", file=sys.stderr)
    if stop:
        raise KeyboardInterrupt
    return run.evaluator()
