"""Small inputs that searches are known to get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    BUDGET,
    ROOTS,
    SEARCHES,
    assert_same,
    assert_sound,
    every_search,
    keys,
    pack,
    pick,
    random_toy,
    run,
    three_searches,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, build, end

import jaxmcts
from jaxmcts import Status


def draws(*actions, **fields):
    return Position({action: end(0, 0) for action in actions}, **fields)


@every_search
def test_a_move_that_keeps_the_turn_wins_from_either_seat(name):
    def position(seat):
        win = end(*np.roll([1, -1], seat), player=1 - seat)
        return Position({0: end(0, 0), 1: Position({0: win}, seat)}, seat)

    result = run(name, pack([position(0), position(1)]), keys()[np.arange(ROOTS) // 2])
    assert_array_equal(result.action, 1)
    assert np.all(result.q_value[:, 1] > 0.9) and np.all(result.value > 0.4)
    assert_allclose(result.value[::2], result.value[1::2], atol=1e-6)
    assert_allclose(result.policy[::2], result.policy[1::2], atol=1e-6)


@three_searches
def test_sparse_action_ids_search_as_dense_ones(name):
    def root(lose, win):
        won = Position({lose: end(-1, 1), win: end(1, -1)})
        return Position({0: end(0, 0), 1: won})

    dense = run(name, pack([root(0, 1)]))
    for options in ({}, dict(max_actions=2)):
        wide = run(name, pack([root(7, 49)], num_actions=50), **options)
        assert_array_equal(wide.action, 1)
        assert set(np.unique(wide.tree.action)) == {-1, 0, 1, 7, 49}
        assert_array_equal(wide.visit_count[:, :4], dense.visit_count)
        assert_allclose(wide.value, dense.value, atol=1e-6)


@every_search
def test_two_states_that_lead_to_each_other(name):
    first = Position(value=(0.5, -0.5))
    first.moves[0] = second = Position({2: first, 3: first}, player=1, value=(0.5, -0.5))
    toy = pack([first, second])
    result = run(name, toy)
    assert_sound(toy, result)
    assert_allclose(result.value[:2], [0.5, -0.5], atol=1e-5)


@every_search
def test_the_payoff_at_the_end_of_a_long_chain_is_seen(name):
    position = end(1)
    for _ in range(300):
        position = Position({1: position})
    toy = pack([position], num_players=1)
    result = run(name, toy, num_simulations=1003)
    assert_sound(toy, result, 1003)
    assert_array_equal(result.tree.size, 301)
    proven = name == "rmcts-4-rounds"  # The others average in the chain's 300 evaluations of 0.
    assert_allclose(result.value, 1 if proven else 703 / 1003, atol=1e-4)


@every_search
def test_nothing_at_or_below_a_terminal_state_is_evaluated(name):
    win = end(1, -1)
    win.moves, win.value, win.logits = {0: draws(0, value=np.nan)}, np.nan, np.nan
    toy = pack([Position({0: draws(0, player=1), 2: win})])
    result = run(name, toy)
    assert_sound(toy, result)
    assert_array_equal(result.action, 2)
    assert_allclose(result.q_value[:, 2], 1, atol=1e-6)


@every_search
def test_three_players_each_seek_their_own_return(name):
    choice = Position({0: end(1, 0.5, 0), 1: end(-1, 0, 0)}, player=1)
    result = run(name, pack([Position({0: end(0.2, 0, 0), 1: choice})], num_players=3))
    assert_array_equal(result.action, 1)


def root_prior(result, num_actions=4):
    prior, ids = np.maximum(result.tree.prior[:, 0], 0), result.tree.action_id
    if ids is None:
        return prior
    return np.stack([(prior * (ids[:, 0] == a)).sum(-1) for a in range(num_actions)], -1)


@three_searches
@pytest.mark.parametrize("kept", [2, 3])
def test_truncation_ranks_only_legal_logits(name, kept):
    shape = dict(num_actions=50) if kept == 2 else dict(num_actions=12, end_turn_action=11)
    toy = pack([draws(2, 3, logits={0: 9, 1: 9, 2: -5, 3: -4})], **shape)
    result = run(name, toy, max_actions=kept, **({} if kept == 2 else dict(truncate="prior")))
    assert_sound(toy, result)
    assert_allclose(root_prior(result)[0], [0, 0, 0.269, 0.731], atol=1e-3)
    assert_array_equal(result.tree.size, 3)


@every_search
def test_extreme_logits(name):
    inf = np.inf
    cases = [
        ((1000, 0, 0, 0), (1, 2), (0, 0.5, 0.5, 0)),
        ((0, -inf, -inf, -inf), (1, 2, 3), (0, 1 / 3, 1 / 3, 1 / 3)),
        ((np.nan, 0, 0, inf), (1, 2), (0, 0.5, 0.5, 0)),
        ((-inf, 3, 0, 0), (0, 1), (0, 1, 0, 0)),
        ((1e30, -1e30, 1e30, 0), (0, 1, 2), (0.5, 0, 0.5, 0)),
    ]
    toy = pack([draws(*legal, logits=logits) for logits, legal, _ in cases])
    result = run(name, toy)
    assert_sound(toy, result)
    assert_allclose(root_prior(result)[: len(cases)], [case[2] for case in cases], atol=1e-6)


@every_search
def test_non_finite_output_flags_only_its_own_root(name):
    faults = [dict(value=x) for x in (np.nan, np.inf, -np.inf)]
    faults += [dict(logits={1: np.nan}), dict(logits=np.nan)]

    def toy_of(faults):
        roots = [draws(1, 2, **fault) for fault in faults]
        roots += [Position({1: draws(1, 2, **fault), 3: end(0, 0)}) for fault in faults]
        return pack(roots + random_toy()[0])

    toy, bad = toy_of(faults), 2 * len(faults)
    result, clean = run(name, toy), run(name, toy_of([{}] * len(faults)))
    assert_array_equal(result.status[:bad], Status.NON_FINITE)
    assert toy.tables.legal[toy.roots, result.action].all() and np.all(result.action >= 0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert_same(pick(result, slice(bad, None)), pick(clean, slice(bad, None)), tree=True)


@pytest.mark.parametrize(
    ("name", "dtype"), [("puct", "bfloat16"), ("rmcts", "bfloat16"), ("gumbel", "float16")]
)
def test_half_precision_outputs_are_summed_in_float32(name, dtype):
    position = Position()
    position.moves = {0: position, 1: position}
    toy = build([position], num_actions=2, num_players=1)

    def evaluate(leaves):
        return jnp.zeros(leaves.action_id.shape, dtype), jnp.full(len(leaves.state), 0.9, dtype)

    result = SEARCHES[name](toy.game, evaluate, 0, jax.random.key(0), num_simulations=800)
    assert_allclose(result.value, float(jnp.asarray(0.9, dtype)), atol=1e-4)
    assert result.value.dtype == result.policy.dtype == result.q_value.dtype == np.float32
    assert result.visit_count.dtype == np.int32 and result.visit_count.sum() == 799


@pytest.mark.parametrize("name", ["puct-4-leaves", "rmcts-4-rounds", "gumbel"])
def test_one_simulation_gives_the_masked_prior(name):
    toy = pack([draws(1, 3, logits=(5, 0, 0, 1), value=(0.25, -0.25))])
    result = run(name, toy, num_simulations=1)
    assert_sound(toy, result, 1)
    assert_allclose(result.policy[0], [0, 0.269, 0, 0.731], atol=1e-3)
    assert_allclose(result.value, 0.25)
    assert np.mean(result.action == 3) > (0.5 if name == "gumbel" else 0.99)


@every_search
def test_finished_roots_among_live_ones(name):
    over = end(1, -1)
    over.moves = {0: end(0, 0)}
    live = random_toy()[0]
    result = run(name, pack([over, Position(value=np.nan), *live[2:]]))
    assert_array_equal(result.action[:2], -1)
    assert_array_equal(result.status[:2], Status.TERMINAL_ROOT)
    for field in ("policy", "value", "q_value", "visit_count"):
        assert_array_equal(getattr(result, field)[:2], 0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert_same(pick(result, slice(2, None)), pick(run(name, random_toy()[1]), slice(2, None)))
    assert_array_equal(jaxmcts.principal_variation(result, 3)[:2], -1)


@every_search
def test_a_batch_of_only_finished_roots(name):
    result = run(name, pack([end(1, -1)]))
    assert_array_equal(result.action, -1)
    assert result.stats.nodes == result.stats.terminal_nodes == ROOTS


@pytest.mark.parametrize("name", ["puct", "rmcts"])
@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-44, 50, 1e30])
def test_any_temperature_gives_a_legal_action(name, temperature):
    _, toy = random_toy()
    result = run(name, toy, temperature=temperature)
    assert_sound(toy, result)
    chosen = result.policy[np.arange(ROOTS), result.action]
    assert np.all(chosen > 0)
    if temperature < 1:
        assert_allclose(chosen, result.policy.max(-1), rtol=1e-4)


@pytest.mark.parametrize("name", ["puct", "rmcts"])
@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_actions_follow_the_tempered_policy(name, temperature):
    toy = pack([draws(0, 2, 3, logits=(0, 0, 1, 2))])
    results = [run(name, toy, keys(seed=i), temperature=temperature) for i in range(32)]
    actions = np.concatenate([result.action for result in results])
    weights = results[0].policy.mean(0) ** (1 / temperature)
    assert_allclose(np.bincount(actions) / len(actions), weights / weights.sum(), atol=0.05)


@pytest.mark.parametrize(("name", "max_actions"), [("puct", 32), ("rmcts", None)])
def test_root_noise_lands_on_legal_actions_and_is_drawn_once(name, max_actions):
    legal = list(range(100, 4100, 200))
    root = draws(*legal, logits={legal[0]: 20})
    toy = build([root] * 8, num_actions=4672, num_players=2)
    options = dict(max_actions=max_actions, dirichlet_alpha=np.repeat([1e4, 1e-3], 4))
    result = run(name, toy, num_simulations=201, dirichlet_fraction=1, **options)
    assert_sound(toy, result, 201)
    # Flat noise replaces the peaked prior. Peaked noise would look flat if it were drawn again.
    assert_allclose(result.visit_count[:4, legal], 10, atol=1)
    assert np.all(result.visit_count[4:].max(-1) > 60)
    assert_allclose(result.tree.prior[:, 0].max(-1), 1, atol=1e-5)


def test_root_noise_is_dirichlet():
    """With one simulation, the policy is the noisy prior."""
    legal, count = [0, 2, 3, 5], 20_000
    toy = build([draws(*legal, logits={0: 1})], num_actions=6, num_players=2)
    alpha = np.float32([0.03, 0.3, 1, 10])[:, None].repeat(count, 1)
    options = dict(num_simulations=1, dirichlet_fraction=0.25, dirichlet_alpha=alpha)
    roots = np.zeros(alpha.shape, np.int32)
    policy = jaxmcts.puct(toy.game, toy.evaluate, roots, jax.random.key(0), **options).policy
    prior = np.exp([1, 0, 0, 0]) / (np.e + 3)
    noise = (np.float64(policy)[..., legal] - 0.75 * prior) / 0.25
    assert_allclose(noise.sum(-1), 1, atol=1e-5)
    for sample, a in zip(noise, alpha[:, 0]):
        truth = np.random.default_rng(0).dirichlet([a] * 4, count)
        for point in (0.01, 0.1, 0.2, 0.3, 0.5, 0.9):
            assert_allclose((sample < point).mean(0), (truth < point).mean(), atol=0.02)


def test_gumbel_chooses_equal_moves_equally_often():
    toy = pack([draws(*range(5, 45))], num_actions=50)
    actions = np.concatenate([run("gumbel", toy, keys(seed=i)).action for i in range(60)])
    counts = np.bincount(actions, minlength=45)[5:]
    assert counts.sum() == 60 * ROOTS
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 90  # Chi-squared, 39 degrees.
    assert_array_equal(run("gumbel", toy, keys(seed=0)).action, actions[:ROOTS])
    assert_array_equal(run("gumbel", toy).visit_count.sum(-1), BUDGET - 1)
