"""The entry of every search on a game: options, batch shapes, keys, root noise and the result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jaxmcts.allocator import Allocator
from jaxmcts.batch import Batch, run_flat
from jaxmcts.checks import check_range, count_option
from jaxmcts.engine.recursion import recurse
from jaxmcts.engine.selection import Selector
from jaxmcts.engine.simulation import simulate
from jaxmcts.game import Game
from jaxmcts.hashing import seeds_of
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import GameModel
from jaxmcts.noise import Exploration, Keys, noisy_prior
from jaxmcts.result import SearchResult, draw_edge, restore, summarize, visit_shares
from jaxmcts.rule import Rule, decided, started
from jaxmcts.shapes import Array
from jaxmcts.tree import Tree, edges_at, resize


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
) -> SearchResult:
    """Searches with the rules, one a root, that `rules_for` makes. `puct` describes the rest."""
    model = GameModel(game, max_actions, truncate)
    count = count_option("num_simulations", num_simulations)
    slots = min(count_option("leaves_per_call", leaves_per_call), count)
    capacity = None if capacity is None else count_option("capacity", capacity)
    check_range("virtual_loss", virtual_loss)
    batch, roots = model.flatten_roots(roots)
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(roots: Any, keys: Keys, rule: Rule, exploration: Exploration, loss: Array) -> Any:
        if isinstance(roots, Tree):
            tree, used = resize(roots, capacity or roots.capacity + count), roots.capacity
        else:  # Capacity that the simulations cannot use is added afterwards.
            tree, used = model.init_tree(roots, min(capacity or count, count)), 1
        legal = model.root_mask(tree)
        rule = started(rule, tree, legal, count, keys.noise)
        noise = exploration.noise(keys.noise, legal)
        loss_if_any = loss if slots > 1 else None
        selector = Selector(rule, seeds_of(keys.leaves), noise, loss_if_any, model.has_chance)
        expand = functools.partial(model.expand, evaluate, model.padding())
        tree, spent = simulate(tree, selector, expand, keys.leaves, count, used=used, slots=slots)

        if hasattr(rule, "decide"):
            edge, policy = decided(rule, tree)
        else:
            edges = edges_at(tree)
            prior = noisy_prior(edges.prior, noise)
            policy = visit_shares(edges.visits, prior)
            edge = draw_edge(policy, prior, exploration.temperature, keys.action)
        result = summarize(tree, game.num_actions, edge, policy, *spent)
        return result._replace(tree=resize(tree, capacity or tree.capacity))

    options = rules_for(batch), exploration, batch.option("virtual_loss", virtual_loss)
    return restore(batch, run_flat(search, batch, roots, Keys.split(batch.keys(key)), *options))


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
) -> SearchResult:
    """Searches breadth-first with the allocators, one a root. `rmcts` describes the rest."""
    model = GameModel(game, max_actions, truncate)
    if isinstance(roots, Tree):
        raise TypeError("rmcts starts from states: puct and gumbel can continue a tree")
    batch, roots = model.flatten_roots(roots)
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(roots: Any, keys: Keys, allocator: Allocator, exploration: Exploration) -> Any:
        tree = model.init_tree(roots, num_simulations)
        noise = exploration.noise(keys.noise, model.root_mask(tree))
        tree, policy, spent = recurse(
            tree,
            lambda state, action, _: model.step(state, action),
            functools.partial(model.evaluate, evaluate, model.padding()),
            allocator,
            keys.leaves,
            noise=noise,
            chance=model.has_chance,
            chunk_sizes=chunk_sizes,
            position_key=model.extras.position_key if skip_repeats else None,
        )
        prior = noisy_prior(tree.prior[:, 0], noise)
        edge = draw_edge(policy, prior, exploration.temperature, keys.action)
        return summarize(tree, game.num_actions, edge, policy, *spent)

    arguments = roots, Keys.split(batch.keys(key)), allocators_for(batch), exploration
    return restore(batch, run_flat(search, batch, *arguments))
