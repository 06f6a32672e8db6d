"""A program written for mctx, moved over by its import line.

It measures how much Gumbel search improves a policy on random bandits, whose action values the
model knows. With `import mctx` in place of the marked line, it runs unchanged.
"""

import argparse
import functools

import jax
import jax.numpy as jnp

import jaxmcts.muzero as mctx  # This was `import mctx`.


def recurrent_fn(payoffs, rng_key, action, bandit):
    """Pulling an arm pays its value and ends the episode."""
    reward = payoffs[bandit, action]
    output = mctx.RecurrentFnOutput(
        reward=reward,
        discount=jnp.zeros_like(reward),
        prior_logits=jnp.zeros_like(payoffs[bandit]),
        value=jnp.zeros_like(reward),
    )
    return output, bandit


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def mean_payoffs(key, bandits, arms, simulations):
    """What the prior earns, what the search's action does, and what its policy target does."""
    payoff_key, logit_key, search_key = jax.random.split(key, 3)
    payoffs = jax.random.uniform(payoff_key, (bandits, arms))
    logits = jax.random.normal(logit_key, (bandits, arms))
    prior_value = (jax.nn.softmax(logits) * payoffs).sum(-1)
    root = mctx.RootFnOutput(prior_logits=logits, value=prior_value, embedding=jnp.arange(bandits))
    output = mctx.gumbel_muzero_policy(
        payoffs,
        search_key,
        root,
        recurrent_fn,
        num_simulations=simulations,
        qtransform=functools.partial(mctx.qtransform_completed_by_mix_value, value_scale=1.0),
    )
    chosen = output.search_tree.summary().qvalues[jnp.arange(bandits), output.action]
    return prior_value.mean(), chosen.mean(), (output.action_weights * payoffs).sum(-1).mean()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer bandits")
    bandits = 256 if parser.parse_args(arguments).small else 8192
    prior, action, target = mean_payoffs(jax.random.key(0), bandits, 82, 16)
    print(f"mean payoff: prior {prior:.3f}, searched action {action:.3f}, target {target:.3f}")
    return prior, action, target


if __name__ == "__main__":
    main()
