"""Trained networks at a small budget, against PUCT with many random rollouts.

python -m benchmarks.shipped
python -m benchmarks.shipped frontier:num_players=3 --network runs/frontier --untrained
"""

import argparse

import jax

import jaxmcts
from benchmarks.timing import print_table
from jaxmcts.games import load_game
from jaxmcts.training import Agent, load_evaluator, match


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("games", nargs="*", default=["connect-four", "othello", "dots-and-boxes"])
    parser.add_argument("--network", help="a run's folder (default: the shipped network)")
    parser.add_argument("--simulations", type=int, default=64)
    parser.add_argument("--rollouts", type=int, default=1000)
    parser.add_argument("--c-puct", type=float, help="for both sides")
    parser.add_argument("--max-actions", type=int)
    parser.add_argument("--num-games", type=int, default=200)
    parser.add_argument(
        "--untrained", action="store_true", help="play the network as it was before training"
    )
    args = parser.parse_args()

    def row(name):
        game = load_game(name)
        options = dict(num_simulations=args.simulations, max_actions=args.max_actions)
        options["c_puct"] = args.c_puct
        network = load_evaluator(args.network or name)
        ours = Agent(jaxmcts.puct, network, **options)
        if args.untrained:  # Its heads start at zero.
            theirs = Agent(jaxmcts.puct, jaxmcts.uniform_evaluator(game), **options)
        else:
            options["num_simulations"] = args.rollouts
            theirs = Agent(jaxmcts.puct, jaxmcts.rollout_evaluator(game), **options)
        return name, match(game, ours, theirs, jax.random.key(0), num_games=args.num_games)

    opponent = "its untrained self" if args.untrained else f"{args.rollouts} rollouts"
    print_table(
        ["Game", f"{args.simulations} simulations against {opponent}"], map(row, args.games)
    )


if __name__ == "__main__":
    main()
