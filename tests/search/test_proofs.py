"""Proven values equal those of an exhaustive search, and decide the move."""

import functools

import jax
import numpy as np
import pytest
from harness import ROOTS, assert_same, keys, pack, run
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end

import jaxmcts
from jaxmcts.tree import PROVEN

KINDS = {
    "minimax": dict(num_players=2, max_return=1.0),
    "general sum": dict(num_players=2, zero_sum=False, discount=0.9),
    "expectimax max^n": dict(num_players=3, num_outcomes=3, discount=0.9),
}


def random_game(rng, kind, depth):
    """A finite game whose evaluator is wrong. In minimax, only the end pays: +1, 0 or -1."""
    players = KINDS[kind]["num_players"]

    def vector():
        return np.float32(rng.uniform(-1, 1, players))

    mover, duel = int(rng.integers(players)), kind == "minimax"
    if depth == 0 or (depth < 4 and rng.random() < 0.2):
        return end(*(rng.integers(-1, 2) * np.float32([1, -1]) if duel else vector()), player=mover)
    moves = {
        int(a): random_game(rng, kind, depth - 1) for a in rng.choice(3, rng.integers(1, 4), False)
    }
    if "expectimax" in kind and depth < 4 and rng.random() < 0.4:
        return Position(
            moves, mover, vector() / 4, odds=dict(zip(moves, rng.dirichlet([9] * len(moves))))
        )
    value = vector()[0] * np.float32([1, -1]) if duel else vector()
    return Position(moves, mover, 0.0 if duel else vector() / 4, rng.normal(size=4), value)


@functools.cache
def small_games(kind):
    rng = np.random.default_rng(0)
    return pack([random_game(rng, kind, 4) for _ in range(12)], **KINDS[kind])


def exhaustive(toy):
    """`state -> (value by player, the return of the edge that leads there)`."""
    tables = toy.tables

    @functools.cache
    def solve(state):
        is_chance = tables.odds is not None and tables.odds[state].any()
        if tables.terminal[state]:
            value = np.zeros(tables.reward.shape[1])
        elif is_chance:
            outcomes = np.flatnonzero(tables.odds[state])
            value = sum(tables.odds[state, o] * solve(tables.next[state, o])[1] for o in outcomes)
        else:
            returns = [solve(tables.next[state, a])[1] for a in np.flatnonzero(tables.legal[state])]
            value = max(returns, key=lambda gain: gain[tables.player[state]])
        return value, tables.reward[state] + (1 if is_chance else toy.discount) * value

    return solve


def assert_true_proofs(toy, result):
    solve, tree, tables = exhaustive(toy), result.tree, toy.tables
    proven = np.argwhere(tree.flags & PROVEN)
    for t, node in proven:
        value, edge_return = solve(tree.state[t, node])
        assert_allclose(
            tree.value_sum[t, node] / tree.visits[t, node], value[tree.player[t, node]], atol=1e-5
        )
        assert_allclose(tree.mean_return[t, node], edge_return[: tree.reward.shape[-1]], atol=1e-5)
    for t, action in np.argwhere(np.asarray(result.proven)):
        root = toy.roots[t]
        exact = solve(tables.next[root, action])[1][tables.player[root]]
        assert_allclose(result.q_value[t, action], exact, atol=1e-5)
    solved = np.flatnonzero(tree.flags[:, 0] & PROVEN)
    assert len(proven) > 2 * ROOTS and len(solved) > ROOTS / 3
    assert np.asarray(result.proven)[solved, result.action[solved]].all()
    assert_allclose(result.q_value[solved, result.action[solved]], result.value[solved], atol=1e-5)
    inferior = result.q_value[solved] < result.value[solved, None] - 1e-5
    assert not result.policy[solved][inferior].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["puct", "puct-4-leaves", "rmcts-4-rounds"])
