"""Small games and numbers that searches get wrong. The cases of one shape share a pool."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pooling import Toy
from toys import Position, end, lottery

WIN, DRAW, LOSS = end(1, -1), end(0, 0), end(-1, 1)


def chain(length):
    return functools.reduce(lambda rest, i: Position({0: rest}, i % 2), range(length), WIN)


def cycle():
    first = Position(player=0)
    first.moves[0] = Position({0: first}, 1)
    return first


def two_moves(seat):
    return Position({0: DRAW, 1: Position({0: (WIN, LOSS)[seat]}, seat)}, seat)


def narrow(low, high):
    return Position({0: DRAW, 1: Position({low: LOSS, high: WIN})})


def leaning(logits, legal):
    return Position(dict.fromkeys(legal, DRAW), logits=logits)


SURE_THINGS = {0: lottery((0.5, WIN), (0.5, WIN)), 1: lottery((0.5, LOSS), (0.5, LOSS))}
CASES = {
    "first seat": two_moves(0),
    "second seat": two_moves(1),
    "wide": narrow(7, 49),
    "relabelled": narrow(0, 1),
    "cycle": cycle(),
    "chain": Position({0: chain(300)}),
    "win in one": Position({0: Position({0: DRAW}, 1), 1: WIN}),
    "lotteries": Position({0: DRAW, 1: Position(SURE_THINGS, 1)}),
    "gamble": Position({0: DRAW, 1: (gamble := lottery((0.3, WIN), (0.7, LOSS)))}),
    "chance root": gamble,
    "terminal": WIN,
    "no action": Position(),
    "illegal logits": leaning({0: 9, 1: 9, 2: -5, 3: -4}, [2, 3]),
    "huge logit": leaning({0: 1000}, [1, 2]),
    "all -inf": leaning(-np.inf, [1, 2]),
    "one -inf": leaning({1: -np.inf}, [1, 2]),
    "illegal NaN": leaning({49: np.nan}, [1, 2]),
}


@functools.cache
def toy():
    return Toy(list(CASES.values()), num_actions=50, num_players=2, num_outcomes=2)


@functools.cache
def searched(rounds=600, pending=4, max_actions=3, key=0, **options):
    pool = toy().pool(
        max_actions=max_actions, max_pending_leaves_per_tree=pending, key=key, **options
    )
    root = toy().search(pool, rounds)
    return pool, {name: {k: x[t] for k, x in root.items()} for t, name in enumerate(CASES)}


def case(name, **options):
    return searched(**options)[1][name]


def test_a_move_that_keeps_the_turn_wins_from_either_seat():
    first, second = case("first seat"), case("second seat")
    assert first["policy"][1] > 0.95 and first["root_value"] > 0.95
    assert_array_equal(first["visit_count"], second["visit_count"])
    assert first["root_value"] == second["root_value"] and second["root_player"] == 1


@pytest.mark.parametrize("options", [{}, dict(max_actions=2, pending=1)])
def test_action_ids_do_not_matter(options):
    wide, relabelled = case("wide", **options), case("relabelled", **options)
    assert_array_equal(wide["visit_count"], relabelled["visit_count"])
    assert wide["root_value"] == relabelled["root_value"] > 0.9


def test_cycles_and_long_chains_return_and_are_accounted_for():
    assert case("cycle")["root_visit_count"] == 600  # A line has only one leaf to give.
    visits = case("chain")["root_visit_count"]
    assert visits > 600
    assert case("chain")["root_value"] == 1
    textbook = case("chain", c_puct=1.5)
    visits = textbook["root_visit_count"]
    assert_allclose(textbook["root_value"], (visits - 301) / visits, rtol=1e-5)


def test_nothing_below_a_terminal_state_is_a_node():
    assert case("win in one")["policy"][1] > 0.95
    assert searched()[0].search_stats()["tree_node_count"][list(CASES).index("win in one")] == 4


@pytest.mark.parametrize("key", range(4))
def test_chance_is_an_expectation(key):
    options = dict(rounds=100, key=key)
    assert case("lotteries", **options)["policy"].argmax() == 0
    assert case("gamble", **options)["policy"].argmax() == 0
    root = case("chance root", **options)
    assert_allclose(root["root_value"], -0.4, atol=0.02)
    assert not root["action_mask"].any() and not root["policy"].any()


@pytest.mark.parametrize("name", ["terminal", "no action"])
def test_a_finished_root_has_no_action(name):
    root = case(name)
    assert_array_equal(root["action_id"], -1)
    assert not root["policy"].any() and root["root_value"] == root["root_visit_count"] == 0


@pytest.mark.parametrize("options", [{}, dict(max_actions=2, pending=1)])
@pytest.mark.parametrize(
    ("name", "prior"),
    [
        ("illegal logits", [0.269, 0.731]),
        ("huge logit", [0.5, 0.5]),
        ("all -inf", [0.5, 0.5]),
        ("one -inf", [0, 1]),
        ("illegal NaN", [0.5, 0.5]),
    ],
)
def test_one_simulation_gives_the_masked_prior(name, prior, options):
    assert_allclose(case(name, rounds=1, **options)["policy"][:2], prior, atol=1e-3)
    assert not case(name, **options)["visit_count"][2:].any()


@pytest.mark.parametrize("temperature", [0, 1e-6, 50])
def test_any_temperature_stays_on_legal_actions(temperature):
    root = searched()[0].root_policy(temperature)
    assert not root["policy"][~root["action_mask"]].any()
    assert_allclose(root["policy"].sum(1), root["action_mask"].any(1), atol=1e-6)


def test_three_players_are_not_paranoid():
    choice = Position({0: end(1, 0.5, 0), 1: end(-1, 0, 0)}, 1)
    three = Toy([Position({0: end(0.2, 0, 0), 1: choice})], num_actions=2, num_players=3)
    assert three.search(three.pool(), 200)["policy"][0, 1] > 0.8


def test_half_precision_answers_are_summed_in_float32():
    position = Position()
    position.moves = {0: position, 1: position}
    endless = Toy([position], num_actions=2, num_players=1)
    for dtype in (jnp.bfloat16, np.float16):
        pool = endless.pool()
        for _ in range(800):
            ids = pool.select_leaves()["leaf_id"]
            pool.expand_and_backup(ids, np.zeros((1, 2), dtype), np.full(1, 0.9, dtype))
        root = pool.root_policy()
        assert root["root_value"].dtype == np.float32 and root["visit_count"].sum() == 799
        assert_allclose(root["root_value"], 0.9, atol=2e-3)
