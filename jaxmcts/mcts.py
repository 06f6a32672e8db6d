"""The entry of every search on a game: options, batch shapes, keys, root noise and the result."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.allocator import Allocator
from jaxmcts.batch import Batch, budget_option, run_flat
from jaxmcts.checks import check_range, count_option
from jaxmcts.custom_rule import rules_from, with_explicit_closures
from jaxmcts.engine.recursion import recurse
from jaxmcts.engine.reuse import blank_memory, continued
from jaxmcts.engine.selection import Selector
from jaxmcts.engine.simulation import simulate
from jaxmcts.game import Game
from jaxmcts.hashing import seeds_of
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import GameModel
from jaxmcts.noise import Exploration, Keys, noisy_prior
from jaxmcts.result import SearchResult, draw_edge, restore, summarize, visit_shares
from jaxmcts.rule import Node, Rule, decided, node_at, started
from jaxmcts.shapes import Array, Float
from jaxmcts.tree import Tree, edges_at, resize, with_memory


def mcts(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    rule: Rule | Callable[[Node], Float[Array, "K"]],
    num_simulations: int,
    leaves_per_call: int = 1,
    virtual_loss: ArrayLike = 1.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    capacity: int | None = None,
    max_depth: int | None = None,
    budget: ArrayLike | None = None,
) -> SearchResult:
    """Searches with a rule of your own.

    Each simulation follows the legal edge with the highest score, and ties go to the lowest id.
    Options that are numbers may be traced, and may be given one a root.

    Args:
        game: The rules of the game.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape, or a `Tree` to continue.
        key: One key, or one a root.
        rule: A function from one `Node` to its edges' scores, or a `Rule`. All roots share it.
        num_simulations: New simulations a root. A new root's own evaluation is one of them.
        leaves_per_call: Leaves of each tree in one evaluator call.
        virtual_loss: What a pending path costs on each of its edges, with several leaves a call.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        temperature: `action` is drawn from `policy ** (1 / temperature)`. 0 takes the rule's own
            move, or else the most visits, then the highest prior, then the lowest id.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration. None is 10 over the number of legal actions.
        capacity: Nodes a tree. None makes room for every simulation, so a continued tree grows:
            fix it to keep one shape inside `scan`.
        max_depth: The most edges between a root and a leaf, a chance outcome's included. A node
            that deep is evaluated again at each visit. None is no limit.
        budget: The simulations that a root really takes, from 1 to `num_simulations`. A new value
            compiles nothing, and the search ends when every root has had its own.

    Returns:
        A result whose `policy` is the rule's own, or else the visit shares.

    Example:
        >>> def ucb1(node):
        ...     bonus = jnp.sqrt(2 * jnp.log(node.total_visits) / jnp.maximum(node.visits, 1))
        ...     return jnp.where(node.visits > 0, node.q_value + bonus, 1e9)
        >>> game, key = jaxmcts.games.ConnectFour(), jax.random.key(0)
        >>> root = functools.reduce(game.step, [0, 6, 0, 6, 0, 5], game.init(key))
        >>> result = jaxmcts.mcts(game, jaxmcts.uniform_evaluator(game), root, key, rule=ucb1,
        ...                       num_simulations=64)
        >>> int(result.action)
        0
    """
    return search_by_rule(
        *(game, evaluate, roots, key),
        functools.partial(rules_from, rule),
        num_simulations=num_simulations,
        leaves_per_call=leaves_per_call,
        virtual_loss=virtual_loss,
        max_actions=max_actions,
        truncate=truncate,
        temperature=temperature,
        dirichlet_fraction=dirichlet_fraction,
        dirichlet_alpha=dirichlet_alpha,
        capacity=capacity,
        max_depth=max_depth,
        budget=budget,
    )


def is_rule(value: Any) -> bool:
    """Whether something is a rule, which takes one node, rather than a search, which takes four."""
    if hasattr(value, "score") or not callable(value):
        return hasattr(value, "score")
    try:
        inspect.signature(value).bind_partial(*range(4))
    except TypeError:
        return True
    return False


def as_search(search: Any) -> Callable[..., SearchResult]:
    """A search as it is, or `mcts` with a rule that is given in its place."""
    return functools.partial(mcts, rule=search) if is_rule(search) else search


def search_by_rule(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    rules_for: Callable[[Batch], Rule],
    *,
    num_simulations: int,
    leaves_per_call: int = 1,
    virtual_loss: Any = 1.0,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: Any = 0.0,
    dirichlet_fraction: Any = 0.0,
    dirichlet_alpha: Any = None,
    capacity: int | None = None,
    max_depth: int | None = None,
    budget: Any = None,
) -> SearchResult:
    """`mcts` with the rules, one a root, that `rules_for` makes."""
    model = GameModel(game, max_actions, truncate)
    count = count_option("num_simulations", num_simulations)
    slots = min(count_option("leaves_per_call", leaves_per_call), count)
    capacity = None if capacity is None else count_option("capacity", capacity)
    max_depth = None if max_depth is None else count_option("max_depth", max_depth)
    check_range("virtual_loss", virtual_loss)
    batch, roots = model.flatten_roots(roots)
    model.refuse_foresight()
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(
        roots: Any, keys: Keys, rules: Any, exploration: Exploration, loss: Array, budget: Any
    ) -> SearchResult:
        if isinstance(roots, Tree):
            tree, used = continued(roots, rules), roots.capacity
            tree = resize(tree, capacity or used + count)
        else:  # Capacity that the simulations cannot use is added afterwards.
            tree, used = model.init_tree(roots, min(capacity or count, count)), 1
            tree = with_memory(tree, blank_memory(rules))
        legal = model.root_mask(tree)
        wanted = jnp.full_like(tree.size, count) if budget is None else budget
        rules = started(rules, tree, legal, wanted, jax.random.clone(keys.noise))
        noise = exploration.noise(keys.noise, legal)
        selector = Selector(
            with_explicit_closures(rules, *legal.shape),
            seeds_of(keys.leaves),
            noise,
            virtual_loss=loss if slots > 1 else None,
            chance=model.has_chance,
            max_depth=max_depth,
            max_return=model.extras.max_return,
        )
        expand = functools.partial(model.expand, evaluate, model.padding())
        tree, spent = simulate(
            tree, selector, expand, keys.leaves, count, used=used, slots=slots, budget=budget
        )

        edges, temperature = edges_at(tree), exploration.temperature
        prior = noisy_prior(edges.prior, noise)
        own, policy = None, visit_shares(edges.visits, prior)
        if hasattr(rules, "decide"):
            own, policy = decided(rules, tree, seeds_of(keys.action), prior)
        edge = draw_edge(policy, prior, temperature, keys.action, own)
        result = summarize(tree, game.num_actions, edge, policy, *spent)
        return result._replace(tree=resize(tree, capacity or tree.capacity))

    options = exploration, batch.option("virtual_loss", virtual_loss)
    arguments = roots, Keys.split(batch.keys(key)), rules_for(batch), *options
    return restore(batch, run_flat(search, batch, *arguments, budget_option(batch, budget, count)))


def search_by_allocator(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    allocators_for: Callable[[Batch], Allocator],
    *,
    num_simulations: int,
    max_actions: int | None,
    truncate: str,
    temperature: Any,
    dirichlet_fraction: Any,
    dirichlet_alpha: Any,
    skip_repeats: bool,
    chunk_sizes: Sequence[int] | None,
    budget: Any,
) -> SearchResult:
    """Searches breadth-first with the allocators, one a root. `rmcts` describes the rest."""
    model = GameModel(game, max_actions, truncate)
    if isinstance(roots, Tree):
        raise TypeError("rmcts starts from states: puct and gumbel can continue a tree")
    batch, roots = model.flatten_roots(roots)
    model.refuse_foresight()
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(
        roots: Any, keys: Keys, allocator: Allocator, exploration: Exploration, budget: Any
    ) -> SearchResult:
        tree = model.init_tree(roots, num_simulations)
        noise = exploration.noise(keys.noise, model.root_mask(tree))
        tree, policy, spent = recurse(
            tree,
            lambda state, action, _: model.step(state, action),
            functools.partial(model.evaluate, evaluate, model.padding()),
            allocator,
            keys.leaves,
            budget=budget,
            noise=noise,
            chance=model.has_chance,
            chunk_sizes=chunk_sizes,
            position_key=model.extras.position_key if skip_repeats else None,
        )
        policy = jax.vmap(lambda a, tree, policy: a.decide(node_at(tree), policy))(
            allocator, tree, policy
        )
        prior = noisy_prior(tree.prior[:, 0], noise)
        edge = draw_edge(policy, prior, exploration.temperature, keys.action)
        return summarize(tree, game.num_actions, edge, policy, *spent)

    arguments = roots, Keys.split(batch.keys(key)), allocators_for(batch), exploration
    budget = budget_option(batch, budget, num_simulations)
    return restore(batch, run_flat(search, batch, *arguments, budget))
