"""Merges the searches of several worlds into one result for their view."""

import jax
import jax.numpy as jnp

from jaxmcts.arrays import normalized, where_rows
from jaxmcts.result import SearchResult, Status, draw_edge
from jaxmcts.shapes import Array, Bool, Float, Key

_NO_MOVE = int(Status.TERMINAL_ROOT | Status.CHANCE_ROOT)


def _clearly_worse(
    roots: SearchResult, proven: Bool[Array, "T W A"], weight: Float[Array, "T W"]
) -> Bool[Array, "T A"]:
    """The moves whose mean return over the worlds is three standard errors below another's.

    A mean of policies is a vote, which a move that is a little better in most worlds would win
    against one that avoids ruin in a few.
    """
    visits, weight = roots.visit_count.astype(jnp.float32), weight[..., None]
    misses = jnp.where(visits > 0, roots.q_value - roots.value[..., None], 0)
    variance = (misses**2).sum(-1, keepdims=True) / jnp.maximum(
        (visits > 0).sum(-1, "float32", keepdims=True), 1
    )
    noise = jnp.where(proven, 0, variance / jnp.maximum(visits, 1))
    mean, margin = (weight * roots.q_value).sum(1), 3 * jnp.sqrt((weight**2 * noise).sum(1))
    is_known = ((visits > 0) | (weight == 0)).all(1)
    assured = jnp.where(is_known, mean - margin, -jnp.inf).max(-1, keepdims=True)
    return is_known & (mean + margin < assured - 1e-5 * abs(assured))


def merge_worlds(
    roots: SearchResult,
    proven: Bool[Array, "T W A"],
    sound: Bool[Array, "T W"],
    temperature: Float[Array, "T"] | None,
    keys: Key[Array, "T"],
) -> SearchResult:
    """One result a view, from results with the leading axes `T W`."""
    counted = sound | ~sound.any(1, keepdims=True)
    weight = normalized(counted.astype(jnp.float32))
    policy = normalized((weight[..., None] * roots.policy).sum(1))
    visits = jnp.where(counted[..., None], roots.visit_count, 0)
    total = visits.sum(1, dtype=jnp.int32)
    returns = (visits.astype(jnp.float32) * roots.q_value).sum(1)
    choices = jax.nn.one_hot(roots.action, policy.shape[-1], dtype=jnp.float32)
    votes = (weight[..., None] * choices).sum(1)
    moves = (votes > 0).any(-1)
    status = jnp.bitwise_or.reduce(jnp.where(counted, roots.status, 0), axis=1)
    rejected = (~sound.all(1)).astype(jnp.int32) * int(Status.INCONSISTENT_WORLD)
    is_worse = _clearly_worse(roots, proven, weight)
    chances = jnp.where(is_worse, 0, policy)
    chances = where_rows(chances.any(-1), chances, ((total > 0) & ~is_worse).astype(jnp.float32))
    best = draw_edge(chances, votes, None, keys)
    return roots._replace(
        action=jnp.where(moves, draw_edge(policy, votes, temperature, keys, best), -1),
        policy=policy,
        value=(weight * roots.value).sum(1),
        q_value=returns / jnp.maximum(total, 1).astype(jnp.float32),
        visit_count=total,
        status=jnp.where(moves, status & ~_NO_MOVE, status) | rejected,
    )
