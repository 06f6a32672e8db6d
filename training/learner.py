"""One iteration of AlphaZero as two compiled programs, on any number of devices and hosts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmcts.game import Game, State
from jaxmcts.leaves import Evaluator
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.training import replay
from jaxmcts.training.module import ResidualNetwork
from jaxmcts.training.network import Outputs, Params, as_evaluator
from jaxmcts.training.replay import Examples, Minibatch
from jaxmcts.training.selfplay import Tally
from jaxmcts.training.settings import Settings

_AXIS = "games"
_VALUE_WEIGHT = 2.0
_AVERAGING = 0.1


class TrainState(NamedTuple):
    """All that the next iteration depends on."""

    iteration: Int[Array, ""]
    params: Params
    average: Params
    """A moving average of `params`: the network that plays."""
    optimizer: Any
    games: State
    """The games in progress, divided among the devices."""
    replay: Examples
    """Their recent moves, which stay on the same devices."""


class Losses(NamedTuple):
    """Means over an iteration's optimiser steps."""

    policy: Float[Array, ""]
    """The cross-entropy to the search's policy."""
    value: Float[Array, ""]
    """Twice the squared error, in units of `value_scale`."""


class Progress(NamedTuple):
    """What an iteration did, on all devices together."""

    losses: Losses
    games: Int[Array, ""]
    finite: Bool[Array, ""]
    """Whether the losses, the parameters and every evaluation in self-play were."""


def losses(outputs: Outputs, batch: Minibatch, value_scale: float = 1.0) -> Losses:
    """AlphaZero's two losses. The softmax is over legal actions, as in a search."""
    logits, value = outputs
    log_prior = jax.nn.log_softmax(jnp.where(batch.legal, logits, -1e9))
    error = (value - batch.value) / value_scale
    return Losses(-(batch.policy * log_prior).sum(1).mean(), _VALUE_WEIGHT * (error**2).mean())


def optimizer(weight_decay: float) -> optax.GradientTransformation:
    """Muon, with Adam for heads and biases, at a learning rate of 1."""

    def matrices(params: Params) -> dict[str, Any]:
        axes = optax.contrib.MuonDimensionNumbers()
        return {name: None if name.endswith(("head", "bias")) else axes for name in params}

    return optax.contrib.muon(
        1.0,
        ns_steps=4,
        beta=0.9,
        weight_decay=weight_decay,
        adam_b2=0.99,
        muon_weight_dimension_numbers=matrices,
        consistent_rms=0.2,
    )


