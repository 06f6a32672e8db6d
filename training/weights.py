"""Trained networks as `.npz` files: the shipped ones, and each run's latest."""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxmcts.game import Game
from jaxmcts.games import ConnectFour, DotsAndBoxes, Othello
from jaxmcts.leaves import Evaluator
from jaxmcts.training.network import Architecture, Params, as_evaluator

FORMAT = 1
NETWORK_FILE = "network.npz"
_SHIPPED = {"connect-four": ConnectFour(), "othello": Othello(), "dots-and-boxes": DotsAndBoxes()}


def shipped_network(game: Game) -> str | None:
    """The name of the network that was trained on exactly this game, if one is shipped."""
    return next((name for name, known in _SHIPPED.items() if known == game), None)


def write_network(
    file: BinaryIO, architecture: Architecture, params: Params, dtype: str = "float32"
) -> None:
    """Writes the arrays, and the architecture as JSON."""
    about = json.dumps({"format": FORMAT, **dataclasses.asdict(architecture)})
    arrays: Any = {name: np.asarray(array, dtype) for name, array in params.items()}
    np.savez(file, about=about, **arrays)


def read_network(source: str | os.PathLike[str]) -> tuple[Architecture, Params]:
    """The architecture and float32 parameters of what `load_evaluator` takes."""
    path = Path(source).expanduser()
    if isinstance(source, str) and (name := source.lower().replace("_", "-")) in _SHIPPED:
        path = Path(__file__).with_name("networks") / f"{name}.npz"
    elif path.is_dir():
        path /= NETWORK_FILE
    if not path.is_file():
        raise ValueError(
            f"there is no network at {path}: give a run's folder, or one of {', '.join(_SHIPPED)}"
        )
    params: dict[str, Any]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            about = json.loads(arrays["about"].item())
            if (found := about.pop("format")) != FORMAT:
                raise ValueError(f"it has format {found}, and this version reads format {FORMAT}")
            params = {name: arrays[name].astype(np.float32) for name in arrays if name != "about"}
        return Architecture(**about | {"input_shape": tuple(about["input_shape"])}), params
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(f"cannot read {path} as a network: {error}") from error


def load_evaluator(source: str | os.PathLike[str], dtype: str | None = None) -> Evaluator:
    """A trained network as an evaluator. This needs no extra.

    Args:
        source: "connect-four", "othello" or "dots-and-boxes", a run's folder, or a `.npz` file.
        dtype: For the network's products. None is float32 on a CPU, and bfloat16 elsewhere.

    Returns:
        An evaluator that is a pytree of its parameters, so `jit` can take it as an argument.
    """
    return as_evaluator(*read_network(source), dtype)
