"""The engine's loop: select leaves, expand them, back their values up."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxmcts.engine import steps
from jaxmcts.engine.selection import Selector
from jaxmcts.shapes import Array, Bool, Int, Key
from jaxmcts.tree import TERMINAL, Arrival, Evaluation, Tree, has
from jaxmcts.xla.planning import Progress, portable_forest, run_search, run_step
from jaxmcts.xla.schedule import Forest, Schedule
from jaxmcts.xla.tables import Tables
from jaxmcts.xla.transforms import capture, fold_vmap, vary


class Expand(Protocol):
    """A model's step and evaluation, for `L` leaves."""

    def __call__(
        self,
        state: Any,
        action: Int[Array, "L"],
        key: Key[Array, "L"],
        call: Int[Array, "L"],
        may_loop: bool,
    ) -> tuple[Arrival, Evaluation, Bool[Array, "L"] | None]:
        """The nodes that the actions lead to, and which of them are ready if not all are.

        Action -1 asks for the state itself, and `call` counts the earlier calls. Only a model with
        chance nodes may leave a node unready, and only without `may_loop`.
        """


class Spent(NamedTuple):
    """What a search cost."""

    calls: Int[Array, ""]
    rows: Int[Array, ""]
    full: Bool[Array, "T"]
    """Whether a tree ended with fewer new simulations than were asked for."""


@dataclasses.dataclass(frozen=True)
class _Search:
    """One search's fixed parts. `expand` is keyed by `may_loop`."""

    expand: dict[bool, Callable[..., Any]]
    keys: Key[Array, "T"]
    earlier_visits: Int[Array, "T"]
    budget: Int[Array, "T"]
    num_simulations: int
    slots: int
    has_budgets: bool

    @classmethod
    def of(
        cls, tree: Tree, expand: Any, keys: Array, count: int, slots: int, budget: Array | None
    ) -> "_Search":
        is_over = has(tree.flags[:, 0], TERMINAL)
        wanted = jnp.where(is_over, 0, jnp.int32(count) if budget is None else budget)
        return cls(expand, keys, tree.visits[:, 0], wanted, count, slots, budget is not None)

    @property
    def may_stall(self) -> bool:
        return False in self.expand

    def quota(self, progress: Progress) -> Int[Array, "T"]:
        tables, visits = progress.forest.tables, self.earlier_visits + progress.simulations
        room = steps.room(tables.size, visits, tables.capacity)
        return jnp.minimum(self.budget - progress.simulations, room)

    def call(self, schedule: Schedule, may_loop: bool, progress: Progress) -> Progress:
        return self.call_by(lambda step, *args: step(schedule, *args), may_loop, progress)

    def call_by(self, run: Callable[..., Any], may_loop: bool, progress: Progress) -> Progress:
        """One evaluator call. `run(step, forest, ...)` gives a step its schedule."""
        forest, calls, simulations = progress
        visits, expand = (
            self.earlier_visits + simulations,
            self.expand.get(may_loop, self.expand[True]),
        )
        no_leaves = steps.Pending.none(len(visits), self.slots)

        forest, leaves = run(steps.select, forest, no_leaves, visits, self.quota(progress))

        state, action = steps.steps_to_leaves(forest.tables, leaves)
        keys = steps.leaf_keys(self.keys, visits, self.slots)
        arrival, evaluation, ready = expand(state, action, keys, jnp.full_like(action, calls))

        done = leaves.taken if ready is None else leaves.taken & ready[:, None]
        forest, _ = run(steps.back_up, forest, leaves, done, arrival, evaluation)
        return Progress(forest, calls + 1, simulations + done.sum(-1, dtype=jnp.int32))


def simulate(
    tree: Tree,
    selector: Any,
    expand: Expand,
    keys: Key[Array, "T"],
    num_simulations: int,
    *,
    used: int,
    slots: int = 1,
    budget: Int[Array, "T"] | None = None,
) -> tuple[Tree, Spent]:
    """Adds `num_simulations` to each live tree that has room.

    Args:
        tree: `T` trees.
        selector: Chooses the edges: a `Selector`, or a pytree with the same members.
        expand: Makes the new nodes. Row `t * slots + s` belongs to tree `t`.
        keys: One a tree, from which the leaves' keys are made.
        num_simulations: New simulations a tree.
        used: No tree holds more nodes than this.
        slots: Leaves of each tree in one call of `expand`.
        budget: Each tree's own simulations, up to `num_simulations`.
    """
    tree, keys = vary((tree, keys), (selector, budget))
    rows, number = len(keys) * slots, tree.size[0]
    row = jax.tree.map(lambda x: x[0, 0], tree.state), number, jax.random.clone(keys)[0], number
    variants = (True, False) if selector.chance and slots == 1 else (True,)
    captured = [capture(functools.partial(expand, may_loop=x), row, [rows]) for x in variants]

    def batched(batch: Any, *captured: Any) -> tuple[Tree, Array, Array]:
        tree, selector, keys, budget = batch
        expands = dict(zip(variants, captured))
        search = _Search.of(tree, expands, keys, num_simulations, slots, budget)
        tables = Tables.of(tree, selector.rule, jnp.zeros_like(tree.visits) if slots > 1 else None)
        forest, calls, simulations = run_search(search, selector, tables, used)
        return forest.tables.tree(), jnp.broadcast_to(calls, keys.shape), simulations

    batch = vary(tree, captured), selector, jax.random.clone(keys), budget
    tree, calls, simulations = fold_vmap(batched, batch, *captured, rows_in_order=True)
    is_full = simulations < (num_simulations if budget is None else budget)
    return tree, Spent(calls[0], calls[0] * rows, is_full)


def simulate_in(
    loop_fn: Callable[..., Any],
    tree: Tree,
    selector: Selector,
    expand: Expand,
    keys: Key[Array, "T"],
    num_simulations: int,
) -> Tree:
    """`simulate` inside a `fori_loop` of the user's own, which may carry the model's effects."""
    expands = {True: functools.partial(expand, may_loop=True)}
    search = _Search.of(tree, expands, keys, num_simulations, 1, None)

    def run(step: Callable[..., Any], forest: Forest, *arguments: Any) -> Any:
        return run_step(step, forest, selector, *arguments)

    start = Progress(
        portable_forest(Tables.of(tree, selector.rule)), jnp.int32(0), jnp.zeros_like(tree.size)
    )
    start = vary(start, (selector, keys))
    end = loop_fn(0, num_simulations, lambda _, p: vary(search.call_by(run, True, p), p), start)
    return end.forest.tables.tree()
