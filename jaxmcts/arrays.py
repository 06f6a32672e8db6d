"""Small array operations that every layer uses."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array, Bool, Float


def where_rows(condition: Bool[Array, "*rows"] | bool, chosen: Any, other: Any) -> Any:
    """`jnp.where` over pytrees, for a condition that has the arrays' leading axes."""
    if isinstance(condition, bool):
        return chosen if condition else other

    def one(a: Array, b: Array) -> Array:
        trailing = range(np.ndim(condition), max(np.ndim(a), np.ndim(b)))
        return jnp.where(jnp.expand_dims(condition, trailing), a, b)

    return jax.tree.map(one, chosen, other)


def normalized(weights: Float[Array, "... K"]) -> Float[Array, "... K"]:
    """Non-negative weights over their sum, or zeros."""
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1)


def masked_softmax(
    logits: Float[Array, "... K"], mask: Bool[Array, "... K"]
) -> Float[Array, "... K"]:
    """The softmax over the entries in `mask`, and 0 elsewhere.

    NaN counts as -inf, and equal infinities share alike.
    """
    largest = float(np.finfo(np.float32).max) / 2
    logits = jnp.where(mask & (logits > -largest), jnp.minimum(logits, largest), -largest)
    weights = jnp.where(mask, jnp.exp(logits - logits.max(-1, keepdims=True)), 0)
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1)


def weighted_mean(weights: Float[Array, "K"], rows: Float[Array, "K V"]) -> Float[Array, "V"]:
    """The mean of rows under non-negative weights, or zeros."""
    columns = (rows[:, i] for i in range(rows.shape[1]))
    sums = jnp.concatenate([(weights * column).sum(keepdims=True) for column in columns])
    return sums / jnp.maximum(weights.sum(), 1e-30)


def at_least_rounding(
    spread: Float[Array, "..."], value: Float[Array, "..."]
) -> Float[Array, "..."]:
    """A spread of returns, raised so that rounding errors near `value` are small beside it."""
    return jnp.maximum(spread, jnp.maximum(2.0**-20 * abs(value), 2.0**-100))
