"""The networks, their files, and the shipped ones."""

import dataclasses
import itertools
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxmcts
from benchmarks.mistakes import mistake_rates, read_solved
from jaxmcts.games import ConnectFour, Frontier, Othello, load_game
from jaxmcts.models.game import GameModel
from jaxmcts.platforms import Platform, tracing_for
from jaxmcts.training import Agent, ResidualNetwork, load_evaluator, match, shipped_network, weights
from jaxmcts.training.lines import with_lines
from jaxmcts.training.network import Architecture, as_evaluator

KEY = jax.random.key(0)
MLP = Architecture("mlp", 8, 2, (12,), num_actions=5, num_players=3, value_scale=2.0)
SHIPPED = ["connect-four", "othello", "dots-and-boxes"]


def random_params(architecture):
    rng, params = np.random.default_rng(0), {}
    for name, shape in architecture.layers().items():
        params[name] = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        params[f"{name}_bias"] = rng.normal(0, 0.1, shape[1]).astype(np.float32)
    return params


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_the_mlp_is_its_formula(dtype, tolerance):
    params, inputs = random_params(MLP), np.random.default_rng(1).normal(size=(6, 12))
    layer = lambda name, x: x @ params[name] + params[f"{name}_bias"]
    x = layer("stem", inputs)
    for block in range(2):
        x = x + layer(f"block{block}_out", layer(f"block{block}_in", x).clip(0))
    expected = layer("head", x.clip(0)) * [1, 1, 1, 1, 1, 2, 2, 2]
    observation = {"a": inputs[:, :4].reshape(6, 2, 2), "b": inputs[:, 4:]}
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(ResidualNetwork(MLP, dtype).apply)({"params": params}, observation)
    np.testing.assert_allclose(np.concatenate(outputs, 1), expected, atol=tolerance)


def lines_by_looking(board, length):
    """`with_lines` for one board, cell by cell."""
    height, width, _ = board.shape
    planes = np.zeros((width, height, 8))

    def run(row, column, down, right, side):
        steps = 0
        while True:
            at = row + (steps + 1) * down, column + (steps + 1) * right
            if not (0 <= at[0] < height and 0 <= at[1] < width):
                return steps, False
            if not board[at][side]:
                return steps, bool(board[at][1 - side])
            steps += 1

    for row, column, side in np.ndindex(board.shape):
        planes[column, row, side] = board[row, column, side]
        for down, right in set(itertools.product((-1, 0, 1), repeat=2)) - {(0, 0)}:
            if not board[row, column].any():
                own = sum(run(row, column, way * down, way * right, side)[0] for way in (1, -1))
                planes[column, row, 2 + side] += own + 1 >= length
                for first in range(1 - length, 1):
                    line = [
                        (row + n * down, column + n * right) for n in range(first, first + length)
                    ]
                    if all(0 <= r < height and 0 <= c < width for r, c in line):
                        counts = sum(board[at] for at in line)
                        planes[column, row, 4 + side] += (counts[side], counts[1 - side]) == (
                            length - 2,
                            0,
                        )
                planes[column, row, 6 + side] += all(run(row, column, down, right, 1 - side))
    return planes > 0


@pytest.mark.parametrize(
    ("shape", "length"), [((6, 7), 4), ((8, 8), 4), ((3, 3), 3), ((1, 5), 4), ((4, 19), 5)]
)
def test_lines_are_those_that_a_plain_scan_finds(shape, length):
    rng = np.random.default_rng(0)
    cells = [rng.choice(3, shape, p=rng.dirichlet([2, 2, 1])) for _ in range(20)]
    boards = np.eye(3, dtype=np.float32)[np.stack(cells)][..., :2]
    expected = [lines_by_looking(board, length) for board in boards]
    np.testing.assert_array_equal(jax.jit(with_lines)(boards), expected)


