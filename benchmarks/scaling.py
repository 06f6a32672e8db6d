"""How time and memory grow with ten times the work, and what `vmap` over single roots costs."""

import jax

import jaxmcts
from benchmarks import setups
from benchmarks.timing import measure, print_table


def row(name, setup, search, roots, simulations):
    def cost(roots, simulations, wrap=lambda run: run):
        run = wrap(setups.searcher(getattr(jaxmcts, search), setup, simulations))
        keys = jax.random.split(jax.random.key(0), roots)
        return measure(run, setups.openings(setup.game, roots), keys)

    base, ratios = cost(roots, simulations), []
    for larger in (cost(roots, 10 * simulations), cost(10 * roots, simulations)):
        ratios += [larger.seconds / base.seconds, larger.memory_bytes / base.memory_bytes]
    return name, search, *ratios, cost(roots, simulations, jax.vmap).seconds / base.seconds


def main():
    parser = setups.parser_for(__doc__)
    parser.add_argument("--size", type=setups.size, default=(64, 256))
    parser.add_argument("--searches", nargs="+", default=["puct", "rmcts"])
    args = parser.parse_args()
    header = ["Game", "Search", "10x simulations: time", "memory", "10x roots: time", "memory"]
    rows = (
        row(name, setups.small(name, args.paper), search, *args.size)
        for name in args.games
        for search in args.searches
    )
    print_table([*header, "vmap over batched"], rows)


if __name__ == "__main__":
    main()
