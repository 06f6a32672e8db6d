"""`MctsPool`: its arrays, failures, budgets and buffers."""

import gc
import weakref

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pooling import assert_same, compilations, empty_buffers, everything

import jaxmcts
from jaxmcts.games import ConnectFour, Frontier

GAME = ConnectFour()


def new_pool(**options):
    options = dict(num_trees=5, max_pending_leaves_per_tree=4, capacity=64) | options
    return jaxmcts.MctsPool(GAME, GAME.init(None), **options)


def answer(leaves):
    flat = leaves["observation"].reshape(-1, 84)
    scores = np.sin(flat @ np.arange(84 * 8).reshape(84, 8) + leaves["tree_id"][:, None])
    return leaves["leaf_id"], scores[:, :7], scores[:, 7] / 2


def search(pool, rounds):
    for _ in range(rounds):
        pool.expand_and_backup(*answer(pool.select_leaves()))
    return pool


def test_a_new_root_yields_one_leaf_and_then_distinct_ones():
    pool = new_pool()
    assert_allclose(pool.root_policy()["policy"], 1 / 7)
    roots = pool.select_leaves()
    assert_array_equal(roots["tree_id"], range(5))
    assert roots["leaf_id"].dtype == np.uint64 and "state" not in roots
    none = pool.select_leaves()
    assert {name: x.shape for name, x in none.items()} == {
        name: (0, *x.shape[1:]) for name, x in roots.items()
    }
    pool.expand_and_backup(*answer(none))
    pool.expand_and_backup(*answer(roots))
    before, leaves = pool.root_policy(), pool.select_leaves()
    assert_array_equal(leaves["tree_id"], np.repeat(range(5), 4))
    for boards in leaves["observation"].reshape(5, 4, -1):
        assert len(np.unique(boards, axis=0)) == 4
    assert_same(pool.root_policy(), before)
    assert all(x.flags.writeable for x in (*leaves.values(), *before.values()))


@pytest.mark.parametrize("max_leaves", [1, 3, 7, 19])
def test_max_leaves_is_filled_and_shared_evenly(max_leaves):
    pool = search(new_pool(), 1)
    for _ in range(6):
        leaves = pool.select_leaves(max_leaves)
        assert len(leaves["leaf_id"]) == max_leaves
        pool.expand_and_backup(*answer(leaves))
        assert np.ptp(pool.root_policy()["root_visit_count"]) <= 1
    assert len(pool.select_leaves(0)["leaf_id"]) == 0


def test_inherited_visits_do_not_count_against_a_tree():
    pool = search(new_pool(), 12)
    visits = pool.root_policy()["visit_count"]
    pool.advance([*visits[:2].argmax(1), *visits[2:].argmin(1)])
    start = pool.root_policy()["root_visit_count"]
    for _ in range(10):
        pool.expand_and_backup(*answer(pool.select_leaves(1)))
    assert np.ptp(start) > 2
    assert_array_equal(pool.root_policy()["root_visit_count"], start + 2)


def put(array, index, value):
    array[index] = value
    return array


BAD_ANSWERS = [
    (lambda i, p, v: (put(i, 3, 2**63 + 5), p, v), "unknown or stale"),
    (lambda i, p, v: (put(i, 3, i[3] + 2**32), p, v), "unknown or stale"),
    (lambda i, p, v: (put(i, 3, 0), p, v), "unknown or stale"),
    (lambda i, p, v: (put(i, 3, i[9]), p, v), "row 9 is repeated"),
    (lambda i, p, v: (np.r_[i, i], np.r_[p, p], np.r_[v, v]), "repeated"),
    (lambda i, p, v: (i.astype(float), p, v), "integers"),
    (lambda i, p, v: (i, p[:, :6], v), r"\[L, max_actions\] = \(20, 7\)"),
    (lambda i, p, v: (i, p, v[:, None]), r"\[L\] = \(20,\)"),
    (lambda i, p, v: (i[1:], p, v), "shape"),
    (lambda i, p, v: (i, p, v + 0j), "real numbers"),
    (lambda i, p, v: (i, p, put(v, -1, np.nan)), "row 19 has a non-finite"),
    (lambda i, p, v: (i, p, put(v, 0, -np.inf)), "non-finite"),
    (lambda i, p, v: (i, p, put(v, 0, 1e300)), "non-finite"),
    (lambda i, p, v: (i, put(p, (4, 2), np.nan), v), "NaN"),
    (lambda i, p, v: (i, put(p, (4, 2), np.inf), v), "NaN or \\+inf"),
]


