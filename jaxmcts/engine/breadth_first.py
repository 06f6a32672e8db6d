"""The RMCTS recursion, as breadth-first passes over queues that all roots share.

A node with a budget *splits* it among its edges, which creates children. Each child is *stepped*
to get its state, is *evaluated* in a chunk with others, and is then *finished*: it takes its first
value, and queues the rest of its budget. When nothing is left to split, the nodes that did split
*combine* their children's returns, in reverse order.

The queues are first in, first out. So a node's index, and with it its random draws, depend on its
own tree alone, and not on the sizes of blocks or chunks.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.allocator import Allocator, Branching, Summary, with_estimate
from jaxmcts.engine.queues import Nodes, Outcome, Queue, Work
from jaxmcts.engine.repeats import first_occurrence, nothing_seen
from jaxmcts.hashing import mix_bits, unit_interval
from jaxmcts.noise import RootNoise, noisy_prior
from jaxmcts.platforms import Platform
from jaxmcts.shapes import Array, Float, Int, Key, UInt
from jaxmcts.tree import (
    CHANCE,
    PROVEN,
    TERMINAL,
    TRUNCATED,
    Arrival,
    Evaluation,
    Tree,
    has,
    own_value,
)
from jaxmcts.xla import chunks, loops
from jaxmcts.xla.encodings import Packed
from jaxmcts.xla.indexing import On, read, read_children, write
from jaxmcts.xla.reductions import with_joint_reductions
from jaxmcts.xla.transforms import loop, vary


def systematic_shares(
    weights: Float[Array, "... K"], budget: Int[Array, "..."], offset: Float[Array, "..."]
) -> Int[Array, "... K"]:
    """How many of the points `offset + i` fall in each edge's slice of `budget * cumsum(weights)`.

    The weights sum to 1 or less. They are summed as integers, so the shares always total `budget`
    and an edge of weight 0 gets none, whatever the order of the additions.
    """
    ends = loops.running_sum((weights * 2.0**30).astype(jnp.int32))
    # Not `ends` less the weights: XLA may compute those a second time, and round them otherwise.
    starts = jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1)
    total, budget = ends[..., -1:], budget[..., None]

    def points_below(end: Array) -> Array:
        fraction = end.astype(jnp.float32) / jnp.maximum(total, 1).astype(jnp.float32)
        reach = fraction * budget.astype(jnp.float32)
        passes_offset = reach - jnp.floor(reach) > offset[..., None]
        count = reach.astype(jnp.int32) + passes_offset.astype(jnp.int32)
        return jnp.where(end == total, budget, jnp.minimum(count, budget))

    return points_below(ends) - points_below(starts)


def _with_value(work: Work, row: Array, value: Array, variance: Array, proof: Any, on: On) -> Work:
    """Sets a node's value, and the return of the edge that leads to it."""
    node = read(work.nodes.arrival, row)
    edge_return = node.reward + node.discount[..., None] * value
    outcome = Outcome(
        value, edge_return, node.discount**2 * variance, node.flags & TERMINAL | proof
    )
    return work._replace(
        nodes=work.nodes._replace(outcome=write(work.nodes.outcome, (row,), outcome, on))
    )


def _summarize(allocator: Allocator, node: Branching) -> tuple[Summary, Array, Array]:
    """The allocator's summary, the visits below the node, and the variance of its returns."""
    summary, below = allocator.combine(node), node.visits.astype(jnp.int32).sum(dtype=jnp.int32)
    return summary, below, jnp.where(summary.is_proven, 0, node.variance)


def _put(work: Work, row: Array, on: On, **fields: Any) -> Work:
    tables = {name: getattr(work.nodes, name) for name in fields}
    return work._replace(nodes=work.nodes._replace(**write(tables, (row,), fields, on)))


