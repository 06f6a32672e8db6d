"""One interface to every network: a linen module, a pair of functions, or a built-in one."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.game import Game
from jaxmcts.imports import built
from jaxmcts.leaves import Evaluator, Leaves
from jaxmcts.pytrees import Static
from jaxmcts.shapes import Array, Float, Int, Key

Arrays = dict[str, Array]
"""A network's weights by path, such as `Dense_0/kernel`."""

_STATISTICS = "statistics:"  # Starts the paths of the arrays that no gradient trains.


class Weights(NamedTuple):
    """All of a network's arrays."""

    params: Any
    statistics: Any = None
    """What training changes without a gradient, such as BatchNorm's means."""

    def by_path(self) -> Arrays:
        """The arrays, in the order of the pytree's leaves."""
        return {
            prefix + jax.tree_util.keystr(path, simple=True, separator="/"): array
            for prefix, part in (("", self.params), (_STATISTICS, self.statistics))
            for path, array in jax.tree.leaves_with_path(part)
        }


def _taken_by(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of the options for which a function has a parameter."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


class Network:
    """A user's network. Equal ones share compiled code.

    Args:
        source: A linen module, a pair `(init, apply)`, an object with those two as methods, or the
            import path of any of these or of a function that makes one.
    """

    def __init__(self, source: Any) -> None:
        source = built(source, "network") if isinstance(source, str) else source
        self.source, self._is_linen = source, hasattr(source, "init_with_output")
        if isinstance(source, type):
            raise TypeError(f"expected a network, got its class: write {source.__name__}(...)")
        pair: list[Any] = [getattr(source, name, None) for name in ("init", "apply")]
        pair = list(source) if isinstance(source, tuple | list) else pair
        if len(pair) != 2 or not all(map(callable, pair)):
            raise TypeError(
                f"a network is a linen module or a pair (init, apply), not {type(source).__name__}"
            )
        self._init, self._apply = pair
        self._has_state = bool(_taken_by(self._apply, state=None))

    def __hash__(self) -> int:
        return hash(Static(self.source))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Network) and Static(self.source) == Static(other.source)

    @property
    def values_by_seat(self) -> bool:
        """Whether its values `[L V]` start with the mover's, and not with player 0's."""
        return getattr(self.source, "values_by_seat", False)

    def _linen_options(self, key: Array | None) -> dict[str, Any]:
        parameters = inspect.signature(self.source.__call__).parameters.values()
        takes_train = any(one.name == "train" or one.kind is one.VAR_KEYWORD for one in parameters)
        return {"train": key is not None} if takes_train else {}

    def init(self, key: Key[Array, ""], observation: Any) -> Weights:
        """New weights, given a batch of observations."""
        if self._is_linen:
            variables = dict(self._init(key, observation, **self._linen_options(key)))
            return Weights(variables.pop("params", {}), variables or None)
        made = self._init(key, observation)
        return Weights(*made) if self._has_state else Weights(made)

    def apply(
        self, weights: Weights, observation: Any, key: Array | None = None
    ) -> tuple[Any, Any]:
        """The outputs, and the statistics afterwards. With a key, the network is in training."""
        params, statistics = weights
        if self._is_linen:
            # Flax draws every stream that has no key of its own, such as dropout's, from this one.
            rngs, changing = ({}, []) if key is None else ({"params": key}, list(statistics or ()))
            variables, options = {"params": params, **(statistics or {})}, self._linen_options(key)
            outputs, changed = self._apply(
                variables, observation, rngs=rngs, mutable=changing, **options
            )
            return outputs, dict(changed) if changing else statistics
        options = _taken_by(self._apply, train=key is not None, key=key)
        if self._has_state:
            return self._apply(params, statistics, observation, **options)
        return self._apply(params, observation, **options), None

    def weights_from(self, arrays: Arrays, observation: Any) -> Weights:
        """Stored arrays in this network's own pytree and dtypes, once their shapes are checked."""
        leaves, structure = jax.tree.flatten(observation)
        one = tuple(jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in leaves)
        like = _weight_types(self, structure, one)
        wanted = like.by_path()
        for path in sorted(wanted.keys() | arrays.keys()):
            ours, theirs = (list(x[path].shape) if path in x else "none" for x in (wanted, arrays))
            if ours != theirs:
                raise ValueError(
                    f"the weights are for another network or game: for {path} they have"
                    f" {theirs}, and this network needs {ours}"
                )
        typed = [jnp.asarray(arrays[path], x.dtype) for path, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), typed)

    def evaluator(self, arrays: Arrays) -> Evaluator:
        """An evaluator that is a pytree of these weights."""
        return jax.tree_util.Partial(Evaluate(self), arrays)


@functools.lru_cache(maxsize=16)
def _weight_types(network: Network, structure: Any, leaves: tuple[Any, ...]) -> Weights:
    observation = structure.unflatten(leaves)
    return jax.eval_shape(lambda x: network.init(jax.random.key(0), x), observation)


def value_shape(game: Game, network: Network) -> tuple[int, ...]:
    """Checks the outputs, and gives the shape of one position's value: `()` for the mover's."""
    rows, players = 5, game.num_players

    def outputs(key: jax.Array) -> Any:
        states = jax.vmap(game.init)(jax.random.split(key, rows))
        observation = jax.vmap(game.observe)(states)
        return network.apply(network.init(key, observation), observation)[0]

    found = jax.eval_shape(outputs, jax.random.key(0))
    if not isinstance(found, tuple | list) or len(found) < 2:
        raise ValueError(f"a network returns (logits, value), not {type(found).__name__}")
    logits, value = (np.shape(x) for x in found[:2])
    if logits != (rows, game.num_actions):
        raise ValueError(
            f"the network's logits must have shape [L, A] = {(rows, game.num_actions)},"
            f" but have shape {logits}"
        )
    allowed: dict[tuple[int, ...], tuple[int, ...]] = {}
    if players <= 2:
        allowed = {(rows,): (), (rows, 1): ()} if network.values_by_seat else {(rows,): ()}
    if players >= 2:
        allowed[rows, players] = (players,)
    if value not in allowed:
        wanted = {1: "[L]", 2: "[L] or [L, 2]"}.get(players, f"[L, {players}]")
        raise ValueError(
            f"the network's value must have shape {wanted}, but has shape {value} where L is {rows}"
        )
    return allowed[value]


def rotate(values: Float[Array, "L P"], steps: Int[Array, "L"]) -> Float[Array, "L P"]:
    """Rolls each row: by the mover's id from seats to player ids, and by its negative back."""
    players = values.shape[1]
    sources = (jnp.arange(players, dtype=jnp.int32)[None] - steps[:, None]) % players
    return jnp.take_along_axis(values, sources, 1, mode="clip")


@dataclasses.dataclass(frozen=True)
class Evaluate:
    """`(arrays, leaves) -> (logits, value)`. Any further outputs are for the loss alone."""

    network: Network

    def __call__(self, arrays: Arrays, leaves: Leaves) -> tuple[Array, Array]:
        weights = self.network.weights_from(arrays, leaves.observation)
        logits, value, *_ = self.network.apply(weights, leaves.observation)[0]
        if leaves.action_id.shape != logits.shape:  # Truncated by prefix: logits go by row.
            logits = jnp.take_along_axis(logits, jnp.maximum(leaves.action_id, 0), 1, mode="clip")
        if self.network.values_by_seat and value.ndim == 2:
            value = value[:, 0] if value.shape[1] == 1 else rotate(value, leaves.to_play)
        return logits, value
