"""The residual networks as a Flax module."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from jaxmcts.training.network import Architecture, Outputs


class ResidualNetwork(nn.Module):
    """A residual MLP or convolutional network: `observation -> (logits, values by seat)`.

    Blocks and heads start at zero, so the network needs no normalisation, and before training
    it is the uniform evaluator.

    Attributes:
        architecture: The sizes.
        dtype: What the factors of products are rounded to. Parameters and outputs are float32.
    """

    architecture: Architecture
    dtype: str = "float32"
    values_by_seat = True

    @nn.compact
    def __call__(self, observation: Any, train: bool = False) -> Outputs:
        params = {
            name: self.param(name, start, shape, jnp.float32)
            for name, (start, shape) in self.architecture.initializers().items()
        }
        return self.architecture(params, observation, self.dtype)
