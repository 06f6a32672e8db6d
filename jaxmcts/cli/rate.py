"""`jaxmcts rate`: the networks that runs have kept, each against all the others."""

import argparse
import functools
import json
import sys
from pathlib import Path

import jax
import numpy as np

from jaxmcts.arena import tournament
from jaxmcts.cli import match, options
from jaxmcts.games import load_game
from jaxmcts.training.weights import NETWORK_FILE, history

_SIMULATIONS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's options."""
    options.add_game(parser)
    parser.add_argument(
        "networks",
        nargs="+",
        help="a run's folder stands for all that it has kept; a single network is named as usual",
    )
    match.add_match_options(parser)
    options.add_engine(parser, (*options.SEARCHES, "policy"), _SIMULATIONS)


def _networks_in(source: str) -> list[str]:
    folder = Path(source).expanduser()
    paths = history(folder)
    kept = [f"{Path(source)}@{name}" for name in paths]
    if not kept:
        return [source]
    # A finished run's last network is also the last of its series.
    series = [path for name, path in paths.items() if name.isdecimal()]
    last = folder / NETWORK_FILE
    is_listed = not last.exists() or (series and _same_arrays(series[-1], last))
    return kept if is_listed else [*kept, str(last)]


def _same_arrays(first: Path, second: Path) -> bool:
    with np.load(first) as a, np.load(second) as b:
        return a.files == b.files and all(np.array_equal(a[name], b[name]) for name in a)


def run(args: argparse.Namespace) -> None:
    """Plays the tournament and prints its standings."""
    game = load_game(args.game)
    sources = args.networks + [args.network] * bool(args.network)
    names = [name for source in sources for name in _networks_in(source)]
    if args.search != "policy":
        args.simulations = args.simulations or _SIMULATIONS
    sides = [argparse.Namespace(**vars(args) | {"network": name}) for name in names]
    counter = functools.partial(match.show_progress, unit="matches")
    standings = tournament(
        *(game, [options.make_agent(game, side) for side in sides], jax.random.key(args.seed)),
        num_games=args.games,
        opening_moves=args.opening_moves,
        progress=counter if sys.stderr.isatty() else None,
    )
    if args.json:
        print(
            json.dumps({"networks": names} | jax.tree.map(np.ndarray.tolist, standings._asdict()))
        )
        return
    width = max(map(len, names))
    last_column = "Return" if game.num_players == 1 else "Payoff"
    print(f"{'Network':{width}}    Elo     ±  Score  {last_column}")
    for name, elo, error, scores, payoff in zip(names, *standings):
        score = (scores.sum() - 0.5) / (len(names) - 1)
        print(f"{name:{width}}  {elo:+5.0f}  {error:4.0f}  {score:5.0%}  {payoff:6.4g}")
