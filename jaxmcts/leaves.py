"""What an evaluator is given, and how its answer is checked and turned into priors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array, Bool, Float, Int, Key
from jaxmcts.tree import NO_EDGE, NON_FINITE
from jaxmcts.xla.reductions import reduce_one


class Leaves(NamedTuple):
    """Positions to evaluate. Padding rows hold valid positions too.

    `K` is `max_actions` under `truncate="prefix"`. Otherwise it is `A`, and row `a` is action `a`.
    """

    state: Any
    """The game's states."""
    observation: Any
    """What each mover sees."""
    to_play: Int[Array, "L"]
    """The movers."""
    action_id: Int[Array, "L K"]
    """Each row's action, ascending. Truncated lists are padded with -1."""
    action_mask: Bool[Array, "L K"]
    """Which rows hold a legal action."""
    legal_action_count: Int[Array, "L"]
    """How many rows do."""
    total_legal_action_count: Int[Array, "L"]
    """How many actions are legal, before truncation."""
    action_truncated: Bool[Array, "L"]
    """Whether a legal action was cut from the rows."""
    action_features: Any
    """The game's features of each row's action, zero on rows that are not legal; or None."""
    key: Key[Array, "L"]
    """A random key for each leaf."""


Evaluator = Callable[[Leaves], tuple[Float[Array, "L K"], Float[Array, "L *P"]]]
"""`evaluate(leaves) -> (logits, value)`: unmasked logits, and the return still to come."""

_LARGEST = float(np.finfo(np.float32).max) / 2


def check_shape(name: str, array: Any, expected: tuple[int, ...], meaning: str) -> Array:
    """`array` as float32, after making sure of its shape."""
    if np.shape(array) != expected:
        raise ValueError(
            f"{name} must have shape {meaning} = {expected}, but has shape {np.shape(array)}"
        )
    return jnp.asarray(array).astype(jnp.float32)


def masked_prior(logits: Float[Array, "L K"], mask: Bool[Array, "L K"]) -> Float[Array, "L K"]:
    """The softmax over legal rows, with `NO_EDGE` elsewhere.

    NaN counts as -inf, and equal infinities share alike.
    """
    logits = jnp.where(mask & (logits > -_LARGEST), jnp.minimum(logits, _LARGEST), -_LARGEST)
    weights = jnp.where(mask, jnp.exp(logits - reduce_one("max", logits)), 0)
    return jnp.where(mask, weights / jnp.maximum(weights.sum(-1, keepdims=True), 1), NO_EDGE)


def finite_value(
    value: Float[Array, "L V"], logits: Float[Array, "L K"], mask: Bool[Array, "L K"]
) -> tuple[Float[Array, "L V"], Int[Array, "L"]]:
    """The value with 0 for NaN and infinity, and a flag for that or a legal NaN or +inf logit."""
    finite = jnp.isfinite(value)
    sound = finite.all(-1) & ((logits < jnp.inf) | ~mask).all(-1)
    return jnp.where(finite, value, 0), jnp.where(sound, np.int32(0), np.int32(NON_FINITE))
