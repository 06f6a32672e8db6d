"""Searches under JAX's transformations, its strict modes, and on other devices."""

import functools
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import (
    BUDGET,
    SEARCHES,
    as_on_accelerator,
    assert_same,
    busiest_searches,
    every_search,
    keys,
    one_device,
    pick,
    random_toy,
    run,
    strict,
    three_searches,
    with_roots,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal
from programs import whole_table_copies

import jaxmcts
from jaxmcts.games import Pig
from jaxmcts.native import TARGET


def plain(name, toy, key):
    return SEARCHES[name](toy.game, toy.evaluate, toy.roots, key, num_simulations=BUDGET)


def busy_toy():
    """Three players, chance, a discount, and more actions than the searches keep."""
    return random_toy(3, 6, num_outcomes=3, discount=0.9, end_turn_action=5)[1]


def busy_options(name):
    noise = dict(temperature=1.0, dirichlet_fraction=0.25) if name != "gumbel" else {}
    return dict(max_actions=4, num_simulations=24, **noise)


def busy(name, toy, key):
    return SEARCHES[name](toy.game, toy.evaluate, toy.roots, key, **busy_options(name))


@functools.cache
def busy_program(name):
    return jax.jit(functools.partial(busy, name)).lower(busy_toy(), keys()).compile()


def busy_result(name):
    return jax.device_get(busy_program(name)(busy_toy(), keys()))


@busiest_searches
def test_nested_vmap_equals_the_batch(name):
    toy = busy_toy()
    one = lambda root, key: busy(name, with_roots(toy, root), key)._replace(stats=None)
    result = jax.jit(jax.vmap(jax.vmap(one)))(toy.roots.reshape(4, -1), keys().reshape(4, -1))
    flat = jax.tree.map(lambda x: np.reshape(x, (-1, *x.shape[2:])), result)
    assert_same(flat, busy_result(name), tree=True)


@three_searches
def test_grad_of_scan_of_vmap_over_network_parameters(name):
    """The loss is linear in the logits if no gradient flows through the search."""
    _, toy = random_toy()
    option = "gumbel_scale" if name == "gumbel" else "c_puct"
    values = np.float32([[1, -1], [0.5, 0]])[..., None, None] * toy.tables.value

    def loss(values, logits, reward, weight):
        def one(value):
            own = toy.with_tables(value=value, logits=logits, reward=reward)
            options = {"num_simulations": BUDGET, option: weight}
            return SEARCHES[name](own.game, own.evaluate, toy.roots, keys(), **options)

        results = jax.lax.scan(lambda _, x: (None, jax.vmap(one)(x)), None, values)[1]
        return (results.policy * logits[toy.roots]).sum() + results.value.sum(), results

    gradient = jax.jit(jax.grad(loss, (0, 1, 2, 3), has_aux=True))
    gradients, results = jax.device_get(gradient(values, toy.tables.logits, toy.tables.reward, 1.0))
    for i in np.ndindex(2, 2):
        assert_same(pick(results, i), run(name, toy.with_tables(value=values[i]), **{option: 1.0}))
    assert_allclose(gradients[1][toy.roots], results.policy.sum((0, 1)), atol=1e-5)
    assert not any(gradients[i].any() for i in (0, 2, 3))


def sharded(name, mesh):
    def local(toy, roots, key):
        return busy(name, with_roots(toy, roots), key)._replace(stats=None)

    return jax.jit(
        jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x"), P("x")), out_specs=P("x"))
    )


@busiest_searches
def test_the_accelerator_code_gives_the_same_results(name):
    """It runs under shard_map, with 64 bits and strict promotion."""
    toy, expected = busy_toy(), busy_result(name)
    with as_on_accelerator(), strict():
        result = sharded(name, one_device())(toy, toy.roots, keys())
    assert_same(jax.device_get(result), expected, tree=True)


@pytest.mark.parametrize("name", ["puct", "rmcts"])
def test_the_accelerator_code_with_two_players_and_no_truncation(name):
    _, toy = random_toy()
    assert_same(run(name, toy, accelerator=True), run(name, toy), tree=True)


@busiest_searches
def test_64_bits_strict_promotion_and_debug_nans(name):
    toy, expected = busy_toy(), busy_result(name)
    wide = toy.with_tables(value=np.float64(toy.tables.value), player=np.int64(toy.tables.player))
    with strict(), jax.debug_nans(True), jax.debug_infs(True):
        result = busy(name, with_roots(wide, np.int64(toy.roots)), keys())
    assert_same(jax.device_get(result), expected, tree=True)


@busiest_searches
@pytest.mark.parametrize("varying", ["roots", "key", "tables"])
def test_shard_map_types_when_only_one_input_varies(name, varying):
    _, toy = random_toy()
    inputs = dict(roots=toy.roots, key=keys(), tables=toy.tables.value)

    def local(inputs):
        own = with_roots(toy.with_tables(value=inputs["tables"]), inputs["roots"])
        return plain(name, own, inputs["key"]).action

    specs = {field: P("x") if field == varying else P() for field in inputs}
    call = jax.shard_map(local, mesh=one_device(), in_specs=(specs,), out_specs=P("x"))
    assert jax.eval_shape(call, inputs).shape == toy.roots.shape


def on_several_devices():
    """Runs in a process of its own."""
    assert jax.device_count() == 4
    toy, mesh = busy_toy(), jax.make_mesh((4,), ("x",), (AxisType.Auto,))
    roots, key = jax.device_put((toy.roots, keys()), NamedSharding(mesh, P("x")))
    for name in ("puct-4-leaves", "rmcts-4-rounds"):
        mapped = sharded(name, mesh)(toy, roots, key)
        assert len(mapped.action.sharding.device_set) == 4
        automatic = jax.jit(functools.partial(busy, name))(with_roots(toy, roots), key)
        assert_same(jax.device_get(automatic), jax.device_get(mapped), tree=True)
        print(name, *np.asarray(mapped.visit_count).ravel())


def test_shard_map_and_sharded_jit_on_several_devices():
    settings = dict(
        JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", PYTHONPATH=os.pathsep.join(sys.path)
    )
    command = [sys.executable, "-c", f"import {__name__} as m; m.on_several_devices()"]
    done = subprocess.run(
        command, env=os.environ | settings, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(done.stdout.splitlines()) == 2
    for name, *visits in map(str.split, done.stdout.splitlines()):
        assert_array_equal(np.int32(visits), busy_result(name).visit_count.ravel())


@busiest_searches
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_lowering_for_accelerators(name, platform):
    toy = busy_toy()
    call = jax.jit(lambda roots, key: busy(name, with_roots(toy, roots), key).policy)
    ours = [jax.export.DisabledSafetyCheck.custom_call(TARGET)] if platform == "cuda" else []
    exported = jax.export.export(call, platforms=[platform], disabled_checks=ours)
    text = exported(toy.roots, keys()).mlir_module()
    assert not re.search(
        "callback|stablehlo.(send|recv|infeed|outfeed)", re.sub(r"#loc.*", "", text)
    )
    assert "xla_cpu_small_call" not in text
    if platform == "tpu":
        assert TARGET not in text


def test_a_copy_in_a_loop_is_noticed():
    def swap(a, b):
        return jax.lax.fori_loop(0, a[0, 0], lambda _, pair: pair[::-1], (a, b))

    table = np.zeros((64, 24), np.int32)
    assert whole_table_copies(jax.jit(swap).lower(table, table).compile().as_text(), "64,24")


@every_search
def test_no_loop_copies_a_whole_table(name):
    if jax.default_backend() != "cpu":
        pytest.skip("reads the CPU's program")
    assert not whole_table_copies(busy_program(name).as_text(), r"64,24|15[3-9]\d|1[67]\d\d")


@three_searches
def test_vmap_over_single_roots_copies_no_table(name):
    if jax.default_backend() != "cpu":
        pytest.skip("reads the CPU's program")
    _, toy = random_toy()

    def search(root, key):
        return SEARCHES[name](toy.game, toy.evaluate, root, key, num_simulations=24).policy

    program = jax.jit(jax.vmap(search)).lower(toy.roots, keys()).compile()
    assert not whole_table_copies(program.as_text(), "64,24|64,1,24")


@three_searches
def test_the_evaluator_is_traced_as_often_at_any_budget(name):
    """A loop that was unrolled, or traced for each platform, would trace it more."""
    _, toy = random_toy()

    def traces(num_simulations):
        calls = []
        evaluate = lambda leaves: calls.append(leaves) or toy.evaluate(leaves)
        options = dict(
            num_simulations=num_simulations, **({"chunk_sizes": [8]} if name == "rmcts" else {})
        )
        jax.eval_shape(lambda: SEARCHES[name](toy.game, evaluate, toy.roots, keys(), **options))
        return len(calls)

    assert traces(8) == traces(800) == 1


@pytest.mark.parametrize("name", ["puct", "rmcts"])
def test_an_unjitted_call_sees_the_current_closure(name):
    game, held = Pig(), {}

    def evaluate(leaves):
        logits, value = jaxmcts.uniform_evaluator(game)(leaves)
        return logits, value + held["value"]

    for value in (0.25, -0.5):
        held["value"] = value
        root = game.init(jax.random.key(0))
        assert SEARCHES[name](game, evaluate, root, keys()[0], num_simulations=1).value == value


def test_importing_starts_no_backend():
    code = "import jax, jaxmcts, jaxmcts.games; jax.config.update('jax_num_cpu_devices', 3)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
