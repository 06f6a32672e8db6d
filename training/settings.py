"""A run's settings, and their defaults for a game and a device."""

# ruff: noqa: RUF009  (`_about` returns a field, not a default.)

import dataclasses
import inspect
import math
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmcts
from jaxmcts.arena import Agent
from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game
from jaxmcts.mcts import as_search
from jaxmcts.models.game import GameModel
from jaxmcts.result import SearchResult
from jaxmcts.rule import Rule
from jaxmcts.training.network import Architecture
from jaxmcts.training.selfplay import SelfPlay, random_step

Search = Callable[..., Any] | Rule
"""A function like `jaxmcts.puct`, or a rule for `jaxmcts.mcts`."""

SEARCHES = ("puct", "rmcts", "gumbel")
_SURVEY_GAMES, _SURVEY_MOVES = 32, 256


def _about(text: str) -> Any:
    return dataclasses.field(metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides what a run learns. Sizes are totals over all devices."""

    seed: int = _about("the seed of everything random")
    search: str | Search = _about("puct, rmcts, gumbel, or a search or rule as my.module:name")
    search_options: dict[str, Any] = _about("the search's own options, such as rounds=4")
    num_simulations: int = _about("simulations a move")
    exploration: float = _about("c_puct over value_scale, or 0 for a search that finds its own")
    max_actions: int = _about("actions kept at a node and in a policy target")
    num_worlds: int = _about("worlds searched a move, in a game with hidden information")
    network: str = _about("mlp or conv")
    width: int = _about("the network's features or channels")
    blocks: int = _about("the network's residual blocks")
    dtype: str = _about("bfloat16 or float32, for the network's products")
    value_scale: float = _about("the typical size of a return")
    general_sum: bool = _about("whether two players each have a value of their own")
    num_games: int = _about("games played at once")
    num_moves: int = _about("moves of each game in an iteration")
    opening_moves: int = _about("the most random moves at the start of a game")
    td_lambda: float = _about("value targets: 0 is the search's value, 1 the game's result")
    replay_iterations: int = _about("iterations that the replay buffer holds")
    batch_size: int = _about("positions in an optimiser step")
    num_updates: int = _about("optimiser steps in an iteration")
    learning_rate: float = _about("the highest learning rate, which falls as the run ends")
    weight_decay: float = _about("decoupled weight decay")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                least = 0 if field.name in ("seed", "blocks", "opening_moves") else 1
                object.__setattr__(self, field.name, count_option(field.name, value, least))
            elif field.type is float:
                most = 1 if field.name == "td_lambda" else np.inf
                check_range(field.name, value, most, positive=field.name == "value_scale")
                object.__setattr__(self, field.name, float(value))
        if self.seed >= 2**32:
            raise ValueError(f"seed must be below 2**32, got {self.seed}")
        if self.network not in ("mlp", "conv"):
            raise ValueError(f'network must be "mlp" or "conv", got {self.network!r}')
        if self.dtype not in ("bfloat16", "float32"):
            raise ValueError(f'dtype must be "bfloat16" or "float32", got {self.dtype!r}')
        try:
            inspect.signature(as_search(find_search(self.search))).bind_partial(
                **self.search_options
            )
        except TypeError as error:
            raise ValueError(f"the search {name_search(self.search)} {error}") from None

    @classmethod
    def for_game(cls, game: Game, **given: Any) -> "Settings":
        """The given settings, with defaults for the rest from some random games."""
        check_names(given)
        survey, model = _survey(game), GameModel(game)
        cpu, devices = jax.default_backend() == "cpu", jax.device_count()
        hidden, wide = model.extras.view is not None, game.num_actions > 512
        # On a CPU, convolutions pay only where they share the work of many actions.
        conv = _grid_shape(game) is not None and (wide or not cpu)
        network = given.get("network", "conv" if conv else "mlp")
        sizes = {"mlp": (128, 3), "conv": (16, 2)} if cpu else {"mlp": (512, 4), "conv": (128, 6)}
        width, blocks = sizes.get(network, (1, 1))
        games = (32 if network == "conv" else 256) if cpu else (256 if wide else 1024)
        games = count_option("num_games", given.get("num_games", games * devices))
        kept = count_option(
            "max_actions", given.get("max_actions", 64 if wide else game.num_actions)
        )
        moves = count_option("num_moves", given.get("num_moves", 32))
        state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model.state_type))
        iteration_bytes = games * moves * (state_bytes + 8 * min(kept, game.num_actions))
        replay_bytes = devices * 2 ** (28 if cpu else 31)
        defaults = dict(
            seed=0,
            search="gumbel" if wide else "puct",  # Visit counts say little about many actions.
            search_options={},
            num_simulations=8 if hidden else 32,
            exploration=0.0,
            max_actions=kept,
            num_worlds=2 if hidden else 1,
            network=network,
            width=width,
            blocks=blocks,
            dtype="bfloat16",
            value_scale=survey.value_scale,
            general_sum=game.num_players == model.num_values == 2,
            num_games=games,
            num_moves=moves,
            opening_moves=3 * survey.length // 4,
            td_lambda=0.85,
            replay_iterations=min(max(replay_bytes // iteration_bytes, 4), 64),
            batch_size=8 * games,
            num_updates=16,
            learning_rate=0.01,
            weight_decay=0.03,
        )
        return cls(**(defaults | given))

    def architecture(self, game: Game) -> Architecture:
        """The network that these settings give a game."""
        flat = (sum(math.prod(shape) for shape in _observation_shapes(game)),)
        shape = _grid_shape(game) if self.network == "conv" else flat
        if shape is None:
            raise ValueError(
                "the conv network needs an observation [height, width, planes], but this game's"
                f" has shapes {_observation_shapes(game)}: use the mlp network"
            )
        sizes = game.num_actions, game.num_players, self.value_scale, self.general_sum
        return Architecture(self.network, self.width, self.blocks, shape, *sizes)

    def self_play(self, game: Game) -> SelfPlay:
        """Self-play with this search, which explores, and sees only the mover's view."""
        model, search = GameModel(game, self.max_actions), as_search(find_search(self.search))
        exploring = dict(temperature=1.0, dirichlet_fraction=0.25)
        if self.exploration:
            exploring["c_puct"] = self.exploration * self.value_scale
        takes = inspect.signature(search).parameters
        options: dict[str, Any] = {name: x for name, x in exploring.items() if name in takes}
        options["num_simulations"] = self.num_simulations
        if model.compact:
            options["max_actions"] = self.max_actions
        if model.extras.view is not None:  # The move is then drawn from the merged worlds.
            options["temperature"] = 1.0
        options |= self.search_options

        def run(evaluate: jaxmcts.Evaluator, states: Any, key: jax.Array) -> SearchResult:
            agent = Agent(search, evaluate, num_worlds=self.num_worlds, **options)
            return agent.think(game, states, key)

        return SelfPlay(model, run, self.opening_moves, self.td_lambda, self.general_sum)


def check_names(given: dict[str, Any]) -> None:
    """Refuses a name that is no setting's."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"there is no setting {', '.join(unknown)}: choose from {', '.join(known)}")


def find_search(search: str | Search) -> Search:
    """The function or the rule that a name or an import path stands for."""
    if not isinstance(search, str):
        return search
    if search.lower() in SEARCHES:
        return getattr(jaxmcts, search.lower())
    try:
        found = pkgutil.resolve_name(search)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"search must be {', '.join(SEARCHES)} or an import path, got {search!r}: {error}"
        ) from None
    return found() if isinstance(found, type) else found


def name_search(search: str | Search) -> str:
    """The name under which a run's folder records a search."""
    function: Any = find_search(search)
    if hasattr(function, "score"):  # Its settings are part of what the run is.
        return f"{type(function).__module__}:{re.sub(r' at 0x[0-9a-f]+', '', repr(function))}"
    function = getattr(function, "func", function)  # A partial.
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return name if function is getattr(jaxmcts, name, None) else f"{function.__module__}:{name}"


def _observation_shapes(game: Game) -> list[tuple[int, ...]]:
    observation = jax.eval_shape(game.observe, GameModel(game).state_type)
    return [part.shape for part in jax.tree.leaves(observation)]


def _grid_shape(game: Game) -> tuple[int, ...] | None:
    shapes = _observation_shapes(game)
    return shapes[0] if len(shapes) == 1 and len(shapes[0]) == 3 else None


class _Survey(NamedTuple):
    length: int  # The median moves of a game.
    value_scale: float


def _survey(game: Game) -> _Survey:
    """Measures random games."""
    model = GameModel(game)

    @jax.jit
    def play(key: jax.Array) -> Any:
        def move(carry: Any, key: jax.Array) -> Any:
            states, live, scale = carry
            after = random_step(model, states, key)
            paid = scale[:, None] * after.reward
            return (after.state, live & after.live, scale * after.discount), (live, paid)

        states = SelfPlay(model, NotImplemented).start(key, _SURVEY_GAMES)
        start = states, jnp.ones(_SURVEY_GAMES, bool), jnp.ones(_SURVEY_GAMES, jnp.float32)
        return lax.scan(move, start, jax.random.split(key, _SURVEY_MOVES))[1]

    live, paid = jax.device_get(play(jax.random.key(0)))
    returns = paid.sum(0, dtype=float)
    returns = returns[returns != 0]  # Draws and unfinished games say nothing of a reward's size.
    size = np.sqrt(np.mean(returns**2)) if returns.size else abs(model.extras.max_return or 1)
    return _Survey(int(np.median(live.sum(0))), float(f"{size:.2g}"))
