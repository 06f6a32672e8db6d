"""Imports point one way, and formulas know nothing of scheduling."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "jaxmcts"
# A module may import from its own layer, and from earlier ones.
LAYERS = [
    "shapes arrays checks hashing platforms pytrees native truncation batch noise game leaves tree"
    " result rule allocator custom_rule imports",
    "xla",
    "models",
    "engine evaluators inspection conformance",
    "mcts",
    "algorithms",
    "pool muzero view",
    "games arena",
    "training",
    "cli __main__",
]
LAYER_OF = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
PARTS = sorted(
    path for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()
)


def imported(part):
    """The parts of the library that a module or a package imports."""
    for path in part.rglob("*.py") if part.is_dir() else [part]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(start + alias.name).split(".") for alias in node.names]
                yield from (name[1] for name in names if name[0] == "jaxmcts" and name[1:])


@pytest.mark.parametrize("part", [x for x in PARTS if x.stem != "__init__"], ids=lambda x: x.stem)
def test_no_layer_imports_a_later_one(part):
    assert [name for name in imported(part) if LAYER_OF[name] > LAYER_OF[part.stem]] == []


def test_algorithms_import_neither_the_engine_nor_its_schedules():
    found = set(imported(PACKAGE / "algorithms"))
    assert "rule" in found and not found & {"xla", "engine"}
