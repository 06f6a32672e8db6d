"""The pure functions: their flags, and how they compose with JAX's transforms."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal
from pooling import assert_same, compilations, random_toy

import jaxmcts
from jaxmcts import pool as pools
from jaxmcts.games import ConnectFour, Pig
from jaxmcts.platforms import Platform, tracing_for
from jaxmcts.pool import Fault

KEY = functools.partial(jax.random.key, 0)


def started():
    """A pool with every root evaluated, and its next selection."""
    game = ConnectFour()
    options = dict(capacity=6, num_trees=2, max_pending_leaves_per_tree=3)
    pool, first = pools.select_leaves(pools.init(game, game.init(None), KEY(), **options))
    pool, faults = pools.expand_and_backup(pool, first.leaf_id, jnp.zeros((6, 7)), jnp.zeros(6))
    assert_array_equal(first.tree_id, [0, 1, -1, -1, -1, -1])
    assert not faults.any()
    return first, *pools.select_leaves(pool)


def test_bad_rows_are_ignored_and_flagged():
    first, pool, chosen = started()
    ids = np.array(chosen.leaf_id)[[0, 0, 1, 2, 3, 4]]
    ids[2] = first.leaf_id[0]
    logits, values = np.zeros((6, 7), "f"), np.float32([1, 2, 3, np.nan, 4, 5])
    logits[5, 0] = np.nan
    after, faults = pools.expand_and_backup(pool, ids, logits, values)
    expected = [0, Fault.REPEATED, Fault.NOT_PENDING, Fault.NON_FINITE, 0, Fault.NON_FINITE]
    assert_array_equal(faults, expected)
    assert_array_equal(pools.root_policy(after).root_value, [-0.5, -2])
    assert_array_equal(pools.search_stats(after).pending_count, 2)
    with pytest.raises(ValueError, match=r"\[L\] = \(6,\)"):
        pools.expand_and_backup(pool, ids, logits, values[:, None])
    with pytest.raises(ValueError, match=r"uint32 \[L, 2\]"):
        pools.cancel_leaves(pool, ids[:, 0])


def test_a_full_tree_is_flagged_and_an_illegal_action_stays():
    _, pool, chosen = started()
    pool, _ = pools.expand_and_backup(pool, chosen.leaf_id, jnp.zeros((6, 7)), jnp.zeros(6))
    pool, chosen = pools.select_leaves(pool)
    assert chosen.live.sum() == 4 and pools.search_stats(pool).tree_full.all()
    assert not pools.search_stats(pools.resize(pool, 7)).tree_full.any()
    with pytest.raises(ValueError, match="6 nodes"):
        pools.resize(pool, 5)
    with pytest.raises(ValueError, match="pending"):
        pools.configure_search(pool, 2)
    assert not jax.jit(pools.configure_search)(pool).pending_count.any()
    pool, illegal = pools.advance(pool, jnp.array([9, 0]))
    assert_array_equal(illegal, [True, False])
    assert_array_equal(pools.root_policy(pool).root_visit_count, [4, 1])


def test_ids_carry_into_their_high_word():
    pool = pools.abort_search(started()[1]).replace(last_id=jnp.uint32([2**32 - 9, 0]))
    ids = []
    for _ in range(3):
        pool, chosen = pools.select_leaves(pool)
        pool = pools.cancel_leaves(pool, chosen.leaf_id)
        ids += np.array(chosen.leaf_id).view(np.uint64).ravel().tolist()
    assert len(ids) == 18 and ids == sorted(set(ids)) and ids[0] < 2**32 < ids[-1]


def search(game, evaluate, roots, key, rounds=12, pending=3, max_leaves=None, move=True):
    pool = pools.init(game, roots, key, capacity=40, max_pending_leaves_per_tree=pending)

    def step(pool, _):
        pool, chosen = pools.select_leaves(pool, max_leaves)
        assert max_leaves is None or chosen.live.shape == (max_leaves,)
        return pools.expand_and_backup(pool, chosen.leaf_id, *evaluate(chosen.leaves))[0], None

    pool = jax.lax.scan(step, pool, length=rounds)[0]
    if move:
        pool = pools.advance(pool, pools.root_policy(pool, 0).policy.argmax(1))[0]
    return pools.root_policy(pool)


def test_an_evaluator_that_samples_gets_the_keys_of_puct():
    game = Pig()
    roots, evaluate = jax.vmap(game.init)(np.zeros(4)), jaxmcts.rollout_evaluator(game)
    raw = jax.random.split(jax.random.PRNGKey(3), 4)
    root = jax.jit(lambda: search(game, evaluate, roots, raw, 40, 1, move=False))()
    expected = jaxmcts.puct(game, evaluate, roots, raw, num_simulations=40)
    assert_array_equal(root.visit_count, expected.visit_count)
    assert_allclose(root.root_value, expected.value, atol=1e-6)
    assert np.ptp(root.root_value) > 0


def toy_search(roots, keys, scale=1.0, game=None, num_outcomes=0, **options):
    toy = random_toy(num_outcomes=num_outcomes)

    def evaluate(leaves):
        logits, value = toy.toy.evaluate(leaves)
        return logits, value * scale

    return search(game or toy.game, evaluate, roots, keys, **options)


def arguments():
    return random_toy(num_outcomes=0).roots, jax.random.split(KEY(), 8)


@functools.cache
def reference():
    call = jax.jit(toy_search)
    expected = call(*arguments(), 1.0)
    roots, keys = arguments()
    with compilations() as events:
        assert np.any(np.asarray(call(roots, keys, -1.0).root_value) != np.asarray(expected[4]))
    assert not events
    return jax.device_get(expected)


def assert_as_reference(found):
    for x, y in zip(found, reference(), strict=True):
        assert x.dtype == y.dtype
        assert_allclose(np.reshape(x, y.shape), y, atol=1e-6)


def test_nested_vmap_over_roots_and_parameters():
    roots, keys = (x.reshape(2, 2, 2) for x in arguments())
    mapped = jax.vmap(jax.vmap(toy_search, (0, 0, None)))
    assert_as_reference(jax.jit(mapped)(roots, keys, jnp.ones(2)))


def test_shard_map_with_strict_modes_and_x64():
    roots, keys = arguments()
    mesh, split = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), PartitionSpec("x")
    limited = functools.partial(toy_search, max_leaves=23, num_outcomes=5)
    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        found = jax.jit(jax.shard_map(toy_search, mesh=mesh, in_specs=split, out_specs=split))(
            roots, keys
        )
        jax.eval_shape(
            jax.shard_map(limited, mesh=mesh, in_specs=split, out_specs=split), roots, keys
        )
    assert_as_reference(found)


def test_the_code_for_accelerators_agrees_and_lowers_for_tpu():
    game = dataclasses.replace(random_toy(num_outcomes=0).game)  # A new game is traced anew.
    with tracing_for(Platform.ACCELERATOR):
        assert_as_reference(jax.jit(functools.partial(toy_search, game=game))(*arguments()))
    limited = jax.jit(functools.partial(toy_search, max_leaves=5))
    assert jax.export.export(limited, platforms=["tpu"])(*arguments()).platforms == ("tpu",)


def test_no_gradient_flows_through_a_pool():
    def loss(scale):
        value = toy_search(*arguments(), scale, rounds=4, max_leaves=5, move=False).root_value
        return (scale * value).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(2.0)
    assert value != 0
    assert_same(gradient, value / 2)
