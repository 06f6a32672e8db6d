"""Trains a small transformer on Connect-4, with a token for each column.

    python examples/own_transformer.py [--small] [--out FOLDER]

Or: `jaxmcts train connect-four --network examples.own_transformer:Transformer`.
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxmcts.games import ConnectFour
from jaxmcts.training import Agent, match, train


class Transformer(nn.Module):
    """Each column's token gives that column's logit."""

    width: int = 32
    layers: int = 2
    dropout: float = 0.05

    @nn.compact
    def __call__(self, observation, train):
        rows, _, columns, _ = observation.shape
        x = nn.Dense(self.width)(observation.swapaxes(1, 2).reshape(rows, columns, -1))
        x += self.param("embedding", nn.initializers.normal(0.5), (1, columns, self.width))
        drop = nn.Dropout(self.dropout, deterministic=not train)
        for _ in range(self.layers):
            x += drop(nn.MultiHeadAttention(num_heads=2)(nn.RMSNorm()(x)))
            x += drop(nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.RMSNorm()(x)))))
        x = nn.RMSNorm()(x)
        logits = nn.Dense(1, name="policy_head")(x)[..., 0]
        return logits, jnp.tanh(nn.Dense(1, name="value_head")(x.reshape(rows, -1)))[:, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="run for a few seconds")
    parser.add_argument("--out", default="runs/example-transformer", help="the run's folder")
    args = parser.parse_args()

    game, network = ConnectFour(), Transformer(8, 1) if args.small else Transformer()
    size = dict(num_games=128, minutes=5)
    if args.small:
        size = dict(num_games=4, batch_size=8, num_simulations=4, num_updates=2, iterations=2)
    trained = Agent(None, train(game, args.out, network=network, **size))
    games = 8 if args.small else 200
    result = match(game, trained, Agent(None, None), jax.random.key(0), num_games=games)
    print(f"Without search, against random moves: {result}")


if __name__ == "__main__":
    main()
