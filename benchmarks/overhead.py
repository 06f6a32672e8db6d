"""What a search costs beside its network: padding rows, its own time, and repeated positions."""

import jax

import jaxmcts
from benchmarks import setups
from benchmarks.timing import measure, print_table
from jaxmcts.models.game import GameModel


def run(search, setup, roots, simulations, moves=8, **options):
    """A measurement, and the search's counters."""
    function = setups.searcher(search, setup, simulations, **options)
    timed = measure(function, setups.openings(setup.game, roots, moves), jax.random.key(0))
    return timed, jax.tree.map(int, timed.output[2])


def network_seconds(setup):
    """The network's time for a position, at its best batch size."""

    def at(rows):
        keys = jax.random.split(jax.random.key(0), rows)
        leaves = jax.jit(GameModel(setup.game).leaves)(setups.openings(setup.game, rows), keys)
        return measure(lambda leaves: setup.evaluate(leaves), leaves).seconds / rows  # noqa: PLW0108

    return min(map(at, (64, 256) if jax.default_backend() == "cpu" else (1024, 8192)))


def padding(args):
    for name in args.games:
        for roots, simulations in ((64, 256), (1, 2048)):
            setup, rows = setups.small(name, args.paper), []
            for skip in (False, True):
                stats = run(jaxmcts.rmcts, setup, roots, simulations, skip_repeats=skip)[1]
                rows.append(stats.evaluator_rows / (stats.nodes - stats.terminal_nodes))
            yield name, f"{roots} x {simulations}", *rows


def network(args):
    for name in args.games:
        setup = setups.resnet(name, args.paper)
        alone = network_seconds(setup)
        for search in (jaxmcts.puct, jaxmcts.rmcts, jaxmcts.gumbel):
            timed, stats = run(search, setup, *args.size)
            # RMCTS needs a row for each non-terminal node, and the others for every simulation.
            live = stats.nodes - stats.terminal_nodes
            positions = live if search is jaxmcts.rmcts else stats.evaluator_rows
            yield name, search.__name__, alone * 1e6, timed.seconds / (alone * positions)


def repeats(args):
    for name in args.games:
        for kind, roots, moves in (("small", 64, 8), ("resnet", 8, 8), ("resnet", 1, 0)):
            case = jaxmcts.rmcts, getattr(setups, kind)(name, args.paper), roots, 2048, moves
            (every, before), (once, after) = (run(*case, skip_repeats=s) for s in (False, True))
            saved = after.evaluator_rows / before.evaluator_rows, once.seconds / every.seconds
            where = f"{roots} after {moves} random moves" if moves else "the start"
            yield name, kind, where, *(f"{1 - share:.0%}" for share in saved)


def free(args):
    for name in args.games:
        searches = (jaxmcts.rmcts, jaxmcts.puct)
        times = (run(search, setups.free(name), 64, 2048)[0].seconds for search in searches)
        yield name, *(seconds / 64 / 2048 * 1e6 for seconds in times)


TABLES = {
    "padding": (padding, ["Game", "Size", "RMCTS's rows a non-terminal node", "Skipping repeats"]),
    "network": (network, ["Game", "Search", "ResNet's µs a position", "Times the network alone"]),
    "repeats": (repeats, ["Game", "Network", "Roots", "Rows saved", "Time saved"]),
    "free": (free, ["Game", "RMCTS's µs a simulation, free evaluator", "PUCT's"]),
}


def main():
    parser = setups.parser_for(__doc__, setups.GAMES)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--size", type=setups.size, default=(64, 256), help="for the network table")
    args = parser.parse_args()
    for name in args.tables:
        rows, header = TABLES[name]
        print_table(header, rows(args))


if __name__ == "__main__":
    main()
