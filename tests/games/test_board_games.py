import functools
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmcts.conformance import check_game
from jaxmcts.games import ConnectFour, DotsAndBoxes, Othello

OTHELLO_PASS = 64


@functools.cache
def compiled(game):
    return jax.jit(game.step), jax.jit(game.legal_actions)


def play(game, moves):
    step, legal_actions = compiled(game)
    state = game.init(jax.random.key(0))
    for action in game.parse_moves(moves) if isinstance(moves, str) else moves:
        assert np.asarray(legal_actions(state))[action]
        state = step(state, action)
    return state


def open_spiel_games(name, num_games, length, num_actions):
    """Random games as arrays by move and game, with passes left out."""
    rules, rng = pytest.importorskip("pyspiel").load_game(name), np.random.default_rng(0)
    actions = np.zeros((length + 1, num_games), np.int32)
    movers = np.full(actions.shape, -1)
    legal = np.zeros((*actions.shape, num_actions), bool)
    returns = np.zeros((*actions.shape, 2), np.float32)
    reached = np.zeros(actions.shape, bool)
    for g, luck in enumerate(rng.random((num_games, length)).tolist()):
        state, t = rules.new_initial_state(), 0
        while choices := state.legal_actions():
            if name == "othello" and choices == [OTHELLO_PASS]:
                state.apply_action(OTHELLO_PASS)
                continue
            legal[t, g, choices], movers[t, g] = True, state.current_player()
            actions[t, g] = action = choices[int(luck[t] * len(choices))]
            state.apply_action(action)
            t += 1
        returns[t, g], reached[: t + 1, g] = state.returns(), True
    return actions, movers, legal, returns, reached


@pytest.mark.parametrize(
    ("game", "name", "num_games", "length"),
    [
        (ConnectFour(), "connect_four", 4000, 42),
        (Othello(), "othello", 2000, 60),
        (DotsAndBoxes(), "dots_and_boxes(num_rows=4,num_cols=4)", 2000, 40),
        (
            DotsAndBoxes(7, 5, "margin"),
            "dots_and_boxes(num_rows=7,num_cols=5,utility_margin=true)",
            100,
            82,
        ),
        (DotsAndBoxes(2, 15), "dots_and_boxes(num_rows=2,num_cols=15)", 100, 77),
    ],
)
def test_rules_agree_with_open_spiel(game, name, num_games, length):
    actions, movers, legal, returns, reached = open_spiel_games(
        name, num_games, length, game.num_actions
    )

    def replay(actions):
        def move(state, action):
            members = game.to_play, game.legal_actions, game.is_terminal, game.rewards
            return game.step(state, action), [member(state) for member in members]

        return jax.lax.scan(move, game.init(None), actions)[1]

    to_play, mask, over, rewards = jax.device_get(jax.jit(jax.vmap(replay, 1, 1))(actions))
    np.testing.assert_array_equal(mask[reached], legal[reached])
    np.testing.assert_array_equal(over[reached], movers[reached] < 0)
    np.testing.assert_array_equal(to_play[movers >= 0], movers[movers >= 0])
    np.testing.assert_array_equal(rewards[reached], returns[reached])
    assert np.isfinite(rewards).all()  # Also after illegal moves past the end.


@pytest.mark.parametrize(
    ("name", "game"),
    [("connect_four", ConnectFour()), ("othello", Othello()), ("dots_and_boxes", DotsAndBoxes())],
)
def test_the_papers_networks_reproduce_their_outputs(shared, paper, name, game):
    cases = json.loads((shared / "data" / "network_outputs.json").read_text())
    cases = [case for case in cases if case["game"] == name]
    assert cases

    @jax.jit
    def evaluate(states):
        leaves = SimpleNamespace(observation=jax.vmap(game.observe)(states))
        logits, value = paper.paper_network(name)(leaves)
        return jax.nn.softmax(logits, where=jax.vmap(game.legal_actions)(states)), value

    prior, value = evaluate(np.stack([play(game, case["moves"]) for case in cases]))
    np.testing.assert_allclose(prior, [case["prior"] for case in cases], atol=1e-4)
    np.testing.assert_allclose(value, [case["value"] for case in cases], atol=1e-4)


