"""The RMCTS paper's Othello match: RMCTS against PUCT at 256 simulations, from the first move.

As in the paper, `c` is 1 on an eighth of the disc difference, moves are drawn at temperature 0.5,
and PUCT gives an unvisited action the value 0.
"""

import jax

import jaxmcts
from benchmarks import setups
from benchmarks.timing import print_table
from jaxmcts.training import Agent, match


def main():
    parser = setups.parser_for(__doc__, ["othello"])
    parser.add_argument("--num-games", type=int, default=128)
    parser.add_argument("--simulations", nargs="+", type=int, default=[256, 512], help="RMCTS's")
    args = parser.parse_args()

    def rows():
        for name in args.games:
            game, evaluate, unit = (setups.resnet if args.paper else setups.small)(name, args.paper)
            both = {"c_puct": unit, "temperature": 0.5, "batch_size": 8}
            puct = Agent(jaxmcts.puct, evaluate, num_simulations=256, first_play="zero", **both)
            for budget in args.simulations:
                rmcts = Agent(jaxmcts.rmcts, evaluate, num_simulations=budget, **both)
                key = jax.random.key(budget)
                result = match(game, rmcts, puct, key, num_games=args.num_games, opening_moves=0)
                yield name, budget, result.margin, result.margin_error, f"{result.score:.0%}"

    print_table(["Game", "RMCTS's budget", "Mean margin", "Standard error", "Score"], rows())


if __name__ == "__main__":
    main()
