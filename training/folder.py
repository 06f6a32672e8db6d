"""A run's folder. Every file is replaced in one step or appended to, so a kill loses nothing."""

import contextlib
import dataclasses
import fcntl
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from jaxmcts.game import Game
from jaxmcts.training.settings import Settings, check_names, find_search, name_search

FORMAT = 1
METRICS_FILE = "metrics.jsonl"
_RUN_FILE = "run.json"
_UNFINISHED = ".unfinished"
# What a run had, if its file is older than these entries.
_FIRST_RELEASE: dict[str, dict[str, Any]] = {
    "settings": {"exploration": 1.5, "general_sum": False},
    "architecture": {"general_sum": False},
}


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    draft = path.with_name(path.name + _UNFINISHED)
    with draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def _encode(value: Any) -> Any:
    """JSON for the functions and arrays among a search's options."""
    return {"function": name_search(value)} if callable(value) else np.asarray(value).tolist()


def _record(game: Game, settings: Settings) -> dict[str, Any]:
    """What `run.json` holds."""
    record = {
        "format": FORMAT,
        "game": re.sub(r" at 0x\w+", "", repr(game)),
        "architecture": dataclasses.asdict(settings.architecture(game)),
        "settings": vars(settings) | {"search": name_search(settings.search)},
    }
    return json.loads(json.dumps(record, default=_encode))


def read_metrics(folder: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """A run's `metrics.jsonl`, without a last line that was cut short."""
    lines = (Path(folder) / METRICS_FILE).read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines]


class RunFolder:
    """Checks a folder against a game and settings. Nothing is written before `open`.

    Attributes:
        path: The folder.
        is_new: Whether it held no run.
        settings: The run's own if it exists, and otherwise the given ones with defaults.
    """

    def __init__(self, path: str | os.PathLike[str], game: Game, given: dict[str, Any]) -> None:
        self.path = Path(path).expanduser()
        self.is_new = not (self.path / _RUN_FILE).exists()
        if self.is_new:
            self._check_unused()
            self.settings = Settings.for_game(game, **given)
        else:
            self.settings = self._resumed_settings(game, given)
        self._record = _record(game, self.settings)

    def _check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file: give a folder for the run")
        if others := {path.name for path in self.path.glob("*")} - {_RUN_FILE + _UNFINISHED}:
            raise ValueError(
                f"{self.path} holds {min(others)} and is not a run: give a new or empty folder"
            )

    def _resumed_settings(self, game: Game, given: dict[str, Any]) -> Settings:
        try:
            stored = json.loads((self.path / _RUN_FILE).read_text())
            version, name = stored["format"], stored["game"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{self.path / _RUN_FILE} is not a run's: give a new folder") from None
        if version != FORMAT:
            raise ValueError(f"{self.path} has format {version}, and this version reads {FORMAT}")
        check_names(given)
        for part, earlier in _FIRST_RELEASE.items():
            stored[part] = earlier | stored[part]
        values = stored["settings"] | given
        if "search_options" not in given:
            values["search_options"] = {
                name: find_search(x["function"]) if isinstance(x, dict) and "function" in x else x
                for name, x in values["search_options"].items()
            }
        settings = Settings(**values)
        wanted = _record(game, settings)
        conflicts = [
            f"{setting}={stored['settings'][setting]}, not {value}"
            for setting, value in wanted["settings"].items()
            if stored["settings"][setting] != value
        ]
        if wanted["game"] != name or (wanted != stored and not conflicts):
            conflicts = [f"another game, {name}"]
        if conflicts:
            raise ValueError(
                f"the run in {self.path} has {'; '.join(conflicts)}: give a new run a new folder"
            )
        return settings

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Claims the folder. With several hosts, all must see it, and the first one writes."""
        with contextlib.ExitStack() as stack:
            multihost_utils.sync_global_devices("checked")
            if jax.process_index() == 0:
                self.path.mkdir(parents=True, exist_ok=True)
                lock = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise ValueError(f"another process is training in {self.path}") from None
                if self.is_new:
                    self._check_unused()
                    with replacing(self.path / _RUN_FILE) as file:
                        file.write(json.dumps(self._record, indent=2).encode() + b"\n")
            multihost_utils.sync_global_devices("claimed")
            options = ocp.CheckpointManagerOptions(
                max_to_keep=1, cleanup_tmp_directories=True, enable_async_checkpointing=False
            )
            manager = ocp.CheckpointManager((self.path / "checkpoints").resolve(), options=options)
            self._checkpoints = stack.enter_context(manager)
            yield

    def restore(self, like: Any) -> tuple[Any, dict[str, Any]] | None:
        """The last whole checkpoint's arrays, in the types of `like`, and its notes."""
        if (iteration := self._checkpoints.latest_step()) is None:
            return None
        wanted = ocp.args.Composite(
            arrays=ocp.args.StandardRestore(like), notes=ocp.args.JsonRestore()
        )
        found = self._checkpoints.restore(iteration, args=wanted)
        return found["arrays"], found["notes"]

    def save(self, iteration: int, arrays: Any, notes: dict[str, Any]) -> None:
        """Writes a checkpoint, and only then removes the one before."""
        parts = ocp.args.Composite(
            arrays=ocp.args.StandardSave(arrays), notes=ocp.args.JsonSave(notes)
        )
        self._checkpoints.save(iteration, args=parts)

    def rewind_metrics(self, iteration: int) -> None:
        """Drops the lines past a checkpoint."""
        path = self.path / METRICS_FILE
        with path.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["iteration"] > iteration:
                    break
                kept += len(line)
            file.truncate(kept)

    def log(self, metrics: dict[str, Any]) -> None:
        """Appends an iteration's line."""
        with (self.path / METRICS_FILE).open("a") as file:
            file.write(json.dumps(metrics) + "\n")
