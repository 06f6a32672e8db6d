"""Trains in a folder until a limit, measuring strength and saving on the way."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxmcts.checks import check_range, count_option
from jaxmcts.conformance import ConformanceError, check_game
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.training.folder import RunFolder
from jaxmcts.training.learner import Learner
from jaxmcts.training.record import settings_as_json
from jaxmcts.training.report import Metrics, progress_bar
from jaxmcts.training.run import RESERVED_METRICS, Run, agree
from jaxmcts.training.settings import is_built_in


class StopTraining(Exception):
    """Raised by `on_iteration`, it makes `train` save the run and return its network."""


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


def _describe(run: Run) -> str:
    """What is about to run."""
    settings, device, hosts = run.learner.settings, jax.devices()[0], jax.process_count()
    names, size = settings_as_json(settings), sum(x.size for x in jax.tree.leaves(run.state.params))
    lines = [
        f"Device: {run.learner.devices} x {device.device_kind}"
        + f" on {hosts} hosts" * (hosts > 1)
        + f", {settings.dtype}" * is_built_in("network", settings.network)
        + f". Network: {names['network']}, {size:,} parameters."
        f" Search: {names['search']}, {settings.num_simulations} simulations."
    ]
    if run.saved:
        lines.append(f"Resuming after iteration {run.saved}.")
    if run.notes.done == 1:
        return "\n".join([*lines, "The run has reached its limit: raise it to go on."])
    changes = run.folder.changes.items()
    return "\n".join(
        lines + [f"{name} changes from {old} to {new}." for name, (old, new) in changes]
    )


def train(
    game: Game,
    out: str | os.PathLike[str],
    *,
    minutes: float | None = None,
    iterations: int | None = None,
    init_from: str | os.PathLike[str] | Evaluator | None = None,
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
        init_from: The weights that a new run starts with: anything that `load_evaluator` takes or
            gives.
        checkpoint_seconds: The time between checkpoints.
        quiet: Print no progress.
        on_iteration: Called with each line of `metrics.jsonl`, and the network at that point. If
            it raises, the run is saved first. `StopTraining` ends the run with no error.
        **settings: Fields of `Settings`, such as `network`, `optimizer` and `loss`. The rest are
            the run's own, or suit the game and device. Code of your own must be given again to
            resume.

    Returns:
        The last network. `load_evaluator(f"{out}@best")` gives the best.

    Raises:
        ValueError: A setting is wrong or conflicts with the run's, or the folder is in other use.
            Nothing has been written.
        DivergedError: The loss or the network stopped being finite.
        OSError: A file could not be written. The last checkpoint is intact.
    """
    start = time.monotonic()
    if minutes is not None:
        check_range("minutes", minutes, positive=True)
    if iterations is not None:
        iterations = count_option("iterations", iterations)
    check_range("checkpoint_seconds", checkpoint_seconds)
    folder = RunFolder(out, game, {k: x for k, x in settings.items() if x is not None}, init_from)
    learner = Learner(game, folder.settings)
    learner.state_type(folder.start)  # Checks a warm start's shapes.
    if taken := sorted(set(learner.check()) & set(RESERVED_METRICS)):
        raise ValueError(f"the loss reports {taken[0]}, which is a metric of the trainer's own")
    if folder.is_new and jax.process_index() == 0:
        _report_faults(game)
    quiet = quiet or jax.process_index() > 0

    with folder.open(), _deferred_signals(quiet) as asked:
        run = Run(learner, folder)
        notes = run.notes
        if minutes or iterations:
            notes.minutes, notes.iterations = minutes and float(minutes), iterations
        start, saved_at = start - notes.seconds, notes.seconds
        if not quiet:
            print(_describe(run), file=sys.stderr)
        raised: BaseException | None = None
        interrupted = called_off = 0.0
        with progress_bar(quiet or notes.done == 1, game.num_players) as show:
            while notes.done < 1 and not (interrupted or called_off):
                if notes.seconds - saved_at > checkpoint_seconds:
                    run.save()
                    saved_at = notes.seconds
                metrics = run.iterate()
                notes.seconds, interrupted = agree(time.monotonic() - start, asked.is_set())
                if notes.done == 1 or notes.iteration > notes.rated_at * 1.1 + 2:
                    run.rate()
                metrics |= {"elo": notes.elo, "seconds": notes.seconds}
                if run.writes:
                    folder.log(metrics)
                show(notes.done, metrics)
                try:
                    if on_iteration:
                        on_iteration(metrics, run.evaluator())
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) and asked.is_set():
                        raise  # The second Ctrl-C.
                    raised = error
                (called_off,) = agree(raised is not None)  # Every host must take part in a save.
        run.save()
    if not quiet:
        print(f"Saved iteration {run.saved} in {folder.path}.", file=sys.stderr)
        if notes.best_iteration < run.saved - 1:
            best = f"{folder.path}@best, from iteration {notes.best_iteration}"
            print(f"An earlier network was stronger: {best}.", file=sys.stderr)
    if raised is not None and not isinstance(raised, StopTraining):
        raise raised
    if interrupted:
        raise KeyboardInterrupt
    return run.evaluator()
