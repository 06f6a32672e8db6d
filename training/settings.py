"""A run's settings, and their defaults for a game and a device."""

# ruff: noqa: RUF009  (`_about` returns a field, not a default.)

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxmcts
from jaxmcts.arena import Agent
from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game
from jaxmcts.imports import built, imported
from jaxmcts.mcts import as_search
from jaxmcts.models.game import GameModel
from jaxmcts.result import SearchResult
from jaxmcts.rule import Rule
from jaxmcts.training.adapter import Network, value_shape
from jaxmcts.training.lines import LARGEST_SIDE
from jaxmcts.training.names import describe
from jaxmcts.training.network import KINDS, Architecture, BuiltIn
from jaxmcts.training.objective import Loss, alphazero_loss, default_optimizer
from jaxmcts.training.selfplay import SelfPlay
from jaxmcts.training.survey import survey_game

Search = Callable[..., Any] | Rule
"""A function like `jaxmcts.puct`, or a rule for `jaxmcts.mcts`."""

BUILT_IN = {
    "search": ("puct", "rmcts", "gumbel"),
    "network": KINDS,
    "optimizer": ("muon",),
    "loss": ("alphazero",),
}
"""The settings that may also be a user's code, with the names that are ours."""


def is_built_in(setting: str, value: Any) -> bool:
    """Whether a value of one of the settings in `BUILT_IN` is a name of ours."""
    return isinstance(value, str) and value in BUILT_IN[setting]


