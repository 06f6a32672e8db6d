"""The policies under JAX's transformations and strict modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from learned_models import POLICIES, network_search, random_params

import jaxmcts.muzero as ours

PARAMS = random_params(0, 4, 3)


def weights(policy, params, key, **options):
    return network_search(ours, policy, params, key, 6, **options).action_weights


@pytest.mark.parametrize("policy", POLICIES)
def test_strict_modes_grad_scan_and_shard_map(policy):
    """The search stands in a differentiated loss, so the gradient is that of a fixed target."""
    mesh, traces = Mesh(np.array(jax.devices()[:1]), ["roots"]), []
    specs = dict.fromkeys(PARAMS, PartitionSpec()) | {"start": PartitionSpec("roots")}

    def loss(params, key):
        target = jax.lax.scan(lambda *_: (None, weights(policy, params, key)), None, length=1)[1][0]
        return (target * params["start"][:, :3]).sum(), target

    @jax.jit
    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=specs["start"]
    )
    def gradient(params, key):
        traces.append(key)
        grads, target = jax.grad(loss, has_aux=True)(params, key)
        return grads["start"], target

    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        gradient(PARAMS, jax.random.PRNGKey(0))
        grads, target = jax.device_get(gradient(random_params(1, 4, 3), jax.random.PRNGKey(1)))
    assert len(traces) == 1
    assert target.dtype == np.float32
    np.testing.assert_allclose(target.sum(-1), 1, atol=1e-5)
    np.testing.assert_array_equal(grads, np.pad(target, [(0, 0), (0, 5)]))


@pytest.mark.parametrize("policy", ["gumbel_muzero_policy", "rmcts_policy"])
def test_vmap_over_parameters_and_roots(policy):
    keys, many = jax.random.split(jax.random.key(0), 4), [PARAMS, random_params(1, 4, 3)]

    def by_root(params):
        one = lambda start, key: weights(policy, params | {"start": start[None]}, key[None])[0]
        return jax.vmap(one)(params["start"], keys)

    mapped = jax.jit(jax.vmap(by_root))(jax.tree.map(lambda *x: np.stack(x), *many))
    plain = jax.jit(lambda params: weights(policy, params, keys))
    np.testing.assert_allclose(mapped, [plain(params) for params in many], atol=1e-4)


@pytest.mark.parametrize("policy", POLICIES)
def test_lowers_for_accelerators(policy):
    search = jax.jit(functools.partial(weights, policy))
    exported = jax.export.export(search, platforms=["tpu", "cuda"])(PARAMS, jax.random.PRNGKey(0))
    assert "callback" not in exported.mlir_module()


def test_loop_fn_keys_closures_and_wide_embeddings():
    """An un-jitted call uses the given loop and kind of key, and the current closure."""
    reward, loops = [1.0], []

    def loop_fn(start, stop, body, carry):
        loops.append((start, stop))
        return jax.lax.fori_loop(start, stop, body, carry)

    def recurrent_fn(_, key, action, embedding):
        assert key.dtype == np.uint32
        zeros = jnp.zeros(len(action))
        output = ours.RecurrentFnOutput(
            reward=zeros + reward[0], discount=zeros, prior_logits=zeros[:, None], value=zeros
        )
        return output, embedding.at[:, 0].set(jax.random.uniform(key))

    zeros = jnp.zeros(1)
    root = ours.RootFnOutput(prior_logits=zeros[:, None], value=zeros, embedding=None)
    root = root.replace(embedding=jnp.ones((1, 5000)))
    for reward[0], options in [(1.0, {}), (2.0, {}), (3.0, {"loop_fn": loop_fn})]:
        key = jax.random.PRNGKey(0)
        tree = ours.gumbel_muzero_policy(None, key, root, recurrent_fn, 3, **options).search_tree
        assert tree.summary().qvalues[0, 0] == reward[0]
    assert loops == [(0, 3)]
    assert len(np.unique(tree.embeddings[0, :, 0])) == 4
    assert (tree.embeddings[0, :, 1:] == 1).all()


def test_an_empty_batch():
    assert weights("muzero_policy", random_params(0, 0, 3), jax.random.key(0)).shape == (0, 3)
