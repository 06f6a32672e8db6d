"""Times what should make no difference on a CPU: free cores, tree size, spare capacity, dtypes."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp

import jaxmcts
import jaxmcts.muzero
from benchmarks import muzero, setups
from benchmarks.interfaces import Job
from benchmarks.timing import measure, print_table

_SIZES = (1, 2048), (64, 256), (1024, 32)
_DTYPES = "bfloat16", "float16", "float8_e4m3fn"


def _search_seconds(setup, search, roots, simulations, **options):
    run = setups.searcher(getattr(jaxmcts, search), setup, simulations, **options)
    return measure(run, setups.openings(setup.game, roots), jax.random.key(0)).seconds


def _every_interface(args):
    """`(name, µs a simulation)` of each search at each size, and of each interface at one."""
    for game in args.games:
        setup = setups.small(game, args.paper)
        cases = [(size, "batched", x) for size in _SIZES for x in ("puct", "gumbel", "rmcts")]
        if game == args.games[0]:
            others = "vmap", "muzero", "self_play", "pure_pool", "rounds", "leaves", "continued"
            cases += [(_SIZES[1], x, "rmcts" if x == "rounds" else "puct") for x in others]
        for size, interface, search in cases:
            seconds = getattr(Job(setup, *size), interface)(search)
            name = game, "{} x {}".format(*size), search, interface
            yield name, seconds / size[0] / size[1] * 1e6


def pinning(args):
    """XLA counts the cores as it starts, so each side has a process of its own."""
    command = [sys.executable, "-m", "benchmarks.cliffs", "--raw", "--games", *args.games]
    command += ["--paper", str(args.paper)] if args.paper else []
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    free, pinned = (
        json.loads(subprocess.run([*start, *command], check=True, stdout=subprocess.PIPE).stdout)
        for start in ([], one_core)
    )
    for (name, time), (_, pinned_time) in zip(free, pinned):
        yield *name, time, pinned_time, time / pinned_time


def size(args):
    for game in args.games:
        setup = setups.small(game, args.paper)
        for search in ("puct", "gumbel", "rmcts"):
            small, large = (_search_seconds(setup, search, 1, n) / n * 1e6 for n in (1000, 100_000))
            yield game, search, small, large, large / small


def capacity(args):
    roots, simulations, nodes = 16, 256, 16_384
    for game in args.games:
        setup = setups.small(game, args.paper)
        arguments = setups.openings(setup.game, roots), jax.random.key(0)

        def search(capacity, setup=setup):
            options = dict(num_simulations=simulations, capacity=capacity)
            return lambda roots, key: jaxmcts.puct(*setup[:2], roots, key, **options)

        def fill(roots, _, setup=setup):
            return jaxmcts.new_tree(setup.game, roots, capacity=nodes)

        times = [measure(f, *arguments).seconds * 1e3 for f in (search(None), search(nodes), fill)]
        yield game, *times, (times[1] - times[0]) / times[2]


def dtypes(_):
    params, embedding = muzero.random_model(32, 18, 64)
    for policy in ("puct", "gumbel", "rmcts"):
        search = muzero.searcher(jaxmcts.muzero, policy, 200)
        times = [
            measure(search, params, embedding.astype(dtype), jax.random.key(0)).seconds
            for dtype in (jnp.float32, *_DTYPES)
        ]
        yield policy, times[0] * 1e3, *(time / times[0] for time in times[1:])


TABLES = {
    "pinning": (pinning, "Game, Size, Search, Interface, µs a simulation, Pinned, Ratio"),
    "size": (size, "Game, Search, µs a simulation at 1000, At 100000, Ratio"),
    "capacity": (capacity, "Game, ms, With spare capacity, Filling it, Extra over filling"),
    "dtypes": (dtypes, f"Policy, ms in float32, Times that in {', '.join(_DTYPES)}"),
}


def main():
    parser = setups.parser_for(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--raw", action="store_true", help="print one side of the pinning table")
    args = parser.parse_args()
    if args.raw:
        print(json.dumps(list(_every_interface(args))))
        return
    for name in args.tables:
        rows, header = TABLES[name]
        print_table(header.split(", "), rows(args))


if __name__ == "__main__":
    main()
