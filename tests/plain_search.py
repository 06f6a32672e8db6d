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


class Branch:
    """A node of adaptive RMCTS."""

    def __init__(self, position, number, visits, num_players):
        self.position, self.number, self.visits, self.children = position, number, visits, {}
        self.is_exact, self.variance = position.terminal, 0.0
        self.estimate = self.value = _vector(
            0 if position.terminal else position.value, num_players
        )
        self.prior = {} if position.terminal else priors(position)


class AdaptiveRmcts:
    """The formulas of docs/choosing.md, without chance.

    `offset(node, round)` is the uniform number of a split, with nodes numbered as they are made.
    `margin` is how near any sample point came to the end of an edge's slice.
    """

    def __init__(self, position, num_players, budget, rounds, offset, c_puct=None, discount=1.0):
        self.players, self.offset, self.c_puct, self.discount = (
            num_players,
            offset,
            c_puct,
            discount,
        )
        self.root, self.size, self.margin = Branch(position, 0, 1, num_players), 1, math.inf
        for round in range(1, rounds):
            left, is_last = budget - self.root.visits, round == rounds - 1
            queue = [(self.root, min(math.ceil(2 * left / (rounds - round + 1)), left))]
            new = []
            for node, arriving in queue:
                for child, share, is_new in self.hand_down(node, arriving, round, is_last):
                    if not child.position.terminal and not is_new:
                        queue.append((child, share))
                    elif not child.position.terminal and child.visits > 1:
                        new.append((child, share - 1))
                if node is queue[-1][0]:  # The new nodes are evaluated together, and split in turn.
                    queue += new
                    new = []
            for node, _ in reversed(queue):
                self.combine(node)

    def edges(self, node):
        """By action: the prior, the visits, the returns by player, and which are exact."""
        below = [node.children.get(action) for action in node.prior]
        gain = lambda c: _vector(c.position.reward, self.players) + self.discount * c.value
        return (
            np.array(list(node.prior.values())),
            np.array([child.visits if child else 0 for child in below]),
            np.array([gain(child) if child else np.zeros(self.players) for child in below]),
            np.array([bool(child and child.is_exact) for child in below]),
        )

    def variance(self, node):
        mover, (_, visits, returns, _) = node.position.player, self.edges(node)
        values, counts = np.append(returns[:, mover], node.estimate[mover]), np.append(visits, 1)
        within = sum(c.visits * self.discount**2 * c.variance for c in node.children.values())
        return (counts @ (values - np.average(values, weights=counts)) ** 2 + within) / counts.sum()

    def unit(self, node, counts_untried):
        if self.c_puct:
            return self.c_puct
        own = self.variance(node)
        deviation = math.sqrt((own + (self.discount**2 * self.root.variance or own)) / 2)
        mover, (_, visits, returns, _) = node.position.player, self.edges(node)
        q = np.where(visits, returns[:, mover], node.value[mover])[(visits > 0) | counts_untried]
        return 2.1 * max(
            np.ptp(q) / 10, deviation, 2**-20 * abs(node.value[node.position.player]), 1e-30
        )

    def hand_down(self, node, arriving, round, is_last):
        mover, c = node.position.player, self.unit(node, True)
        prior, visits, returns, exact = self.edges(node)
        q, total = returns[:, mover], node.visits + arriving
        if exact.all():
            weights = prior * (q == q.max())
        else:
            hope = np.where(
                visits, q + 0.35 * c / np.sqrt(np.maximum(visits, 1)), node.value[mover] - 0.04 * c
            )
            lam, target = (2.0 if node is self.root else 1.1) * c / math.sqrt(total), 0 * prior
            target[~exact] = regularized_posterior(
                prior[~exact] / prior[~exact].sum(), hope[~exact], lam
            )
            behind = np.maximum(target * total - 0.7 * visits, 0)
            behind *= arriving / behind.sum()
            weights = (
                np.where(visits, np.minimum(behind, 1.6 * visits), behind) ** 1.5 + 1e-20 * prior
            )
        ends = arriving * np.cumsum(weights) / weights.sum() - self.offset(node.number, round)
        self.margin = min(self.margin, abs(ends - ends.round()).min())
        for action, share in zip(node.prior, np.diff(np.ceil(ends), prepend=0).astype(int)):
            if share and action in node.children:
                node.children[action].visits += share
                yield node.children[action], share, False
            elif share:
                position, taken = node.position.moves[action], share if is_last else 1
                node.children[action] = Branch(position, self.size, taken, self.players)
                self.size += 1
                yield node.children[action], share, True

    def combine(self, node):
        mover, c = node.position.player, self.unit(node, False)
        prior, visits, returns, exact = self.edges(node)
        q, tried, spent, policy = returns[:, mover], visits > 0, visits.sum(), 0 * prior
        node.visits, node.is_exact = spent + 1, exact.all()
        if node.is_exact:
            policy = prior * (q == q.max()) / prior[q == q.max()].sum()
            node.value, node.variance = policy @ returns, 0.0
        else:
            doubt = np.where(exact, 0, c / np.sqrt(np.maximum(visits, 1)))
            lam = 4.2 * c / spent**0.85
            policy[tried] = regularized_posterior(
                prior[tried] / prior[tried].sum(), (q - doubt)[tried], lam
            )
            node.value = (node.estimate + spent * policy @ returns) / (spent + 1)
            node.variance = self.variance(node)
        node.policy = dict(zip(node.prior, policy))
