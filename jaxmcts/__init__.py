"""Functional tree search for JAX."""

from jaxmcts import pool
from jaxmcts.conformance import check_game
from jaxmcts.core.leaves import Evaluator, Leaves
from jaxmcts.core.posterior import regularized_posterior, softmax_posterior
from jaxmcts.core.result import SearchResult, Stats, Status
from jaxmcts.core.tree import Tree
from jaxmcts.evaluators import rollout_evaluator, uniform_evaluator
from jaxmcts.game import Game
from jaxmcts.inspection import principal_variation, search_memory, tree_bytes
from jaxmcts.pool.host import MctsPool
from jaxmcts.search.belief import belief_search
from jaxmcts.search.gumbel import gumbel
from jaxmcts.search.puct import puct
from jaxmcts.search.reuse import advance, new_tree
from jaxmcts.search.rmcts import rmcts
from jaxmcts.truncation import Truncation, truncate_actions, truncation_backend
from jaxmcts.view import view_tree

__all__ = [
    "Evaluator",
    "Game",
    "Leaves",
    "MctsPool",
    "SearchResult",
    "Stats",
    "Status",
    "Tree",
    "Truncation",
    "advance",
    "belief_search",
    "check_game",
    "gumbel",
    "new_tree",
    "pool",
    "principal_variation",
    "puct",
    "regularized_posterior",
    "rmcts",
    "rollout_evaluator",
    "search_memory",
    "softmax_posterior",
    "tree_bytes",
    "truncate_actions",
    "truncation_backend",
    "uniform_evaluator",
    "view_tree",
]
