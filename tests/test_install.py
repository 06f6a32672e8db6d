import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("jaxmcts", "games", "training")
REPORT = """
from jaxmcts.truncation import truncate_actions, truncation_backend
print(truncation_backend(), truncate_actions([False, True, True], 1).action_id)
"""

needs_cmake = pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")


def run(*command, cwd, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


def build_without_a_compiler(clone):
    code = "from scikit_build_core.build import build_wheel; build_wheel('dist')"
    return run(sys.executable, "-c", code, cwd=clone, CXX=str(clone / "no-such-compiler"))


@pytest.fixture
def clone(tmp_path):
    """A copy of what the build reads, in a folder with a space in its name."""
    clone = tmp_path / "my clone"
    for name in PACKAGES:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore", "run"):
        shutil.copy(ROOT / name, clone)
    return clone


@needs_cmake
def test_without_a_compiler_the_wheel_is_whole_and_runs_in_pure_jax(clone, tmp_path):
    data = {f"{package}/data/file.{kind}" for package in PACKAGES for kind in ("npz", "html")}
    for name in data:
        (clone / name).parent.mkdir(exist_ok=True)
        (clone / name).touch()
    built = build_without_a_compiler(clone)
    assert built.returncode == 0, built.stdout + built.stderr

    with zipfile.ZipFile(next((clone / "dist").glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    wanted = {*data, "py.typed", "games/__init__.py", "training/__init__.py"}
    assert {f"jaxmcts/{name.removeprefix('jaxmcts/')}" for name in wanted} <= names
    assert not [name for name in names if name.startswith(("games/", "training/", "tests/"))]

    # An editable install's import hook would come before the working directory.
    unhook = "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder)"
    result = run(sys.executable, "-c", unhook + REPORT, cwd=tmp_path / "site")
    assert "runs in pure JAX" not in result.stderr
    assert result.stdout == "pure [1]\n", result.stderr


@needs_cmake
def test_a_clone_without_symlinks_fails_to_build(clone):
    (clone / "jaxmcts/games").unlink()
    (clone / "jaxmcts/games").write_text("../games")  # What git leaves in a symlink's place.
    built = build_without_a_compiler(clone)
    assert built.returncode != 0
    assert "core.symlinks=true" in built.stdout + built.stderr


def test_a_checkout_that_shadows_an_install_uses_its_handlers(clone):
    from jaxmcts.truncation import truncation_backend

    result = run(sys.executable, "-c", REPORT + "import jaxmcts; print(jaxmcts)", cwd=clone)
    assert result.stdout.startswith(f"{truncation_backend()} [1]\n"), result.stderr
    assert str(clone) in result.stdout


def test_a_checkout_that_was_never_installed_warns(clone):
    hide = "import sys; sys.modules['_jaxmcts_native'] = None"
    result = run(sys.executable, "-c", hide + REPORT, cwd=clone)
    assert result.stdout == "pure [1]\n"
    assert "runs in pure JAX" in result.stderr


def test_run_installs_only_when_a_build_input_has_changed(clone):
    """The environment's Python is a script that logs its calls, and fails while told to."""
    (clone / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (clone / ".venv/bin" / name).write_text('#!/bin/sh\necho "$*" | tee -a log\n! test -e fail')
        (clone / ".venv/bin" / name).chmod(0o755)

    def echo():
        result = run("./run", "printf", "[%s]", "a  b", "*", cwd=clone, JAXMCTS_VENV="")
        return result.stdout, (clone / "log").read_text().count("pip install")

    (clone / "fail").touch()
    assert echo() == ("", 1)
    (clone / "fail").unlink()
    assert echo() == ("[a  b][*]", 2)
    (clone / "jaxmcts/truncation.py").write_text("")
    assert echo() == ("[a  b][*]", 2)
    (clone / "jaxmcts/native/problem.h").write_text("")
    assert echo() == ("[a  b][*]", 3)
