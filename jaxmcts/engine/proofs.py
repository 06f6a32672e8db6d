"""A backup that also proves values, as in MCTS-Solver (Winands et al., 2008).

A terminal node is exact. Another becomes so once all of its edges are, or once one of them earns
the mover `max_return`. From then on, that is its value at every visit. The estimates that it sent
up before are known to be wrong by then, so its ancestors replace them with the exact value too.

One backup proves at most `_MOST_PROOFS` nodes in a row, and the next visit goes on from there. That
keeps an accelerator's program small, since the rest of the path needs only sums.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxmcts.arrays import where_rows
from jaxmcts.engine.backup import BackUp, edge_return, with_value
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import CHANCE, TERMINAL, TRUNCATED, has, own_value
from jaxmcts.xla.indexing import read, read_children
from jaxmcts.xla.reductions import with_joint_reductions
from jaxmcts.xla.tables import Facts, Tables, Totals

_MOST_PROOFS = 6
_LOWEST = np.finfo(np.float32).min


class Return(NamedTuple):
    """What a node gets from its child on the path."""

    value: Float[Array, "... V"]
    proofs_left: Int[Array, "..."]
    """0 unless `value` is exact, and then how many more nodes this backup may prove."""
    revision: Float[Array, "... V"]
    """The change to the sum of the returns that the child sent earlier."""

    @classmethod
    def of_leaf(cls, value: Float[Array, "... V"]) -> "Return":
        """The evaluator's value, on its way to a leaf. The mark of -1 tells that node apart."""
        return cls(value, jnp.full(value.shape[:-1], -1, jnp.int32), jnp.zeros_like(value))

    @property
    def is_exact(self) -> Bool[Array, "..."]:
        """Whether it may prove the node that gets it."""
        return self.proofs_left > 0


class Siblings(NamedTuple):
    """What a node's edges off the path contribute to a proof."""

    are_exact: Bool[Array, "..."]
    value: Float[Array, "... V"]
    """The exact return that is best for the mover, or at a chance node, the expectation's part."""
    mass: Float[Array, "..."]
    """The summed prior of the exact edges, or -1 if there are none."""


def _revised(totals: Totals, facts: Facts, revision: Array) -> tuple[Totals, Array]:
    """A node's totals with its child's revision, and the revision for its parent."""
    passed = facts.discount[..., None] * revision
    count = jnp.maximum(totals.visits, 1).astype(jnp.float32)
    return totals._replace(
        value_sum=totals.value_sum + own_value(revision, facts.player),
        return_sum=totals.return_sum + own_value(passed, facts.parent_player),
        mean_return=totals.mean_return + passed / count[..., None],
    ), passed


def _relayed(reward: Array, discount: Array, below: Return) -> Return:
    value, revision = (discount[..., None] * x for x in (below.value, below.revision))
    return Return(reward + value, jnp.zeros_like(below.proofs_left), revision)


@dataclasses.dataclass(frozen=True)
class BackUpWithProofs:
    """A `PathUpdate` whose message is a `Return`. Nodes that are not exact get `sampled`."""

    sampled: BackUp
    reach = _MOST_PROOFS + 1

    def relay(self, totals: Totals, facts: Facts, context: Any) -> Partial:
        # Another leaf of the same call may have proven the node since this path was chosen.
        known = totals.mean_return, jnp.zeros_like(facts.discount)
        return Partial(
            _relayed, *where_rows(totals.is_exact, known, (facts.reward, facts.discount))
        )

    @property
    def reads_updated_child(self) -> bool:
        return self.sampled.reads_updated_child

    def needs_context(self, message: Return) -> Bool[Array, "..."] | bool:
        return self.sampled.needs_context(message.value) or message.is_exact

    def context(self, tables: Tables, t: Array, node: Array, below: Array) -> tuple[Siblings, Any]:
        prior, child, facts = read((tables.prior, tables.child, tables.facts), tables.row(t, node))
        child = child.astype(jnp.int32)
        children = read_children(tables.totals, tables.row(t), child)
        is_other = (prior >= 0) & ((child <= 0) | (child != below[..., None]))
        is_exact = is_other & children.is_exact
        summarize = with_joint_reductions(self._summarize)
        siblings = summarize(facts, prior, children.mean_return, is_other, is_exact)
        return siblings, self.sampled.context(tables, t, node, below)

    def _summarize(
        self, facts: Facts, prior: Array, returns: Array, is_other: Array, is_exact: Array
    ) -> Siblings:
        own = jnp.where(is_exact, own_value(returns, facts.player[..., None]), _LOWEST)
        top = own.max(-1)
        if returns.shape[-1] == 1:
            value = own_value(top[..., None], facts.player)[..., None]
        else:
            best = jnp.argmax(own, -1)[..., None, None]
            value = jnp.take_along_axis(returns, best, -2, mode="promise_in_bounds")[..., 0, :]
        mass = jnp.zeros_like(top)
        if self.sampled.selector.chance:
            weights = jnp.where(is_exact, prior, 0)
            expected, mass = (weights[..., None] * returns).sum(-2), weights.sum(-1)
            value = where_rows(has(facts.flags, CHANCE), expected, value)
        unsettled = (is_other & ~is_exact).sum(-1, dtype=jnp.int32)
        return Siblings(unsettled == 0, value, jnp.where(top > _LOWEST, mass, -1))

    def _proof(self, facts: Facts, others: Siblings, below: Return) -> tuple[Array, Array]:
        """Whether an exact return from below proves the node, and the value that it then has."""
        selector = self.sampled.selector
        own, rival = (own_value(x.value, facts.player) for x in (below, others))
        value = where_rows((others.mass >= 0) & (rival > own), others.value, below.value)
        is_proven = others.are_exact & ~has(facts.flags, TRUNCATED)
        if selector.max_return is not None:
            is_proven |= (own >= selector.max_return) & ~has(facts.flags, CHANCE)
        if selector.chance:
            rest = 1 - jnp.maximum(others.mass, 0)
            expected = others.value + rest[..., None] * below.value
            value = where_rows(has(facts.flags, CHANCE), expected, value)
        return is_proven & below.is_exact, value

    def step(
        self, totals: Totals, facts: Facts, context: tuple[Siblings, Any], below: Return
    ) -> tuple[Totals, Return]:
        was_exact, count = totals.is_exact, totals.visits.astype(jnp.float32)
        is_proven, proven_value = self._proof(facts, context[0], below)
        is_exact = was_exact | is_proven | has(facts.flags, TERMINAL)
        value = where_rows(is_proven, proven_value, below.value)

        revised, revision = _revised(totals, facts, below.revision)
        sampled, _ = self.sampled.step(revised, facts, context[1], value)

        returns = where_rows(was_exact, totals.mean_return, edge_return(facts, value))
        known = totals.value_sum / jnp.maximum(count, 1)
        own = jnp.where(was_exact & ~is_proven, known, own_value(value, facts.player))
        exact = with_value(sampled, facts, own, returns)
        exact = exact._replace(squares=totals.squares).marked_exact()
        revision = where_rows(is_exact, count[..., None] * (returns - totals.mean_return), revision)
        left = jnp.where(below.proofs_left < 0, _MOST_PROOFS, jnp.maximum(below.proofs_left - 1, 0))
        return where_rows(is_exact, exact, sampled), Return(
            returns, left * is_exact.astype(jnp.int32), revision
        )
