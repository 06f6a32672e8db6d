"""Continuing a search from the subtree below a move."""

import functools

import jax
import numpy as np
import pytest
from harness import (
    BUDGET,
    ROOTS,
    SEARCHES,
    assert_same,
    assert_sound_tree,
    children,
    keys,
    pack,
    random_toy,
    run,
)
from numpy.testing import assert_allclose, assert_array_equal
from plain_search import Puct
from toys import Position, end

import jaxmcts
from jaxmcts import Status

advance = jax.jit(lambda toy, tree, action: jaxmcts.advance(toy.game, tree, action))


def subtree(tree, t, node):
    """All that is stored at and below a node, whatever its numbering."""
    fields = (tree.state, tree.visits, tree.value_sum, tree.estimate, tree.flags, tree.prior)
    below = children(tree, t, node)
    return [x[t, node].tolist() for x in fields], {
        action: (tree.return_sum[t, child], subtree(tree, t, child))
        for action, child in below.items()
    }


@pytest.mark.parametrize("compact", [False, True])
def test_advance_keeps_the_subtree_and_nothing_else(compact):
    _, toy = random_toy(2, 12, end_turn_action=11) if compact else random_toy()
    old = run("puct", toy, **(dict(max_actions=3, truncate="prior") if compact else {})).tree
    rng = np.random.default_rng(0)
    actions = np.int32([rng.choice(np.flatnonzero(row)) for row in toy.tables.legal[toy.roots]])
    new = jax.device_get(advance(toy, old, actions))
    assert_array_equal(new.state[:, 0], toy.tables.next[toy.roots, actions])
    for t, action in enumerate(actions):
        if child := children(old, t, 0).get(action):
            assert subtree(new, t, 0) == subtree(old, t, child)
            assert new.size[t] == np.count_nonzero(new.visits[t])
        else:
            assert new.size[t] == 1 and not new.visits[t].any() and not new.child[t].any()


def test_advance_refuses_an_illegal_action_and_stays_on_minus_one():
    toy = pack([Position({0: end(0, 0), 1: end(1, -1)})])
    tree = run("puct", toy).tree
    for action in (2, 99, -2):
        with pytest.raises(ValueError, match=f"action {action} is not legal"):
            jaxmcts.advance(toy.game, tree, action)
    with pytest.raises(ValueError, match="shape"):
        jaxmcts.advance(toy.game, tree, np.zeros(3, np.int32))
    with pytest.raises(TypeError, match="integer"):
        jaxmcts.advance(toy.game, tree, 0.7)
    with pytest.raises(TypeError, match="Tree"):
        jaxmcts.advance(toy.game, run("puct", toy), 0)
    for action in (-1, 2):
        stayed = advance(toy, tree, np.full(ROOTS, action, np.int32))
        jax.tree.map(assert_array_equal, stayed, tree)


@functools.cache
def self_play(name, budget, capacity, **settings):
    """Four moves inside `scan`, from the random three-player roots."""

    def play(toy):
        def move(tree, key):
            options = dict(num_simulations=budget, capacity=capacity, **settings)
            result = SEARCHES[name](toy.game, toy.evaluate, tree, key, **options)
            return jaxmcts.advance(toy.game, result.tree, result.action), (tree, result)

        start = jaxmcts.new_tree(toy.game, toy.roots, capacity=capacity)
        return jax.lax.scan(move, start, keys(4))[1]

    moves = jax.device_get(jax.jit(play)(random_toy(3)[1]))
    return [jax.tree.map(lambda x, i=i: x[i], moves) for i in range(4)]


@pytest.mark.parametrize(("name", "leaves"), [("puct", 1), ("puct-4-leaves", 4)])
def test_continued_puct_equals_the_plain_search(name, leaves):
    compared = 0
    for t, root in enumerate(random_toy(3)[0]):
        plain = Puct(root, 3, leaves_per_call=leaves)
        for _, result in self_play(name, 20, 80, c_puct=1.5):
            if plain.root.position.terminal:
                assert (result.action[t], result.status[t]) == (-1, Status.TERMINAL_ROOT)
                assert result.value[t] == 0
                continue
            if plain.run(20).margin < 3e-6:
                break
            assert_array_equal(result.visit_count[t], plain.root_arrays(4)[0])
            assert_allclose(result.value[t], plain.root.value, atol=1e-5)
            plain.advance(result.action[t])
            compared += 1
    assert compared > 2 * ROOTS


@pytest.mark.parametrize(
    ("name", "capacity"), [("gumbel", 80), ("gumbel", 24), ("puct-4-leaves", 24)]
)
def test_each_move_adds_its_budget_or_flags_a_full_tree(name, capacity):
    toy, flagged = random_toy(3)[1], 0
    for before, result in self_play(name, 20, capacity):
        live = ~toy.tables.terminal[before.state[:, 0]]
        added = result.tree.visits[:, 0] - before.visits[:, 0]
        full = result.status == Status.TREE_FULL
        assert_array_equal(full, live & (added < 20))
        assert_array_equal(added[live & ~full], 20)
        assert_array_equal(result.tree.size[full], capacity)
        assert_array_equal(result.action >= 0, live)
        assert toy.tables.legal[before.state[:, 0], result.action][live].all()
        assert_sound_tree(toy, result.tree)
        flagged += full.sum()
    assert (flagged > 0) == (capacity == 24)


def test_continued_gumbel_halves_over_its_new_visits():
    toy = pack([Position({a: end(a / 4, -a / 4) for a in range(4)})])
    first = run("gumbel", toy, gumbel_scale=0)
    options = dict(num_simulations=16, gumbel_scale=0)
    second = jaxmcts.gumbel(toy.game, toy.evaluate, first.tree, keys(), **options)
    assert_array_equal((second.visit_count - first.visit_count)[0], [2, 2, 6, 6])
    assert_array_equal(second.action, 3)


def test_two_searches_in_a_row_equal_one_long_one():
    _, toy = random_toy()

    @jax.jit
    def twice(toy):
        tree = jaxmcts.puct(toy.game, toy.evaluate, toy.roots, keys(), num_simulations=1).tree
        return jaxmcts.puct(toy.game, toy.evaluate, tree, keys(), num_simulations=BUDGET - 1)

    assert_same(twice(toy), run("puct", toy, c_puct=None), tree=True)


def test_a_tree_that_does_not_suit_the_search_is_refused():
    _, toy = random_toy()
    tree = jaxmcts.new_tree(toy.game, toy.roots, capacity=8)
    arguments = toy.game, toy.evaluate, tree, keys()
    with pytest.raises(ValueError, match="max_actions"):
        jaxmcts.puct(*arguments, num_simulations=4, max_actions=2)
    with pytest.raises(ValueError, match="capacity"):
        jaxmcts.gumbel(*arguments, num_simulations=4, capacity=4)
    with pytest.raises(TypeError, match="starts from states"):
        jaxmcts.rmcts(*arguments, num_simulations=4)