def _about(text: str, default: Any = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"help": text})


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides what a run learns. Sizes are totals over all devices."""

    seed: int = _about("the seed of everything random")
    search: str | Search = _about("puct, rmcts, gumbel, or a search or rule as my.module:name")
    search_options: dict[str, Any] = _about("the search's own options, such as rounds=4")
    num_simulations: int = _about("simulations a move")
    max_actions: int = _about("actions kept at a node and in a policy target")
    num_worlds: int = _about("worlds searched a move, in a game with hidden information")
    network: Any = _about("mlp, lines, conv, or a module of your own as my.module:Network")
    width: int = _about("the network's features or channels")
    blocks: int = _about("the network's residual blocks")
    dtype: str = _about("bfloat16 or float32, for the network's products")
    value_scale: float = _about("the typical size of a return")
    num_games: int = _about("games played at once")
    num_moves: int = _about("moves of each game in an iteration")
    opening_moves: int = _about("the most random moves at the start of a game")
    td_lambda: float = _about("value targets: 0 is the search's value, 1 the game's result")
    replay_iterations: int = _about("iterations that the replay buffer holds")
    batch_size: int = _about("positions in an optimiser step")
    num_updates: int = _about("optimiser steps in an iteration")
    learning_rate: float = _about("the highest learning rate, which falls as the run ends")
    weight_decay: float = _about("decoupled weight decay")
    exploration: float = _about(
        "c_puct over value_scale, or 0 for a search that finds its own", 0.0
    )
    general_sum: bool = _about("whether two players each have a value of their own", False)
    temperature: float = _about(
        "with which self-play draws its moves from the search's policy", 1.0
    )
    target_temperature: float = _about("above 1, it softens the policy targets", 1.0)
    optimizer: Any = _about("muon, or one of optax's, as in optax:adamw:learning_rate=1e-3", "muon")
    loss: str | Loss = _about("alphazero, or a function of your own as my.module:loss", "alphazero")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                least = 0 if field.name in ("seed", "blocks", "opening_moves") else 1
                object.__setattr__(self, field.name, count_option(field.name, value, least))
            elif field.type is float:
                most = 1 if field.name == "td_lambda" else np.inf
                check_range(
                    field.name,
                    value,
                    most,
                    positive=field.name in ("value_scale", "target_temperature"),
                )
                object.__setattr__(self, field.name, float(value))
        if self.seed >= 2**32:
            raise ValueError(f"seed must be below 2**32, got {self.seed}")
        for name in BUILT_IN:
            object.__setattr__(self, name, usual_spelling(name, getattr(self, name)))
        if self.dtype not in ("bfloat16", "float32"):
            raise ValueError(f'dtype must be "bfloat16" or "float32", got {self.dtype!r}')
        try:
            inspect.signature(self.find_search()).bind_partial(**self.search_options)
        except TypeError as error:
            search = self.search if isinstance(self.search, str) else describe(self.search)
            raise ValueError(f"the search {search} {error}") from None

    @classmethod
    def for_game(cls, game: Game, **given: Any) -> "Settings":
        """The given settings, with defaults for the rest from some random games."""
        check_names(given)
        survey, model = survey_game(game), GameModel(game)
        cpu, devices = jax.default_backend() == "cpu", jax.device_count()
        hidden, wide = model.extras.view is not None, game.num_actions > 512
        is_narrow = cpu and game.num_actions <= 8
        # On a CPU, convolutions pay only where they share the work of many actions.
        conv = _grid_shape(game) is not None and (wide or not cpu)
        usual = "conv" if conv else "lines" if survey.is_board else "mlp"
        network = usual_spelling("network", given.get("network", usual))
        is_own = not is_built_in("network", network)
        sizes = {"mlp": (128, 3), "conv": (16, 2)} if cpu else {"mlp": (512, 4), "conv": (128, 6)}
        width, blocks = (1, 0) if is_own else sizes["conv" if network == "conv" else "mlp"]
        games = (64 if network == "conv" else 512) if cpu else (256 if wide else 1024)
        general_sum = game.num_players == model.num_values == 2
        if is_own and value_shape(game, Network(network)) == ():
            if general_sum and not survey.is_zero_sum and "general_sum" not in given:
                raise ValueError(
                    "this game's rewards do not sum to 0, so the network must return a value for"
                    " each player: [L, 2], not [L]"
                )
            general_sum = False
        games = count_option("num_games", given.get("num_games", games * devices))
        kept = count_option(
            "max_actions", given.get("max_actions", 64 if wide else game.num_actions)
        )
        moves = count_option("num_moves", given.get("num_moves", 16 if cpu else 32))
        state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model.state_type))
        iteration_bytes = games * moves * (state_bytes + 8 * min(kept, game.num_actions))
        replay_bytes = devices * 2 ** (28 if cpu else 31)
        opening = max(survey.length // 2, min(survey.length, 30))
        defaults = dict(
            seed=0,
            search="gumbel" if wide else "puct",  # Visit counts say little about many actions.
            search_options={},
            num_simulations=8 if hidden else 16 if is_narrow else 32,
            temperature=1.0 if hidden else 0.4,
            max_actions=kept,
            num_worlds=2 if hidden else 1,
            network=network,
            width=width,
            blocks=blocks,
            dtype="bfloat16",
            value_scale=survey.value_scale,
            general_sum=general_sum,
            num_games=games,
            num_moves=moves,
            opening_moves=opening if game.num_players > 1 else 0,
            td_lambda=0.92,
            target_temperature=1.25,
            replay_iterations=min(max(replay_bytes // iteration_bytes, 4), 64),
            batch_size=(4 if cpu else 8) * games,
            num_updates=16,
            learning_rate=0.007,
            weight_decay=0.03,
        )
        if network == "lines" and not survey.is_board:
            raise ValueError(
                "the lines network needs an observation [height, width, 2] of up to"
                f" {LARGEST_SIDE} a side, with a plane of zeros and ones for each side's stones"
            )
        return cls(**(defaults | without_unused(given)))

    def find_search(self) -> Callable[..., SearchResult]:
        """The search, as a function like `jaxmcts.puct`."""
        if is_built_in("search", self.search):
            return getattr(jaxmcts, str(self.search))
        return as_search(_find_function(self.search, "search"))

    def find_loss(self) -> Loss:
        """The loss, as a function."""
        return (
            alphazero_loss if is_built_in("loss", self.loss) else _find_function(self.loss, "loss")
        )

    def find_optimizer(self) -> optax.GradientTransformation:
        """The optimiser. The built-in one has a learning rate of 1, which the trainer scales."""
        if is_built_in("optimizer", self.optimizer):
            return default_optimizer(self.weight_decay)
        found = (
            built(self.optimizer, "optimizer")
            if isinstance(self.optimizer, str)
            else self.optimizer
        )
        if not (hasattr(found, "init") and hasattr(found, "update")):
            raise ValueError(f"expected an optimizer, such as optax.adamw(1e-3), got {found!r}")
        return found

    def network_for(self, game: Game) -> Network:
        """The network, whose outputs are checked against the game."""
        if is_built_in("network", self.network):
            return Network(BuiltIn(self.architecture(game), self.dtype))
        network = Network(self.network)
        if value_shape(game, network) == () and self.general_sum:
            raise ValueError("with general_sum, the network's value must have shape [L, 2]")
        return network

    def architecture(self, game: Game) -> Architecture:
        """The built-in network that these settings give a game."""
        flat = (sum(math.prod(shape) for shape in _observation_shapes(game)),)
        shape = _grid_shape(game) if self.network != "mlp" else flat
        if shape is None:
            raise ValueError(
                f"the {self.network} network needs an observation [height, width, planes], but"
                f" this game's has shapes {_observation_shapes(game)}: use the mlp network"
            )
        sizes = game.num_actions, game.num_players, self.value_scale, self.general_sum
        return Architecture(self.network, self.width, self.blocks, shape, *sizes)

    def self_play(self, game: Game) -> SelfPlay:
        """Self-play with this search, which explores, and sees only the mover's view."""
        model, search = GameModel(game, self.max_actions), self.find_search()
        exploring = dict(temperature=self.temperature, dirichlet_fraction=0.25)
        if self.exploration:
            exploring["c_puct"] = self.exploration * self.value_scale
        takes = inspect.signature(search).parameters
        options: dict[str, Any] = {name: x for name, x in exploring.items() if name in takes}
        options["num_simulations"] = self.num_simulations
        if model.compact:
            options["max_actions"] = self.max_actions
        if model.extras.view is not None:  # The move is then drawn from the merged worlds.
            options["temperature"] = self.temperature
        options |= self.search_options

        def run(evaluate: jaxmcts.Evaluator, states: Any, key: jax.Array) -> SearchResult:
            agent = Agent(search, evaluate, num_worlds=self.num_worlds, **options)
            return agent.think(game, states, key)

        return SelfPlay(
            model,
            run,
            self.opening_moves,
            self.td_lambda,
            self.general_sum,
            self.target_temperature,
        )


