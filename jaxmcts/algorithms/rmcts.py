"""Recursive Monte-Carlo tree search (Frankston and Howard, arXiv 2601.01301)."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxmcts.algorithms.adaptive_rmcts import AdaptiveAllocator
from jaxmcts.algorithms.posterior import Posterior, Weighing, regularized_posterior
from jaxmcts.allocator import Allocator, Branching, Summary, with_estimate
from jaxmcts.arrays import normalized, weighted_mean
from jaxmcts.batch import Batch
from jaxmcts.checks import check_range, chunk_option, count_option
from jaxmcts.game import Game, extras
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import search_by_allocator
from jaxmcts.result import SearchResult
from jaxmcts.rule import Node
from jaxmcts.shapes import Array, Float, Int

# The default `c_puct`, in standard deviations of the returns. Fitted on Connect-4 and Othello.
_DEVIATIONS, _ADAPTIVE_DEVIATIONS = 2.5, 2.1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaperAllocator:
    """The paper's algorithm, for a node with a budget of `N` simulations.

    1. A terminal node returns its payoff.
    2. Otherwise one simulation buys the prior and the value `v0`.
    3. The other `T = N - 1` are split among the actions by systematic sampling of the prior.
    4. Each action with a share is searched in the same way, which gives its `Q`.
    5. The policy is the posterior over those actions, with `lam = c_puct / sqrt(T)`.
    6. The node's value is `(v0 + T * sum(policy * Q)) / N`.

    The engine does steps 1, 2 and 4, and draws the sample.
    """

    weigh: Weighing
    rounds: ClassVar[int] = 1

    def offer(self, remaining: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        return remaining

    def accept(self, share: Int[Array, ""], round: Int[Array, ""]) -> Int[Array, ""]:
        return share

    def split(self, node: Branching, budget: Float[Array, ""]) -> Float[Array, "K"]:
        """Step 3."""
        return node.prior

    def combine(self, node: Branching) -> Summary:
        """Steps 5 and 6. A chance node takes the mean over its sample instead."""
        spent = node.visits.sum()
        lam = self.weigh.unit(node, node.q_value, node.tried) * lax.rsqrt(jnp.maximum(spent, 1))
        weights = self.weigh(jnp.where(node.tried, node.prior, 0), node.q_value, lam)
        weights = jnp.where(node.is_chance, node.visits, weights)
        mean = weighted_mean(weights, node.returns)
        return Summary(normalized(weights), with_estimate(mean, node.estimate, spent))

    def decide(self, root: Node, policy: Float[Array, "K"]) -> Float[Array, "K"]:
        return self.weigh.final_policy(root, policy)


def allocator_for(weigh: Weighing, rounds: int, max_return: float | None = None) -> Allocator:
    """The paper's allocator for one round, and the adaptive one for more."""
    return PaperAllocator(weigh) if rounds == 1 else AdaptiveAllocator(weigh, rounds, max_return)


def rmcts(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    c_puct: ArrayLike | None = None,
    rounds: int = 1,
    posterior: Posterior = regularized_posterior,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    skip_repeats: bool = True,
    chunk_sizes: Sequence[int] | None = None,
    budget: ArrayLike | None = None,
) -> SearchResult:
    """Searches by RMCTS (Frankston and Howard, arXiv 2601.01301).

    A node spends one simulation on its evaluation and splits the rest among its actions by the
    prior. Its value is its children's returns, weighed by a posterior policy. The tree grows
    breadth-first, and all roots share evaluator calls. Options that are numbers may be traced,
    and may be given one a root.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape.
        key: One key, or one a root.
        num_simulations: The budget of each root, its own evaluation included.
        c_puct: The posterior's `lam` is `c_puct / sqrt(visits)`, on the scale of the values. None
            takes it from the spread of the returns, and drops moves that are clearly worse.
        rounds: Parts in which the budget is spent, each where the earlier ones found good
            returns, and each in about one evaluator call. 1 is the paper's algorithm, and 27
            is as strong as PUCT. With more than 1, exact wins and losses are proven.
        posterior: `(prior, q, lam) -> weights` for one node, such as `softmax_posterior`.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        temperature: `action` is drawn from `policy ** (1 / temperature)`. 0 takes the highest.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration. None is 10 over the number of legal actions.
        skip_repeats: Evaluate a position once however often it occurs, if the game has a
            `position_key` and the evaluator does not read `leaves.key`. Results do not change.
        chunk_sizes: The row counts with which the evaluator may be called, each compiled once.
            None suits the device. Results do not change.
        budget: As in `mcts`.

    Returns:
        A result whose `policy` is the root's posterior.

    Example:
        >>> game, key = jaxmcts.games.ConnectFour(), jax.random.key(0)
        >>> root = functools.reduce(game.step, [0, 6, 0, 6, 0, 5], game.init(key))
        >>> result = jaxmcts.rmcts(game, jaxmcts.uniform_evaluator(game), root, key,
        ...                        num_simulations=256, rounds=8)
        >>> int(result.action), float(result.value)
        (0, 1.0)
    """
    num_simulations = count_option("num_simulations", num_simulations)
    rounds = min(count_option("rounds", rounds), num_simulations)
    scale = "deviation" if c_puct is None else "values"
    if c_puct is None:
        c_puct = _DEVIATIONS if rounds == 1 else _ADAPTIVE_DEVIATIONS
    check_range("c_puct", c_puct)

    def allocators_for(batch: Batch) -> Allocator:
        weigh = Weighing(batch.option("c_puct", c_puct), posterior, scale)
        return allocator_for(weigh, rounds, extras(game).max_return)

    return search_by_allocator(
        *(game, evaluate, roots, key, allocators_for),
        num_simulations=num_simulations,
        max_actions=max_actions,
        truncate=truncate,
        temperature=temperature,
        dirichlet_fraction=dirichlet_fraction,
        dirichlet_alpha=dirichlet_alpha,
        skip_repeats=skip_repeats,
        chunk_sizes=chunk_option(chunk_sizes),
        budget=budget,
    )
