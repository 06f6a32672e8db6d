"""The sizes in which each platform works through RMCTS's queues."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from jaxmcts.platforms import Platform
from jaxmcts.xla.loops import cpu_loop, repeat
from jaxmcts.xla.transforms import loop

Carry = TypeVar("Carry")

_BLOCKS_A_TEST = 3
_SPLITS = 4096  # In a block on an accelerator, for each 1,024 trees.


def _power_of_two(number: float) -> int:
    return 2 ** math.ceil(math.log2(max(number, 1)))


def default_chunk_sizes(platform: Platform, trees: int, budget: int, rounds: int) -> list[int]:
    """Row counts for the evaluator. A CPU pays for padding rows, and an accelerator for calls."""
    total, part = trees * budget, trees * math.ceil(budget / rounds)
    if platform is Platform.ACCELERATOR:
        widest = min(_power_of_two(min(2 * part, total)), 8192)
        return [size for size in (widest, widest // 4, widest // 16) if size >= min(widest, 256)]
    size = min(2 ** round(math.log2(max(total**0.5 / 2, 1))), 256)
    if rounds > 1 and part <= 64:  # A small search's round fits in one call.
        return [2 * part, part]
    # Many roots keep most levels wide, and wide calls make better use of several cores.
    return [min(2 ** int(math.log2(trees)), 1024), size] if trees >= 512 else [size]


def split_block_size(platform: Platform, trees: int, budget: int, rounds: int) -> int:
    """The most nodes that split their budgets, or combine their returns, in one block."""
    if platform is Platform.CPU:
        return trees * budget
    level = trees * math.ceil(budget / rounds)
    return min(_power_of_two(level), _SPLITS * _power_of_two(trees / 1024))


def drain(
    platform: Platform,
    waiting: Callable[[Carry], Any],
    block: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """Runs `block` until nothing is waiting. It must leave an empty queue as it is.

    An accelerator waits for the host at each test, so it tests only after several blocks.
    """
    if platform is Platform.CPU:
        return cpu_loop(waiting, block, carry)
    return loop(waiting, lambda carry: repeat(_BLOCKS_A_TEST, block, carry), carry)


def work_on(
    platform: Platform,
    waiting: Callable[[Carry], Any],
    block: Callable[[Carry], Carry],
    carry: Carry,
    blocks: int = 1,
) -> Carry:
    """`drain` for a stage that is run again soon. An accelerator runs `blocks` with no test."""
    if platform is Platform.CPU:
        return cpu_loop(waiting, block, carry)
    return repeat(blocks, block, carry)
