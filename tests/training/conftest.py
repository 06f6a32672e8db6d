import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def quick_compilation(tmp_path_factory):
    """These tests compile the same few programs many times, and run them briefly."""
    return {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("compiled")),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,
    }


@pytest.fixture(scope="module")
def quickly(quick_compilation):
    usual = {name: jax.config.values[name] for name in quick_compilation}

    def use(options):
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(quick_compilation)
    yield
    use(usual)


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return tmp_path_factory.mktemp("unbroken")


@pytest.fixture
def unbroken(quickly, finished):
    """The folder of a whole run. Tests copy it before they change it."""
    from tiny_run import GAME, ITERATIONS, SETTINGS

    from jaxmcts.training import train

    if not (finished / "network.npz").exists():
        train(GAME, finished, iterations=ITERATIONS, quiet=True, **SETTINGS)
    return finished


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


@pytest.fixture
def spawn(quick_compilation):
    """Starts Python on the CPU with these arguments, and ends it with the test."""
    env = os.environ | {name.upper(): str(value) for name, value in quick_compilation.items()}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), env.get("PYTHONPATH", "")])
    env["JAX_PLATFORMS"], started = "cpu", []

    def start(*arguments):
        command = [sys.executable, *map(str, arguments)]
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        started.append(subprocess.Popen(command, cwd=ROOT, env=env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
