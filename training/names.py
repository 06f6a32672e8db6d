"""Text that tells users' objects apart, for a run's record. None of it is ever imported."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import re
import sys
import types
from typing import Any

import jax
import numpy as np

_DEEPEST, _LONGEST = 8, 200


def without_addresses(text: str) -> str:
    """A `repr` that is the same in every process."""
    return re.sub(r" at 0x\w+", "", text)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def attributes(value: Any) -> dict[str, Any]:
    """What an object was made with, as far as can be seen: its fields, slots or attributes."""
    kind = type(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        names = [
            name for name in names if not (name == "parent" and hasattr(value, "scope"))
        ]  # Flax.
    else:
        slots = inspect.getmembers(kind, inspect.ismemberdescriptor)
        names = [*getattr(value, "__dict__", ()), *(name for name, _ in slots)]
    return {
        name: getattr(value, name, None)
        for name in sorted(names)
        if not isinstance(getattr(kind, name, None), functools.cached_property)
    }


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _in_full(value: Any, holders: tuple[int, ...]) -> str:
    """`holders` has the ids of the objects that contain this one."""

    def call(name: str, /, *parts: Any, **named: Any) -> str:
        inner = [_in_full(x, (*holders, id(value))) for x in parts]
        inner += [f"{key}={_in_full(x, (*holders, id(value)))}" for key, x in named.items()]
        return f"{name}({', '.join(inner)})"

    if len(holders) > _DEEPEST or id(value) in holders:
        return "..."
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)  # type: ignore[arg-type]
        return str(array.tolist()) if array.size < 9 else f"array {_digest(array.tobytes())}"
    if isinstance(value, dict):
        return call("dict", *sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, set | frozenset):
        return call("set", *sorted(value, key=str))
    if isinstance(value, tuple | list):
        return call("", *value)
    if isinstance(value, functools.partial):
        return call("partial", value.func, *value.args, **value.keywords)
    if isinstance(value, type) or inspect.isroutine(inspect.unwrap(value)):
        name = f"{value.__module__}:{value.__qualname__}"
        # A function that another one made keeps its options in its closure.
        closure = _closure(value) if inspect.isfunction(value) else {}
        return call(name, **closure) if closure else name
    # Our games' reprs are whole, and Python's own objects, such as loggers, hold passing state.
    module = type(value).__module__
    by_repr = (
        module.startswith("jaxmcts.games") or module.partition(".")[0] in sys.stdlib_module_names
    )
    if (not by_repr or isinstance(value, types.SimpleNamespace)) and (named := attributes(value)):
        return call(type(value).__qualname__, **named)
    return without_addresses(repr(value))


def describe(value: Any) -> str:
    """A line that is the same for equal objects, and differs if they were made differently."""
    text = _in_full(value, ())
    return text if len(text) <= _LONGEST else f"{text[:100]}... {_digest(text.encode())}"
