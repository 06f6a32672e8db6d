"""What every search promises of batches, keys, evaluators and options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    BUDGET,
    DEFAULT,
    ROOTS,
    SEARCHES,
    assert_same,
    assert_sound,
    children,
    every_search,
    keys,
    pack,
    pick,
    random_toy,
    run,
    three_searches,
    with_roots,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, TableGame, build, end, lottery

import jaxmcts
from jaxmcts.games import ConnectFour


def shapes(name, toy, key=None, evaluate=None, **options):
    """Traces a search without compiling it."""
    key = jax.random.key(0) if key is None else key
    options = {"num_simulations": 4} | options
    search = functools.partial(SEARCHES[name], toy.game, evaluate or toy.evaluate, **options)
    return jax.eval_shape(lambda: search(toy.roots, key))


@every_search
@pytest.mark.parametrize("players", [2, 3])
def test_trees_and_counters_are_sound(name, players):
    _, toy = random_toy(players)
    result = run(name, toy)
    assert_sound(toy, result)
    tree, stats = result.tree, result.stats
    assert stats.nodes == tree.size.sum() and stats.truncated_nodes == 0
    assert stats.terminal_nodes == (toy.tables.terminal[tree.state] & (tree.visits > 0)).sum()
    assert 0 < stats.evaluator_calls <= stats.evaluator_rows
    if name in ("puct", "gumbel"):
        assert (stats.evaluator_calls, stats.evaluator_rows) == (BUDGET, BUDGET * ROOTS)


@every_search
def test_a_root_ignores_its_batch_mates_and_its_place(name):
    _, toy = random_toy()
    order = np.random.default_rng(0).integers(ROOTS // 4, size=ROOTS)
    mixed = run(name, with_roots(toy, toy.roots[order]), keys()[order])
    assert_same(mixed, pick(run(name, toy), order), tree=True)


@three_searches
def test_no_batch_axis(name):
    _, toy = random_toy()
    key = jax.random.key_data(keys()[5])
    single = SEARCHES[name](toy.game, toy.evaluate, int(toy.roots[5]), key, num_simulations=BUDGET)
    assert_same(single, pick(run(name, toy, **DEFAULT[name]), 5), tree=True)


@three_searches
@pytest.mark.parametrize("shape", [(2, 1, 3), (0,), (2, 0)])
def test_results_have_the_roots_batch_shape(name, shape):
    toy = with_roots(random_toy()[1], np.zeros(shape, np.int32))
    if 0 in shape:
        result = SEARCHES[name](toy.game, toy.evaluate, toy.roots, keys()[0], num_simulations=4)
        assert result.stats.nodes == 0
        assert jaxmcts.principal_variation(result, 5).shape == (*shape, 5)
    else:
        result = shapes(name, toy)
    assert result.action.shape == result.value.shape == result.status.shape == shape
    assert result.policy.shape == result.q_value.shape == result.visit_count.shape == (*shape, 4)
    assert all(x.shape[: len(shape)] == shape for x in jax.tree.leaves(result.tree))
    assert all(x.shape == () for x in result.stats)


def test_one_key_is_split_and_raw_keys_equal_typed_ones():
    _, toy = random_toy()
    search = lambda key: run("gumbel", toy, key)
    assert_same(search(jax.random.PRNGKey(0)), search(keys(seed=0)))
    assert not np.array_equal(search(keys(seed=1)).visit_count, search(keys()).visit_count)


@three_searches
def test_keys_of_another_generator(name):
    assert shapes(name, random_toy()[1], jax.random.key(0, impl="rbg")).action.shape == (ROOTS,)


class Featured(TableGame):
    def action_features(self, state, action_id):
        return {"pair": jnp.stack([state, action_id + 1])}


@pytest.mark.parametrize(
    ("name", "truncate"), [("puct-4-leaves", "prefix"), ("rmcts", "prefix"), ("gumbel", "prior")]
)
def test_what_the_evaluator_is_given(name, truncate):
    _, toy = random_toy(2, 12, end_turn_action=11)
    roots = np.array([1, 2, np.argmax(toy.tables.terminal)], np.int32)
    calls = []

    def evaluate(leaves):
        jax.debug.callback(calls.append, leaves._replace(key=jax.random.key_data(leaves.key)))
        return toy.evaluate(leaves)

    options = dict(num_simulations=30, max_actions=3, truncate=truncate)
    game = Featured(toy.tables, end_turn_action=11)
    result = SEARCHES[name](game, evaluate, roots, keys(3), **options)
    jax.block_until_ready(result)
    jax.effects_barrier()
    leaves = jax.tree.map(lambda *x: np.concatenate(x), *calls)
    assert (len(calls), len(leaves.state)) == result.stats[:2]
    assert not toy.tables.terminal[leaves.state].any()
    assert_array_equal(leaves.observation[:, 0], leaves.state)
    assert_array_equal(leaves.to_play, toy.tables.player[leaves.state])
    for i, state in enumerate(leaves.state):
        legal = np.flatnonzero(toy.tables.legal[state]).tolist()
        kept, ids = legal, list(range(12))
        if truncate == "prefix":
            kept = [*legal[:2], 11] if 11 in legal[3:] else legal[:3]
            ids = [*kept, -1, -1][:3]
        assert leaves.action_id[i].tolist() == ids
        assert leaves.action_mask[i].tolist() == [a in kept for a in ids]
        assert leaves.legal_action_count[i] == len(kept)
        assert leaves.total_legal_action_count[i] == len(legal)
        assert leaves.action_truncated[i] == (kept != legal)
        features = [[state, a + 1] if a in kept else [0, 0] for a in ids]
        assert leaves.action_features["pair"][i].tolist() == features
    evaluated = result.stats.nodes - result.stats.terminal_nodes
    assert len(np.unique(leaves.key, axis=0)) >= evaluated


@three_searches
@pytest.mark.parametrize(
    ("players", "change", "message"),
    [
        (2, lambda x, v: (x, v[:, None]), r"value must have shape \[L\] = "),
        (2, lambda x, v: (x, v[0]), r"value must have shape \[L\] = "),
        (3, lambda x, v: (x, v[:, 0]), r"value must have shape \[L, P\] = "),
        (2, lambda x, v: (x[:, :3], v), r"logits must have shape \[L, A\] = "),
        (2, lambda x, v: x, r"returns \(logits, value\)"),
    ],
)
def test_wrong_evaluator_outputs_name_the_shape(name, players, change, message):
    _, toy = random_toy(players)
    with pytest.raises((ValueError, TypeError), match=message):
        shapes(name, toy, evaluate=lambda leaves: change(*toy.evaluate(leaves)))


BAD_EVERYWHERE = [
    ("num_simulations", 0, ValueError),
    ("num_simulations", -3, ValueError),
    ("num_simulations", 2.5, TypeError),
    ("max_actions", 0, ValueError),
    ("truncate", "top", ValueError),
]
BAD_EXPLORATION = [
    ("c_puct", -1, ValueError),
    ("c_puct", np.nan, ValueError),
    ("c_puct", np.ones(3), ValueError),
    ("c_puct", "high", TypeError),
    ("temperature", None, TypeError),
    ("temperature", -1, ValueError),
    ("dirichlet_fraction", 1.5, ValueError),
    ("dirichlet_alpha", 0, ValueError),
]


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        *((name, *bad) for name in ("puct", "rmcts", "gumbel") for bad in BAD_EVERYWHERE),
        *((name, *bad) for name in ("puct", "rmcts") for bad in BAD_EXPLORATION),
        ("puct", "first_play", "mean", ValueError),
        ("puct", "leaves_per_call", 0, ValueError),
        ("puct", "virtual_loss", -1, ValueError),
        ("puct", "capacity", 0, ValueError),
        ("rmcts", "rounds", 0, ValueError),
        ("rmcts", "chunk_sizes", [8, 0], ValueError),
        ("rmcts", "posterior", lambda prior, q, lam: lam, ValueError),
        ("gumbel", "max_considered_actions", 0, ValueError),
        ("gumbel", "gumbel_scale", -1, ValueError),
        ("gumbel", "value_scale", np.inf, ValueError),
    ],
)
def test_a_bad_option_is_named(name, option, value, error):
    with pytest.raises(error, match=option.removesuffix("s").replace("_", ".")):
        shapes(name, random_toy()[1], **{option: value})


@three_searches
def test_bad_roots_and_keys(name):
    _, toy = random_toy()
    with pytest.raises(TypeError, match="must be a JAX key"):
        shapes(name, toy, 0)
    with pytest.raises(ValueError, match="one a root"):
        shapes(name, toy, keys(3))
    with pytest.raises(TypeError, match="structure"):
        shapes(name, with_roots(toy, (toy.roots, toy.roots)))
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda n: shapes(name, toy, num_simulations=n))(4)
    with pytest.raises(TypeError, match=r"ConnectFour\(\)"):
        SEARCHES[name](ConnectFour, toy.evaluate, toy.roots, keys(), num_simulations=4)


@pytest.mark.parametrize(("players", "expected"), [(2, -0.225), (3, (0.225, -0.225, 1.575))])
def test_rollouts_average_random_play(players, expected):
    pay = lambda x: (x, -x, 7 * x)[:players]
    gamble = lottery((0.75, end(*pay(1))), (0.25, end(*pay(-1))))
    gamble.reward = pay(-0.05)
    root = Position({0: end(*pay(0)), 3: gamble}, player=1, reward=pay(5))
    toy = build([root], num_actions=4, num_players=players, num_outcomes=2, discount=0.5)
    evaluate = jaxmcts.rollout_evaluator(toy.game, num_rollouts=2000)
    value = jax.jit(evaluate)(leaves_of(toy.game, np.zeros(8, np.int32)))[1]
    assert_allclose(np.mean(value, 0), expected, rtol=0.12)
    assert len(np.unique(value, axis=0)) > 1


def leaves_of(game, states):
    fields = dict.fromkeys(jaxmcts.Leaves._fields) | dict(state=states, key=keys(len(states)))
    mask, mover = (jax.vmap(f)(states) for f in (game.legal_actions, game.to_play))
    return jaxmcts.Leaves(**fields | dict(action_mask=mask, to_play=mover))


def test_a_rollout_stops_after_max_steps():
    position = Position(reward=1)
    position.moves[0] = position
    toy = build([position], num_actions=1, num_players=1)
    evaluate = jaxmcts.rollout_evaluator(toy.game, max_steps=7)
    assert_array_equal(evaluate(leaves_of(toy.game, toy.roots))[1], [7])


@pytest.mark.parametrize(
    ("name", "evaluator"),
    [("puct", jaxmcts.uniform_evaluator), ("rmcts-4-rounds", jaxmcts.rollout_evaluator)],
)
def test_untrained_evaluators_block_a_threat(name, evaluator):
    game = ConnectFour()
    state = functools.reduce(game.step, [0, 5, 0, 5, 0], game.init(jax.random.key(0)))
    result = SEARCHES[name](game, evaluator(game), state, jax.random.key(0), num_simulations=1000)
    assert result.action == 0


@three_searches
def test_the_principal_variation_is_best_play(name):
    last = Position({0: end(-1, 1), 2: end(0.5, -0.5)})
    reply = Position({1: end(1, -1), 3: last}, player=1)
    result = run(name, pack([Position({0: end(-1, 1), 2: reply})]))
    lines = jaxmcts.principal_variation(result, 5)
    assert lines[:, 0].tolist() == [2] * ROOTS
    if name != "rmcts":  # Its visits follow the prior.
        assert_array_equal(lines[0], [2, 3, 2, -1, -1])


@three_searches
def test_the_principal_variation_is_a_path_to_a_leaf(name):
    _, toy = random_toy(2, 12, end_turn_action=11)
    result = run(name, toy, max_actions=3, truncate="prior")
    for t, line in enumerate(np.asarray(jaxmcts.principal_variation(result, BUDGET))):
        assert line[0] == result.action[t]
        node = 0
        for action in line[line >= 0]:
            node = children(result.tree, t, node)[action]
        assert not children(result.tree, t, node)


@pytest.mark.parametrize("maker", [jaxmcts.uniform_evaluator, jaxmcts.rollout_evaluator])
def test_an_evaluators_maker_is_not_taken_for_an_evaluator(maker):
    _, toy = random_toy()
    with pytest.raises(TypeError, match=rf"give the search {maker.__name__}\(game\)"):
        jaxmcts.puct(toy.game, maker, toy.roots, jax.random.key(0), num_simulations=2)
