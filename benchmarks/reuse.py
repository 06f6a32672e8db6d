"""Plays PUCT that keeps its subtree against PUCT that starts afresh, at equal new simulations.

python -m benchmarks.reuse
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcts
from benchmarks.timing import print_table
from jaxmcts.arena.table import RANDOM, Table, referee
from jaxmcts.games import ConnectFour
from jaxmcts.training import MatchResult, load_evaluator

GAME, CELLS = ConnectFour(), 42


def openings(key, count, moves):
    keys = jax.random.split(key, count)
    table = Table(jax.vmap(GAME.init)(keys), keys, jnp.zeros((count, 2)), jnp.zeros(count, "int32"))
    for _ in range(moves):
        table = referee(GAME, table, np.full(count, RANDOM, np.int32), False)
    return table


def play(table, seat, key, args):
    """The payoffs of the side that reuses, which has `seat`, and the visits that it inherited."""
    search = functools.partial(
        jaxmcts.puct,
        GAME,
        load_evaluator(args.network) if args.network else jaxmcts.rollout_evaluator(GAME),
        num_simulations=args.simulations,
        c_puct=args.c_puct,
    )

    def reusing(table, tree, key):
        result = search(tree, key, capacity=tree.capacity)
        return result.action, result.tree, jnp.where(table.mover >= 0, tree.visits[:, 0], -1)

    def afresh(table, tree, key):
        return search(table.state, key).action, tree, jnp.full_like(table.mover, -1)

    def move(carry, key):
        table, tree = carry
        # The games that go on all have the same mover.
        action, tree, kept = jax.lax.cond(table.mover.max() == seat, reusing, afresh, *carry, key)
        return (referee(GAME, table, action), jaxmcts.advance(GAME, tree, action)), kept

    tree = jaxmcts.new_tree(GAME, table.state, capacity=4 * args.simulations)
    keys = jax.random.split(key, CELLS - args.opening_moves)
    (table, _), kept = jax.lax.scan(move, (table, tree), keys)
    return table.payoff[:, seat], kept


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--games", type=int, default=10_000)
    parser.add_argument("--simulations", type=int, default=64, help="new ones, a move")
    parser.add_argument("--network", help="a run's folder or a shipped name, in place of rollouts")
    parser.add_argument("--c-puct", type=float, default=1.5)
    parser.add_argument("--opening-moves", type=int, default=4, choices=range(7))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    deal, *keys = jax.random.split(jax.random.key(args.seed), 3)
    table = openings(deal, -(-args.games // 2), args.opening_moves)
    run = jax.jit(functools.partial(play, args=args))
    payoffs, kept = map(np.array, zip(*(run(table, seat, keys[seat]) for seat in (0, 1))))
    result = MatchResult((payoffs.T + 1) / 2, payoffs.T, (0, 0), (0, 0), (0, 0), 0)
    score = "{:.1%} ({:.1%} to {:.1%})".format(result.score, *result.score_interval)
    elo = "{:+.0f} ({:+.0f} to {:+.0f})".format(result.elo, *result.elo_interval)
    header = "games", "new simulations", "visits kept", "reuse's score (95%)", "Elo"
    print_table(header, [(result.num_games, args.simulations, kept[kept >= 0].mean(), score, elo)])


if __name__ == "__main__":
    main()
