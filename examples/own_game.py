"""Writes a game, checks it, and trains a network until it plays perfectly.

    python examples/own_game.py [--small] [--out FOLDER]

The command line takes the same class: `jaxmcts train examples.own_game:Nim`.
"""

import argparse
import dataclasses

import jax
import jax.numpy as jnp

import jaxmcts


@dataclasses.dataclass(frozen=True)
class Nim:
    """Take one to three stones. Whoever takes the last one wins."""

    stones: int = 21
    num_actions = 3
    num_players = 2
    zero_sum = True

    def init(self, key):
        return {"left": jnp.int32(self.stones), "mover": jnp.int32(0)}

    def step(self, state, action):
        return {"left": state["left"] - action - 1, "mover": 1 - state["mover"]}

    def to_play(self, state):
        return state["mover"]

    def legal_actions(self, state):
        return jnp.arange(3) < state["left"]

    def is_terminal(self, state):
        return state["left"] == 0

    def rewards(self, state):
        payoff = jnp.where(jnp.arange(2) == state["mover"], -1.0, 1.0)
        return jnp.where(self.is_terminal(state), payoff, 0.0).astype(jnp.float32)

    def observe(self, state):
        return jax.nn.one_hot(state["left"], self.stones + 1)


def main():
    from jaxmcts.training import train

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="run for a few seconds")
    parser.add_argument("--out", default="runs/example-nim", help="the run's folder")
    args = parser.parse_args()

    game = Nim(stones=11 if args.small else 21)
    print(jaxmcts.check_game(game))
    size = dict(width=32, blocks=0, num_games=32, batch_size=128)
    network = train(game, args.out, iterations=15 if args.small else 60, **size)

    # One simulation is the network's own choice. The winning move leaves a multiple of four.
    left = jnp.array([n for n in range(1, game.stones + 1) if n % 4], jnp.int32)
    states = {"left": left, "mover": jnp.zeros_like(left)}
    taken = jaxmcts.puct(game, network, states, jax.random.key(0), num_simulations=1).action + 1
    print(f"Winning moves found: {(taken == left % 4).sum()} of {len(left)}")


if __name__ == "__main__":
    main()
