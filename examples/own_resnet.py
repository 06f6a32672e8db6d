"""Trains a ResNet with BatchNorm on Othello, with an optimiser of its own and a third head.

    python examples/own_resnet.py [--small] [--out FOLDER]

The command line takes the same parts by their import paths:

    jaxmcts train othello --network examples.own_resnet:ResNet:channels=32 \
        --loss examples.own_resnet:loss --optimizer optax:adamw:learning_rate=1e-3
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxmcts.games import Othello
from jaxmcts.training import Agent, alphazero_loss, load_evaluator, match, train


class ResNet(nn.Module):
    """For a board with one action a cell."""

    channels: int = 32
    blocks: int = 2

    @nn.compact
    def __call__(self, observation, train):
        def convolve(x):
            x = nn.Conv(self.channels, (3, 3), use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)

        x = nn.relu(convolve(observation))
        for _ in range(self.blocks):
            x = nn.relu(x + convolve(nn.relu(convolve(x))))
        logits, legality = (nn.Dense(1)(x).reshape(len(x), -1) for _ in range(2))
        summary = nn.relu(nn.Dense(64)(nn.Dense(2)(x).reshape(len(x), -1)))
        value = jnp.tanh(nn.Dense(1)(summary))[:, 0]
        return logits, value, legality  # A search reads the first two, and the loss gets all.


def loss(outputs, batch):
    """AlphaZero's loss, and an auxiliary one for knowing which moves are legal."""
    total, parts = alphazero_loss(outputs, batch)
    legality = optax.sigmoid_binary_cross_entropy(outputs[2], batch.legal).mean()
    return total + 0.5 * legality, parts | {"legality_loss": legality}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="run for a few seconds")
    parser.add_argument("--out", default="runs/example-resnet", help="the run's folder")
    args = parser.parse_args()

    game, network = Othello(), ResNet(4, 1) if args.small else ResNet()
    size = dict(num_games=32, batch_size=256, minutes=10)
    if args.small:
        size = dict(num_games=4, batch_size=8, num_simulations=4, num_updates=2, iterations=2)
    train(game, args.out, network=network, optimizer=optax.adamw(1e-3), loss=loss, **size)

    best = Agent(None, load_evaluator(f"{args.out}@best", network=network))
    result = match(
        game, best, Agent(None, None), jax.random.key(0), num_games=8 if args.small else 200
    )
    print(f"Without search, against random moves: {result}")


if __name__ == "__main__":
    main()