@pytest.mark.parametrize(("spoil", "message"), BAD_ANSWERS)
def test_a_bad_answer_is_refused_whole_and_can_be_sent_again(spoil, message):
    pool = search(new_pool(), 2)
    good, before = answer(pool.select_leaves()), everything(pool)
    with pytest.raises(ValueError, match=message):
        pool.expand_and_backup(*spoil(*(x.copy() for x in good)))
    assert_same(everything(pool), before)
    pool.expand_and_backup(*good)
    assert_same(everything(pool), everything(search(new_pool(), 3)))


@pytest.mark.parametrize(
    "finish",
    [
        lambda pool, good: pool.expand_and_backup(*good),
        lambda pool, good: pool.cancel_leaves(good[0][:1].tolist()),
        lambda pool, good: pool.abort_search(),
        lambda pool, good: pool.advance(-1),
    ],
)
def test_a_whole_selection_goes_stale(finish):
    pool = search(new_pool(), 2)
    good = answer(pool.select_leaves())
    finish(pool, good)
    with pytest.raises(ValueError, match="stale"):
        pool.expand_and_backup(*good)


def test_an_answer_may_be_overwritten_once_it_is_given():
    pool = new_pool()
    for _ in range(4):
        ids, *arrays = answer(pool.select_leaves())
        arrays = [x.astype(np.float32) for x in arrays]
        pool.expand_and_backup(ids, *arrays)
        for x in (ids, *arrays):
            x[...] = 1
    assert_same(everything(pool), everything(search(new_pool(), 4)))


