"""What XLA makes of the searches on a CPU, where small changes to a loop have large costs."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from programs import dispatches, whole_table_copies, whole_table_operations

import jaxmcts
import jaxmcts.muzero
from jaxmcts.games import ConnectFour
from jaxmcts.xla.encodings import Bits, decoded

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
NODES = 77


class History:
    """A state is the moves so far, so a new one is made of slices of the old."""

    num_actions, num_players = 3, 1

    def __init__(self, length, dtype=jnp.int32):
        self.init = lambda key: jnp.zeros(length, dtype)

    def step(self, state, action):
        return jnp.concatenate([action[None].astype(state.dtype), state[:-1]])

    def to_play(self, state):
        return jnp.int32(0)

    def legal_actions(self, state):
        return jnp.arange(3) != jnp.int32(state[0])

    def is_terminal(self, state):
        return jnp.int32(state[9]) > 0

    def rewards(self, state):
        return jnp.float32(state[:1])

    def observe(self, state):
        return jnp.float32(state)


def evaluate(leaves):
    return leaves.observation[:, :3], jnp.sin(leaves.observation).sum(-1)


def by_puct(game, root, key):
    return jaxmcts.puct(game, evaluate, root, key, num_simulations=NODES).policy


def by_rmcts(game, root, key):
    return jaxmcts.rmcts(game, evaluate, root, key, num_simulations=NODES).policy


def by_pool(game, root, key, evaluate=evaluate, rounds=NODES, **options):
    def step(pool, _):
        pool, chosen = jaxmcts.pool.select_leaves(pool)
        return jaxmcts.pool.expand_and_backup(pool, chosen.leaf_id, *evaluate(chosen.leaves))

    pool = jaxmcts.pool.init(game, root, key, **{"capacity": NODES} | options)
    return jaxmcts.pool.root_policy(jax.lax.scan(step, pool, length=rounds)[0]).policy


def compiled(search, game):
    key = jax.random.key(0)
    program = jax.jit(search, static_argnums=0).lower(game, game.init(key), key).compile()
    return program.as_text(), program(game.init(key), key)


@pytest.mark.parametrize(("search", "length"), [(by_puct, 20), (by_puct, 3000), (by_pool, 20)])
def test_one_tree_copies_no_table(search, length):
    """With one tree, XLA rewrites gathers and loops in ways that can copy whole tables."""
    assert not whole_table_copies(compiled(search, History(length))[0], f"1,{NODES}|{NODES}")


def test_vmap_over_pools_of_one_tree_copies_no_table():
    game, keys = History(20), jax.random.split(jax.random.key(0), 5)
    search = jax.vmap(lambda key: by_pool(game, game.init(key), key))
    program = jax.jit(search).lower(keys).compile()
    assert not whole_table_copies(program.as_text(), f"5,1,{NODES}|5,{NODES}|{5 * NODES}")


@pytest.mark.parametrize(
    ("search", "dtype"),
    [
        (by_puct, "bfloat16"),
        (by_puct, "int4"),
        (by_rmcts, "float8_e4m3fn"),
        (by_pool, "float8_e5m2"),
    ],
)
def test_a_narrow_state_is_never_converted_whole(search, dtype):
    text, policy = compiled(search, History(20, dtype))
    assert set(whole_table_operations(text, f"{NODES},20")) <= {"dynamic-update-slice", "scatter"}
    assert_array_equal(policy, compiled(search, History(20))[1])


@pytest.mark.parametrize(
    "dtype", "bfloat16 float16 float8_e4m3fn float8_e5m2 float4_e2m1fn int4 uint4 int2".split()
)
def test_every_value_of_a_narrow_type_is_stored_as_it_is(dtype):
    values = np.arange(2 ** jax.dtypes.itemsize_bits(dtype), dtype=f"u{jnp.dtype(dtype).itemsize}")
    values = values.view(jnp.dtype(dtype))
    stored = Bits.of(jnp.asarray(values))
    assert re.fullmatch("uint(8|16)", stored.stored.dtype.name)
    assert_array_equal(np.float32(decoded(stored)), np.float32(values))


def by_rounds(game, evaluate, roots, key, num_simulations):
    return jaxmcts.rmcts(game, evaluate, roots, key, num_simulations=num_simulations, rounds=8)


def by_leaves(game, evaluate, roots, key, num_simulations):
    return jaxmcts.puct(
        game, evaluate, roots, key, num_simulations=num_simulations, leaves_per_call=2
    )


def by_pools(game, evaluate, roots, key, num_simulations):
    return by_pool(game, roots, key, evaluate, num_simulations, capacity=num_simulations)


@pytest.mark.parametrize(
    "search", [jaxmcts.puct, jaxmcts.gumbel, jaxmcts.rmcts, by_rounds, by_leaves, by_pools]
)
def test_loops_over_large_tables_stay_in_one_kernel(search, tmp_path):
    """Otherwise each node of each path would cost the runtime several dispatches."""
    game, trees, budget = ConnectFour(), 2048, 32
    keys = jax.random.split(jax.random.key(0), trees)

    @jax.jit
    def run(roots, keys):
        return search(game, jaxmcts.uniform_evaluator(game), roots, keys, num_simulations=budget)

    assert 0 < dispatches(run, (jax.vmap(game.init)(keys), keys), tmp_path) < trees * budget / 4
