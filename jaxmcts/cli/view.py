"""`jaxmcts view`: a search's tree as an HTML page."""

import argparse
from pathlib import Path

from jaxmcts.cli import options
from jaxmcts.cli.position import analyse, replay
from jaxmcts.games import load_game
from jaxmcts.view import MAX_NODES, is_tree_page, view_tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's options."""
    options.add_position(parser)
    parser.add_argument(
        "-o", "--out", type=Path, default="tree.html", help="the page to write (default: tree.html)"
    )


def run(args: argparse.Namespace) -> None:
    """Searches and writes the page."""
    game, moves = load_game(args.game), " ".join(args.moves)
    if (args.simulations or 0) > MAX_NODES:
        raise ValueError(f"a page shows at most {MAX_NODES} simulations, got {args.simulations}")
    if args.out.exists() and not is_tree_page(args.out):
        raise ValueError(f"{args.out} exists and is not a tree's page: choose another --out")
    position = replay(game, moves, args.seed)[-1]
    result, _ = analyse(game, options.make_agent(game, args), position, args.seed)
    where = f"{args.game} after {moves}" if moves else args.game
    args.out.parent.mkdir(parents=True, exist_ok=True)
    view_tree(game, result, args.out, title=f"{where} ({options.describe_engine(game, args)})")
    print(f"Wrote {result.tree.size} nodes to {args.out}. Open {args.out.resolve().as_uri()}")