@dataclasses.dataclass(frozen=True)
class BreadthFirst:
    """One search's fixed parts.

    Attributes:
        platform: The one being compiled for.
        step: `(parent state, action, key) -> Arrival`. Action -1 asks for the parent itself.
        evaluate: `(state, flags, key) -> Evaluation`.
        position_key: Where given, nodes whose states have equal keys share an evaluation.
        chunk_sizes: Row counts for `evaluate`, descending. `step` gets the first.
        allocator: Each tree's.
        noise: Mixed into the roots' priors.
        chance: Whether the trees can hold chance nodes.
        keys: One a root.
        seeds: The keys' seeds.
        capacity: `N`.
        budget: Each root's simulations, up to `N`.
    """

    platform: Platform
    step: Callable[..., Arrival]
    evaluate: Callable[..., Evaluation]
    position_key: Callable[..., Array] | None
    chunk_sizes: Sequence[int]
    allocator: Allocator
    noise: RootNoise | None
    chance: bool
    keys: Key[Array, "T"]
    seeds: UInt[Array, "T"]
    capacity: int
    budget: Int[Array, "T"]

    @property
    def _block_size(self) -> int:
        sizes = len(self.keys), self.capacity, self.allocator.rounds
        return chunks.split_block_size(self.platform, *sizes)

    def _locate(self, row: Array) -> tuple[Array, Array]:
        """A row's tree and node."""
        return lax.div(row, np.int32(self.capacity)), lax.rem(row, np.int32(self.capacity))

    def _node_keys(self, row: Int[Array, "L"]) -> Key[Array, "L"]:
        t, node = self._locate(row)
        return jax.vmap(jax.random.fold_in)(read(self.keys, t), node)

    def _ask(self, question: Callable[..., Any], nodes: Nodes, row: Array, *more: Array) -> Any:
        """`question(allocator, node, *more)` for each of these nodes."""
        t, node = self._locate(row)
        child, prior, visits = read((nodes.child, nodes.prior, nodes.visits), row)
        below = read_children((nodes.visits, nodes.outcome), row - node, child.astype(jnp.int32))
        arrival, (estimate, faults), outcome = read(
            (nodes.arrival, nodes.evaluation, nodes.outcome), row
        )
        view = Branching(
            prior=jnp.maximum(noisy_prior(prior, read(self.noise, t), node == 0), 0),
            visits=below[0].astype(jnp.float32),
            returns=below[1].edge_return,
            q_value=own_value(below[1].edge_return, arrival.player[..., None]),
            is_exact=below[1].flags != 0,
            variances=below[1].variance,
            is_complete=((prior < 0) | (below[1].flags != 0)).all(-1) & ~has(faults, TRUNCATED),
            root_variance=read(nodes.outcome, row - node).variance,
            own_estimate=own_value(estimate, arrival.player),
            total_visits=visits.astype(jnp.float32),
            value=own_value(outcome.value, arrival.player),
            estimate=estimate,
            is_root=node == 0,
            is_chance=has(arrival.flags, CHANCE),
        )

        def ask(allocator: Allocator, view: Branching, *more: Array) -> Any:
            return question(
                allocator, view if self.chance else view._replace(is_chance=False), *more
            )

        return with_joint_reductions(jax.vmap(ask) if row.ndim else ask)(
            read(self.allocator, t), view, *more
        )

    def _split(self, round: Array, work: Work, place: Array, on: On) -> Work:
        """Splits one node's budget among its edges."""
        row, budget = read(work.to_split.items, place)
        (t, parent), nodes = self._locate(row), work.nodes
        weights = self._ask(lambda a, *args: a.split(*args), nodes, row, budget.astype(jnp.float32))
        offset = unit_interval(mix_bits(mix_bits(read(self.seeds, t), parent), round))
        shares = systematic_shares(weights, jnp.where(on, budget, 0), offset)
        known = read(nodes.child, row).astype(jnp.int32) if self.allocator.rounds > 1 else None

        def give(work: Work, values: Any, edge: Array, on: On) -> Work:
            t, parent, share, action, known = values
            is_new, root_row = on if known is None else on & (known == 0), t * self.capacity
            size, node = loops.take_numbers(work.nodes.size, t, is_new)
            visits = self.allocator.accept(share, round)
            if known is not None:
                node = jnp.where(is_new, node, known)
                arrival, earlier = read((work.nodes.arrival, work.nodes.visits), root_row + node)
                goes_on = on & ~is_new & ~has(arrival.flags, TERMINAL)
                work = work._replace(to_split=work.to_split.push((root_row + node, share), goes_on))
                visits = jnp.where(is_new, visits, earlier + share)
            origin = parent, edge if action is None else action
            work = _put(work, root_row + node, on, origin=origin, visits=visits)
            child = write(work.nodes.child, (root_row + parent, edge), node, on)
            return work._replace(
                nodes=work.nodes._replace(size=size, child=child),
                created=work.created.push(root_row + node, is_new),
            )

        values = t, parent, shares, read(nodes.action_id, row), known
        work = loops.for_each_true(shares > 0, give, work, values)
        if work.last_child is None:
            return work
        last = read(work.nodes.size, t) - 1
        return work._replace(last_child=write(work.last_child, (place,), last, on))

    def _split_block(self, round: Array, work: Work) -> Work:
        queue, size = work.to_split, self._block_size
        count = jnp.minimum(queue.waiting, size)
        if self.platform is Platform.ACCELERATOR:
            # Children are numbered by a running sum, for which the trees must be in order.
            t, _ = self._locate(read(queue.items, queue.places(size))[0])
            ends = jnp.where(t[1:] < t[:-1], 1 + lax.iota(jnp.int32, size - 1), size)
            count = jnp.minimum(count, ends.min(initial=size))
        start, stop = queue.head, queue.head + count
        block_start = write(work.block_start, (jnp.maximum(stop - 1, 0),), start, count > 0)
        work = work._replace(to_split=queue.after(count), block_start=block_start)
        return loops.for_each(start, stop, functools.partial(self._split, round), work, most=size)

    def _step_chunk(self, work: Work) -> Work:
        """Finds the next nodes' states, and queues those that need evaluating."""
        size, created, nodes = self.chunk_sizes[0], work.created, work.nodes
        places, count = created.places(size), jnp.minimum(created.waiting, size)
        row = read(created.items, places)
        parent, action = read(nodes.origin, row)
        state = read(nodes.state, row - self._locate(row)[1] + jnp.maximum(parent, 0))
        arrival = self.step(state, action, self._node_keys(row))
        wanted, seen = ~has(arrival.flags, TERMINAL), work.seen
        if seen is not None and self.position_key is not None:
            keys = jax.vmap(self.position_key)(arrival.state)
            seen, first = first_occurrence(seen, keys, created.head, count)
            wanted &= first == places

        def store(work: Work, item: Array, on: On) -> Work:
            own_row, place, own_wanted, node = read((row, places, wanted, arrival), item)
            work = _put(work, own_row, on, state=node.state, arrival=node._replace(state=None))
            return work._replace(to_evaluate=work.to_evaluate.push(place, own_wanted & on))

        work = work._replace(created=created.after(count), seen=seen)
        return loops.for_each(0, count, store, work, most=size)

    def _evaluate_chunk(self, work: Work, may_be_partial: Array) -> Work:
        """Makes at most one evaluator call."""
        sizes, queue, nodes = self.chunk_sizes, work.to_evaluate, work.nodes
        row = read(work.created.items, read(queue.items, queue.places(sizes[0])))

        def evaluate(size: int) -> Evaluation:
            state, arrival = read((nodes.state, nodes.arrival), row[:size])
            found = self.evaluate(state, arrival.flags, self._node_keys(row[:size]))
            padding = lambda x: [(0, sizes[0] - size)] + [(0, 0)] * (x.ndim - 1)  # noqa: E731
            return vary(jax.tree.map(lambda x: jnp.pad(x, padding(x)), found), work)

        def nothing() -> Evaluation:
            prior, action_id, (value, flags) = read(
                (nodes.prior, nodes.action_id, nodes.evaluation), row
            )
            return vary(
                jax.tree.map(jnp.zeros_like, Evaluation(prior, action_id, value, flags)), work
            )

        # The largest size that is over half full, and that a smaller one could not serve.
        least = [max(size // 2, smaller) for size, smaller in itertools.pairwise(sizes)] + [0]
        waiting = jnp.where(may_be_partial | (queue.waiting >= sizes[0]), queue.waiting, 0)
        choice = (waiting <= np.asarray(least, np.int32)).sum(dtype=jnp.int32)
        found = lax.switch(
            choice, [*(functools.partial(evaluate, size) for size in sizes), nothing]
        )
        size = read(jnp.asarray([*sizes, 0], jnp.int32), choice)
        count = jnp.minimum(waiting, size)

        def store(work: Work, item: Array, on: On) -> Work:
            own_row, (prior, action_id, value, flags) = read((row, found), item)
            return _put(
                work, own_row, on, prior=prior, action_id=action_id, evaluation=(value, flags)
            )

        calls = work.calls + (size > 0).astype(jnp.int32)
        work = work._replace(to_evaluate=queue.after(count), calls=calls, rows=work.rows + size)
        return loops.for_each(0, count, store, work, most=sizes[0])

    def _finish(self, work: Work, place: Array, on: On) -> Work:
        """Gives a node its first value, and queues the rest of its budget."""
        row = read(work.created.items, place)
        if work.seen is not None:  # A repeated position takes its first occurrence's evaluation.
            first = read(work.seen.first, place)

            def share(work: Work, on: On) -> Work:
                names, source = (
                    ("prior", "action_id", "evaluation"),
                    read(work.created.items, first),
                )
                return _put(
                    work, row, on, **read({x: getattr(work.nodes, x) for x in names}, source)
                )

            work = loops.when(on & (first != place), share, work)
        nodes = work.nodes
        (value, _), visits, arrival = read((nodes.evaluation, nodes.visits, nodes.arrival), row)
        has_budget = on & (visits > 1) & ~has(arrival.flags, TERMINAL)
        work = work._replace(to_split=work.to_split.push((row, visits - 1), has_budget))
        return _with_value(work, row, value, jnp.zeros_like(value[..., 0]), 0, on)

    def _evaluated(self, work: Work) -> Int[Array, ""]:
        """How many of `created` come before the first that waits for its state or evaluation."""
        queue = work.to_evaluate
        return jnp.where(queue.waiting > 0, read(queue.items, queue.head), work.created.head)

    def _advance(self, round: Array, work: Work) -> Work:
        """Moves every queue on, with at most one evaluator call."""
        platform, size = self.platform, self.chunk_sizes[0]
        split = functools.partial(self._split_block, round)
        if self.allocator.rounds > 1:  # The budget passes down through the tree as it stands.
            work = chunks.drain(platform, lambda w: w.to_split.waiting > 0, split, work)
        else:
            work = chunks.work_on(platform, lambda w: w.to_split.waiting > 0, split, work, blocks=2)

        def chunk_is_short(work: Work) -> Array:
            return (work.created.waiting > 0) & (work.to_evaluate.waiting < size)

        work = chunks.work_on(platform, chunk_is_short, self._step_chunk, work)
        work = self._evaluate_chunk(
            work, (work.created.waiting == 0) & (work.to_split.waiting == 0)
        )
        start, stop = work.finished, self._evaluated(work)
        if platform is Platform.ACCELERATOR:
            stop = jnp.minimum(stop, start + 2 * size)
        return loops.for_each(
            start, stop, self._finish, work._replace(finished=stop), most=2 * size
        )

    def _combine(self, work: Work, place: Array, on: On) -> Work:
        """Recomputes the value of a node that split, from its children's."""
        row, budget = read(work.to_split.items, place)
        t, node = self._locate(row)

        def by_allocator(work: Work, on: On) -> Work:
            summary, below, variance = self._ask(_summarize, work.nodes, row)
            on &= below > 0
            if self.allocator.rounds > 1:  # What was offered and came back does not count.
                work = _put(work, row, on, visits=below + 1)
            work = work._replace(policy=write(work.policy, (t,), summary.policy, on & (node == 0)))
            return _with_value(
                work, row, summary.value, variance, jnp.int32(summary.is_proven) * PROVEN, on
            )

        if work.last_child is None:
            return by_allocator(work, on)
        # Most nodes have one child, whose return needs no weighing. A CPU can skip that work.
        child_row = row - node + read(work.last_child, place)
        visits, child = read((work.nodes.visits, work.nodes.outcome), child_row)
        (estimate, _), arrival = read((work.nodes.evaluation, work.nodes.arrival), row)
        value, count = with_estimate(child.edge_return, estimate, visits), visits.astype("float32")
        miss = own_value(child.edge_return - estimate, arrival.player)
        variance = (child.variance + miss**2 / (count + 1)) * (count / (count + 1))
        is_only = (visits == budget) & (node > 0)
        work = loops.when(
            is_only, lambda work, on: _with_value(work, row, value, variance, 0, on), work
        )
        return loops.when(~is_only, by_allocator, work)

    def _combine_block(self, work: Work) -> Work:
        stop = work.to_split.tail
        start = jnp.where(stop > 0, read(work.block_start, jnp.maximum(stop - 1, 0)), 0)
        work = work._replace(to_split=Queue(work.to_split.items, start, start))
        return loops.for_each(start, stop, self._combine, work, most=self._block_size)

    def _round(self, round: Array, work: Work) -> Work:
        def unfinished(work: Work) -> Array:
            return (work.to_split.waiting > 0) | (work.finished < work.created.tail)

        repeat_while = loops.cpu_loop if self.platform is Platform.CPU else loop
        work = repeat_while(unfinished, functools.partial(self._advance, round), work)
        return chunks.drain(self.platform, lambda w: w.to_split.tail > 0, self._combine_block, work)

    def _start(self, tree: Tree) -> Work:
        """The roots wait for their evaluation."""
        count, zero = len(self.keys), jnp.int32(0)
        places = jnp.zeros(count * self.capacity + self.chunk_sizes[0], jnp.int32)
        roots, seen = lax.iota(jnp.int32, count) * self.capacity, None
        if self.position_key is not None:
            root = jax.tree.map(lambda x: x[0, 0], tree.state)
            seen = nothing_seen(len(places), len(jax.eval_shape(self.position_key, root)))
        visits = tree.visits.at[:, 0].set(self.allocator.accept(self.budget, zero))
        notes_last_child = self.platform is Platform.CPU and self.allocator.rounds == 1
        work = Work(
            nodes=Nodes.of(tree._replace(visits=visits)),
            policy=jnp.zeros_like(tree.prior[:, 0]),
            created=Queue(places.at[:count].set(roots), zero, jnp.int32(count)),
            to_evaluate=Queue(places, zero, zero),
            finished=zero,
            to_split=Queue(Packed.of((places, places)), zero, zero),
            block_start=places,
            last_child=places if notes_last_child else None,
            seen=seen,
            calls=zero,
            rows=zero,
        )
        return vary(work, (self.step, self.evaluate, self.allocator, self.noise))

    def run(self, tree: Tree) -> Work:
        """Spends the budget on trees that hold only their roots."""
        work, count = self._start(tree), len(self.keys)
        if self.allocator.rounds == 1:
            return self._round(jnp.int32(0), work)

        def next_round(carry: tuple[Array, Work]) -> tuple[Array, Work]:
            (round, work), place = carry, lax.iota(jnp.int32, count)
            roots = place * self.capacity
            visits, arrival = read((work.nodes.visits, work.nodes.arrival), roots)
            budget = self.allocator.offer(self.budget - visits, round)
            budget = jnp.where(has(arrival.flags, TERMINAL), 0, budget)
            items = write(work.to_split.items, (place,), (roots, budget))
            # The first round only evaluates the roots.
            queue = Queue(items, jnp.int32(0), jnp.where(round > 0, jnp.int32(count), 0))
            return round + 1, self._round(round, work._replace(to_split=vary(queue, work)))

        return loops.repeat(self.allocator.rounds, next_round, (jnp.int32(0), work))[1]
