"""A user's networks, losses and games, which the command line can import."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxmcts.training import alphazero_loss


class Net(nn.Module):
    """BatchNorm, dropout, any pytree as its input, and a third head."""

    width: int = 8
    actions: int = 3
    values: int = 0

    @nn.compact
    def __call__(self, observation, train):
        x = jnp.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(observation)], 1)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(self.width)(x))
        x = nn.Dropout(0.1, deterministic=not train)(nn.relu(x))
        value = nn.Dense(self.values or 1)(x)
        return nn.Dense(self.actions)(x), value if self.values else value[:, 0], nn.Dense(1)(x)


def loss_with_stones(outputs, batch):
    """The third head guesses how many stones are left."""
    miss = ((outputs[2][:, 0] - batch.state["left"] / 7) ** 2).mean()
    return alphazero_loss(outputs, batch)[0] + miss, {"stones_loss": miss}
