"""Programs with their own Q-transforms and selection functions, on mctx and on jaxmcts.muzero."""

import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import pytest
from learned_models import QUIET, network_search, random_params

import jaxmcts.muzero as ours
from jaxmcts.muzero import searching
from jaxmcts.platforms import Platform, tracing_for

KEY, ROOTS, ACTIONS = jax.random.key(0), 32, 5
PARAMS = random_params(0, ROOTS, ACTIONS)
INVALID = np.float32(np.arange(ROOTS)[:, None] % 7 == np.arange(ACTIONS))


def squashed(tree, node):
    return jnp.tanh(tree.qvalues(node) - tree.node_values[node]) * (tree.children_visits[node] > 0)


def by_the_whole_tree(tree, node):
    """MuZero's own: between the lowest and the highest value anywhere in the tree."""
    values = jnp.where(tree.node_visits > 0, tree.node_values, tree.node_values[0])
    q = (tree.qvalues(node) - values.min()) / (values.max() - values.min() + 1)
    return jnp.where(tree.children_visits[node] > 0, q, 0)


def ucb(key, tree, node, depth=0):
    """It reads one node, with the logits as the model gave them."""
    visits, logits = tree.children_visits[node], tree.children_prior_logits[node]
    bonus = jnp.sqrt(tree.node_visits[node] / (1 + visits)) * jnp.tanh(logits) ** 2
    scores = (
        tree.qvalues(node)
        + bonus * (1 + depth)
        + tree.extra_data * tree.embeddings["x"][node, 0] * visits
    )
    return jnp.argmax(jnp.where(tree.root_invalid_actions * (node == 0), -jnp.inf, scores))


def sampling(key, tree, node, depth=0):
    return jax.random.categorical(key, tree.children_prior_logits[node] + tree.qvalues(node))


def by_comparison(key, tree, node, depth=0):
    """A comparison of a whole field must not pass for a plain False."""
    return ucb(key, tree, node, depth) * (jnp.sum(tree.parents == 0) % 2)


def with_search(library, at_root, below, **fixed):
    """A library whose `policy` is `search` with these functions."""

    def policy(params, key, root, model, simulations, invalid, **options):
        def noisy(params, key, action, state):
            output, state = model(params, key, action, state)
            return output.replace(
                reward=output.reward + jax.random.normal(key, action.shape)
            ), state

        return library.search(
            *(params, key),
            root=root,
            recurrent_fn=model if "max_depth" in options else noisy,
            root_action_selection_fn=at_root,
            interior_action_selection_fn=below,
            num_simulations=simulations,
            invalid_actions=invalid,
            **{"extra_data": np.linspace(0, 0.1, ROOTS, dtype=np.float32)} | fixed | options,
        )

    return types.SimpleNamespace(**vars(library), policy=policy)


def run(library, policy, key=KEY, **options):
    """The result, and whether the engine found it."""
    with mock.patch.object(searching, "simulate", wraps=searching.simulate) as engine:
        call = lambda: network_search(library, policy, PARAMS, key, 24, INVALID, **options)
        return jax.device_get(jax.jit(call)()), engine.called


def assert_same_trees(got, want, but=()):
    same = (got.action_from_parent == want.action_from_parent).all(1)
    assert same.sum() >= ROOTS - 1  # Rounding may decide a near tie.
    for name in want.keys() - set(but):
        for a, b in zip(*(jax.tree.leaves(tree[name]) for tree in (got, want)), strict=True):
            np.testing.assert_allclose(a[same], b[same], 1e-4, 1e-4, err_msg=name)
    return same


@pytest.mark.parametrize(
    ("select", "options", "platform", "on_engine"),
    [
        (ucb, {}, Platform.CPU, True),
        (ucb, dict(key=jax.random.PRNGKey(1)), Platform.ACCELERATOR, True),
        (ucb, dict(max_depth=2), None, False),
        (sampling, dict(key=jax.random.PRNGKey(1)), None, False),
        (by_comparison, {}, None, False),
    ],
)
def test_own_selection_functions_build_mctxs_trees(select, options, platform, on_engine):
    want, _ = run(with_search(mctx, select, select), "policy", **options)
    with tracing_for(platform):
        got, used_engine = run(with_search(ours, select, select), "policy", **options)
    assert_same_trees(got, want)
    assert used_engine == on_engine


