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
from jaxmcts.models.game import GameModel
from jaxmcts.training import load_evaluator
from jaxmcts.training.network import Architecture, as_evaluator
from jaxmcts.training.selfplay import SelfPlay, random_step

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
    """A cheap network: the fit to the paper's, or a 128 x 3 MLP.

    The trained MLPs are apart from the shipped networks, so retraining those moves no figure.
    """
    if paper and name in GAMES[:2]:
        return _paper_setup(name, paper, "small_network")
    game = load_game(name)
    if name not in GAMES:
        return untrained(game, "mlp", 128, 3)
    return Setup(game, load_evaluator(Path(__file__).with_name("networks") / f"{name}.npz"))


def untrained(game, kind: str, width: int, blocks: int) -> Setup:
    """A network with random weights, whose priors are about as peaked as a trained one's."""
    key = jax.random.key(0)
    parts = jax.tree.leaves(jax.eval_shape(lambda: game.observe(game.init(key))))
    shape = parts[0].shape if kind == "conv" else (sum(part.size for part in parts),)
    architecture = Architecture(kind, width, blocks, shape, game.num_actions, game.num_players)
    params = {}
    for index, (layer, (inputs, outputs)) in enumerate(architecture.layers().items()):
        weights = jax.random.normal(jax.random.fold_in(key, index), (inputs, outputs))
        params |= {layer: weights / inputs**0.5, f"{layer}_bias": jnp.zeros(outputs)}
    observation = jax.jit(jax.vmap(game.observe))(openings(game, 16))
    logits, value = jax.jit(architecture)(params, observation)
    scales = [jnp.full(x.shape[1], size / x.std()) for x, size in ((logits, 1.5), (value, 0.4))]
    params["head"] *= jnp.concatenate(scales)
    if "cell_head" in params:
        params["cell_head"] *= scales[0][0]
    return Setup(game, as_evaluator(architecture, params))


def resnet(name: str, paper: Path | None) -> Setup:
    """The paper's ResNet, or one of its depth and width with random weights."""
    if paper:
        return _paper_setup(name, paper, "paper_network")
    return untrained(load_game(name), "conv", _PAPER_CHANNELS[name], 8)


def free(name: str) -> Setup:
    """An evaluator that costs nothing."""
    game = load_game(name)
    return Setup(game, jaxmcts.uniform_evaluator(game))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def openings(game, count: int, moves: int = 8):
    """Positions after random moves. A move that would end the game is left out."""
    model, keys = GameModel(game), jax.random.split(jax.random.key(1), moves + 1)
    start = SelfPlay(model, NotImplemented).start(keys[0], count)
    return jax.lax.scan(lambda s, key: (random_step(model, s, key).state, None), start, keys[1:])[0]


def searcher(search, setup: Setup, simulations: int, **options):
    """`(roots, key) -> (action, policy, stats)`."""

    def run(roots, key):
        game, evaluate, _ = setup
        result = search(game, evaluate, roots, key, num_simulations=simulations, **options)
        return result.action, result.policy, result.stats

    return run


def named_searcher(name: str, setup: Setup, simulations: int, **options):
    """`searcher` for a search's name, for "textbook" PUCT, or for that as a user's "own-rule"."""
    c_puct = 1.5 * setup.unit

    def rule(node):
        q_value = jnp.where(node.visits > 0, node.q_value, node.value)
        return q_value + c_puct * jnp.sqrt(node.total_visits) * node.prior / (1 + node.visits)

    if name == "own-rule":
        return searcher(jaxmcts.mcts, setup, simulations, rule=rule, **options)
    if name == "textbook":
        return searcher(jaxmcts.puct, setup, simulations, c_puct=c_puct, **options)
    return searcher(getattr(jaxmcts, name), setup, simulations, **options)
