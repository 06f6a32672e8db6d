"""`run.json`: a run's game and settings, and which of them may change when it resumes."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxmcts
from jaxmcts.game import Game
from jaxmcts.training.files import read_json
from jaxmcts.training.names import attributes, describe, without_addresses
from jaxmcts.training.settings import (
    BUILT_IN,
    Settings,
    check_names,
    is_built_in,
    usual_spelling,
    without_unused,
)

Record = dict[str, Any]

FORMAT = 2
RUN_FILE = "run.json"
# These decide the shapes in a checkpoint, or what its numbers mean.
_FIXED = """seed max_actions width blocks value_scale general_sum num_games num_moves
replay_iterations""".split()
# What a run of format 1 had, if its file lacks these entries.
_FORMAT_1_SETTINGS = dict(
    exploration=1.5,
    general_sum=False,
    temperature=1.0,
    target_temperature=1.0,
    optimizer="muon",
    loss="alphazero",
)
_OUR_OPTIONS = {
    name: getattr(jaxmcts, name) for name in ("regularized_posterior", "softmax_posterior")
}


def _option_as_json(value: Any) -> Any:
    """A search's option. Code is recorded by name, and only ours is ever found again by that."""
    if value is None or isinstance(value, str):
        return value
    if all(
        isinstance(x, int | float | np.generic | np.ndarray | jax.Array)
        for x in jax.tree.leaves(value, lambda x: not isinstance(x, tuple | list))
    ):
        return np.asarray(value).tolist()
    ours = [name for name, function in _OUR_OPTIONS.items() if value is function]
    return {"function": ours[0] if ours else describe(value)}


def settings_as_json(settings: Settings) -> dict[str, Any]:
    """The settings, with text in place of users' code."""
    values = dict(vars(settings))
    values |= {
        name: describe(values[name]) for name in BUILT_IN if not isinstance(values[name], str)
    }
    options = {name: _option_as_json(x) for name, x in settings.search_options.items()}
    return values | {"search_options": options}


def _game_as_json(game: Game) -> Record:
    """A `repr` may leave out options, and a plain class's shows none, so attributes count too."""
    is_ours = type(game).__module__.startswith("jaxmcts.")
    found = {} if is_ours else {name: describe(x) for name, x in attributes(game).items()}
    return {"game": without_addresses(repr(game)), "game_attributes": found}


def new_record(game: Game, settings: Settings, init_from: str | None) -> Record:
    """The record of a run that starts now."""
    history: Record = {"init_from": init_from, "changes": []}
    return {
        "format": FORMAT,
        **_game_as_json(game),
        "settings": settings_as_json(settings),
        **history,
    }


def read_record(folder: Path) -> Record:
    """A run's record, in today's format."""
    path = folder / RUN_FILE
    record = read_json(path)
    if not isinstance(record, dict) or not {"format", "game"} <= record.keys():
        raise ValueError(f"{path} is not a run's: give a new folder")
    if record["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"{folder} has format {record['format']}, and this version reads up to {FORMAT}"
        )
    if not isinstance(record.get("settings"), dict):
        raise ValueError(f"{path} lacks its settings")
    if record["format"] == 1:
        record["settings"] = _FORMAT_1_SETTINGS | record["settings"]
    known = {field.name for field in dataclasses.fields(Settings)}
    for name in sorted(known ^ record["settings"].keys()):
        fault = "lacks the setting" if name in known else "has the unknown setting"
        raise ValueError(f"{path} {fault} {name}")
    return {"init_from": None, "changes": []} | record


def _check_game(folder: Path, record: Record, game: Game) -> None:
    now = _game_as_json(game)
    if now["game"] != record["game"]:
        raise ValueError(
            f"the run in {folder} has another game, {record['game']}: give a new run a new folder"
        )
    ours: dict[str, str] = now["game_attributes"]
    theirs: dict[str, str] = record.get("game_attributes", ours)  # Format 1 has none.
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            raise ValueError(
                f"the run in {folder} has another game, with {name}={theirs.get(name)} and not"
                f" {ours.get(name)}: give a new run a new folder"
            )


def _ask_again(folder: Path, setting: str, name: Any) -> ValueError:
    return ValueError(
        f"the run in {folder} uses {name}, and code that a folder names is never imported: give it"
        f" again, as {setting}=... in Python or --{setting.replace('_', '-')} on the command line"
    )


def _kept_values(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The stored settings that are not given again."""
    kept = {name: value for name, value in stored.items() if name not in given}
    for name in BUILT_IN:
        if name in kept and not is_built_in(name, kept[name]):
            raise _ask_again(folder, name, kept[name])
    if "search_options" in kept:
        searches = stored["search"], usual_spelling("search", given.get("search", stored["search"]))
        # Options belong to their search. Two of a user's own may be one under two names.
        is_other = searches[0] != searches[1] and any(is_built_in("search", x) for x in searches)
        kept["search_options"] = options = {} if is_other else dict(kept["search_options"])
        for name, value in options.items():
            if isinstance(value, dict):
                if value.get("function") not in _OUR_OPTIONS:
                    raise _ask_again(folder, "search_options", f"{name}={value.get('function')}")
                options[name] = _OUR_OPTIONS[value["function"]]
    return kept


def resumed(
    folder: Path, record: Record, game: Game, given: dict[str, Any]
) -> tuple[Settings, Record, dict[str, list[Any]]]:
    """A run's settings with the given ones, its new record, and each change as `[old, new]`."""
    check_names(given)
    given = without_unused(given)
    _check_game(folder, record, game)
    stored = record["settings"]
    try:
        Settings(
            **stored | {name: names[0] for name, names in BUILT_IN.items()} | {"search_options": {}}
        )
        dict(stored["search_options"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder / RUN_FILE} has a wrong setting: {error}") from None
    settings = Settings(**_kept_values(folder, stored, given), **given)
    now = settings_as_json(settings)
    changes = {name: [stored[name], value] for name, value in now.items() if stored[name] != value}
    # A user's network may change, in its dropout for instance, as long as its shapes do not.
    is_other_kind = any(is_built_in("network", x) for x in changes.get("network", ()))
    fixed = [name for name in changes if name in _FIXED or (name == "network" and is_other_kind)]
    if fixed:
        conflicts = "; ".join(f"{name}={stored[name]}, not {now[name]}" for name in fixed)
        raise ValueError(
            f"the run in {folder} has {conflicts}, which cannot change: give a new run a new folder"
        )
    record = new_record(game, settings, record["init_from"]) | {"changes": record["changes"]}
    return settings, record, changes
