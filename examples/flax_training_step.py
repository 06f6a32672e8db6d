"""AlphaZero in one jitted step: search, move, and learn from the search, with any Flax network.

python examples/flax_training_step.py [--small]
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxmcts
from jaxmcts.games import ConnectFour

game = ConnectFour()
optimizer = optax.adam(2e-3)


class Network(nn.Module):
    """Logits for the columns, and the mover's value."""

    @nn.compact
    def __call__(self, observation):
        x = observation.reshape(len(observation), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(game.num_actions)(x), nn.tanh(nn.Dense(1)(x))[:, 0]


def loss_and_moves(params, states, key):
    def evaluate(leaves):
        return Network().apply(params, leaves.observation)

    # No gradient flows through a search, so it can stand inside the loss.
    result = jaxmcts.puct(
        game, evaluate, states, key, num_simulations=32, temperature=1.0, dirichlet_fraction=0.25
    )
    logits, value = Network().apply(params, jax.vmap(game.observe)(states))
    legal = jax.vmap(game.legal_actions)(states)
    policy_loss = optax.softmax_cross_entropy(jnp.where(legal, logits, -1e9), result.policy)
    return jnp.mean(policy_loss + (value - result.value) ** 2), result.action


@jax.jit
def train_step(params, optimizer_state, states, key):
    search_key, restart_key = jax.random.split(key)
    differentiate = jax.value_and_grad(loss_and_moves, has_aux=True)
    (loss, actions), grads = differentiate(params, states, search_key)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)

    def move(state, action, key):
        state = game.step(state, action)
        return jnp.where(game.is_terminal(state), game.init(key), state)

    states = jax.vmap(move)(states, actions, jax.random.split(restart_key, len(actions)))
    return optax.apply_updates(params, updates), optimizer_state, states, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true", help="run for a few seconds")
    num_games, num_steps = (16, 20) if parser.parse_args().small else (256, 4000)

    key = jax.random.key(0)
    states = jax.vmap(game.init)(jax.random.split(key, num_games))
    params = jax.jit(Network().init)(key, jax.vmap(game.observe)(states))
    carry = params, optimizer.init(params), states
    for step in range(1, num_steps + 1):
        *carry, loss = train_step(*carry, jax.random.fold_in(key, step))
        if step % (num_steps // 10) == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
