"""Times `jaxmcts.muzero` beside mctx, stock and with its backup repaired, on one cheap model."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import mctx

import jaxmcts.muzero
from benchmarks import setups
from benchmarks.peer import POLICIES, measure_variants
from benchmarks.timing import measure, print_table

FEATURES = 16


def random_model(roots, actions, embedding):
    """The parameters of a one-layer recurrent network, and the roots' embeddings."""
    keys = jax.random.split(jax.random.key(0), 5)
    shapes = dict(mix=(FEATURES, FEATURES), policy=(FEATURES, actions), heads=(FEATURES, 2))
    params = {
        name: jax.random.normal(key, shape) / FEATURES**0.5
        for key, (name, shape) in zip(keys, shapes.items())
    }
    params["action"] = jax.random.normal(keys[3], (actions, embedding))
    return params, jax.random.normal(keys[4], (roots, embedding))


def by_one_node(tree, node):
    return jnp.where(tree.children_visits[node] > 0, jax.nn.sigmoid(tree.qvalues(node)), 0)


def by_whole_tree(tree, node):
    values = jnp.where(tree.node_visits > 0, tree.node_values, tree.node_values[0])
    q_value = (tree.qvalues(node) - values.min()) / (values.max() - values.min() + 1)
    return jnp.where(tree.children_visits[node] > 0, q_value, 0)


QTRANSFORMS = {"stock": None, "one-node": by_one_node, "whole-tree": by_whole_tree}


def searcher(library, policy, simulations, qtransform=None):
    """`(params, embedding, key) -> (action, weights, value)`, with the policy's defaults."""

    def predict(params, embedding):
        features = embedding[:, :FEATURES].astype(jnp.float32)
        value, reward = jnp.tanh(features @ params["heads"]).T
        return 2 * features @ params["policy"], value, 0.1 * reward

    def recurrent_fn(params, _, action, stored):
        embedding = stored.astype(jnp.float32)
        mixed = jnp.tile(embedding[:, :FEATURES] @ params["mix"], embedding.shape[1] // FEATURES)
        embedding = jnp.tanh(mixed + 0.5 * embedding + params["action"][action])
        logits, value, reward = predict(params, embedding)
        output = library.RecurrentFnOutput(
            reward=reward, discount=jnp.full_like(value, 0.99), prior_logits=logits, value=value
        )
        return output, embedding.astype(stored.dtype)

    def search(params, embedding, key):
        logits, value, _ = predict(params, embedding)
        root = library.RootFnOutput(prior_logits=logits, value=value, embedding=embedding)
        options = {"qtransform": qtransform} if qtransform else {}
        run = getattr(library, POLICIES[policy])
        output = run(params, key, root, recurrent_fn, simulations, **options)
        return output.action, output.action_weights, output.search_tree.summary().value

    return search


def row(policy, size, actions, options):
    roots, simulations = size
    inputs = (*random_model(roots, actions, options.embedding), jax.random.key(1))

    def microseconds(timed):
        return timed.seconds * 1e6 / (roots * simulations)

    cell, limit = [policy, f"{roots} x {simulations}", actions], {"at_least": options.seconds}
    settings = policy, simulations, QTRANSFORMS[options.qtransform]
    ours = microseconds(measure(searcher(jaxmcts.muzero, *settings), *inputs, **limit))
    if options.ours_only or not hasattr(mctx, POLICIES[policy]):
        return [*cell, ours, *"----"]
    theirs = searcher(mctx, *settings)
    peers = list(map(microseconds, measure_variants(theirs, *inputs, **limit)))
    return [*cell, ours, *peers, peers[0] / ours, min(peers) / ours]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=setups.size,
        default=[(1, 512), (64, 256), (1024, 32)],
        help="roots by simulations, such as 64x256",
    )
    parser.add_argument("--qtransform", choices=QTRANSFORMS, default="stock")
    parser.add_argument("--actions", nargs="+", type=int, default=[18, 82, 362])
    parser.add_argument("--embedding", type=int, default=FEATURES, help="floats in an embedding")
    parser.add_argument("--seconds", type=float, default=0.5, help="least time for each figure")
    parser.add_argument("--ours-only", action="store_true", help="leave mctx out")
    options = parser.parse_args(arguments)
    if options.embedding < FEATURES or options.embedding % FEATURES:
        parser.error(f"--embedding must be a multiple of {FEATURES}")
    header = "policy, roots x simulations, actions, µs a simulation, mctx, mctx repaired"
    cells = itertools.product(options.policies, options.sizes, options.actions)
    print_table(
        [*header.split(", "), "times stock mctx", "times the faster mctx"],
        (row(*cell, options) for cell in cells),
    )


if __name__ == "__main__":
    main()
