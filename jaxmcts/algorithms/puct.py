"""AlphaZero's search."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.batch import Batch
from jaxmcts.checks import check_range
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import search_by_rule
from jaxmcts.result import SearchResult
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PuctRule:
    """Scores an edge by `Q + c_puct * prior * sqrt(N) / (1 + n)`."""

    c_puct: Float[Array, ""]
    first_play: str = dataclasses.field(metadata={"static": True})
    scores_keep_order: ClassVar[bool] = False

    @classmethod
    def for_batch(cls, batch: Batch, c_puct: Any, first_play: str) -> "PuctRule":
        """Each root's rule, from users' values."""
        check_range("c_puct", c_puct)
        if first_play not in ("parent", "zero"):
            raise ValueError(f'first_play must be "parent" or "zero", got {first_play!r}')
        return cls(batch.option("c_puct", c_puct), first_play)

    def score(self, node: Node) -> Float[Array, "K"]:
        visits, total = node.visits.astype(jnp.float32), node.total_visits.astype(jnp.float32)
        untried = node.value if self.first_play == "parent" else 0
        q_value = jnp.where(node.visits > 0, node.q_value, untried)
        return q_value + self.c_puct * jnp.sqrt(total) * node.prior / (1 + visits)

    def untried_order(self, node: Node) -> Float[Array, "K"]:
        return jnp.where(self.c_puct > 0, node.prior, 0)


def puct(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    c_puct: ArrayLike = 1.5,
    first_play: str = "parent",
    leaves_per_call: int = 1,
    virtual_loss: ArrayLike = 1.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    capacity: int | None = None,
) -> SearchResult:
    """Searches by PUCT (Silver et al., 2018), and by Max^n with three or more players.

    Each simulation follows the legal action with the highest
    `Q + c_puct * prior * sqrt(N) / (1 + n)`, where `Q` is the mean return for the mover. Ties go
    to the lowest id. Options that are numbers may be traced, and may be given one a root.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape, or a `Tree` to continue.
        key: One key, or one a root.
        num_simulations: New simulations a root. A new root's own evaluation is one of them.
        c_puct: The weight of exploration, on the scale of the values.
        first_play: An unvisited action's `Q`: the node's mean value ("parent"), or "zero".
        leaves_per_call: Leaves of each tree in one evaluator call.
        virtual_loss: What a pending path costs on each of its edges, with several leaves a call.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        temperature: `action` is drawn from `policy ** (1 / temperature)`. 0 takes the most
            visits, then the highest prior, then the lowest id.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration. None is 10 over the number of legal actions.
        capacity: Nodes a tree. None makes room for every simulation, so a continued tree grows:
            fix it to keep one shape inside `scan`.

    Returns:
        A result whose `policy` is the visit shares.
    """
    return search_by_rule(
        *(game, evaluate, roots, key),
        lambda batch: PuctRule.for_batch(batch, c_puct, first_play),
        num_simulations=num_simulations,
        leaves_per_call=leaves_per_call,
        virtual_loss=virtual_loss,
        max_actions=max_actions,
        truncate=truncate,
        temperature=temperature,
        dirichlet_fraction=dirichlet_fraction,
        dirichlet_alpha=dirichlet_alpha,
        capacity=capacity,
    )
