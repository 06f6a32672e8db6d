"""Every schedule grows the plain-Python search's trees, however deep they are."""

import functools
from unittest import mock

import jax
import numpy as np
import plain_search
import pytest
from harness import (
    ROOTS,
    SEARCHES,
    assert_same,
    assert_sound,
    children,
    keys,
    pack,
    pick,
    random_toy,
    run,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end, lottery, random_positions

import jaxmcts
from jaxmcts.platforms import Platform, tracing_for
from jaxmcts.xla import chunks, planning

BUDGET = 150
CPU, ACCELERATOR = Platform


@functools.cache
def deep_toy(players, discount=1.0):
    """Most positions have one move, so that some trees pass any window. Others are bushy."""
    positions = random_positions(players, 400, num_actions=4, num_players=players, ending=0.01)
    rng = np.random.default_rng(0)
    for position in positions:
        if position.moves and rng.random() < 0.9:
            position.moves = dict([next(iter(position.moves.items()))])
    return positions[:ROOTS], pack(positions, players, discount=discount)


def depths(tree):
    depth = np.zeros_like(tree.parent)
    for node in range(1, tree.capacity):
        depth[:, node] = (node < tree.size) * (1 + depth[np.arange(ROOTS), tree.parent[:, node]])
    return depth.max(1)


def assert_plain_trees(tree, searches):
    """Compares every node of the trees in which rounding cannot have decided a choice."""
    clear = [t for t, search in enumerate(searches) if search.margin > 3e-6]
    assert len(clear) >= 0.7 * len(searches)
    for t in clear:
        pairs, got, expected = [(0, searches[t].root)], [], []
        for node, plain in pairs:
            below = children(tree, t, node)
            assert below.keys() == plain.children.keys(), (t, node)
            pairs += [(below[action], child) for action, child in plain.children.items()]
            got.append([tree.visits[t, node], tree.value_sum[t, node], tree.return_sum[t, node]])
            expected.append(
                [plain.visits, plain.value_sum, plain.return_sum if node else got[0][2]]
            )
        assert_allclose(got, expected, rtol=1e-4, atol=1e-3, err_msg=f"tree {t}")
    assert depths(tree)[clear].max() > planning._WINDOW + 8 and depths(tree).min() < 32


def in_one_search(toy, leaves):
    options = dict(num_simulations=BUDGET, leaves_per_call=leaves, c_puct=1.5)
    return jaxmcts.puct(toy.game, toy.evaluate, toy.roots, keys(), **options).tree


def in_two_searches(toy, leaves):
    """The first leaves trees that are already deeper than a window."""

    def search(tree, _):
        options = dict(num_simulations=BUDGET // 2, capacity=BUDGET, c_puct=1.5)
        return jaxmcts.puct(toy.game, toy.evaluate, tree, keys(), **options).tree, None

    return jax.lax.scan(search, jaxmcts.new_tree(toy.game, toy.roots, capacity=BUDGET), length=2)[0]


@pytest.mark.parametrize("platform", Platform)
@pytest.mark.parametrize(
    ("grow", "players", "discount", "leaves"),
    [(in_one_search, 2, 1.0, 1), (in_two_searches, 3, 0.95, 1), (in_one_search, 1, 0.9, 3)],
)
def test_searches(platform, grow, players, discount, leaves):
    positions, toy = deep_toy(players, discount)
    with tracing_for(platform):
        tree = jax.device_get(jax.jit(lambda toy: grow(toy, leaves))(toy))
    options = dict(discount=discount, leaves_per_call=leaves)
    assert_plain_trees(
        tree, [plain_search.Puct(x, players, **options).run(BUDGET) for x in positions]
    )


@pytest.mark.parametrize("leaves", [1, 3])
def test_a_pool_that_moves_between_platforms(leaves):
    positions, toy = deep_toy(2)
    pools, game = jaxmcts.pool, toy.game
    options = dict(capacity=3 * BUDGET, max_pending_leaves_per_tree=leaves, c_puct=1.5)
    pool = pools.init(game, toy.roots, keys(), **options)

    def rounds(pool):
        def step(pool, _):
            pool, chosen = pools.select_leaves(pool)
            return pools.expand_and_backup(pool, chosen.leaf_id, *toy.evaluate(chosen.leaves))[
                0
            ], None

        return jax.lax.scan(step, pool, length=25)[0]

    programs = []
    for platform in (ACCELERATOR, CPU):
        with tracing_for(platform):
            programs.append(jax.jit(lambda pool: rounds(pool)).lower(pool).compile())  # noqa: PLW0108
    for program in (0, 1, 0, 0):
        pool = programs[program](pool)
    tree = jax.device_get(pool.tree)
    plain = [plain_search.Puct(x, 2, leaves_per_call=leaves) for x in positions]
    for search in plain:
        for _ in range(100):
            search.call()
    assert_plain_trees(tree, plain)


@pytest.mark.parametrize("name", ["gumbel", "rmcts", "rmcts-4-rounds"])
def test_other_searches_grow_the_same_deep_trees_on_both_platforms(name):
    """The CPU's are compared with mctx's, and with a plain recursion, elsewhere."""
    toy = deep_toy(2)[1]
    with mock.patch.object(chunks, "_SPLITS", 16):  # So that a level takes several blocks.
        got, expected = (
            run(name, toy, num_simulations=BUDGET, accelerator=x) for x in (True, False)
        )
    assert_sound(toy, got, BUDGET)
    same = (got.tree.action == expected.tree.action).all(-1)
    assert same.sum() >= ROOTS - 2 and depths(got.tree)[same].max() > (
        planning._WINDOW if name == "gumbel" else 32
    )
    assert_same(pick(got, same), pick(expected, same), tree=True)


def test_runs_of_chance_cost_an_accelerator_at_most_one_block_of_calls():
    def dice(count):
        if count == 0:
            return Position({0: end(1, -1), 1: end(0, 0)}, value=(0.5, -0.5))
        return lottery((0.3, dice(count - 1)), (0.7, dice(count - 1)))

    for length, most in ((1, 64), (3, 64 + max(planning._BLOCKS))):
        toy = pack([Position({0: dice(length), 1: dice(length)})], num_outcomes=2)
        got, expected = (run("puct", toy, accelerator=x) for x in (True, False))
        assert_same(got, expected, tree=True)
        assert expected.stats.evaluator_calls == 64 <= got.stats.evaluator_calls <= most


@pytest.mark.parametrize("name", ["puct", "gumbel", "rmcts-4-rounds"])
def test_an_export_holds_its_own_platforms_schedule(name):
    """It is the same program as the one that the tests run as the accelerator's."""
    _, toy = random_toy()

    def operations(platform):
        def search(roots, key):
            return SEARCHES[name](toy.game, toy.evaluate, roots, key, num_simulations=24).policy

        with tracing_for(platform):
            text = (
                jax.jit(search)
                .trace(toy.roots, keys())
                .lower(lowering_platforms=("tpu",))
                .as_text()
            )
        return [text.count(f"stablehlo.{x}") for x in ("while", "scatter", "dynamic_update_slice")]

    assert operations(None) == operations(ACCELERATOR) != operations(CPU)
    if "rmcts" not in name:
        assert operations(None)[0] == 1  # The loop over simulations.


def test_spare_capacity_changes_nothing_on_either_platform():
    _, toy = random_toy()
    expected = run("puct", toy)
    for accelerator in (False, True):
        got = run("puct", toy, capacity=100, accelerator=accelerator)
        assert_same(got, expected)
        assert got.tree.capacity == 100 and not got.tree.visits[:, 64:].any()
        assert_array_equal(got.tree.child[:, :64], expected.tree.child)
