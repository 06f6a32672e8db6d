"""The pool's pytree: how it is made, resized and measured."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmcts import tree as trees
from jaxmcts.algorithms.puct import puct_rules
from jaxmcts.batch import Batch, budget_option
from jaxmcts.checks import check_range, count_option
from jaxmcts.custom_rule import rules_from, with_explicit_closures
from jaxmcts.engine import steps
from jaxmcts.engine.reuse import blank_memory, continued
from jaxmcts.engine.selection import Selector
from jaxmcts.engine.steps import Pending
from jaxmcts.game import Game
from jaxmcts.hashing import seeds_of
from jaxmcts.models.game import ChanceRun, GameModel
from jaxmcts.noise import Keys
from jaxmcts.rule import Rule, started
from jaxmcts.shapes import Array, Bool, Float, Int, Key, UInt
from jaxmcts.tree import MAX_NODES, TERMINAL, Arrival, Tree, has
from jaxmcts.xla.planning import portable_forest, run_step
from jaxmcts.xla.schedule import Forest
from jaxmcts.xla.tables import Tables
from jaxmcts.xla.transforms import vary


class Slots(NamedTuple):
    """What is kept of each pending leaf until its backup, tree by tree."""

    leaf_id: UInt[Array, "TS 2"]
    arrival: Arrival
    run: ChanceRun | None
    """None in a game without chance."""


class Options(NamedTuple):
    """How each tree is searched."""

    rule: Any
    virtual_loss: Float[Array, "T"]
    num_simulations: Int[Array, "T"] | None
    """What a rule's `start` is told. None is the capacity."""


def _forest(tree: Tree, rule: Rule, pending_paths: Int[Array, "T N"] | None = None) -> Forest:
    paths = jnp.zeros_like(tree.visits) if pending_paths is None else pending_paths
    return portable_forest(Tables.of(tree, rule, paths))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pool:
    """`T` trees with `S` slots each for pending leaves. `tree` can be inspected or continued."""

    forest: Forest
    pending: Pending
    slots: Slots
    options: Options
    started_rule: Any
    """The rule after its `start` at each tree's present root. None if it has no such method."""
    key_data: UInt[Array, "T W"]
    """Raw, since a typed key slows every dispatch."""
    inherited: Int[Array, "T"]
    """The visits that each root had when it became the root."""
    last_id: UInt[Array, "2"]
    """No leaf has had a higher id. Ids are 64-bit numbers, low word first."""
    model: GameModel = dataclasses.field(metadata={"static": True})
    key_impl: Any = dataclasses.field(metadata={"static": True})

    def replace(self, **changes: Any) -> "Pool":
        """A pool with these fields changed."""
        return vary(dataclasses.replace(self, **changes))

    def apply(self, step: Callable[..., tuple[Forest, Pending]], *arguments: Any) -> "Pool":
        """The pool after one of the engine's steps."""
        selector = Selector(
            with_explicit_closures(self.rule, self.num_trees, self.model.width),
            seeds_of(self.keys),
            virtual_loss=self.options.virtual_loss if self.pending.parent.shape[1] > 1 else None,
            chance=self.model.has_chance,
            max_return=self.model.extras.max_return,
        )
        forest, pending = run_step(step, self.forest, selector, self.pending, *arguments)
        return self.replace(forest=forest, pending=pending)

    def with_tree(self, tree: Tree, pending_paths: Int[Array, "T N"] | None = None) -> "Pool":
        """The pool with other trees."""
        return self.replace(forest=_forest(tree, self.rule, pending_paths))

    def restarted(self, keys: Key[Array, "T"]) -> Any:
        """A `started_rule` for the present roots."""
        rule, _, budget = self.options
        if not hasattr(rule, "start"):
            return None
        tree = self.tree
        budget = jnp.full_like(tree.size, self.capacity) if budget is None else budget
        return started(rule, tree, self.model.root_mask(tree), budget, keys)

    @property
    def rule(self) -> Any:
        """Each tree's rule."""
        return self.options.rule if self.started_rule is None else self.started_rule

    @property
    def tree(self) -> Tree:
        """The trees. An edge whose leaf is pending may have the child -1."""
        return self.forest.tables.tree()

    @property
    def capacity(self) -> int:
        """Nodes a tree."""
        return self.forest.tables.capacity

    @property
    def root_visits(self) -> Int[Array, "T"]:
        """Each root's completed simulations."""
        return self.forest.tables.at_roots(self.forest.tables.totals).visits

    @property
    def num_trees(self) -> int:
        """`T`."""
        return self.inherited.shape[-1]

    @property
    def keys(self) -> Key[Array, "T"]:
        """Each tree's key."""
        return jax.random.wrap_key_data(self.key_data, impl=self.key_impl)

    @property
    def slot_mask(self) -> np.uint32:
        """The low bits of a leaf id, which name its slot."""
        return np.uint32(2 ** (len(self.slots.leaf_id) - 1).bit_length() - 1)

    @property
    def pending_count(self) -> Int[Array, "T"]:
        """Leaves that await their backup."""
        return self.pending.taken.sum(-1, dtype=jnp.int32)

    @property
    def room(self) -> Int[Array, "T"]:
        """How many more leaves fit, once the pending ones have become nodes."""
        return (
            steps.room(self.forest.tables.size, self.root_visits, self.capacity)
            - self.pending_count
        )

    @property
    def finished(self) -> Bool[Array, "T"]:
        """Where the game is over at the root."""
        return has(self.forest.tables.at_roots(self.forest.tables.facts).flags, TERMINAL)


