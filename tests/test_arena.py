import dataclasses
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcts
from jaxmcts.games import ConnectFour, DotsAndBoxes, Frontier, Othello, Pig, load_game
from jaxmcts.training.arena import Agent, MatchResult, elo, match, random_agent

KEY = jax.random.key(0)


@dataclasses.dataclass(frozen=True)
class Greed:
    """Movers follow `order`. Action `a` pays its mover `a`."""

    num_players: int = 2
    order: tuple = (0, 1, 1, 0)
    num_actions = 3

    def init(self, key):
        return {"ply": jnp.int32(0), "paid": jnp.zeros(self.num_players, jnp.float32)}

    def step(self, state, action):
        paid = jax.nn.one_hot(self.to_play(state), self.num_players) * action
        return {"ply": state["ply"] + 1, "paid": paid - paid[::-1] * (self.num_players == 2)}

    def to_play(self, state):
        return jnp.array(self.order, jnp.int32)[state["ply"] % len(self.order)]

    def legal_actions(self, state):
        return jnp.full(3, ~self.is_terminal(state))

    def is_terminal(self, state):
        return state["ply"] >= len(self.order)

    def rewards(self, state):
        return state["paid"]

    def observe(self, state):
        return state["paid"]


def scripted(game, evaluate, roots, key, *, action):
    """A search that always gives one action, for three evaluator calls."""
    return SimpleNamespace(
        action=jnp.full(key.shape, action, jnp.int32), stats=SimpleNamespace(evaluator_calls=3)
    )


def always(action, **options):
    return Agent(scripted, print, action=np.int32(action), **options)


def favour(logits, leaves):
    count = len(leaves.to_play)
    return jnp.tile(logits, (count, 1)), jnp.zeros(count)


def policy(*logits, **options):
    return Agent(None, jax.tree_util.Partial(favour, np.float32(logits)), **options)


