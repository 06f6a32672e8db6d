"""The baseline for training: the recipe of pgx's AlphaZero example, with our default network.

    python -m benchmarks.pgx_recipe connect_four_solved.csv --minutes 10

Each iteration plays a batch of pgx's games from the start with mctx's Gumbel search at 32
simulations, restarting those that end. It then takes one pass of Adam over those positions and
drops them. Values learn from the results of finished games. Its priors are sharp, which can mislead
PUCT, so the network is judged with its own search too.
"""

import argparse
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import mctx
import optax
import pgx
from pgx.experimental import auto_reset

import jaxmcts
from benchmarks.mistakes import GAME, mistake_rates, read_solved
from benchmarks.peer import variant
from benchmarks.timing import print_table
from jaxmcts.training import ResidualNetwork, Settings
from jaxmcts.training.network import as_evaluator

SIMULATIONS = 32


def make_iteration(network, optimizer, num_games, num_moves, batch_size):
    """`(params, optimizer_state, key) -> (params, optimizer_state, loss)`, compiled."""
    env = pgx.make("connect_four")

    def predict(params, state):
        logits, value = network.apply(params, state.observation)
        return jnp.where(state.legal_action_mask, logits, jnp.finfo(jnp.float32).min), value[:, 0]

    def outcome(before, after):
        reward = jnp.take_along_axis(after.rewards, before.current_player[:, None], 1)[:, 0]
        return reward, jnp.where(after.terminated, 0.0, -1.0)

    def expand(params, _, action, state):
        child = jax.vmap(env.step)(state, action)
        (logits, value), (reward, discount) = predict(params, child), outcome(state, child)
        value = jnp.where(child.terminated, 0.0, value)
        node = dict(reward=reward, discount=discount, prior_logits=logits, value=value)
        return mctx.RecurrentFnOutput(**node), child

    def play(params, key):
        def move(state, key):
            search_key, reset_key = jax.random.split(key)
            logits, value = predict(params, state)
            root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
            found = mctx.gumbel_muzero_policy(
                params, search_key, root, expand, SIMULATIONS, ~state.legal_action_mask
            )
            keys = jax.random.split(reset_key, num_games)
            after = jax.vmap(auto_reset(env.step, env.init))(state, found.action, keys)
            return after, (state.observation, found.action_weights, *outcome(state, after))

        def back(later, step):
            result, known = step[0] + step[1] * later[0], later[1] | (step[1] == 0)
            return (result, known), (result, known)

        init_key, key = jax.random.split(key)
        start = jax.vmap(env.init)(jax.random.split(init_key, num_games))
        observation, policy, *steps = jax.lax.scan(move, start, jax.random.split(key, num_moves))[1]
        unknown = jnp.zeros(num_games), jnp.zeros(num_games, bool)
        return observation, policy, *jax.lax.scan(back, unknown, steps, reverse=True)[1]

    def loss(params, observation, policy, result, known):
        logits, value = network.apply(params, observation)
        value_loss = optax.l2_loss(value[:, 0], result) * known
        return jnp.mean(optax.softmax_cross_entropy(logits, policy) + value_loss)

    def update(carry, batch):
        params, optimizer_state = carry
        total, grads = jax.value_and_grad(loss)(params, *batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), total

    @jax.jit
    def iteration(params, optimizer_state, key):
        play_key, shuffle_key = jax.random.split(key)
        count = num_games * num_moves
        order = jax.random.permutation(shuffle_key, count)[: count - count % batch_size]
        order = order.reshape(-1, batch_size)
        batches = [x.reshape(count, *x.shape[2:])[order] for x in play(params, play_key)]
        carry, totals = jax.lax.scan(update, (params, optimizer_state), batches)
        return *carry, totals.mean()

    return iteration


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("solved", type=Path, help="the CSV file of solved positions")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--num-games", type=int, default=128)
    parser.add_argument("--num-moves", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--learning-rate", type=float, default=0.003)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--stock", action="store_true", help="leave mctx's slow backup as it is")
    args = parser.parse_args()

    settings, key = Settings.for_game(GAME), jax.random.key(args.seed)
    start = time.monotonic()
    network = ResidualNetwork(settings.architecture(GAME), settings.dtype)
    optimizer = optax.adam(args.learning_rate)
    iteration = make_iteration(network, optimizer, args.num_games, args.num_moves, args.batch_size)
    params = jax.jit(network.init)(key, GAME.observe(GAME.init(key))[None])
    state, count = jax.jit(optimizer.init)(params), 0
    with variant(repaired=not args.stock):
        while time.monotonic() - start < 60 * args.minutes:
            count += 1
            step = iteration(params, state, jax.random.fold_in(key, count))
            params, state, _ = jax.block_until_ready(step)

    evaluate = as_evaluator(network.architecture, params["params"])
    solved, positions = read_solved(args.solved), count * args.num_games * args.num_moves
    searches = {"PUCT": jaxmcts.puct, "Gumbel": functools.partial(jaxmcts.gumbel, gumbel_scale=0.0)}
    rows = (
        [name, positions, *mistake_rates(solved, evaluate, search=search).values()]
        for name, search in searches.items()
    )
    print_table(["Judged with", "Positions", *dict.fromkeys(solved.sets), "mean"], rows)


if __name__ == "__main__":
    main()