class PoolStats(NamedTuple):
    """Counters for each tree."""

    tree_node_count: Int[Array, "T"]
    """The root and every leaf that has been backed up."""
    pending_count: Int[Array, "T"]
    reserved_node_count: Int[Array, "T"]
    """Nodes once every pending leaf is backed up."""
    tree_full: Bool[Array, "T"]
    """The game goes on, but no further leaf fits: `resize` or `advance`."""


def _slot_count(num_trees: int, count: Any) -> int:
    count = count_option("max_pending_leaves_per_tree", count)
    if num_trees * count > MAX_NODES:
        raise ValueError(
            f"max_pending_leaves_per_tree={count} in {num_trees} trees passes the int32 index range"
        )
    return count


def _virtual_loss(batch: Batch, virtual_loss: Any) -> Float[Array, "T"]:
    check_range("virtual_loss", virtual_loss)
    return batch.option("virtual_loss", virtual_loss)


def _empty_slots(model: GameModel, tree: Tree, keys: Array, count: int) -> tuple[Pending, Slots]:
    """Free slots hold their tree's root, so that every row is a valid position."""
    root = Arrival(*jax.tree.map(lambda x: x[:, 0], tree[: len(Arrival._fields)]))
    run = None
    if model.has_chance:
        run = model.run_chance(root.state, root.flags, keys, model.padding())
    slots = Slots(jnp.zeros((len(keys), 2), jnp.uint32), root, run)
    return Pending.none(len(keys), count), jax.tree.map(lambda x: x.repeat(count, 0), slots)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def create(
    model: GameModel,
    capacity: int,
    slots: int,
    roots: Any,
    keys: Array,
    options: Options,
) -> Pool:
    """A pool, from what `prepare` returns."""
    keys, noise_keys, _ = Keys.split(keys)
    if isinstance(roots, Tree):
        tree = trees.resize(continued(roots, options.rule), capacity)
    else:
        tree = trees.with_memory(model.init_tree(roots, capacity), blank_memory(options.rule))
    empty = _empty_slots(model, tree, keys, _slot_count(len(keys), slots))
    counters = tree.visits[:, 0], jnp.zeros(2, jnp.uint32)
    key_data, key_impl = jax.random.key_data(keys), jax.random.key_impl(keys)
    forest = _forest(tree, options.rule)
    pool = Pool(forest, *empty, options, None, key_data, *counters, model, key_impl)
    return pool.replace(started_rule=pool.restarted(noise_keys))


def prepare(
    model: GameModel,
    roots: Any,
    key: Array,
    num_trees: int | None,
    c_puct: Any,
    first_play: Any,
    virtual_loss: Any,
    rule: Any,
    num_simulations: Any,
) -> tuple[Any, Key[Array, "T"], Options]:
    """Checks users' roots, key and options, and gives them the leading axis `T`."""
    batch, roots = model.flatten_roots(roots)
    model.refuse_foresight()
    if num_trees is not None:
        num_trees = count_option("num_trees", num_trees)
        if batch.shape == ():
            batch = Batch((num_trees,))
            roots = jax.tree.map(lambda x: x.repeat(num_trees, 0), roots)
        elif batch.size != num_trees:
            raise ValueError(f"num_trees is {num_trees}, but there are {batch.size} roots")
    if batch.size == 0:
        raise ValueError("a pool needs at least one root")
    if rule is None:
        rules = puct_rules(model.game, batch, c_puct, first_play)
    elif c_puct is None and isinstance(first_play, str) and first_play == "parent":
        rules = rules_from(rule, batch)
    else:
        raise ValueError("c_puct and first_play belong to PUCT: leave them out when giving a rule")
    budget = budget_option(batch, num_simulations, MAX_NODES, "num_simulations")
    return roots, batch.keys(key), Options(rules, _virtual_loss(batch, virtual_loss), budget)


