"""Games by name, as people type them."""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from jaxmcts.game import Game, extras
from jaxmcts.games.connect_four import ConnectFour
from jaxmcts.games.dots_and_boxes import DotsAndBoxes
from jaxmcts.games.frontier import Frontier
from jaxmcts.games.othello import Othello
from jaxmcts.games.pgx_adapter import from_pgx
from jaxmcts.games.pig import Pig

GAMES: dict[str, Callable[..., Game]] = {
    "connect-four": ConnectFour,
    "othello": Othello,
    "dots-and-boxes": DotsAndBoxes,
    "pig": Pig,
    "frontier": Frontier,
}
_OTHER_SPELLINGS = {
    "connect-four": ("connect4", "c4", "fourinarow"),
    "othello": ("reversi",),
    "dots-and-boxes": ("dots", "dotsboxes", "dotsnboxes"),
}


def _plain(name: str) -> str:
    return re.sub(r"[\s_&-]", "", name.lower())


def _pgx_game(name: str) -> Game:
    try:
        import pgx
    except ImportError:
        raise ValueError("pgx's games need pgx: pip install 'jaxmcts[pgx]'") from None
    names = {_plain(known): known for known in pgx.available_envs()}
    if _plain(name) not in names:
        raise ValueError(f"pgx has no game {name!r}: it has {', '.join(names.values())}")
    return from_pgx(pgx.make(names[_plain(name)]))


def _imported(module: str, name: str) -> Any:
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in [*module.split("."), name]):
        raise ValueError(f"{module}:{name} is not an import path, such as my.module:MyGame")
    if os.getcwd() not in sys.path:  # An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import the game {module}:{name}: {error}") from error


def _options(text: str, make: Callable[..., Game]) -> dict[str, Any]:
    parameters = inspect.signature(make).parameters
    names = {_plain(name): name for name in parameters}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    options = {}
    for item in filter(str.strip, text.split(",")):
        typed, equals, value = map(str.strip, item.partition("="))
        name = names.get(_plain(typed), typed)
        if not equals or not (name in parameters or takes_any):
            known = ", ".join(f"{name}=..." for name in parameters) or "no options"
            raise ValueError(f"cannot read the option {item.strip()!r}: this game takes {known}")
        try:
            options[name] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            options[name] = value
        if make in GAMES.values() and type(options[name]) is not type(parameters[name].default):
            kind = "a word" if isinstance(parameters[name].default, str) else "a whole number"
            raise ValueError(f"{name} must be {kind}, got {value!r}")
    return options


def load_game(spec: str) -> Game:
    """The game that `spec` names. Case, spaces, hyphens and underscores in a name do not matter.

    Args:
        spec: "connect-four", "othello", "dots-and-boxes", "pig" or "frontier"; one of pgx's games,
            as in "pgx:chess"; or the import path of a class, a function or a game, as in
            "my.module:MyGame", which is also looked for in the current folder. Options follow a
            colon, as in "othello:payoff=margin" or "my.module:MyGame:rows=3,columns=5".

    Raises:
        ValueError: There is no such game, or it does not take these options.
    """
    name, _, rest = map(str.strip, spec.partition(":"))
    by_spelling = {
        _plain(spelling): make
        for known, make in GAMES.items()
        for spelling in (known, *_OTHER_SPELLINGS.get(known, ()))
    }
    member, _, options = map(str.strip, rest.partition(":"))
    if _plain(name) == "pgx":
        return _pgx_game(rest)
    if member.isidentifier() and (_plain(name) not in by_spelling or member[0].isupper()):
        make = _imported(name, member)
    elif _plain(name) in by_spelling:
        make, options = by_spelling[_plain(name)], rest.lower()
    else:
        raise ValueError(
            f"unknown game {spec!r}: choose {', '.join(GAMES)}, pgx:NAME or my.module:MyGame"
        )
    try:
        game = make(**_options(options, make)) if callable(make) or options else make
        extras(game)
    except TypeError as error:
        raise ValueError(f"cannot make the game {spec!r}: {error}") from error
    return game
