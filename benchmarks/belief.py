"""Plays belief search with rollouts against random moves, in Frontier under fog of war.

python -m benchmarks.belief
"""

import argparse
import time

import jax

import jaxmcts
from benchmarks.timing import print_table
from jaxmcts.games import Frontier
from jaxmcts.training.arena import Agent, match, random_agent


def row(search, args):
    game = Frontier(args.players)
    agent = Agent(
        getattr(jaxmcts, search),
        jaxmcts.rollout_evaluator(game),
        num_worlds=args.worlds,
        num_simulations=args.simulations,
        max_actions=args.max_actions,
        batch_size=args.batch_size,
    )
    start, key = time.perf_counter(), jax.random.key(args.seed)
    result = match(game, agent, random_agent(), key, num_games=args.games, opening_moves=0)
    seconds, (low, high) = time.perf_counter() - start, result.score_interval
    wins = int((result.scores == 1).sum())
    interval = f"{low:.1%} to {high:.1%}"
    return search, result.num_games, wins, f"{result.score:.1%}", interval, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--search", nargs="+", choices=["puct", "rmcts", "gumbel"], default=["puct"]
    )
    parser.add_argument("--players", type=int, default=2)
    parser.add_argument("--games", type=int, default=100)
    parser.add_argument("--worlds", type=int, default=2)
    parser.add_argument("--simulations", type=int, default=128, help="in each world")
    parser.add_argument("--max-actions", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    header = "search", "games", "wins", "score", "95% interval", "seconds"
    print_table(header, (row(search, args) for search in args.search))


if __name__ == "__main__":
    main()
