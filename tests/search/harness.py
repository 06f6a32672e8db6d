"""Shares compiled searches between tests, and checks what holds for every result."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

import jaxmcts
from jaxmcts.platforms import Platform, tracing_for
from jaxmcts.tree import PROVEN

ROOTS, STATES, ACTIONS, BUDGET = 64, 512, 4, 64
SEARCHES = {
    "puct": jaxmcts.puct,
    "puct-4-leaves": functools.partial(jaxmcts.puct, leaves_per_call=4),
    "rmcts": functools.partial(jaxmcts.rmcts, rounds=1),
    "rmcts-4-rounds": functools.partial(jaxmcts.rmcts, rounds=4),
    "gumbel": jaxmcts.gumbel,
}
DEFAULT = {name: {} if name == "gumbel" else {"c_puct": None} for name in SEARCHES}
"""The options that undo `run`'s own, and so leave each search to its defaults."""
every_search = pytest.mark.parametrize("name", SEARCHES)
three_searches = pytest.mark.parametrize("name", ["puct", "rmcts", "gumbel"])
busiest_searches = pytest.mark.parametrize("name", ["puct-4-leaves", "rmcts-4-rounds", "gumbel"])
_TRACED = "c_puct virtual_loss temperature dirichlet_fraction dirichlet_alpha gumbel_scale".split()
_DEFAULTS = {
    "puct": dict(c_puct=1.5, virtual_loss=1.0, temperature=0.0),
    "rmcts": dict(c_puct=1.0, temperature=0.0),
    "gumbel": dict(gumbel_scale=1.0),
}


def as_on_accelerator(on=True):
    """While it is active, a CPU traces exactly the code that accelerators run."""
    on_cpu = jax.default_backend() == "cpu"  # Then there is no need to trace the other branch.
    return tracing_for(Platform.ACCELERATOR if on else Platform.CPU if on_cpu else None)


@contextlib.contextmanager
def strict():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        yield


def one_device():
    return jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=jax.devices()[:1])


def keys(count=ROOTS, seed=0):
    return jax.random.split(jax.random.key(seed), count)


def pack(positions, num_players=2, num_actions=ACTIONS, **options):
    """A toy of the shape that tests share. The roots repeat to fill the batch."""
    roots = [positions[i % len(positions)] for i in range(ROOTS)]
    shape = dict(num_actions=num_actions, num_players=num_players, num_states=STATES)
    return toys.build(roots, **shape, **options)


@functools.cache
def random_toy(num_players=2, num_actions=ACTIONS, most_legal=None, num_outcomes=0, **members):
    """Some random roots, and their toy."""
    shape = dict(num_players=num_players, num_actions=num_actions, num_outcomes=num_outcomes)
    positions = toys.random_positions(num_players, 300, most_legal=most_legal, **shape)[:ROOTS]
    return positions, pack(positions, **shape, **members)


def with_roots(toy, roots):
    return dataclasses.replace(toy, roots=roots)


@functools.cache
def _compiled(name, accelerator, static):
    def call(toy, key, traced):
        with as_on_accelerator(accelerator):
            return SEARCHES[name](toy.game, toy.evaluate, toy.roots, key, **dict(static), **traced)

    return jax.jit(call)


def run(name, toy, key=None, *, accelerator=False, **options):
    """Searches a toy, and returns NumPy arrays. New tables or numbers compile nothing."""
    options = {"num_simulations": BUDGET} | _DEFAULTS[name.split("-")[0]] | options
    shape = np.shape(toy.roots)
    numbers = [name for name in _TRACED if options.get(name) is not None]
    traced = {name: np.full(shape, options.pop(name), np.float32) for name in numbers}
    call = _compiled(name, accelerator, tuple(sorted(options.items())))
    return jax.device_get(call(toy, keys(*shape) if key is None else key, traced))


def pick(result, index):
    """Some roots of a result."""
    return jax.tree.map(lambda x: np.asarray(x)[index], result._replace(stats=None))


def assert_same(got, expected, tree=False):
    """The same answers, to rounding."""
    for field in ("visit_count", "action", "status"):
        assert_array_equal(getattr(got, field), getattr(expected, field), field, strict=True)
    for field in ("policy", "value", "q_value"):
        pair = getattr(got, field), getattr(expected, field)
        assert_allclose(*pair, atol=1e-4, err_msg=field, strict=True)
    if tree:
        for a, b in zip(jax.tree.leaves(got.tree), jax.tree.leaves(expected.tree), strict=True):
            assert_allclose(a, b, atol=1e-3, strict=True)


def children(tree, t, node):
    """A node's children, by action id."""
    return {int(tree.action[t, c]): int(c) for c in tree.child[t, node] if c > 0}


def assert_sound_tree(toy, tree):
    """Every node follows from its parent by the rules, and every visit is accounted for."""
    tables = toy.tables
    for t, size in enumerate(tree.size):
        nodes = np.arange(1, size)
        parent, action, state = tree.parent[t, nodes], tree.action[t, nodes], tree.state[t]
        assert tree.parent[t, 0] == -1 and np.all((parent >= 0) & (parent < nodes))
        assert_array_equal(state[nodes], tables.next[state[parent], action])
        assert np.all(state[:size] != len(tables.next) - 1), "an illegal action was played"
        rows, edges = np.nonzero(tree.child[t])
        linked = tree.child[t, rows, edges]
        assert_array_equal(np.sort(linked), nodes)
        assert_array_equal(tree.parent[t, linked], rows)
        ids = edges if tree.action_id is None else tree.action_id[t, rows, edges]
        assert_array_equal(tree.action[t, linked], ids)
        live = ~tables.terminal[state[:size]]
        below = np.bincount(parent, tree.visits[t, nodes], size)
        ended = tree.visits[t, :size] - 1 - below  # A simulation ends at a node that is proven.
        assert not ended[live & (tree.flags[t, :size] & PROVEN == 0)].any() and ended.min() >= 0
        assert not below[~live].any() and np.all(tree.visits[t, nodes] > 0)
        assert not tree.visits[t, size:].any()


def assert_sound(toy, result, num_simulations=BUDGET):
    """What every search owes for live roots."""
    legal = toy.tables.legal[toy.roots]
    assert not result.status.any()
    assert np.all(result.action >= 0) and legal[np.arange(len(legal)), result.action].all()
    assert not result.policy[~legal].any() and not result.visit_count[~legal].any()
    assert_allclose(result.policy.sum(-1), 1, atol=1e-5)
    assert_array_equal(result.visit_count.sum(-1), num_simulations - 1)
    assert_sound_tree(toy, result.tree)


def play(game, lines):
    """The states after these lists of actions."""
    padded = np.full((max(map(len, lines)), len(lines)), -1, np.int32)
    for i, line in enumerate(lines):
        padded[: len(line), i] = line

    def one(actions):
        def move(state, action):
            moved = game.step(state, jnp.maximum(action, 0))
            return jax.tree.map(lambda a, b: jnp.where(action >= 0, a, b), moved, state), None

        return jax.lax.scan(move, game.init(jax.random.key(0)), actions)[0]

    return jax.jit(jax.vmap(one, 1))(padded)
