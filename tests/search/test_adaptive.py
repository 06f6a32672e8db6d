"""RMCTS in several rounds: proofs, evaluator calls, and what it compiles to."""

import jax
import numpy as np
import pytest
from harness import BUDGET, ROOTS, assert_sound, children, keys, pack, play, random_toy, run
from numpy.testing import assert_allclose, assert_array_equal
from plain_search import AdaptiveRmcts
from toys import Position, end

import jaxmcts
from jaxmcts.games import ConnectFour
from jaxmcts.hashing import mix_bits, seeds_of, unit_interval
from jaxmcts.noise import Keys


def random_tree(rng, players, depth):
    """A finite game whose evaluator knows nothing, and its exact value by player."""
    reward = np.float32(rng.uniform(-1, 1, players))
    reward = reward[0] * np.float32([1, -1]) if players == 2 else reward
    if depth == 0:
        return end(*reward), np.zeros(players)
    below = [random_tree(rng, players, depth - 1) for _ in range(rng.integers(1, 3))]
    mover, moves = int(rng.integers(players)), dict(enumerate(child for child, _ in below))
    value = max((np.asarray(c.reward) + v for c, v in below), key=lambda gain: gain[mover])
    return Position(moves, mover, reward / 4, rng.normal(size=4), -reward), value


@pytest.mark.parametrize("players", [2, 3])
def test_a_small_game_is_solved_exactly(players):
    rng = np.random.default_rng(players)
    positions, values = zip(*(random_tree(rng, players, 3) for _ in range(16)))
    toy = pack(positions, num_players=players)
    result = run("rmcts", toy, rounds=16)
    assert_sound(toy, result)
    exact = [value[position.player] for position, value in zip(positions, values)]
    assert_allclose(result.value, exact * (ROOTS // 16), atol=1e-5)


@pytest.mark.parametrize(("players", "c_puct"), [(2, 1.0), (3, 1.0), (2, None)])
def test_the_trees_are_those_of_the_formulas_in_plain_python(players, c_puct):
    (positions, toy), rounds = random_toy(players), 16
    result = run("rmcts", toy, rounds=rounds, c_puct=c_puct)
    seeds = seeds_of(Keys.split(keys()).leaves)[:, None, None]
    offsets = np.asarray(
        unit_interval(mix_bits(mix_bits(seeds, np.arange(BUDGET)[:, None]), np.arange(rounds)))
    )
    compared = 0
    for t, position in enumerate(positions):
        offset = lambda node, round, t=t: offsets[t, node, round]
        plain = AdaptiveRmcts(position, players, BUDGET, rounds, offset, c_puct)
        if plain.margin < 2e-4:  # Rounding may have moved a sample point to the next edge.
            continue
        pairs, compared = [(0, plain.root)], compared + 1
        for node, branch in pairs:
            below = children(result.tree, t, node)
            assert below.keys() == branch.children.keys() and node == branch.number
            assert result.tree.visits[t, node] == branch.visits
            value = result.tree.value_sum[t, node] / branch.visits
            assert_allclose(value, branch.value[branch.position.player], atol=1e-4)
            pairs += [(below[action], child) for action, child in branch.children.items()]
        if c_puct:
            policy = plain.root.policy
            assert_allclose(result.policy[t, list(policy)], list(policy.values()), atol=1e-3)
    assert compared > 0.7 * ROOTS


def test_one_sure_win_proves_a_position_in_about_one_call_a_round():
    game, rounds = ConnectFour(), 20
    # Two stones in the open make three with either neighbour. The empty board is far from proof.
    roots = play(game, [[3, 3, 4, 4], []])

    @jax.jit
    def search(root):
        evaluate, key = jaxmcts.uniform_evaluator(game), jax.random.key(0)
        return jaxmcts.rmcts(game, evaluate, root, key, num_simulations=1200, rounds=rounds)

    won, unknown = (search(root) for root in roots)
    assert won.value == 1 and won.action in (2, 5)
    assert_array_equal(np.delete(won.policy, [2, 5]), 0)
    assert (jaxmcts.principal_variation(won) >= 0).sum() == 3
    assert abs(unknown.value) < 0.5
    assert rounds <= unknown.stats.evaluator_calls <= rounds + 4


def test_the_program_does_not_grow_with_the_rounds():
    game = ConnectFour()
    evaluate, roots = jaxmcts.uniform_evaluator(game), jax.vmap(game.init)(keys())

    def lines(rounds):
        def search(roots):
            return jaxmcts.rmcts(game, evaluate, roots, keys(), num_simulations=512, rounds=rounds)

        text = jax.jit(search).lower(roots).as_text()
        return len(text.splitlines()) - text.count("stablehlo.constant")  # Equal ones are merged.

    assert lines(2) == lines(64)


def test_the_line_after_one_round_follows_returns_and_not_the_prior():
    reply = Position({0: end(1, -1), 1: end(-1, 1)}, player=1, logits=[2, 0, 0, 0])
    result = run("rmcts", pack([Position({3: reply})]))
    assert_array_equal(jaxmcts.principal_variation(result, 3), [[3, 1, -1]] * ROOTS)
