"""Times `jaxmcts search` from process start to answer: with an empty compile cache, and again."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.interfaces import SEARCHES
from benchmarks.setups import GAMES
from benchmarks.timing import print_table


def two_runs(game, search):
    command = [sys.executable, "-m", "jaxmcts", "search", game, "--search", search, "--json"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            seconds.append(time.perf_counter() - start)
    return "{:.1f}, {:.1f}".format(*seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", default=[*GAMES, "pig", "frontier"])
    rows = ([game, *(two_runs(game, s) for s in SEARCHES)] for game in parser.parse_args().games)
    print_table(["Seconds cold, and again", *SEARCHES], rows)


if __name__ == "__main__":
    main()
