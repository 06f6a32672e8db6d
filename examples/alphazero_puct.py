"""Trains Connect-4 with PUCT, and plays the result against a search with random rollouts.

python examples/alphazero_puct.py [--small] [--out FOLDER]
"""

import argparse

import jax

import jaxmcts
from jaxmcts.games import ConnectFour
from jaxmcts.training import Agent, match, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--small", action="store_true", help="run for a few seconds")
parser.add_argument("--out", default="runs/example-puct", help="the run's folder")
args = parser.parse_args()

game = ConnectFour()
size = dict(iterations=2, num_games=16, batch_size=32, blocks=0) if args.small else dict(minutes=2)
network = train(game, args.out, search="puct", num_simulations=32, **size)

trained = Agent(None, network)  # The policy alone, with no search.
rollouts = Agent(jaxmcts.puct, jaxmcts.rollout_evaluator(game), num_simulations=200)
result = match(game, trained, rollouts, jax.random.key(0), num_games=8 if args.small else 200)
print(f"Without search, against 200 rollouts a move: {result}")
