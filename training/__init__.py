"""AlphaZero training. Names load on first use, as only training itself needs the `train` extra."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmcts.training.weights import load_evaluator, shipped_network

if TYPE_CHECKING:
    from jaxmcts.training.arena import Agent, match
    from jaxmcts.training.learner import Learner
    from jaxmcts.training.module import ResidualNetwork
    from jaxmcts.training.settings import Settings
    from jaxmcts.training.trainer import DivergedError, train

_MODULES = {
    "Agent": "arena",
    "DivergedError": "trainer",
    "Learner": "learner",
    "ResidualNetwork": "module",
    "Settings": "settings",
    "match": "arena",
    "train": "trainer",
}

__all__ = [
    "Agent",
    "DivergedError",
    "Learner",
    "ResidualNetwork",
    "Settings",
    "load_evaluator",
    "match",
    "shipped_network",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
