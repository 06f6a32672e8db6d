"""Finds what a user names by import path, as in `my.module:Thing:rows=3,columns=5`."""

import ast
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Any


def plain(name: str) -> str:
    """A name without the case, spaces, hyphens and underscores that people vary."""
    return re.sub(r"[\s_&-]", "", name.lower())


def literal(text: str) -> Any:
    """A Python literal, or else the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def split_options(text: str) -> list[str]:
    """Splits at commas, except those inside brackets."""
    return [item for item in re.split(r",(?![^(\[]*[)\]])", text) if item.strip()]


def read_options(text: str, function: Callable[..., Any], what: str) -> dict[str, Any]:
    """Reads `name=value,name=value` as keyword arguments of a function."""
    parameters = inspect.signature(function).parameters
    names = {plain(name): name for name in parameters}
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    options = {}
    for item in split_options(text):
        typed, equals, value = map(str.strip, item.partition("="))
        name = names.get(plain(typed), typed)
        if not equals or not (name in parameters or takes_any):
            known = ", ".join(f"{name}=..." for name in parameters) or "no options"
            raise ValueError(f"cannot read the option {item.strip()!r}: this {what} takes {known}")
        options[name] = literal(value)
    return options


def imported(path: str, what: str) -> tuple[Any, dict[str, Any]]:
    """What an import path names, and the options after it. The current folder is searched too."""
    module, name, options = (*map(str.strip, path.split(":", 2)), "", "")[:3]
    target = f"{module.removesuffix('.py')}:{name}" if name else module
    if not all(part.isidentifier() for part in re.split("[.:]", target)):
        raise ValueError(f"{target} is not an import path, such as my.module:My{what.title()}")
    if os.getcwd() not in sys.path:  # An installed command does not look there by itself.
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import the {what} {target}: {error}") from error
    if options and not callable(found):
        raise ValueError(
            f"the {what} {target} is not a class or a function, so it takes no options"
        )
    return found, read_options(options, found, what) if options else {}


def built(path: str, what: str) -> Any:
    """The object at an import path, or what the class or the function there makes."""
    found, options = imported(path, what)
    if not (isinstance(found, type) or inspect.isroutine(found) or options):
        return found
    try:
        inspect.signature(found).bind(**options)
    except TypeError as error:
        raise ValueError(f"cannot make the {what} {path}: {error}") from None
    return found(**options)
