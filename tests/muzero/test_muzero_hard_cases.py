"""Small models whose right answers are known."""

import functools

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest
from learned_models import POLICIES, QUIET, blank_tables, table_search

import jaxmcts.muzero as ours
from jaxmcts import Status

CASES = "extra_turn cycle masked huge hopeless nan_value nan_logit nan_invalid stuck sparse".split()
END, FOLLOW_UP, POISON, SPARSE_BELOW = range(len(CASES), len(CASES) + 4)


def cases():
    """One model with a root for each case, and their invalid actions."""
    tables, at = blank_tables(len(CASES) + 4, 4), CASES.index
    invalid = np.zeros((len(CASES), 4), bool)

    def edge(state, action, after, reward=0, discount=1):
        for name, x in dict(next=after, reward=reward, discount=discount).items():
            tables[name][state, action] = x

    edge(at("extra_turn"), 0, END, 0, 0)
    edge(at("extra_turn"), 1, FOLLOW_UP)
    edge(FOLLOW_UP, slice(None), END, 1, 0)
    tables["value"][FOLLOW_UP] = 1
    invalid[at("extra_turn"), 2:] = True
    tables["logits"][at("masked")], invalid[at("masked"), :2] = (9, 9, -5, -4), True
    tables["logits"][at("huge")], invalid[at("huge"), ::3] = (1000, 0, 0, 0), True
    tables["logits"][at("hopeless")], invalid[at("hopeless"), 0] = -np.inf, True
    edge(at("nan_value"), slice(None), POISON, np.inf)
    tables["value"][POISON] = np.nan
    tables["logits"][at("nan_logit"), 1] = np.nan
    edge(at("nan_invalid"), slice(None), END)
    tables["logits"][at("nan_invalid"), 1], invalid[at("nan_invalid"), 1] = np.nan, True
    invalid[at("stuck")] = True
    # Below this root, only actions 1 and 3 are legal, and the others would pay.
    edge(at("sparse"), slice(None), SPARSE_BELOW)
    edge(SPARSE_BELOW, slice(0, None, 2), END, 5, 0)
    tables["logits"][SPARSE_BELOW, ::2] = -np.inf, np.finfo(np.float32).min
    return tables, invalid


@pytest.mark.parametrize("policy", POLICIES)
def test_a_batch_of_hard_roots(policy):
    tables, invalid = cases()
    at, roots = CASES.index, np.arange(len(CASES))

    @jax.jit
    def search(noise, temperature):
        options = dict(dirichlet_fraction=noise, temperature=temperature)
        options = dict(gumbel_scale=noise) if "gumbel" in policy else options
        output = table_search(policy, tables, roots, 48, invalid, **options)
        tree = output.search_tree
        priors = jnp.exp(tree.children_prior_logits[:, 0])
        return output.action, output.action_weights, tree.summary(), tree.status, priors

    live = roots != at("stuck")
    for settings in [(0.25, 50.0), (1.0, 1e-6), (0.0, 0.0)]:
        action, weights, summary, status, priors = jax.device_get(search(*settings))
        assert not invalid[roots, action][live].any()
        assert action[at("stuck")] == -1
        assert not weights[invalid].any()
        assert not summary.visit_counts[invalid].any()
        np.testing.assert_allclose(weights.sum(-1), live, atol=1e-5)
        np.testing.assert_allclose(priors.sum(-1), live, atol=1e-5)
        np.testing.assert_array_equal(summary.visit_counts.sum(-1), 48 * live)
        assert all(np.isfinite(x).all() for x in summary.values())
        flagged = {CASES[i]: status[i] for i in np.flatnonzero(status)}
        faulty = dict.fromkeys(["nan_value", "nan_logit"], Status.NON_FINITE)
        assert flagged == faulty | {"stuck": Status.TERMINAL_ROOT}
    assert action[at("extra_turn")] == 1
    assert summary.qvalues[at("extra_turn"), 1] == pytest.approx(1)
    assert summary.value[at("sparse")] == 0
    np.testing.assert_allclose(priors[at("masked")], [0, 0, 0.269, 0.731], atol=1e-3)
    np.testing.assert_allclose(priors[at("huge")], [0, 0.5, 0.5, 0], atol=1e-6)
    np.testing.assert_allclose(priors[at("hopeless")], [0, 1 / 3, 1 / 3, 1 / 3], atol=1e-6)


@pytest.mark.parametrize("policy", POLICIES)
def test_half_precision_and_a_long_chain(policy):
    """Root 0 is worth 0.9 throughout. Root 1 starts a forced chain that pays after 300 moves."""
    tables = blank_tables(302, 1)
    tables["value"][0] = 0.9
    tables["next"][1:301, 0] += 1
    tables["reward"][300] = 1
    half = {k: x if k == "next" else jnp.asarray(x, jnp.bfloat16) for k, x in tables.items()}
    tree = table_search(policy, half, [0, 1], 800, **QUIET[policy]).search_tree
    value = jax.jit(lambda tree: tree.summary().value)(tree)
    assert value.dtype == np.float32
    assert value[0] == pytest.approx(0.9, abs=2e-3)
    steps = 599 if "stochastic" in policy else 300  # The last afterstate sees the reward.
    assert value[1] == pytest.approx((801 - steps) / 801, abs=1e-3)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_simulation_gives_the_masked_prior(policy):
    tables, invalid = cases()
    root = [CASES.index("masked")]
    output = table_search(policy, tables, root, 0, invalid[root], **QUIET[policy])
    np.testing.assert_allclose(output.action_weights, [[0, 0, 0.269, 0.731]], atol=1e-3)
    assert output.action[0] in (2, 3)


