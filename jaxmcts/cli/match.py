"""`jaxmcts match`: two agents against each other."""

import argparse
import json
import math
import os
import sys
from typing import Any

import jax

from jaxmcts.arena import match
from jaxmcts.cli import options
from jaxmcts.games import load_game


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's options."""
    options.add_game(parser)
    parser.add_argument(
        "first",
        help="puct, rmcts, gumbel, policy (no search) or random, with any of the search command's"
        " engine options after a colon, as in rmcts:simulations=256,rounds=8,network=runs/c4",
    )
    parser.add_argument("second", help="its opponent, in the same form")
    add_match_options(parser)


def add_match_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `rate` shares."""
    add = parser.add_argument
    add(
        *("--games", "--num-games"),
        type=options.whole_number(1, 10**6),
        default=100,
        metavar="N",
        help="in a match (default: 100)",
    )
    add(
        "--opening-moves",
        type=options.whole_number(0, 1000),
        metavar="N",
        help="random moves that start each opening (default: 4)",
        default=4,
    )
    add("--json", action="store_true", help="print one JSON object")


def _read_agent(spec: str) -> argparse.Namespace:
    """Reads `rmcts:rounds=8` as `--search=rmcts --rounds=8`."""
    parser = options.Parser(add_help=False)
    options.add_engine(parser, (*options.SEARCHES, "policy", "random"))
    search, _, rest = spec.partition(":")
    flags = [f"--search={search.strip()}"]
    rest, named, module = rest.partition("module=")  # It comes last, as it may have options too.
    flags += [f"--module={module}"] * bool(named)
    for item in filter(str.strip, rest.split(",")):
        name, _, value = map(str.strip, item.partition("="))
        name = name.lower().replace("_", "-")
        flags.append(f"{'-' if len(name) == 1 else '--'}{name}={value}")
    try:
        return parser.parse_args(flags)
    except ValueError as error:
        reason = str(error).replace("argument --search: ", "")
        if os.path.exists(spec):
            reason = f"a network needs a search, as in puct:network={spec}"
        raise ValueError(f"cannot read the agent {spec!r}: {reason}") from None


def show_progress(done: int, total: int, unit: str = "games") -> None:
    """A counter on one line of a terminal."""
    print(f"\r{done} of {total} {unit}" if done < total else "\r\033[K", end="", file=sys.stderr)


def _for_json(value: Any) -> Any:
    return jax.tree.map(lambda x: x if math.isfinite(x) else None, value)


def run(args: argparse.Namespace) -> None:
    """Plays the match and prints its result."""
    game, sides = load_game(args.game), [_read_agent(args.first), _read_agent(args.second)]
    first, second = (options.make_agent(game, side) for side in sides)
    result = match(
        *(game, first, second, jax.random.key(args.seed)),
        num_games=args.games,
        opening_moves=args.opening_moves,
        progress=show_progress if sys.stderr.isatty() else None,
    )
    if args.json:
        names = "num_games score score_interval elo elo_interval margin margin_error"
        names += " evaluator_calls unfinished"
        print(json.dumps({name: _for_json(getattr(result, name)) for name in names.split()}))
        return
    for label, side in zip(("First ", "Second"), sides):
        print(f"{label}  {options.describe_engine(game, side)}")
    print(f"For the first, with 95% intervals: {result}")
    if result.unfinished:
        print(f"{result.unfinished} games were stopped unfinished, and scored as they stood.")
