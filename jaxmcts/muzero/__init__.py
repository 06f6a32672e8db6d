"""Search with a learned model, through mctx's interface: `import jaxmcts.muzero as mctx`."""

from jaxmcts.muzero.interface import (
    ChanceRecurrentFnOutput,
    DecisionRecurrentFnOutput,
    GumbelMuZeroExtraData,
    LoopFn,
    PolicyOutput,
    RecurrentFn,
    RecurrentFnOutput,
    RecurrentState,
    RootFnOutput,
)
from jaxmcts.muzero.policies import (
    gumbel_muzero_policy,
    muzero_policy,
    rmcts_policy,
    stochastic_muzero_policy,
)
from jaxmcts.muzero.qtransforms import (
    qtransform_by_min_max,
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
)
from jaxmcts.muzero.search_tree import SearchSummary, Tree

__all__ = [
    "ChanceRecurrentFnOutput",
    "DecisionRecurrentFnOutput",
    "GumbelMuZeroExtraData",
    "LoopFn",
    "PolicyOutput",
    "RecurrentFn",
    "RecurrentFnOutput",
    "RecurrentState",
    "RootFnOutput",
    "SearchSummary",
    "Tree",
    "gumbel_muzero_policy",
    "muzero_policy",
    "qtransform_by_min_max",
    "qtransform_by_parent_and_siblings",
    "qtransform_completed_by_mix_value",
    "rmcts_policy",
    "stochastic_muzero_policy",
]
