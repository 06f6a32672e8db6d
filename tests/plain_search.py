"""The searches in plain Python and float64, over the positions of `toys`. No JAX."""

import math

import numpy as np


def priors(position, max_actions=None, truncate="prior", keep=None):
    """The softmax over the legal actions that are kept, by ascending id."""
    actions = sorted(position.moves)
    logit = lambda a: float(position.logits[a] if np.ndim(position.logits) else position.logits)
    if max_actions is not None:
        ranked = sorted(actions, key=lambda a: -logit(a)) if truncate == "prior" else actions
        kept = ranked[:max_actions]
        actions = sorted([*kept[:-1], keep] if keep in ranked[max_actions:] else kept)
    top = max(map(logit, actions))
    weights = [math.exp(logit(action) - top) for action in actions]
    return {action: weight / sum(weights) for action, weight in zip(actions, weights)}


def _vector(numbers, num_players):
    return np.zeros(num_players) + numbers


class Node:
    def __init__(self, position):
        self.position = position
        self.children = {}
        self.prior = {}
        self.visits = 0
        self.pending = 0
        self.value_sum = 0.0  # For this node's mover.
        self.return_sum = 0.0  # For the parent's mover.

    @property
    def value(self):
        return self.value_sum / self.visits

    def is_open(self):
        """Whether a simulation that enters here can end anywhere but on a pending new leaf."""
        if not self.pending or (self.position.terminal and self.visits):
            return True
        children = [self.children.get(action) for action in self.prior]
        return any(child is None or child.is_open() for child in children)


class Puct:
    """PUCT with Max^n and virtual loss.

    `margin` is the least lead that decided a choice: float32 may choose otherwise if it is tiny.
    """

    def __init__(
        self,
        position,
        num_players,
        *,
        discount=1.0,
        c_puct=1.5,
        first_play="parent",
        leaves_per_call=1,
        virtual_loss=1.0,
        **truncation,
    ):
        self.root, self.num_players, self.discount = Node(position), num_players, discount
        self.c_puct, self.first_play, self.virtual_loss = c_puct, first_play, virtual_loss
        self.leaves_per_call, self.truncation = leaves_per_call, truncation
        self.margin = math.inf

    def score(self, node, action):
        child = node.children.get(action) or Node(None)
        visits = child.visits + child.pending
        if visits:
            q = (child.return_sum - self.virtual_loss * child.pending) / visits
        else:
            q = node.value if self.first_play == "parent" else 0
        bonus = node.prior[action] * math.sqrt(node.visits + node.pending) / (1 + visits)
        return q + self.c_puct * bonus

    def select(self):
        path = [self.root]
        while (node := path[-1]).prior:
            actions = [
                a for a in node.prior if a not in node.children or node.children[a].is_open()
            ]
            scores = {action: self.score(node, action) for action in actions}
            action = max(scores, key=scores.get)
            leads = (scores[action] - score for a, score in scores.items() if a != action)
            self.margin = min([self.margin, *leads])
            if action not in node.children:
                node.children[action] = Node(node.position.moves[action])
            path.append(node.children[action])
        for node in path:
            node.pending += 1
        return path

    def back_up(self, path):
        leaf, value = path[-1], np.zeros(self.num_players)
        if not leaf.position.terminal:
            leaf.prior = priors(leaf.position, **self.truncation)
            value += leaf.position.value
        for node, parent in zip(path[::-1], [*path[-2::-1], None]):
            node.pending -= 1
            node.visits += 1
            node.value_sum += value[node.position.player]
            value = _vector(node.position.reward, self.num_players) + self.discount * value
            if parent:
                node.return_sum += value[parent.position.player]

    def call(self, most=math.inf):
        """Selects leaves for one evaluator call and backs them up. Returns how many."""
        paths = []
        while len(paths) < min(self.leaves_per_call, most) and self.root.is_open():
            paths.append(self.select())
        for path in paths:
            self.back_up(path)
        return len(paths)

    def run(self, num_simulations):
        while num_simulations:
            num_simulations -= self.call(num_simulations)
        return self

    def advance(self, action):
        self.root = self.root.children.get(action) or Node(self.root.position.moves[action])

    def root_arrays(self, num_actions):
        """Visit counts and Q-values, by action id."""
        visits, q = np.zeros(num_actions, int), np.zeros(num_actions)
        for action, child in self.root.children.items():
            visits[action], q[action] = child.visits, child.return_sum / child.visits
        return visits, q


def regularized_posterior(prior, q, lam):
    """`lam * prior / (u - q)`, with `u` found by bisection."""
    gaps, low, high = q.max() - q, 0, lam
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if (lam * prior / (middle + gaps)).sum() > 1 else (low, middle)
    return lam * prior / (high + gaps)


def softmax_posterior(prior, q, lam):
    return prior * np.exp((q - q.max()) / lam)


def is_systematic(prior, shares):
    """Whether one offset gives these shares of the points `x, x + 1, ...`."""
    misses = np.cumsum(shares) - sum(shares) * np.cumsum(prior)
    return misses.max() - misses.min() < 1 + 1e-3


def rmcts(
    position,
    budget,
    shares_at,
    num_players,
    *,
    discount=1.0,
    c_puct=1.0,
    posterior=regularized_posterior,
    **truncation,
):
    """The root's value vector, posterior and Q-values.

    The random offsets are the only freedom, so `shares_at(path)` gives each node's split by action
    id, and it is checked to be one that systematic sampling can give.
    """

    def recurse(position, budget, path):
        if position.terminal:
            return np.zeros(num_players), {}, {}
        first = _vector(position.value, num_players)
        if budget == 1:
            return first, {}, {}
        prior, shares, spent = priors(position, **truncation), shares_at(path), budget - 1
        assert sum(shares.values()) == spent and set(shares) <= set(prior), path
        assert is_systematic(list(prior.values()), [shares.get(a, 0) for a in prior]), path
        returns = []
        for action, share in shares.items():
            child = position.moves[action]
            value = recurse(child, share, (*path, action))[0]
            returns.append(_vector(child.reward, num_players) + discount * value)
        q, tried = np.array(returns)[:, position.player], np.array([prior[a] for a in shares])
        policy = posterior(tried / tried.sum(), q, c_puct / math.sqrt(spent))
        policy /= policy.sum()
        value = (first + spent * policy @ returns) / budget
        return value, dict(zip(shares, policy)), dict(zip(shares, q))

    return recurse(position, budget, ())
