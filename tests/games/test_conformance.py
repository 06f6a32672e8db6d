import jax
import jax.numpy as jnp
import pytest

from jaxmcts.conformance import ConformanceError, check_game


class Race:
    """Players add 1 or 2 in turn, and whoever reaches 6 wins. A state is 2 * total + mover."""

    num_actions = 2
    num_players = 2

    def init(self, key):
        return 0

    def step(self, state, action):
        return (state ^ 1) + 2 * (action + 1)

    def to_play(self, state):
        return state & 1

    def legal_actions(self, state):
        return jnp.ones(2, bool)

    def is_terminal(self, state):
        return state >= 12

    def rewards(self, state):
        return jnp.where(jnp.arange(2) == state & 1, -1.0, 1.0) * (state >= 12)

    def observe(self, state):
        return {"total": state // 2}


class Guess(Race):
    """Race, with a secret in the state's top bit."""

    def init(self, key):
        return 64 * jax.random.randint(key, (), 0, 2)

    def is_terminal(self, state):
        return state & 63 >= 12

    def observe(self, state):
        return state & 63

    def view(self, state, player):
        return state & 63

    def sample_world(self, view, key):
        return view + self.init(key)

    def is_consistent(self, view, state):
        return view == state & 63


def changed(base=Race, **members):
    return type(base.__name__, (base,), members)()


CHANCE = dict(
    num_outcomes=2,
    is_chance=lambda _, state: state == 3,
    chance_probabilities=lambda *_: jnp.array([0.25, 0.75]),
)
MIRROR = dict(num_symmetries=2)


@pytest.mark.parametrize("game", [Race(), Guess(), changed(**CHANCE)])
def test_a_sound_game_passes(game):
    report = check_game(game, num_games=8)
    assert (report.finished_games, report.max_legal_actions) == (8, 2)
    assert 8 * 4 <= report.positions <= 8 * 7


def test_a_game_need_not_end():
    report = check_game(changed(step=lambda _, state, action: state ^ 1), num_games=2, max_steps=5)
    assert (report.finished_games, report.positions) == (0, 12)


BROKEN = {
    "got its class": Race,
    "lacks num_actions": object(),
    r"load_game\('othello'\)": "othello",
    "num_actions must be a number, not a method": changed(num_actions=lambda _: 2),
    "rewards fails .* Write jnp.where": changed(rewards=lambda _, s: s > 2 and s < 9),
    "hashable": changed(__hash__=None),
    "num_players must be 1 to 16": changed(num_players=17),
    "num_actions must be a Python int": changed(num_actions=2.0),
    "end_turn_action must be 0 to 1": changed(end_turn_action=2),
    "discount": changed(discount=1.5),
    "above max_return": changed(max_return=0.5),
    "go together": changed(num_outcomes=2),
    "step fails under jit or vmap: TracerBool": changed(step=lambda _, s, a: s + 1 if a else s),
    r"step must return int32\[\], got float32": changed(step=lambda _, s, a: s + 0.5),
    r"step must return int32\[\], got \(": changed(step=lambda _, s, a: (s, a)),
    r"legal_actions must return bool\[2\], got bool\[3\]": changed(
        legal_actions=lambda *_: jnp.ones(3, bool)
    ),
    r"rewards must return float32\[2\], got int32": changed(rewards=lambda *_: jnp.zeros(2, int)),
    "observe must return arrays": changed(observe=lambda *_: None),
    "to_play must be 0 to 1": changed(to_play=lambda _, s: s),
    r"no legal action \(game \d+, after actions \[1\]\)": changed(
        legal_actions=lambda _, s: jnp.full(2, s != 5)
    ),
    "zero-sum": changed(zero_sum=True, rewards=lambda _, s: jnp.array([1.0, 0.0]) * (s >= 12)),
    "observe must be finite": changed(observe=lambda _, s: 1 / (s - 3)),
    "render raised": changed(render=lambda _, s: s.board),
    r"parse_moves reads as \[-1\]": changed(parse_moves=lambda _, text: [int(text) - 1]),
    r"position_key must return uint32\[W\]": changed(position_key=lambda _, s: s),
    "position_key is the same": changed(position_key=lambda _, s: jnp.uint32(s // 2)[None]),
    "action_features must be finite": changed(action_features=lambda _, s, a: jnp.log(a)),
    "symmetry 0 must be the identity": changed(**MIRROR, symmetry=lambda _, o, p, i: (o, p[::-1])),
    "symmetry 1 must permute": changed(**MIRROR, symmetry=lambda _, o, p, i: (o, p + i)),
    "symmetry 1 disagrees": changed(**MIRROR, symmetry=lambda _, o, p, i: (o, jnp.roll(p, i))),
    "sum to 1": changed(**CHANCE | dict(chance_probabilities=lambda *_: jnp.ones(2))),
    "is_chance must be false": changed(**CHANCE | dict(is_chance=lambda _, s: s >= 12)),
    "observe depends on what": changed(Guess, observe=lambda _, s: s),
    "legal_actions depends on what": changed(
        Guess, legal_actions=lambda _, s: jnp.arange(2) == s // 64
    ),
    "another view": changed(Guess, sample_world=lambda _, view, key: view + 2),
    "rejects the state": changed(Guess, is_consistent=lambda _, view, s: view == s),
    "accepts a state": changed(Guess, is_consistent=lambda *_: True),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_game_is_refused_with_the_cause(message):
    with pytest.raises(ConformanceError, match=message):
        check_game(BROKEN[message])


def test_a_misspelt_optional_member_gets_a_warning():
    game = changed(discout=0.9, parse_move=int, _render=str, render_cell=str, preview=str)
    with pytest.warns(UserWarning) as caught:
        check_game(game, num_games=8)
    assert [str(warning.message).split()[-1] for warning in caught] == ["discount?", "parse_moves?"]
    assert {warning.filename for warning in caught} == {__file__}


def test_an_empty_check_is_refused():
    with pytest.raises(ValueError, match="num_games"):
        check_game(Race(), num_games=0)
