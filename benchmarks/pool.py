"""Times `MctsPool` with a free evaluator, against jitted `puct` at the same settings.

python -m benchmarks.pool
"""

import argparse
import time

import jax
import numpy as np

import jaxmcts
from benchmarks.timing import median_seconds, print_table
from jaxmcts.games import ConnectFour, Frontier


def pool_search(game, roots, args, max_actions):
    """Searches a new pool. Returns the seconds, and the simulations that they bought."""
    pool = jaxmcts.MctsPool(
        game,
        roots,
        max_actions=max_actions,
        max_pending_leaves_per_tree=args.pending,
        max_nodes_per_tree=args.simulations,
    )
    rows, width = pool.leaf_batch_spec()["action_mask"]["shape"]
    logits = np.zeros((rows, width), np.float32)
    values = np.zeros((rows, game.num_players) if game.num_players > 2 else rows, np.float32)
    start = time.perf_counter()
    for _ in range(1 + (args.simulations - 1) // args.pending):
        ids = pool.select_leaves()["leaf_id"]
        pool.expand_and_backup(ids, logits[: len(ids)], values[: len(ids)])
    simulations = int(pool.root_policy()["root_visit_count"].sum())
    return time.perf_counter() - start, simulations


def row(name, game, trees, max_actions, args):
    key = jax.random.key(0)
    roots = jax.jit(jax.vmap(game.init))(jax.random.split(key, trees))
    first, simulations = pool_search(game, roots, args, max_actions)
    uniform = jaxmcts.uniform_evaluator(game)
    options = dict(leaves_per_call=args.pending, max_actions=max_actions, truncate="prefix")
    options["num_simulations"] = simulations // trees

    # XLA sees this evaluator's answer and builds no observation for it, which the pool must.
    search = jax.jit(lambda *a: jaxmcts.puct(game, uniform, *a, **options).visit_count)
    count = int(search(roots, key).sum()) + trees
    sides = [
        lambda: pool_search(game, roots, args, max_actions),
        lambda: (median_seconds(lambda: search(roots, key), 0), count),
    ]
    costs = np.median([[np.divide(*side()) for side in sides] for _ in range(args.runs)], 0)
    rates = (f"{1 / cost:,.0f}" for cost in costs)
    return name, trees, *rates, costs[0] / costs[1], first - costs[0] * simulations


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trees", type=int, default=256, help="of Connect-4")
    parser.add_argument("--frontier-trees", type=int, default=32)
    parser.add_argument("--players", type=int, nargs="*", default=[2, 4, 16], help="of Frontier")
    parser.add_argument("--max-actions", type=int, default=64, help="of Frontier")
    parser.add_argument("--pending", type=int, default=4, help="leaves a tree")
    parser.add_argument("--simulations", type=int, default=257, help="a tree")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()

    cases = [("Connect-4", ConnectFour(), args.trees, None)]
    for players in args.players:
        name = f"Frontier, {players} players"
        cases.append((name, Frontier(players), args.frontier_trees, args.max_actions))
    header = "game", "trees", "pool, sims/s", "puct, sims/s", "pool / puct time", "pool compile, s"
    print_table(header, (row(*case, args) for case in cases))


if __name__ == "__main__":
    main()
