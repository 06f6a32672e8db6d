"""Turns a network's raw outputs into priors and finite values."""

import jax.numpy as jnp
import numpy as np

from jaxmcts.arrays import masked_softmax
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import NO_EDGE, NON_FINITE
from jaxmcts.xla.reductions import with_joint_reductions


def masked_prior(logits: Float[Array, "L K"], mask: Bool[Array, "L K"]) -> Float[Array, "L K"]:
    """The softmax over legal rows, with `NO_EDGE` elsewhere."""
    return jnp.where(mask, with_joint_reductions(masked_softmax)(logits, mask), NO_EDGE)


def finite_value(
    value: Float[Array, "L V"], logits: Float[Array, "L K"], mask: Bool[Array, "L K"]
) -> tuple[Float[Array, "L V"], Int[Array, "L"]]:
    """The value with 0 for NaN and infinity, and a flag for that or a legal NaN or +inf logit."""
    finite = jnp.isfinite(value)
    sound = finite.all(-1) & ((logits < jnp.inf) | ~mask).all(-1)
    return jnp.where(finite, value, 0), jnp.where(sound, np.int32(0), np.int32(NON_FINITE))
