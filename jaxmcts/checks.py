"""Checks of users' options, made while tracing."""

import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.shapes import Array


def count_option(name: str, value: Any, least: int = 1) -> int:
    """A whole number that fixes array shapes."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} fixes array shapes, so it must be static under jit")
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def chunk_option(sizes: Iterable[int] | None) -> list[int] | None:
    """The row counts with which RMCTS may call an evaluator. None suits the device."""
    return None if sizes is None else [count_option("a chunk size", size) for size in sizes]


def check_range(name: str, value: Any, most: float = np.inf, *, positive: bool = False) -> None:
    """Checks that a number, or an array of them, is finite and from 0 to `most`, unless traced."""
    if isinstance(value, jax.core.Tracer):
        return
    if value is None or isinstance(value, str):
        raise TypeError(f"{name} must be a number, got {value!r}")
    numbers = np.asarray(value, np.float64)
    low = numbers > 0 if positive else numbers >= 0
    if not np.all(low & (numbers <= most) & np.isfinite(numbers)):
        limits = "above 0" if positive else "at least 0"
        limits += " and finite" if most == np.inf else f" and at most {most:g}"
        raise ValueError(f"{name} must be {limits}, got {value}")


def check_finite(name: str, value: Any) -> None:
    """Checks that a number, or an array of them, is finite, unless it is traced."""
    if not isinstance(value, jax.core.Tracer) and not np.isfinite(np.float32(value)).all():
        raise ValueError(f"{name} must be a finite number, got {value!r}")


def is_static_zero(value: Any) -> bool:
    """Whether an option is known to be off, so that its code need not be compiled."""
    return not isinstance(value, jax.core.Tracer) and not np.any(np.asarray(value))


def check_shape(name: str, array: Any, expected: tuple[int, ...], meaning: str) -> Array:
    """`array` as float32, after making sure of its shape."""
    if np.shape(array) != expected:
        raise ValueError(
            f"{name} must have shape {meaning} = {expected}, but has shape {np.shape(array)}"
        )
    return jnp.asarray(array).astype(jnp.float32)
