"""The changes that a simulation makes along its path, from the leaf up to the root."""

import dataclasses

import jax.numpy as jnp

from jaxmcts.engine.selection import is_open
from jaxmcts.shapes import Array, Bool, Float
from jaxmcts.tree import own_value
from jaxmcts.xla.indexing import read, read_children
from jaxmcts.xla.tables import Facts, Tables, Totals


class _WithoutSiblings:
    """A `PathUpdate` in which a node needs nothing of its other edges."""

    def siblings(self, tables: Tables, t: Array, node: Array, below: Array) -> None:
        return None

    def needs_siblings(self, message: object) -> bool:
        return False


def _released(totals: Totals) -> Totals:
    """One pending path fewer, which also opens a closed node. A new leaf has counted none."""
    return totals._replace(pending=jnp.maximum(abs(totals.pending) - 1, 0))


@dataclasses.dataclass(frozen=True)
class BackUp(_WithoutSiblings):
    """Adds a visit and its return. The message is the return that is still to come."""

    was_pending: bool

    def step(
        self, totals: Totals, facts: Facts, siblings: None, value: Float[Array, "... V"]
    ) -> tuple[Totals, Float[Array, "... V"]]:
        edge_return = facts.reward + facts.discount[..., None] * value
        totals = totals._replace(
            visits=totals.visits + 1,
            value_sum=totals.value_sum + own_value(value, facts.player),
            return_sum=totals.return_sum + own_value(edge_return, facts.parent_player),
        )
        return _released(totals) if self.was_pending else totals, edge_return


class AddVirtualLoss:
    """Counts a pending path. The message is whether the edge that it comes by is now closed."""

    def siblings(self, tables: Tables, t: Array, node: Array, below: Array) -> Bool[Array, "..."]:
        """Whether any other edge is open."""
        prior, child = read((tables.prior, tables.child), tables.row(t, node))
        child = child.astype(jnp.int32)
        pending = read_children(tables.totals, tables.row(t), child).pending
        is_other = (child == 0) | (child != below[..., None])
        return (is_other & is_open(prior, child, pending)).any(-1)

    def needs_siblings(self, closed: Bool[Array, "..."]) -> Bool[Array, "..."]:
        return closed

    def step(
        self, totals: Totals, facts: Facts, others_open: Array, closed: Bool[Array, "..."]
    ) -> tuple[Totals, Bool[Array, "..."]]:
        closed, count = closed & ~others_open, totals.pending + 1
        return totals._replace(pending=jnp.where(closed, -count, count)), closed


class RemoveVirtualLoss(_WithoutSiblings):
    """Forgets a pending path. There is no message."""

    def step(
        self, totals: Totals, facts: Facts, siblings: None, message: None
    ) -> tuple[Totals, None]:
        return _released(totals), None
