"""Compiles a function for an H100 without a GPU, and counts what a run of it would do.

The program is XLA's own, so its kernels and loops are those that a GPU would get, apart from the
autotuning of matrix products. How often each data-dependent loop turns comes from running the same
code on the CPU. A GPU waits for the host at every test of such a loop, and at every branch.
"""

import collections
import contextlib
import inspect
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax.experimental import topologies

from jaxmcts import platforms

# An H100 SXM5, as XLA's `GpuTargetConfigProto` describes a device.
_H100 = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{axis}": n for axis, n in zip("xyz", (1024, 1024, 64))},
    **{f"block_dim_limit_{axis}": n for axis, n in zip("xyz", (2**31 - 1, 65535, 65535))},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
}
_NO_KERNEL = set(
    """add-dependency after-all bitcast constant get-tuple-element opt-barrier parameter
    tuple""".split()
)
_SKIPPED_FRAMES = (
    str(Path(jax.__file__).parent),
    platforms.__file__,
    contextlib.__file__,
    __file__,
)


class Counts(NamedTuple):
    """What one run costs."""

    launches: int
    """Kernels and copies. A branch counts as its longest side."""
    waits: int
    temporary_bytes: int
    largest_copy: int
    """The elements of the largest array that is copied inside a loop."""
    is_complete: bool
    """False if JAX made a loop of its own, as `jax.random.gamma` does. That counts as empty."""


class Instruction(NamedTuple):
    """A line of XLA's text."""

    shape: str
    operation: str
    rest: str

    def called(self, role: str) -> list[str]:
        """The computations that it names after `role=`."""
        found = re.findall(rf"\b(?:{role})=(\{{.*?\}}|%[\w.-]+)", self.rest)
        return re.findall(r"%([\w.-]+)", " ".join(found))


def parse(text: str) -> dict[str, list[Instruction]]:
    """A module's computations by name. The main one is "ENTRY"."""
    line = re.compile(r"^\s*(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)$", re.M)
    return {
        "ENTRY" if entry else name: [Instruction(*parts) for parts in line.findall(body)]
        for entry, name, body in re.findall(
            r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S
        )
    }


def _site() -> str:
    """Names a loop or branch by the Python calls that led to it, which every trace repeats."""
    frames, frame = [], inspect.currentframe()
    while frame is not None and frame.f_code is not traced.__code__:
        if not frame.f_code.co_filename.startswith(_SKIPPED_FRAMES):
            frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return f"site_{zlib.crc32(repr(frames).encode())}"


def traced(function, tally: collections.Counter | None, *args):
    """`function(*args)`, with each loop and branch named, and counted in `tally` as it runs."""

    def count(*key):
        if tally is not None:
            jax.debug.callback(lambda: tally.update([key]))

    def named(original):
        def call(*args, **options):
            site = _site()
            count(site, "entries")
            if original.__name__ == "while_loop":
                condition, body, carry = args
                args = condition, lambda carry: (count(site, "turns"), body(carry))[1], carry
            with jax.named_scope(site):
                return original(*args, **options)

        return call

    names = "while_loop", "cond", "switch"
    with mock.patch.multiple(lax, **{name: named(getattr(lax, name)) for name in names}):
        return function(*args)


def run_on_cpu(function, *args) -> collections.Counter:
    """How often the accelerator's code enters each loop or branch, and how often a loop turns."""
    tally = collections.Counter()
    with platforms.tracing_for(platforms.Platform.ACCELERATOR):
        jax.block_until_ready(jax.jit(lambda *a: traced(function, tally, *a))(*args))
    jax.effects_barrier()
    return tally


def compile_for_gpu(function, *args, **compiler_options):
    """`jit(function)`, compiled for an H100. This needs JAX's CUDA plugin, and `ptxas`."""
    device = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = f'gpu_device_info {{ {device} }} platform_name: "CUDA"'
    target += f" device_description_str: {_H100['name']} dnn_version_info {{ major: 9 minor: 10 }}"
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(np.array(topology.devices), ("x",)), jax.P())
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), args)
    lowered = jax.jit(lambda *a: traced(function, None, *a)).lower(*types)
    return lowered.compile(compiler_options or None)


def count(text: str, tally: collections.Counter, temporary_bytes: int = 0) -> Counts:
    """The counts of a compiled module, whose loops and branches ran as `tally` says."""
    module, seen, copies, unnamed = parse(text), set(), [0], []

    def runs(instruction: Instruction, what: str, reached: int) -> int:
        """Code that was traced once and inlined twice is counted at its first copy."""
        site = re.search(r'op_name="[^"]*(site_\d+)\)*/(?:while|cond)"', instruction.rest)
        if site is None:
            unnamed.append(instruction)
            return reached * (what == "entries")
        first = (site[1], what) not in seen
        seen.add((site[1], what))
        return tally[site[1], what] * first

    def walk(name: str, times: int, in_loop: bool) -> Iterator[tuple[int, int]]:
        """Launches and waits, for a computation that runs this many times."""
        for instruction in module[name]:
            operation, rest = instruction.operation, instruction.rest
            if operation == "while":
                (body,), (condition,) = map(instruction.called, ("body", "condition"))
                if length := re.search(r'known_trip_count":\{"n":"(\d+)', rest):
                    yield from walk(body, times * int(length[1]), True)
                    continue
                turns = runs(instruction, "turns", times)
                tests = turns + runs(instruction, "entries", times)
                yield from [(0, tests), *walk(condition, tests, True), *walk(body, turns, True)]
            elif operation == "conditional":
                entries, sides = (
                    runs(instruction, "entries", times),
                    r"branch_computations|\w+_computation",
                )
                yield 0, entries
                yield max(
                    _total(walk(side, entries, in_loop)) for side in instruction.called(sides)
                )
            elif operation == "call":
                yield from walk(instruction.called("to_apply")[0], times, in_loop)
            elif operation not in _NO_KERNEL and not operation.endswith("-done"):
                last = (
                    module[instruction.called("calls")[0]][-1]
                    if operation == "fusion"
                    else instruction
                )
                if in_loop and last.operation.startswith("copy"):
                    sizes = re.search(r"\[(.*?)\]", last.shape)[1]
                    copies.append(math.prod(map(int, re.findall(r"\d+", sizes))))
                yield times, 0

    launches, waits = _total(walk("ENTRY", 1, False))
    return Counts(launches, waits, temporary_bytes, max(copies), not unnamed)


def _total(pairs) -> tuple[int, int]:
    return tuple(map(sum, zip((0, 0), *pairs)))


def gpu_counts(function, *args, **compiler_options) -> Counts:
    """What `jit(function)(*args)` would cost on an H100."""
    compiled = compile_for_gpu(function, *args, **compiler_options)
    tally = run_on_cpu(function, *args)
    return count(compiled.as_text(), tally, compiled.memory_analysis().temp_size_in_bytes)
