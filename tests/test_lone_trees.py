"""With one tree, XLA rewrites gathers and loops in ways that can copy whole tables."""

import jax
import jax.numpy as jnp
import pytest
from programs import whole_table_copies

import jaxmcts
import jaxmcts.muzero

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
NODES = 77


class History:
    """A state is the moves so far, so a new one is made of slices of the old."""

    num_actions, num_players = 3, 1

    def __init__(self, length):
        self.init = lambda key: jnp.zeros(length, jnp.int32)

    def step(self, state, action):
        return jnp.concatenate([action[None], state[:-1]])

    def to_play(self, state):
        return jnp.int32(0)

    def legal_actions(self, state):
        return jnp.arange(3) != state[0]

    def is_terminal(self, state):
        return state[9] > 0

    def rewards(self, state):
        return jnp.float32(state[:1])

    def observe(self, state):
        return jnp.float32(state)


def evaluate(leaves):
    return leaves.observation[:, :3], jnp.sin(leaves.observation).sum(-1)


def by_puct(game, root, key):
    return jaxmcts.puct(game, evaluate, root, key, num_simulations=NODES).policy


def by_pool(game, root, key):
    def step(pool, _):
        pool, chosen = jaxmcts.pool.select_leaves(pool)
        return jaxmcts.pool.expand_and_backup(pool, chosen.leaf_id, *evaluate(chosen.leaves))

    pool = jaxmcts.pool.init(game, root, key, capacity=NODES)
    return jaxmcts.pool.root_policy(jax.lax.scan(step, pool, length=NODES)[0]).policy


@pytest.mark.parametrize(("search", "length"), [(by_puct, 20), (by_puct, 3000), (by_pool, 20)])
def test_one_tree_copies_no_table(search, length):
    game, key = History(length), jax.random.key(0)
    program = jax.jit(search, static_argnums=0).lower(game, game.init(key), key).compile()
    assert not whole_table_copies(program.as_text(), f"1,{NODES}")


def test_vmap_over_pools_of_one_tree_copies_no_table():
    game, keys = History(20), jax.random.split(jax.random.key(0), 5)
    search = jax.vmap(lambda key: by_pool(game, game.init(key), key))
    program = jax.jit(search).lower(keys).compile()
    assert not whole_table_copies(program.as_text(), f"5,1,{NODES}|5,{NODES}")