def init(
    game: Game,
    roots: Any,
    key: Array,
    *,
    capacity: int,
    num_trees: int | None = None,
    max_actions: int | None = None,
    c_puct: ArrayLike | None = None,
    first_play: str | ArrayLike = "parent",
    max_pending_leaves_per_tree: int = 1,
    virtual_loss: ArrayLike = 1.0,
    rule: Any = None,
    num_simulations: ArrayLike | None = None,
) -> Pool:
    """Makes a pool. With one pending leaf a tree, it searches as `puct` does with the same key.

    Args:
        game: The rules.
        roots: States, or a `Tree` to continue. Any batch shape is flattened to `T`.
        key: One key, or one a root. It decides chance outcomes and `leaves.key`.
        capacity: Nodes a tree.
        num_trees: How many trees to grow from a single root.
        max_actions: Edges stored a node: the lowest legal ids, and `end_turn_action`.
        c_puct: As in `puct`.
        first_play: As in `puct`.
        max_pending_leaves_per_tree: Leaves of each tree that may await their backup.
        virtual_loss: As in `puct`.
        rule: As in `mcts`, in place of PUCT. Its `start` runs now, and after each `advance`.
        num_simulations: The budget that `start` is told of. None is `capacity`.
    """
    model = GameModel(game, max_actions, "prefix")
    capacity = count_option("capacity", capacity)
    slots = count_option("max_pending_leaves_per_tree", max_pending_leaves_per_tree)
    options = c_puct, first_play, virtual_loss, rule, num_simulations
    arguments = prepare(model, roots, key, num_trees, *options)
    return create(model, capacity, slots, *arguments)


@functools.partial(jax.jit, static_argnums=1)
def with_capacity(pool: Pool, capacity: int) -> Pool:
    """`resize`, for a capacity that is known to hold every node and pending leaf."""

    def cut(blank: Array, old: Array) -> Array:
        return lax.slice(old, (0,) * old.ndim, blank.shape).astype(blank.dtype)

    tree = trees.resize(pool.tree, max(capacity, pool.capacity))
    tree = jax.tree.map(cut, trees.blank_nodes(tree, capacity), tree)
    paths = pool.forest.tables.by_tree()["pending"][:, :capacity]
    return pool.with_tree(tree, jnp.pad(paths, [(0, 0), (0, capacity - paths.shape[1])]))


def resize(pool: Pool, capacity: int) -> Pool:
    """The same search, pending leaves included, with room for `capacity` nodes a tree.

    Raises:
        ValueError: A tree needs more, or `capacity` is lowered under `jit`, where that is unknown.
    """
    capacity = count_option("capacity", capacity)
    if capacity < pool.capacity:
        used = search_stats(pool).reserved_node_count.max()
        needed = pool.capacity if isinstance(used, jax.core.Tracer) else int(used)
        if capacity < needed:
            raise ValueError(f"capacity {capacity} is below the {needed} nodes that a tree needs")
    return with_capacity(pool, capacity)


@functools.partial(jax.jit, static_argnums=1)
def with_slots(pool: Pool, count: int) -> Pool:
    """The pool with `count` free slots a tree. Pending leaves are cancelled."""
    pool, count = pool.apply(steps.cancel, pool.pending.taken), _slot_count(pool.num_trees, count)
    pending, slots = _empty_slots(pool.model, pool.tree, pool.keys, count)
    return pool.replace(pending=pending, slots=slots)


def configure_search(
    pool: Pool,
    max_pending_leaves_per_tree: int | None = None,
    virtual_loss: ArrayLike | None = None,
) -> Pool:
    """Changes the settings that are given, and keeps the trees.

    Raises:
        ValueError: Leaves are pending. Under `jit` that cannot be known, and they are cancelled.
    """
    waiting, (num_trees, slots) = pool.pending_count.sum(), pool.pending.parent.shape
    if not isinstance(waiting, jax.core.Tracer) and waiting:
        raise ValueError(
            f"the search cannot be configured while leaves are pending ({waiting}):"
            " back them up, or call abort_search"
        )
    if virtual_loss is not None:
        loss = _virtual_loss(Batch((num_trees,)), virtual_loss)
        pool = pool.replace(options=pool.options._replace(virtual_loss=loss))
    if max_pending_leaves_per_tree is not None:
        slots = _slot_count(num_trees, max_pending_leaves_per_tree)
    if isinstance(waiting, jax.core.Tracer) or slots != pool.pending.parent.shape[1]:
        return with_slots(pool, slots)
    return pool


@jax.jit
def search_stats(pool: Pool) -> PoolStats:
    """Counts each tree's nodes and pending leaves."""
    size = pool.forest.tables.size
    reserved = size + (pool.pending.parent >= 0).sum(-1, dtype=jnp.int32)
    return PoolStats(size, pool.pending_count, reserved, (pool.room <= 0) & ~pool.finished)
