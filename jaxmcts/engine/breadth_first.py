"""The RMCTS recursion, as breadth-first passes over queues that all roots share.

Budget is *poured* from a node into its edges. New children wait in one first-in-first-out queue,
where they are *stepped*, *evaluated* a chunk at a time, and *settled*: those with budget left pour
in their turn. When nothing is left to pour, the nodes that poured are updated in reverse order.
A node's index, and so its random offset, depend on its own tree alone.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.algorithms.adaptive_rmcts import Allocation, Rounds, split_budget
from jaxmcts.engine.repeats import Seen, first_occurrence, nothing_seen
from jaxmcts.shapes import Array, Float, Int, Key, UInt
from jaxmcts.tree import (
    BY_PRIOR,
    MAX_NODES,
    PROVEN,
    TERMINAL,
    Tree,
    evaluated_fields,
    has,
    put,
)
from jaxmcts.xla import loops as lanes
from jaxmcts.xla.loops import On, append, read, write
from jaxmcts.xla.reductions import mix_bits, own_value, unit_interval
from jaxmcts.xla.transforms import Captured, loop, vary

_LOCKSTEP_WIDTH = 4096


class Queue(NamedTuple):
    """Items from `head` up to `tail` are waiting."""

    items: Any
    head: Int[Array, ""]
    tail: Int[Array, ""]

    @property
    def waiting(self) -> Int[Array, ""]:
        """How many."""
        return self.tail - self.head

    def push(self, values: Any, on: On) -> "Queue":
        """Adds an item from each lane that is on."""
        items, tail = append(self.items, self.tail, values, on)
        return Queue(items, self.head, tail)

    def take(self, size: int) -> tuple["Queue", Int[Array, "size"], Int[Array, ""]]:
        """Takes up to `size` items: their places, padded with the last one, and their number."""
        count = jnp.minimum(self.waiting, size)
        places = self.head + jnp.minimum(lax.iota(np.int32, size), count - 1)
        return self._replace(head=self.head + count), places, count


class Work(NamedTuple):
    """A search in progress. Queues name a node by `t * N + node`."""

    tree: Tree
    first_value: Float[Array, "T N V"]
    value: Float[Array, "T N V"]
    gain: Float[Array, "T N V"]
    """The return of the edge that leads to the node."""
    policy: Float[Array, "T K"]
    """The root's posterior."""
    fresh: Queue
    """Every node, in order of birth. The waiting ones have not been stepped."""
    settled: Int[Array, ""]
    """How many of `fresh` have been."""
    unique: Queue
    """Places in `fresh` of the nodes to evaluate."""
    seen: Seen | None
    pours: Queue
    """This round's nodes that pour, and their amounts."""
    last_child: Int[Array, "M"]
    """The last node that each pour made."""
    level_start: Int[Array, "M"]
    """At the last of each run of pours that do not depend on each other, the run's start."""
    calls: Int[Array, ""]
    rows: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Recursion:
    """One search's fixed parts.

    Attributes:
        arrive: `(parent state, action, key) -> Arrival`. Action -1 asks for the parent itself.
        evaluate: `(state, flags, key) -> Evaluation`.
        position_key: Where given, nodes whose states have equal keys share an evaluation.
        chunk_sizes: Row counts for `evaluate`, descending. `arrive` gets the first.
        allocation: How nodes split budget and combine returns.
        keys: One a root.
        seeds: The keys' seeds.
        capacity: `N`.
    """

    arrive: Captured
    evaluate: Captured
    position_key: Any
    chunk_sizes: tuple[int, ...]
    allocation: Allocation
    keys: Key[Array, "T"]
    seeds: UInt[Array, "T"]
    capacity: int

    def _locate(self, ids: Array) -> tuple[Array, Array]:
        return lanes.locate(ids, self.capacity)

    def _for_each(self, start: Any, stop: Any, step: Any, work: Work) -> Work:
        width = min(_LOCKSTEP_WIDTH, self.chunk_sizes[0])
        return lanes.for_each(start, stop, step, work, width=width)

    def _node_keys(self, t: Array, node: Array) -> Key[Array, "L"]:
        return jax.vmap(jax.random.fold_in)(read(self.keys, t), node)

    def _pour(self, work: Work, place: Array, on: On, rounds: Rounds) -> Work:
        """Splits one node's amount among its edges."""
        ids, amount = read(work.pours.items, place)
        t, parent = self._locate(ids)
        tree = work.tree
        weights = self.allocation.weights(tree, work.gain, work.value, (t, parent), amount, rounds)
        offset = unit_interval(mix_bits(mix_bits(read(self.seeds, t), parent), rounds.index))
        shares = split_budget(weights, jnp.where(on, amount, 0), offset)
        action_id = None if tree.action_id is None else read(tree.action_id, t, parent)
        known = read(tree.child, t, parent).astype(jnp.int32) if rounds.count > 1 else None

        def give(work: Work, lane: Any, edge: Array, on: On) -> Work:
            t, parent, share, action_id, known = lane
            tree, pours = work.tree, work.pours
            new = on if known is None else on & (known == 0)
            action = edge if action_id is None else action_id
            size, node = lanes.claim(tree.size, t, new)
            visits = rounds.accepted(share)
            if known is not None:
                node = jnp.where(new, node, known)
                onward = ~new & ~has(read(tree.flags, t, node), TERMINAL)
                pours = pours.push((t * self.capacity + node, share), onward & on)
                visits = jnp.where(new, visits, read(tree.visits, t, node) + share)
            tree = put(tree, t, node, on, parent=parent, action=action, visits=visits)
            return work._replace(
                tree=tree._replace(size=size, child=write(tree.child, (t, parent, edge), node, on)),
                fresh=work.fresh.push(t * self.capacity + node, new),
                pours=pours,
            )

        lane = (t, parent, shares, action_id, known)
        work = lanes.for_each_true(shares > 0, give, work, lane)
        last = read(work.tree.size, t) - 1
        return work._replace(last_child=write(work.last_child, (place,), last, on))

    def _pour_level(self, work: Work, rounds: Rounds) -> Work:
        start, stop = work.pours.head, work.pours.tail
        work = work._replace(
            pours=work.pours._replace(head=stop),
            level_start=write(work.level_start, (stop - 1,), start),
        )
        return self._for_each(start, stop, lambda w, i, on: self._pour(w, i, on, rounds), work)

    def _step_chunk(self, work: Work) -> Work:
        """Finds the next nodes' states, and queues those that need evaluating."""
        fresh, places, count = work.fresh.take(self.chunk_sizes[0])
        tree = work.tree
        t, node = self._locate(read(fresh.items, places))
        parent, action = read((tree.parent, tree.action), t, node)
        state = read(tree.state, t, jnp.maximum(parent, 0))
        arrival = self.arrive(state, action, self._node_keys(t, node))
        wanted, seen = ~has(arrival.flags, TERMINAL), work.seen
        if seen is not None:
            seen, first = first_occurrence(seen, jax.vmap(self.position_key)(arrival.state), places)
            wanted &= first == places
        rows = (t, node, places, wanted, arrival)

        def store(work: Work, row: Array, on: On) -> Work:
            t, node, place, wanted, arrival = read(rows, row)
            return work._replace(
                tree=put(work.tree, t, node, on, **arrival._asdict()),
                unique=work.unique.push(place, wanted & on),
            )

        return self._for_each(0, count, store, work._replace(fresh=fresh, seen=seen))

    def _evaluate_chunk(self, size: int, work: Work, _: On) -> Work:
        unique, places, count = work.unique.take(size)
        t, node = self._locate(read(work.fresh.items, read(unique.items, places)))
        state, player, flags = read((work.tree.state, work.tree.player, work.tree.flags), t, node)
        evaluation = self.evaluate(state, flags, self._node_keys(t, node))
        rows = (t, node, evaluated_fields(evaluation, player, flags), evaluation.value)

        def store(work: Work, row: Array, on: On) -> Work:
            t, node, fields, value = read(rows, row)
            return work._replace(
                tree=put(work.tree, t, node, on, **fields),
                first_value=write(work.first_value, (t, node), value, on),
            )

        work = work._replace(unique=unique, calls=work.calls + 1, rows=work.rows + size)
        return self._for_each(0, count, store, work)

    def _share_evaluation(self, work: Work, place: Array, on: On) -> Work:
        """Gives a repeated position the evaluation of its first occurrence."""
        assert work.seen is not None
        first = read(work.seen.first, place)

        def copy(work: Work, on: On) -> Work:
            source = self._locate(read(work.fresh.items, first))
            target = self._locate(read(work.fresh.items, place))
            names = ("prior", "action_id", "estimate", "flags")
            fields = read({name: getattr(work.tree, name) for name in names}, *source)
            fields["flags"] &= ~PROVEN  # A proof belongs to the subtree that made it.
            value = write(work.first_value, target, read(work.first_value, *source), on)
            return work._replace(tree=put(work.tree, *target, on, **fields), first_value=value)

        return lanes.when(on & (first != place), copy, work)

    def _settle(self, work: Work, place: Array, on: On) -> Work:
        """Gives a node its first return, and has it pour the rest of its budget."""
        if work.seen is not None:
            work = self._share_evaluation(work, place, on)
        ids, tree = read(work.fresh.items, place), work.tree
        at = self._locate(ids)
        value, spare = read(work.first_value, *at), read(tree.visits, *at) - 1
        pours = on & (spare > 0) & ~has(read(tree.flags, *at), TERMINAL)
        return _set_value(work, at, value, on)._replace(pours=work.pours.push((ids, spare), pours))

    def _advance(self, work: Work, rounds: Rounds) -> Work:
        """Moves every queue on, with at most one evaluator call."""
        sizes = self.chunk_sizes
        work = loop(lambda w: w.pours.waiting > 0, lambda w: self._pour_level(w, rounds), work)
        work = loop(
            lambda w: (w.fresh.waiting > 0) & (w.unique.waiting < sizes[0]), self._step_chunk, work
        )
        # The largest size that is over half full, and that a smaller one could not serve.
        least = [max(size // 2, smaller) for size, smaller in itertools.pairwise(sizes)] + [0]
        waiting = work.unique.waiting
        for size, above, up_to in zip(sizes, least, (MAX_NODES, *least)):
            fits = (waiting > above) & (waiting <= up_to)
            work = lanes.when(fits, functools.partial(self._evaluate_chunk, size), work)
        unique = work.unique
        ready = jnp.where(unique.waiting > 0, read(unique.items, unique.head), work.fresh.head)
        return self._for_each(work.settled, ready, self._settle, work._replace(settled=ready))

    def _update(self, work: Work, place: Array, on: On, rounds: Rounds) -> Work:
        """Recomputes the value of a node that poured, from its children's."""
        at = self._locate(read(work.pours.items[0], place))
        if rounds.count > 1 or place.ndim:
            return self._combine(work, at, on, rounds)
        # Most nodes have one child, whose return needs no weighing. A CPU can skip that work.
        child = read(work.last_child, place)
        below = read(work.tree.visits, at[0], child)
        alone = (below == read(work.pours.items[1], place)) & (at[1] > 0)
        mean, first = read(work.gain, at[0], child), read(work.first_value, *at)
        value = mean + (first - mean) / (below + 1).astype(jnp.float32)
        work = lanes.when(alone, lambda work, on: _set_value(work, at, value, on), work)
        return lanes.when(~alone, lambda work, on: self._combine(work, at, on, rounds), work)

    def _combine(self, work: Work, at: tuple[Array, Array], on: On, rounds: Rounds) -> Work:
        node = self.allocation.combine(
            work.tree, work.gain, read(work.first_value, *at), at, rounds
        )

        def store(work: Work, on: On) -> Work:
            if node.proven is not None:
                flags = read(work.tree.flags, *at) | node.proven.astype(jnp.int32) * PROVEN
                work = work._replace(tree=put(work.tree, *at, on, visits=node.visits, flags=flags))
            work = work._replace(policy=write(work.policy, at[:1], node.policy, on & (at[1] == 0)))
            return _set_value(work, at, node.value, on)

        return lanes.when(on & (node.visits > 1), store, work)

    def _round(self, work: Work, rounds: Rounds) -> Work:
        def unfinished(work: Work) -> Array:
            return (work.pours.waiting > 0) | (work.settled < work.fresh.tail)

        def update_level(work: Work) -> Work:
            stop = work.pours.tail
            start = read(work.level_start, stop - 1)
            work = work._replace(pours=Queue(work.pours.items, start, start))
            return self._for_each(
                start, stop, lambda w, i, on: self._update(w, i, on, rounds), work
            )

        work = loop(unfinished, lambda w: self._advance(w, rounds), work)
        return loop(lambda w: w.pours.tail > 0, update_level, work)

    def run(self, tree: Tree, num_rounds: int) -> Work:
        """Spends the budget, which is the capacity, on newly planted trees."""
        count, total = len(self.keys), len(self.keys) * self.capacity
        roots, zero = lax.iota(np.int32, count) * self.capacity, jnp.int32(0)
        ids, values = jnp.zeros(total + self.chunk_sizes[0], jnp.int32), jnp.zeros_like(tree.reward)
        seen = None
        if self.position_key is not None:
            root = jax.tree.map(lambda x: x[0, 0], tree.state)
            seen = nothing_seen(len(ids), len(jax.eval_shape(self.position_key, root)))
        visits = tree.visits.at[:, 0].set(Rounds(zero, num_rounds).accepted(self.capacity))
        later: Any = None  # Carried unchanged, the sums' zeros would be rebuilt at every step.
        work = Work(
            tree=tree._replace(visits=visits, value_sum=later, return_sum=later),
            first_value=values,
            value=values,
            gain=values,
            policy=jnp.zeros_like(tree.prior[:, 0]),
            fresh=Queue(ids.at[:count].set(roots), zero, jnp.int32(count)),
            settled=zero,
            unique=Queue(ids, zero, zero),
            seen=seen,
            pours=Queue((ids, ids), zero, zero),
            last_child=ids,
            level_start=ids,
            calls=zero,
            rows=zero,
        )
        work = vary(work, (self.arrive, self.evaluate, self.allocation))

        def next_round(carry: tuple[Array, Work]) -> tuple[Array, Work]:
            rounds, work = Rounds(carry[0], num_rounds), carry[1]
            amounts = rounds.part(self.capacity - work.tree.visits[:, 0])
            amounts = jnp.where(has(work.tree.flags[:, 0], TERMINAL), 0, amounts)
            items = jax.tree.map(
                lambda x, y: x.at[:count].set(y), work.pours.items, (roots, amounts)
            )
            pours = Queue(items, zero, jnp.where(rounds.index > 0, count, zero))
            return rounds.index + 1, self._round(work._replace(pours=vary(pours, work)), rounds)

        if num_rounds == 1:
            work = self._round(work, Rounds(zero, 1))
            work = work._replace(
                tree=work.tree._replace(flags=work.tree.flags.at[:, 0].add(BY_PRIOR))
            )
        else:
            work = loop(lambda carry: carry[0] < num_rounds, next_round, (zero, work))[1]
        return work._replace(tree=_with_sums(work))


def _set_value(work: Work, at: tuple[Array, Array], value: Array, on: On) -> Work:
    gain = read(work.tree.reward, *at) + read(work.tree.discount, *at)[..., None] * value
    return work._replace(
        value=write(work.value, at, value, on), gain=write(work.gain, at, gain, on)
    )


def _with_sums(work: Work) -> Tree:
    """The tree with the values in its own form: sums, each for one player."""
    tree = work.tree
    visits = tree.visits.astype(jnp.float32)
    chooser = jnp.take_along_axis(tree.player, jnp.maximum(tree.parent, 0), 1, mode="clip")
    return tree._replace(
        value_sum=visits * own_value(work.value, tree.player),
        return_sum=visits * own_value(work.gain, chooser),
    )
