"""A run's folder. Every file is replaced in one step or appended to, so a kill loses nothing."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.training import record, weights
from jaxmcts.training.adapter import Arrays
from jaxmcts.training.checkpoints import Checkpoints
from jaxmcts.training.files import UNFINISHED, replacing, write_json, writing
from jaxmcts.training.lock import LOCK_FILE, claimed
from jaxmcts.training.network import Architecture
from jaxmcts.training.record import RUN_FILE
from jaxmcts.training.settings import Settings, is_built_in, usual_spelling

METRICS_FILE = "metrics.jsonl"
START_FILE = "start.npz"
_KEPT_NETWORKS = 12


def read_metrics(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A run's `metrics.jsonl`, without blank lines, or a last line that was cut short."""
    path, found = Path(folder).expanduser() / METRICS_FILE, []
    lines = path.read_bytes().split(b"\n")
    for number, line in enumerate(lines, 1):
        if line.decode("utf-8-sig", "replace").strip():
            try:
                found.append(json.loads(line))
                int(found[-1]["iteration"])
            except (ValueError, TypeError, KeyError):
                if number < len(lines):
                    raise ValueError(
                        f"line {number} of {path} is not an iteration's JSON"
                    ) from None
    return found


def thinned(iterations: list[int], count: int) -> list[int]:
    """At most `count` of these, with the first and the last, spread as evenly as they allow."""
    kept = sorted(iterations)
    while len(kept) > count:
        gaps_left = np.subtract(kept[2:], kept[:-2])
        del kept[1 + int(gaps_left.argmin())]
    return kept


def _settings_of(start: Architecture | str | None, given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a warm start from a built-in network implies."""
    network = usual_spelling("network", given.get("network", "mlp"))
    if start is None or not is_built_in("network", network):
        return {}
    if isinstance(start, str):
        raise ValueError(f"init_from holds the weights of {start}: give that network too")
    names = "width", "blocks", "value_scale", "general_sum"
    return {"network": start.kind} | {name: getattr(start, name) for name in names}


class RunFolder:
    """Checks a folder against a game and settings. Nothing is written before `open`.

    Attributes:
        path: The folder.
        is_new: Whether it held no run.
        settings: The given ones, and for the rest the run's own or the defaults.
        changes: The settings in which those differ from the run's, as `[old, new]`.
        start: The arrays of a warm start, until the run has a checkpoint.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        game: Game,
        given: dict[str, Any],
        init_from: weights.Source | Evaluator | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path)
        self.is_new = not (self.path / RUN_FILE).exists()
        self.changes: dict[str, list[Any]] = {}
        self._start: tuple[Architecture | str, Arrays] | None = None
        source = (
            None if init_from is None else "an evaluator" if callable(init_from) else str(init_from)
        )
        if self.is_new:
            self._check_unused()
            if init_from is not None:
                read: Any = weights.network_parts if callable(init_from) else weights.read_network
                self._start = read(init_from)
            implied = _settings_of(self._start[0] if self._start else None, given)
            self.settings = Settings.for_game(game, **implied | given)
            self._record = record.new_record(game, self.settings, source)
            return
        stored = record.read_record(self.path)
        self.settings, self._record, self.changes = record.resumed(self.path, stored, game, given)
        if source and not stored["init_from"]:
            raise ValueError(f"{self.path} holds a run already: give init_from a new run's folder")
        if source and Path(source) != Path(stored["init_from"]):
            raise ValueError(
                f"the run in {self.path} started from {stored['init_from']}, not {source}: leave"
                " init_from out to resume, or give a new run a new folder"
            )
        if not self.checkpoints.iterations():
            self._check_nothing_is_lost()
            if stored["init_from"]:
                self._start = weights.read_network(self.path / START_FILE)

    @property
    def start(self) -> Arrays | None:
        return self._start[1] if self._start else None

    def _check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file: give a folder for the run")
        remains = {LOCK_FILE, RUN_FILE + UNFINISHED, START_FILE + UNFINISHED}
        if others := {path.name for path in self.path.glob("*")} - remains:
            raise ValueError(
                f"{self.path} holds {min(others)} and is not a run: give a new or empty folder"
            )

    def _check_nothing_is_lost(self) -> None:
        """A run with no checkpoint starts again, which is right only if it never had one."""
        signs = [weights.NETWORK_FILE]
        if not self.checkpoints.path.is_dir():
            signs += [METRICS_FILE, weights.HISTORY_FOLDER]
        if any((self.path / name).exists() for name in signs):
            raise ValueError(
                f"{self.checkpoints.path} is missing or empty, so the run cannot resume: for a warm"
                f" start from its network, give a new folder and --init-from {self.path}"
                " (init_from=... in Python)"
            )

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Claims the folder. With several hosts, all must see it, and the first one writes."""
        with contextlib.ExitStack() as stack:
            multihost_utils.sync_global_devices("checked")
            if jax.process_index() == 0:
                with writing(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(claimed(self.path))
                if self.is_new:
                    self._check_unused()
                    self._create()
                self.checkpoints.path.mkdir(exist_ok=True)
            multihost_utils.sync_global_devices("claimed")
            yield

    def _create(self) -> None:
        """The record comes last, since it makes the folder a run."""
        if self._start:
            with replacing(self.path / START_FILE) as file:
                weights.write_network(file, *self._start)
        write_json(self.path / RUN_FILE, self._record)

    def record_changes(self, iteration: int) -> None:
        """Brings `run.json` up to date, for settings that have held since this iteration."""
        if self.changes:
            self._record["changes"].append({"after_iteration": iteration, **self.changes})
            self.changes = {}
        write_json(self.path / RUN_FILE, self._record)

    def _earlier_networks(self) -> dict[int, Path]:
        return {
            int(name): path for name, path in weights.history(self.path).items() if name.isdecimal()
        }

    def keep_network(self, name: int | str, evaluate: Evaluator) -> None:
        """Adds a network to the history."""
        weights.save_network(evaluate, self.path / weights.HISTORY_FOLDER / f"{name}.npz")

    def thin_history(self) -> None:
        """Keeps an even series, and each network after which a setting changed."""
        paths = self._earlier_networks()
        kept = thinned(list(paths), _KEPT_NETWORKS)
        kept += [change["after_iteration"] for change in self._record["changes"]]
        for iteration in paths.keys() - kept:
            paths[iteration].unlink()

    def rewind(self, iteration: int) -> None:
        """Drops the metrics and the numbered networks that are past a checkpoint."""
        path = self.path / METRICS_FILE
        kept = (
            [line for line in read_metrics(self.path) if line["iteration"] <= iteration]
            if path.exists()
            else []
        )
        with replacing(path) as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in kept)
        for later, network in self._earlier_networks().items():
            if later > iteration:
                network.unlink()

    def log(self, metrics: dict[str, Any]) -> None:
        """Appends an iteration's line."""
        with writing(self.path / METRICS_FILE), (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(metrics) + "\n")
