"""Times each search beside mctx, with the same game, evaluator and number of evaluations.

Most rows compare like rules: textbook PUCT in both libraries, Gumbel search, and MuZero's rule.
The default `puct`, and `rmcts`, stand beside `mctx.muzero_policy`, which an mctx user would run.
"own-rule" is textbook PUCT as a user would write it for `jaxmcts.mcts`.
"Repaired" is mctx with a backup loop that carries no `[N, A]` table.
"""

import functools

import jax
import mctx

import jaxmcts
import jaxmcts.muzero
from benchmarks import setups
from benchmarks.peer import measure_variants, policy_on_game
from benchmarks.timing import measure, print_table

HEADER = [
    *("Game", "Roots x simulations", "Search", "mctx's rule", "µs a simulation", "mctx"),
    *("mctx repaired", "Times mctx", "Times the faster", "Compile s", "mctx's"),
]
# For each of our searches, the rule of mctx that it stands beside.
PEERS = {
    "textbook": ("textbook", "the same"),
    "own-rule": ("textbook", "the same"),
    "puct": ("puct", "MuZero"),
    "gumbel": ("gumbel", "the same"),
    "muzero_policy": ("puct", "the same"),
    "rmcts": ("puct", "MuZero"),
}


def compare(name, setup, shape, searches, **options):
    """A row for each search and peer."""
    roots, simulations = shape
    arguments = setups.openings(setup.game, roots), jax.random.key(0)

    @functools.cache
    def peer(rule):
        theirs = policy_on_game(mctx, rule, *setup[:2], simulations, 1.5 * setup.unit)
        return measure_variants(theirs, *arguments)

    for search in searches:
        if search == "muzero_policy":
            run = policy_on_game(jaxmcts.muzero, "puct", *setup[:2], simulations)
        else:
            run = setups.named_searcher(search, setup, simulations, **options)
        ours, (rule, label) = measure(run, *arguments), PEERS[search]
        stock, repaired = peer(rule)
        times = [m.seconds / roots / simulations * 1e6 for m in (ours, stock, repaired)]
        gains = times[1] / times[0], min(times[1:]) / times[0]
        compiles = ours.compile_seconds, min(stock.compile_seconds, repaired.compile_seconds)
        yield name, f"{roots} x {simulations}", search, label, *times, *gains, *compiles


def main():
    parser = setups.parser_for(__doc__)
    sizes = [(1, 2048), (64, 256), (1024, 32)]
    parser.add_argument("--sizes", nargs="+", type=setups.size, default=sizes)
    parser.add_argument("--searches", nargs="+", choices=PEERS, default=list(PEERS))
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