class Learner:
    """Self-play and learning for one game, sharded over every device of every host.

    Each device plays its own games and draws from its own part of the replay buffer. Only
    gradients and counters pass between devices.

    Attributes:
        play: `(params, games, iteration) -> (games, examples, tally)`, compiled.
    """

    def __init__(self, game: Game, settings: Settings) -> None:
        self.game, self.settings = game, settings
        self.devices = jax.device_count()
        for name in ("num_games", "batch_size"):
            if (size := getattr(settings, name)) % self.devices:
                raise ValueError(f"{name} must be a multiple of {self.devices} devices, got {size}")
        self.network = ResidualNetwork(settings.architecture(game), settings.dtype)
        self._self_play = settings.self_play(game)
        self._optimizer = optimizer(settings.weight_decay)
        self._mesh = Mesh(np.array(jax.devices()), (_AXIS,))

        whole, by_game, by_move = P(), P(_AXIS), P(None, _AXIS)
        specs: Any = TrainState._make([whole, whole, whole, whole, by_game, by_move])
        self._specs = specs
        self.init: Callable[[], TrainState] = self._compile(self._init, (), specs)
        self.play = self._compile(self._play, (whole, by_game, whole), (by_game, by_move, by_game))
        self._learn_from = self._compile(
            self._learn, (specs, by_move, by_game, whole), (specs, whole), donate_argnums=0
        )

    def evaluator(self, params: Params) -> Evaluator:
        """The network with these parameters."""
        return as_evaluator(self.network.architecture, params, self.settings.dtype)

    def state_type(self) -> TrainState:
        """The state's shapes, dtypes and shardings."""

        def place(spec: P, part: Any) -> Any:
            sharding = NamedSharding(self._mesh, spec)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
            )

        return TrainState._make(map(place, self._specs, jax.eval_shape(self.init)))

    def iterate(self, state: TrainState, learning_rate: float) -> tuple[TrainState, Progress]:
        """Plays `num_moves` moves a game, then takes `num_updates` steps. Consumes `state`."""
        games, examples, tally = self.play(state.average, state.games, state.iteration)
        rate = np.float32(learning_rate)
        return self._learn_from(state._replace(games=games), examples, tally, rate)

    def _compile(self, function: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
        # pgx's games, and many users', fail shard_map's checks.
        sharded = jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
        # A restored state has these very shardings, so a resumed run finds its programs cached.
        shardings = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), outputs)
        return jax.jit(sharded, out_shardings=shardings, **options)

    def _apply(self, params: Params, observation: Any) -> Any:
        return self.network.apply({"params": params}, observation)

    def _key(self, purpose: int, iteration: Any) -> Array:
        key = jax.random.key(np.uint32(self.settings.seed))
        for number in (purpose, iteration, lax.axis_index(_AXIS)):
            key = jax.random.fold_in(key, number)
        return key

    def _init(self) -> TrainState:
        settings, zero = self.settings, jnp.int32(0)
        games = self._self_play.start(self._key(0, zero), settings.num_games // self.devices)
        key = jax.random.key(np.uint32(settings.seed))
        params = self.network.init(key, jax.vmap(self.game.observe)(games))["params"]
        slots = settings.replay_iterations * settings.num_moves
        ring = replay.empty(self._self_play.model, games, slots, self._self_play.num_values)
        return TrainState(zero, params, params, self._optimizer.init(params), games, ring)

    def _play(
        self, params: Params, games: State, iteration: Array
    ) -> tuple[State, Examples, Tally]:
        key = self._key(1, iteration)
        return self._self_play.play(self.evaluator(params), games, key, self.settings.num_moves)

    def _learn(
        self, state: TrainState, examples: Examples, tally: Tally, learning_rate: Array
    ) -> tuple[TrainState, Progress]:
        settings, iteration = self.settings, state.iteration + 1
        ring = replay.write(state.replay, examples, state.iteration * settings.num_moves)
        written = iteration * settings.num_moves
        # Early games go stale fast, so the window starts short and grows.
        window = (4 + iteration // 4) * settings.num_moves
        size = settings.batch_size // self.devices

        def loss(params: Params, batch: Minibatch) -> tuple[Array, Losses]:
            parts = losses(self._apply(params, batch.observation), batch, settings.value_scale)
            return parts.policy + parts.value, parts

        def update(carry: Any, key: Array) -> tuple[Any, Losses]:
            params, average, optimizer = carry
            batch = replay.sample(self._self_play.model, ring, written, window, key, size)
            grads, parts = lax.pmean(jax.grad(loss, has_aux=True)(params, batch), _AXIS)
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # Optax.
                steps, optimizer = self._optimizer.update(grads, optimizer, params)
            params = jax.tree.map(lambda x, step: x + learning_rate * step, params, steps)
            return (params, optax.incremental_update(params, average, _AVERAGING), optimizer), parts

        keys = jax.random.split(self._key(2, iteration), settings.num_updates)
        start = state.params, state.average, state.optimizer
        (params, average, optimizer), parts = lax.scan(update, start, keys)
        finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((params, parts))])
        games, faults = lax.psum([count.sum(dtype=jnp.int32) for count in tally], _AXIS)
        progress = Progress(jax.tree.map(jnp.mean, parts), games, finite.all() & (faults == 0))
        return TrainState(iteration, params, average, optimizer, state.games, ring), progress
