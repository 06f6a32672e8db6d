import gc
import importlib.util
import os
from pathlib import Path

import pytest

# The suite's time goes on compiling. This lowers only LLVM's effort: XLA's own passes all run.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tracing makes many objects, and at Python's own thresholds each collection walks all earlier ones.
gc.set_threshold(100_000, 50, 100)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share compiled programs go to one worker: a folder's, or a file's."""
    for item in items:
        shares = item.path.parent.name in ("search", "pool", "training")
        item.add_marker(
            pytest.mark.xdist_group(item.path.parent.name if shares else item.path.stem)
        )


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
