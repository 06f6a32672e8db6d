"""The options that several commands share, and the agents that they describe."""

import argparse
import inspect
import os
from collections.abc import Callable
from typing import Any, NoReturn

import jaxmcts
from jaxmcts import training
from jaxmcts.arena.agent import Agent, random_agent
from jaxmcts.game import Game, extras

SEARCHES: dict[str, Callable[..., jaxmcts.SearchResult]] = {
    "puct": jaxmcts.puct,
    "rmcts": jaxmcts.rmcts,
    "gumbel": jaxmcts.gumbel,
}
_UNTRAINED: dict[str, Callable[[Game], jaxmcts.Evaluator]] = {
    "rollouts": jaxmcts.rollout_evaluator,
    "rollout": jaxmcts.rollout_evaluator,
    "uniform": jaxmcts.uniform_evaluator,
}
_PASSED_ON = ("rounds", "c_puct", "leaves_per_call", "max_actions", "temperature")
_SIMULATIONS = 1000
_LARGEST_TREE = 4 * 10**9


class Parser(argparse.ArgumentParser):
    """Reports a mistake as every other error is reported, on one line."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    """An argument type."""

    def read(text: str) -> int:
        digits = text.strip().replace(",", "").replace("_", "")
        if not (digits.isdecimal() and least <= int(digits) <= most):
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {least} to {most}, got {text!r}"
            )
        return int(digits)

    return read


def add_game(parser: argparse.ArgumentParser, seed: int | None = 0) -> None:
    """Adds the game and the seed."""
    parser.add_argument(
        "game",
        help="connect-four, othello, dots-and-boxes, pig, frontier, pgx:NAME or my.module:MyGame,"
        " with any options after a colon, as in frontier:num_players=3",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0),
        default=seed,
        help=f"decides all that is random (default: {'a new one' if seed is None else seed})",
    )


def add_engine(
    parser: argparse.ArgumentParser,
    searches: tuple[str, ...] = (*SEARCHES,),
    simulations: int = _SIMULATIONS,
) -> None:
    """Adds the options that `make_agent` reads."""
    add, count = parser.add_argument_group("engine").add_argument, whole_number(1)
    add("--search", type=str.lower, choices=searches, default="puct", help="(default: puct)")
    add(
        *("-n", "--simulations", "--num-simulations"),
        type=count,
        metavar="N",
        help=f"the budget for a move (default: {simulations})",
    )
    add(
        "--network",
        help="a training run's folder, FOLDER@best, a shipped network's name, rollouts or uniform"
        " (default: the game's shipped network, or rollouts if it has none)",
    )
    add("--module", metavar="PATH", help="the code of a network of your own, as my.module:Network")
    add("--rounds", type=count, metavar="N", help="rmcts spends its budget in this many parts")
    add(
        "--c-puct",
        type=float,
        metavar="C",
        help="the weight of exploration (default: from the values)",
    )
    add("--leaves-per-call", type=count, metavar="N", help="puct's leaves in one network call")
    add("--max-actions", type=count, metavar="N", help="the most actions that a node keeps")
    add("--temperature", type=float, metavar="T", help="above 0, moves are drawn from the policy")
    add(
        "--worlds",
        type=count,
        default=4,
        metavar="N",
        help="worlds searched under fog of war, each with the whole budget (default: 4)",
    )


def add_position(parser: argparse.ArgumentParser, seed: int | None = 0) -> None:
    """Adds the game, the moves that lead to a position in it, and the engine."""
    add_game(parser, seed)
    parser.add_argument(
        "--moves",
        nargs="*",
        default=[],
        metavar="MOVE",
        help="the moves so far, such as 4453 or f5d6",
    )
    add_engine(parser)


def network_name(game: Game, args: argparse.Namespace) -> str:
    """The evaluator that `args` ask for."""
    return args.network or training.shipped_network(game) or "rollouts"


def _evaluator(game: Game, args: argparse.Namespace) -> jaxmcts.Evaluator:
    name = network_name(game, args)
    untrained = _UNTRAINED.get(name.lower())
    if args.module and (untrained or not args.network):
        raise ValueError("a module needs its weights: give the run's folder as the network")
    if not untrained:
        return training.load_evaluator(args.network or f"shipped:{name}", network=args.module)
    if args.network and os.path.exists(os.path.join(name, "run.json")):
        raise ValueError(
            f"{name} names both {os.path.abspath(name)} and a built-in evaluator: write ./{name}"
            " for the run, or work in another folder for the evaluator"
        )
    return untrained(game)


def make_agent(game: Game, args: argparse.Namespace) -> Agent:
    """The agent that `add_engine`'s options describe."""
    search = SEARCHES.get(args.search)
    takes: Any = {"policy": ("network", "module", "temperature", "max_actions"), "random": ()}.get(
        args.search
    )
    if search:
        takes = ("network", "module", "simulations", *inspect.signature(search).parameters)
    for name in ("network", "module", "simulations", *_PASSED_ON):
        if getattr(args, name) is not None and name not in takes:
            hint = ": add --search rmcts" if name == "rounds" and "moves" in args else ""
            raise ValueError(f"{args.search} takes no {name.replace('_', '-')}{hint}")
    if args.search == "random":
        return random_agent()
    options = {name: value for name in _PASSED_ON if (value := getattr(args, name)) is not None}
    if search:
        options["num_simulations"] = nodes = args.simulations or _SIMULATIONS
        trees = args.worlds if extras(game).view else 1
        if nodes * trees > 10 * _SIMULATIONS:  # Counting costs a trace.
            size = jaxmcts.tree_bytes(game, nodes, num_roots=trees, max_actions=args.max_actions)
            if size > _LARGEST_TREE:
                raise ValueError(
                    f"{nodes} simulations need {size / 1e9:.1f} GB, and the limit is"
                    f" {_LARGEST_TREE / 1e9:.0f}: ask for fewer, or set --max-actions"
                )
    if search is jaxmcts.gumbel:
        options["gumbel_scale"] = 0.0  # Its noise is for self-play.
    return Agent(search, _evaluator(game, args), num_worlds=args.worlds, **options)


def describe_engine(game: Game, args: argparse.Namespace) -> str:
    """The search, its budget and its evaluator, in a few words."""
    if args.search == "random":
        return "random moves"
    network = network_name(game, args)
    parts = [args.search, network if network.lower() in _UNTRAINED else f"network {network}"]
    if args.search in SEARCHES:
        worlds = f" in each of {args.worlds} worlds" if extras(game).view else ""
        parts.insert(1, f"{args.simulations or _SIMULATIONS} simulations{worlds}")
    given = [name for name in _PASSED_ON if getattr(args, name) is not None]
    return ", ".join(parts + [f"{name}={getattr(args, name)}" for name in given])
