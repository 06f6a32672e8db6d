"""The RMCTS paper's timing experiment: milliseconds a root against the number of simulations.

PUCT with several leaves a call stands beside the paper's two searches.
"""

from pathlib import Path

import jax

import jaxmcts
from benchmarks import setups
from benchmarks.timing import measure, print_table

SEARCHES = {
    "PUCT": (jaxmcts.puct, {}),
    "PUCT, 16 leaves a call": (jaxmcts.puct, {"leaves_per_call": 16}),
    "RMCTS": (jaxmcts.rmcts, {}),
}


def plot(times, args):
    from matplotlib.figure import Figure

    figure = Figure((3.4 * len(args.games), 2.8 * len(args.roots)), layout="constrained")
    grid = figure.subplots(len(args.roots), len(args.games), squeeze=False, sharex=True)
    for roots, row in zip(args.roots, grid):
        for name, axes in zip(args.games, row):
            for index, label in enumerate(SEARCHES):
                line = [times[name, roots, n][index] for n in args.simulations]
                axes.loglog(args.simulations, line, marker="o", label=label)
            axes.set_xticks(args.simulations, map(str, args.simulations))
            axes.set_xticks([], minor=True)
            axes.set(title=f"{name}, {roots} at a time", xlabel="simulations", ylabel="ms a root")
    grid[0, 0].legend()
    figure.savefig(args.plot, dpi=90)


def main():
    parser = setups.parser_for(__doc__, setups.GAMES)
    parser.add_argument("--roots", nargs="+", type=int, default=[1, 64])
    parser.add_argument("--simulations", nargs="+", type=int, default=[32, 128, 512, 2048])
    parser.add_argument("--plot", type=Path, help="where to save a picture")
    args = parser.parse_args()
    times = {}

    def rows():
        for name in args.games:
            setup = setups.resnet(name, args.paper)
            for roots, count in ((roots, n) for roots in args.roots for n in args.simulations):
                arguments = setups.openings(setup.game, roots), jax.random.key(0)
                runs = (setups.searcher(s, setup, count, **o) for s, o in SEARCHES.values())
                row = [measure(run, *arguments).seconds / roots * 1e3 for run in runs]
                times[name, roots, count] = row
                yield name, roots, count, *row, row[0] / row[-1]

    print_table(["Game", "Roots", "Simulations", *SEARCHES, "PUCT over RMCTS"], rows())
    if args.plot:
        plot(times, args)


if __name__ == "__main__":
    main()
