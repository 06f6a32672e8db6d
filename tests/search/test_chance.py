"""Chance nodes, in every search."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ROOTS,
    SEARCHES,
    assert_sound,
    children,
    every_search,
    keys,
    pack,
    random_toy,
    run,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end, lottery

import jaxmcts
from jaxmcts import Status
from jaxmcts.games import Pig, from_pgx
from jaxmcts.games.pig import PigState

BUDGET = 256


def search(name, *positions, **options):
    """With more outcomes than actions."""
    toy = pack(positions, num_outcomes=5)
    return run(name, toy, num_simulations=BUDGET, **options)


def pays(x):
    return end(x, -x)


@every_search
def test_the_opponent_picks_the_lottery(name):
    good, bad = (lottery((0.5, pays(x)), (0.5, pays(x))) for x in (1, -1))
    result = search(name, Position({0: pays(0), 1: Position({0: good, 1: bad}, player=1)}))
    assert_array_equal(result.action, 0)


@every_search
@pytest.mark.parametrize("owner", [0, 1])
def test_a_bad_gamble_is_refused_for_every_key(name, owner):
    gamble = lottery((0.3, pays(1)), (0.7, pays(-1)), player=owner)
    result = search(name, Position({0: pays(0), 1: gamble}))
    assert_array_equal(result.action, 0)
    assert np.all(result.q_value[:, 1] < 0)
    forced = search(name, Position({1: gamble}))
    assert_allclose(forced.q_value[:, 1], -0.4, atol=0.03)


@every_search
def test_visits_follow_the_probabilities_and_ignore_the_payoffs(name):
    odds = np.array([0.05, 0, 0.15, 0.2, 0.6])
    chance = lottery(*((p, pays(2 - i)) for i, p in enumerate(odds)))
    chance.value = chance.logits = np.nan  # A chance state is never evaluated.
    result = search(name, Position({0: chance}), chance)
    assert_array_equal(result.status[:2], [0, Status.CHANCE_ROOT])
    assert result.action[1] == -1 and not result.policy[1].any()
    assert_allclose(result.value, odds @ (2 - np.arange(5)), atol=0.06)
    for t in range(ROOTS):
        node = children(result.tree, t, 0)[0] if t % 2 == 0 else 0
        visits = {a: result.tree.visits[t, c] for a, c in children(result.tree, t, node).items()}
        assert 1 not in visits
        slack = 4 if name == "rmcts-4-rounds" else 2
        assert_allclose(
            [visits.get(a, 0) for a in range(5)], sum(visits.values()) * odds, atol=slack
        )


@every_search
def test_random_games_with_chance_are_sound(name):
    _, toy = random_toy(num_outcomes=5)
    assert_sound(toy, run(name, toy, num_simulations=BUDGET), BUDGET)


@pytest.mark.parametrize("name", ["puct", "rmcts"])
def test_outcomes_are_neither_truncated_nor_noised(name):
    odds = np.array([0.1, 0.1, 0.1, 0.1, 0.6])
    chance = lottery(*((p, pays(0)) for p in odds))
    result = search(name, chance, max_actions=2, dirichlet_fraction=1)
    assert result.stats.truncated_nodes == 0
    for t in range(ROOTS):
        visits = [result.tree.visits[t, children(result.tree, t, 0)[a]] for a in range(5)]
        assert_allclose(visits, (BUDGET - 1) * odds, atol=2)


def test_a_chance_nodes_first_value_is_an_unbiased_sample():
    decision = Position({0: pays(0)}, player=1, reward=(1, -1), value=(2, -2))
    inner = lottery((0.5, decision), (0.5, pays(-4)))
    inner.reward = (0.5, -0.5)
    toy = pack([lottery((0.25, pays(1)), (0.75, inner))], num_outcomes=5, discount=0.5)
    values = [run("puct", toy, keys(seed=i), num_simulations=1).value for i in range(32)]
    found, counts = np.unique(values, return_counts=True)
    assert_array_equal(found, [0.5 - 4, 1, 0.5 + 1 + 0.5 * 2])
    assert_allclose(counts / counts.sum(), [0.375, 0.25, 0.375], atol=0.05)


def test_advance_follows_an_outcome():
    after = Position({0: pays(0), 1: pays(1)})
    toy = pack([lottery(*[(0.1, pays(0))] * 4, (0.6, after))], num_outcomes=5)
    old = run("puct", toy, num_simulations=BUDGET).tree
    new = jax.jit(lambda tree: jaxmcts.advance(toy.game, tree, 4))(old)
    assert_array_equal(new.size, 3)
    assert_array_equal(
        new.visits[:, 0], [old.visits[t, children(old, t, 0)[4]] for t in range(ROOTS)]
    )


@functools.cache
def expectimax(mine, theirs, pot, turns_left, goal=10):
    """The returns of rolling and of holding in Pig, from its rules alone."""

    def value(mine, theirs, pot, turns_left):
        if turns_left == 0:
            return np.sign(mine - theirs)
        return max(expectimax(mine, theirs, pot, turns_left)[: 2 if pot else 1])

    faces = [
        1 if mine + pot + face >= goal else value(mine, theirs, pot + face, turns_left)
        for face in range(2, 7)
    ]
    bust, hold = (-value(theirs, mine + gain, 0, turns_left - 1) for gain in (0, pot))
    return np.mean([bust, *faces]), hold


@pytest.mark.parametrize("name", ["puct", "rmcts", "rmcts-4-rounds", "gumbel"])
def test_values_approach_expectimax_in_pig(name):
    game = Pig(goal=10, turns=1)
    cases = np.int32(
        [(0, 0, 0, 0), (0, 0, 6, 0), (0, 0, 8, 0), (4, 0, 0, 1), (3, 0, 5, 1), (8, 0, 2, 1)]
    )
    roots = PigState(cases[:, :2], cases[:, 2], cases[:, 3], np.zeros(len(cases), bool))
    exact = np.array([expectimax(c[c[3]], c[1 - c[3]], c[2], 2 - c[3]) for c in cases.tolist()])
    exact[cases[:, 2] == 0, 1] = -np.inf
    evaluate = jaxmcts.uniform_evaluator(game)
    result = SEARCHES[name](game, evaluate, roots, jax.random.key(0), num_simulations=30_000)
    chosen = np.asarray(result.q_value)[np.arange(len(cases)), result.action]
    assert_allclose(chosen, exact.max(-1), atol=0.04)
    assert_array_equal(result.action, exact.argmax(-1))


@pytest.mark.parametrize("name", ["puct", "rmcts"])
def test_2048_meets_several_outcomes_of_an_action(name):
    game = from_pgx(pytest.importorskip("pgx").make("2048"))
    root = jax.jit(game.init)(jax.random.key(0))
    evaluate = jaxmcts.uniform_evaluator(game)
    result = SEARCHES[name](game, evaluate, root, jax.random.key(0), num_simulations=200)
    assert result.status == 0 and game.legal_actions(root)[result.action]
    tree = jax.device_get(jax.tree.map(lambda x: jnp.asarray(x)[None], result.tree))
    outcomes = children(tree, 0, children(tree, 0, 0)[int(result.action)])
    boards = {tree.state.fields._board[0, node].tobytes() for node in outcomes.values()}
    assert len(boards) == len(outcomes) > 5
