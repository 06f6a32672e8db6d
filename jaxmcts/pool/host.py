"""The pool as an object that takes and returns NumPy arrays."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxmcts.checks import check_range, count_option
from jaxmcts.game import Game, State
from jaxmcts.models.game import GameModel
from jaxmcts.pool import backup, roots, selection, state
from jaxmcts.pool.backup import Fault
from jaxmcts.pool.budget import Budget, Footprint
from jaxmcts.pool.buffers import Spec, check_buffers
from jaxmcts.pool.state import Pool
from jaxmcts.shapes import Array
from jaxmcts.tree import Tree

Arrays = dict[str, np.ndarray]

# Each doubling recompiles, so trees start as large as this allows.
_FIRST_NODES, _FIRST_BYTES = 1024, 2**24

_PACKED = "to_play legal_action_count total_legal_action_count action_truncated tree_id".split()

_FAULTS = {
    Fault.NOT_PENDING: "is unknown or stale: it is not a pending leaf",
    Fault.REPEATED: "is repeated",
    Fault.NON_FINITE: "has a non-finite value, or a NaN or +inf logit for a legal action",
}

_donating = functools.partial(jax.jit, donate_argnums=0)
_expand = _donating(functools.partial(backup.expand_and_backup, all_or_nothing=True))
_cancel, _abort = _donating(backup.cancel_leaves), _donating(backup.abort_search)
_advance, _read_roots = _donating(roots.advance), jax.jit(roots.root_policy)
_snapshot = jax.jit(lambda pool: backup.abort_search(pool).tree)
_root_states = jax.jit(lambda pool: pool.forest.tables.at_roots(pool.forest.tables.state))


def _named(chosen: selection.Selection) -> dict[str, Array]:
    fields = chosen.leaves._asdict() | {"leaf_id": chosen.leaf_id, "tree_id": chosen.tree_id}
    del fields["state"], fields["key"]
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): array
        for path, array in jax.tree.leaves_with_path(fields)
    }


@_donating
def _select(pool: Pool, answer: Any, limit: Array) -> tuple[Pool, dict[str, Array], Array]:
    """Backs up an answer, which may be all padding, and selects.

    Returns:
        The pool, the leaves by name, and a row for each of `_PACKED`, for their count and for the
        most nodes that a tree needs. Every array more would add to the cost of a dispatch.
    """
    pool = backup.expand_and_backup(pool, *answer)[0]
    pool, chosen = selection.select_leaves(pool, limit)
    named, most = _named(chosen), state.search_stats(pool).reserved_node_count.max()
    rows = [*map(named.pop, _PACKED), chosen.live.sum(dtype=jnp.int32), most]
    return pool, named, jnp.stack([jnp.full_like(chosen.tree_id, row) for row in rows])


def _fetch(arrays: Any) -> Any:
    """Read-only NumPy arrays. A CPU's need no transfer, and `device_get` would only add time."""
    leaves, structure = jax.tree.flatten(arrays)
    if next(iter(leaves[0].devices())).platform != "cpu":
        return jax.device_get(arrays)
    return jax.tree.unflatten(structure, map(np.asarray, leaves))


def _spec(arrays: Mapping[str, Any], rows: int) -> Spec:
    spec = {name: {"shape": (rows, *x.shape[1:]), "dtype": x.dtype} for name, x in arrays.items()}
    return spec | {"player_count": {"shape": (rows,), "dtype": np.dtype(np.int32)}}