@pytest.mark.parametrize("actions", [[0, 0, 7, 0, 0], [0, 0, -2, 0, 0], [0, 0, 2**32, 0, 0]])
def test_an_illegal_action_moves_no_tree(actions):
    pool = search(new_pool(), 2)
    good, before = answer(pool.select_leaves()), everything(pool)
    with pytest.raises(ValueError, match="not legal at the root of tree 2"):
        pool.advance(actions)
    assert_same(everything(pool), before)
    pool.expand_and_backup(*good)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new_pool(num_trees=0), "num_trees"),
        (lambda: new_pool(max_pending_leaves_per_tree=0), "max_pending_leaves_per_tree"),
        (lambda: new_pool(max_pending_leaves_per_tree=2**30), "int32"),
        (lambda: new_pool(virtual_loss=np.nan), "virtual_loss"),
        (lambda: new_pool(first_play="best"), "first_play"),
        (lambda: new_pool(max_nodes_per_tree=-1), "max_nodes_per_tree"),
        (lambda: new_pool(max_tree_bytes=100), "only its root"),
        (lambda: jaxmcts.MctsPool(GAME, np.zeros((2, 4), "uint32"), 3), "there are 2 roots"),
        (lambda: jaxmcts.MctsPool(GAME, np.zeros((0, 4), "uint32")), "at least one root"),
        (lambda: new_pool().select_leaves(-1), "max_leaves"),
        (lambda: new_pool().root_policy(-1), "temperature"),
        (lambda: new_pool().advance([1, 2]), "shape"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_only_growth_recompiles_and_it_changes_no_result():
    pool, rng = search(new_pool(capacity=32), 2), np.random.default_rng(0)
    with compilations() as events:
        for limit in (1, 7, 3, None):
            ids, logits, values = answer(pool.select_leaves(limit))
            for part in np.array_split(rng.permutation(len(ids)), 2):
                pool.expand_and_backup(ids[part], logits[part], values[part])
    assert not events

    pools = new_pool(capacity=32), new_pool()
    for pool in pools:
        early = answer(search(pool, 6).select_leaves(6))  # Pending while the trees grow.
        search(pool, 8).expand_and_backup(*early)
    assert pools[0].capacity == 64
    assert_same(*map(everything, pools))


def held_bytes(pool):
    return sum(x.nbytes for x in jax.tree.leaves(pool._pool))


def test_budgets_are_exact():
    pool = search(new_pool(max_nodes_per_tree=32), 8)
    assert not pool.search_stats()["node_budget_exhausted"].any()
    last = pool.select_leaves()
    assert len(last["leaf_id"]) == 5 * 3 and pool.search_stats()["node_budget_exhausted"].all()
    pool.expand_and_backup(*answer(last))
    stats = search(pool, 2).search_stats()
    assert_array_equal(stats["tree_node_count"], 32)
    assert not stats["byte_budget_exhausted"].any()
    size = stats["tree_accounted_bytes"][0]
    assert 5 * (size - 1) < held_bytes(pool) <= 5 * size
    assert new_pool(max_tree_bytes=size - 1)._budget.nodes == 31

    capped = search(new_pool(max_tree_bytes=size), 11)
    assert_same(capped.root_policy(), pool.root_policy())
    stats = capped.search_stats()
    assert stats["byte_budget_exhausted"].all() and not stats["node_budget_exhausted"].any()
    assert held_bytes(capped) <= 5 * size and len(capped.select_leaves()["leaf_id"]) == 0

    before = everything(capped)
    for tighter in (dict(max_nodes_per_tree=31), dict(max_tree_bytes=size - 1)):
        with pytest.raises(ValueError, match="holds 32 nodes"):
            capped.configure_search(virtual_loss=5.0, **tighter)
    assert_same(everything(capped), before)
    capped.configure_search(max_tree_bytes=0)
    assert_array_equal(search(capped, 1).search_stats()["tree_node_count"], 36)
    capped.advance(3)
    kept = capped.root_policy()
    capped.configure_search(max_tree_bytes=size)
    assert held_bytes(capped) <= 5 * size
    assert_same(capped.root_policy(), kept)
    assert_array_equal(search(capped, 10).search_stats()["tree_node_count"], 32)


@pytest.mark.parametrize("size", [2_900_000, 3_200_000, 4_000_000])
def test_the_byte_cap_holds_where_indices_widen(size):
    pool = new_pool(max_tree_bytes=size, capacity=10**6)
    assert 0.85 * 5 * size < held_bytes(pool) <= 5 * size


def test_a_tree_can_be_continued_and_is_not_donated():
    first = search(new_pool(), 3)
    tree = first.snapshot()
    second = jaxmcts.MctsPool(GAME, tree, max_pending_leaves_per_tree=4, capacity=64)
    assert_same(everything(search(first, 2)), everything(search(second, 2)))
    assert_array_equal(tree.visits[:, 0], 9)


def test_buffers_get_the_same_rows_and_are_not_kept():
    pool, twin = search(new_pool(), 1), search(new_pool(), 1)
    buffers = empty_buffers(pool.leaf_batch_spec(12))
    for limit, rows in ((5, 5), (None, 12), (12, 3)):
        assert pool.select_leaves_into(buffers, limit) == rows
        assert_same({name: x[:rows] for name, x in buffers.items()}, twin.select_leaves(rows))
    roots = empty_buffers(pool.root_policy_spec())
    pool.root_policy_into(roots, 0.5)
    assert_same(roots, twin.root_policy(0.5))
    references = [weakref.ref(x) for x in (*buffers.values(), *roots.values())]
    del buffers, roots
    gc.collect()
    assert not any(reference() is not None for reference in references)


def read_only(x):
    return np.broadcast_to(x, x.shape)


def misaligned(x):
    return np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b["action_id"].astype(np.int64), "dtype int32"),
        (lambda b: b["action_id"].astype(">i4"), "dtype int32"),
        (lambda b: b["action_id"][1:], "shape"),
        (lambda b: b["action_id"].tolist(), "NumPy array"),
        (lambda b: read_only(b["action_id"]), "writable"),
        (lambda b: np.asfortranarray(b["action_id"]), "C-contiguous"),
        (lambda b: misaligned(b["action_id"]), "aligned"),
        (lambda b: b.update(player_count=b["action_id"].ravel()[-5:]) or b["action_id"], "overlap"),
        (lambda b: b.update(extra=np.zeros(5)) or b["action_id"], "extra"),
        (lambda b: b.pop("player_count").repeat(7).reshape(5, 7), "lack player_count"),
    ],
)
def test_bad_buffers_are_refused_before_anything_is_selected(spoil, message):
    pool = new_pool()
    for spec, fill in (
        (pool.leaf_batch_spec(5), lambda buffers: pool.select_leaves_into(buffers, 5)),
        (pool.root_policy_spec(), pool.root_policy_into),
    ):
        buffers = empty_buffers(spec)
        buffers["action_id"] = spoil(buffers)
        with pytest.raises(ValueError, match=message):
            fill(buffers)
        assert_array_equal(buffers["total_legal_action_count"], 7)
    assert not pool.search_stats()["pending_count"].any()


class Nested(Frontier):
    def observe(self, state):
        return {"map": super().observe(state), "counts": (state.scores, state.units)}


def test_wide_actions_keep_end_turn_and_pytrees_are_flattened():
    game = Nested(4, size=7)
    state = jax.jit(game.init)(jax.random.key(0))
    legal = np.flatnonzero(jax.jit(game.legal_actions)(state))
    pool = jaxmcts.MctsPool(game, state, max_actions=8, max_pending_leaves_per_tree=8)
    leaves = pool.select_leaves()
    assert {"observation/map", "observation/counts/0", "observation/counts/1"} < set(leaves)
    assert leaves["action_features"].shape == (1, 8, 9) and leaves["player_count"] == 4
    for rows in (leaves, pool.root_policy()):
        assert_array_equal(rows["action_id"], [[*legal[:7], game.end_turn_action]])
        assert rows["action_truncated"] and rows["total_legal_action_count"] == len(legal)
    assert {name: (x.shape, x.dtype) for name, x in leaves.items()} == {
        name: (field["shape"], field["dtype"]) for name, field in pool.leaf_batch_spec(1).items()
    }
