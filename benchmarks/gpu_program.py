"""Counts each search's kernel launches and waits for the host on an H100, beside mctx's.

These are counts from XLA's GPU compiler, and not times. No GPU is needed, but JAX's CUDA plugin and
`ptxas` are: `.ci/run gpu_program` installs them in an environment of their own. The status is 1 if
a count passes its budget, or if a loop copies a table.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import math
import multiprocessing
import sys
from collections.abc import Callable
from typing import NamedTuple

import jax
import mctx

import jaxmcts
import jaxmcts.muzero
from benchmarks import deviceless, setups
from benchmarks.peer import policy_on_game
from benchmarks.timing import print_table
from jaxmcts.training import Settings

_LAUNCHES = 40
_WIDE_WITH_PROOFS = 45  # Proofs take about four launches, and Othello's step three more than most.


class Case(NamedTuple):
    """A search with its budgets."""

    game: str
    search: str
    roots: int
    simulations: int
    variant: str = ""
    waits: float = math.inf
    """A search."""
    launches: float = math.inf
    """A simulation, with the search's setup and result shared out among them."""

    @property
    def searches(self) -> int:
        """Self-play makes several moves, which share the cost of its openings."""
        return 1 if self.variant != "self-play" else 16 if self.simulations <= 32 else 8

    @property
    def has_peer(self) -> bool:
        return self.search != "rmcts" and not self.variant and self.game != "pig"


def _cases() -> list[Case]:
    cases, waits = [], {32: 0, 128: 32}
    for game in setups.GAMES[:2]:
        for search in ("puct", "gumbel"):
            launches = _WIDE_WITH_PROOFS if (game, search) == ("othello", "puct") else _LAUNCHES
            cases += [Case(game, search, 1024, n, "", most, launches) for n, most in waits.items()]
            cases.append(Case(game, search, 1024, 32, "self-play", 0, launches))
            cases.append(Case(game, search, 1024, 32, "deterministic", 0, launches))
        for size in ((1024, 128), (1, 2048)):
            cases.append(Case(game, "rmcts", *size, waits=100))
            cases.append(Case(game, "rmcts", *size, "27 rounds", waits=600))
    return [
        *cases,
        Case("connect-four", "textbook", 1024, 32, "", 0, _LAUNCHES),
        Case("connect-four", "own-rule", 1024, 32, "", 0, _LAUNCHES),
        Case("othello", "textbook", 1024, 128, "", 32, _LAUNCHES),
        Case("othello", "own-rule", 1024, 128, "", 32, _LAUNCHES),
        Case("connect-four", "puct", 1024, 128, "self-play", 32, _LAUNCHES),
        Case("connect-four", "puct", 1024, 32, "learned model", 0, 50),
        Case("connect-four", "gumbel", 1024, 32, "learned model", 0, 50),
        Case("connect-four", "puct", 1024, 32, "continued tree", 8, _LAUNCHES),
        Case("connect-four", "puct", 1024, 32, "4 leaves a call", 16, 50),
        Case("connect-four", "puct", 1024, 32, "pool", 8 * 32, 90),
        Case("othello", "puct", 1024, 32, "16 actions a node", 0, 60),
        Case("pig", "puct", 1024, 32, waits=8, launches=60),
    ]


def _self_play(case: Case, setup: setups.Setup) -> Callable:
    settings = dataclasses.replace(
        _settings(setup.game), search=case.search, num_simulations=case.simulations
    )
    return functools.partial(
        settings.self_play(setup.game).play, setup.evaluate, num_moves=case.searches
    )


_settings = functools.cache(Settings.for_game)


def _pool(case: Case, setup: setups.Setup) -> Callable:
    def step(pool, _):
        pool, chosen = jaxmcts.pool.select_leaves(pool)
        return jaxmcts.pool.expand_and_backup(pool, chosen.leaf_id, *setup.evaluate(chosen.leaves))

    def run(roots, key):
        pool = jaxmcts.pool.init(setup.game, roots, key, capacity=case.simulations)
        return jaxmcts.pool.root_policy(jax.lax.scan(step, pool, length=case.simulations)[0])

    return run


