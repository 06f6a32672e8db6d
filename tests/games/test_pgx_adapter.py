import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pgx
import pytest
from pgx.experimental.chess import from_fen
from pgx.experimental.shogi import from_sfen
from pgx.go import Go

from jaxmcts.conformance import check_game
from jaxmcts.games import from_pgx
from jaxmcts.games.pgx_adapter import PgxState


def draw(rng, weights):
    return np.argmax(weights / rng.exponential(size=weights.shape), 1).astype(np.int32)


def describe(game):
    members = game.to_play, game.legal_actions, game.is_terminal, game.rewards, game.observe
    return jax.jit(jax.vmap(lambda state: [member(state) for member in members]))


def assert_agree(facts, theirs, first, playing):
    """`first` is pgx's id for the player who started."""
    to_play, legal, over, rewards, observation = (np.asarray(fact)[playing] for fact in facts)
    theirs, first = jax.tree.map(lambda leaf: np.asarray(leaf)[playing], (theirs, first))
    np.testing.assert_array_equal(over, theirs.terminated)
    np.testing.assert_array_equal(to_play, theirs.current_player ^ first)
    np.testing.assert_array_equal(legal, theirs.legal_action_mask & ~over[:, None])
    np.testing.assert_array_equal(observation, theirs.observation)
    by_seat = np.where(first[:, None] == 0, theirs.rewards, theirs.rewards[:, ::-1])
    np.testing.assert_array_equal(rewards, by_seat)


@pytest.mark.parametrize("name", ["tic_tac_toe", "othello", "chess"])
def test_plays_as_pgx_does_with_players_by_seat(name):
    env, rng = pgx.make(name), np.random.default_rng(0)
    game, keys = from_pgx(env), jax.random.split(jax.random.key(0), 16)
    ours, theirs = (jax.jit(jax.vmap(g.init))(keys) for g in (game, env))
    step, their_step, facts = (
        jax.jit(jax.vmap(game.step)),
        jax.jit(jax.vmap(env.step)),
        describe(game),
    )
    first, playing = np.asarray(theirs.current_player), np.ones(len(keys), bool)
    assert set(first) == {0, 1}
    for time in range(160):
        if time == 1 and name != "chess":
            _, *rows, caption = game.render(jax.tree.map(lambda x: x[0], ours)).splitlines()
            cells = np.array([row.split()[1:] for row in rows])
            planes = np.stack([cells == "O", cells == "X"], -1)
            np.testing.assert_array_equal(planes, theirs.observation[0])
            assert caption == "O to play"
        assert_agree(facts(ours), theirs, first, playing)
        playing &= ~np.asarray(theirs.terminated)
        if not playing.any():
            break
        action = draw(rng, np.asarray(theirs.legal_action_mask))
        ours, theirs = step(ours, action), their_step(theirs, action)
    assert not playing.all()


@pytest.mark.parametrize(
    "name", ["animal_shogi", "connect_four", "gardner_chess", "go_9x9", "hex", "shogi"]
)
def test_player_zero_starts_and_the_state_keeps_its_shape(name):
    game = from_pgx(pgx.make(name))
    states = jax.jit(jax.vmap(game.init))(jax.random.split(jax.random.key(0), 16))
    assert not np.any(states.fields.current_player)
    assert game.render(jax.tree.map(lambda x: np.asarray(x)[0], states)).endswith(" to play")
    after = jax.eval_shape(jax.vmap(game.step), states, jnp.zeros(16, jnp.int32))
    assert jax.tree.all(
        jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), states, after)
    )


def test_go_keeps_every_field_as_pgxs_own_step_does():
    env, rng = Go(size=4, komi=0.5), np.random.default_rng(0)
    game = from_pgx(env)
    assert repr(game) == f"PgxGame(env={env!r})"  # Stored in run folders.
    step, convert = jax.jit(jax.vmap(game.step)), jax.jit(jax.vmap(game.from_state))
    their_step = jax.jit(jax.vmap(env.step))
    theirs = jax.jit(jax.vmap(env.init))(jax.random.split(jax.random.key(0), 64))
    ours, kos = convert(theirs), 0
    while (playing := ~np.asarray(theirs.terminated)).any():
        action = draw(rng, np.asarray(theirs.legal_action_mask) * np.r_[np.ones(16), 0.2])
        ours, theirs = step(ours, action), their_step(theirs, action)
        for a, b in zip(
            *map(jax.tree.leaves, jax.device_get((ours, convert(theirs)))), strict=True
        ):
            np.testing.assert_array_equal(a[playing], b[playing], strict=True)
        kos += np.sum(np.asarray(theirs._x.ko)[playing] >= 0)
    assert kos > 0 and np.any(theirs._x.is_psk) and np.any(theirs._x.consecutive_pass_count == 2)


CHESS_POSITIONS = [
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1",  # Castling, pins.
    "8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1",  # En passant that uncovers the king.
    "r3k2r/Pppp1ppp/1b3nbN/nP6/BBP1P3/q4N2/Pp1P2PP/R2Q1RK1 w kq - 0 1",  # Promotions, checks.
]


def as_fen(lines):
    ranks = "/".join(line.replace(" ", "") for line in lines)
    return re.sub(r"\.+", lambda gap: str(len(gap[0])), ranks)


