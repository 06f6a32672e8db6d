"""What the engine asks of a schedule. Every schedule grows the same trees.

| Schedule | Finds a leaf by | Serves |
|---|---|---|
| `Descent` | Scoring each node on the way down | A CPU |
| `StoredChoices` | Following each node's stored choice | A CPU, for new trees and one leaf a call |
| `Frontiers` | Reading it from the root | Accelerators |

A schedule knows tables, loops and XLA, and no formula. Those come as a `Selector` and as
`PathUpdate`s, whose arrays may have any leading axes.
"""

from typing import Any, NamedTuple, Protocol

from jaxmcts.shapes import Array, Bool, Float, Int
from jaxmcts.xla.indexing import On
from jaxmcts.xla.tables import Facts, Tables, Totals


class Forest(NamedTuple):
    """Trees that are being searched."""

    tables: Tables
    index: Any
    """What the schedule stores to find leaves."""


class ShortList(NamedTuple):
    """Some of a node's edges."""

    edge: Int[Array, "... W"]
    child: Int[Array, "... W"]
    prior: Float[Array, "... W"]


class Selector(Protocol):
    """Chooses edges. `t` and `node` are arrays of one shape."""

    @property
    def max_depth(self) -> int | None:
        """The most edges between a root and a leaf."""

    @property
    def is_ordered(self) -> bool:
        """Whether the rule tries a node's untried edges in a fixed order."""

    @property
    def proves(self) -> bool:
        """Whether backups also prove values."""

    @property
    def root_width(self) -> int | None:
        """The most edges that a new root will visit, if that is known."""

    @property
    def has_root_rule(self) -> bool:
        """Whether roots are scored by another formula than the other nodes."""

    def choose(
        self,
        tables: Tables,
        t: Array,
        node: Array,
        is_root: bool | None = None,
        edges: ShortList | None = None,
    ) -> Int[Array, "..."]:
        """The edge that the next simulation takes from each node. `is_root` may be left unknown."""

    def next_untried(self, tables: Tables, t: Array, node: Array) -> tuple[Array, Array, Array]:
        """Below the root, the next untried edge, its prior, and the summed prior of the others."""

    def root_order(self, tables: Tables) -> Float[Array, "T K"]:
        """With a `root_width`, ranks under which the edges that will be visited come first."""


class PathUpdate(Protocol):
    """A change to every node of a path, where each node passes a message to its parent."""

    @property
    def reads_updated_child(self) -> bool:
        """Whether `context` must wait until the path's child has been updated."""

    def step(self, totals: Totals, facts: Facts, context: Any, message: Any) -> tuple[Totals, Any]:
        """A node's new totals, and its message. This is a few operations on single numbers."""

    def context(self, tables: Tables, t: Array, node: Array, below: Array) -> Any:
        """What `step` must know besides, such as of the edges that do not lead to `below`."""

    @property
    def reach(self) -> int:
        """How many nodes at the start of a path need `step` to find their messages."""

    def relay(self, totals: Totals, facts: Facts, context: Any) -> Any:
        """For a node beyond those, a cheap function from its child's message to its own.

        It is a pytree, as `jax.tree_util.Partial` is. An accelerator repeats it many times.
        """

    def needs_context(self, message: Any) -> Bool[Array, "..."] | bool:
        """Whether `step` will use `context`. It may get zeros otherwise.

        Unless this is a plain True, an update with a `reach` needs none beyond that.
        """


class Schedule(Protocol):
    """A way to walk trees. `t` is one tree on a CPU, and all trees on an accelerator."""

    @property
    def selector(self) -> Any:
        """The engine's `Selector`."""

    def prepare(self, forest: Forest) -> Forest:
        """Does what is needed for all trees before leaves are found."""

    def find_leaf(self, forest: Forest, t: Array, on: On) -> tuple[Forest, Array, Array]:
        """The node and the edge at which a descent from an open root ends."""

    def add_nodes(self, forest: Forest, t: Array, node: Array, parent: Array, on: On) -> Forest:
        """Takes note of new nodes. On an accelerator, `t` may name a tree several times."""

    def update_path(
        self, forest: Forest, t: Array, node: Array, update: PathUpdate, message: Any
    ) -> Forest:
        """Applies an update from `node` up to the root. Node -1 changes nothing."""
