"""Chooses the schedule for the platform being compiled for, and runs a search's calls with it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp

from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Int
from jaxmcts.xla.descent import Descent
from jaxmcts.xla.frontiers import Frontiers, Routes
from jaxmcts.xla.indexing import read, write
from jaxmcts.xla.kernel import after, in_sequence
from jaxmcts.xla.loops import cpu_loop, repeat
from jaxmcts.xla.schedule import Forest, Schedule, Selector
from jaxmcts.xla.stored_choices import StoredChoices
from jaxmcts.xla.tables import Tables
from jaxmcts.xla.transforms import fold_vmap, loop, vary

# The nodes of a path that an accelerator updates at once. Every simulation scores this many nodes
# of every tree, so a batch with many edges takes half as many.
_WINDOW, _MANY_EDGES = 64, 2**17
# With proofs or wide nodes, XLA splits the work on a full window into more kernels.
_SHORTER_WINDOW, _WIDE = 48, 16
_BLOCKS = range(8, 17)  # Simulations between two tests of the trees' depth.
_POOL_WINDOW = 16  # A pool carries its routes on a CPU too, so they are kept small.


class Progress(NamedTuple):
    """A search between two evaluator calls."""

    forest: Forest
    calls: Int[Array, ""]
    simulations: Int[Array, "T"]


class Search(Protocol):
    """The engine's side of the loop."""

    @property
    def num_simulations(self) -> int:
        """For each tree."""

    @property
    def slots(self) -> int:
        """Leaves of each tree in one call."""

    @property
    def has_budgets(self) -> bool:
        """Whether each tree has a traced budget of its own, up to `num_simulations`."""

    @property
    def may_stall(self) -> bool:
        """Whether a `call` that is not allowed a loop may leave a tree where it was."""

    def quota(self, progress: Progress) -> Int[Array, "T"]:
        """How many more simulations each tree needs and has room for."""

    def call(self, schedule: Schedule, may_loop: bool, progress: Progress) -> Progress:
        """Selects leaves, evaluates them together, and backs them up."""


def _block_size(count: int) -> int:
    """The block with the fewest waits. A simulation that is left over takes about three."""
    return min(_BLOCKS, key=lambda block: count // block + 3 * (count % block))


def _on_accelerator(search: Search, selector: Selector, tables: Tables, used: int) -> Progress:
    """Runs calls with no inner loop for as long as that is sure to be right, and then with loops.

    A call deepens a tree by at most one level, so one test of the depth covers a block of calls.
    """
    trees, count, slots = len(tables.size), search.num_simulations, search.slots
    longest = min(tables.capacity, (selector.max_depth or tables.capacity) + 1)
    window = _WINDOW if trees * tables.prior.shape[-1] <= _MANY_EDGES else _WINDOW // 2
    if selector.proves or tables.prior.shape[-1] > _WIDE:
        window = min(window, _SHORTER_WINDOW)
    routes = Routes.blank(tables, min(window, longest))
    shallow, deep = Frontiers(selector, deep=False), Frontiers(selector, longest > window)
    progress = _begin(shallow.rebuild(Forest(tables, routes), used), selector)
    without_loops = functools.partial(search.call, shallow, slots > 1)
    may_stall = search.may_stall and slots == 1
    may_end_early = search.has_budgets or tables.capacity < used - 1 + count
    if slots == 1 and not (deep.deep or may_stall or may_end_early):
        return repeat(count, without_loops, progress)

    block = min(_block_size(count), count) if slots == 1 else 1

    def unfinished(progress: Progress) -> Array:
        return (search.quota(progress) > 0).any()

    def block_is_safe(progress: Progress) -> Array:
        safe = unfinished(progress) & (progress.calls + block <= count)
        if deep.deep:
            safe &= progress.forest.index.longest + block <= window
        if may_stall:
            safe &= ((progress.simulations == progress.calls) | (search.quota(progress) == 0)).all()
        return safe

    progress = loop(block_is_safe, lambda p: repeat(block, without_loops, p), progress)
    if not (deep.deep or may_stall or count % block):
        return progress
    return loop(unfinished, functools.partial(search.call, deep, True), progress)


def _on_cpu(search: Search, selector: Selector, tables: Tables, used: int) -> Progress:
    schedule, forest = Descent(selector), Forest(tables, None)
    if used == 1 and search.slots == 1:
        schedule = stored = StoredChoices(selector)
        forest = stored.start(tables)
    return cpu_loop(
        lambda progress: (search.quota(progress) > 0).any(),
        functools.partial(search.call, schedule, True),
        _begin(forest, selector),
    )


def _begin(forest: Forest, like: Any) -> Progress:
    return vary(Progress(forest, jnp.int32(0), jnp.zeros_like(forest.tables.size)), like)


def run_search(search: Search, selector: Selector, tables: Tables, used: int) -> Progress:
    """Calls until no tree has any quota. No tree holds more than `used` nodes at the start."""

    def run(platform: Platform, tables: Tables) -> Progress:
        plan = _on_cpu if platform is Platform.CPU else _on_accelerator
        progress = plan(search, selector, tables, used)
        return progress._replace(forest=Forest(progress.forest.tables, None))

    return for_platform(run, tables)


def portable_forest(tables: Tables) -> Forest:
    """A forest for `run_step`. Its arrays are the same on every platform."""
    return Forest(tables, Routes.blank(tables, _POOL_WINDOW))


def run_step(
    step: Callable[..., tuple[Forest, Any]], forest: Forest, selector: Selector, *arguments: Any
) -> tuple[Forest, Any]:
    """`step(schedule, forest, *arguments)`, for a caller that has a loop of its own.

    Every array has equally many rows for each tree, and `step` closes over none.
    """

    def run(platform: Platform, forest: Forest, selector: Selector, arguments: Any) -> Any:
        roots, routes = forest.tables.root_rows, forest.index
        if platform is Platform.CPU:
            forest, result = in_sequence(
                lambda tables: step(Descent(selector), Forest(tables, None), *arguments),
                forest.tables,
            )
            # The arrays may yet be moved to an accelerator, which must then rebuild the routes.
            path = write(routes.path, (roots, jnp.zeros_like(roots)), 0)
            # A backup reads tables that the next step writes. XLA copies them unless it sees that
            # the one comes first, and every step starts from the sizes.
            size = after(forest.tables.totals.stored, forest.tables.size)
            return Forest(forest.tables.replace(size=size), routes._replace(path=path)), result
        schedule = Frontiers(selector, forest.tables.capacity > routes.window)
        routes = loop(  # This runs at most once. A `cond` would copy the routes when it is false.
            lambda routes: (read(routes.path, roots)[:, 0] == 0).any(),
            lambda routes: schedule.rebuild(forest._replace(index=routes), forest.tables.capacity)[
                1
            ],
            routes,
        )
        return step(schedule, forest._replace(index=routes), *arguments)

    return fold_vmap(lambda batch: for_platform(run, *batch), vary((forest, selector, arguments)))
