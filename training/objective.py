"""The default loss and optimiser."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxmcts.shapes import Array, Float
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
