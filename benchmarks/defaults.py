"""Searches with no settings, against the same searches with `c_puct` tuned for each game.

Only Connect-4 and Othello were used to fit the defaults, on seeds from 100 up. `--tune` plays the
opponent at other values of `c_puct` in place of the default, which is how `TUNED` was found.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxmcts
from benchmarks import setups
from benchmarks.timing import print_table
from jaxmcts.arena import Agent, match
from jaxmcts.games import load_game


class Trial(NamedTuple):
    """A game, and the `c_puct` that its opponent has at each budget, in the values' own units."""

    game: str
    c_puct: dict[int, float]
    num_games: int
    rounds: int = 0
    """Above 0, both sides are RMCTS."""


TUNED = {
    "connect-four": Trial("connect-four", {64: 1.0, 256: 1.0}, 16_000),
    "othello": Trial("othello", {64: 16.0, 256: 16.0}, 2000),
    "dots-and-boxes": Trial("dots-and-boxes:payoff=margin", {64: 6.0}, 2000),
    "2048": Trial("pgx:2048", {32: 500.0}, 200),
    "frontier": Trial("frontier:num_players=3,size=6,rounds=2", {64: 1.0}, 600),
    "connect-four-rmcts": Trial("connect-four", {256: 0.6}, 8000, rounds=27),
    "othello-rmcts": Trial("othello", {256: 8.8}, 2000, rounds=27),
}
_ROLLOUT_STEPS = 40  # In 2048, where whole games would take most of the time.


def rows(name, args):
    trial, options = TUNED[name], {"batch_size": 32}
    if trial.game in setups.GAMES:
        game, evaluate, _ = setups.small(trial.game, args.paper)
    else:
        game = load_game(trial.game)
        evaluate = jaxmcts.rollout_evaluator(
            game, max_steps=_ROLLOUT_STEPS if name == "2048" else 1000
        )
    options |= {"rounds": trial.rounds} if trial.rounds else {}
    options |= {"num_worlds": 1, "max_actions": 64} if name == "frontier" else {}
    search, count = (
        jaxmcts.rmcts if trial.rounds else jaxmcts.puct,
        args.num_games or trial.num_games,
    )
    for budget, c_puct in trial.c_puct.items():

        def agent(c_puct, budget=budget):
            c_puct = None if c_puct is None else jnp.float32(c_puct)
            return Agent(search, evaluate, num_simulations=budget, c_puct=c_puct, **options)

        for factor in args.tune or [None]:
            first, key = agent(factor and factor * c_puct), jax.random.key(args.seed)
            result = match(game, first, agent(c_puct), key, num_games=count, opening_moves=6)
            elo = "{:+.0f} ({:+.0f} to {:+.0f})".format(result.elo, *result.elo_interval)
            margin = f"{result.margin:+.3g} ± {result.margin_error:.2g}"
            yield name, budget, factor * c_puct if factor else "None", c_puct, elo, margin, count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=TUNED, default=list(TUNED))
    parser.add_argument("--paper", type=Path, help="a folder with the small networks")
    parser.add_argument("--num-games", type=int)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--tune", nargs="+", type=float, help="factors on the opponent's c_puct")
    args = parser.parse_args()
    if args.paper is None:  # The shipped network's values are wins, and not disc margins.
        for name in ("othello", "othello-rmcts"):
            TUNED[name] = TUNED[name]._replace(c_puct=dict.fromkeys(TUNED[name].c_puct, 0.5))
    header = "Game, Simulations, c_puct, The opponent's, Elo, Margin, Games".split(", ")
    print_table(header, (row for name in args.games for row in rows(name, args)))


if __name__ == "__main__":
    main()
