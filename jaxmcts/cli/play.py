"""`jaxmcts play`: a person against the engine."""

import argparse
import contextlib
import textwrap
from typing import Any

import numpy as np

from jaxmcts.cli import options
from jaxmcts.cli.position import Position, analyse, parse_moves, replay, step
from jaxmcts.game import extras
from jaxmcts.games import load_game
from jaxmcts.view import board_text

_HELP = "Type a move, or: moves, hint, undo, quit."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's options."""
    options.add_position(parser, seed=None)
    parser.add_argument(
        "--seat",
        type=options.whole_number(1, 16),
        default=1,
        metavar="N",
        help="your place in the order of play: 2 lets the engine start (default: 1)",
    )


class _Session:
    """One game. The engine has every seat but the person's."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.game, self.person = load_game(args.game), args.seat - 1
        if args.seat > self.game.num_players:
            raise ValueError(f"--seat must be 1 to {self.game.num_players}, got {args.seat}")
        self.extras, self.dice = extras(self.game), np.random.default_rng(args.seed)
        seed = self.new_seed() if args.seed is None else args.seed
        self.line = replay(self.game, " ".join(args.moves), seed)
        self.agent = options.make_agent(self.game, args)
        if self.line[-1].over:
            raise ValueError("the game is over after these moves")

    def new_seed(self) -> int:
        return int(self.dice.integers(2**31))

    def is_persons(self, position: Position) -> bool:
        return position.mover == self.person and not (position.chance or position.over)

    def move(self, action: int) -> None:
        self.line.append(step(self.game, self.line[-1], action))

    def best_move(self) -> tuple[int, str]:
        result, _ = analyse(self.game, self.agent, self.line[-1], self.new_seed())
        action = int(result.action)
        return action, f"{self.extras.format_move(action)} (value {result.value:+.2f})"

    def show(self) -> None:
        if board := board_text(self.game, self.line[-1].state):
            print(f"\n{board}")

    def engines_turn(self) -> None:
        mover = self.line[-1].mover
        who = "The engine" if self.game.num_players == 2 else f"Seat {mover + 1}"
        if self.extras.view is None:
            self.show()
        action, text = self.best_move()
        self.move(action)
        if self.extras.view is None:
            print(f"{who} plays {text}")
        elif self.line[-1].mover != mover:
            print(f"{who} has moved, out of your sight.")

    def persons_turn(self) -> None:
        """Asks until the position changes."""
        self.show()
        legal = np.flatnonzero(self.line[-1].legal).tolist()
        names = {self.extras.format_move(action): action for action in legal}
        earlier = [i for i, position in enumerate(self.line[:-1]) if self.is_persons(position)]
        while True:
            text = input("Your move: ").strip()
            word = text.lower()
            # A name, or the start of just one word, as "r" is of "roll", wins over a command.
            meant = [a for name, a in names.items() if name.lower() == word] or [
                a for name, a in names.items() if name.isalpha() and name.lower().startswith(word)
            ]
            if word and len(meant) == 1:
                return self.move(meant[0])
            if word in ("quit", "q", "exit", "resign"):
                raise EOFError
            if word in ("undo", "u") and earlier:
                del self.line[earlier[-1] + 1 :]
                return None
            if word in ("undo", "u"):
                print("There is no move of yours to take back.")
            elif word == "hint":
                print(f"The engine would play {self.best_move()[1]}")
            elif word == "moves":
                print(textwrap.fill(" ".join(names), 79))
            elif word in ("", "help", "?"):
                print(_HELP)
            else:
                try:
                    actions = parse_moves(self.game, text)
                    if len(actions) != 1:
                        raise ValueError("type one move at a time")
                    return self.move(actions[0])
                except ValueError as error:
                    print(f"Sorry, {str(error).replace('move 1, ', '')}. {_HELP}")

    def play(self) -> str:
        """Plays to the end, and returns the verdict."""
        while not (position := self.line[-1]).over:
            if position.chance:
                odds: Any = np.array(position.odds, float)
                self.move(int(self.dice.choice(len(odds), p=odds / odds.sum())))
            elif self.is_persons(position):
                self.persons_turn()
            else:
                self.engines_turn()
        self.show()
        payoff = np.sum([position.rewards for position in self.line[1:]], 0)
        if len(payoff) == 1:
            return f"You scored {payoff[0]:g}."
        lead = payoff[self.person] - np.delete(payoff, self.person).max()
        return "You win." if lead > 0 else "You lose." if lead < 0 else "A draw."


def run(args: argparse.Namespace) -> None:
    """Plays one game."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (Gives `input` its arrow keys.)
    session = _Session(args)
    print(f"You have seat {args.seat}, against {options.describe_engine(session.game, args)}.")
    print(_HELP)
    try:
        print(session.play())
    except EOFError:
        print("Goodbye.")
