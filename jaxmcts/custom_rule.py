"""Checks a user's rule, and gives it the form that the engine takes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.batch import Batch
from jaxmcts.checks import check_shape
from jaxmcts.pytrees import join_arrays, split_arrays, with_explicit_closure
from jaxmcts.rule import Node, Start, is_built_in
from jaxmcts.shapes import Array, Float, Int
from jaxmcts.tree import Edges

_STATIC = {"static": True}
_OPTIONAL = "start", "backup", "decide", "remember", "blank_memory"
_FLAGS = "uses_proofs", "is_scale_free"


def _as_float32(memory: Any) -> Any:
    memory = jax.tree.map(lambda x: jnp.asarray(x).astype(jnp.float32), memory)
    if any(x.ndim > 1 for x in jax.tree.leaves(memory)):
        raise ValueError("a rule's memory must be a pytree of numbers or vectors")
    return memory


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CustomRule:
    """A user's function or object as a pytree of arrays, with methods that check their results.

    It has just those optional members of `Rule` that the user's object has.

    Attributes:
        arrays: The object's.
        rest: All else of it.
        traced: Some methods, with the traced arrays of their closures as leaves.
    """

    arrays: list[Array]
    rest: Any = dataclasses.field(metadata=_STATIC)
    traced: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def _own(self) -> Any:
        return join_arrays(self.arrays, self.rest)

    def __getattr__(self, name: str) -> Any:
        if name in _FLAGS:
            return getattr(self._own, name, False)
        if name not in _OPTIONAL or not hasattr(self._own, name):
            raise AttributeError(name)
        return _as_float32(self._own.blank_memory) if name == "blank_memory" else self._method(name)

    def _method(self, name: str) -> Callable[..., Any]:
        if name in self.traced:
            return functools.partial(self.traced[name], self.arrays)
        return getattr(self, f"_{name}")

    def score(self, node: Node) -> Float[Array, "K"]:
        return self._method("score")(node)

    def _score(self, node: Node) -> Float[Array, "K"]:
        def checked(function: Callable[[Node], Any]) -> Array:
            return check_shape("the rule's scores", function(node), node.prior.shape, "[K]")

        scores = checked(getattr(self._own, "score", self._own))
        if hasattr(self._own, "score_root"):
            return jnp.where(node.is_root, checked(self._own.score_root), scores)
        return scores

    def _start(self, start: Start) -> "CustomRule":
        rule = self._own.start(start)
        if not hasattr(rule, "score"):
            raise TypeError(f"a rule's start must return a rule, not {type(rule).__name__}")
        return CustomRule(*split_arrays(rule))

    def _backup(self, node: Node) -> Float[Array, ""]:
        return check_shape("the value of the rule's backup", self._own.backup(node), (), "[]")

    def _remember(self, memory: Any, edge_return: Float[Array, ""]) -> Any:
        changed = _as_float32(self._own.remember(memory, edge_return))
        got, expected = (jax.tree.map(np.shape, x) for x in (changed, memory))
        if got != expected:
            raise ValueError(f"remember must keep blank_memory's shapes, {expected}, not {got}")
        return changed

    def _decide(self, root: Node) -> tuple[Int[Array, ""], Float[Array, "K"]]:
        """The user's answer, in which an illegal edge gives way to the policy's best."""
        answer = self._own.decide(root)
        if not isinstance(answer, tuple | list) or len(answer) != 2 or np.shape(answer[0]):
            raise TypeError("a rule's decide must return (edge, policy [K])")
        edge = jnp.asarray(answer[0]).astype(jnp.int32)
        policy = check_shape("the rule's policy", answer[1], root.prior.shape, "[K]")
        policy = jnp.where(root.legal & (policy > 0), policy, 0)
        is_legal = (root.legal & (root.edge_index == edge)).any()
        fallback = jnp.argmax(jnp.where(root.legal, policy, -1)).astype(jnp.int32)
        return jnp.where(is_legal, edge, fallback), policy


def _for_each_tree(count: int, arrays: Any) -> Any:
    return jax.tree.map(lambda x: lax.broadcast(lax.stop_gradient(x), (count,)), arrays)


def rules_from(rule: Any, batch: Batch) -> Any:
    """A copy of a user's `rule` for each root."""
    if isinstance(rule, type):
        raise TypeError(f"expected a rule, got its class: write {rule.__name__}()")
    if not callable(getattr(rule, "score", rule)):
        raise TypeError(
            f"rule must be a function of one node, or have one as its score method, got {rule!r}"
        )
    if hasattr(rule, "remember") != hasattr(rule, "blank_memory"):
        raise TypeError("a rule's remember and blank_memory go together")
    if hasattr(rule, "start") and jax.tree_util.all_leaves([rule]):
        raise TypeError(
            f"{type(rule).__name__} has a start method, so it must be a pytree: make it a"
            " NamedTuple, or a dataclass with jax.tree_util.register_dataclass"
        )
    if is_built_in(rule):
        return _for_each_tree(batch.size, jax.tree.map(jnp.float32, rule))
    return _for_each_tree(batch.size, CustomRule(*split_arrays(rule)))


def first_of(trees: Any) -> Any:
    """The first tree's part of a pytree that leads with the tree axis."""
    return jax.tree.map(lambda x: x[0], trees)


def _example_node(rule: Any, width: int) -> Node:
    """A node that has the right shapes and dtypes."""
    count, number = jnp.zeros(width, jnp.int32), jnp.zeros(width, jnp.float32)
    edges, memory = Edges(count, number, count, number, count > 0, count > 0), None
    if hasattr(rule, "remember"):
        memory = _for_each_tree(width, rule.blank_memory)
    flags = dict(is_proven=count[0] > 0, is_root=count[0] > 0, seed=jnp.uint32(0))
    return Node.of(
        edges,
        count[0],
        number[0],
        number[0],
        estimate=number[0],
        depth=count[0],
        memory=memory,
        **flags,
    )


def with_explicit_closures(rules: Any, trees: int, width: int) -> Any:
    """The rules, with what their methods close over as leaves, so that `vmap` may map over it."""
    if not isinstance(rules, CustomRule):
        return rules
    rule = first_of(rules)
    node = _example_node(rule, width)
    examples: dict[str, Any] = {"score": (node,)}
    if hasattr(rule, "backup"):
        examples["backup"] = (node,)
    if hasattr(rule, "remember"):
        examples["remember"] = rule.blank_memory, node.value

    def method(name: str, arrays: list[Array], *args: Any) -> Any:
        return CustomRule(arrays, rule.rest)._method(name)(*args)

    traced = {
        name: with_explicit_closure(functools.partial(method, name), rule.arrays, *args)
        for name, args in examples.items()
    }
    return dataclasses.replace(rules, traced=_for_each_tree(trees, traced))