def test_gradients_match_finite_differences():
    conv = dataclasses.replace(MLP, kind="conv", width=3, blocks=1, input_shape=(2, 2, 3))
    inputs = np.random.default_rng(1).normal(size=(2, 2, 2, 3))
    with jax.default_matmul_precision("highest"):
        apply = jax.jit(lambda params: conv(params, inputs))
        check_grads(apply, (random_params(conv),), 1, ["rev"], 0.02, 0.02, eps=1e-3)


def test_a_convolutions_gradient_is_the_same_on_every_device():
    conv = dataclasses.replace(MLP, kind="conv", width=3, blocks=1, input_shape=(2, 3, 4))
    inputs, grads = np.random.default_rng(1).normal(size=(2, 2, 3, 4)), []
    for platform in Platform:
        gradient = jax.jit(jax.grad(lambda params: conv(params, inputs)[0].var()))
        with jax.default_matmul_precision("highest"), tracing_for(platform):
            grads.append(gradient(random_params(conv)))
    chex.assert_trees_all_close(*grads, atol=1e-5)


def test_an_evaluator_gives_logits_by_row_and_values_by_player():
    game = Frontier(num_players=3, size=6)
    architecture = Architecture("mlp", 4, 0, (6 * 6 * 11,), game.num_actions, 3)
    params = random_params(architecture)

    @jax.jit
    def both():
        state = game.step(game.init(KEY), game.end_turn_action)  # Player 1 is to move.
        leaves = GameModel(game, 4, "prefix").leaves(jax.tree.map(lambda x: x[None], state), KEY)
        plain = architecture(params, leaves.observation)
        return leaves.action_id[0], plain, as_evaluator(architecture, params)(leaves)

    ids, (by_id, by_seat), (by_row, by_player) = jax.device_get(both())
    np.testing.assert_allclose(by_row[0], by_id[0, ids], atol=1e-6)
    np.testing.assert_allclose(by_player[0, [1, 2, 0]], by_seat[0], atol=1e-6)


def test_a_network_survives_its_file(tmp_path):
    with (tmp_path / "network.npz").open("wb") as file:
        weights.write_network(file, MLP, random_params(MLP))
    architecture, params = weights.read_network(tmp_path)
    assert architecture == MLP
    np.testing.assert_equal(params, random_params(MLP))


def test_what_is_not_this_games_network_is_named(tmp_path):
    with pytest.raises(ValueError, match="there is no network at .* or one of connect-four"):
        load_evaluator(tmp_path)
    (tmp_path / "network.npz").write_text("not an archive")
    with pytest.raises(ValueError, match="cannot read .* as a network"):
        load_evaluator(tmp_path)
    game = ConnectFour()
    with pytest.raises(ValueError, match="the network is for another game"):
        jaxmcts.puct(game, load_evaluator("Othello"), game.init(KEY), KEY, num_simulations=2)


def test_shipped_networks_are_small_and_only_for_their_own_games():
    assert [shipped_network(load_game(name)) for name in SHIPPED] == SHIPPED
    assert shipped_network(Othello(payoff="margin")) is None
    files = list(Path(weights.__file__).with_name("networks").iterdir())
    assert len(files) == 3 and all(file.stat().st_size < 1e6 for file in files)


def test_loading_a_network_needs_no_extra(spawn):
    code = """import sys, jaxmcts.training
jaxmcts.training.load_evaluator("connect-four")
print(sorted({"flax", "optax", "orbax", "rich", "matplotlib"} & set(sys.modules)))"""
    assert spawn("-c", code).communicate(timeout=120)[0].strip() == "[]"


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_policy_beats_random_play(name, quickly):
    agents = Agent(None, load_evaluator(name), batch_size=32), Agent(None, None)
    assert match(load_game(name), *agents, KEY, num_games=64, opening_moves=2).score > 0.9


def test_the_shipped_connect_four_network_makes_few_mistakes(shared):
    solved = read_solved(shared / "data" / "connect_four_solved.csv")
    assert mistake_rates(solved, load_evaluator("connect-four"))["mean"] <= 3.0
