"""Plays Connect-4 from a pool whose NumPy evaluator sometimes fails. No search work is lost."""

import argparse

import jax
import numpy as np

import jaxmcts
from jaxmcts.games import ConnectFour

rng = np.random.default_rng(0)
CENTRALITY = np.array([0, 1, 2, 3, 2, 1, 0], np.float32)


def remote_network(observation):
    """Likes the centre. One call in ten times out, and one in ten answers with a NaN."""
    luck = rng.random()
    if luck < 0.1:
        raise TimeoutError
    lead = (observation[..., 0] - observation[..., 1]).sum(1) @ CENTRALITY
    values = np.tanh(lead / 10)
    if luck < 0.2:
        values[0] = np.nan
    return np.tile(CENTRALITY / 2, (len(observation), 1)), values


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a few moves")
    moves = 3 if parser.parse_args().small else 42
    game, failures = ConnectFour(), 0
    start = game.init(jax.random.key(0))
    pool = jaxmcts.MctsPool(game, start, num_trees=1, max_pending_leaves_per_tree=8)
    played = []
    for _ in range(moves):
        for _ in range(50):
            leaves = pool.select_leaves()
            if not len(leaves["leaf_id"]):
                continue
            try:
                pool.expand_and_backup(leaves["leaf_id"], *remote_network(leaves["observation"]))
            except (TimeoutError, ValueError):  # The pool is as it was, with its leaves pending.
                pool.cancel_leaves(leaves["leaf_id"])
                failures += 1
        root = pool.root_policy(temperature=0)
        action = int(root["action_id"][0, root["policy"][0].argmax()])
        if action < 0:
            break
        pool.advance([action])
        played.append(game.format_move(action))
    pending = pool.search_stats()["pending_count"].sum()
    print(f"Played {''.join(played)} through {failures} failures, with {pending} leaves pending.")


if __name__ == "__main__":
    main()
