"""The same programs, run on mctx and on jaxmcts.muzero."""

import dataclasses
import functools
import inspect

import jax
import mctx
import numpy as np
import pytest
from learned_models import POLICIES, QUIET, network_search, random_params

import jaxmcts.muzero as ours

KEY = jax.random.key(0)
MIX = "qtransform_completed_by_mix_value"
RAW = dict(value_scale=0.05, maxvisit_init=10.0, rescale_values=False, use_mixed_value=False)
BOUNDED = ("qtransform_by_min_max", dict(min_value=-8.0, max_value=8.0))


def run(library, policy, params, simulations, invalid=None, transform=None, **options):
    if transform:
        options["qtransform"] = functools.partial(getattr(library, transform[0]), **transform[1])
    return jax.jit(
        lambda: network_search(library, policy, params, KEY, simulations, invalid, **options)
    )()


def without_gaps(tree):
    """Renumbers mctx's nodes, which skip an index whenever a simulation stops at `max_depth`."""
    tree = jax.device_get(tree)
    order = np.argsort(tree.node_visits == 0, axis=1, stable=True)
    rows, number = np.arange(len(order))[:, None], np.argsort(order, axis=1)
    nodes = {k: v for k, v in tree.items() if k not in ("root_invalid_actions", "extra_data")}
    nodes = jax.tree.map(lambda x: x[rows, order], nodes)
    for name, at in [("parents", rows), ("children_index", rows[..., None])]:
        nodes[name] = np.where(nodes[name] < 0, -1, number[at, nodes[name]])
    return tree.replace(**jax.device_put(nodes))


@pytest.mark.parametrize(
    ("policy", "actions", "options"),
    [
        ("muzero_policy", 7, {}),
        ("muzero_policy", 4, dict(max_depth=2, transform=BOUNDED, pb_c_init=0.5, pb_c_base=20)),
        ("muzero_policy", 20, dict(max_depth=4)),
        ("gumbel_muzero_policy", 30, {}),
        ("gumbel_muzero_policy", 40, dict(max_num_considered_actions=2)),
        ("gumbel_muzero_policy", 3, dict(max_depth=3)),
        ("gumbel_muzero_policy", 7, dict(transform=(MIX, RAW), max_num_considered_actions=3)),
        ("gumbel_muzero_policy", 5, dict(transform=BOUNDED)),
        ("stochastic_muzero_policy", 4, dict(max_depth=5)),
        ("stochastic_muzero_policy", 16, {}),
    ],
)
def test_without_noise_the_trees_are_mctxs(policy, actions, options):
    params, roots = random_params(actions, 32, actions), 32
    invalid = (
        np.random.default_rng(0).random((roots, actions)) < np.linspace(0, 0.7, roots)[:, None]
    )
    invalid[:, 1] = False
    got, want = (
        run(library, policy, params, 40, invalid.astype(np.float32), **options, **QUIET[policy])
        for library in (ours, mctx)
    )
    want = want.replace(search_tree=without_gaps(want.search_tree))
    # Rounding may decide a near tie, after which the two trees part.
    same = np.equal(*(x.search_tree.action_from_parent for x in (got, want))).all(-1)
    assert same.sum() >= roots - 1

    special = {"children_prior_logits", "embeddings", "extra_data"}
    names = {field.name for field in dataclasses.fields(mctx.Tree)} - special

    def report(library, output):
        tree = output.search_tree
        assert (tree.num_actions, tree.num_simulations) == (actions, 40)
        facts = {name: getattr(tree, name) for name in names} | dict(tree.summary())
        facts |= dict(weights=output.action_weights, q=tree.qvalues(np.arange(roots) % 3))
        if "stochastic" not in policy:
            facts |= dict(x=tree.embeddings["x"], p=jax.nn.softmax(tree.children_prior_logits))
        if "gumbel" in policy:
            facts["action"] = output.action
        if not options:
            for name, values in [BOUNDED, (MIX, {}), ("qtransform_by_parent_and_siblings", {})]:
                transform = functools.partial(getattr(library, name), **values)
                facts[name] = jax.vmap(transform, (0, None))(tree, 1)
        return facts

    got, want = (jax.jit(report, static_argnums=0)(*x) for x in [(ours, got), (mctx, want)])
    for name, expected in jax.device_get(want).items():
        actual = np.asarray(got[name])
        assert actual.shape == expected.shape, name
        assert actual.dtype == expected.dtype or name == "root_invalid_actions"
        np.testing.assert_allclose(actual[same], expected[same], 1e-5, 1e-4, err_msg=name)


@pytest.mark.parametrize("policy", POLICIES[:3])
def test_with_noise_the_distributions_agree(policy):
    roots, params = 4000, random_params(1, 1, 5)
    params["start"] = np.repeat(params["start"], roots, 0)

    def samples(library):
        output = run(library, policy, params, 10)
        summary = output.search_tree.summary()
        columns = np.eye(5)[output.action], output.action_weights, summary.visit_probs
        return np.column_stack([*columns, summary.visit_probs**2, summary.value])

    got, want = samples(ours), samples(mctx)
    error = np.sqrt((got.var(0) + want.var(0)) / roots)
    assert want[:, 10:15].std(0).max() > 0.05
    assert (abs(got.mean(0) - want.mean(0)) <= 4.5 * error + 1e-4).all()


@pytest.mark.parametrize("name", sorted(set(ours.__all__) & set(mctx.__all__) - {"Tree"}))
def test_signatures_are_mctxs(name):
    def describe(thing):
        if dataclasses.is_dataclass(thing):
            assert hasattr(thing, "replace")
            return [field.name for field in dataclasses.fields(thing)]
        if not inspect.isfunction(thing):
            return "a type alias"
        parameters = inspect.signature(thing).parameters.values()
        return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]

    assert describe(getattr(ours, name)) == describe(getattr(mctx, name))
