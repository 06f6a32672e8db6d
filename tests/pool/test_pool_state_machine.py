"""Random sequences of calls. A twin that is spared every undone or refused call must agree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pooling import assert_same, everything, random_toy

import jaxmcts
from jaxmcts.tree import PROVEN, TERMINAL

NODES = 32


class Machine:
    def __init__(self, toy, seed):
        self.toy, self.rng, self.roots = toy, np.random.default_rng(seed), jnp.array(toy.roots)
        options = dict(max_pending_leaves_per_tree=3, max_nodes_per_tree=NODES, key=seed)
        self.pools = [jaxmcts.MctsPool(toy.game, self.roots, **options) for _ in range(2)]
        self.pool, self.slots, self.states = self.pools[0], 3, toy.roots.copy()
        self.pending, self.issued, self.undone = [], set(), 0

    def fresh_leaves(self, max_leaves):
        leaves = self.pool.select_leaves(max_leaves)
        ids = set(leaves["leaf_id"].tolist())
        assert len(ids) == len(leaves["leaf_id"]) and not ids & self.issued
        assert max_leaves is None or len(ids) <= max_leaves
        self.issued |= ids
        return leaves

    def select(self):
        limit = self.rng.choice([None, None, 1, 5, 11])
        self.note(self.fresh_leaves(limit), self.pools[1].select_leaves(limit))

    def note(self, leaves, twins):
        assert_same(leaves | {"leaf_id": 0}, twins | {"leaf_id": 0})
        _, logits, values = self.toy.answer(leaves)
        ids = zip(leaves["leaf_id"], twins["leaf_id"])
        self.pending += zip(ids, logits, values, leaves["tree_id"])

    def take_some(self):
        self.rng.shuffle(self.pending)
        count = self.rng.integers(1, len(self.pending) + 1)
        taken, self.pending = self.pending[:count], self.pending[count:]
        return map(np.array, zip(*taken))

    def back_up(self):
        if self.pending:
            ids, logits, values, trees = self.take_some()
            before = self.pool.root_policy()["root_visit_count"]
            self.pool.expand_and_backup(ids[:, 0], logits, values)
            self.pools[1].expand_and_backup(ids[::-1, 1], logits[::-1], values[::-1])
            gained = self.pool.root_policy()["root_visit_count"] - before
            assert_array_equal(gained, np.bincount(trees, minlength=8))

    def whole_rounds(self):
        for _ in range(2):
            self.pool.expand_and_backup(*self.toy.answer(self.fresh_leaves(None)))
            answer = self.toy.answer(self.pools[1].select_leaves())
            self.pools[1].expand_and_backup(*(x[::-1] for x in answer))

    def cancel(self):
        if self.pending:
            ids, before = next(self.take_some()), self.pool.root_policy()
            self.pool.cancel_leaves(np.tile(ids[:, 0], 9))
            self.pools[1].cancel_leaves(ids[:, 1])
            assert_same(self.pool.root_policy(), before)

    def select_and_cancel(self):
        before, limit = self.pool.root_policy(), self.rng.choice([None, 1, 3])
        leaves = self.fresh_leaves(limit)
        self.pool.cancel_leaves(leaves["leaf_id"])
        if np.array_equal(self.pool.root_policy()["root_visit_count"], before["root_visit_count"]):
            assert_same(self.pool.root_policy(), before)
            self.undone += len(leaves["leaf_id"])
        else:  # Visits to terminal states are completed work.
            self.pools[1].cancel_leaves(self.pools[1].select_leaves(limit)["leaf_id"])

    def use_a_stale_id(self):
        if stale := self.issued - {int(row[0][0]) for row in self.pending}:
            leaf_id = self.rng.choice(np.array(sorted(stale), np.uint64), 1)
            self.pool.cancel_leaves(leaf_id)
            with pytest.raises(ValueError, match="stale"):
                self.pool.expand_and_backup(leaf_id, np.zeros((1, 4)), [0.0])

    def abort(self):
        for pool in self.pools:
            pool.abort_search()
        self.pending = []

    def advance(self):
        tables, actions = self.toy.toy.tables, np.full(8, -1)
        for t, state in enumerate(self.states):
            chance = tables.odds is not None and tables.odds[state].any()
            moves = np.flatnonzero(tables.odds[state] if chance else tables.legal[state])
            if len(moves) and self.rng.random() < 0.4:
                actions[t] = self.rng.choice(moves)
                self.states[t] = tables.next[state, actions[t]]
        before = self.pool.root_policy()
        for pool in self.pools:
            pool.advance(actions)
        self.pending, after = [], self.pool.root_policy()["root_visit_count"]
        for t in np.flatnonzero(before["action_mask"].any(1)):
            kept = before["root_visit_count"][t], before["visit_count"][t, actions[t] % 4]
            assert after[t] == kept[int(actions[t] >= 0)]

    def configure(self):
        if self.pending:
            with pytest.raises(ValueError, match="pending"):
                self.pool.configure_search(virtual_loss=9.0)
            return
        self.slots, loss = int(self.rng.choice([1, 3])), self.rng.uniform(0, 3)
        for pool in self.pools:
            pool.configure_search(max_pending_leaves_per_tree=self.slots, virtual_loss=loss)

    def check(self):
        _, stats, tree = seen = everything(self.pool)
        assert_same(seen, everything(self.pools[1]))
        assert_array_equal(self.roots, self.toy.roots)
        assert_array_equal(self.pool.root_states(), self.states)
        waiting = np.bincount([row[3] for row in self.pending], minlength=8)
        assert_array_equal(stats["pending_count"], waiting)
        assert waiting.max() <= self.slots and (tree.child >= 0).all()
        assert (tree.size + waiting * (tree.visits[:, 0] > 0) <= NODES).all()
        below = np.zeros_like(tree.visits)
        t, node = np.nonzero(tree.parent >= 0)
        np.add.at(below, (t, tree.parent[t, node]), tree.visits[t, node])
        visited = tree.visits > 0
        inner = visited & (tree.flags & (TERMINAL | PROVEN) == 0)
        assert_array_equal(tree.visits[inner], below[inner] + 1)
        assert (tree.visits > below)[visited].all()
        if self.slots > 1:  # Virtual loss lies on the paths of pending leaves alone.
            paths = jax.device_get(self.pool._pool.forest.tables).by_tree()["pending"]
            assert_array_equal(abs(paths[:, 0]), waiting * (tree.visits[:, 0] > 0))
            assert not paths[waiting == 0].any()


STEPS = ["select", "back_up", "whole_rounds", "select_and_cancel"] * 3
STEPS += ["cancel", "use_a_stale_id", "abort", "advance", "configure", "configure"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("num_outcomes", [0, 5])
def test_any_sequence_of_calls_keeps_the_accounts(num_outcomes, seed):
    machine = Machine(random_toy(num_outcomes=num_outcomes), seed)
    for step in machine.rng.choice(STEPS, 150):
        getattr(machine, step)()
        if machine.rng.random() < 0.7:  # Looking settles an answer that would otherwise wait.
            machine.check()
    machine.abort()
    machine.check()
    assert machine.undone > 0 and len(machine.issued) > 100