@pytest.mark.parametrize("kind", ["muzero", "gumbel"])
def test_the_stock_selection_functions_build_mctxs_trees(kind):
    def tree(library):
        if kind == "muzero":
            below = functools.partial(library.muzero_action_selection, pb_c_init=2.0)
            return run(with_search(library, functools.partial(below, depth=0), below), "policy")
        halving = dict(num_simulations=24, max_num_considered_actions=4)
        at_root = functools.partial(library.gumbel_muzero_root_action_selection, **halving)
        below = library.gumbel_muzero_interior_action_selection
        extra = library.GumbelMuZeroExtraData(root_gumbel=jax.random.gumbel(KEY, INVALID.shape))
        return run(with_search(library, at_root, below, extra_data=extra), "policy")

    (got, used_engine), (want, _) = tree(ours), tree(mctx)
    assert_same_trees(got, want)
    assert used_engine


@pytest.mark.parametrize("transform", [squashed, by_the_whole_tree])
@pytest.mark.parametrize(
    "policy", ["muzero_policy", "gumbel_muzero_policy", "stochastic_muzero_policy"]
)
def test_own_q_transforms_build_mctxs_trees(policy, transform):
    (got, used_engine), (want, _) = (
        run(x, policy, qtransform=transform, **QUIET[policy]) for x in (ours, mctx)
    )
    same = assert_same_trees(
        got.search_tree, want.search_tree, ["children_prior_logits", "embeddings"]
    )
    np.testing.assert_allclose(got.action_weights[same], want.action_weights[same], atol=1e-4)
    assert "gumbel" not in policy or (got.action == want.action)[same].all()
    assert used_engine == (transform is squashed)


@pytest.mark.parametrize("whole", [False, True])
def test_a_lambda_around_a_stock_transform_may_close_over_what_is_mapped(whole):
    def weights(scale, wrap):
        stock = functools.partial(ours.qtransform_completed_by_mix_value, value_scale=scale)
        own = lambda tree, node: stock(tree, node + 0 if whole else node)
        options = dict(qtransform=own if wrap else stock, gumbel_scale=0.0)
        return network_search(
            ours, "gumbel_muzero_policy", PARAMS, KEY, 12, **options
        ).action_weights

    both = jax.jit(jax.vmap(lambda scale: (weights(scale, True), weights(scale, False))))
    np.testing.assert_allclose(*both(np.float32([0.1, 0.02])), atol=1e-4)


def test_a_tree_can_be_built_and_replaced():
    theirs = run(mctx, "gumbel_muzero_policy")[0].search_tree
    tree = ours.Tree(**jax.device_put(dict(theirs)))
    np.testing.assert_allclose(
        tree.summary().qvalues, jax.device_put(theirs).summary().qvalues, atol=1e-6
    )
    doubled = tree.replace(children_rewards=2 * tree.children_rewards)
    gain = doubled.summary().qvalues - tree.summary().qvalues
    np.testing.assert_allclose(gain, theirs.children_rewards[:, 0], atol=1e-5)


def test_every_public_name_of_mctx_is_here():
    assert set(mctx.__all__) <= set(ours.__all__) and ours.__version__ <= mctx.__version__


@pytest.mark.parametrize(
    ("select", "error", "message"),
    [
        (lambda key, tree, node, depth=0: tree.qvalues(node), ValueError, "must return one action"),
        (lambda key, tree, node, depth=0: tree.visits[node], AttributeError, "visits"),
    ],
)
def test_a_fault_in_a_selection_function_is_raised(select, error, message):
    with pytest.raises(error, match=message):
        run(with_search(ours, select, select), "policy")
