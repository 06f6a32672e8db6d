"""The pool against `puct`, and against a search in plain Python."""

import jax
import numpy as np
import plain_search
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pooling import random_toy

import jaxmcts


@pytest.mark.parametrize("num_outcomes", [0, 5])
def test_one_pending_leaf_and_one_key_give_the_visits_of_puct(num_outcomes):
    toy, key = random_toy(num_outcomes=num_outcomes), jax.random.key(5)
    options = dict(c_puct=np.linspace(0.5, 3, 8), first_play="parent")
    expected = jaxmcts.puct(
        toy.game, toy.toy.evaluate, toy.roots, key, num_simulations=32, **options
    )
    pool = toy.pool(key=key, max_nodes_per_tree=32, **options)
    root = toy.search(pool, 32)
    assert_array_equal(root["visit_count"], expected.visit_count)
    assert_array_equal(root["root_visit_count"], 32)
    assert_allclose(root["root_value"], expected.value, atol=1e-6)
    assert_allclose(root["policy"], expected.policy, atol=1e-6)
    assert_array_equal(pool.root_policy(0)["policy"].argmax(1), expected.action)
    assert_array_equal(pool.snapshot().state, expected.tree.state)


@pytest.mark.parametrize(
    ("players", "pending", "first_play", "max_actions"),
    [(3, 1, "parent", None), (4, 3, "zero", 3), (16, 12, "parent", None)],
)
def test_max_n_and_advance_equal_plain_python(players, pending, first_play, max_actions):
    toy = random_toy(players, 6, discount=0.9, end_turn_action=5)
    options = dict(c_puct=1.5, first_play=first_play, virtual_loss=0.5, max_actions=max_actions)
    pool = toy.pool(max_pending_leaves_per_tree=pending, **options)
    options |= dict(discount=0.9, leaves_per_call=pending, truncate="prefix", keep=5)
    plain = [plain_search.Puct(position, players, **options) for position in toy.positions]
    compared = 0
    for _ in range(2):
        root = toy.search(pool, 6 + 24 // pending)
        for t, search in enumerate(plain):
            search.run(root["root_visit_count"][t] - search.root.visits)
            if search.margin > 1e-5 and not search.root.position.terminal:
                rows, visits = root["action_mask"][t], search.root_arrays(6)[0]
                assert root["action_id"][t, rows].tolist() == list(search.root.prior)
                assert_array_equal(root["visit_count"][t, rows], visits[list(search.root.prior)])
                assert_allclose(root["root_value"][t], search.root.value, atol=1e-5)
                assert root["root_player"][t] == search.root.position.player
                compared += 1
        actions = root["action_id"][range(8), root["policy"].argmax(1)]
        pool.advance(actions)
        for search, action in zip(plain, actions):
            if action >= 0:
                search.advance(action)
    assert compared >= 10

    leaf_id, logits, values = toy.answer(pool.select_leaves())
    assert pool.player_count == pool.num_players == players
    with pytest.raises(ValueError, match=r"values .* \[L, P\]"):
        pool.expand_and_backup(leaf_id, logits, values[:, 0])
