"""Trains Othello with RMCTS, and measures what searching adds to the trained policy.

python examples/alphazero_rmcts.py [--small] [--out FOLDER]
"""

import argparse

import jax

import jaxmcts
from jaxmcts.games import Othello
from jaxmcts.training import Agent, match, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--small", action="store_true", help="run for a few seconds")
parser.add_argument("--out", default="runs/example-rmcts", help="the run's folder")
args = parser.parse_args()

game = Othello()
size = dict(iterations=2, num_games=16, batch_size=32, blocks=0) if args.small else dict(minutes=2)
network = train(game, args.out, search="rmcts", search_options={"rounds": 2}, **size)

searching = Agent(jaxmcts.rmcts, network, num_simulations=128, rounds=4)
policy = Agent(None, network)
result = match(game, searching, policy, jax.random.key(0), num_games=8 if args.small else 200)
print(f"128 simulations against none: {result}")
