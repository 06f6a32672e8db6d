"""The one place where code is chosen by device.

The choice follows the platform that a program is compiled for, and never the default backend, so
a search that is exported from a CPU host is still the accelerator's search.
"""

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jax import lax

Result = TypeVar("Result")


class Platform(enum.Enum):
    """What a device pays for."""

    CPU = enum.auto()
    """Pays for every element that it computes, and next to nothing for a loop or a branch."""
    ACCELERATOR = enum.auto()
    """Pays for each kernel launch, and waits for the host at every data-dependent loop test."""


_CHOSEN: contextvars.ContextVar[Platform | None] = contextvars.ContextVar("platform", default=None)


@contextlib.contextmanager
def tracing_for(platform: Platform | None) -> Iterator[None]:
    """While it is open, only this platform's code is traced, whatever device will run it.

    That lets the tests run on a CPU exactly what a GPU gets. None restores the usual choice.
    """
    token = _CHOSEN.set(platform)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def for_platform(function: Callable[..., Result], *args: Any) -> Result:
    """`function(platform, *args)`, traced for both platforms, of which JAX compiles one.

    Calls inside `function` inherit its platform.
    """
    if (chosen := _CHOSEN.get()) is not None:
        return function(chosen, *args)

    def branch(platform: Platform) -> Callable[..., Result]:
        return tracing_for(platform)(lambda *args: function(platform, *args))

    return lax.platform_dependent(
        *args, cpu=branch(Platform.CPU), default=branch(Platform.ACCELERATOR)
    )
