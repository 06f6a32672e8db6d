import gc
import importlib.util
import os
from pathlib import Path

import pytest

# The suite's time goes on compiling. This lowers only LLVM's effort: XLA's own passes all run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tracing makes many objects, and at Python's own thresholds each collection walks all earlier ones.
gc.set_threshold(100_000, 50, 100)


# The files that the README's command runs, with those in tests/games. The others are marked slow.
_QUICK = """adaptive arena cli gumbel hard_cases install interface layers muzero_hard_cases
pool_agreement pool_class puct reuse rmcts trainer view""".split()
# These search tests share few programs with the rest, so they get a worker of their own.
_APART = "composition schedules stored_choices wide_actions".split()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share compiled programs go to one worker: a folder's, or a file's."""
    for item in items:
        folder, name = item.path.parent.name, item.path.stem.removeprefix("test_")
        group = folder if folder in ("search", "pool", "training") else name
        item.add_marker(pytest.mark.xdist_group("apart" if name in _APART else group))
        if name not in _QUICK and folder != "games":
            item.add_marker(pytest.mark.slow)


def pytest_runtest_teardown(item, nextitem):
    """Frees a group's compiled programs. XLA has crashed in a process that held thousands."""
    groups = [x and x.get_closest_marker("xdist_group").args for x in (item, nextitem)]
    if groups[0] != groups[1]:
        importlib.import_module("jax").clear_caches()
        gc.unfreeze()
        gc.collect()


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data, which is not part of the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip(f"the outside data is not at {folder}")
    return folder


@pytest.fixture(scope="session")
def paper(shared):
    """The module that loads the RMCTS paper's networks."""
    spec = importlib.util.spec_from_file_location("paper_evaluators", shared / "evaluators.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
