"""Four players search Frontier, each from its own view, by Max^n over sampled worlds."""

import argparse

import jax

import jaxmcts
from jaxmcts.games import Frontier


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a small budget")
    simulations = 4 if parser.parse_args().small else 64
    game, key = Frontier(num_players=4, size=7), jax.random.key(0)
    evaluate = jaxmcts.rollout_evaluator(game)

    @jax.jit
    def move(state, key):
        view = game.view(state, game.to_play(state))  # The search never sees `state`.
        options = dict(num_worlds=4, num_simulations=simulations, max_actions=128)
        result = jaxmcts.belief_search(jaxmcts.puct, game, evaluate, view, key, **options)
        state = game.step(state, result.action)
        return state, game.is_terminal(state)

    state, over, steps = jax.jit(game.init)(key), False, 0
    while not over:
        steps += 1
        state, over = move(state, jax.random.fold_in(key, steps))
    print(game.render(state))
    print(f"Player {game.rewards(state).argmax()} won after {steps} actions.")


if __name__ == "__main__":
    main()
