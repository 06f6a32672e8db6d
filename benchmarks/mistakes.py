"""How often a search with a network spoils a solved Connect-4 position.

    python -m benchmarks.mistakes connect_four_solved.csv connect-four runs/c4

The file has the columns `set`, `moves` (columns 0 to 6) and `score_0` to `score_6`, the perfect
score of each legal move. A mistake is a move whose score has a lower sign than the best move's.
"""

import argparse
import csv
import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcts
from benchmarks.timing import print_table
from jaxmcts.games import ConnectFour

GAME = ConnectFour()
_CHUNK = 250


class Solved(NamedTuple):
    """Positions, with the name of each one's set and the sign of each move's score."""

    states: jax.Array
    sets: np.ndarray
    signs: np.ndarray


def read_solved(path: Path) -> Solved:
    with path.open() as file:
        rows = list(csv.DictReader(file))
    moves = np.array([[*map(int, row["moves"]), *[-1] * 42][:42] for row in rows], np.int32)
    scores = [[int(row[f"score_{a}"] or -99) for a in range(7)] for row in rows]

    def replay(actions):
        def play(state, action):
            return jnp.where(action >= 0, GAME.step(state, action), state), None

        return jax.lax.scan(play, GAME.init(jax.random.key(0)), actions)[0]

    sets = np.array([row["set"] for row in rows])
    return Solved(jax.jit(jax.vmap(replay))(moves), sets, np.sign(scores))


def mistake_rates(solved: Solved, evaluate, num_simulations=600, search=jaxmcts.puct):
    """Percent by set, and their mean."""

    @jax.jit
    def choose(states):
        key = jax.random.key(0)
        return search(GAME, evaluate, states, key, num_simulations=num_simulations).action

    count = len(solved.sets)
    chunks = np.resize(solved.states, (-(-count // _CHUNK), _CHUNK, *solved.states.shape[1:]))
    actions = np.concatenate([choose(chunk) for chunk in chunks])[:count]
    wrong = solved.signs[np.arange(count), actions] < solved.signs.max(1)
    rates = {
        str(name): 100 * wrong[solved.sets == name].mean() for name in dict.fromkeys(solved.sets)
    }
    return rates | {"mean": float(np.mean(list(rates.values())))}


def main() -> None:
    from jaxmcts.training import load_evaluator

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("solved", type=Path, help="the CSV file of solved positions")
    parser.add_argument("networks", nargs="+", help="runs' folders, connect-four or uniform")
    parser.add_argument("--simulations", type=int, default=600)
    parser.add_argument("--c-puct", type=float, help="for the textbook search")
    args = parser.parse_args()
    search = functools.partial(jaxmcts.puct, c_puct=args.c_puct)
    solved = read_solved(args.solved)

    def row(name):
        uniform = name == "uniform"
        evaluate = jaxmcts.uniform_evaluator(GAME) if uniform else load_evaluator(name)
        return name, *mistake_rates(solved, evaluate, args.simulations, search).values()

    print_table(["Network", *dict.fromkeys(solved.sets), "mean"], map(row, args.networks))


if __name__ == "__main__":
    main()
