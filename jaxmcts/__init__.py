"""Functional tree search for JAX."""

from jaxmcts import pool
from jaxmcts.algorithms.belief import belief_search
from jaxmcts.algorithms.gumbel import gumbel
from jaxmcts.algorithms.posterior import regularized_posterior, softmax_posterior
from jaxmcts.algorithms.puct import PuctRule, puct
from jaxmcts.algorithms.rmcts import rmcts
from jaxmcts.algorithms.self_scaling import SelfScalingRule
from jaxmcts.conformance import check_game
from jaxmcts.engine.reuse import advance, new_tree
from jaxmcts.evaluators import rollout_evaluator, uniform_evaluator
from jaxmcts.game import Game
from jaxmcts.inspection import principal_variation, search_memory, tree_bytes
from jaxmcts.leaves import Evaluator, Leaves
from jaxmcts.mcts import mcts
from jaxmcts.pool.host import MctsPool
from jaxmcts.result import SearchResult, Stats, Status
from jaxmcts.rule import Node, Rule, Start
from jaxmcts.tree import Tree
from jaxmcts.truncation import Truncation, truncate_actions, truncation_backend
from jaxmcts.view import view_tree

__all__ = [
    "Evaluator",
    "Game",
    "Leaves",
    "MctsPool",
    "Node",
    "PuctRule",
    "Rule",
    "SearchResult",
    "SelfScalingRule",
    "Start",
    "Stats",
    "Status",
    "Tree",
    "Truncation",
    "advance",
    "belief_search",
    "check_game",
    "gumbel",
    "mcts",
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
