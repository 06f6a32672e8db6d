"""One iteration of AlphaZero as a few compiled programs, on any number of devices and hosts."""

import concurrent.futures
import functools
import math
import os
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
from jaxmcts.training.adapter import Arrays, Weights
from jaxmcts.training.objective import Objective
from jaxmcts.training.replay import Examples
from jaxmcts.training.selfplay import Episodes, Tally
from jaxmcts.training.settings import Settings

_AXIS = "games"
_AVERAGING = 0.1
_CPU_ROWS = 128  # Games that one core searches together, and positions that it learns from at once.
_MOST_GROUPS = 16
_LEARNT = "params", "average", "optimizer", "statistics"

Played = tuple[State, Examples, Tally]


class TrainState(NamedTuple):
    """All that the next iteration depends on."""

    iteration: Int[Array, ""]
    params: Any
    average: Any
    """A moving average of `params`: the network that plays."""
    optimizer: Any
    games: State
    """The games in progress, divided among the devices."""
    replay: Examples
    """Their recent moves, which stay on the same devices."""
    statistics: Any
    """The network's other arrays, such as BatchNorm's means, or None."""
    episodes: Episodes

    @property
    def weights(self) -> Weights:
        """The network that plays."""
        return Weights(self.average, self.statistics)


class Progress(NamedTuple):
    """What an iteration did, on all devices together."""

    losses: dict[str, Float[Array, ""]]
    """Means over the optimiser steps: `loss`, its parts, and what a user's loss adds."""
    games: Int[Array, ""]
    episodes: Float[Array, "G 2"]
    """The return and the length of the last game to end in each place, or zeros."""
    finite: Bool[Array, ""]
    """Whether the losses, the weights and every evaluation in self-play were."""


def _usable_cores() -> int | None:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _mean_over_devices(arrays: Any) -> Any:
    is_float = lambda x: jnp.issubdtype(x.dtype, jnp.floating)  # noqa: E731
    return jax.tree.map(lambda x: lax.pmean(x, _AXIS) if is_float(x) else x, arrays)


