"""PUCT trees that hand out their leaves and take the evaluations back later.

These functions are pure, and work under `jit`, `vmap` and `scan`. `jaxmcts.MctsPool` wraps them
for evaluators outside JAX.
"""

from jaxmcts.pool.backup import Fault, abort_search, cancel_leaves, expand_and_backup
from jaxmcts.pool.roots import RootPolicy, RootValues, advance, root_policy, root_values
from jaxmcts.pool.selection import Selection, select_leaves
from jaxmcts.pool.state import Pool, PoolStats, configure_search, init, resize, search_stats

__all__ = [
    "Fault",
    "Pool",
    "PoolStats",
    "RootPolicy",
    "RootValues",
    "Selection",
    "abort_search",
    "advance",
    "cancel_leaves",
    "configure_search",
    "expand_and_backup",
    "init",
    "resize",
    "root_policy",
    "root_values",
    "search_stats",
    "select_leaves",
]
