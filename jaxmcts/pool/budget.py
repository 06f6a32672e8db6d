"""Turns limits on a tree's nodes and bytes into a capacity, from the sizes of the pool's arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxmcts.checks import count_option
from jaxmcts.pool.state import Pool
from jaxmcts.tree import MAX_NODES


class Footprint(NamedTuple):
    """The bytes of one tree's share of a pool."""

    fixed: int
    """Slots, key and settings."""
    per_node: int

    @classmethod
    def of(cls, pool: Pool) -> "Footprint":
        """Measures a pool, or its shapes."""

        def share(arrays: object) -> int:
            sizes = (math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))
            return -(-sum(sizes) // pool.num_trees)

        tables = share(pool.forest) - share(pool.forest.tables.size)
        return cls(share(pool) - tables, tables // pool.capacity)

    def nodes_in(self, size: int) -> int:
        """How many nodes fit in `size` bytes."""
        return (int(size) - self.fixed) // self.per_node


@dataclasses.dataclass(frozen=True)
class Budget:
    """Limits for each tree, with 0 for none."""

    max_nodes: int
    max_bytes: int
    shapes: Callable[[int], Pool]
    """The shapes of the pool at a capacity."""

    def __post_init__(self) -> None:
        count_option("max_nodes_per_tree", self.max_nodes, 0)
        count_option("max_tree_bytes", self.max_bytes, 0)
        if self.max_bytes and self.max_bytes < sum(self.smallest):
            raise ValueError(
                f"max_tree_bytes={self.max_bytes} is below the {sum(self.smallest)} bytes of a"
                " tree that holds only its root"
            )

    @functools.cached_property
    def smallest(self) -> Footprint:
        """The footprint of a small tree. A large one has wider indices."""
        return Footprint.of(self.shapes(1))

    @functools.cached_property
    def nodes_in_bytes(self) -> float:
        """The most nodes that `max_bytes` holds."""
        if not self.max_bytes:
            return math.inf
        nodes = self.smallest.nodes_in(self.max_bytes)
        return Footprint.of(self.shapes(min(nodes, self._indexable))).nodes_in(self.max_bytes)

    @functools.cached_property
    def _indexable(self) -> int:
        return MAX_NODES // self.shapes(1).num_trees

    @functools.cached_property
    def nodes(self) -> int:
        """The highest capacity within both limits."""
        return int(min(self.max_nodes or math.inf, self.nodes_in_bytes, self._indexable))
