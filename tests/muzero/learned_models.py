"""Small models for either library: `library` is `mctx` or `jaxmcts.muzero`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcts.muzero as ours

POLICIES = ["muzero_policy", "gumbel_muzero_policy", "stochastic_muzero_policy", "rmcts_policy"]
QUIET = {name: {"dirichlet_fraction": 0.0} for name in POLICIES}
QUIET["gumbel_muzero_policy"] = {"gumbel_scale": 0.0}


def random_params(seed, roots, actions, outcomes=3, width=8):
    rng = np.random.default_rng(seed)
    shapes = dict(
        start=(roots, width),
        mix=(width, width),
        action=(actions, width),
        outcome=(outcomes, width),
        policy=(width, actions),
        odds=(width, outcomes),
        heads=(width, 3),
    )
    return {name: rng.normal(0, 0.6, shape).astype(np.float32) for name, shape in shapes.items()}


def network_search(library, policy, params, key, simulations, invalid=None, **options):
    """Searches a random recurrent network, whose discounts have either sign."""

    def predict(params, x):
        value, reward, sign = (x @ params["heads"]).T
        return x @ params["policy"], value, reward, jnp.where(sign > -0.5, 0.9, -1.0)

    def move(params, table, index, x):
        return jnp.tanh(x @ params["mix"] + jnp.asarray(params[table])[index])

    def recurrent_fn(params, _, action, state):
        x = move(params, "action", action, state["x"])
        logits, value, reward, discount = predict(params, x)
        output = library.RecurrentFnOutput(
            reward=reward, discount=discount, prior_logits=logits, value=value
        )
        return output, {"x": x}

    def decision_fn(params, _, action, state):
        x = move(params, "action", action, state["x"])
        output = library.DecisionRecurrentFnOutput(
            chance_logits=x @ params["odds"], afterstate_value=predict(params, x)[1]
        )
        return output, x[:, None]

    def chance_fn(params, _, outcome, afterstate):
        x = move(params, "outcome", outcome, afterstate[:, 0])
        logits, value, reward, discount = predict(params, x)
        output = library.ChanceRecurrentFnOutput(
            action_logits=logits, value=value, reward=reward, discount=discount
        )
        return output, {"x": x}

    logits, value, *_ = predict(params, jnp.asarray(params["start"]))
    root = library.RootFnOutput(prior_logits=logits, value=value, embedding={"x": params["start"]})
    model = (decision_fn, chance_fn) if "stochastic" in policy else (recurrent_fn,)
    return getattr(library, policy)(params, key, root, *model, simulations, invalid, **options)


def table_search(policy, tables, starts, simulations, invalid=None, key=None, **options):
    """Searches a model given as `next`, `reward`, `discount`, `logits` `[S, A]` and `value` `[S]`.

    The stochastic policy meets one sure outcome after each action.
    """
    tables = jax.tree.map(jnp.asarray, tables)
    starts = jnp.asarray(starts)

    def recurrent_fn(tables, _, action, state):
        after = tables["next"][state, action]
        output = ours.RecurrentFnOutput(
            reward=tables["reward"][state, action],
            discount=tables["discount"][state, action],
            prior_logits=tables["logits"][after],
            value=tables["value"][after],
        )
        return output, after

    def decision_fn(tables, _, action, state):
        step, _ = recurrent_fn(tables, None, action, state)
        value = step.reward + step.discount * step.value
        output = ours.DecisionRecurrentFnOutput(
            chance_logits=jnp.zeros((len(state), 1)), afterstate_value=value
        )
        return output, (action, state)

    def chance_fn(tables, _, __, afterstate):
        step, after = recurrent_fn(tables, None, *afterstate)
        fields = dict(step)
        return ours.ChanceRecurrentFnOutput(
            action_logits=fields.pop("prior_logits"), **fields
        ), after

    root = ours.RootFnOutput(
        prior_logits=tables["logits"][starts], value=tables["value"][starts], embedding=starts
    )
    model = (decision_fn, chance_fn) if "stochastic" in policy else (recurrent_fn,)
    key = jax.random.key(0) if key is None else key
    return getattr(ours, policy)(tables, key, root, *model, simulations, invalid, **options)


def blank_tables(states, actions):
    """Every state stays where it is, and pays nothing."""
    zeros = np.zeros((states, actions), np.float32)
    return dict(
        next=np.repeat(np.arange(states, dtype=np.int32)[:, None], actions, 1),
        reward=zeros.copy(),
        discount=zeros + 1,
        logits=zeros.copy(),
        value=zeros[:, 0].copy(),
    )
