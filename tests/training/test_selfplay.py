"""Training targets, the replay buffer, and self-play on every kind of game."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from toys import Position, build, end, lottery

import jaxmcts
from examples.own_game import Nim
from jaxmcts.games import ConnectFour, Frontier, load_game
from jaxmcts.models.game import GameModel
from jaxmcts.training import Learner, Settings, replay
from jaxmcts.training import learner as learning
from jaxmcts.training.selfplay import Episodes, SelfPlay, Tally, Transition, lambda_returns

pytestmark = pytest.mark.usefixtures("quickly")
KEY = jax.random.key(0)


def play(toy, num_moves, games=1, **options):
    """Greedy self-play, with the results of games as targets."""
    search = functools.partial(jaxmcts.puct, toy.game, num_simulations=200, **options)
    self_play = SelfPlay(GameModel(toy.game), search)
    starts = jnp.zeros(games, jnp.int32)
    return jax.jit(lambda: self_play.play(toy.evaluate, starts, KEY, num_moves))()


def test_returns_mix_every_horizon():
    rng = np.random.default_rng(0)
    estimate, reward = rng.normal(size=(2, 9, 20, 3)).astype(np.float32)
    trust = rng.uniform(size=(9, 20)).astype(np.float32)
    discount = rng.choice(np.float32([0, 0.9, 1]), (9, 20))
    returns = lambda_returns(jax.device_put(Transition(estimate, trust, reward, discount)))
    for start, game in np.ndindex(9, 20):
        expected, weight, paid, scale = 0, 1, 0, 1
        for t in range(start, 9):
            going = trust[t, game] * (t < 8 or discount[t, game] == 0)
            expected += weight * (1 - going) * (paid + scale * estimate[t, game])
            paid, scale = paid + scale * reward[t, game], scale * discount[t, game]
            weight *= going
        np.testing.assert_allclose(returns[start, game], expected + weight * paid, atol=1e-5)


def test_a_repeated_turn_gives_both_positions_the_win():
    again = Position({0: end(-1, 1)}, player=1)
    toy = build([Position({0: end(0, 0), 1: again}, player=1)], num_actions=2, num_players=2)
    _, examples, tally = play(toy, 4)
    np.testing.assert_allclose(examples.value.ravel(), 1)
    assert examples.policy[0, 0, 1] > 0.9 and tally.finished == 2


def test_an_unfinished_win_is_no_draw_and_carries_over():
    reply = Position({0: Position({0: end(1, -1)})}, player=1)
    toy = build([Position({0: reply})], num_actions=2, num_players=2)
    states, examples, tally = play(toy, 2)
    np.testing.assert_allclose(examples.value.ravel(), [1, -1], atol=0.02)
    assert tally.finished == 0 and toy.game.is_terminal(toy.game.step(states[0], 0))


def test_three_players_get_their_returns_by_seat():
    second = Position({0: end(1, 0.5, -1.5), 1: end(-1, 0, 1)}, player=1)
    toy = build([Position({0: end(0.2, 0, 0), 1: second})], num_actions=2, num_players=3)
    _, examples, _ = play(toy, 2)
    np.testing.assert_allclose(examples.value[:, 0], [[1, 0.5, -1.5], [0.5, -1.5, 1]], atol=1e-6)


def test_chance_is_drawn_by_its_odds_and_never_stored():
    gamble = Position({0: lottery((0.3, end(1)), (0.7, end(-1)))})
    toy = build([gamble], num_actions=2, num_players=1, num_outcomes=2)
    _, examples, _ = play(toy, 8, games=64, c_puct=1.5)  # A proof would give the expectation.
    assert not examples.state.any() and set(np.unique(examples.value.round(4))) == {-1, 1}
    assert examples.value.mean() == pytest.approx(-0.4, abs=0.2)


def test_openings_vary_and_never_end_a_game():
    game = ConnectFour()
    start = SelfPlay(GameModel(game), None, opening_moves=20).start
    states = jax.jit(start, static_argnums=1)(KEY, 1000)
    assert not jax.vmap(game.is_terminal)(states).any()
    assert set(np.sum(jax.vmap(game.observe)(states), (1, 2, 3)).tolist()) == set(range(21))


def test_replay_draws_recent_moves_with_their_mirror_images():
    game = ConnectFour()
    model = GameModel(game, max_actions=2)
    state = game.step(game.init(KEY), 0)[None]

    @jax.jit
    def draw():
        ring = replay.empty(model, state, 4)
        for n in range(5):
            targets = jnp.int32([[[1, 0]]]), jnp.float32([[[1, 0]]]), jnp.float32([[[n]]])
            ring = replay.write(ring, replay.Examples(state[None], *targets), jnp.int32(n))
        return replay.sample(model, ring, jnp.int32(5), jnp.int32(3), KEY, 200)

    batch = jax.device_get(draw())
    assert set(batch.value.ravel()) == {2, 3, 4} and batch.legal.all()
    stones = batch.observation[:, 5, :, 1].argmax(1)
    assert set(zip(stones, batch.policy.argmax(1))) == {(0, 1), (6, 5)}


def tiny(game, **settings):
    sizes = dict(num_games=jax.device_count(), batch_size=4 * jax.device_count(), width=4, blocks=0)
    fixed = dict(num_moves=24, num_updates=2, replay_iterations=1, num_simulations=4)
    given = sizes | fixed | dict(opening_moves=0, value_scale=1) | settings
    return Learner(game, Settings.for_game(game, **given))


def assert_learns_something(learner):
    state, progress = learner.iterate(learner.init(), 0.01)
    assert progress.finite and progress.games > 0 and state.params["head"].any()
    np.testing.assert_allclose(state.replay.policy.sum(-1), 1, atol=1e-5)
    return state


def test_fog_is_searched_from_views_alone():
    game = Frontier(num_players=3, size=8, rounds=1)
    learner = tiny(game, max_actions=8, network="conv")
    state = assert_learns_something(learner)
    truth = learner.init().games
    views = jax.jit(jax.vmap(game.view))(truth, truth.turn)
    other = jax.jit(jax.vmap(game.sample_world, (0, None)))(views, KEY)
    assert (other.tiles != truth.tiles).any()
    first, second = (learner.play(state.params, x, state.iteration)[1] for x in (truth, other))
    np.testing.assert_array_equal(first.action_id[0], second.action_id[0])
    np.testing.assert_array_equal(first.policy[0], second.policy[0])


def test_a_pgx_game_trains_with_gumbel():
    pytest.importorskip("pgx")
    assert_learns_something(tiny(load_game("pgx:tic_tac_toe"), search="gumbel"))


def test_dice_and_a_search_of_ones_own_train_under_strict_options():
    def search(game, evaluate, roots, key, *, num_simulations):
        return jaxmcts.rmcts(game, evaluate, roots, key, num_simulations=num_simulations)

    with (
        jax.enable_x64(),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_learns_something(tiny(load_game("pig"), search=search, opening_moves=2))


def test_values_are_scaled_to_the_game():
    toy = build([Position({0: end(30), 1: end(-30)})], num_actions=2, num_players=1)
    assert Settings.for_game(toy.game).value_scale == 30


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_two_players_learn_to_gain_together_at_any_scale(scale):
    second = Position({0: end(-scale, -2 * scale), 1: end(scale, 2 * scale)}, player=1)
    toy = build([Position({0: end(0, 0), 1: second})], num_actions=2, num_players=2, zero_sum=False)
    settings = Settings.for_game(
        toy.game, num_games=16, num_moves=4, width=16, blocks=0, num_simulations=8
    )
    learner = Learner(toy.game, settings)
    state = learner.init()
    for _ in range(40):
        state, _ = learner.iterate(state, 0.01)
    leaves = GameModel(toy.game).leaves(jnp.int32([0, 2]), jax.random.split(KEY))
    logits, value = learner.evaluator(state.average)(leaves)
    np.testing.assert_array_equal(logits.argmax(1), [1, 1])
    np.testing.assert_allclose(value / scale, [[1, 2], [1, 2]], atol=0.3)


def test_a_rule_may_be_the_search():
    def ucb1(node):
        return jnp.where(node.visits > 0, node.q_value + jnp.sqrt(1 / (node.visits + 1)), 9)

    assert_learns_something(tiny(load_game("pig"), search=ucb1))


def test_episodes_are_summed_across_iterations():
    rng = np.random.default_rng(0)
    ended, reward = rng.random((9, 12)) < 0.15, rng.normal(size=(9, 12)).astype(np.float32)
    episodes = Episodes.start(9)
    for moves in np.split(np.arange(12), 3):
        episodes = episodes.after(Tally(ended[:, moves], reward[:, moves], None))
    for last, ends, paid in zip(episodes.last, ended, reward):
        start, stop = [0, 0, *np.flatnonzero(ends) + 1][-2:]
        np.testing.assert_allclose(last, [paid[start:stop].sum(), stop - start], atol=1e-5)


def test_a_proven_value_is_the_target_whatever_follows():
    def blunder(evaluate, states, key):
        result = jaxmcts.puct(toy.game, evaluate, states, key, num_simulations=30)
        return result._replace(action=jnp.ones_like(result.action), policy=jnp.full((1, 2), 0.5))

    toy = build([Position({0: end(1, -1), 1: end(-1, 1)})], num_actions=2, num_players=2)
    _, examples, _ = SelfPlay(GameModel(toy.game), blunder).play(
        toy.evaluate, jnp.int32([0]), KEY, 1
    )
    assert examples.value.item() == 1


def test_threads_and_small_batches_change_no_result(monkeypatch):
    def weights(rows, cores):
        monkeypatch.setattr(learning, "_usable_cores", lambda: cores)
        sizes = dict(num_games=2 * jax.device_count(), batch_size=16, dtype="float32")
        learner = tiny(Nim(5), **sizes, optimizer=optax.sgd(1.0), num_moves=4)
        learner._objective = dataclasses.replace(learner._objective, rows_at_once=rows)
        return learner.iterate(learner.iterate(learner.init(), 0.1)[0], 0.1)[0].params

    monkeypatch.setattr(learning, "_CPU_ROWS", 1)  # Each game is a group.
    chex.assert_trees_all_close(weights(None, 1), weights(4, 3), atol=1e-5)