def check_names(given: dict[str, Any]) -> None:
    """Refuses a name that is no setting's."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"there is no setting {', '.join(unknown)}: choose from {', '.join(known)}")


def without_unused(given: dict[str, Any]) -> dict[str, Any]:
    """The given settings, less those that a user's network or optimiser leaves without effect."""
    owners = dict.fromkeys(("width", "blocks", "dtype"), "network")
    owners |= dict.fromkeys(("learning_rate", "weight_decay"), "optimizer")
    kept = dict(given)
    for name, owner in owners.items():
        is_own = owner in given and not is_built_in(owner, usual_spelling(owner, given[owner]))
        if is_own and kept.pop(name, None) is not None:
            warnings.warn(f"{name} is for the built-in {owner}, so it is ignored", stacklevel=2)
    return kept


def usual_spelling(setting: str, value: Any) -> Any:
    """Our own name for a value of a setting in `BUILT_IN`, if it has one, and else the value."""
    names = BUILT_IN[setting]
    if not isinstance(value, str):
        return next((name for name in names if value is getattr(jaxmcts, name, Ellipsis)), value)
    if value.strip().lower() in names:
        return value.strip().lower()
    if not {":", "."} & set(value):
        raise ValueError(f"{setting} must be {', '.join(names)} or an import path, got {value!r}")
    return value.strip()


def _find_function(value: Any, what: str) -> Any:
    """A function or a rule, given as it is or by its import path with any options."""
    if not isinstance(value, str):
        return value
    found, options = imported(value, what)
    if isinstance(found, type):
        return built(value, what)
    return functools.partial(found, **options) if options else found


def _observation_shapes(game: Game) -> list[tuple[int, ...]]:
    observation = jax.eval_shape(game.observe, GameModel(game).state_type)
    return [part.shape for part in jax.tree.leaves(observation)]


def _grid_shape(game: Game) -> tuple[int, ...] | None:
    shapes = _observation_shapes(game)
    return shapes[0] if len(shapes) == 1 and len(shapes[0]) == 3 else None
