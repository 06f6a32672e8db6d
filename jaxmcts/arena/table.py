"""Games in progress on the device, and the referee that plays their moves and their dice."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch
from jaxmcts.game import Game, State
from jaxmcts.hashing import seeds_of
from jaxmcts.models.game import GameModel, conform
from jaxmcts.shapes import Array, Bool, Float, Int, Key
from jaxmcts.tree import CHANCE, TERMINAL, has
from jaxmcts.xla.transforms import loop

WAIT, RANDOM = -1, -2
"""Stand-ins for an action: leave the position as it is, or draw a legal move."""


class Table(NamedTuple):
    """`G` games in progress, none of them at a chance state."""

    state: State
    key: Key[Array, "G"]
    payoff: Float[Array, "G P"]
    """The rewards so far, summed without discount."""
    mover: Int[Array, "G"]
    """-1 once the game is over."""


def _fold(keys: Key[Array, "G"], number: int) -> Key[Array, "G"]:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


@functools.partial(jax.jit, static_argnums=0)
def referee(game: Game, table: Table, actions: Int[Array, "G"], may_end: bool = True) -> Table:
    """Plays an action, `WAIT` or `RANDOM` in each game, and then draws chance's outcomes.

    Unless `may_end`, a move that would end its game is taken back.
    """
    model = GameModel(game)

    def play(table: Table, actions: Int[Array, "G"]) -> tuple[Table, Bool[Array, "G"]]:
        node, moved = model.step(table.state, actions), actions >= 0
        rewards = jnp.asarray(jax.vmap(game.rewards)(node.state), jnp.float32)
        key = jax.lax.select(moved, _fold(table.key, 0), table.key)
        payoff = where_rows(moved, table.payoff + rewards, table.payoff)
        mover = jnp.where(has(node.flags, TERMINAL), -1, node.player)
        return Table(node.state, key, payoff, mover), has(node.flags, CHANCE)

    def draw(table: Table, at_chance: Array) -> Int[Array, "G"]:
        flags = at_chance.astype(jnp.int32) * CHANCE
        return model.random_action(table.state, flags, seeds_of(_fold(table.key, 1)))

    def roll(carry: tuple[Table, Array]) -> tuple[Table, Array]:
        table, chance = carry
        return play(table, jnp.where(chance, draw(table, chance), WAIT))

    drawn = draw(table, jnp.zeros_like(table.mover))
    actions = jnp.where(table.mover < 0, WAIT, jnp.where(actions == RANDOM, drawn, actions))
    carry = play(table, actions)
    after, _ = loop(lambda c: c[1].any(), roll, carry) if model.extras.is_chance else carry
    stands = (after.mover >= 0) | may_end
    now, before = ((x.state, x.payoff, x.mover) for x in (after, table))
    state, payoff, mover = where_rows(stands, now, before)
    return Table(state, after.key, payoff, mover)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def deal(game: Game, groups: int, copies: int, key: Array, openings: State | None) -> Table:
    """`copies` equal games for each opening. They share their luck while their moves agree."""
    keys, model = Batch((groups,)).keys(key), GameModel(game)
    states = jax.vmap(game.init)(_fold(keys, 2)) if openings is None else openings
    payoff, mover = jnp.zeros((groups, game.num_players), jnp.float32), jnp.zeros(groups, jnp.int32)
    table = Table(conform(states, model.state_type, "openings"), keys, payoff, mover)
    rows = np.arange(groups * copies) // copies
    # Naming the dtype drops a Python number's weak type, which would compile `referee` twice.
    return jax.tree.map(lambda x: jnp.asarray(x[rows], x.dtype), table)


@jax.jit
def positions(table: Table, rows: Int[Array, "T"]) -> tuple[State, Key[Array, "T"]]:
    """These games' states, and a key to search each with."""
    return jax.tree.map(lambda x: x[rows], table.state), _fold(table.key[rows], 3)