class Learner:
    """Self-play and learning for one game, sharded over every device of every host.

    Each device plays its own games and draws from its own part of the replay buffer. Only
    gradients, batch statistics and counters pass between devices.

    Attributes:
        play: `(params, games, iteration, statistics=None) -> (games, examples, tally)`, compiled.
    """

    def __init__(self, game: Game, settings: Settings) -> None:
        self.game, self.settings = game, settings
        self.devices = jax.device_count()
        for name in ("num_games", "batch_size"):
            if (size := getattr(settings, name)) % self.devices:
                raise ValueError(f"{name} must be a multiple of {self.devices} devices, got {size}")
        self.network = settings.network_for(game)
        self._self_play = settings.self_play(game)
        self._optimizer = optax.with_extra_args_support(settings.find_optimizer())
        self._mesh = Mesh(np.array(jax.devices()), (_AXIS,))
        is_cpu = jax.default_backend() == "cpu"
        self._objective = Objective(
            game,
            self.network,
            settings.find_loss(),
            settings.value_scale,
            _CPU_ROWS if is_cpu else None,
        )
        # A search uses one core, so a lone CPU device plays groups of games side by side, and
        # learns at the same time.
        self._uses_threads = is_cpu and self.devices == 1
        most = min(2 ** (settings.num_games // _CPU_ROWS // 2).bit_length(), _MOST_GROUPS)
        self._groups = math.gcd(settings.num_games, most) if self._uses_threads else 1

        whole, by_game, by_move = P(), P(_AXIS), P(None, _AXIS)
        specs: Any = TrainState._make([*[whole] * 4, by_game, by_move, whole, by_game])
        played = by_game, by_move, by_game
        self._specs = specs
        self._init_from = self._compile(self._init, (whole,), specs)
        play = self._compile(self._play, (whole, by_game, whole, whole), played)
        self.play: Any = jax.jit(
            lambda params, games, iteration, statistics=None, group=None: play(
                Weights(params, statistics), games, iteration, group
            )
        )
        self._store_in = self._compile(
            self._store,
            (by_move, by_game, whole, [played] * self._groups),
            (specs._replace(**dict.fromkeys(_LEARNT, whole)), whole),
            donate_argnums=0,
        )
        self._learn_from = self._compile(self._learn, (specs, whole), whole)

    def init(self, arrays: Arrays | None = None) -> TrainState:
        """A new run's state, with new weights, or with a stored network's arrays."""
        return self._init_from(arrays)

    def evaluator(self, params: Any, statistics: Any = None) -> Evaluator:
        """The network with these weights."""
        return self.network.evaluator(Weights(params, statistics).by_path())

    def state_type(self, arrays: Arrays | None = None) -> TrainState:
        """The shapes, dtypes and shardings of `init`'s state."""

        def place(spec: P, part: Any) -> Any:
            sharding = NamedSharding(self._mesh, spec)
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
            )

        return TrainState._make(map(place, self._specs, self._init_from.eval_shape(arrays)))

    def check(self) -> list[str]:
        """Traces self-play and learning, so that bad options raise now. Names the losses."""
        _, learn = self._traced_play, self._traced_learn
        return list(learn.out_info[1])

    def iterate(self, state: TrainState, learning_rate: float) -> tuple[TrainState, Progress]:
        """Plays `num_moves` moves a game, and takes `num_updates` steps. Consumes `state`.

        The optimiser's updates are multiplied by `learning_rate`.
        """
        rate, learnt = np.float32(learning_rate), None
        arguments = state.average, state.games, state.iteration, state.statistics
        play = functools.partial(self._play_group, *arguments)
        if self._uses_threads:
            learn, finish = self._learn_compiled, jax.block_until_ready
            with concurrent.futures.ThreadPoolExecutor(_usable_cores()) as threads:
                # The longest job goes first. In the first iteration it has nothing to learn from.
                learning = threads.submit(
                    lambda: finish(learn(state, rate)) if state.iteration else None
                )
                groups = np.arange(self._groups, dtype=np.int32)
                played = list(threads.map(lambda group: finish(play(group)), groups))
                learnt = learning.result()
        else:
            played = [play(np.int32(0))]
        stored, progress = self._store_in(state.replay, state.episodes, state.iteration, played)
        state = stored._replace(**{name: getattr(state, name) for name in _LEARNT})
        arrays, losses, finite = learnt or self._learn_compiled(state, rate)
        progress = progress._replace(losses=losses, finite=progress.finite & finite)
        return state._replace(**arrays), progress

    @functools.cached_property
    def _traced_play(self) -> Any:
        like = self.state_type()
        return self.play.trace(
            like.average, like.games, like.iteration, like.statistics, np.int32(0)
        )

    @functools.cached_property
    def _play_group(self) -> Callable[..., Played]:
        """Compiled by the calling thread, whose JAX options the others do not have."""
        return self._traced_play.lower().compile()

    @functools.cached_property
    def _traced_learn(self) -> Any:
        return self._learn_from.trace(self.state_type(), np.float32(0))

    @functools.cached_property
    def _learn_compiled(self) -> Callable[..., Any]:
        return self._traced_learn.lower().compile()

    def _compile(self, function: Any, inputs: Any, outputs: Any, **options: Any) -> Any:
        # pgx's games, and many users', fail shard_map's checks.
        sharded = jax.shard_map(
            function, mesh=self._mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )
        # A restored state has these very shardings, so a resumed run finds its programs cached.
        shardings = jax.tree.map(lambda spec: NamedSharding(self._mesh, spec), outputs)
        return jax.jit(sharded, out_shardings=shardings, **options)

    def _key(self, *numbers: Any) -> Array:
        key = jax.random.key(np.uint32(self.settings.seed))
        return functools.reduce(jax.random.fold_in, (*numbers, lax.axis_index(_AXIS)), key)

    def _init(self, arrays: Arrays | None) -> TrainState:
        settings, zero, model = self.settings, jnp.int32(0), self._self_play.model
        count = settings.num_games // self.devices
        games = self._self_play.start(self._key(0, zero), count)
        observation = jax.vmap(self.game.observe)(model.padding())
        if arrays is None:
            weights = self.network.init(jax.random.key(np.uint32(settings.seed)), observation)
        else:
            weights = self.network.weights_from(arrays, observation)
        params, slots = weights.params, settings.replay_iterations * settings.num_moves
        ring = replay.empty(model, games, slots, self._self_play.num_values)
        start = zero, params, params, self._optimizer.init(params), games, ring
        return TrainState(*start, weights.statistics, Episodes.start(count))

    def _play(
        self, weights: Weights, games: State, iteration: Array, group: Array | None
    ) -> Played:
        key = self._key(1, iteration)
        if group is not None and self._groups > 1:
            key = jax.random.fold_in(key, group)
            games = jax.tree.map(
                lambda x: x.reshape(self._groups, len(x) // self._groups, *x.shape[1:])[group],
                games,
            )
        return self._self_play.play(self.evaluator(*weights), games, key, self.settings.num_moves)

    def _store(
        self, ring: Examples, episodes: Episodes, iteration: Array, played: list[Played]
    ) -> tuple[TrainState, Progress]:
        """Self-play's share of the next state and of the report."""
        games, examples, tally = (
            jax.tree.map(lambda *x, axis=axis: jnp.concatenate(x, axis), *groups)
            for axis, groups in zip((0, 1, 0), zip(*played))
        )
        ring = replay.write(ring, examples, iteration * self.settings.num_moves)
        episodes = episodes.after(tally)
        counts = [x.sum(dtype=jnp.int32) for x in (tally.ended, tally.non_finite)]
        finished, faults = lax.psum(counts, _AXIS)
        last = lax.all_gather(episodes.last, _AXIS, tiled=True)
        state = TrainState(iteration + 1, None, None, None, games, ring, None, episodes)
        return state, Progress({}, finished, last, faults == 0)

    def _learn(
        self, state: TrainState, learning_rate: Array
    ) -> tuple[dict[str, Any], dict[str, Array], Array]:
        """The state's new fields by name, the losses, and whether all are finite."""
        settings, size = self.settings, self.settings.batch_size // self.devices
        written = state.iteration * settings.num_moves
        # Early games go stale fast, so the window starts short and grows.
        window = (4 + state.iteration // 4) * settings.num_moves
        draw = functools.partial(
            replay.sample, self._self_play.model, state.replay, written, window
        )

        def update(carry: Any, key: Array) -> tuple[Any, dict[str, Array]]:
            params, average, optimizer, statistics = carry
            batch_key, network_key = jax.random.split(key)
            grads, (metrics, statistics) = _mean_over_devices(
                self._objective.gradient(params, statistics, draw(batch_key, size), network_key)
            )
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # Optax.
                steps, optimizer = self._optimizer.update(
                    grads, optimizer, params, value=metrics["loss"]
                )
                params = optax.apply_updates(params, optax.tree.scale(learning_rate, steps))
                average = optax.incremental_update(params, average, _AVERAGING)
            return (params, average, optimizer, statistics), metrics

        keys = jax.random.split(self._key(2, state.iteration), settings.num_updates)
        arrays, metrics = lax.scan(update, tuple(getattr(state, x) for x in _LEARNT), keys)
        learnt = dict(zip(_LEARNT, arrays))
        checked = jax.tree.leaves((learnt["params"], learnt["statistics"], metrics["loss"]))
        finite = jnp.stack([jnp.isfinite(x).all() for x in checked]).all()
        return learnt, jax.tree.map(jnp.mean, metrics), finite
