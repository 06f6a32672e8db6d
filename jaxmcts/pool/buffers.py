"""Checks arrays that a caller supplies to be filled."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

Spec = dict[str, dict[str, Any]]
"""`{name: {"shape": tuple, "dtype": np.dtype}}`."""


def _lack(array: np.ndarray) -> str:
    flags = array.flags
    return (
        "writable" if not flags.writeable else "aligned" if flags.c_contiguous else "C-contiguous"
    )


def check_buffers(buffers: Mapping[str, np.ndarray], spec: Spec) -> None:
    """Raises `ValueError` unless every array of `spec` can be written, and no two overlap."""
    if missing := [name for name in spec if name not in buffers]:
        raise ValueError(f"buffers lack {', '.join(missing)}")
    if unknown := [repr(name) for name in buffers if name not in spec]:
        raise ValueError(f"buffers hold {', '.join(unknown)}, which the spec does not list")
    for name, array in buffers.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"buffer {name} must be a NumPy array, not {type(array).__name__}")
        shape, dtype = spec[name]["shape"], spec[name]["dtype"]
        if array.shape != shape:
            raise ValueError(f"buffer {name} must have shape {shape}, but has {array.shape}")
        if array.dtype != dtype:
            raise ValueError(f"buffer {name} must have dtype {dtype}, but has {array.dtype}")
        if not array.flags.carray:
            raise ValueError(f"buffer {name} must be {_lack(array)}")
    if len({id(array) for array in buffers.values() if array.flags.owndata}) == len(buffers):
        return
    for first, second in itertools.combinations(buffers, 2):
        if np.may_share_memory(buffers[first], buffers[second]):  # Exact for contiguous arrays.
            raise ValueError(f"buffers {first} and {second} overlap")
