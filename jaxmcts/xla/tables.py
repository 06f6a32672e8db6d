"""A batch of trees as the engine stores it: one row for each node, with its numbers packed."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.shapes import Array, Float, Int
from jaxmcts.tree import Tree
from jaxmcts.xla.encodings import Bits, Packed, decoded
from jaxmcts.xla.indexing import read


class Facts(NamedTuple):
    """What is set when a node is made. `Tree` describes the fields."""

    reward: Float[Array, "... V"]
    discount: Float[Array, "..."]
    player: Int[Array, "..."]
    parent_player: Int[Array, "..."]
    """The parent's mover, or at the root its own."""
    flags: Int[Array, "..."]
    parent: Int[Array, "..."]
    action: Int[Array, "..."]
    estimate: Float[Array, "..."]


class Totals(NamedTuple):
    """What each simulation through a node adds to. `Tree` describes the fields."""

    visits: Int[Array, "..."]
    return_sum: Float[Array, "..."]
    value_sum: Float[Array, "..."]
    pending: Any
    """Paths through the node that await their backup. None in a search of one leaf at a time.

    It is negated while the node is *closed*: every leaf that could be selected below it is pending.
    """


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
    def of(cls, tree: Tree, pending: Int[Array, "T N"] | None = None) -> "Tables":
        """The tables of `T` trees, which count pending paths only if some counts are given."""
        above = jnp.take_along_axis(tree.player, jnp.maximum(tree.parent, 0), 1, mode="clip")
        fields = tree._asdict() | {"parent_player": above, "pending": pending, "size": None}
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
        fields = decoded(self.facts)._asdict() | decoded(self.totals)._asdict()
        fields |= {"state": decoded(self.state), "prior": self.prior, "child": self.child}
        fields |= {"action_id": self.action_id}
        return split_tree_axis(fields, (*self.size.shape, self.capacity))

    def tree(self) -> Tree:
        """The trees in their public form."""
        fields = self.by_tree() | {"size": self.size}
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
