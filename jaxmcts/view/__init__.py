"""A search's tree as one self-contained HTML page."""

import importlib.resources
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxmcts.game import Game, State, extras
from jaxmcts.inspection import principal_variation
from jaxmcts.result import SearchResult
from jaxmcts.tree import CHANCE, PROVEN, TERMINAL, Tree

MAX_NODES = 200_000
_UNTRIED_SHOWN = 6
_LARGEST_RAW_STATE = 128
_MARK = b'<meta name="generator" content="jaxmcts">'


def board_text(game: Game, state: State) -> str:
    """`game.render`'s text. Without it, a small state's own numbers, unless any are hidden."""
    members = extras(game)
    if members.render:
        return members.render(state)
    leaves = jax.tree.leaves_with_path(state)
    if members.view or sum(np.size(x) for _, x in leaves) > _LARGEST_RAW_STATE:
        return ""
    named = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves)
    return "\n".join(f"{name} {x}".strip() for name, x in named)


def verdict(game: Game, tree: Tree, node: int) -> str:
    """What is proven of the move that leads to a node of one tree, for the player who makes it.

    It "wins" if it earns that player more than any other. A return that is known, but does not
    settle who wins, is "exact".
    """
    if not tree.flags[node] & (PROVEN | TERMINAL) or tree.flags[tree.parent[node]] & CHANCE:
        return ""
    returns, members = list(tree.mean_return[node]), extras(game)
    if game.num_players == 1:
        return "exact"
    returns += [-returns[0]] * (len(returns) == 1)
    own = returns.pop(tree.player[tree.parent[node]])
    is_expectation = members.is_chance and not tree.flags[node] & TERMINAL
    if is_expectation and abs(own) < (members.max_return or np.inf):
        return "exact"
    if own == max(returns):
        return "exact" if own else "draws"
    return "wins" if own > max(returns) else "loses"


def one_tree(result: SearchResult, index: tuple[int, ...]) -> SearchResult:
    """The result for one tree. After `belief_search`, the last number of `index` is the world."""
    root = index[: np.ndim(result.action)]
    fields = jax.tree.map(lambda x: x[root], result[:-2])
    return SearchResult._make(
        [*fields, jax.tree.map(lambda x: x[index], result.tree), result.stats]
    )


def nodes_along(tree: Tree, actions: Iterable[int]) -> list[int]:
    """The root of one tree, and the nodes that `actions` lead to while it has them."""
    nodes, size = [0], int(tree.size)
    parent, action = np.asarray(tree.parent)[:size], np.asarray(tree.action)[:size]
    for wanted in actions:
        found = np.flatnonzero((parent == nodes[-1]) & (action == wanted))
        if not len(found):
            break
        nodes.append(int(found[0]))
    return nodes


def _rounded(values: Any) -> list[Any]:
    return np.nan_to_num(np.asarray(values, float)).round(4).tolist()


def _columns(game: Game, result: SearchResult) -> dict[str, Any]:
    """What the page shows, as lists with an entry a node."""
    line = np.asarray(jax.jit(principal_variation, static_argnums=1)(result, 512))
    size, text = int(result.tree.size), extras(game)
    tree = jax.tree.map(lambda x: x[:size] if x.ndim else x, jax.device_get(result.tree))
    ids = np.indices(tree.prior.shape)[1] if tree.action_id is None else tree.action_id
    names: dict[tuple[bool, int], int] = {}

    def name(node: int, action: int) -> int:
        """The move's place in the page's list of names."""
        return names.setdefault((bool(tree.flags[node] & CHANCE), int(action)), len(names))

    prior, tried = np.ones(size), tree.child > 0
    prior[tree.child[tried]] = tree.prior[tried]
    value = np.append(result.value, tree.return_sum[1:] / np.maximum(tree.visits[1:], 1))
    untried = np.where(tried, -1, tree.prior)
    best = np.argsort(-untried, axis=1, kind="stable")[:, :_UNTRIED_SHOWN]
    best_ids, best_priors = (np.take_along_axis(x, best, 1) for x in (ids, untried))
    states, structure = jax.tree.flatten(tree.state)
    return {
        "parent": tree.parent.tolist(),
        "move": [None, *map(name, tree.parent[1:], tree.action[1:])],
        "board": [board_text(game, jax.tree.unflatten(structure, row)) for row in zip(*states)],
        "visits": tree.visits.tolist(),
        "prior": _rounded(prior),
        "value": _rounded(value),
        "estimate": _rounded(tree.estimate),
        "verdict": [
            verdict(game, tree, node) if node and not text.view else "" for node in range(size)
        ],
        "flags": tree.flags.tolist(),
        "untriedCount": (untried >= 0).sum(1).tolist(),
        "untried": [
            [(name(node, action), p) for action, p in zip(*rows) if p >= 0]
            for node, rows in enumerate(zip(best_ids.tolist(), _rounded(best_priors)))
        ],
        "names": [str((text.format_outcome if luck else text.format_move)(a)) for luck, a in names],
        "policy": {
            int(node): round(float(result.policy[tree.action[node]]), 4)
            for node in np.flatnonzero(tree.parent == 0)
            if not tree.flags[0] & CHANCE
        },
        "line": nodes_along(tree, line),
        "hidden": text.view is not None,
    }


def is_tree_page(path: Path) -> bool:
    """Whether `view_tree` wrote this file."""
    with path.open("rb") as file:
        return _MARK in file.read(256)


def view_tree(
    game: Game,
    result: SearchResult,
    path: str | os.PathLike[str] | None = None,
    *,
    index: int | tuple[int, ...] | None = None,
    title: str = "Search tree",
) -> str:
    """Makes an HTML page of one tree, with boards, visits, priors, values and the expected line.

    The page needs no network. It opens on the principal variation, and a click unfolds a node.
    Its text comes from the game's `render`, `format_move` and `format_outcome`. Call this outside
    `jit`.

    Args:
        game: The game that was searched.
        result: Any search's result, with at most 200,000 nodes in the tree.
        path: A file to write the page to.
        index: Which tree of a batch. After `belief_search`, the last number is the world. None is
            the first tree.
        title: The page's heading.

    Returns:
        The page.
    """
    shape = np.shape(result.tree.size)
    place = (0,) * len(shape) if index is None else tuple(np.atleast_1d(index).tolist())
    if len(place) != len(shape) or not all(-n <= i < n for i, n in zip(place, shape)):
        raise ValueError(f"index {place} names no tree in a batch of shape {shape}")
    result = one_tree(result, place) if shape else result
    if result.tree.size > MAX_NODES:
        raise ValueError(f"a page shows at most {MAX_NODES} nodes, got {result.tree.size}")
    data = json.dumps({"title": title, **_columns(game, result)}, separators=(",", ":"))
    template = (importlib.resources.files(__name__) / "page.html").read_text("utf-8")
    page = template.replace("{{tree}}", data.replace("<", "\\u003c"))  # No text can close the tag.
    if path is not None:
        Path(path).write_text(page, "utf-8")
    return page
