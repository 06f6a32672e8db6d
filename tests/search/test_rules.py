"""Rules of a user's own."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import plain_search
import pytest
from harness import (
    BUDGET,
    DEFAULT,
    ROOTS,
    SEARCHES,
    as_on_accelerator,
    assert_same,
    children,
    every_search,
    keys,
    pack,
    pick,
    random_toy,
    run,
    strict,
)
from numpy.testing import assert_allclose, assert_array_equal
from toys import Position, end

import jaxmcts
from jaxmcts.arena import Agent, match
from jaxmcts.games import ConnectFour, Frontier
from jaxmcts.tree import depths

KEY = jax.random.key(0)


def textbook(node, c_puct=1.5):
    q_value = jnp.where(node.visits > 0, node.q_value, node.value)
    return q_value + c_puct * jnp.sqrt(jnp.float32(node.total_visits)) * node.prior / jnp.float32(
        1 + node.visits
    )


def search(rule, toy, accelerator=False, roots=None, **options):
    options = {"num_simulations": BUDGET} | options
    with as_on_accelerator(accelerator):
        roots = toy.roots if roots is None else roots
        return jax.device_get(
            jaxmcts.mcts(toy.game, toy.evaluate, roots, keys(), rule=rule, **options)
        )


@pytest.mark.parametrize("accelerator", [False, True])
def test_a_users_puct_is_puct(accelerator):
    _, toy = random_toy()
    assert_same(search(textbook, toy, accelerator), run("puct", toy))


def test_a_users_puct_has_every_option():
    toy = random_toy(3, 6, num_outcomes=3, discount=0.9, end_turn_action=5)[1]
    options = dict(max_actions=4, temperature=1.0, dirichlet_fraction=0.25)
    with strict(), jax.debug_nans(True):
        got = search(textbook, toy, leaves_per_call=4, **options)
    assert_same(got, run("puct-4-leaves", toy, **options))


def test_a_rule_may_close_over_what_is_mapped_and_differentiated():
    _, toy = random_toy()

    def loss(c_puct):
        rule = lambda node: textbook(node, c_puct)
        result = jaxmcts.mcts(
            toy.game, toy.evaluate, toy.roots, keys(), rule=rule, num_simulations=BUDGET
        )
        return c_puct * result.value.sum(), result

    slopes, results = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(np.float32([0.5, 3]))
    for i, c_puct in enumerate([0.5, 3]):
        assert_same(pick(results, i), run("puct", toy, c_puct=c_puct))
    assert_allclose(slopes, results.value.sum(1), rtol=1e-5)


class Everything(NamedTuple):
    """A rule with settings, state, memory, a backup and a decision of its own."""

    weight: Any
    budget: Any = None
    blank_memory = {"best": -9.0, "moments": np.zeros(2)}  # noqa: RUF012

    def start(self, start):
        return self._replace(budget=start.num_simulations)

    def remember(self, memory, edge_return):
        moments = memory["moments"] + jnp.stack([edge_return, edge_return**2])
        return {"best": jnp.maximum(memory["best"], edge_return), "moments": moments}

    def score(self, node):
        hope = 0.1 * jnp.maximum(node.memory["best"], 0) + 0.01 * node.memory["moments"][:, 1]
        return (
            textbook(node, self.weight * 64 / self.budget + 0.1 * node.depth + ~node.is_root) + hope
        )

    def backup(self, node):
        return jnp.where(node.visits > 0, node.q_value, -jnp.inf).max()

    def decide(self, root):
        best = jnp.where(root.visits > 0, root.memory["best"], -jnp.inf)
        return best.argmax(), jax.nn.softmax(best)


class PlainEverything(plain_search.Puct):
    def score(self, node, action):
        child, depth = node.children.get(action), getattr(node, "depth", 0)
        self.c_puct = 1 + 0.1 * depth + (depth > 0)
        returns = getattr(child, "returns", [])
        hope = 0.1 * max([0, *returns]) + 0.01 * sum(x * x for x in returns)
        return super().score(node, action) + hope

    def back_up(self, path):
        sample = np.zeros(self.num_players) + (
            0 if path[-1].position.terminal else path[-1].position.value
        )
        value = sample
        super().back_up(path)
        for depth, node in reversed(list(enumerate(path))):
            mover, reward = node.position.player, np.zeros(self.num_players) + node.position.reward
            if tried := [child for child in node.children.values() if child.visits]:
                value = max((child.vector for child in tried), key=lambda gain: gain[mover])
            node.depth, node.vector = depth, reward + self.discount * value
            node.value_sum, sample = node.visits * value[mover], reward + self.discount * sample
            if depth:
                above = path[depth - 1].position.player
                node.return_sum = node.visits * node.vector[above]
                node.returns = [*getattr(node, "returns", []), sample[above]]


@pytest.mark.parametrize(
    ("players", "leaves", "accelerator"), [(2, 1, False), (3, 1, True), (3, 3, False), (2, 3, True)]
)
def test_memory_and_a_maximum_backup_match_plain_python(players, leaves, accelerator):
    positions, toy = random_toy(players)
    result = search(Everything(jnp.float32(1)), toy, accelerator, leaves_per_call=leaves)
    plain = [PlainEverything(x, players, leaves_per_call=leaves).run(BUDGET) for x in positions]
    clear = [t for t in range(ROOTS) if plain[t].margin > 1e-5]
    assert len(clear) > ROOTS / 2
    for t in clear:
        visits, q_value = plain[t].root_arrays(4)
        assert_array_equal(result.visit_count[t], visits)
        assert_allclose(result.q_value[t], q_value, atol=1e-4)
        assert_allclose(result.value[t], plain[t].root.value, atol=1e-4)
        best = {a: max(child.returns) for a, child in plain[t].root.children.items()}
        assert result.action[t] == max(best, key=best.get)


def test_memory_and_state_carry_over_in_continued_trees_and_in_the_pool():
    _, toy = random_toy()
    rule, game = Everything(jnp.float32(1)), toy.game
    whole = search(rule, toy)
    tree = jaxmcts.new_tree(game, toy.roots, capacity=BUDGET, rule=rule)
    half = jax.jit(
        lambda tree: jaxmcts.mcts(
            game,
            toy.evaluate,
            tree,
            keys(),
            rule=Everything(0.5),
            num_simulations=32,
            capacity=BUDGET,
        )
    )
    assert_same(jax.device_get(half(half(tree).tree)), whole)

    pool = jaxmcts.MctsPool(game, toy.roots, rule=rule, num_simulations=BUDGET, capacity=32)
    for _ in range(BUDGET):
        leaves = pool.select_leaves()
        state = leaves["observation"][:, 0].astype(int)
        pool.expand_and_backup(leaves["leaf_id"], toy.tables.logits[state], toy.tables.value[state])
    assert_array_equal(pool.root_policy()["visit_count"], whole.visit_count)
    assert_array_equal(pool.root_policy(0)["policy"].argmax(1), whole.action)
    pool.advance(whole.action)
    kept = [children(whole.tree, t, 0)[action] for t, action in enumerate(whole.action)]
    assert_allclose(
        pool.snapshot().memory["best"][:, 0], whole.tree.memory["best"][range(ROOTS), kept]
    )

    with pytest.raises(ValueError, match="lacks this rule's memory"):
        search(rule, toy, roots=run("puct", toy).tree)


def test_a_nodes_key_differs_at_every_visit_and_on_no_schedule():
    toy = pack([Position({action: end(0, 0) for action in range(4)})])
    rule = lambda node: jax.random.uniform(node.key, node.prior.shape)
    visits = search(rule, toy).visit_count
    assert_allclose(visits.mean(0), 63 / 4, atol=1.5)
    assert_allclose(visits.std(), (63 * 3 / 16) ** 0.5, rtol=0.2)
    assert_array_equal(search(rule, toy, accelerator=True).visit_count, visits)


def test_a_subclass_of_a_built_in_rule_sees_whole_nodes():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Contrary(jaxmcts.SelfScalingRule):
        def score(self, node):
            return jnp.where(node.visits > 0, -1.0, node.edge_index + node.depth)

    wide = Position(logits=-np.arange(20))
    wide.moves = dict.fromkeys(range(20), wide)
    tree = search(Contrary(), pack([Position({0: wide})], num_actions=20), num_simulations=6).tree
    assert_array_equal(tree.action[0, 1:], [0, 19, 18, 17, 16])


def test_built_in_rules_are_rules():
    _, toy = random_toy()
    assert_same(search(jaxmcts.PuctRule(1.5), toy), run("puct", toy))
    assert_same(search(jaxmcts.SelfScalingRule(), toy), run("puct", toy, c_puct=None))


def test_a_rule_stands_for_a_search_in_the_arena_and_under_fog():
    game = ConnectFour()
    agent = Agent(textbook, jaxmcts.uniform_evaluator(game), num_simulations=64, batch_size=8)
    assert match(game, agent, Agent(None, None), KEY, num_games=16).score > 0.8
    game = Frontier(size=6)
    inputs = game, jaxmcts.uniform_evaluator(game), game.view(game.init(KEY), 0), KEY
    result = jaxmcts.belief_search(
        textbook, *inputs, num_worlds=2, num_simulations=8, max_actions=8
    )
    assert result.visit_count.sum() == 14 and not result.proven.any()


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (Everything, TypeError, r"write Everything\(\)"),
        ("ucb", TypeError, "must be a function of one node"),
        (lambda node: node.value, ValueError, r"scores must have shape \[K\] = \(4,\)"),
        (type("Plain", (), dict(score=len, start=len))(), TypeError, "must be a pytree"),
        (type("Half", (), dict(score=len, remember=len))(), TypeError, "go together"),
    ],
)
def test_a_faulty_rule_is_named(rule, error, message):
    with pytest.raises(error, match=message):
        search(rule, random_toy()[1])


def test_scores_that_are_not_finite_still_give_legal_moves():
    _, toy = random_toy()
    result = search(lambda node: jnp.where(node.legal, jnp.nan, jnp.inf), toy)
    assert toy.tables.legal[toy.roots, result.action].all() and not result.status.any()


@pytest.mark.parametrize(
    ("name", "accelerator"), [("puct", False), ("puct", True), ("gumbel", False)]
)
def test_no_simulation_passes_max_depth(name, accelerator):
    _, toy = random_toy()
    result = run(name, toy, max_depth=2, accelerator=accelerator, **DEFAULT[name])
    tree, depth = result.tree, np.asarray(depths(result.tree.parent))
    assert depth.max() == 2
    assert_array_equal(result.visit_count.sum(1), BUDGET - 1)
    last = (depth == 2) & (tree.flags == 0)
    assert tree.visits[last].max() > 5
    assert_allclose(tree.value_sum[last] / tree.visits[last], tree.estimate[last], atol=1e-5)


def test_a_number_may_be_an_untried_edges_value():
    toy = pack([Position({action: end(0.5, -0.5) for action in range(4)})])
    options = dict(num_simulations=5, c_puct=0.0, first_play=np.float32([0.4, 0.6] * 32))
    result = jaxmcts.puct(toy.game, toy.evaluate, toy.roots, keys(), **options)
    assert_array_equal(result.visit_count[:2], [[4, 0, 0, 0], [1, 1, 1, 1]])


@every_search
def test_a_roots_budget_gives_the_search_of_that_size(name):
    _, toy = random_toy()
    accelerator = name in ("puct", "rmcts")

    @jax.jit
    def limited(budget):
        with as_on_accelerator(accelerator):
            return SEARCHES[name](
                toy.game, toy.evaluate, toy.roots, keys(), num_simulations=150, budget=budget
            )

    budget = np.int32([BUDGET, 1, 17, 40] * 16)
    result = jax.device_get(limited(budget))
    assert_array_equal(result.visit_count.sum(1), budget - 1)
    assert not result.status.any() and result.stats.evaluator_calls <= BUDGET + 16
    assert_same(
        pick(result, slice(0, None, 4)), pick(run(name, toy, **DEFAULT[name]), slice(0, None, 4))
    )


@pytest.mark.parametrize(("budget", "error"), [(0, ValueError), (65, ValueError), (1.5, TypeError)])
def test_a_budget_out_of_range_is_refused(budget, error):
    with pytest.raises(error, match="budget must be"):
        search(textbook, random_toy()[1], budget=budget)
