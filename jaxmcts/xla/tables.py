"""A batch of trees as the engine stores it: one row for each node, with its numbers packed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.rule import is_built_in
from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.tree import PROVEN, TERMINAL, Tree, depths, has, own_value
from jaxmcts.xla.encodings import Bits, Packed, decoded
from jaxmcts.xla.indexing import read

_EXACT = np.int32(-(2**31))


class Facts(NamedTuple):
    """What is set when a node is made. `Tree` describes the fields."""

    reward: Float[Array, "... V"]
    discount: Float[Array, "..."]
    marks: Int[Array, "..."]
    """`flags`, `parent_player` and `player`, in a byte each. `marks_of` makes it."""
    parent: Int[Array, "..."]
    action: Int[Array, "..."]
    estimate: Float[Array, "..."]
    depth: Any
    """None for a built-in rule, which does not read it."""

    @property
    def flags(self) -> Int[Array, "..."]:
        """The bits of `Tree.flags`."""
        return self.marks & 0xFF

    @property
    def parent_player(self) -> Int[Array, "..."]:
        """The parent's mover, or at the root its own."""
        return self.marks >> 8 & 0xFF

    @property
    def player(self) -> Int[Array, "..."]:
        """The mover."""
        return self.marks >> 16


def marks_of(flags: Array, parent_player: Array, player: Array) -> Int[Array, "..."]:
    """`Facts.marks`. A row with fewer words takes an accelerator less memory."""
    return flags | (parent_player & 0xFF) << 8 | player << 16


class Totals(NamedTuple):
    """What each simulation through a node adds to. `Tree` describes the fields."""

    tally: Int[Array, "..."]
    """`visits`, with `is_exact` as the sign bit. Scoring a node then gathers one number fewer."""
    return_sum: Float[Array, "..."]
    value_sum: Float[Array, "..."]
    return_lost: Float[Array, "..."]
    """What rounding has left out of `return_sum`."""
    value_lost: Float[Array, "..."]
    squares: Any
    """None for a built-in rule that does not read deviations."""
    mean_return: Any
    """None where `return_sum` says the same, and neither proofs nor the rule's backup need it."""
    proofs: tuple[()] | None
    """Not None if the rule uses proofs. It holds no array."""
    memory: Any
    pending: Any
    """Paths through the node that await their backup. None in a search of one leaf at a time.

    It is negated while the node is *closed*: every leaf that could be selected below it is pending.
    """

    @property
    def visits(self) -> Int[Array, "..."]:
        """The simulations that reached the node."""
        return self.tally & ~_EXACT

    @property
    def is_exact(self) -> Bool[Array, "..."]:
        """Whether the node is proven or has been found to be terminal, so no descent enters it."""
        return self.tally < 0

    def marked_exact(self, on: Bool[Array, "..."] | bool = True) -> "Totals":
        """The totals with `is_exact` set."""
        return self._replace(tally=jnp.where(on, self.tally | _EXACT, self.tally))


def without_size(trees: Any) -> Any:
    """A named tuple without its `size`, the one field that has no entry for each node."""
    return trees._replace(size=None)


def merge_tree_axis(fields: Any) -> Any:
    """Arrays `[T N ...]` as `[T*N ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), fields)


def split_tree_axis(fields: Any, shape: tuple[int, ...]) -> Any:
    """Undoes `merge_tree_axis`, given `[... T N]`. `vmap` may have put axes in front."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[len(shape) - 1 :]), fields)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tables:
    """`T` trees of `N` nodes, where node `n` of tree `t` has row `t * N + n` of `M`."""

    state: Any
    facts: Packed
    totals: Packed
    prior: Float[Array, "M K"]
    child: Int[Array, "M K"]
    action_id: Int[Array, "M K"] | None
    size: Int[Array, "T"]
    capacity: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Tree, rule: Any, pending: Int[Array, "T N"] | None = None) -> "Tables":
        """The tables of `T` trees, with the totals that a rule uses.

        They count pending paths only if some counts are given.
        """
        above = jnp.take_along_axis(tree.player, jnp.maximum(tree.parent, 0), 1, mode="clip")
        is_custom = not is_built_in(rule)
        proves, has_spread = (getattr(rule, x, False) for x in ("uses_proofs", "is_scale_free"))
        has_vector = proves or hasattr(rule, "backup") or tree.reward.shape[-1] > 1
        is_exact = has(tree.flags, TERMINAL | PROVEN * proves) & (tree.visits > 0)
        fields = tree._asdict() | dict(
            marks=marks_of(tree.flags, above, tree.player),
            depth=depths(tree.parent) if is_custom else None,
            return_lost=tree.rounding[..., 1],
            value_lost=tree.rounding[..., 0],
            squares=tree.squares if is_custom or has_spread else None,
            mean_return=tree.mean_return if has_vector else None,
            tally=jnp.where(is_exact, tree.visits | _EXACT, tree.visits),
            proofs=() if proves else None,
            pending=pending,
            size=None,
        )
        fields = merge_tree_axis(fields)
        return cls(
            jax.tree.map(Bits.of, fields["state"]),
            Packed.of(Facts._make(fields[name] for name in Facts._fields)),
            Packed.of(Totals._make(fields[name] for name in Totals._fields)),
            prior=fields["prior"],
            child=fields["child"],
            action_id=fields["action_id"],
            size=tree.size,
            capacity=tree.capacity,
        )

    def by_tree(self) -> dict[str, Any]:
        """Every field by name, with the leading axes `T N`."""
        facts, totals = decoded((self.facts, self.totals))
        fields = facts._asdict() | totals._asdict()
        fields |= {"visits": totals.visits, "is_exact": totals.is_exact}
        fields |= {name: getattr(facts, name) for name in ("flags", "parent_player", "player")}
        fields |= {"state": decoded(self.state), "prior": self.prior, "child": self.child}
        fields |= {"action_id": self.action_id}
        return split_tree_axis(fields, (*self.size.shape, self.capacity))

    def tree(self) -> Tree:
        """The trees in their public form."""
        fields = self.by_tree() | {"size": self.size}
        fields["rounding"] = jnp.stack([fields["value_lost"], fields["return_lost"]], -1)
        fields["flags"] &= ~PROVEN
        if fields["proofs"] is not None:
            is_proven = fields["is_exact"] & ~has(fields["flags"], TERMINAL)
            fields["flags"] |= is_proven.astype(jnp.int32) * PROVEN
        if fields["squares"] is None:
            fields["squares"] = jnp.zeros_like(fields["value_sum"])
        if fields["mean_return"] is None:
            mean = fields["return_sum"] / jnp.maximum(fields["visits"], 1).astype(jnp.float32)
            fields["mean_return"] = own_value(mean[..., None], fields["parent_player"])[..., None]
        return Tree._make(fields[name] for name in Tree._fields)

    def row(self, t: Int[Array, "..."], node: Int[Array, "..."] | int = 0) -> Int[Array, "..."]:
        """A node's row."""
        return t * self.capacity + node

    @property
    def root_rows(self) -> Int[Array, "T"]:
        """Each root's row."""
        return self.row(jax.lax.iota(jnp.int32, len(self.size)))

    def at_roots(self, table: Any) -> Any:
        """Each root's row of a table."""
        return read(table, self.root_rows)

    def replace(self, **changes: Any) -> "Tables":
        """A copy with these tables changed."""
        return dataclasses.replace(self, **changes)
