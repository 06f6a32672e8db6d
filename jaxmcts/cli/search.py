"""`jaxmcts search`: the best move in a position."""

import argparse
import json

import numpy as np

from jaxmcts.cli import options
from jaxmcts.cli.position import analyse, replay
from jaxmcts.game import extras
from jaxmcts.games import load_game
from jaxmcts.tree import CHANCE
from jaxmcts.view import board_text, nodes_along, verdict

_ROWS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's options."""
    options.add_position(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    """Searches and prints."""
    game = load_game(args.game)
    position = replay(game, " ".join(args.moves), args.seed)[-1]
    result, line = analyse(game, options.make_agent(game, args), position, args.seed)
    name, action, tree = extras(game).format_move, int(result.action), result.tree
    variation = [name(action)]
    for node, reply in zip(nodes_along(tree, line)[1:], line[1:].tolist()):
        if reply < 0 or tree.flags[node] & CHANCE:
            break
        variation.append(name(reply))
    board = board_text(game, position.state)
    # Under fog the tree is one sampled world's, and proves nothing of the real one.
    moves = [] if extras(game).view else np.flatnonzero(tree.parent == 0).tolist()
    verdicts = {int(tree.action[node]): verdict(game, tree, node) for node in moves}
    if args.json:
        answer = {
            "action": action,
            "move": name(action),
            "value": float(result.value),
            "policy": result.policy.tolist(),
            "q_value": result.q_value.tolist(),
            "visit_count": result.visit_count.tolist(),
            "proven": [bool(verdicts.get(a)) for a in range(game.num_actions)],
            "principal_variation": variation,
            "to_play": int(position.mover),
            "board": board,
            "search": args.search,
            "network": options.network_name(game, args),
        }
        print(json.dumps(answer))
        return
    legal = np.flatnonzero(position.legal).tolist()
    legal.sort(key=lambda a: (a != action, -result.policy[a]))
    # Three decimals, unless they would hide every value.
    form = "+.2e" if 0 < abs(result.q_value).max() < 0.005 else "+.3f"
    width = max(4, *(len(name(a)) for a in legal[:_ROWS]))
    if board:
        print(board, end="\n\n")
    print(f"Best move  {name(action)}")
    print(f"Value      {result.value:{form}} for the player to move")
    print(f"Line       {' '.join(variation)}")
    print(f"Search     {options.describe_engine(game, args)}")
    print(f"\n{'move':{width}}  policy  visits   value")
    for a in legal[:_ROWS]:
        value = format(result.q_value[a], form) if result.visit_count[a] else "-"
        row = f"{name(a):{width}}  {result.policy[a]:6.1%}  {result.visit_count[a]:6}  {value:>6}"
        print(f"{row}  {verdicts.get(a, '')}".rstrip())
    if len(legal) > _ROWS:
        print(f"and {len(legal) - _ROWS} more, with {result.policy[legal[_ROWS:]].sum():.1%}")
