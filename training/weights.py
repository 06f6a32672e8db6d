"""Trained networks as `.npz` files: the shipped ones, each run's, and those that users save."""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.game import Game
from jaxmcts.games import ConnectFour, DotsAndBoxes, Othello
from jaxmcts.leaves import Evaluator
from jaxmcts.training.adapter import Arrays, Evaluate, Network
from jaxmcts.training.files import replacing
from jaxmcts.training.names import describe
from jaxmcts.training.network import Architecture, BuiltIn, as_evaluator

Source = str | os.PathLike[str]

FORMAT = 2
NETWORK_FILE, HISTORY_FOLDER = "network.npz", "networks"
_SHIPPED = {"connect-four": ConnectFour(), "othello": Othello(), "dots-and-boxes": DotsAndBoxes()}
_ARRAY = "arrays/"  # Starts the name of each array in a file, since format 2.


def shipped_network(game: Game) -> str | None:
    """The name of the network that was trained on exactly this game, if one is shipped."""
    return next((name for name, known in _SHIPPED.items() if known == game), None)


def write_network(
    file: BinaryIO, network: Architecture | str, arrays: Arrays, dtype: str | None = None
) -> None:
    """Writes the arrays, with a built-in network's architecture or another's description."""
    about = {"network": network} if isinstance(network, str) else dataclasses.asdict(network)
    stored: dict[str, Any] = {}
    for path, array in arrays.items():
        is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
        stored[_ARRAY + path] = np.asarray(array, dtype or (np.float32 if is_narrow else None))
    np.savez(file, about=json.dumps({"format": FORMAT, **about}), **stored)


def network_parts(evaluate: Evaluator) -> tuple[Architecture | str, Arrays]:
    """What `write_network` takes, from an evaluator that `train` or `load_evaluator` made."""
    if not (isinstance(evaluate, jax.tree_util.Partial) and isinstance(evaluate.func, Evaluate)):
        raise TypeError("expected an evaluator from train, on_iteration or load_evaluator")
    source = evaluate.func.network.source
    is_built_in = (
        isinstance(source, BuiltIn) or type(source).__module__ == "jaxmcts.training.module"
    )
    return source.architecture if is_built_in else describe(source), evaluate.args[0]


def save_network(evaluate: Evaluator, path: Source) -> None:
    """Writes a network as a file that `load_evaluator` reads, in one step.

    Args:
        evaluate: From `train`, its `on_iteration`, or `load_evaluator`.
        path: The file, such as `runs/c4/networks/mine.npz`. Missing folders are made.
    """
    parts = network_parts(evaluate)
    with replacing(Path(path).expanduser()) as file:
        write_network(file, *parts)


def history(folder: Path) -> dict[str, Path]:
    """The networks that a run has kept, by name: earlier iterations in order, and then the rest."""
    paths = (folder / HISTORY_FOLDER).glob("*.npz")
    order = sorted(paths, key=lambda x: (0, int(x.stem)) if x.stem.isdecimal() else (1, x.stem))
    return {path.stem: path for path in order}


def find_network(source: Source) -> Path:
    """The file of a shipped network's name, a run's folder, `FOLDER@NAME`, or a file."""
    text, path = os.fspath(source), Path(source).expanduser()
    name = text.strip().lower().replace("_", "-")
    if isinstance(source, str) and (game := name.removeprefix("shipped:")) in _SHIPPED:
        if game == name and (path.is_file() or (path / "run.json").exists() or history(path)):
            raise ValueError(
                f"{text} names both {path.resolve()} and a shipped network:"
                f" write ./{text} or shipped:{game}"
            )
        return Path(__file__).with_name("networks") / f"{game}.npz"
    folder, _, wanted = text.rpartition("@")
    if not path.exists() and folder and Path(folder).expanduser().is_dir():
        kept = history(Path(folder).expanduser())
        if found := kept.get(wanted) or kept.get(wanted.strip().lower()):
            return found
        raise ValueError(f"{folder} has no network {wanted}: it has {', '.join(kept) or 'none'}")
    path = path / NETWORK_FILE if path.is_dir() else path
    if not path.is_file():
        raise ValueError(
            f"there is no network at {path}: give a run's folder, or one of {', '.join(_SHIPPED)}"
        )
    return path


def read_network(source: Source) -> tuple[Architecture | str, Arrays]:
    """Undoes `write_network`, for anything that `find_network` finds."""
    path = find_network(source)
    arrays: dict[str, Any]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
            about = json.loads(stored["about"].item())
            if (found := about.pop("format")) not in range(1, FORMAT + 1):
                raise ValueError(f"it has format {found}, and this version reads up to {FORMAT}")
            arrays = {name.removeprefix(_ARRAY): stored[name] for name in stored if name != "about"}
        arrays = {
            name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in arrays.items()
        }
        if "network" in about:
            return about["network"], arrays
        return Architecture(**about | {"input_shape": tuple(about["input_shape"])}), arrays
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read {path} as a network: {error}") from error


def load_evaluator(source: Source, dtype: str | None = None, *, network: Any = None) -> Evaluator:
    """A trained network as an evaluator. A built-in one needs no extra.

    Args:
        source: "connect-four", "othello" or "dots-and-boxes"; a run's folder; one of the networks
            that it has kept, as in "runs/c4@best" or "runs/c4@120"; or a `.npz` file.
        dtype: For a built-in network's products. None is float32 on a CPU, and bfloat16 elsewhere.
        network: What `train` was given, if that was a network of your own.

    Returns:
        An evaluator that is a pytree of its weights, so `jit` can take it as an argument.
    """
    about, arrays = read_network(source)
    if network is not None:
        return Network(network).evaluator(arrays)
    if isinstance(about, str):
        raise ValueError(
            f"{source} holds the weights of {about}: give that network too, as network=... in"
            " Python or --module my.module:Network on the command line"
        )
    return as_evaluator(about, arrays, dtype)


def load_variables(source: Source) -> dict[str, Any]:
    """A stored network's arrays as nested dicts, which a linen module's `apply` takes.

    Args:
        source: As for `load_evaluator`.

    Returns:
        `{"params": ...}`, and other collections such as `"batch_stats"` if there are any.
    """
    variables: dict[str, Any] = {}
    for path, array in read_network(source)[1].items():
        kind, _, rest = path.partition(":")
        *folders, name = (rest if kind == "statistics" else f"params/{path}").split("/")
        level = variables
        for folder in folders:
            level = level.setdefault(folder, {})
        level[name] = array
    return variables
