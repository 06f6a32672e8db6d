"""The games, networks and positions that the benchmarks share."""

import argparse
import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxmcts
from jaxmcts.games import load_game
from jaxmcts.training import load_evaluator
from jaxmcts.training.network import Architecture, as_evaluator

GAMES = ("connect-four", "othello", "dots-and-boxes")
_PAPER_CHANNELS = {"connect-four": 64, "othello": 48, "dots-and-boxes": 48}


class Setup(NamedTuple):
    """A game with its evaluator."""

    game: jaxmcts.Game
    evaluate: jaxmcts.Evaluator
    unit: float = 1.0  # The size of a typical value, by which `c_puct` is scaled.


def size(text: str) -> tuple[int, int]:
    """Reads roots x simulations, as in `64x256`."""
    roots, simulations = text.lower().split("x")
    return int(roots), int(simulations)


def parser_for(doc: str, games=GAMES[:2]) -> argparse.ArgumentParser:
    """A parser with the options that choose setups."""
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(games))
    parser.add_argument(
        "--paper",
        type=Path,
        help="a folder whose evaluators.py loads the RMCTS paper's networks, to use for ours",
    )
    return parser


@functools.cache
def _paper_module(folder: Path):
    spec = importlib.util.spec_from_file_location("paper_evaluators", folder / "evaluators.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _paper_setup(name: str, folder: Path, loader: str) -> Setup:
    module, key = _paper_module(folder), name.replace("-", "_")
    game = load_game(name if name == "connect-four" else f"{name}:payoff=margin")
    return Setup(game, getattr(module, loader)(key), module.VALUE_UNIT[key])


def small(name: str, paper: Path | None) -> Setup:
    """A cheap network with peaked priors: the shipped one, or the fit to the paper's."""
    if paper and name != "dots-and-boxes":
        return _paper_setup(name, paper, "small_network")
    return Setup(load_game(name), load_evaluator(name))


def resnet(name: str, paper: Path | None) -> Setup:
    """The paper's ResNet, or one of its depth and width with random weights."""
    if paper:
        return _paper_setup(name, paper, "paper_network")
    game, key = load_game(name), jax.random.key(0)
    shape = jax.eval_shape(lambda: game.observe(game.init(key))).shape
    architecture = Architecture("conv", _PAPER_CHANNELS[name], 8, shape, game.num_actions, 2)
    params = {}
    for index, (layer, (inputs, outputs)) in enumerate(architecture.layers().items()):
        weights = jax.random.normal(jax.random.fold_in(key, index), (inputs, outputs))
        params |= {layer: weights / inputs**0.5, f"{layer}_bias": jnp.zeros(outputs)}
    return Setup(game, as_evaluator(architecture, params))


def free(name: str) -> Setup:
    """An evaluator that costs nothing."""
    game = load_game(name)
    return Setup(game, jaxmcts.uniform_evaluator(game))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def openings(game, count: int, moves: int = 8):
    """Positions after random moves. A move that would end the game is left out."""

    def play(state, key):
        logits = jnp.where(game.legal_actions(state), 0.0, -jnp.inf)
        after = game.step(state, jax.random.categorical(key, logits))
        over = game.is_terminal(after)
        return jax.tree.map(lambda old, new: jnp.where(over, old, new), state, after), None

    def one(key):
        return jax.lax.scan(play, game.init(key), jax.random.split(key, moves))[0]

    return jax.vmap(one)(jax.random.split(jax.random.key(1), count))


def searcher(search, setup: Setup, simulations: int, **options):
    """`(roots, key) -> (action, policy, stats)`, with the default `c_puct` on the values' scale."""
    if search is not jaxmcts.gumbel:
        options.setdefault("c_puct", search.__kwdefaults__["c_puct"] * setup.unit)

    def run(roots, key):
        game, evaluate, _ = setup
        result = search(game, evaluate, roots, key, num_simulations=simulations, **options)
        return result.action, result.policy, result.stats

    return run
