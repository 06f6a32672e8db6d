"""The replay buffer: a ring of recent moves on the device, drawn from under random symmetries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.game import State
from jaxmcts.models.game import GameModel
from jaxmcts.shapes import Array, Bool, Float, Int, Key


class Examples(NamedTuple):
    """Positions with their targets, for `M` moves of `G` games.

    They hold states, which are many times smaller than observations.
    """

    state: State
    action_id: Int[Array, "M G K"] | None
    """The actions that `policy` weighs, or None if it is by action id."""
    policy: Float[Array, "M G K"]
    value: Float[Array, "M G V"]
    """By seat, the mover's first."""


class Minibatch(NamedTuple):
    """What one optimiser step learns from: `L` positions, each under a random symmetry."""

    observation: Any
    """The network's input."""
    legal: Bool[Array, "L A"]
    """Which actions are legal."""
    policy: Float[Array, "L A"]
    """The search's policy."""
    value: Float[Array, "L *V"]
    """The value targets, in the shape and the order of the network's values."""
    state: State
    """The positions, before their symmetry, for targets of your own."""
    symmetry: Int[Array, "L"]
    """The index with which `game.symmetry` turned each one."""
    value_scale: float = 1.0
    """The typical size of a return."""


def empty(model: GameModel, games: State, slots: int, num_values: int = 1) -> Examples:
    """A ring with room for `slots` moves of each of these games."""
    states = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape), x.dtype), games)
    shape = jax.tree.leaves(states)[0].shape[:2]
    policy = jnp.zeros((*shape, model.kept_actions), jnp.float32)
    value = jnp.zeros((*shape, num_values), jnp.float32)
    return Examples(states, policy.astype(jnp.int32) if model.compact else None, policy, value)


def write(ring: Examples, examples: Examples, written: Int[Array, ""]) -> Examples:
    """Stores moves after the `written` earlier ones. Their number must divide the ring's."""
    slot = written % len(ring.value)
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_slice_in_dim(x, new, slot, 0), ring, examples
    )


def sample(
    model: GameModel,
    ring: Examples,
    written: Int[Array, ""],
    window: Int[Array, ""],
    key: Key[Array, ""],
    size: int,
) -> Minibatch:
    """Draws from the last `window` of the `written` moves of every game. Values are by seat."""
    slots, games = ring.value.shape[:2]
    reach = jnp.minimum(jnp.minimum(window, written), slots)
    limits = jnp.stack([reach, jnp.int32(games), jnp.int32(model.extras.num_symmetries)])
    bits = jax.random.bits(key, (3, size), jnp.uint32)
    age, game, image = (bits % limits[:, None].astype(jnp.uint32)).astype(jnp.int32)
    drawn = jax.tree.map(lambda x: x[(written - 1 - age) % slots, game], ring)

    policy = drawn.policy
    if drawn.action_id is not None:
        rows = jnp.arange(size, dtype=jnp.int32)[:, None]
        spread = jnp.zeros_like(policy, shape=(size, model.game.num_actions))
        policy = spread.at[rows, drawn.action_id].add(policy)
    observation = jax.vmap(model.game.observe)(drawn.state)
    policy = jnp.where(model.legal_actions(drawn.state), policy, -1)
    if model.extras.symmetry:
        observation, policy = jax.vmap(model.extras.symmetry)(observation, policy, image)
    return Minibatch(
        observation, policy >= 0, jnp.maximum(policy, 0), drawn.value, drawn.state, image
    )
