"""With no settings, the searches are right at any scale, and in games that are not zero-sum."""

import dataclasses
import gc
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from harness import (
    DEFAULT,
    ROOTS,
    SEARCHES,
    assert_sound,
    every_search,
    keys,
    pack,
    random_toy,
    run,
    three_searches,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end, lottery

import jaxmcts
from jaxmcts.arena import Agent, match
from jaxmcts.conformance import ConformanceError
from jaxmcts.games import ConnectFour, load_game

KEY = jax.random.key(0)


def default(name, toy, **options):
    return run(name, toy, **DEFAULT[name] | options)


def quiet(name):
    return {"gumbel_scale": 0.0} if name == "gumbel" else {}


def duel(*payoffs):
    return Position({action: end(x, -x) for action, x in enumerate(payoffs)})


@every_search
def test_the_best_ending_is_found_at_any_scale_and_offset(name):
    cases = [(scale, 0) for scale in (1e-9, 1e-4, 1, 100, 1e6)] + [(3, 1e6), (3, -1e6)]
    toy = pack([duel(*(offset + scale * x for x in (1, 2, 3))) for scale, offset in cases])
    assert_array_equal(default(name, toy, **quiet(name)).action, 2)


@every_search
def test_a_power_of_two_changes_no_visit(name):
    _, toy = random_toy()
    plain = default(name, toy)
    assert_sound(toy, plain)
    for scale in (2.0**-20, 2.0**24):
        tables = dict(reward=toy.tables.reward * scale, value=toy.tables.value * scale)
        scaled = default(name, toy.with_tables(**tables))
        assert_array_equal(scaled.tree.visits, plain.tree.visits)
        assert_array_equal(scaled.action, plain.action)
        assert_array_equal(scaled.value, plain.value * scale)


@every_search
def test_an_offset_changes_nothing_but_rounding(name):
    """Every return rises by the offset: the evaluator's values do, and so do the last rewards."""
    _, toy = random_toy()
    shift, tables = np.float32([8, -8]), toy.tables
    reward = tables.reward + tables.terminal[:, None] * shift
    plain, moved = (
        default(name, x) for x in (toy, toy.with_tables(reward=reward, value=tables.value + shift))
    )
    same = (plain.visit_count == moved.visit_count).all(1) & (plain.action == moved.action)
    assert same.mean() > 0.9


class Bandit:
    """Two arms that never end. The evaluator sees an arm's worth through noise."""

    num_actions, num_players = 2, 1

    def init(self, key):
        return jnp.int32(-1)

    def step(self, state, action):
        return jnp.where(state < 0, action, state)

    def to_play(self, state):
        return jnp.int32(0)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def is_terminal(self, state):
        return jnp.bool_(False)

    def rewards(self, state):
        return jnp.zeros(1)

    def observe(self, state):
        return state


@pytest.mark.parametrize(("name", "least"), [("puct", 0.92), ("rmcts", 0.85)])
def test_noisy_values_are_told_apart_as_well_when_they_are_large(name, least):
    @jax.jit
    def choose(scale):
        def evaluate(leaves):
            noise = jax.vmap(jax.random.normal)(leaves.key)
            return jnp.zeros((len(noise), 2)), scale * (1 + 0.1 * leaves.state + 0.4 * noise)

        return SEARCHES[name](Bandit(), evaluate, np.full(400, -1), KEY, num_simulations=256).action

    small, large = choose(1.0).mean(), choose(1000.0).mean()
    assert large >= least and abs(large - small) < 0.02


def test_every_move_of_2048_gets_a_fair_trial():
    pytest.importorskip("pgx")
    game = load_game("pgx:2048")
    evaluate = jaxmcts.rollout_evaluator(game)
    result = jaxmcts.puct(game, evaluate, game.init(KEY), KEY, num_simulations=400)
    assert result.visit_count[game.legal_actions(game.init(KEY))].min() > 30


@pytest.mark.parametrize(
    ("name", "budget"), [("puct", 256), ("rmcts", 1000), ("rmcts-4-rounds", 1000)]
)
def test_a_favourite_that_loses_is_not_played(name, budget):
    """It loses at once in the first position, and in the second by the evaluator's account."""
    level, doomed = Position(player=1), Position(player=1, value=(-1, 1))
    level.moves, doomed.moves = {0: level}, {0: doomed}
    others = dict.fromkeys(range(1, 150), level)
    roots = [Position({0: loss, **others}, logits={0: 6.0}) for loss in (end(-1, 1), doomed)]
    toy = toys.build(roots, num_actions=150, num_players=2)
    result = default(name, toy, num_simulations=budget)
    assert np.all(result.action > 0) and np.all(result.policy.argmax(1) > 0)
    assert_allclose(result.q_value[:, 0], -1)


@pytest.mark.parametrize("name", ["puct", "puct-4-leaves", "rmcts-4-rounds"])
def test_a_steady_line_does_not_end_the_search_of_the_others(name):
    """The second move looks bad for its first five positions, and then wins."""
    steady, hidden = Position(), end(1, -1)
    steady.moves = {0: steady}
    for _ in range(5):
        hidden = Position({0: hidden}, value=(-0.1, 0.1))
    roots = [Position({0: safe, 1: hidden}, logits=[1, 0, 0, 0]) for safe in (end(0, 0), steady)]
    rounds = {"rounds": 27} if "rmcts" in name else {}
    assert_array_equal(default(name, pack(roots), num_simulations=1000, **rounds).action, 1)


def cooperative_toy():
    """The second player chooses between paying both +1 and paying both -1."""
    second = Position({0: end(-1, -1), 1: end(1, 1)}, player=1)
    return pack([second, Position({0: end(0.5, 0.5), 1: second})], zero_sum=False)


@every_search
def test_two_players_may_gain_together(name):
    result = default(name, cooperative_toy(), **quiet(name))
    assert_array_equal(result.action, 1)
    assert np.all(result.q_value[:, 1] > 0.6)


@three_searches
def test_declaring_zero_sum_changes_no_result(name):
    _, toy = random_toy()
    declared, undeclared = (
        default(name, dataclasses.replace(toy, zero_sum=x)) for x in (True, False)
    )
    same = (declared.visit_count == undeclared.visit_count).all(1)
    assert same.mean() > 0.95
    assert_allclose(declared.value[same], undeclared.value[same], atol=1e-4)


def test_rollouts_and_the_arena_know_that_players_may_gain_together():
    second = Position({0: end(-1, -1), 1: end(1, 3)}, player=1)
    toy = toys.build([Position({0: second})], num_actions=2, num_players=2, zero_sum=False)
    game = toy.game
    rollouts = jaxmcts.rollout_evaluator(game, num_rollouts=400)
    result = jaxmcts.puct(game, rollouts, toy.roots, KEY, num_simulations=2)
    assert_allclose(result.tree.mean_return[0, 1], [0, 1], atol=0.3)

    wise, foolish = Agent(jaxmcts.puct, toy.evaluate, num_simulations=8), Agent(None, toy.evaluate)
    played = match(game, wise, foolish, KEY, num_games=2, opening_moves=0)
    assert_array_equal(played.payoffs, [[[-1, -1], [1, 3]]])
    assert_array_equal(played.margins, [[-2, 4]])


@dataclasses.dataclass(frozen=True)
class Coins:
    """Guess ten fair coins, which come from something that the state keeps."""

    source: str = "key"
    players_know_draws: bool = False
    num_actions, num_players = 2, 1

    def init(self, key):
        seed = {"key": key, "raw": jax.random.key_data(key)}.get(self.source, jnp.int32(7))
        return {"seed": seed, "turn": jnp.int32(0), "paid": jnp.float32(0)}

    def _coin(self, state):
        key = state["seed"] if self.source in ("key", "raw") else jax.random.key(state["seed"])
        return jax.random.bernoulli(jax.random.fold_in(key, state["turn"]))

    def step(self, state, action):
        coin = jax.lax.cond(action >= 0, self._coin, lambda _: False, state)
        paid = jnp.float32(action if self.source == "rewards" else coin == action)
        return state | {"turn": state["turn"] + 1, "paid": paid}

    def to_play(self, state):
        return jnp.int32(0)

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def is_terminal(self, state):
        return state["turn"] == 10

    def rewards(self, state):
        paid = state["paid"] == self._coin(state) if self.source == "rewards" else state["paid"]
        return jnp.float32(paid)[None]

    def observe(self, state):
        return jnp.float32(state["turn"])[None]


@pytest.mark.parametrize("source", ["key", "raw", "seed", "rewards"])
def test_a_game_that_draws_from_its_state_is_refused(source):
    game, message = Coins(source), r"draws random .*state\['seed'\].*chance.*players_know_draws"
    evaluate, root = jaxmcts.uniform_evaluator(game), game.init(KEY)
    for search in SEARCHES.values():
        with pytest.raises(ValueError, match=message):
            search(game, evaluate, root, KEY, num_simulations=8)
    with pytest.raises(ValueError, match=message):
        jaxmcts.MctsPool(game, root)
    with pytest.raises(ConformanceError, match=message):
        jaxmcts.check_game(game)


def test_draws_that_players_may_know_are_searched():
    game = Coins(players_know_draws=True)
    search = lambda root: jaxmcts.puct(
        game, jaxmcts.uniform_evaluator(game), root, KEY, num_simulations=32
    )
    roots = jax.vmap(game.init)(keys())
    assert_array_equal(jax.jit(search)(roots).action, jax.vmap(game._coin)(roots))


def test_draws_that_no_view_shows_give_no_foresight():
    class Hidden(Coins):
        def view(self, state, player):
            return state["turn"], state["paid"]

        def sample_world(self, view, key):
            return {"seed": key, "turn": view[0], "paid": view[1]}

        def is_consistent(self, view, state):
            return state["turn"] == view[0]

    game = Hidden()
    roots = jax.vmap(game.init)(keys(400))
    views, evaluate = jax.vmap(game.view, (0, None))(roots, 0), jaxmcts.uniform_evaluator(game)
    options = dict(num_worlds=1, num_simulations=8)
    result = jaxmcts.belief_search(
        jaxmcts.puct, game, evaluate, views, jax.random.key(1), **options
    )
    assert np.mean(result.action == jax.vmap(game._coin)(roots)) == pytest.approx(0.5, abs=0.1)


@every_search
def test_a_move_is_discounted_once_however_much_chance_follows(name):
    position = end(0, 0)
    for _ in range(3):
        draw = lottery((1.0, position))
        draw.reward = (1, -1)
        position = Position({0: draw}, value=(0, 0))
    toy = pack([position], num_outcomes=1, discount=0.5)
    tree = default(name, toy).tree
    assert_allclose(tree.discount[0, :7], [0.5, 1, 0.5, 1, 0.5, 1, 0.5])
    assert_allclose(default(name, toy).q_value[:, 0], 1.75, atol=0.04)


def test_gumbel_search_tries_every_move_that_the_prior_does_not_rule_out():
    moves = {cell: end(-1, 1) for cell in range(120)}
    roots = [Position(moves | {120: end(0, 0)}), Position(moves, logits=np.arange(121) / 2)]
    toy = toys.build(roots, num_actions=121, num_players=2)
    result = default("gumbel", toy, num_simulations=1000, gumbel_scale=0.0)
    assert result.action[0] == 120
    assert_array_equal((result.visit_count > 0).sum(1), [121, 16])


def test_gumbel_search_takes_a_sure_win_over_lucky_estimates():
    lucky = Position({0: end(-1, 1)}, player=1, value=(1, -1))
    root = Position(dict.fromkeys(range(120), lucky) | {120: end(1, -1)})
    toy = toys.build([root] * 2, num_actions=121, num_players=2)
    assert_array_equal(default("gumbel", toy, num_simulations=1000, gumbel_scale=0.0).action, 120)


def test_a_million_visits_lose_nothing_to_rounding():
    toy = toys.build([Position({0: end(0.9), 1: end(0.905)})], num_actions=2, num_players=1)
    result = run("puct", toy, num_simulations=10**6, capacity=4)
    assert_allclose(result.q_value, [[0.9, 0.905]], atol=1e-6)


@pytest.mark.parametrize("accelerator", [False, True])
def test_the_evaluator_rests_once_every_tree_is_full(accelerator):
    forever = Position()
    forever.moves = dict.fromkeys(range(4), forever)
    toy = pack([forever, end(0, 0)])
    result = run("puct", toy, num_simulations=256, capacity=16, accelerator=accelerator)
    assert result.stats.evaluator_calls == 16


@three_searches
def test_a_state_may_hold_an_empty_array(name):
    class Padded(Bandit):
        def init(self, key):
            return jnp.int32(-1), jnp.zeros((0, 3)), jnp.zeros((2, 0), jnp.bfloat16)

        def step(self, state, action):
            return super().step(state[0], action), *state[1:]

    game = Padded()
    evaluate = lambda leaves: (leaves.action_mask * 0.0, jnp.float32(leaves.state[0]))
    search = jax.jit(
        lambda root, key: SEARCHES[name](game, evaluate, root, key, num_simulations=16)
    )
    assert search(game.init(KEY), jax.random.key(1)).q_value.argmax() == 1


@pytest.mark.parametrize("check", [jax.checking_leaks, lambda: jax.debug_key_reuse(True)])
@pytest.mark.parametrize("name", [*SEARCHES, "pool", "belief"])
def test_jaxs_own_checks_find_nothing(name, check):
    game = load_game("frontier:size=6" if name == "belief" else "pig")
    evaluate = jaxmcts.rollout_evaluator(game)

    def search(key):
        start, key = jax.random.split(key)
        root = game.init(start)
        if name == "pool":
            pool, chosen = jaxmcts.pool.select_leaves(
                jaxmcts.pool.init(game, root, key, capacity=8)
            )
            pool, _ = jaxmcts.pool.expand_and_backup(pool, chosen.leaf_id, *evaluate(chosen.leaves))
            return jaxmcts.pool.root_policy(jaxmcts.pool.advance(pool, 0)[0]).policy[0]
        if name == "belief":
            options = dict(num_simulations=4, num_worlds=2, temperature=1.0)
            return jaxmcts.belief_search(
                jaxmcts.puct, game, evaluate, game.view(root, 0), key, **options
            ).policy
        noise = {} if name == "gumbel" else dict(temperature=1.0, dirichlet_fraction=0.25)
        return SEARCHES[name](game, evaluate, root, key, num_simulations=8, **noise).policy

    gc.freeze()  # The check for leaks collects garbage after every trace.
    with check():
        assert jax.jit(search).lower(jax.random.key(0)).out_info.shape == (game.num_actions,)


def on_an_explicit_mesh():
    """Runs in a process of its own."""
    game, weights = ConnectFour(), jax.random.normal(KEY, (84, 8))
    roots = jax.vmap(game.step)(jax.vmap(game.init)(keys()), np.arange(ROOTS) % 7)

    def search(name, weights, roots, key):
        def evaluate(leaves):
            outputs = leaves.observation.reshape(-1, 84) @ weights
            return outputs[:, :7], outputs[:, 7]

        result = SEARCHES[name](game, evaluate, roots, key, num_simulations=16, max_actions=4)
        return result.visit_count, result.action, result.proven, result.tree.visits

    search, mesh = jax.jit(search, static_argnums=0), jax.make_mesh((4,), ("x",))
    for name in ("puct", "rmcts", "gumbel"):
        expected = jax.device_get(search(name, weights, roots, KEY))
        with jax.set_mesh(mesh):
            inputs = (
                jax.device_put(weights, jax.P()),
                jax.device_put(roots, jax.P("x")),
                jax.random.key(0),
            )
            program = search.lower(name, *inputs).compile()
            got = program(*inputs)
        assert len(got[0].sharding.device_set) == 4 and "all-" not in program.as_text()
        jax.tree.map(assert_array_equal, jax.device_get(got), expected)


def test_roots_that_are_sharded_on_explicit_axes_need_no_collective():
    settings = dict(
        JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", PYTHONPATH=os.pathsep.join(sys.path)
    )
    command = [sys.executable, "-c", f"import {__name__} as m; m.on_an_explicit_mesh()"]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]


def test_a_search_traces_where_the_cpu_backend_is_left_out(monkeypatch):
    def only_the_default(usual):
        def ask(backend=None):
            if backend == "cpu":
                raise RuntimeError("Unknown backend cpu")
            return usual()

        return ask

    for name in ("devices", "device_count", "local_devices", "local_device_count"):
        monkeypatch.setattr(jax, name, only_the_default(getattr(jax, name)))
    game = ConnectFour()
    search = lambda: jaxmcts.puct(
        game, jaxmcts.uniform_evaluator(game), game.init(KEY), KEY, num_simulations=4
    )
    assert jax.eval_shape(search).policy.shape == (7,)
