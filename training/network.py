"""The residual networks, as plain functions of their parameters, so that playing needs no Flax."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxmcts.leaves import Evaluator
from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Float, Key
from jaxmcts.training.adapter import Network
from jaxmcts.training.lines import PLANES, with_lines

Params = dict[str, Array]
Outputs = tuple[Float[Array, "L A"], Float[Array, "L V"]]
"""Logits, and values by seat: the mover's, then, unless they are its negative, the others'."""

KINDS = ("mlp", "lines", "conv")
_HEAD_CHANNELS = 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Float[Array, "L I"], kernel: Float[Array, "I O"], dtype: DTypeLike) -> Array:
    """A float32 product whose factors are rounded to `dtype`, in the gradient too."""
    return jnp.dot(x.astype(dtype), kernel.astype(dtype), preferred_element_type=jnp.float32)


def _matmul_backward(dtype: DTypeLike, factors: tuple[Array, Array], grad: Array) -> Any:
    def transposed(platform: Platform, x: Array) -> Array:
        if platform is not Platform.CPU or dtype == "float32":
            return x.astype(dtype).T
        # XLA's CPU kernel for a transposed factor has no bfloat16 instructions. Flattening makes it
        # move the numbers, and not just relabel the axes.
        return lax.optimization_barrier(x.astype(dtype).T.ravel()).reshape(x.shape[::-1])

    x_t, kernel_t = (for_platform(transposed, factor) for factor in factors)
    return _matmul(grad, kernel_t, dtype), _matmul(x_t, grad, dtype)


_matmul.defvjp(lambda x, kernel, dtype: (_matmul(x, kernel, dtype), (x, kernel)), _matmul_backward)


def _dense(x: Float[Array, "... I"], kernel: Float[Array, "I O"], dtype: DTypeLike) -> Array:
    return _matmul(x.reshape(-1, x.shape[-1]), kernel, dtype).reshape(*x.shape[:-1], -1)


def _plain_convolve(
    x: Float[Array, "L H W I"], kernel: Float[Array, "9*I O"], dtype: DTypeLike
) -> Array:
    window = kernel.reshape(3, 3, x.shape[-1], -1).astype(dtype)
    axes = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x.astype(dtype), window, (1, 1), "SAME", dimension_numbers=axes)
    return y.astype(jnp.float32)


def _gradient_by_products(dtype: DTypeLike, factors: tuple[Array, Array], grad: Array) -> Any:
    x, kernel = factors
    _, height, width, channels = x.shape
    reverse = kernel.reshape(9, channels, -1)[::-1].swapaxes(1, 2).reshape(-1, channels)
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    shifts = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    rows = grad.reshape(-1, grad.shape[-1])
    by_shift = [_matmul(shift.reshape(-1, channels).T, rows, dtype) for shift in shifts]
    return _plain_convolve(grad, reverse, dtype), jnp.concatenate(by_shift)


def _convolve_backward(dtype: DTypeLike, factors: tuple[Array, Array], grad: Array) -> Any:
    def backward(platform: Platform) -> Any:
        # On a CPU, XLA runs its own gradient of a convolution many times slower inside a loop.
        if platform is Platform.CPU:
            return _gradient_by_products(dtype, factors, grad)
        return jax.vjp(functools.partial(_plain_convolve, dtype=dtype), *factors)[1](grad)

    return for_platform(backward)


_convolve = jax.custom_vjp(_plain_convolve, nondiff_argnums=(2,))
_convolve.defvjp(lambda x, k, dtype: (_plain_convolve(x, k, dtype), (x, k)), _convolve_backward)


def _squared_relu(x: Array) -> Array:
    """A square holds products of inputs, which suit logic. Past 4 it is linear, for stability."""
    return jax.nn.relu(x) * jnp.minimum(x, 4) / 2


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A residual network's sizes.

    Attributes:
        kind: "mlp" flattens any observation. "lines" is an MLP that also sees the lines of a board
            `[height, width, 2]`. "conv" needs one array `[height, width, planes]`.
        width: Features, or channels.
        blocks: Residual blocks, of two layers each.
        input_shape: `[features]` for "mlp", and the observation's shape for the others.
        num_actions: `A`.
        num_players: `P`.
        value_scale: The typical size of a return.
        general_sum: Whether two players each have a value of their own.
    """

    kind: str
    width: int
    blocks: int
    input_shape: tuple[int, ...]
    num_actions: int
    num_players: int
    value_scale: float = 1.0
    general_sum: bool = False

    @property
    def num_values(self) -> int:
        """`V`."""
        return 1 if self.num_players == 2 and not self.general_sum else self.num_players

    @property
    def _actions_per_cell(self) -> int:
        return self.num_actions // math.prod(self.input_shape[:2])

    def layers(self) -> dict[str, tuple[int, int]]:
        """Each layer's inputs and outputs. `name` is its kernel, and `name_bias` its bias."""
        window, width = 9 if self.kind == "conv" else 1, self.width
        inputs = self.input_shape[-1]
        if self.kind == "lines":
            inputs = PLANES * math.prod(self.input_shape[:2])
        sizes = {"stem": (window * inputs, width)}
        for block in range(self.blocks):
            sizes[f"block{block}_in"] = sizes[f"block{block}_out"] = (window * width, width)
        if self.kind == "conv":
            sizes["squeeze"] = (width, _HEAD_CHANNELS)
            sizes["hidden"] = (_HEAD_CHANNELS * math.prod(self.input_shape[:2]), 2 * width)
            if self._actions_per_cell:
                sizes["cell_head"] = (width, self._actions_per_cell)
            width *= 2
        return sizes | {"head": (width, self.num_actions + self.num_values)}

    def initializers(self) -> dict[str, tuple[Callable[..., Array], tuple[int, ...]]]:
        """Each parameter's initializer and shape. Blocks and heads start at zero."""
        zeros = jax.nn.initializers.zeros
        scaled = jax.nn.initializers.variance_scaling(2.0, "fan_in", "uniform")
        found: dict[str, Any] = {}
        for name, shape in self.layers().items():
            found[name] = zeros if name.endswith(("_out", "head")) else scaled, shape
            found[f"{name}_bias"] = zeros, shape[1:]
        return found

    def __call__(self, params: Params, observation: Any, dtype: DTypeLike = "float32") -> Outputs:
        """The outputs for a batch of observations, with products taken in `dtype`."""

        def layer(name: str, x: Array, product: Callable[..., Array] = _dense) -> Array:
            y = product(x, params[name], dtype)
            return y + lax.broadcast(params[f"{name}_bias"], y.shape[:-1])

        parts = [jnp.asarray(part, jnp.float32) for part in jax.tree.leaves(observation)]
        rows = len(parts[0])
        x = jnp.concatenate([part.reshape(rows, -1) for part in parts], 1)
        if x.shape[1] != math.prod(self.input_shape):
            raise ValueError(
                f"the network is for another game: it takes observations of"
                f" {math.prod(self.input_shape)} numbers, and this game's have {x.shape[1]}"
            )
        trunk = _convolve if self.kind == "conv" else _dense
        activation: Callable[[Array], Array] = jax.nn.relu
        x = x.reshape(rows, *self.input_shape)
        if self.kind == "lines":
            x, activation = with_lines(x).reshape(rows, -1), _squared_relu
        x = layer("stem", x, trunk)
        for block in range(self.blocks):
            hidden = activation(layer(f"block{block}_in", x, trunk))
            x += layer(f"block{block}_out", hidden, trunk)
        features = x = jax.nn.relu(x)
        if self.kind == "conv":
            features = jax.nn.relu(layer("hidden", layer("squeeze", x).reshape(rows, -1)))
        logits, value = jnp.split(layer("head", features), [self.num_actions], 1)
        if "cell_head" in params:  # Most boards number their actions cell by cell.
            by_cell = layer("cell_head", x).reshape(rows, -1)
            logits += jnp.pad(by_cell, [(0, 0), (0, self.num_actions - by_cell.shape[1])])
        return logits, self.value_scale * value


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """A residual network as a pair of `init` and `apply`, like a user's.

    Attributes:
        architecture: The sizes.
        dtype: What the factors of products are rounded to. None is float32 on a CPU, and bfloat16
            elsewhere.
    """

    architecture: Architecture
    dtype: str | None
    values_by_seat = True

    def init(self, key: Key[Array, ""], observation: Any) -> Params:
        initializers = self.architecture.initializers()
        return {
            name: start(key, shape, jnp.float32)
            for (name, (start, shape)), key in zip(
                initializers.items(), jax.random.split(key, len(initializers))
            )
        }

    def apply(self, params: Params, observation: Any) -> Outputs:
        def outputs(platform: Platform) -> Outputs:
            dtype = "float32" if platform is Platform.CPU else "bfloat16"
            return self.architecture(params, observation, dtype)

        if self.dtype is None:
            return for_platform(outputs)
        return self.architecture(params, observation, self.dtype)


def as_evaluator(
    architecture: Architecture, params: Params, dtype: str | None = "float32"
) -> Evaluator:
    """The network as an evaluator that is a pytree of its parameters."""
    return Network(BuiltIn(architecture, dtype)).evaluator(params)
