"""Search under hidden information."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pooling import assert_same

import jaxmcts
from jaxmcts import Status
from jaxmcts.games import ConnectFour, Frontier
from jaxmcts.training.arena import Agent, match, random_agent


@dataclasses.dataclass(frozen=True)
class Cells:
    """An item lies in cell 0 or 1. A state is (its cell, the cell seen empty or -1, stage, pay).

    Action 0 takes 0.25. Action 1 goes on, to a choice among {0, 1} if the item is in cell 0 and
    among {1, 2} if not. Of those, action 2 pays 1, action 1 pays -0.75 and action 0 pays -1.
    """

    num_actions = 3
    num_players = 1

    def init(self, key):
        return jnp.int32([0, -1, 0, 0])

    def step(self, state, action):
        cell, empty, stage, _ = state
        pay = jnp.where(stage == 0, jnp.int32([1, 0, 0])[action], jnp.int32([-4, -3, 4])[action])
        return jnp.stack([cell, empty, jnp.where(action == 0, 2, stage + 1), pay])

    def to_play(self, state):
        return jnp.int32(0)

    def legal_actions(self, state):
        second = (state[2] == 1) & (state[0] == 1)
        return jnp.stack([~second, True, second]) & (state[2] < 2)

    def is_terminal(self, state):
        return state[2] == 2

    def rewards(self, state):
        return state[3:].astype(jnp.float32) / 4

    def observe(self, state):
        return state[1:]

    def view(self, state, player):
        return {"known": state[1:]}

    def sample_world(self, view, key):
        empty, guess = view["known"][0], jax.random.randint(key, (), 0, 2, jnp.int32)
        return jnp.append(jnp.where(empty < 0, guess, 1 - empty), view["known"])

    def is_consistent(self, view, state):
        return (state[1:] == view["known"]).all() & (state[0] != state[1])


GAME = Cells()
UNSEEN, FIRST_EMPTY, SECOND_EMPTY, OVER = KNOWN = np.int32(
    [[-1, 0, 0], [0, 0, 0], [1, 0, 0], [-1, 2, 0]]
)
VIEWS = {"known": KNOWN}


def believe(views, key=None, search=jaxmcts.puct, **options):
    key, evaluate = jax.random.key(0) if key is None else key, jaxmcts.uniform_evaluator(GAME)
    options = {"num_simulations": 32} | options
    return jaxmcts.belief_search(search, GAME, evaluate, views, key, **options)


def worlds_of(*cells):
    return np.int32([[[cell, *known] for cell in row] for row, known in zip(cells, KNOWN)])


def roots_of(result):
    return jax.device_get(result._replace(tree=None, stats=None))


@pytest.mark.parametrize("search", [jaxmcts.puct, jaxmcts.rmcts, jaxmcts.gumbel])
def test_worlds_agree_with_the_view_and_keep_their_own_rules(search):
    result = jax.jit(functools.partial(believe, search=search, num_worlds=32))(VIEWS)
    states, actions = np.array(result.tree.state), np.array(result.tree.action)
    cells = states[:, :, 0, 0]
    assert set(cells[0]) == {0, 1} and set(cells[1]) == {1} and set(cells[2]) == {0}
    later = np.array(result.tree.parent) > 0
    assert set(actions[later & (states[..., 0] == 0)]) == {0, 1}
    assert set(actions[later & (states[..., 0] == 1)]) == {1, 2}
    assert_array_equal(result.action[1:], [1, 0, -1])
    assert_array_equal(result.status, [0, 0, 0, Status.TERMINAL_ROOT])
    assert_array_equal(result.visit_count.sum(1), [32 * 31] * 3 + [0])
    assert_allclose(result.policy.sum(1), [1, 1, 1, 0], atol=1e-6)
    assert not result.policy[:, 2].any() and np.isfinite(result.value).all()


def test_given_worlds_are_merged_and_contradictions_left_out():
    worlds = worlds_of([0, 1, 1], [1, 0, 1], [1, 1, 1], [0, 0, 1])
    c_puct = np.float32([1, 2, 3, 4])
    result = jax.jit(lambda worlds: believe(VIEWS, worlds=worlds, c_puct=c_puct))(worlds)
    alone = jaxmcts.puct(
        *(GAME, jaxmcts.uniform_evaluator(GAME), worlds_of([0, 1, 1], [1] * 3, [0] * 3)),
        jax.random.key(1),
        num_simulations=32,
        c_puct=c_puct[:3, None].repeat(3, 1),
    )
    alone = roots_of(alone)
    for view, counted in enumerate(([0, 1, 2], [0, 2], [0, 1, 2])):
        own = jax.tree.map(lambda x: x[view, counted], alone)  # noqa: B023
        visits = own.visit_count.sum(0)
        assert_array_equal(result.visit_count[view], visits)
        assert_allclose(result.policy[view], own.policy.mean(0), atol=1e-6)
        assert_allclose(result.value[view], own.value.mean(), atol=1e-6)
        returns = (own.q_value * own.visit_count).sum(0)
        assert_allclose(result.q_value[view], returns / np.maximum(visits, 1), atol=1e-6)
    assert_array_equal(result.status[:3], [0, *[Status.INCONSISTENT_WORLD] * 2])
    with pytest.raises(ValueError, match="world 1 of view 1 is not consistent"):
        believe(VIEWS, num_worlds=3, worlds=worlds)


def test_vmap_equals_the_batch_and_temperature_draws_legal_actions():
    views = {"known": np.tile(UNSEEN, (3, 40, 1))}
    keys = jax.random.split(jax.random.PRNGKey(0), (3, 40))
    heat = np.float32([0, 1e-6, 50])[:, None].repeat(40, 1)

    def call(views, keys, heat):
        return believe(views, keys, num_worlds=3, temperature=heat)._replace(stats=None)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        batched = roots_of(jax.jit(call)(views, keys, heat))
    mapped = roots_of(jax.jit(jax.vmap(jax.vmap(call)))(views, keys, heat))
    for x, y in zip(batched[:6], mapped):
        assert x.dtype == y.dtype
        assert_allclose(x, y, atol=1e-6)
    assert_array_equal(batched.action[:2], batched.policy[:2].argmax(-1))
    assert set(batched.action[2]) == {0, 1}
    assert (batched.action[2] != batched.policy[2].argmax(-1)).any()


def test_it_traces_under_grad_shard_map_and_export_and_takes_no_views():
    def loss(views, scale):
        return (scale * believe(views, num_worlds=2, c_puct=scale).value).sum()

    assert jax.eval_shape(jax.grad(loss, 1), VIEWS, 1.0).shape == ()
    mesh, split = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    act = lambda views: believe(views, num_worlds=2).action
    sharded = jax.shard_map(act, mesh=mesh, in_specs=split, out_specs=split)
    assert jax.eval_shape(sharded, VIEWS).shape == (4,)
    assert jax.export.export(jax.jit(act), platforms=["tpu"])(VIEWS).out_avals[0].shape == (4,)
    assert believe({"known": KNOWN[:0]}, num_worlds=2).policy.shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: believe(VIEWS, num_worlds=0), ValueError, "num_worlds"),
        (lambda: believe(VIEWS), TypeError, "num_worlds"),
        (lambda: believe(GAME.init(None), num_worlds=2), TypeError, "never given the true state"),
        (lambda: believe(VIEWS, worlds=worlds_of([0, 1])), ValueError, "batch shape"),
        (lambda: believe(VIEWS, num_worlds=2, worlds=worlds_of(*[[0]] * 4)), ValueError, "4, 2"),
        (
            lambda: jaxmcts.belief_search(jaxmcts.puct, ConnectFour(), None, 0, 0, num_worlds=2),
            TypeError,
            "ConnectFour lacks",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_two_states_with_one_view_give_identical_results():
    game = Frontier()
    state = jax.device_get(jax.jit(game.init)(jax.random.key(0)))
    hidden = np.flatnonzero(~np.array(jax.jit(game.view)(state, 0).seen))
    other = state._replace(tiles=state.tiles.copy())
    other.tiles[hidden] = np.roll(state.tiles[hidden], 1)
    assert (other.tiles != state.tiles).any()

    def peek(leaves):  # Reads the hidden tiles of every position that it is given.
        value = jnp.sin(leaves.state.tiles.astype(jnp.float32) @ jnp.arange(100.0))
        return jnp.zeros(leaves.action_mask.shape), value

    @jax.jit
    def think(state, key):
        options = dict(num_worlds=3, num_simulations=24, max_actions=8)
        return jaxmcts.belief_search(jaxmcts.puct, game, peek, game.view(state, 0), key, **options)

    first = think(state, jax.random.key(1))
    assert_same(first, think(other, jax.random.key(1)))
    assert first.value != think(state, jax.random.key(2)).value


def test_belief_puct_with_rollouts_beats_random_moves():
    game = Frontier(size=5, rounds=2)
    options = dict(num_worlds=1, num_simulations=128, max_actions=121, batch_size=2)
    agent = Agent(jaxmcts.puct, jaxmcts.rollout_evaluator(game), **options)
    result = match(game, agent, random_agent(), jax.random.key(0), num_games=24, opening_moves=0)
    assert result.score >= 0.75


@pytest.mark.parametrize("search", [jaxmcts.puct, jaxmcts.rmcts, jaxmcts.gumbel])
def test_ruin_in_a_few_worlds_outweighs_a_small_gain_in_most(search):
    class Mine(Cells):
        """Action 0 takes 0.25. Action 1 takes 0.5, unless the item is in cell 1."""

        def step(self, state, action):
            pay = jnp.where(action == 0, 1, jnp.where(state[0] == 0, 2, -4))
            return jnp.stack([state[0], state[1], 2, pay])

    game, worlds = Mine(), jnp.int32([[0, -1, 0, 0]] * 3 + [[1, -1, 0, 0]])
    inputs = jaxmcts.uniform_evaluator(game), game.view(worlds[0], 0), jax.random.key(0)
    result = jaxmcts.belief_search(search, game, *inputs, worlds=worlds, num_simulations=32)
    assert result.policy[1] > 0.5 and result.action == 0