def program(case: Case, setup: setups.Setup) -> Callable:
    """`(roots, key) ->` the results of the case's searches."""
    if case.variant == "self-play":
        return _self_play(case, setup)
    if case.variant == "pool":
        return _pool(case, setup)
    if case.variant == "learned model":
        return policy_on_game(jaxmcts.muzero, case.search, *setup[:2], case.simulations)
    options = {
        "27 rounds": {"rounds": 27},
        "4 leaves a call": {"leaves_per_call": 4},
        "16 actions a node": {"max_actions": 16},
    }.get(case.variant, {})
    search = setups.named_searcher(case.search, setup, case.simulations, **options)
    if case.variant == "continued tree":
        return lambda roots, key: search(jaxmcts.new_tree(setup.game, roots, capacity=32), key)
    return search


@functools.cache
def _peer(game: str, rule: str, roots: int, simulations: int) -> deviceless.Counts:
    setup = setups.small(game, None)
    search = policy_on_game(mctx, rule, *setup[:2], simulations)
    return deviceless.gpu_counts(search, setups.openings(setup.game, roots), jax.random.key(0))


def measure(case: Case, peers: bool) -> tuple[list, list[str]]:
    """The case's row, and each way in which it passes its budget."""
    jax.config.update("jax_platforms", "cpu")
    setup = setups.small(case.game, None)
    arguments = setups.openings(setup.game, case.roots), jax.random.key(0)
    flags = {"xla_gpu_deterministic_ops": True} if case.variant == "deterministic" else {}
    ours = deviceless.gpu_counts(program(case, setup), *arguments, **flags)
    launches, waits = ours.launches / case.searches / case.simulations, ours.waits / case.searches
    row = [case.game, f"{case.roots} x {case.simulations}", f"{case.search} {case.variant}".strip()]
    limits = [
        ("launches a simulation", launches, case.launches),
        ("waits a search", waits, case.waits),
        ("elements in a copy inside a loop", ours.largest_copy, case.roots * case.simulations - 1),
        ("or more loops that could not be counted", not ours.is_complete, 0),
    ]
    theirs = ["-"] * 3
    if peers and case.has_peer:
        rule = "gumbel" if case.search == "gumbel" else "puct"
        peer = _peer(case.game, rule, case.roots, case.simulations)
        limits.append(("temporary bytes", ours.temporary_bytes, peer.temporary_bytes))
        theirs = [peer.launches / case.simulations, peer.waits, peer.temporary_bytes / 1e6]
    name = ", ".join(row)
    faults = [f"{name}: {n:g} {what}, over {most:g}" for what, n, most in limits if n > most]
    ours = launches, waits, ours.temporary_bytes / 1e6
    return [*row, *(figure for pair in zip(ours, theirs) for figure in pair)], faults


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], help="words that a row's case must have")
    parser.add_argument("--ours-only", action="store_true", help="leave mctx out")
    parser.add_argument("--jobs", type=int, default=2, help="cases compiled at once")
    args, faults = parser.parse_args(arguments), []
    jax.config.update("jax_platforms", "cpu")
    cases = [
        case
        for case in _cases()
        if all(word in " ".join(map(str, case[:5])).split() for word in args.only)
    ]
    header = ["Game", "Roots x simulations", "Search", "Launches a simulation", "mctx"]
    header += ["Waits a search", "mctx", "Temporary MB", "mctx"]

    def rows():
        # Compiling uses one core, so the cases are shared out among processes.
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(args.jobs, context) as workers:
            for row, found in workers.map(measure, cases, [not args.ours_only] * len(cases)):
                faults.extend(found)
                yield row

    print_table(header, rows(), "compiled for an H100")
    if faults:
        sys.exit("\n".join(["Over budget:", *faults]))


if __name__ == "__main__":
    main()
