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

    @nn.compact
    def __call__(self, observation: Any) -> Outputs:
        params, zeros = {}, nn.initializers.zeros
        scaled = nn.initializers.variance_scaling(2.0, "fan_in", "uniform")
        for name, shape in self.architecture.layers().items():
            start = zeros if name.endswith(("_out", "head")) else scaled
            params[name] = self.param(name, start, shape, jnp.float32)
            params[f"{name}_bias"] = self.param(f"{name}_bias", zeros, shape[1:], jnp.float32)
        return self.architecture(params, observation, self.dtype)