def test_root_noise_lands_on_valid_actions():
    invalid = np.arange(4672)[None] % 234 != 0
    output = table_search("muzero_policy", blank_tables(1, 4672), [0], 0, invalid)
    weights = np.asarray(output.action_weights)
    assert not weights[invalid].any()
    assert weights[~invalid].min() == pytest.approx(0.75 / 20, abs=1e-3)
    assert weights.max() > 0.06


@pytest.mark.parametrize("policy", ["gumbel_muzero_policy", "muzero_policy"])
def test_equal_moves_are_chosen_equally_often(policy):
    roots = np.zeros(4000, np.int32)
    search = jax.jit(
        lambda key: table_search(policy, blank_tables(1, 40), roots, 8, key=key).action
    )
    actions = search(jax.random.key(3))
    np.testing.assert_array_equal(actions, search(jax.random.key(3)))
    assert abs(np.bincount(actions, minlength=40) - 100).max() < 45


def test_chance_is_averaged():
    """Action 0 is a safe 0. Action 1 pays +1 with chance 0.3, and else -1."""

    def decision_fn(_, __, action, state):
        logits = jnp.log(jnp.tile(jnp.array([0.3, 0.7]), (len(action), 1)))
        output = ours.DecisionRecurrentFnOutput(chance_logits=logits, afterstate_value=0.0 * action)
        return output, action

    def chance_fn(_, __, outcome, action):
        zeros = 0.0 * action
        output = ours.ChanceRecurrentFnOutput(
            action_logits=jnp.zeros((len(action), 2)),
            value=zeros,
            reward=action * (1.0 - 2 * outcome),
            discount=zeros,
        )
        return output, zeros

    zeros = jnp.zeros(32)
    root = ours.RootFnOutput(prior_logits=jnp.zeros((32, 2)), value=zeros, embedding=zeros)
    bounded = functools.partial(mctx.qtransform_by_min_max, min_value=-1, max_value=1)
    output = ours.stochastic_muzero_policy(
        (), jax.random.key(0), root, decision_fn, chance_fn, 600, qtransform=bounded, temperature=0
    )
    assert not output.action.any()
    np.testing.assert_allclose(output.search_tree.summary().qvalues[:, 1], -0.4, atol=0.06)


def test_rmcts_has_the_recursions_values_at_any_scale():
    """The root's actions pay 1, or lead on to a choice between -3 and 2, discounted by 0.9."""
    tables = blank_tables(3, 2)
    tables["next"][:2] = (2, 1), (2, 2)
    tables["discount"][:2] = (0, 0.9), (0, 0)
    tables["reward"][:2] = (1, 0), (-3, 2)

    def node(q, budget):
        lam = 1.25 * np.ptp(q) / budget**0.5
        low, high = max(q), max(q) + lam
        for _ in range(60):
            u = (low + high) / 2
            policy = lam * 0.5 / (u - np.array(q))
            low, high = (u, high) if policy.sum() > 1 else (low, u)
        return policy, budget * (policy @ q) / (budget + 1)

    policy, value = node([1, 0.9 * node([-3, 2], 500)[1]], 1002)

    @jax.jit
    def search(scale):
        scaled = tables | {"reward": tables["reward"] * scale}
        output = table_search("rmcts_policy", scaled, [0], 1002, dirichlet_fraction=0)
        return output.action_weights[0], output.search_tree.summary().value[0] / scale

    for scale in (1e-5, 1.0, 1e5):
        np.testing.assert_allclose(np.hstack(search(scale)), [*policy, value], atol=1e-4)


def test_rmcts_in_rounds_stops_at_max_depth():
    tables = blank_tables(2, 2)
    tables["next"][:], tables["value"][1], tables["reward"][0] = 1, 4, (0, 1)
    tables["reward"][1], tables["discount"][:] = 100, 0.5
    output = table_search("rmcts_policy", tables, [0], 30, max_depth=1, rounds=3, temperature=0)
    tree = output.search_tree
    assert output.action == 1
    assert ((tree.node_visits > 0).sum(), tree.summary().visit_counts.sum()) == (3, 30)
    np.testing.assert_allclose(tree.summary().qvalues, [[2, 3]], atol=1e-5)
    np.testing.assert_allclose(tree.children_rewards[0, 0], [0, 1])
    np.testing.assert_allclose(tree.children_values[0, 0], [4, 4])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(simulations=-1), ValueError, "num_simulations must be at least 0"),
        (dict(max_depth=0), ValueError, "max_depth must be at least 1"),
        (dict(invalid=np.zeros(2)), ValueError, r"invalid_actions must have shape \[B, A\]"),
        (dict(value=np.zeros((1, 1))), ValueError, r"root.value must have shape \[B\]"),
        (dict(reward=np.zeros((1, 2, 1))), ValueError, r"reward must have shape \[B\]"),
        (dict(temperature=-1), ValueError, "temperature must be at least 0"),
        (dict(key=0), TypeError, "key must be a JAX key"),
        (dict(qtransform="mix"), TypeError, "qtransform must be a function"),
        (dict(qtransform=lambda tree, node: 0.0), ValueError, r"must return shape \[A\]"),
        (dict(qtransform=ours.qtransform_by_min_max), TypeError, "min_value"),
        (
            dict(
                qtransform=functools.partial(ours.qtransform_by_min_max, min_value=1, max_value=1)
            ),
            ValueError,
            "min_value must be below max_value",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    options, tables = {"simulations": 4} | changes, blank_tables(1, 2)
    tables = {name: options.pop(name, table) for name, table in tables.items()}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: table_search("muzero_policy", tables, [0], **options))
