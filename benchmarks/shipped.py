"""Trained networks at a small budget, against PUCT with many random rollouts.

python -m benchmarks.shipped
python -m benchmarks.shipped frontier:num_players=3 --network runs/frontier --untrained
"""

import argparse
from pathlib import Path

import jax

import jaxmcts
from benchmarks import setups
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
    parser.add_argument(
        "--paper", type=Path, help="play the RMCTS paper's ResNet, from this folder"
    )
    args = parser.parse_args()

    def row(name):
        game = load_game(name)
        options = dict(num_simulations=args.simulations, max_actions=args.max_actions)
        options["c_puct"] = args.c_puct
        network = load_evaluator(args.network or name)
        ours = Agent(jaxmcts.puct, network, **options)
        if args.paper:  # Its values are margins, so it searches the game that pays those.
            own_game, resnet, _ = setups.resnet(name, args.paper)
            theirs = Agent(lambda _, *a, **k: jaxmcts.puct(own_game, *a, **k), resnet, **options)
        elif args.untrained:  # Its heads start at zero.
            theirs = Agent(jaxmcts.puct, jaxmcts.uniform_evaluator(game), **options)
        else:
            options["num_simulations"] = args.rollouts
            theirs = Agent(jaxmcts.puct, jaxmcts.rollout_evaluator(game), **options)
        return name, match(game, ours, theirs, jax.random.key(0), num_games=args.num_games)

    opponent = "its untrained self" if args.untrained else f"{args.rollouts} rollouts"
    opponent = "the paper's ResNet" if args.paper else opponent
    print_table(
        ["Game", f"{args.simulations} simulations against {opponent}"], map(row, args.games)
    )


if __name__ == "__main__":
    main()