@pytest.mark.parametrize(
    ("game", "margins"),
    [
        (Greed(2, (0, 0, 0, 1)), [3 * 2 - 1, 2 - 3 * 1]),
        (Greed(3, (0, 1, 2, 2)), [2 - 5 / 3, 2 - 5 / 3, 4 - 6 / 3]),
        (Greed(1, (0, 0, 0)), [3, 3]),
    ],
)
def test_first_takes_every_seat_with_repeated_turns_and_step_rewards(game, margins):
    result = match(game, always(2), always(1), KEY, num_games=11, opening_moves=0)
    assert result.num_games == 12
    np.testing.assert_allclose(result.margins, np.tile(margins, (12 // len(margins), 1)))
    expected = {1: [1, 1], 2: [1, 0], 3: [0.75, 0.75, 1]}[game.num_players]
    assert result.scores[0].tolist() == expected
    assert result.evaluator_calls == (3, 3)
    assert sum(result.moves) == 12 * len(game.order)


def test_seats_share_their_opening_and_openings_differ():
    result = match(Greed(), always(1), always(1), KEY, num_games=400, opening_moves=2)
    assert (result.margins[:, 0] == -result.margins[:, 1]).all()
    assert set(result.margins[:, 0]) == {-2, -1, 0, 1, 2}
    assert (result.score, result.margin, result.margin_error) == (0.5, 0, 0)


def test_an_opening_never_ends_its_game():
    result = match(Greed(), always(1), always(1), KEY, num_games=400, opening_moves=9)
    assert result.moves == (200, 200)


def test_given_openings_and_the_move_limit():
    game, start = Greed(), {"ply": np.int32([1, 2]), "paid": np.zeros((2, 2), np.float32)}
    options = dict(opening_moves=0, openings=start)
    result = match(game, always(2), always(0), KEY, num_games=4, max_moves=2, **options)
    assert result.margins.tolist() == [[0, 4], [2, 2]]
    assert result.unfinished == 2
    with pytest.raises(ValueError, match="6 games need a batch of 3 openings"):
        match(game, always(2), always(0), KEY, num_games=6, **options)


def test_dice_fall_by_their_odds():
    # Any face but a 1 wins, and each player has one roll.
    game, roller = Pig(goal=2, turns=1), policy(1, 0)
    result = match(game, roller, roller, KEY, num_games=4000, opening_moves=0)
    assert result.margins[:, 0].mean() == pytest.approx(5 / 6 - 5 / 36, abs=0.06)


def test_a_search_beats_random_moves_and_searches_little_else():
    game = ConnectFour()
    agent = Agent(jaxmcts.puct, jaxmcts.uniform_evaluator(game), num_simulations=64)
    result = match(game, agent, random_agent(), KEY, num_games=600)
    assert result.score_interval[0] > 0.85
    assert result.moves[0] <= result.searched[0] < 1.15 * result.moves[0]
    assert result.searched[1] == 0
    assert result.evaluator_calls[0] == pytest.approx(64, abs=2)


def test_results_do_not_depend_on_the_batch_size():
    def play(size):
        first, second = (policy(0, 1, x, temperature=1.0, batch_size=size) for x in (2, 0))
        return match(Greed(), first, second, KEY, num_games=400, opening_moves=0)

    small, large = play(3), play(64)
    np.testing.assert_array_equal(small.margins, large.margins)
    first, second = np.exp([0, 1, 2]), np.exp([0, 1, 0])
    lead = 2 * (np.average(range(3), weights=first) - np.average(range(3), weights=second))
    assert abs(small.margin - lead) < 4 * small.margin_error < 0.3


def test_arrays_are_traced_so_that_one_compilation_serves_many_matches():
    traces = []

    def search(game, evaluate, roots, key, *, settings, name):
        traces.append(name)
        return scripted(game, evaluate, roots, key, action=settings["action"])

    def margin(action, name):
        agent = Agent(search, print, settings={"action": jnp.int32(action)}, name=name)
        return match(Greed(), agent, always(1), KEY, num_games=400, opening_moves=0).margin

    assert [margin(0, "a"), margin(2, "a"), margin(1, "b")] == [-2, 2, 0]
    assert traces == ["a", "b"]


def test_under_fog_no_agent_is_given_the_true_state():
    class Guess(Greed):
        """Naming the hidden number pays 1. Evaluators that read the state know their world's."""

        def init(self, key):
            return {**super().init(key), "secret": jax.random.randint(key, (), 0, 3)}

        def step(self, state, action):
            return state | super().step(state, (action == state["secret"]).astype(jnp.int32))

        def view(self, state, player):
            return {"ply": state["ply"], "paid": state["paid"]}

        def sample_world(self, view, key):
            return view | {"secret": jax.random.randint(key, (), 0, 3)}

        def is_consistent(self, view, state):
            return view["ply"] == state["ply"]

    def peek(leaves):
        return 9 * jax.nn.one_hot(leaves.state["secret"], 3), jnp.zeros(len(leaves.to_play))

    for agent in Agent(None, peek), Agent(jaxmcts.puct, peek, num_simulations=4, num_worlds=2):
        result = match(Guess(2, (0, 1)), agent, random_agent(), KEY, num_games=600, opening_moves=0)
        assert abs(result.margin) < 0.15  # Knowing the secret would give 2 / 3.


def test_matches_run_under_strict_settings():
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = match(Pig(), policy(0, 1), random_agent(), jax.random.PRNGKey(1), num_games=8)
    assert (result.num_games, result.unfinished) == (8, 0)


def result_of(scores):
    return MatchResult(scores, 2 * scores - 1, (0, 0), (0, 0), (0, 0), 0)


@pytest.mark.parametrize("openings", [10, 200])
@pytest.mark.parametrize("lopsided", [0, 0.8])
def test_intervals_cover_the_true_score_and_narrow_when_openings_decide(openings, lopsided):
    rng, truth = np.random.default_rng(0), lopsided / 2 + (1 - lopsided) * 0.7
    decided = rng.random((1000, openings, 1)) < lopsided
    matches = np.where(decided, [1.0, 0.0], rng.random((1000, openings, 2)) < 0.7)
    low, high = np.transpose([result_of(scores).score_interval for scores in matches])
    assert np.mean((low < truth) & (truth < high)) > 0.93
    if openings == 200:
        unpaired = 2 * 1.96 * math.sqrt(truth * (1 - truth) / 400)
        assert np.mean(high - low) / unpaired == pytest.approx(0.5 if lopsided else 1, abs=0.06)


def test_elo_and_a_clean_sweep():
    assert elo(10 / 11) == pytest.approx(400) == -elo(1 / 11)
    sweep = result_of(np.ones((10, 2)))
    assert sweep.elo == sweep.elo_interval[1] == math.inf
    assert 0.6 < sweep.score_interval[0] < 0.9
    assert "score 100.0%" in str(sweep)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="without an evaluator"):
        Agent(jaxmcts.puct, None, num_simulations=8)
    with pytest.raises(ValueError, match="num_games must be at least 1"):
        match(Greed(), random_agent(), random_agent(), KEY, num_games=0)


@pytest.mark.parametrize(
    ("spec", "game"),
    [
        *((name, ConnectFour()) for name in ("connect-four", " Connect_Four", "connect 4", "C4")),
        ("Reversi: Payoff = Margin", Othello("margin")),
        ("othello:payoff='margin',", Othello("margin")),
        ("dots & boxes:rows=2,columns=3", DotsAndBoxes(2, 3)),
        ("frontier:num-players=3", Frontier(3)),
        ("pig:", Pig()),
        ("jaxmcts.games:Pig:goal=20", Pig(20)),
    ],
)
def test_games_load_by_name(spec, game):
    assert load_game(spec) == game


def test_a_pgx_game_loads_by_name():
    pytest.importorskip("pgx")
    assert load_game("PGX:Tic-Tac-Toe").num_actions == 9
    with pytest.raises(ValueError, match="pgx has no game 'draughts': it has .*chess"):
        load_game("pgx:draughts")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("chess", "unknown game 'chess': choose connect-four, "),
        ("", "unknown game"),
        ("othello:margin", "this game takes payoff="),
        ("othello:payoff=most", "payoff must be"),
        ("connect-four:rows=5", "takes no options"),
        ("pig:goal=2.5", "goal must be a whole number"),
        ("frontier:num_players=40", "num_players must be 2 to 16"),
        ("no_such_module:Game", "cannot import the game no_such_module:Game"),
        ("jaxmcts.games:Chess", "cannot import"),
        ("games/nim.py:Nim", "not an import path"),
        ("fractions:Fraction", "is not a Game"),
    ],
)
def test_a_bad_name_gets_one_line(spec, message):
    with pytest.raises(ValueError, match=message) as error:
        load_game(spec)
    assert "\n" not in str(error.value)
