"""Searches a batch of chess positions with a Flax network, in trees sized by the legal moves.

Needs the `train` and `pgx` extras. The network is untrained: put your own parameters in its place.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import pgx

import jaxmcts
from jaxmcts.games import from_pgx

MAX_ACTIONS = 128  # Of 4,672 action ids. A position with more legal moves keeps the likeliest.


class ChessNetwork(nn.Module):
    """A small convolutional network with 73 move types for each square."""

    @nn.compact
    def __call__(self, observation):
        x = nn.relu(nn.Conv(16, (1, 1))(observation))
        x = x + nn.relu(nn.Conv(16, (3, 3))(x))
        value = nn.Dense(1)(x.reshape(len(x), -1))
        return nn.Conv(73, (1, 1))(x).reshape(len(x), -1), jnp.tanh(value[:, 0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few games and simulations")
    games, simulations = (2, 8) if parser.parse_args().small else (32, 64)
    game, model, key = from_pgx(pgx.make("chess")), ChessNetwork(), jax.random.key(0)
    states = jax.jit(jax.vmap(game.init))(jax.random.split(key, games))
    params = jax.jit(model.init)(
        key, jnp.zeros((1, *jax.eval_shape(jax.vmap(game.observe), states).shape[1:]))
    )

    @jax.jit
    def play(params, states, key):
        result = jaxmcts.puct(
            game,
            lambda leaves: model.apply(params, leaves.observation),
            states,
            key,
            num_simulations=simulations,
            max_actions=MAX_ACTIONS,
            temperature=1.0,
        )
        return jax.vmap(game.step)(states, result.action), result.action, result.stats

    size = jaxmcts.tree_bytes(game, simulations, num_roots=games, max_actions=MAX_ACTIONS)
    print(f"{games} trees of {simulations} nodes take {size / 1e6:.1f} MB")
    for ply in range(3):
        states, actions, stats = play(params, states, jax.random.fold_in(key, ply))
        print(f"ply {ply}: actions {actions[:8]}, truncated nodes {stats.truncated_nodes}")


if __name__ == "__main__":
    main()
