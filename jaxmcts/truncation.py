"""Cuts a wide legality mask down to a short list of action ids."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.shapes import Array, Bool, Float, Int


class Truncation(NamedTuple):
    """The actions that `truncate_actions` kept. `K` is `max_actions`."""

    action_id: Int[Array, "... K"]  # Ascending, then padded with -1.
    action_mask: Bool[Array, "... K"]  # False on the padding.
    total_legal_action_count: Int[Array, "..."]  # Before the cut.
    action_truncated: Bool[Array, "..."]  # Whether a legal action was cut.


def truncate_actions(
    mask: Bool[Array, "... A"],
    max_actions: int,
    *,
    logits: Float[Array, "... A"] | None = None,
    keep: int | Int[Array, "..."] | None = None,
) -> Truncation:
    """Lists at most `max_actions` legal action ids of each row of `mask`."""
    if operator.index(max_actions) < 1:
        raise ValueError(f"max_actions must be at least 1, got {max_actions}")
    kept = jnp.asarray(-1 if keep is None else keep, jnp.int32)
    return _pure(mask, jnp.broadcast_to(kept, mask.shape[:-1]), logits, max_actions)


@functools.partial(jax.jit, static_argnums=3)
def _pure(mask: Array, keep: Array, logits: Array | None, max_actions: int) -> Truncation:
    width = mask.shape[-1]
    ids = lax.broadcasted_iota(jnp.int32, mask.shape, mask.ndim - 1)
    score = jnp.zeros(mask.shape, jnp.float32) if logits is None else logits.astype(jnp.float32)
    score = jnp.clip(jnp.nan_to_num(lax.stop_gradient(score), nan=-jnp.inf), max=3e38)
    score = jnp.where(mask, jnp.where(ids == keep[..., None], jnp.inf, score), -jnp.inf)
    best, chosen = lax.top_k(score, min(max_actions, width))
    chosen = jnp.sort(jnp.where(best > -jnp.inf, chosen, width))
    padding = [(0, 0)] * keep.ndim + [(0, max(max_actions - width, 0))]
    chosen = jnp.pad(jnp.where(chosen < width, chosen, -1), padding, constant_values=-1)
    total = mask.sum(-1, dtype=jnp.int32)
    return Truncation(chosen, chosen >= 0, total, total > max_actions)
