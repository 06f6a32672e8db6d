"""Gumbel search against mctx's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import BUDGET, ROOTS, assert_sound, keys, pack, random_toy, run
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end, random_positions


def mctx_search(toy, considered):
    mctx, tables = pytest.importorskip("mctx"), jax.tree.map(jnp.asarray, toy.tables)

    def predict(state):
        logits = jnp.where(tables.legal[state], tables.logits[state], -1e30)
        return dict(prior_logits=logits, value=tables.value[state, tables.player[state]])

    def step(_, key, action, state):
        child, mover = tables.next[state, action], tables.player[state]
        discount = jnp.where(tables.player[child] == mover, toy.discount, -toy.discount)
        reward = tables.reward[child, mover]
        return mctx.RecurrentFnOutput(reward=reward, discount=discount, **predict(child)), child

    root = mctx.RootFnOutput(embedding=jnp.asarray(toy.roots), **predict(toy.roots))
    options = dict(max_num_considered_actions=considered, gumbel_scale=0.0)
    illegal = ~tables.legal[toy.roots]
    return mctx.gumbel_muzero_policy((), keys()[0], root, step, BUDGET - 1, illegal, **options)


@pytest.mark.parametrize(("actions", "considered", "discount"), [(4, None, 1.0), (12, 5, 0.9)])
def test_without_noise_it_equals_mctx(actions, considered, discount):
    """Mctx knows no terminal states, so the game has none."""
    positions = random_positions(0, 300, num_actions=actions, num_players=2, ending=0)
    toy = pack(positions, num_actions=actions, discount=discount)
    options = {} if considered is None else dict(max_considered_actions=considered)
    ours = run("gumbel", toy, gumbel_scale=0, **options)
    theirs = jax.jit(mctx_search, static_argnums=1)(toy, considered or 16)
    summary = theirs.search_tree.summary()
    assert_sound(toy, ours)
    assert_array_equal(ours.visit_count, summary.visit_counts)
    assert_array_equal(ours.action, theirs.action)
    agree = np.isclose(ours.value, summary.value, atol=1e-4)  # Rounding may decide a deep choice.
    assert agree.sum() >= ROOTS - 2
    assert_allclose(ours.q_value[agree], summary.qvalues[agree], atol=1e-4)
    assert_allclose(ours.policy[agree], theirs.action_weights[agree], atol=1e-4)


def test_between_equal_returns_the_action_follows_the_prior():
    prior = np.array([0.1, 0.2, 0.3, 0.4])
    toy = pack([Position({a: end(0, 0) for a in range(4)}, logits=np.log(prior))])
    results = [run("gumbel", toy, keys(seed=i)) for i in range(40)]
    assert_allclose(results[0].policy[0], prior, atol=1e-5)
    actions = np.concatenate([result.action for result in results])
    assert_allclose(np.bincount(actions) / len(actions), prior, atol=0.04)


def test_equal_returns_leave_the_prior_as_it_is():
    """Means of unequally many visits differ by rounding, which must not be stretched."""
    prior = np.array([0.1, 0.2, 0.3, 0.4])
    root = lambda x: Position(
        {a: end(x, -x) for a in range(4)}, logits=np.log(prior), value=(x, -x)
    )
    result = run("gumbel", pack([root(x) for x in (0.1, 0.3, -0.7, 0.9, 33.3)]))
    assert_allclose(result.policy, [prior] * ROOTS, atol=0.02)


def test_the_scale_of_the_values_does_not_matter():
    _, toy = random_toy()
    larger = toy.with_tables(value=toy.tables.value * 1024, reward=toy.tables.reward * 1024)
    assert_array_equal(run("gumbel", larger).visit_count, run("gumbel", toy).visit_count)
