"""The one place where code is chosen by device.

The choice follows the platform that a program is compiled for, and never the default backend, so
a search that is exported from a CPU host is still the accelerator's search.
"""

import contextlib
import contextvars
import enum
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

Result = TypeVar("Result")


class Platform(enum.Enum):
    """What a device pays for."""

    CPU = enum.auto()
    """Pays for every element that it computes, and next to nothing for a loop or a branch."""
    ACCELERATOR = enum.auto()
    """Pays for each kernel launch, and waits for the host at every data-dependent loop test."""


_CHOSEN: contextvars.ContextVar[Platform | None] = contextvars.ContextVar("platform", default=None)
# Unlike `_CHOSEN`, this is part of the key under which `jit` caches its traces.
_FORCED = jax.make_user_context(None)


def tracing_for(platform: Platform | None) -> contextlib.AbstractContextManager[None]:
    """While it is open, only this platform's code is traced, whatever device will run it.

    That lets the tests run on a CPU exactly what a GPU gets. None restores the usual choice.
    """
    return _FORCED(platform)


def for_platform(function: Callable[..., Result], *args: Any) -> Result:
    """`function(platform, *args)`, traced for both platforms, of which JAX compiles one.

    Calls inside `function` inherit its platform.
    """
    if (chosen := _FORCED.value or _CHOSEN.get()) is not None:
        return function(chosen, *args)

    def branch(platform: Platform) -> Callable[..., Result]:
        def trace(*args: Any) -> Result:
            token = _CHOSEN.set(platform)
            try:
                return function(platform, *args)
            finally:
                _CHOSEN.reset(token)

        return trace

    return lax.platform_dependent(
        *args, cpu=branch(Platform.CPU), default=branch(Platform.ACCELERATOR)
    )
