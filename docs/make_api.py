"""Writes docs/api.md from the public docstrings: `python docs/make_api.py`."""

import ast
import importlib
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

MODULES = (
    "jaxmcts",
    "jaxmcts.games",
    "jaxmcts.pool",
    "jaxmcts.muzero",
    "jaxmcts.training",
    "jaxmcts.training.arena",
)
SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises):\n((?: {4}.*\n?)+)", re.M)


def markdown(docstring: str) -> str:
    """Turns a docstring's Google-style sections into lists."""

    def section(found: re.Match[str]) -> str:
        heading, body = found[1], textwrap.dedent(found[2])
        if heading in ("Returns", "Yields"):
            return f"**{heading}:** {body}"
        items = re.sub(r"^([\w*, ]*\w): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.M)
        return f"**{heading}:**\n\n{items}"

    return SECTION.sub(section, docstring).strip()


def signature(name: str, function: Any) -> str:
    """The call, with defaults and without annotations."""
    parts, kinds = [], inspect.Parameter
    for one in inspect.signature(function).parameters.values():
        if one.kind is kinds.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if type(one.default).__module__.startswith("flax"):  # Every Flax module's last two.
            break
        text = str(one.replace(annotation=kinds.empty, default=kinds.empty))
        if one.default is not kinds.empty:
            text += "=" + (getattr(one.default, "__name__", None) or repr(one.default))
        if one.name not in ("self", "cls"):
            parts.append(text)
    return f"{name}({', '.join(parts)})"


def described(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr | None, str]]:
    """Each assigned name, with its annotation and the string that follows it."""
    for node, after in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            text = getattr(after.value, "value", "") if isinstance(after, ast.Expr) else ""
            yield ast.unparse(target), getattr(node, "annotation", None), " ".join(text.split())


def members(cls: type) -> Iterator[str]:
    """A list item for each public field, property and method that the class itself defines."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    for name, annotation, text in described(definition.body):
        if not name.startswith("_") and (text or issubclass(cls, tuple)):
            kind = f" (`{ast.unparse(annotation)}`)".replace("'", '"') if annotation else ""
            yield f"- `{name}`{kind}" + (f": {text}" if text else "")
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
            member, text = getattr(cls, node.name), ast.get_docstring(node)
            label = signature(node.name, member) if callable(member) else node.name
            if text:
                yield f"- `{label}`: " + textwrap.indent(markdown(text), "  ").lstrip()


def entry(name: str, value: Any) -> list[str]:
    """The paragraphs for one public name."""
    if not (inspect.isclass(value) or inspect.isroutine(inspect.unwrap(value))):
        homes = [m for n, m in sys.modules.items() if n.startswith("jaxmcts") and name in vars(m)]
        bodies = (ast.parse(Path(home.__file__).read_text("utf-8")).body for home in homes)
        return [text for body in bodies for found, _, text in described(body) if found == name]
    paragraphs = [markdown(inspect.getdoc(value) or "")]
    if inspect.isclass(value):
        if items := "\n".join(members(value)):
            paragraphs += ["**Members:**", items]
        called = "__init__" in vars(value) and not getattr(value, "_is_protocol", False)
        if not called or issubclass(value, int | Exception):
            return paragraphs
    call = textwrap.fill(signature(name, value), 96, subsequent_indent="    ")
    return [f"```text\n{call}\n```", *paragraphs]


def public_names(module: ModuleType) -> list[str]:
    """The module's `__all__`, or the functions and classes that it defines."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    return sorted((n for n in names if not inspect.ismodule(getattr(module, n))), key=str.lower)


def reference() -> str:
    """The whole page."""
    contents, body, seen = ["| Module | Names |", "|---|---|"], [], []
    for module in map(importlib.import_module, MODULES):
        body += [f"## {module.__name__}", markdown(inspect.getdoc(module) or "")]
        links = []
        for name in public_names(module):
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if not any(value is other for other in seen):
                seen.append(value)
                links.append(f"[`{name}`](#{title.replace('.', '').lower()})")
                body += [f"### {title}", *entry(name, value)]
        contents.append(f"| `{module.__name__}` | {', '.join(links)} |")
    head = [
        "# API reference",
        "`python docs/make_api.py` writes this page from the docstrings. In shapes, `A` counts\n"
        "action ids, `K` a node's edges, `P` players, `L` leaves, `T` trees and `N` nodes.",
        "\n".join(contents),
    ]
    return "\n\n".join(filter(None, head + body)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(reference(), "utf-8")
