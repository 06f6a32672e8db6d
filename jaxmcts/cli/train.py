"""`jaxmcts train`: AlphaZero self-play in a folder that the same command resumes."""

import argparse
import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any

import jax

from jaxmcts import training
from jaxmcts.cli.options import whole_number
from jaxmcts.games import load_game
from jaxmcts.imports import literal
from jaxmcts.training.settings import Settings


def _search_options(text: str) -> list[tuple[str, Any]]:
    """Reads `NAME=VALUE`, or several with commas between them, as a game's options are typed."""
    items = re.split(r",(?=\s*[\w-]+\s*=)", text.rstrip(", "))
    return [_search_option(item) for item in items]


def _search_option(text: str) -> tuple[str, Any]:
    name, equals, value = map(str.strip, text.partition("="))
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as rounds=4, got {text!r}")
    return name.replace("-", "_"), literal(value)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the limits, every field of `Settings`, and the devices."""
    add, count = parser.add_argument, whole_number(1)
    add("game", help="as for search: connect-four, frontier:num_players=3, my.module:MyGame, ...")
    add("--out", type=Path, metavar="FOLDER", help="the run's folder (default: runs/GAME)")
    add("--minutes", type=float, help="the run's total time (default: its last limits, or 10)")
    add("--iterations", type=count, metavar="N", help="the run's total iterations")
    add("--init-from", metavar="NETWORK", help="a new run's first weights, such as runs/old@best")
    add("--checkpoint-seconds", type=float, default=120.0, metavar="S", help="(default: 120)")
    add("--quiet", action="store_true", help="print no progress")

    about = "Defaults suit the game and the device. A run keeps those that you leave out."
    add = parser.add_argument_group("settings", about).add_argument
    kinds: dict[Any, Any] = {int: whole_number(0), float: float, str: str.lower}
    for field in dataclasses.fields(Settings):
        flags, text = [f"--{field.name.replace('_', '-')}"], field.metadata["help"]
        if field.name == "search_options":
            add(*flags, type=_search_options, nargs="+", action="extend", metavar="K=V", help=text)
        elif field.type is bool:
            add(*flags, action=argparse.BooleanOptionalAction, help=text)
        else:
            flags += ["--simulations", "-n"] * (field.name == "num_simulations")
            metavar = {int: "N", float: "X"}.get(field.type, "NAME")  # type: ignore[arg-type]
            add(*flags, type=kinds.get(field.type, str), metavar=metavar, help=text)

    about = "Every device is used. On several hosts, run one command on each, in a shared folder."
    add = parser.add_argument_group("devices", about).add_argument
    add("--cpu-devices", type=whole_number(1, 256), metavar="N", help="split the CPU into devices")
    add("--distributed", action="store_true", help="join the other hosts of a Slurm or TPU job")
    add("--coordinator", metavar="HOST:PORT", help="the first host, outside such a job")
    add("--num-processes", type=count, metavar="N", help="how many processes join it")
    add("--process-id", type=whole_number(0), metavar="N", help="this one's number, from 0")


def run(args: argparse.Namespace) -> None:
    """Trains, or resumes."""
    if args.cpu_devices:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    cluster = args.coordinator, args.num_processes, args.process_id
    if args.distributed or cluster != (None, None, None):
        if None in cluster and not args.distributed:
            raise ValueError("--coordinator, --num-processes and --process-id go together")
        jax.distributed.initialize(*cluster)
    game = load_game(args.game)
    name = training.shipped_network(game) or re.sub(r"\W+", "-", args.game.lower()).strip("-")
    names = [field.name for field in dataclasses.fields(Settings)]
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if "search_options" in settings:
        settings["search_options"] = dict(itertools.chain(*settings["search_options"]))
    training.train(
        game,
        args.out or Path("runs", name),
        minutes=args.minutes,
        iterations=args.iterations,
        init_from=args.init_from,
        checkpoint_seconds=args.checkpoint_seconds,
        quiet=args.quiet,
        **settings,
    )
