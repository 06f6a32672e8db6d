import functools

import jax
import numpy as np
import pytest

from jaxmcts.conformance import check_game
from jaxmcts.games import Pig


def plain_value(goal, turns):
    """The first player's expected payoff, from the rules alone."""

    @functools.cache
    def value(mine, theirs, pot, turns_left):
        if turns_left == 0:
            return np.sign(mine - theirs)
        faces = [-value(theirs, mine, 0, turns_left - 1)]
        for face in range(2, 7):
            wins = mine + pot + face >= goal
            faces.append(1 if wins else value(mine, theirs, pot + face, turns_left))
        hold = -value(theirs, mine + pot, 0, turns_left - 1) if pot else -1
        return max(np.mean(faces), hold)

    return value(0, 0, 0, 2 * turns)


@pytest.mark.parametrize("game", [Pig(), Pig(goal=15, turns=1)])
def test_expectimax_over_the_game_equals_that_over_the_rules(game):
    @jax.jit
    def expand(state):
        children = jax.vmap(game.step, (None, 0))(state, np.arange(6))
        members = game.is_terminal, game.is_chance, game.legal_actions, game.to_play, game.rewards
        return children, game.chance_probabilities(state), *(member(state) for member in members)

    known = {}

    def value(state):
        if (key := np.hstack(state).tobytes()) not in known:
            children, odds, over, chance, legal, mover, rewards = jax.device_get(expand(state))
            child = lambda action: value(type(state)(*(field[action] for field in children)))
            if over:
                known[key] = rewards[0]
            elif chance:
                known[key] = sum(p * child(outcome) for outcome, p in enumerate(odds))
            else:
                known[key] = (min if mover else max)(map(child, np.flatnonzero(legal)))
        return known[key]

    assert value(game.init(None)) == pytest.approx(plain_value(game.goal, game.turns), abs=1e-5)


def test_conforms_with_64_bits_and_strict_promotion():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert check_game(Pig(), num_games=8).finished_games == 8


def test_notation_gives_each_rolls_face():
    game = Pig()
    actions = game.parse_moves("r4 Roll 3, H r1r2")
    assert actions == [0, 3, 0, 2, 1, 0, 0, 0, 1]
    state = functools.reduce(jax.jit(game.step), actions, game.init(None))
    assert game.render(state) == "X 7, O 0, goal 10; pot 2; turns left 2; X to play"
    for text in ("rh", "4", "r44", "r7"):
        with pytest.raises(ValueError, match="face"):
            game.parse_moves(text)
