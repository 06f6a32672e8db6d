"""What training minimises, and the default optimiser."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxmcts.game import Game
from jaxmcts.shapes import Array, Float
from jaxmcts.training.adapter import Network, Weights, rotate
from jaxmcts.training.replay import Minibatch

Loss = Callable[[Any, Minibatch], Any]
"""`loss(outputs, batch) ->` a scalar, or a scalar and a dict of scalars for the metrics."""

_VALUE_WEIGHT = 2.0


def alphazero_loss(
    outputs: Any, batch: Minibatch
) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
    """AlphaZero's loss, and its two parts by name.

    `policy_loss` is the cross-entropy to the search's policy, with a softmax over the legal
    actions. `value_loss` is twice the squared error, in units of `value_scale`.

    Args:
        outputs: What the network returned: `(logits, value)`, and anything after those.
        batch: The positions and their targets.
    """
    logits, value = (jnp.asarray(x, jnp.float32) for x in outputs[:2])
    log_prior = jax.nn.log_softmax(jnp.where(batch.legal, logits, -1e9))
    policy_loss = -(batch.policy * log_prior).sum(1).mean()
    value_loss = _VALUE_WEIGHT * (((value - batch.value) / batch.value_scale) ** 2).mean()
    return policy_loss + value_loss, {"policy_loss": policy_loss, "value_loss": value_loss}


def default_optimizer(weight_decay: float) -> optax.GradientTransformation:
    """Muon for the kernels of hidden layers and Adam for the rest, at a learning rate of 1."""

    def axes(path: Any, array: Array) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/").lower()
        if (
            array.ndim < 2
            or 1 in array.shape[-2:]
            or any(x in name for x in ("head", "bias", "embed"))
        ):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

    return optax.contrib.muon(
        1.0,
        ns_steps=4,
        beta=0.9,
        weight_decay=weight_decay,
        adam_b2=0.99,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
        consistent_rms=0.2,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A network's loss on a minibatch.

    Attributes:
        game: The rules.
        network: The one that learns.
        loss: The default or a user's.
        value_scale: The typical size of a return.
        rows_at_once: For a CPU, where a few rows at a time stay in a core's cache. That halves the
            work of a small network, and is done only where it cannot change the gradient.
    """

    game: Game
    network: Network
    loss: Loss
    value_scale: float
    rows_at_once: int | None

    def _with_targets_like(self, value: Array, batch: Minibatch) -> Minibatch:
        """The batch with its value targets in the shape and the order of the network's values."""
        targets = batch.value
        if value.ndim == 1:
            targets = targets[:, 0]
        elif value.shape != targets.shape:  # Both players' values, in a zero-sum game.
            targets = jnp.concatenate([targets, -targets], 1)
        if value.ndim == 2 and not self.network.values_by_seat:
            targets = rotate(targets, jax.vmap(self.game.to_play)(batch.state).astype(jnp.int32))
        return batch._replace(value=targets, value_scale=self.value_scale)

    def __call__(
        self, params: Any, statistics: Any, batch: Minibatch, key: Array
    ) -> tuple[Array, tuple[dict[str, Array], Any]]:
        """The loss, with the metrics and the new statistics."""
        outputs, statistics = self.network.apply(
            Weights(params, statistics), batch.observation, key
        )
        batch = self._with_targets_like(outputs[1], batch)
        answer = self.loss(outputs, batch)
        loss, more = answer if isinstance(answer, tuple) else (answer, {})
        if not isinstance(more, dict) or any(np.shape(x) for x in (loss, *more.values())):
            raise ValueError("a loss returns a scalar, or a scalar and a dict of scalars")
        metrics = alphazero_loss(outputs, batch)[1] | more | {"loss": loss}
        return loss, (jax.tree.map(jnp.float32, metrics), statistics)

    def gradient(
        self, params: Any, statistics: Any, batch: Minibatch, key: Array
    ) -> tuple[Any, tuple[dict[str, Array], Any]]:
        """The loss's gradient, with the metrics and the new statistics."""
        gradient = functools.partial(jax.grad(self, has_aux=True), params, statistics)
        parts, rest = divmod(len(batch.policy), self.rows_at_once or len(batch.policy))
        rows_are_apart = statistics is None and self.loss is alphazero_loss
        if not (rows_are_apart and parts > 1 and not rest):
            return gradient(batch, key)

        def add(total: Any, part: tuple[Minibatch, Array]) -> tuple[Any, Any]:
            grads, report = gradient(*part)
            return jax.tree.map(lambda x, y: x + y / parts, total, grads), report

        batch = batch._replace(value_scale=None)  # type: ignore[arg-type]
        batches = jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), batch)
        zeros = jax.tree.map(jnp.zeros_like, params)
        grads, reports = lax.scan(add, zeros, (batches, jax.random.split(key, parts)))
        return grads, jax.tree.map(jnp.mean, reports)
