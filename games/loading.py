"""Games by name, as people type them."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxmcts.game import Game, extras
from jaxmcts.games.connect_four import ConnectFour
from jaxmcts.games.dots_and_boxes import DotsAndBoxes
from jaxmcts.games.frontier import Frontier
from jaxmcts.games.othello import Othello
from jaxmcts.games.pgx_adapter import from_pgx
from jaxmcts.games.pig import Pig
from jaxmcts.imports import imported, plain, read_options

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


def _pgx_game(name: str) -> Game:
    try:
        import pgx
    except ImportError:
        raise ValueError("pgx's games need pgx: pip install 'jaxmcts[pgx]'") from None
    names = {plain(known): known for known in pgx.available_envs()}
    if plain(name) not in names:
        raise ValueError(f"pgx has no game {name!r}: it has {', '.join(names.values())}")
    return from_pgx(pgx.make(names[plain(name)]))


def _options(text: str, make: Callable[..., Game]) -> dict[str, Any]:
    options = read_options(text, make, "game")
    if make in GAMES.values():
        for name, value in options.items():
            default = inspect.signature(make).parameters[name].default
            if type(value) is not type(default):
                kind = "a word" if isinstance(default, str) else "a whole number"
                raise ValueError(f"{name} must be {kind}, got {str(value)!r}")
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
        plain(spelling): make
        for known, make in GAMES.items()
        for spelling in (known, *_OTHER_SPELLINGS.get(known, ()))
    }
    member, _, options = map(str.strip, rest.partition(":"))
    if plain(name) == "pgx":
        return _pgx_game(rest)
    if member.isidentifier() and (plain(name) not in by_spelling or member[0].isupper()):
        make, _ = imported(f"{name}:{member}", "game")
    elif plain(name) in by_spelling:
        make, options = by_spelling[plain(name)], rest.lower()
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
