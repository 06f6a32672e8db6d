"""Times compiled functions, with compilation apart, and prints Markdown tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

_LONG_SECONDS = 2.0  # A call this long is timed once: warming up makes no difference to it.


class Measurement(NamedTuple):
    """What one function cost."""

    compile_seconds: float  # Tracing, lowering and compiling.
    seconds: float  # The median call.
    output: Any
    memory_bytes: int  # Outputs and temporaries, as XLA allots them.


def median_seconds(call: Callable[[], Any], at_least: float = 0.5) -> float:
    """The median time of three or more calls, repeated for `at_least` seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + at_least
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(function: Callable[..., Any], *args: Any, at_least: float = 0.5) -> Measurement:
    """Compiles `function` for `args`, warms it up and times it."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    compile_seconds = time.perf_counter() - start
    output = jax.block_until_ready(compiled(*args))
    first_seconds = time.perf_counter() - start - compile_seconds
    slow = first_seconds > _LONG_SECONDS
    memory = compiled.memory_analysis()
    return Measurement(
        compile_seconds,
        first_seconds if slow else median_seconds(lambda: compiled(*args), at_least),
        output,
        memory.temp_size_in_bytes + memory.output_size_in_bytes,
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]], device: str = "") -> None:
    """Prints each row as it arrives, with floats to three significant digits."""

    def line(cells: Iterable[Any]) -> None:
        texts = (f"{float(f'{c:.3g}'):g}" if isinstance(c, float) else str(c) for c in cells)
        print(f"| {' | '.join(texts)} |", flush=True)

    device = device or f"{jax.devices()[0].device_kind}, {platform.machine()}"
    print(f"\njax {jax.__version__}, {device}\n")
    line(header)
    line("---" for _ in header)
    for row in rows:
        line(row)
