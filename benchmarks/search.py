"""Times each search beside mctx, with the same game, evaluator and number of evaluations.

PUCT and RMCTS stand beside mctx's `muzero_policy`, and Gumbel search beside its Gumbel policy.
"Repaired" is mctx with a backup loop that carries no `[N, A]` table.
"""

import jax
import mctx

import jaxmcts
from benchmarks import setups
from benchmarks.peer import measure_variants, policy_on_game
from benchmarks.timing import measure, print_table

HEADER = [
    *("Game", "Roots x simulations", "Search", "µs a simulation", "mctx", "mctx repaired"),
    *("Times mctx", "Times the faster", "Compile s", "mctx's"),
]


def compare(name, setup, shape, searches, **options):
    """A row for each search."""
    (roots, simulations), peers = shape, {}
    arguments = setups.openings(setup.game, roots), jax.random.key(0)
    for search in searches:
        rule = "gumbel" if search == "gumbel" else "puct"
        if rule not in peers:
            theirs = policy_on_game(mctx, rule, *setup[:2], simulations)
            peers[rule] = measure_variants(theirs, *arguments)
        run = setups.searcher(getattr(jaxmcts, search), setup, simulations, **options)
        ours, (stock, repaired) = measure(run, *arguments), peers[rule]
        times = [m.seconds / roots / simulations * 1e6 for m in (ours, stock, repaired)]
        gains = times[1] / times[0], min(times[1:]) / times[0]
        compiles = ours.compile_seconds, min(stock.compile_seconds, repaired.compile_seconds)
        yield name, f"{roots} x {simulations}", search, *times, *gains, *compiles


def main():
    parser = setups.parser_for(__doc__)
    sizes = [(1, 2048), (64, 256), (1024, 32)]
    parser.add_argument("--sizes", nargs="+", type=setups.size, default=sizes)
    searches = ["puct", "rmcts", "gumbel"]
    parser.add_argument("--searches", nargs="+", choices=searches, default=searches)
    parser.add_argument("--resnet", action="store_true", help="use the paper's network shapes")
    args = parser.parse_args()
    setup = setups.resnet if args.resnet else setups.small
    rows = (
        row
        for name in args.games
        for shape in args.sizes
        for row in compare(name, setup(name, args.paper), shape, args.searches)
    )
    print_table(HEADER, rows)


if __name__ == "__main__":
    main()
