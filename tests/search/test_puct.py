"""PUCT against a plain-Python search."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import BUDGET, ROOTS, assert_sound, pack, random_toy, run
from numpy.testing import assert_allclose, assert_array_equal
from plain_search import Puct
from toys import Position, end

import jaxmcts
from jaxmcts.games import ConnectFour, DotsAndBoxes, Othello


def assert_matches(result, searches):
    """Compares the roots at which no choice was close enough for rounding to decide it."""
    clear = [t for t, plain in enumerate(searches) if plain.margin > 3e-6]
    assert len(clear) >= 0.7 * len(searches)
    for t in clear:
        visits, q = searches[t].root_arrays(result.policy.shape[-1])
        root = searches[t].root
        assert_array_equal(result.visit_count[t], visits, f"root {t}")
        assert_allclose(result.q_value[t], q, atol=2e-5)
        assert_allclose(result.value[t], root.value, atol=2e-5)
        assert_allclose(result.policy[t], visits / visits.sum(), atol=1e-6)
        assert result.action[t] == max(root.prior, key=lambda a: (visits[a], root.prior[a]))


@pytest.mark.parametrize(
    ("players", "members", "name", "options"),
    [
        (1, dict(discount=0.9), "puct", dict(first_play="zero")),
        (2, {}, "puct", {}),
        (2, {}, "puct-4-leaves", {}),
        (3, {}, "puct", {}),
        (4, dict(discount=0.8), "puct", dict(first_play="zero", leaves_per_call=3)),
        (16, dict(discount=0.95), "puct", dict(leaves_per_call=11)),
    ],
)
def test_random_games(players, members, name, options):
    positions, toy = random_toy(players, **members)
    weights, losses = np.linspace(0.2, 4, ROOTS), np.resize([1, 0, 0.3, 3], ROOTS)
    result = run(name, toy, c_puct=weights, virtual_loss=losses, **options)
    assert_sound(toy, result)
    options = options | members | ({} if name == "puct" else dict(leaves_per_call=4))
    searches = [
        Puct(root, players, c_puct=c, virtual_loss=loss, **options).run(BUDGET)
        for root, c, loss in zip(positions, weights, losses)
    ]
    assert_matches(result, searches)


@pytest.mark.parametrize("truncate", ["prior", "prefix"])
def test_truncated_random_games(truncate):
    positions, toy = random_toy(2, 12, end_turn_action=11)
    options = dict(max_actions=3, truncate=truncate)
    searches = [Puct(root, 2, keep=11, **options).run(BUDGET) for root in positions]
    assert_matches(run("puct", toy, **options), searches)


def test_ties_go_to_the_lowest_id():
    result = run("puct", pack([Position({a: end(0, 0) for a in range(4)})]))
    assert_array_equal(result.visit_count[0], [16, 16, 16, 15])
    assert result.action[0] == 0


def test_equal_visits_go_to_the_highest_prior():
    root = Position({a: end(0, 0) for a in range(3)}, logits={1: 0.01})
    result = run("puct", pack([root]))
    assert_array_equal(result.visit_count[0], [21, 21, 21, 0])
    assert result.action[0] == 1


@pytest.mark.parametrize("game", [ConnectFour(), Othello(), DotsAndBoxes(2, 3)], ids=repr)
def test_real_games(game):
    rng = np.random.default_rng(0)
    start = jax.device_get(game.init(jax.random.key(0)))
    weights = np.float32(rng.normal(0, 0.3, (game.observe(start).size, game.num_actions + 1)))

    def evaluate(leaves):
        planes = leaves.observation.astype(jnp.float32)
        out = jnp.sin(planes.reshape(len(planes), -1) @ weights + weights[0])
        return 2 * out[:, :-1], out[:, -1] / 2

    @jax.jit
    def look(state):
        logits, value = evaluate(types.SimpleNamespace(observation=game.observe(state)[None]))
        facts = game.to_play, game.is_terminal, game.rewards, game.legal_actions
        return logits[0], value[0], *(fact(state) for fact in facts)

    step = jax.jit(game.step)

    class Moves(dict):
        def __getitem__(self, action):
            return position_of(super().__getitem__(action)())

    def position_of(state):
        logits, value, player, over, reward, legal = jax.device_get(look(state))
        moves = Moves({int(a): functools.partial(step, state, a) for a in np.flatnonzero(legal)})
        value = np.array([value, -value]) * (1 - 2 * player)
        position = Position(moves, int(player), reward, logits, value, terminal=bool(over))
        position.state = state
        return position

    line = [position_of(start)]
    while not line[-1].terminal:
        line.append(line[-1].moves[int(rng.choice(list(line[-1].moves)))])
    positions = [line[i] for i in (0, len(line) // 2, -7, -5, -3, -2)]
    roots = jax.tree.map(lambda *x: np.stack(x), *(position.state for position in positions))
    result = jaxmcts.puct(game, evaluate, roots, jax.random.key(0), num_simulations=100, c_puct=1.5)
    assert_matches(jax.device_get(result), [Puct(root, 2).run(100) for root in positions])
