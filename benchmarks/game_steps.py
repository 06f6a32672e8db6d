"""Times each game's step beside pgx's: `python -m benchmarks.game_steps`.

Both sides replay the same kind of random games, a batch at a time, inside one compiled loop. A
step yields the next state, its mover, legal actions, rewards and whether it is terminal. It is
timed without the observation, which XLA then drops on both sides, and with it, flattened.
"""

import argparse

import jax
import jax.numpy as jnp
import pgx

from benchmarks.timing import measure, print_table
from jaxmcts.games import ConnectFour, DotsAndBoxes, Frontier, Othello, from_pgx

# Our game, pgx's name for it, and how many moves of each game to time.
GAMES = {
    "connect-four": (ConnectFour, "connect_four", 16),
    "othello": (Othello, "othello", 50),
    "dots-and-boxes": (DotsAndBoxes, None, 36),
    "frontier": (Frontier, None, 20),
    "chess": (lambda: from_pgx(pgx.make("chess")), "chess", 8),
}


class StockPgx:
    """A pgx environment's own `step`, with the observation out of the loop's carry."""

    def __init__(self, name):
        self.env = pgx.make(name)
        self.blank = jnp.zeros_like(self.env.init(jax.random.key(0)).observation)

    def init(self, key):
        return self.env.init(key).replace(observation=None)

    def step(self, state, action):
        return self.env.step(state.replace(observation=self.blank), action).replace(
            observation=None
        )

    def legal_actions(self, state):
        return state.legal_action_mask

    def observe(self, state):
        return self.env.observe(state).astype(jnp.float32)


def random_games(game, batch, length):
    """Starting states, and `[length, batch]` legal actions to follow them."""

    def move(states, key):
        legal = jax.vmap(game.legal_actions)(states)
        actions = jax.random.categorical(key, jnp.where(legal, 0.0, -jnp.inf))
        return jax.vmap(game.step)(states, actions), actions

    starts = jax.vmap(game.init)(jax.random.split(jax.random.key(0), batch))
    return starts, jax.lax.scan(move, starts, jax.random.split(jax.random.key(1), length))[1]


def nanoseconds(game, starts, actions, observe):
    """The time of one step of one game."""
    members = []
    if not isinstance(game, StockPgx):  # pgx's state already holds these.
        members += [game.to_play, game.legal_actions, game.is_terminal, game.rewards]
    if observe:
        members.append(lambda state: game.observe(state).ravel())

    def with_outputs(states):
        return states, [jax.vmap(member)(states) for member in members]

    def replay(starts, actions):
        def move(carry, action):
            return with_outputs(jax.vmap(game.step)(carry[0], action)), None

        return jax.lax.scan(move, with_outputs(starts), actions)[0]

    return measure(replay, starts, actions).seconds / actions.size * 1e9


def rows(names, batch):
    for name in names:
        make, pgx_name, length = GAMES[name]
        sides = [make(), StockPgx(pgx_name)] if pgx_name else [make()]
        games = [random_games(side, batch, length) for side in sides]
        for observe in (False, True):
            ours, *theirs = (nanoseconds(s, *g, observe) for s, g in zip(sides, games))
            versus = [theirs[0], theirs[0] / ours] if theirs else ["", ""]
            yield name, "yes" if observe else "no", ours, *versus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--batch", type=int, default=1024, help="games stepped together")
    args = parser.parse_args()
    if args.batch < 1:
        parser.error("--batch must be at least 1")
    header = "Game", "Observation", "jaxmcts (ns a step)", "pgx (ns a step)", "Speed-up"
    print_table(header, rows(args.games, args.batch))


if __name__ == "__main__":
    main()