@pytest.mark.parametrize(("side", "name"), [("w", "white"), ("b", "black")])
def test_chess_and_shogi_are_drawn_from_the_first_players_side(side, name):
    def draw_board(name, state):
        fields = state.replace(current_player=state._x.color)
        return from_pgx(pgx.make(name)).render(PgxState(fields, np.ones(1))).splitlines()

    board = CHESS_POSITIONS[1].split()[0]
    _, *ranks, caption = draw_board("chess", from_fen(f"{board} {side} - - 0 1"))
    assert (as_fen(rank[1:] for rank in ranks), caption) == (board, f"{name} to play")
    board = "l3k4/2+P6/9/4s4/9/9/7+r1/9/4K3N"
    *ranks, hand, caption = draw_board("shogi", from_sfen(f"{board} {side} 2Pb 1"))
    assert (as_fen(ranks), hand, caption) == (board, "in hand: PPb", f"{name} to play")


def test_chess_move_counts_match_the_published_perft_figures():
    game = from_pgx(pgx.make("chess"))
    step, legal = jax.jit(jax.vmap(game.step)), jax.jit(jax.vmap(game.legal_actions))
    convert = jax.jit(game.from_state)

    def count(states, depth):
        rows, actions = np.nonzero(np.asarray(legal(states)))
        if depth == 1:
            return len(rows)
        total = 0
        for start in range(0, len(rows), 128):
            chunk = np.arange(start, start + 128)
            used, chunk = chunk < len(rows), chunk % len(rows)
            parents = jax.tree.map(lambda leaf, r=rows[chunk]: np.asarray(leaf)[r], states)
            children = step(parents, actions[chunk].astype(np.int32))
            total += count(
                children._replace(legal=children.legal * used[:, None].astype(np.uint32)), depth - 1
            )
        return total

    for fen, depth, expected in zip(CHESS_POSITIONS, (3, 4, 3), (97862, 43238, 9467)):
        root = jax.tree.map(lambda leaf: leaf[None], convert(from_fen(fen)))
        assert count(root, depth) == expected


def test_a_chess_state_is_small_and_converts_back():
    env = pgx.make("chess")
    game, theirs = from_pgx(env), env.init(jax.random.key(0))
    state = jax.jit(game.from_state)(theirs)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 7200
    back = jax.jit(game.to_state)(state)
    np.testing.assert_array_equal(back.observation, theirs.observation)
    np.testing.assert_array_equal(back.legal_action_mask, theirs.legal_action_mask)


def assert_shows_outcome(lines, outcome):
    if tile := re.fullmatch(r"([24]) at ([a-d])([1-4])", outcome):
        assert lines[int(tile[3]) - 1].split()["abcd".index(tile[2])] == tile[1]
    else:
        assert outcome.removeprefix("dice ") in lines[-1]


@pytest.mark.parametrize("name", ["2048", "backgammon"])
def test_outcomes_have_the_distribution_of_pgxs_own_step(name):
    env, rng, samples = pgx.make(name), np.random.default_rng(0), 1000
    game = from_pgx(env)
    outcomes = jnp.arange(game.num_outcomes, dtype=jnp.int32)
    keys = jax.random.split(jax.random.key(1), samples)
    step = jax.jit(jax.vmap(game.step, (None, 0)))
    their_step = jax.jit(
        lambda s, a: jax.vmap(env.step, (None, None, 0))(game.to_state(s), a, keys)
    )
    facts, state, draws = describe(game), jax.jit(game.init)(jax.random.key(0)), 0
    assert game.to_play(state) == 0
    row = lambda tree, i: jax.tree.map(lambda leaf: np.asarray(leaf)[i], tree)
    for _ in range(8):
        action = rng.choice(np.flatnonzero(game.legal_actions(state))).astype(np.int32)
        theirs = jax.device_get(their_step(state, action))
        after = step(state, jnp.full_like(outcomes, action))
        np.testing.assert_array_equal(game.rewards(row(after, 0)), theirs.rewards[0])
        odds = np.eye(game.num_outcomes)[0]
        if game.is_chance(row(after, 0)):
            odds = np.asarray(game.chance_probabilities(row(after, 0)))
            after, draws = step(row(after, 0), outcomes), draws + 1
            assert not np.any(facts(after)[3])
        to_play, legal, _, _, observation = jax.device_get(facts(after))
        matches = (
            (observation[:, None] == theirs.observation).reshape(len(odds), samples, -1).all(2)
        )
        matches &= (legal[:, None] == theirs.legal_action_mask).all(2)
        matches &= (to_play[:, None] == theirs.current_player) & (odds[:, None] > 0)
        assert (matches.sum(0) == 1).all()
        assert (abs(matches.mean(1) - odds) <= 5 * np.sqrt(odds / samples)).all()
        outcome = draw(rng, odds[None])[0]
        state = row(after, outcome)
        if odds.max() < 1:
            assert_shows_outcome(game.render(state).splitlines(), game.format_outcome(outcome))
    assert draws >= 2


def test_2048_conforms_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert check_game(from_pgx(pgx.make("2048")), num_games=4, max_steps=600).finished_games


@pytest.mark.parametrize("name", ["kuhn_poker", "leduc_holdem", "sparrow_mahjong"])
def test_hidden_information_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name}.*hidden information"):
        from_pgx(pgx.make(name))


def test_unknown_environments_and_other_objects_are_refused():
    class Roulette(type(pgx.make("tic_tac_toe"))):
        id = "roulette"

    with pytest.raises(ValueError, match="roulette"):
        from_pgx(Roulette())
    with pytest.raises(TypeError, match="pgx.make"):
        from_pgx("chess")


def test_importing_the_games_leaves_pgx_alone():
    code = "import sys, jaxmcts.games; sys.exit('pgx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
