"""Loads the compiled truncation handlers, whose C++ and CUDA sources are in this folder."""

import ctypes
import functools
import importlib.util
import warnings
from pathlib import Path

import jax

TARGET = "jaxmcts_truncate_actions"
_XLA_NAMES = {"cpu": "cpu", "cuda": "CUDA"}


@functools.cache
def platforms() -> tuple[str, ...]:
    """Registers the handlers that were built, and returns their platforms: "cpu" and "cuda"."""
    spec = importlib.util.find_spec("_jaxmcts_native")
    if spec is None or spec.origin is None:
        warnings.warn(
            f"jaxmcts was imported from {Path(__file__).parents[2]} but is not installed, so "
            "truncate_actions runs in pure JAX. Run `pip install -e .` there to build its native "
            "call.",
            RuntimeWarning,
            stacklevel=2,
        )
        return ()
    found = []
    for platform, xla_name in _XLA_NAMES.items():
        library = Path(spec.origin).with_name(f"{platform}.so")
        if library.exists():
            handler = getattr(ctypes.CDLL(str(library)), TARGET)
            jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=xla_name)
            found.append(platform)
    return tuple(found)
