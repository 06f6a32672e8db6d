"""RMCTS against the paper's toy, a plain-Python recursion and the authors' code."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import plain_search
import pytest
from harness import (
    BUDGET,
    ROOTS,
    assert_same,
    assert_sound,
    children,
    keys,
    pack,
    play,
    random_toy,
    run,
)
from numpy.testing import assert_allclose
from toys import Position, end

import jaxmcts
from jaxmcts.games import ConnectFour, DotsAndBoxes, Othello


def assert_matches(result, positions, players, weights=None, **options):
    tree = result.tree
    for t, root in enumerate(positions):

        def shares_at(path, t=t):
            node = 0
            for action in path:
                node = children(tree, t, node)[action]
            return {a: int(tree.visits[t, c]) for a, c in children(tree, t, node).items()}

        c_puct = 1.0 if weights is None else weights[t]
        value, policy, q = plain_search.rmcts(
            root, BUDGET, shares_at, players, c_puct=c_puct, **options
        )
        dense = lambda numbers: [numbers.get(a, 0) for a in range(result.policy.shape[1])]
        assert_allclose(result.value[t], value[root.player], atol=1e-4)
        assert_allclose(result.q_value[t], dense(q), atol=1e-4)
        assert_allclose(result.policy[t], dense(policy), atol=3e-4)
        assert result.action[t] == result.policy[t].argmax()


def test_the_papers_toy():
    below = Position({0: end(-3), 1: end(2)})
    toy = pack([Position({0: end(1), 1: below})], num_players=1)
    result = run("rmcts", toy, num_simulations=1003)
    assert_allclose(result.policy[:, :2], [[0.015958, 0.984042]] * ROOTS, atol=1e-4)
    assert_allclose(result.q_value[:, :2], [[1, 1.973792]] * ROOTS, atol=1e-4)
    assert_allclose(result.value, 1.956300, atol=1e-4)


def test_the_posterior_at_the_toys_inner_node():
    policy = jaxmcts.regularized_posterior(jnp.full(2, 0.5), jnp.array([-3.0, 2]), 500**-0.5)
    assert_allclose(policy, [0.004452, 0.995548], atol=1e-5)


def test_the_posterior_at_extreme_priors_and_scales():
    rng = np.random.default_rng(0)
    prior = np.exp(rng.uniform(-25, 0, (200, 9)) * rng.random((200, 1)))
    prior = np.float32(prior / prior.sum(-1, keepdims=True))
    q = np.float32(rng.normal(size=(200, 9)) * 10 ** rng.uniform(-3, 3, (200, 1)))
    lam = np.float32(10 ** rng.uniform(-3, 2, 200))
    got = jax.jit(jax.vmap(jaxmcts.regularized_posterior))(prior, q, lam)
    rows = zip(*(np.float64(x) for x in (prior, q, lam)))
    assert_allclose(got, [plain_search.regularized_posterior(*row) for row in rows], atol=1e-4)


@pytest.mark.parametrize(
    ("players", "members"), [(1, dict(discount=0.9)), (2, {}), (3, {}), (16, dict(discount=0.95))]
)
def test_random_games(players, members):
    positions, toy = random_toy(players, **members)
    weights = np.linspace(0.5, 4, ROOTS)
    result = run("rmcts", toy, c_puct=weights)
    assert_sound(toy, result)
    assert_matches(result, positions, players, weights, **members)


@pytest.mark.parametrize("truncate", ["prior", "prefix"])
def test_truncated_random_games(truncate):
    positions, toy = random_toy(2, 12, end_turn_action=11)
    options = dict(max_actions=3, truncate=truncate)
    assert_matches(run("rmcts", toy, **options), positions, 2, keep=11, **options)


def by_rank(prior, q, lam):
    """A posterior that sorts: each action weighs half as much as the next better one."""
    ranks = jnp.argsort(jnp.argsort(jnp.where(prior > 0, -q, jnp.inf), stable=True))
    return 0.5 ** ranks.astype(jnp.float32)


@pytest.mark.parametrize(
    ("posterior", "plain"),
    [
        (jaxmcts.softmax_posterior, plain_search.softmax_posterior),
        (by_rank, lambda prior, q, lam: 0.5 ** np.argsort(np.argsort(-q, stable=True))),
    ],
    ids=["softmax", "sorting"],
)
def test_other_posteriors(posterior, plain):
    positions, toy = random_toy()
    assert_matches(run("rmcts", toy, posterior=posterior), positions, 2, posterior=plain)


def test_shares_are_unbiased():
    prior = np.array([0.004, 0.1, 0.296, 0.6])
    toy = pack([Position({a: end(0, 0) for a in range(4)}, logits=np.log(prior))])
    visits = np.concatenate([run("rmcts", toy, keys(seed=i)).visit_count for i in range(16)])
    assert_allclose(visits.mean(0), prior * (BUDGET - 1), atol=0.08)


def test_rounds_send_the_budget_where_returns_are_good():
    win, loss = (Position({0: end(x, -x)}, player=1, value=(x / 2, -x / 2)) for x in (1, -1))
    toy = pack([Position({0: loss, 1: win})])
    assert np.all(run("rmcts", toy).visit_count[:, 1] <= BUDGET // 2)
    assert np.all(run("rmcts-4-rounds", toy).visit_count[:, 1] > 0.6 * BUDGET)


@pytest.mark.parametrize("name", ["rmcts", "rmcts-4-rounds"])
def test_chunks_and_repeats_change_nothing(name):
    _, toy = random_toy()
    merged, apart = run(name, toy), run(name, toy, skip_repeats=False, chunk_sizes=(3, 50))
    assert_same(merged, apart, tree=True)
    assert apart.stats.evaluator_rows >= apart.stats.nodes - apart.stats.terminal_nodes


def test_repeats_are_evaluated_once_unless_the_evaluator_reads_its_key():
    _, toy = random_toy()
    options = dict(num_simulations=BUDGET, rounds=1, skip_repeats=True, chunk_sizes=[8])

    def noisy(leaves):
        return toy.evaluate(leaves)[0], jax.vmap(jax.random.uniform)(leaves.key)

    plain, sampled = (
        jax.device_get(jaxmcts.rmcts(toy.game, evaluate, toy.roots, keys(), **options))
        for evaluate in (toy.evaluate, noisy)
    )
    assert plain.stats.evaluator_rows < plain.stats.nodes / 3
    live = (sampled.tree.visits > 0) & ~toy.tables.terminal[sampled.tree.state]
    assert len(np.unique(sampled.tree.estimate[live])) > 0.99 * live.sum()


def box_lead(leaves):
    boxes = leaves.observation.astype(jnp.float32).sum((1, 2))
    return jnp.zeros(leaves.action_mask.shape), boxes[:, 2] - boxes[:, 3]


# Four of the results that Frankston and Howard's C code (MIT licence) gives over 1,000 runs, in
# Dots-and-Boxes on margins with `box_lead`: the budget, c_puct, the value's mean and standard
# deviation, and the likeliest edge with the mean and standard deviation of its weight.
SEVEN_LEFT = [28, 27, 9, 32, 8, 22, 16, 33, 15, 29, 3, 35, 12, 36, 23, 17, 5, 26, 19, 20, 0, 1, 21]
SEVEN_LEFT += [25, 4, 31, 13, 37, 30, 18, 14, 38, 10]
FOUR_LEFT = [20, 27, 14, 32, 9, 0, 37, 19, 24, 11, 35, 34, 39, 6, 16, 22, 8, 3, 17, 21, 4, 25, 26]
FOUR_LEFT += [1, 5, 30, 29, 12, 13, 36, 31, 28, 7, 23, 2, 10]
AUTHORS = [
    (SEVEN_LEFT, 16, 1.0, (4.996163, 0.218512), 6, (0.521607, 0.240093)),
    (SEVEN_LEFT, 256, 2.0, (6.043977, 0.008305), 6, (0.754546, 0.048152)),
    (FOUR_LEFT, 16, 1.0, (-0.791685, 0.135078), 33, (0.917761, 0.005927)),
    (FOUR_LEFT, 256, 2.0, (1.298127, 0.004056), 33, (0.986585, 0.000011)),
]


def test_the_authors_results_that_need_no_network():
    game, runs = DotsAndBoxes(payoff="margin"), 200
    lines, budget, c_puct, *_ = zip(*AUTHORS)
    repeated = lambda x: np.repeat(np.asarray(x)[:, None], runs, 1)
    options = dict(num_simulations=256, budget=repeated(budget), c_puct=repeated(c_puct))
    roots = jax.tree.map(repeated, play(game, lines))
    result = jax.device_get(jaxmcts.rmcts(game, box_lead, roots, jax.random.key(0), **options))
    for i, (*_, value, edge, weight) in enumerate(AUTHORS):
        for ours, (mean, spread) in [(result.value[i], value), (result.policy[i, :, edge], weight)]:
            error = max(spread, ours.std()) * np.sqrt(1 / runs + 1 / 1000)
            assert abs(ours.mean() - mean) <= 5 * error + 2e-4


@pytest.mark.parametrize("budget", [16, 256])
@pytest.mark.parametrize(
    ("name", "game"),
    [
        ("connect_four", ConnectFour()),
        ("othello", Othello(payoff="margin")),
        ("dots_and_boxes", DotsAndBoxes(payoff="margin")),
    ],
)
def test_the_authors_results(shared, paper, name, game, budget):
    cases = json.loads((shared / "data" / "rmcts_reference.json").read_text())
    cases = [case for case in cases if (case["game"], case["num_simulations"]) == (name, budget)]
    evaluate, runs = box_lead if name == "dots_and_boxes" else paper.small_network(name), 200
    states = play(game, [case["moves"] for case in cases])
    roots = jax.tree.map(lambda x: np.repeat(np.asarray(x)[:, None], runs, 1), states)
    options = dict(num_simulations=budget, c_puct=cases[0]["c_puct"], rounds=1)
    result = jaxmcts.rmcts(game, evaluate, roots, jax.random.key(0), **options)
    for i, case in enumerate(cases):
        for field in ("policy", "value"):
            ours, spread = np.float64(getattr(result, field))[i], np.array(case[f"{field}_std"])
            spread = np.maximum(spread, ours.std(0))
            error = spread * np.sqrt(1 / runs + 1 / case["runs"])
            miss = abs(ours.mean(0) - case[f"{field}_mean"])
            assert np.all(miss <= 5 * error + 2e-4), (case["moves"], field, miss, error)
