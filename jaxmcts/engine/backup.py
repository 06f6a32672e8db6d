"""The changes that a simulation makes along its path, from the leaf up to the root."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxmcts.arrays import weighted_mean, where_rows
from jaxmcts.engine.selection import Selector, Stored, is_open
from jaxmcts.shapes import Array, Bool, Float
from jaxmcts.tree import CHANCE, TERMINAL, has, own_value
from jaxmcts.xla.indexing import read, read_children
from jaxmcts.xla.tables import Facts, Tables, Totals


def _released(totals: Totals) -> Totals:
    """One pending path fewer, which also opens a closed node. A new leaf has counted none."""
    if totals.pending is None:
        return totals
    return totals._replace(pending=jnp.maximum(abs(totals.pending) - 1, 0))


def _add(total: Array, lost: Array, amount: Array) -> tuple[Array, Array]:
    """Kahan's summation. `lost` is what rounding has left out of `total` so far."""
    amount = amount + lost
    larger = total + amount
    return larger, amount - (larger - total)


def edge_return(facts: Facts, value: Float[Array, "... V"]) -> Float[Array, "... V"]:
    """The return of the edge that leads to a node of this value."""
    return facts.reward + facts.discount[..., None] * value


def with_value(totals: Totals, facts: Facts, own: Array, returns: Float[Array, "... V"]) -> Totals:
    """The totals as if every visit had found the mover's value `own`, and this edge return."""
    count = totals.visits.astype(jnp.float32)
    return totals._replace(
        value_sum=count * own,
        return_sum=count * own_value(returns, facts.parent_player),
        mean_return=returns,
    )


def _visited(totals: Totals, facts: Facts, value: Array, returns: Array) -> Totals:
    """The totals after one more visit."""
    own, count = own_value(value, facts.player), totals.visits.astype(jnp.float32)
    value_sum, value_lost = _add(totals.value_sum, totals.value_lost, own)
    for_parent = own_value(returns, facts.parent_player)
    return_sum, return_lost = _add(totals.return_sum, totals.return_lost, for_parent)
    squares, mean, share = totals.squares, totals.mean_return, 1 / (count + 1)
    if squares is not None:  # Welford's update.
        miss = own - totals.value_sum / jnp.maximum(count, 1)
        squares += miss * miss * (count * share)
    if mean is not None and mean.shape[-1] == 1:  # The compensated sum is more accurate.
        mean = own_value((return_sum * share)[..., None], facts.parent_player)[..., None]
    elif mean is not None:
        mean += (returns - mean) * share[..., None]
    sums: Any = dict(value_sum=value_sum, return_sum=return_sum, squares=squares, mean_return=mean)
    lost: Any = dict(value_lost=value_lost, return_lost=return_lost)
    totals = totals._replace(tally=totals.tally + 1, **sums, **lost)
    return _released(totals.marked_exact(has(facts.flags, TERMINAL)))


@dataclasses.dataclass(frozen=True)
class BackUp:
    """Adds a visit and its return. The message is the return that is still to come.

    A rule may also remember that return, or replace the node's mean with a value of its own.
    """

    selector: Selector
    reach = 0

    def relay(self, totals: Totals, facts: Facts, context: Any) -> Partial:
        return Partial(edge_return, facts)

    @property
    def reads_updated_child(self) -> bool:
        return hasattr(self.selector.rule, "backup")

    def needs_context(self, message: Any) -> bool:
        return self.reads_updated_child or hasattr(self.selector.rule, "remember")

    def context(self, tables: Tables, t: Array, node: Array, below: Array) -> Any:
        """Each node's rule if it remembers, and the value that its backup gives if it has one."""
        rule = read(self.selector.rule, t) if hasattr(self.selector.rule, "remember") else None
        if not self.reads_updated_child:
            return rule, None
        return rule, (below > 0, self.selector.at_nodes(_value_by_rule, tables, t, node))

    def step(
        self, totals: Totals, facts: Facts, context: Any, value: Float[Array, "... V"]
    ) -> tuple[Totals, Float[Array, "... V"]]:
        (rule, by_rule), returns = context or (None, None), edge_return(facts, value)
        if rule is not None:
            remember = _remember
            for _ in range(totals.visits.ndim):
                remember = jax.vmap(remember)
            for_parent = own_value(returns, facts.parent_player)
            totals = totals._replace(
                memory=remember(rule, totals.memory, totals.visits, for_parent)
            )
        totals = _visited(totals, facts, value, returns)
        if by_rule is not None:
            is_inner, value = by_rule  # A leaf keeps the evaluator's value.
            own = own_value(value, facts.player)
            changed = with_value(totals, facts, own, edge_return(facts, value))
            totals = where_rows(is_inner, changed, totals)
        return totals, returns


