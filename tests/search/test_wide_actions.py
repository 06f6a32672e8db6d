"""Searches that keep only some actions at each node, and their memory."""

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
    pack,
    random_toy,
    run,
    three_searches,
)
from numpy.testing import assert_array_equal
from plain_search import priors
from toys import Position, end

import jaxmcts
from jaxmcts.games import ConnectFour, from_pgx


@pytest.mark.parametrize("name", ["puct-4-leaves", "rmcts", "gumbel"])
def test_room_for_every_legal_action_changes_nothing(name):
    _, toy = random_toy(2, 12, most_legal=3, end_turn_action=11)
    options = dict(temperature=1, dirichlet_fraction=0.25) if name != "gumbel" else {}
    truncate = "prefix" if name == "puct-4-leaves" else "prior"
    compact = run(name, toy, max_actions=3, truncate=truncate, **options)
    assert_same(compact, run(name, toy, **options))
    assert compact.tree.prior.shape[-1] == 3 and compact.stats.truncated_nodes == 0


@pytest.mark.parametrize("max_actions", [None, 4, 100])
def test_nothing_is_compacted_at_full_width(max_actions):
    _, toy = random_toy()
    options = dict(num_simulations=4, max_actions=max_actions, truncate="prefix")
    search = lambda: jaxmcts.puct(toy.game, toy.evaluate, toy.roots, jax.random.key(0), **options)
    tree = jax.eval_shape(search).tree
    assert tree.action_id is None and tree.prior.shape == (ROOTS, 4, 4)


@pytest.mark.parametrize(
    ("name", "truncate"),
    [
        *((name, way) for name in ("puct", "rmcts") for way in ("prior", "prefix")),
        ("gumbel", "prior"),
    ],
)
def test_cuts_are_counted_and_spare_the_end_of_the_turn(name, truncate):
    positions, toy = random_toy(2, 12, end_turn_action=11)
    result = run(name, toy, max_actions=3, truncate=truncate)
    assert_sound(toy, result)
    tree = result.tree
    legal = toy.tables.legal[tree.state] & (tree.visits > 0)[..., None]
    assert result.stats.truncated_nodes == (legal.sum(-1) > 3).sum() > 0
    assert_array_equal(((tree.action_id == 11) & (tree.prior >= 0)).any(-1), legal[..., 11])
    for t, root in enumerate(positions):
        kept = list(priors(root, 3, truncate, keep=11))
        assert tree.action_id[t, 0, : len(kept)].tolist() == kept
        assert set(np.flatnonzero(result.policy[t])) <= set(kept)


def test_one_action_a_node():
    root = Position({a: end(0, 0) for a in range(4)}, logits={2: 1})
    result = run("puct-4-leaves", pack([root]), max_actions=1)
    assert_array_equal(result.visit_count[0], [0, 0, BUDGET - 1, 0])


@three_searches
@pytest.mark.parametrize(("roots", "budget"), [(2**16, 2**16), (1, 2**31), (1, 10**12)])
def test_sizes_past_the_index_range_raise(name, roots, budget):
    _, toy = random_toy()
    search = lambda roots: SEARCHES[name](
        toy.game, toy.evaluate, roots, jax.random.key(0), num_simulations=budget
    )
    with pytest.raises(ValueError, match="index range"):
        jax.eval_shape(search, jax.ShapeDtypeStruct((roots,), np.int32))


def test_a_tree_with_more_nodes_than_int16_counts():
    position = Position()
    position.moves = dict.fromkeys(range(4), position)
    toy = pack([position])
    options = dict(num_simulations=40_000, leaves_per_call=8)
    result = jaxmcts.puct(toy.game, toy.evaluate, toy.roots[:1], jax.random.key(0), **options)
    assert_sound(type(toy)(toy.tables, toy.roots[:1]), jax.device_get(result), 40_000)


def test_tree_bytes_is_the_size_of_the_result():
    _, toy = random_toy(2, 12, end_turn_action=11)
    tree = run("puct", toy, max_actions=3, truncate="prior").tree
    size = jaxmcts.tree_bytes(toy.game, BUDGET, num_roots=ROOTS, max_actions=3)
    assert size == sum(x.nbytes for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("search", [jaxmcts.puct, jaxmcts.rmcts])
def test_search_memory_is_a_small_multiple_of_the_tree(search):
    game = ConnectFour()
    roots = jax.eval_shape(jax.vmap(game.init), jax.random.split(jax.random.key(0), 1024))
    evaluate = jaxmcts.uniform_evaluator(game)
    memory = jaxmcts.search_memory(search, game, evaluate, roots, num_simulations=10_000)
    assert 1 <= memory / jaxmcts.tree_bytes(game, 10_000, num_roots=1024) < 3


@pytest.fixture(scope="module")
def chess():
    return from_pgx(pytest.importorskip("pgx").make("chess"))


def test_a_chess_node_takes_at_most_12_kb(chess):
    assert jaxmcts.tree_bytes(chess, 100, max_actions=128) <= 100 * 12_000


@pytest.fixture(scope="module")
def mates(chess):
    """Positions that each have one mate in one."""
    from pgx.experimental.chess import from_fen

    fens = [
        "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1",
        "rnbqkbnr/pppp1ppp/8/4p3/6P1/5P2/PPPPP2P/RNBQKBNR b KQkq - 0 2",
        "6rk/6pp/8/6N1/8/8/8/K7 w - - 0 1",
    ]
    convert = jax.jit(chess.from_state)
    return jax.tree.map(lambda *x: jnp.stack(x), *(convert(from_fen(fen)) for fen in fens))


@pytest.mark.parametrize("search", [jaxmcts.puct, jaxmcts.rmcts])
def test_chess_mates_in_one(chess, mates, search):
    evaluate = jaxmcts.uniform_evaluator(chess)
    result = search(chess, evaluate, mates, jax.random.key(0), num_simulations=96, max_actions=128)
    # Pgx's id is 73 * origin + move, with squares by file, as the mover sees the board.
    assert_array_equal(result.action // 73, [0, 8 * 3, 8 * 6 + 4])
    np.testing.assert_allclose(np.asarray(result.q_value)[np.arange(3), result.action], 1)
    assert result.stats.truncated_nodes == 0
