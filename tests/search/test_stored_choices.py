"""New trees follow stored choices, and continued ones score on the way down. The two must agree."""

import functools

import jax
import numpy as np
import pytest
from harness import (
    BUDGET,
    SEARCHES,
    as_on_accelerator,
    assert_same,
    keys,
    one_device,
    pack,
    pick,
    random_toy,
    run,
    strict,
    with_roots,
)
from numpy.testing import assert_array_equal
from programs import whole_table_copies
from toys import Position, end

import jaxmcts

P = jax.sharding.PartitionSpec
OPTIONS = {"puct": dict(dirichlet_fraction=0.25), "gumbel": dict(max_considered_actions=2)}
OPTIONS["puct-textbook"] = OPTIONS["puct"] | {"c_puct": 1.5}


def wide_toy(chance):
    """Nodes of 1 to 20 legal actions. With chance, of up to 18 outcomes, at some roots too."""
    toy = random_toy(3, 20, num_outcomes=18 * chance, discount=0.9)[1]
    if not chance:
        return toy
    lotteries = np.flatnonzero(toy.tables.odds.any(-1))[:8]
    return with_roots(toy, np.int32([*lotteries, *toy.roots[8:]]))


def search(name, toy, roots, key):
    options = dict(num_simulations=150, capacity=150, **OPTIONS[name])
    function = SEARCHES[name.removesuffix("-textbook")]
    return function(toy.game, toy.evaluate, roots, key, **options)._replace(stats=None)


@functools.cache
def scored_on_the_way_down(name, chance):
    toy = wide_toy(chance)
    return jax.device_get(
        search(name, toy, jaxmcts.new_tree(toy.game, toy.roots, capacity=1), keys())
    )


@pytest.mark.parametrize(
    ("name", "chance", "accelerator"),
    [
        ("puct", True, False),
        ("puct-textbook", True, False),
        ("puct-textbook", True, True),
        ("gumbel", True, False),
        ("gumbel", False, False),
    ],
)
def test_short_rows_grow_the_same_trees(name, chance, accelerator):
    """They run under shard_map, with 64 bits and strict promotion."""
    toy, expected = wide_toy(chance), scored_on_the_way_down(name, chance)
    specs = dict(mesh=one_device(), in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    with as_on_accelerator(accelerator), strict():
        call = jax.jit(jax.shard_map(functools.partial(search, name), **specs))
        program = call.lower(toy, toy.roots, keys()).compile()
        result = jax.device_get(program(toy, toy.roots, keys()))
    children = (expected.tree.child[:, 1:] > 0).sum(-1)
    assert {1, 6, 7, 8} <= set(children.ravel())  # Nodes on both sides of a short row's limit.
    same = (result.tree.action == expected.tree.action).all(-1)
    assert same.sum() >= len(same) - (name == "gumbel")  # Its sums round otherwise.
    assert_same(pick(result, same), pick(expected, same), tree=True)
    if not accelerator and jax.default_backend() == "cpu":
        assert not whole_table_copies(program.as_text(), "64,150|960[01]")


@pytest.mark.parametrize("name", ["puct", "puct-4-leaves"])
def test_priors_too_small_to_move_a_score_still_order_the_untried_actions(name):
    logits = np.float32([0, -40, -30, -35])
    root = Position({a: end(-1, 1) for a in range(4)}, logits=logits, value=(50, -50))
    tree = run(name, pack([root]), num_simulations=BUDGET, c_puct=1e-3).tree
    assert_array_equal(tree.action[0, 1:5], [0, 2, 3, 1])
