"""Times chess with compact trees beside mctx, and gives the bytes that a node takes.

Both sides get the same game, `from_pgx`'s, and a one-layer evaluator.
"""

import argparse

import jax

import jaxmcts
from benchmarks import setups
from benchmarks.search import HEADER, compare
from benchmarks.timing import print_table
from jaxmcts.games import load_game


def cheap_evaluator(game):
    """Logits and a value from 16 features of the current board."""
    first, second = jax.random.split(jax.random.key(0))
    features = jax.random.normal(first, (8 * 8 * 12, 16)) / 4
    head = jax.random.normal(second, (16, game.num_actions + 1)) / 2

    def evaluate(leaves):
        pieces = leaves.observation[..., :12].reshape(len(leaves.to_play), -1)
        outputs = jax.nn.tanh(pieces @ features) @ head
        return outputs[:, :-1], jax.nn.tanh(outputs[:, -1] / 4)

    return evaluate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=setups.size, default=(64, 64))
    parser.add_argument("--max-actions", type=int, default=128)
    args = parser.parse_args()
    game = load_game("pgx:chess")
    setup = setups.Setup(game, cheap_evaluator(game))
    rows = compare("chess", setup, args.size, ["puct", "rmcts"], max_actions=args.max_actions)
    print_table(HEADER, rows)
    nodes = args.size[1]
    sizes = [
        (k, jaxmcts.tree_bytes(game, nodes, max_actions=k) / nodes)
        for k in (args.max_actions, None)
    ]
    print_table(["max_actions", "KB a node"], [(k, size / 1000) for k, size in sizes])


if __name__ == "__main__":
    main()