def test_a_proven_value_is_that_of_an_exhaustive_search(name, kind):
    toy = small_games(kind)
    result = run(
        name, toy, c_puct=None, num_simulations=400, **({"rounds": 27} if "rmcts" in name else {})
    )
    assert_true_proofs(toy, result)
    assert_array_equal(result.visit_count.sum(1), 399)
    if name != "rmcts-4-rounds":
        assert_array_equal(result.policy.argmax(1), result.action)


@pytest.mark.parametrize(
    ("name", "kind"), [("puct", "minimax"), ("puct-4-leaves", "expectimax max^n")]
)
def test_an_accelerator_proves_the_same(name, kind):
    toy = small_games(kind)
    assert_same(
        run(name, toy, c_puct=None, accelerator=True), run(name, toy, c_puct=None), tree=True
    )


def test_the_pool_proves_the_same_and_asks_for_no_proven_leaf():
    toy = small_games("general sum")
    pool, asked = jaxmcts.MctsPool(toy.game, toy.roots, key=keys(), capacity=128), 0
    for _ in range(64):
        leaves = pool.select_leaves()
        state, asked = leaves["observation"][:, 0].astype(int), asked + len(leaves["leaf_id"])
        pool.expand_and_backup(leaves["leaf_id"], toy.tables.logits[state], toy.tables.value[state])
    expected, root = run("puct", toy, c_puct=None), pool.root_policy()
    assert_array_equal(root["visit_count"], expected.visit_count)
    assert_allclose(root["policy"], expected.policy, atol=1e-6)
    assert_array_equal(pool.root_policy(0)["policy"].argmax(1), expected.action)
    assert_array_equal(pool.root_values()["proven"], expected.proven)
    assert asked == expected.stats.nodes - expected.stats.terminal_nodes


def test_a_proof_replaces_the_estimates_that_came_from_below_it():
    """The move leads to a choice between endless play and a line that looked like a win."""
    fog = Position()
    fog.moves = {0: fog}
    mirage = Position({0: Position({0: end(-1, 1)}, value=(1, -1))}, value=(1, -1))
    result = run("puct", pack([Position({0: Position({0: mirage, 1: fog})})]), c_puct=None)
    tree, visits = jax.tree.map(lambda x: x[0], result.tree), result.visit_count[0, 0]
    lost = tree.visits[tree.child[1, 0]]
    assert tree.flags[tree.child[1, 0]] & PROVEN
    assert_allclose(result.q_value[0, 0], -lost / visits, atol=1e-6)


def test_a_win_is_taken_at_once_and_a_loss_is_put_off():
    slow_win, slow_loss = (Position({0: Position({0: end(x, -x)})}) for x in (1, -1))
    roots = [
        Position({0: slow_win, 3: end(1, -1)}, logits=[9, 0, 0, 0]),
        Position({0: end(-1, 1), 3: slow_loss}, logits=[9, 0, 0, 0]),
    ]
    result = run("puct", pack(roots, max_return=1.0), c_puct=None)
    assert_array_equal(result.action, 3)
    assert_array_equal(result.value[:2], [1, -1])


def test_a_node_that_lost_a_move_to_truncation_is_not_proven():
    below = Position({0: end(0, 0), 1: end(0, 0), 2: end(1, -1)}, logits=[1, 1, 0, 0])
    toy = pack([Position({0: below})])
    for name in ("puct", "rmcts-4-rounds"):
        assert not run(name, toy, c_puct=None, max_actions=2).proven.any()


@pytest.mark.parametrize("first", ["puct", "gumbel"])
def test_a_continued_tree_goes_on_proving(first):
    toy = small_games("minimax")
    begun = run(first, toy, **({"c_puct": None} if first == "puct" else {}), num_simulations=24)
    options = dict(num_simulations=40, capacity=64)
    result = jax.device_get(jaxmcts.puct(toy.game, toy.evaluate, begun.tree, keys(), **options))
    assert_true_proofs(toy, result)
    if first == "puct":
        assert_array_equal(result.visit_count, run("puct", toy, c_puct=None).visit_count)
