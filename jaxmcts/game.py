"""The game protocol, and the one place where its optional members are looked up."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from jaxmcts.shapes import Array, Bool, Float, Int

State = Any
"""One position: any pytree of arrays."""

MAX_PLAYERS = 16


@runtime_checkable
class Game(Protocol):
    """A hashable object whose pure functions take one position.

    `A` is `num_actions` and `P` is `num_players`. `Extras` lists the optional members.
    """

    @property
    def num_actions(self) -> int:
        """The number of action ids."""

    @property
    def num_players(self) -> int:
        """From 1 to 16."""

    def init(self, key: Array, /) -> State:
        """A starting state."""

    def step(self, state: State, action: Int[Array, ""], /) -> State:
        """The state after a legal action, or after an outcome at a chance state."""

    def to_play(self, state: State, /) -> Int[Array, ""]:
        """The id of the mover, who may move twice in a row."""

    def legal_actions(self, state: State, /) -> Bool[Array, "A"]:
        """True where an action is legal."""

    def is_terminal(self, state: State, /) -> Bool[Array, ""]:
        """Whether the game is over."""

    def rewards(self, state: State, /) -> Float[Array, "P"]:
        """What each player is paid on entering this state, by player id."""

    def observe(self, state: State, /) -> Any:
        """What the mover may see, as the network's input."""


@dataclasses.dataclass(frozen=True)
class Extras:
    """A game's optional members, with the defaults that stand in for missing ones.

    Attributes:
        discount: Multiplies the value of the next state, once for each move of a player.
        zero_sum: Whether two players' rewards always sum to 0. Searches then store one number for
            both, and know a return of `-max_return` to be a loss.
        max_return: No player's return from any state is higher. A move that surely earns it is a
            proven win.
        players_know_draws: Whether players may foresee the random numbers that the game draws from
            its state. Without this, such a game is refused.
        end_turn_action: An action id that truncation never cuts while it is legal.
        action_features: `(state, action_id) -> features` of one action.
        position_key: `(state) -> uint32 [W]`, equal only for states that are alike in every way.
        num_symmetries: How many indices `symmetry` takes. Index 0 is the identity.
        symmetry: `(observation, per_action [A], index) -> (observation, per_action)`.
        render: `(state) -> str`, outside `jit`.
        format_move: `(action: int) -> str`.
        parse_moves: `(text) -> list[int]`. Raises `ValueError` on text that names no move.
        num_outcomes: The number of chance outcomes, 0 in a game without chance.
        is_chance: `(state) -> bool`.
        chance_probabilities: `(state) -> float32 [num_outcomes]`.
        format_outcome: `(outcome: int) -> str`.
        view: `(state, player) ->` all that this player knows.
        sample_world: `(view, key) ->` a full state that agrees with the view.
        is_consistent: `(view, state) -> bool`.
    """

    discount: float = 1.0
    zero_sum: bool = False
    max_return: float | None = None
    players_know_draws: bool = False
    end_turn_action: int | None = None
    action_features: Callable[..., Any] | None = None
    position_key: Callable[..., Array] | None = None
    num_symmetries: int = 1
    symmetry: Callable[..., tuple[Any, Array]] | None = None
    render: Callable[..., str] | None = None
    format_move: Callable[[int], str] = str
    parse_moves: Callable[[str], list[int]] | None = None
    num_outcomes: int = 0
    is_chance: Callable[..., Array] | None = None
    chance_probabilities: Callable[..., Array] | None = None
    view: Callable[..., Any] | None = None
    sample_world: Callable[..., State] | None = None
    is_consistent: Callable[..., Array] | None = None
    format_outcome: Callable[[int], str] = "outcome {}".format


_REQUIRED = (
    "num_actions num_players init step to_play legal_actions is_terminal rewards observe".split()
)
_NUMBERS = (
    "num_actions num_players discount max_return end_turn_action num_symmetries num_outcomes"
    " zero_sum players_know_draws"
).split()
_GROUPS = (
    ("num_symmetries", "symmetry"),
    ("num_outcomes", "is_chance", "chance_probabilities"),
    ("view", "sample_world", "is_consistent"),
)


def extras(game: Game) -> Extras:
    """Looks up a game's optional members. One that is None counts as missing.

    Raises:
        TypeError: A required member is missing, or one of a group that goes together, or a number
            is written as a method.
        ValueError: `num_players` or `num_actions` is out of range.
    """
    if isinstance(game, type):
        raise TypeError(f"expected a game, got its class: write {game.__name__}()")
    if isinstance(game, str):
        raise TypeError(f"expected a game, got a name: write jaxmcts.games.load_game({game!r})")
    name = type(game).__name__
    if missing := [member for member in _REQUIRED if not hasattr(game, member)]:
        raise TypeError(f"{name} is not a Game: it lacks {', '.join(missing)}")
    for member in _NUMBERS:
        if callable(getattr(game, member, None)):
            raise TypeError(f"{name}.{member} must be a number, not a method: add @property")
    if not 1 <= game.num_players <= MAX_PLAYERS:
        raise ValueError(f"num_players must be 1 to {MAX_PLAYERS}, got {game.num_players}")
    if game.num_actions < 1:
        raise ValueError(f"num_actions must be at least 1, got {game.num_actions}")
    members = {field.name: getattr(game, field.name, None) for field in dataclasses.fields(Extras)}
    found = {member: value for member, value in members.items() if value is not None}
    for group in _GROUPS:
        missing = [member for member in group if member not in found]
        if 0 < len(missing) < len(group):
            raise TypeError(f"{name} lacks {', '.join(missing)}: {', '.join(group)} go together")
    return Extras(**found)


def least_return(game: Game) -> float | None:
    """The return of a loss, if the game's members imply one."""
    members = extras(game)
    is_duel = game.num_players == 2 and members.zero_sum
    return -members.max_return if is_duel and members.max_return is not None else None