def _integers(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be integers on one axis, not {array.dtype} {array.shape}")
    return array


def _padded(array: np.ndarray, rows: int, dtype: Any) -> np.ndarray:
    """A copy with zeros up to a fixed number of rows, so that the count compiles nothing."""
    if len(array) == rows and array.dtype == dtype:
        return array.copy()
    padded = np.zeros((rows, *array.shape[1:]), dtype)
    with np.errstate(over="ignore"):
        padded[: len(array)] = array
    return padded


class MctsPool:
    """PUCT trees that stay on the device, for an evaluator outside JAX.

    A call that raises `ValueError` leaves the pool as it was. Calls must not overlap.

    Args:
        game: The rules.
        roots: A batch of states, one state with `num_trees`, or a `Tree` to continue.
        num_trees: How many trees to grow from a single root.
        max_actions: Edges stored a node: the lowest legal ids, and `end_turn_action`.
        c_puct: As in `puct`.
        first_play: As in `puct`.
        max_pending_leaves_per_tree: Leaves of each tree that may await their backup.
        virtual_loss: As in `puct`.
        max_nodes_per_tree: The most nodes in a tree, its root included. 0 is no limit.
        max_tree_bytes: The most bytes in one tree's share of the pool's arrays. 0 is no limit.
        key: A seed, one key or one key a tree, for chance outcomes.
        capacity: Nodes a tree to allot at first. It doubles as needed, which recompiles.
        rule: As in `mcts`, in place of PUCT. Its `start` runs now, and after each `advance`.
        num_simulations: The budget that `start` is told of. None is the capacity at that time.
    """

    def __init__(
        self,
        game: Game,
        roots: Any,
        num_trees: int | None = None,
        max_actions: int | None = None,
        c_puct: Any = None,
        first_play: Any = "parent",
        max_pending_leaves_per_tree: int = 1,
        virtual_loss: Any = 1.0,
        max_nodes_per_tree: int = 0,
        max_tree_bytes: int = 0,
        *,
        key: Array | int = 0,
        capacity: int | None = None,
        rule: Any = None,
        num_simulations: Any = None,
    ) -> None:
        model = GameModel(game, max_actions, "prefix")
        key = jax.random.key(key) if isinstance(key, int | np.integer) else key
        slots = count_option("max_pending_leaves_per_tree", max_pending_leaves_per_tree)
        options = c_puct, first_play, virtual_loss, rule, num_simulations
        parts = state.prepare(model, roots, key, num_trees, *options)
        least = roots.capacity if isinstance(roots, Tree) else 1
        self._pool = state.create.eval_shape(model, least, slots, *parts)
        budget = self._budget_for(self._pool, max_nodes_per_tree, max_tree_bytes)
        if capacity is None:
            affordable = _FIRST_BYTES // (self.num_trees * budget.smallest.per_node)
            capacity = min(_FIRST_NODES, 2 ** max(affordable.bit_length() - 1, 4))
        capacity = max(min(count_option("capacity", capacity), budget.nodes), least)
        self._adopt(state.create(model, capacity, slots, *parts), budget)

    @staticmethod
    def _budget_for(pool: Pool, max_nodes: int, max_bytes: int) -> Budget:
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), pool)
        return Budget(max_nodes, max_bytes, functools.partial(state.with_capacity.eval_shape, like))

    def _adopt(self, pool: Pool, budget: Budget) -> None:
        """Takes a pool and its budget, unless a tree is already past that budget."""
        most = int(np.max(pool.forest.tables.size))
        if most > budget.nodes:
            raise ValueError(
                f"a tree holds {most} nodes, but max_nodes_per_tree={budget.max_nodes} and"
                f" max_tree_bytes={budget.max_bytes} allow {budget.nodes}"
            )
        if pool.capacity > budget.nodes:
            pool = state.with_capacity(pool, budget.nodes)
        self._pool, self._budget = pool, budget
        self._most_nodes = most  # No tree holds or has reserved more.
        shapes = backup.answer_shapes(pool.model, self._rows)
        blank = (np.zeros(shape, np.float32) for _, shape, _ in shapes)
        self._no_answer = self._answer = (np.zeros((self._rows, 2), np.uint32), *blank)
        self._latest = b""  # The last selection's ids, while all of them are surely pending.
        self._backup_compiled = False

    def _settled(self) -> Pool:
        """The pool with every answer backed up.

        A dispatch costs as much as hundreds of simulations. So an answer that cannot have a fault
        waits in `_answer`, and goes to the device with the next selection.
        """
        if self._answer is not self._no_answer:
            self._pool, self._answer = _expand(self._pool, *self._answer)[0], self._no_answer
        return self._pool

    @property
    def num_trees(self) -> int:
        """`T`."""
        return self._pool.num_trees

    @property
    def num_players(self) -> int:
        """`P`."""
        return self._pool.model.game.num_players

    player_count = num_players

    @property
    def capacity(self) -> int:
        """Nodes a tree that the arrays have room for now."""
        return self._pool.capacity

    @property
    def _rows(self) -> int:
        return self._pool.slots.leaf_id.shape[0]

    def _make_room(self) -> None:
        needed, capacity = self._most_nodes + self._rows // self.num_trees, self.capacity
        while capacity < min(needed, self._budget.nodes):
            capacity = min(2 * capacity, self._budget.nodes)
        if capacity != self.capacity:
            self._pool, self._backup_compiled = state.with_capacity(self._pool, capacity), False

    def _leaf_limit(self, max_leaves: int | None) -> int:
        return self._rows if max_leaves is None else count_option("max_leaves", max_leaves, 0)

    def _select(self, limit: int) -> Arrays:
        """The live rows, as read-only views."""
        self._make_room()
        self._pool, *results = _select(self._pool, self._answer, np.int32(min(limit, self._rows)))
        self._answer = self._no_answer
        named, packed = _fetch(results)
        count, self._most_nodes = packed[-2:, 0].tolist()
        named |= zip(_PACKED, packed)
        named["action_truncated"] = named["action_truncated"] != 0
        named["leaf_id"] = np.ascontiguousarray(named["leaf_id"]).view(np.uint64)[:, 0]
        self._latest = named["leaf_id"][:count].tobytes()
        named["player_count"] = np.full(count, self.num_players, np.int32)
        return {name: array[:count] for name, array in named.items()}

    def select_leaves(self, max_leaves: int | None = None) -> Arrays:
        """Hands out leaves, which stay pending until they are backed up or cancelled.

        There are none when every tree is terminal, waiting, out of budget, or reached only
        terminal states in this call. `max_leaves` is spread evenly over the trees.

        Returns:
            The fields of `Leaves` but `state` and `key`, with `leaf_id`, `tree_id` and
            `player_count`. A pytree is flattened to names such as `observation/board`.
        """
        return {name: x.copy() for name, x in self._select(self._leaf_limit(max_leaves)).items()}

    @functools.cached_property
    def _leaf_types(self) -> dict[str, Any]:
        named = jax.eval_shape(lambda pool: _named(selection.select_leaves(pool)[1]), self._pool)
        return named | {"leaf_id": np.zeros(0, np.uint64)}

    def leaf_batch_spec(self, max_leaves: int | None = None) -> Spec:
        """The arrays for `select_leaves_into`. None makes a row for every slot."""
        return _spec(self._leaf_types, self._leaf_limit(max_leaves))

    def select_leaves_into(
        self, buffers: Mapping[str, np.ndarray], max_leaves: int | None = None
    ) -> int:
        """`select_leaves` into the caller's arrays. Returns how many rows it wrote.

        The arrays follow `leaf_batch_spec` for `max_leaves` rows or more. None takes their length.
        """
        rows = (*np.shape(buffers.get("leaf_id", ())), 0)[0]
        limit = rows if max_leaves is None else self._leaf_limit(max_leaves)
        check_buffers(buffers, self.leaf_batch_spec(max(rows, limit)))
        leaves = self._select(limit)
        for name, array in leaves.items():
            buffers[name][: len(array)] = array
        return len(leaves["leaf_id"])

    def _words(self, ids: np.ndarray) -> np.ndarray:
        return _padded(ids, self._rows, np.uint64).view(np.uint32).reshape(-1, 2)

    def expand_and_backup(self, leaf_id: ArrayLike, logits: ArrayLike, values: ArrayLike) -> None:
        """Turns pending leaves into nodes, and backs their values up.

        Args:
            leaf_id: Any pending leaves, in any order.
            logits: `[L, max_actions]`, by row of `action_id`. A legal one may be -inf.
            values: `[L]` for the mover, or `[L, P]` by player id, as from an evaluator.

        Raises:
            ValueError: An id is unknown, stale or repeated, a shape is wrong, a value is not
                finite, or a legal logit is NaN or +inf. No row is backed up.
        """
        ids = _integers("leaf_id", leaf_id).reshape(-1)
        answer = np.asarray(logits), np.asarray(values)
        if not any(array.size for array in (ids, *answer)):
            return
        shapes = backup.answer_shapes(self._pool.model, len(ids), answer[1])
        for array, (name, shape, meaning) in zip(answer, shapes):
            if array.shape != shape or not np.can_cast(array.dtype, np.float32, "same_kind"):
                raise ValueError(
                    f"{name} must be real numbers of shape {meaning} = {shape},"
                    f" but are {array.dtype} {array.shape}"
                )
        if len(ids) > self._rows:
            raise ValueError(
                f"leaf_id has unknown or repeated ids: {len(ids)}, for {self._rows} slots"
            )
        words = self._words(ids)
        scores, returns = (_padded(array, self._rows, np.float32) for array in answer)
        latest, self._latest = words[: len(ids)].tobytes() == self._latest, b""
        if (
            latest
            and self._backup_compiled
            and scores.max() < np.inf
            and np.isfinite(returns).all()
        ):
            self._answer = words, scores, returns
            return
        if ids.all():
            self._pool, found = _expand(self._settled(), words, scores, returns)
            faults, self._backup_compiled = np.asarray(found), True
        else:  # 0 would pass for padding.
            faults = np.where(ids == 0, Fault.NOT_PENDING, Fault.NONE)
        if faults.any():
            row = np.flatnonzero(faults)[0]
            raise ValueError(f"leaf_id {ids[row]} in row {row} {_FAULTS[faults[row]]}")

    def cancel_leaves(self, leaf_id: ArrayLike) -> None:
        """Releases these leaves as if they had never been selected. Other ids are ignored."""
        ids = _integers("leaf_id", leaf_id).reshape(-1)
        for start in range(0, len(ids), self._rows):
            words = self._words(ids[start : start + self._rows])
            self._pool, self._latest = _cancel(self._settled(), words), b""

    def abort_search(self) -> None:
        """Releases every pending leaf, and keeps all completed work."""
        self._pool, self._latest = _abort(self._settled()), b""

    def root_policy(self, temperature: ArrayLike = 1.0) -> Arrays:
        """The fields of `jaxmcts.pool.RootPolicy`, and `player_count`. Pending work is left out."""
        check_range("temperature", temperature)
        found = _fetch(_read_roots(self._settled(), np.asarray(temperature, np.float32)))
        players = np.full(self.num_trees, self.num_players, np.int32)
        return {name: x.copy() for name, x in found._asdict().items()} | {"player_count": players}

    def root_values(self) -> Arrays:
        """The fields of `jaxmcts.pool.RootValues`, by row of `root_policy`'s `action_id`."""
        found = _fetch(roots.root_values(self._settled()))
        return {name: x.copy() for name, x in found._asdict().items()}

    def root_policy_spec(self) -> Spec:
        """The arrays for `root_policy_into`."""
        return _spec(_read_roots.eval_shape(self._pool, np.float32(1))._asdict(), self.num_trees)

    def root_policy_into(
        self, buffers: Mapping[str, np.ndarray], temperature: ArrayLike = 1.0
    ) -> None:
        """`root_policy` into the caller's arrays."""
        check_buffers(buffers, self.root_policy_spec())
        for name, array in self.root_policy(temperature).items():
            buffers[name][...] = array

    def root_states(self) -> State:
        """The positions at the roots, with the leading axis `T`."""
        return jax.tree.map(np.array, _root_states(self._pool))

    def snapshot(self) -> Tree:
        """A copy of the trees without their pending leaves, to inspect or to continue."""
        return _snapshot(self._settled())

    def advance(self, actions: ArrayLike) -> None:
        """Moves each root on by an action id, and keeps the subtree below it.

        Every pending leaf is cancelled. At a chance root the action is the outcome, and -1 leaves
        a tree where it is.

        Raises:
            ValueError: An action is illegal. No tree moves.
        """
        given = _integers("actions", actions)
        if given.shape not in ((), (self.num_trees,)):
            raise ValueError(
                f"actions must have shape [T] = ({self.num_trees},), not {given.shape}"
            )
        given = np.broadcast_to(given, self.num_trees)
        moves = given.astype(np.int32)
        illegal = np.asarray(roots.illegal_actions(self._settled(), moves)) | (moves != given)
        if illegal.any():
            tree = illegal.argmax()
            raise ValueError(f"action {given[tree]} is not legal at the root of tree {tree}")
        self._adopt(_advance(self._pool, moves)[0], self._budget)

    def configure_search(
        self,
        max_pending_leaves_per_tree: int | None = None,
        virtual_loss: Any = None,
        max_nodes_per_tree: int | None = None,
        max_tree_bytes: int | None = None,
    ) -> None:
        """Changes the settings that are given, and keeps the trees.

        Raises:
            ValueError: Leaves are pending, or a tree is already past a new limit.
        """
        pool = state.configure_search(self._settled(), max_pending_leaves_per_tree, virtual_loss)
        max_nodes = self._budget.max_nodes if max_nodes_per_tree is None else max_nodes_per_tree
        max_bytes = self._budget.max_bytes if max_tree_bytes is None else max_tree_bytes
        self._adopt(pool, self._budget_for(pool, max_nodes, max_bytes))

    def search_stats(self) -> Arrays:
        """Counters for each tree.

        `tree_accounted_bytes` counts the slots, the nodes and the pending leaves' nodes to be. A
        budget is exhausted when it stops a live tree from handing out a leaf.
        """
        stats, budget = _fetch(state.search_stats(self._settled())), self._budget
        fixed, per_node = Footprint.of(self._pool)
        return {
            "tree_node_count": stats.tree_node_count.copy(),
            "tree_accounted_bytes": fixed + per_node * stats.reserved_node_count.astype(np.int64),
            "pending_count": stats.pending_count.copy(),
            "node_budget_exhausted": stats.tree_full & (self.capacity == budget.max_nodes),
            "byte_budget_exhausted": stats.tree_full & (self.capacity == budget.nodes_in_bytes),
        }
