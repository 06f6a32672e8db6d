"""AlphaZero training. Names load on first use, as only training itself needs the `train` extra."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmcts.training.weights import load_evaluator, load_variables, save_network, shipped_network

if TYPE_CHECKING:
    from jaxmcts.training.arena import Agent, match, tournament
    from jaxmcts.training.learner import Learner
    from jaxmcts.training.module import ResidualNetwork
    from jaxmcts.training.objective import alphazero_loss
    from jaxmcts.training.replay import Minibatch
    from jaxmcts.training.run import DivergedError
    from jaxmcts.training.settings import Settings
    from jaxmcts.training.trainer import StopTraining, train

_MODULES = {
    "Agent": "arena",
    "DivergedError": "run",
    "Learner": "learner",
    "Minibatch": "replay",
    "ResidualNetwork": "module",
    "Settings": "settings",
    "StopTraining": "trainer",
    "alphazero_loss": "objective",
    "match": "arena",
    "tournament": "arena",
    "train": "trainer",
}

__all__ = [
    "Agent",
    "DivergedError",
    "Learner",
    "Minibatch",
    "ResidualNetwork",
    "Settings",
    "StopTraining",
    "alphazero_loss",
    "load_evaluator",
    "load_variables",
    "match",
    "save_network",
    "shipped_network",
    "tournament",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