@pytest.mark.parametrize(
    "game", [ConnectFour(), Othello("margin"), DotsAndBoxes(2, 2), DotsAndBoxes(1, 3)]
)
def test_conforms_with_64_bits_and_strict_promotion(game):
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert check_game(game, num_games=8).finished_games == 8


def test_othellos_symmetries_are_the_eight_images_of_board_and_policy():
    board = np.arange(64, dtype=np.float32).reshape(8, 8)
    transform = jax.vmap(Othello().symmetry, (None, None, 0))
    planes, policy = transform(np.stack([board, -board], -1), board.ravel(), jnp.arange(8))
    expected = {tuple(np.rot90(side, k).ravel()) for side in (board, board.T) for k in range(4)}
    assert set(map(tuple, policy.tolist())) == expected
    np.testing.assert_array_equal(planes.reshape(8, 64, 2), np.stack([policy, -policy], -1))


def test_the_shortest_othello_game_pays_its_margin():
    game = Othello("margin")
    assert game.rewards(play(game, "e6f4e3f6g5d6e7f5c5")).tolist() == [13, -13]


@pytest.mark.parametrize(
    ("game", "moves", "picture"),
    [
        (
            ConnectFour(),
            "4455667",
            [". . . . . . ."] * 4 + [". . . O O O .", ". . . X X X X", "1 2 3 4 5 6 7", "X wins"],
        ),
        (
            Othello(),
            "f5",
            ["  a b c d e f g h"]
            + [f"{row} . . . . . . . ." for row in (1, 2, 3)]
            + ["4 . . . O X * . .", "5 . . . X X X . .", "6 . . . * . * . ."]
            + [f"{row} . . . . . . . ." for row in (7, 8)]
            + ["X 4, O 1; O to play"],
        ),
        (
            DotsAndBoxes(1, 2),
            "a1b1 a1a2 a2b2 b1b2",
            ["   a   b   c", " 1 +---+   +", "   | O |", " 2 +---+   +", "X 0, O 1; O to play"],
        ),
    ],
)
def test_render(game, moves, picture):
    assert game.render(play(game, moves)).splitlines() == picture


@pytest.mark.parametrize(
    ("game", "texts", "actions"),
    [
        (ConnectFour(), ["4453", "4 4 5 3", " 4,4, 53\n"], [3, 3, 4, 2]),
        (Othello(), ["f5d6", "F5 D6", "f5,D6"], [37, 43]),
        (DotsAndBoxes(), ["a1b1e4e5", "B1-A1, e5e4"], [0, 39]),
        (DotsAndBoxes(10, 1), ["a10a11a1b1"], [29, 0]),
        (Othello(), ["", " "], []),
    ],
)
def test_moves_may_be_typed_in_several_ways(game, texts, actions):
    assert [game.parse_moves(text) for text in texts] == [actions] * len(texts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ConnectFour().parse_moves("448"), "move 3, '8'.*1 to 7"),
        (lambda: ConnectFour().parse_moves("0"), "'0'"),
        (lambda: ConnectFour().parse_moves("-1"), "'-1'"),
        (lambda: Othello().parse_moves("f5i9"), "move 2, 'i9'.*a1 to h8"),
        (lambda: Othello().parse_moves("f5d"), "'d'"),
        (lambda: DotsAndBoxes().parse_moves("a1b2"), "'a1b2'.*neighbouring"),
        (lambda: Othello().format_move(-1), "0 to 63"),
        (lambda: Othello("score"), "payoff"),
        (lambda: DotsAndBoxes(0), "rows must be 1 to 15"),
        (lambda: DotsAndBoxes(4, 16), "columns must be 1 to 15"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
