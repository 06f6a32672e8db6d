"""MuZero learns Catch from scratch, with Gumbel search, PUCT or RMCTS.

A ball falls down one of five columns, and a paddle on the bottom row moves left, stays or moves
right. A catch pays 1 and a miss -1, so the optimum is 1 from each of the 25 starts. The search
never sees these rules: it plans in a model that is learned from its own games.
"""

import argparse
import functools
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxmcts import muzero

COLUMNS, STEPS, ACTIONS, WIDTH = 5, 5, 3, 64
GAMES, UNROLL, UPDATES, SIMULATIONS = 200, 3, 4, 16
SEARCHES = {
    "gumbel": (muzero.gumbel_muzero_policy, {"gumbel_scale": 0.0}),
    "puct": (muzero.muzero_policy, {"dirichlet_fraction": 0.0, "temperature": 0.0}),
    "rmcts": (muzero.rmcts_policy, {"dirichlet_fraction": 0.0, "temperature": 0.0}),
}
"""Each policy, and the options that turn its exploration off."""


class Network(nn.Module):
    """Representation, dynamics and prediction. The discount is learned, since games end."""

    def setup(self):
        self.encoder, self.dynamics = (
            nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(WIDTH), nn.LayerNorm()])
            for _ in range(2)
        )
        self.heads = nn.Sequential([nn.Dense(WIDTH), nn.relu, nn.Dense(ACTIONS + 3)])

    def _predict(self, embedding):
        heads = self.heads(embedding)
        output = muzero.RecurrentFnOutput(
            prior_logits=heads[:, 3:],
            value=heads[:, 0],
            reward=heads[:, 1],
            discount=nn.sigmoid(heads[:, 2]),
        )
        return output, embedding

    def represent(self, observation):
        """The predictions for an observation, and its embedding."""
        return self._predict(self.encoder(observation))

    def step(self, action, embedding):
        """The same for the state that an action leads to."""
        return self._predict(self.dynamics(jnp.hstack([embedding, nn.one_hot(action, ACTIONS)])))

    def __call__(self, observation, action):
        return self.step(action, self.represent(observation)[1])


NETWORK, OPTIMIZER = Network(), optax.adam(3e-3)


def play(params, key, starts, search, random_moves=0.0):
    """Whole games: observations, actions, policy targets and rewards, each `[STEPS, games]`."""
    ball, paddle = jnp.divmod(starts, COLUMNS)

    def recurrent_fn(params, _, action, embedding):
        return NETWORK.apply(params, action, embedding, method="step")

    def move(paddle, row):
        planes = nn.one_hot(ball, COLUMNS), nn.one_hot(paddle, COLUMNS)
        observation = jnp.hstack([*planes, nn.one_hot(jnp.full_like(ball, row), STEPS)])
        seen, embedding = NETWORK.apply(params, observation, method="represent")
        root = muzero.RootFnOutput(
            prior_logits=seen.prior_logits, value=seen.value, embedding=embedding
        )
        keys = jax.random.split(jax.random.fold_in(key, row))
        output = search(params, keys[0], root, recurrent_fn, SIMULATIONS)
        odds = (1 - random_moves) * nn.one_hot(output.action, ACTIONS) + random_moves / ACTIONS
        action = jax.random.categorical(keys[1], jnp.log(odds))
        paddle = jnp.clip(paddle + action - 1, 0, COLUMNS - 1)
        reward = (row == STEPS - 1) * jnp.where(paddle == ball, 1.0, -1.0)
        return paddle, (observation, action, output.action_weights, reward)

    return jax.lax.scan(move, paddle, jnp.arange(STEPS))[1]


def loss(params, games):
    """Unrolls the model from every position, along the moves that were played."""
    observations, actions, policies, rewards = games
    returns = jnp.cumsum(rewards[::-1], 0)[::-1]
    playing = jnp.ones_like(rewards)

    def ahead(x, steps):  # Zero past the end of the game.
        return jax.lax.collapse(jnp.concatenate([x[steps:], jnp.zeros_like(x[:steps])]), 0, 2)

    output, embedding = NETWORK.apply(params, ahead(observations, 0), method="represent")
    total = 0.0
    for k in range(UNROLL + 1):
        if k:
            output, embedding = NETWORK.apply(
                params, ahead(actions, k - 1), embedding, method="step"
            )
            total += (output.reward - ahead(rewards, k - 1)) ** 2
            total += (output.discount - ahead(playing, k)) ** 2
        total += (output.value - ahead(returns, k)) ** 2
        total += optax.softmax_cross_entropy(output.prior_logits, ahead(policies, k))
    return jnp.mean(total)


@functools.partial(jax.jit, static_argnums=0)
def iterate(name, params, state, key):
    """Scores the greedy agent on every start, then plays exploring games and learns from them."""
    search, greedy = SEARCHES[name]
    score = play(params, key, jnp.arange(COLUMNS**2), functools.partial(search, **greedy))[3][-1]
    # Random moves show the model what the search would never try.
    games = play(params, key, jnp.arange(GAMES) % COLUMNS**2, search, random_moves=0.3)

    def update(_, carry):
        changes, state = OPTIMIZER.update(jax.grad(loss)(carry[0], games), carry[1])
        return optax.apply_updates(carry[0], changes), state

    return *jax.lax.fori_loop(0, UPDATES, update, (params, state)), score.sum()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--search", choices=SEARCHES, default="gumbel")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small", action="store_true", help="stop after 200 iterations at most")
    options = parser.parse_args(arguments)
    start, key = time.perf_counter(), jax.random.key(options.seed)
    params = jax.jit(NETWORK.init)(key, jnp.zeros((1, 2 * COLUMNS + STEPS)), jnp.zeros(1, int))
    state, returns = OPTIMIZER.init(params), []
    for iteration in range(200 if options.small else 2000):
        params, state, score = iterate(
            options.search, params, state, jax.random.fold_in(key, iteration)
        )
        returns.append(int(score) / COLUMNS**2)
        solved = returns[-5:] == [1] * 5
        if solved or iteration % 10 == 0:
            seconds = time.perf_counter() - start
            print(f"iteration {iteration}: mean return {returns[-1]:+.2f} after {seconds:.0f} s")
        if solved:
            print("Every ball was caught in five iterations running, which is the optimum.")
            break
    return returns


if __name__ == "__main__":
    main()
