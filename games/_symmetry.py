"""Board symmetries as tables of permutations."""

import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array, Int


def images(grid: np.ndarray, count: int) -> list[np.ndarray]:
    """The first `count` of: `grid`, its mirror, its two other flips, and their transposes."""
    flips = [grid, grid[:, ::-1], grid[::-1], grid[::-1, ::-1]]
    return (flips + [flip.swapaxes(0, 1) for flip in flips])[:count]


def permute(values: Array, sources: np.ndarray, index: Int[Array, ""]) -> Array:
    """Rearranges `values`; row `index` of `sources` says where each flat element comes from."""
    order = jnp.asarray(sources.reshape(len(sources), -1), jnp.int32)[index]
    return jnp.ravel(values)[order].reshape(values.shape)


def permute_grid(values: Array, shape: tuple[int, ...], count: int, index: Int[Array, ""]) -> Array:
    """Image `index` of `values`, read as a grid of `shape`."""
    return permute(values, np.stack(images(np.arange(values.size).reshape(shape), count)), index)
