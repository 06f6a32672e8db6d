"""Times every search, on every game, through every interface, at four sizes.

A cell's overhead is its time above the evaluator and the game's steps alone. It is on target if it
is 3 times as fast as the faster variant of mctx, or within 1.15 times the evaluator and steps.
PUCT and RMCTS stand beside mctx's `muzero_policy`, and Gumbel search beside its Gumbel policy.
"""

import argparse
import statistics
from collections import defaultdict
from typing import NamedTuple

import jax

from benchmarks import setups
from benchmarks.interfaces import SEARCHES, Job, cells
from benchmarks.timing import print_table

# One root, a small size, ten times its roots, and ten times its simulations.
SIZES = (1, 500), (30, 50), (300, 50), (30, 500)
WIDE_SIZES = (1, 100), (4, 20), (40, 20), (4, 200)  # mctx takes milliseconds a simulation.
GAMES = (*setups.GAMES, "pig", "pgx:go_9x9", "frontier", "pgx:chess")
MAX_ACTIONS = {"frontier": 64, "pgx:chess": 128}
_NO_PEER = "pool_class"  # mctx cannot hand out leaves.


class Cell(NamedTuple):
    """Times are in µs a simulation."""

    game: str
    size: tuple[int, int]
    interface: str
    search: str
    time: float
    alone: float
    mctx: float | None

    @property
    def on_target(self) -> bool | None:
        return self.mctx and (self.mctx >= 3 * self.time or self.time <= 1.15 * self.alone)

    def figures(self) -> list:
        gain = self.mctx / self.time if self.mctx else "-"
        return [self.time - self.alone, self.time / self.alone, gain]


def _sizes(name):
    return WIDE_SIZES if name in MAX_ACTIONS else SIZES


def _job(name, setup, size):
    return Job(setup, *size, MAX_ACTIONS.get(name))


def _text(size):
    return "{} x {}".format(*size)


def measure_game(name, sizes, interfaces, searches):
    """The cells of one game."""
    setup = setups.small(name, None)
    for size in sizes:
        job, scale, peers = _job(name, setup, size), 1e6 / (size[0] * size[1]), {}
        alone = job.alone() * scale
        for interface, search in cells(setup.game):
            if search not in searches or interface not in (interfaces or [interface]):
                continue
            rule = "gumbel" if search == "gumbel" else "puct"
            if rule not in peers and interface != _NO_PEER:
                peers[rule] = job.mctx(rule) * scale
            time = getattr(job, interface)(search) * scale
            peer = None if interface == _NO_PEER else peers[rule]
            yield Cell(name, size, interface, search, time, alone, peer)
        jax.clear_caches()


def _grouped(found, *fields):
    groups = defaultdict(list)
    for cell in found:
        groups[tuple(getattr(cell, field) for field in fields)].append(cell)
    return groups.items()


def batched_rows(found):
    """The batched calls, a row for each game and size."""
    for (game, size), group in _grouped(found, "game", "size"):
        batched = [cell for cell in group if cell.interface == "batched"]
        texts = ["{0:+.2f}, {2:.1f}x".format(*cell.figures()) for cell in batched]
        yield game, _text(size), group[0].alone, *texts


def interface_rows(found):
    """Each interface and search, over all games and sizes."""
    for (interface, search), group in _grouped(found, "interface", "search"):
        over = [cell.time / cell.alone for cell in group]
        row = [interface, search, statistics.median(over), max(over), "-", "-", "-"]
        if interface != _NO_PEER:
            gains = [cell.mctx / cell.time for cell in group]
            met = f"{sum(cell.on_target for cell in group)} of {len(group)}"
            row[4:] = statistics.median(gains), min(gains), met
        yield row


def growth_rows(found):
    """The most that ten times the work multiplied an interface's time by."""
    for (game, search), group in _grouped(found, "game", "search"):
        _, base, wide, deep = _sizes(game)
        times = {(cell.interface, cell.size): cell.time for cell in group}
        ratios = [
            max(10 * times[cell.interface, size] / times[cell.interface, base] for cell in group)
            for size in (wide, deep)
        ]
        setup = setups.small(game, None)
        few, many = (_job(game, setup, size).nodes_passed(search) for size in (base, deep))
        yield game, search, *ratios, many / few


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=GAMES)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--interfaces", nargs="+", help="as named in the table (default: all)")
    parser.add_argument("--sizes", nargs="+", type=setups.size, help="such as 64x256")
    args, found = parser.parse_args(arguments), []

    def rows():
        for name in args.games:
            for cell in measure_game(
                name, args.sizes or _sizes(name), args.interfaces, args.searches
            ):
                found.append(cell)
                verdict = {True: "yes", False: "no", None: "-"}[cell.on_target]
                yield name, _text(cell.size), *cell[2:5], *cell.figures(), verdict

    size = "Roots x simulations"
    figures = "µs a simulation", "Overhead, µs", "Times alone", "Times as fast as mctx", "On target"
    print_table(["Game", size, "Interface", "Search", *figures], rows())
    searches = [search for search in SEARCHES if search in args.searches]
    if "batched" in (args.interfaces or ["batched"]):
        print_table(["Game", size, "Alone, µs", *searches], batched_rows(found))
    figures = "Times alone: median", "worst", "Times as fast as mctx: median", "worst", "On target"
    print_table(["Interface", "Search", *figures], interface_rows(found))
    if not args.sizes:
        figures = "Time at 10x roots", "Time at 10x simulations", "Nodes passed at 10x simulations"
        print_table(["Game", "Search", *figures], growth_rows(found))


if __name__ == "__main__":
    main()