def _remember(rule: Any, memory: Any, visits: Array, edge_return: Array) -> Any:
    return rule.remember(where_rows(visits > 0, memory, rule.blank_memory), edge_return)


def _value_by_rule(selector: Selector, stored: Stored) -> Float[Array, "V"]:
    """One node's value for every player, from its rule's `backup` and its children's returns."""
    node = dataclasses.replace(selector, virtual_loss=None).view(stored, stored.node == 0)
    node = node.replace(total_visits=node.total_visits + 1)
    returns, visits = stored.children.mean_return, node.visits.astype(jnp.float32)
    player, mean = stored.facts.player, weighted_mean(visits, returns)

    def backup(q_value: Array) -> Array:
        return selector.rule.backup(node.replace(q_value=q_value))

    if len(mean) == 1:
        value = own_value(backup(node.q_value)[None], player)[None]
    else:
        # The others' returns are weighed as the mover's are, by the value's slope in each Q. For a
        # maximum, that is Max^n.
        own, slopes = jax.value_and_grad(backup)(node.q_value)
        slopes = jnp.where((visits > 0) & (slopes > 0) & (slopes < jnp.inf), slopes, 0)
        others = jnp.where(slopes.sum() > 0, weighted_mean(slopes, returns), mean)
        value = jnp.where(jax.lax.iota(jnp.int32, len(mean)) == player, own, others)
    return jnp.where(has(stored.facts.flags, CHANCE), mean, value)


class AddVirtualLoss:
    """Counts a pending path. The message is whether the edge that it comes by is now closed."""

    reads_updated_child, reach = False, 0

    def relay(self, totals: Totals, facts: Facts, others_open: Array) -> Partial:
        return Partial(jnp.logical_and, ~others_open)

    def context(self, tables: Tables, t: Array, node: Array, below: Array) -> Bool[Array, "..."]:
        """Whether any other edge is open."""
        prior, child = read((tables.prior, tables.child), tables.row(t, node))
        child = child.astype(jnp.int32)
        pending = read_children(tables.totals, tables.row(t), child).pending
        is_other = (child == 0) | (child != below[..., None])
        return (is_other & is_open(prior, child, pending)).any(-1)

    def needs_context(self, closed: Bool[Array, "..."]) -> Bool[Array, "..."]:
        return closed

    def step(
        self, totals: Totals, facts: Facts, others_open: Array, closed: Bool[Array, "..."]
    ) -> tuple[Totals, Bool[Array, "..."]]:
        closed, count = closed & ~others_open, totals.pending + 1
        return totals._replace(pending=jnp.where(closed, -count, count)), closed


class RemoveVirtualLoss:
    """Forgets a pending path. There is no message."""

    reads_updated_child, reach = False, 0

    def relay(self, totals: Totals, facts: Facts, context: None) -> Partial:
        return Partial(lambda message: message)

    def context(self, tables: Tables, t: Array, node: Array, below: Array) -> None:
        return None

    def needs_context(self, message: None) -> bool:
        return False

    def step(
        self, totals: Totals, facts: Facts, context: None, message: None
    ) -> tuple[Totals, None]:
        return _released(totals), None
