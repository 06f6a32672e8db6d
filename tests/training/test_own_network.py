"""Training with a user's network, optimiser and loss, and from earlier weights."""

import json
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from own_parts import Net, loss_with_stones
from tiny_run import GAME, SETTINGS, assert_same_run, contents
from toys import Position, build, end

from examples.own_game import Nim
from jaxmcts.cli import main
from jaxmcts.models.game import GameModel
from jaxmcts.training import (
    Learner,
    ResidualNetwork,
    Settings,
    load_evaluator,
    load_variables,
    train,
)
from jaxmcts.training.folder import read_metrics
from jaxmcts.training.weights import read_network

pytestmark = pytest.mark.usefixtures("quickly")
SIZES = {name: x for name, x in SETTINGS.items() if name not in ("width", "blocks")}
KEY = jax.random.key(0)
STATES = {"left": jnp.int32([1, 2, 3, 5, 6, 7]), "mover": jnp.int32([0, 1, 0, 1, 0, 1])}
WINNING = [0, 1, 2, 0, 1, 2]
MODULE = "own_parts:Net"


def leaves_of(game, states):
    return GameModel(game).leaves(states, jax.random.split(KEY, len(jax.tree.leaves(states)[0])))


class Split(Nim):
    def observe(self, state):
        return {"stones": super().observe(state), "seat": (state["mover"].astype(jnp.int8),)}


@pytest.fixture(scope="module")
def trained(quickly, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    own = dict(network=Net(32), optimizer=optax.adam(0.02), loss=loss_with_stones)
    sizes = SIZES | dict(num_games=32, batch_size=64, num_updates=8, num_simulations=16)
    sizes |= dict(opening_moves=1, temperature=2.0)  # So that every position comes up.
    return folder, train(Split(7), folder, iterations=30, quiet=True, **own, **sizes)


def test_a_module_learns_the_game_and_its_own_target(trained):
    folder, evaluate = trained
    leaves, variables = leaves_of(Split(7), STATES), load_variables(folder)
    logits, value, stones = Net(32).apply(variables, leaves.observation, train=False)
    np.testing.assert_array_equal(jnp.where(leaves.action_mask, logits, -9).argmax(1), WINNING)
    np.testing.assert_allclose(stones[:, 0], STATES["left"] / 7, atol=0.2)
    assert value.min() > 0.3 and variables["batch_stats"]["BatchNorm_0"]["mean"].any()
    for same in (evaluate, load_evaluator(folder, network=Net(32))):
        np.testing.assert_allclose(same(leaves)[0], logits, atol=1e-5)
    first, *_, last = read_metrics(folder)
    assert last["stones_loss"] < first["stones_loss"] / 3 and last["learning_rate"] is None


def test_stored_weights_name_the_network_that_they_need(trained):
    folder, _ = trained
    with pytest.raises(ValueError, match=r"weights of Net\(.*width=32.*network=... in Python"):
        load_evaluator(folder)
    with pytest.raises(ValueError, match=r"BatchNorm_0/bias they have \[32\], .* needs \[8\]"):
        load_evaluator(folder, network=Net())(leaves_of(Split(7), STATES))


def test_code_must_be_given_again_and_keep_its_shapes(trained):
    folder, _ = trained
    before, given = contents(folder), {}
    for name, part in dict(
        network=Net(), optimizer=optax.adam(0.02), loss=loss_with_stones
    ).items():
        with pytest.raises(ValueError, match=f"give it again, as {name}="):
            train(Split(7), folder, iterations=31, **given)
        given[name] = part
    with pytest.raises(ValueError, match=r"another network or game: .*\[32\] .*\[8\]"):
        train(Split(7), folder, iterations=31, **given)
    assert contents(folder) == before


@pytest.mark.parametrize("devices", [1, 2])
def test_a_killed_module_ends_as_an_unbroken_one(devices, spawn, tmp_path, capsys):
    def run(event, folder):
        own = ["--network", f"{MODULE}:width=6", "--optimizer", "optax:adamw:learning_rate=1e-2"]
        own += ["--loss", "own_parts:loss_with_stones", "--cpu-devices", devices]
        limits = ["--out", tmp_path / folder, "--iterations", 5, "--checkpoint-seconds", 0]
        process = spawn(Path(__file__).with_name("tiny_run.py"), event, *own, *limits)
        return *process.communicate(timeout=200), process.returncode

    assert run("commit", "broken")[2] == -signal.SIGKILL
    for folder in ("broken", "whole"):
        printed, errors, status = run("never", folder)
        assert status == 0, errors
        networks = json.loads(printed)["networks"]
        assert len(networks) == devices and len(set(networks)) == 1
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    agent = f"policy:network={tmp_path / 'whole'}@best,module={MODULE}:width=6,actions=3"
    assert main(["match", "examples.own_game:Nim:stones=7", agent, "random", "--games", "4"]) == 0
    assert "4 games" in capsys.readouterr().out


def learn(game, network, iterations=30, **settings):
    sizes = dict(num_games=16, num_moves=4, num_simulations=8, num_updates=8)
    learner = Learner(game, Settings.for_game(game, network=network, **sizes, **settings))
    state = learner.init()
    for _ in range(iterations):
        state, _ = learner.iterate(state, 0.03)
    return learner.evaluator(*state.weights), state


def table(rows, actions, values):
    """A network of plain functions, for toys, whose observations are the positions' numbers."""

    def apply(params, observation):
        index = observation[:, 0].astype(int)
        return params[0]["bias"][index], params[1]["bias"][index]

    start = [{"bias": jnp.zeros((rows, actions))}, {"bias": jnp.zeros((rows, *values))}]
    return lambda key, observation: start, apply


@pytest.mark.parametrize("payoffs", [(1, -1), (1, 0.5, -1.5)])
def test_plain_functions_learn_values_by_player_id(payoffs):
    second = Position({0: end(*payoffs)}, player=1)
    toy = build([Position({0: second})], num_actions=2, num_players=len(payoffs))
    evaluate, _ = learn(toy.game, table(8, 2, [len(payoffs)]))
    value = evaluate(leaves_of(toy.game, jnp.int32([0, 1])))[1]
    np.testing.assert_allclose(value, [payoffs, payoffs], atol=0.1)


def test_plain_functions_may_have_state_and_a_key():
    init, apply = table(8, 3, [])

    def counting(params, state, observation, *, train, key):
        assert train == (key is not None)
        return apply(params, observation), state + train

    _, state = learn(GAME, (lambda *a: (init(*a), jnp.int32(0)), counting), iterations=2)
    assert state.statistics == 2 * 8


def test_the_built_in_network_may_be_given_as_a_module(unbroken, tmp_path):
    architecture, params = read_network(unbroken)
    module = ResidualNetwork(architecture)
    train(GAME, tmp_path, iterations=1, network=module, init_from=unbroken, quiet=True, **SIZES)
    found, moved = read_network(tmp_path)
    assert found == architecture and 0 < abs(moved["head"] - params["head"]).max() < 0.01


def test_a_warm_start_takes_the_sizes_and_outlives_its_source(copy, unbroken, tmp_path):
    folder, (_, params) = tmp_path / "new", read_network(copy)
    options = dict(iterations=1, init_from=copy, learning_rate=0, quiet=True, **SIZES)
    with pytest.raises(ValueError, match="weights are for another network or game"):
        train(GAME, folder, width=4, **options)
    assert not folder.exists()
    train(GAME, folder, **options)
    copy.rename(tmp_path / "gone")
    train(GAME, folder, **options | dict(iterations=2))
    np.testing.assert_allclose(read_network(folder)[1]["head"], params["head"], rtol=1e-5)
    with pytest.raises(ValueError, match="started from .*run, not"):
        train(GAME, folder, init_from=unbroken)


def test_a_setting_of_a_replaced_part_gets_a_warning():
    with pytest.warns(UserWarning) as caught:
        Settings.for_game(GAME, network=Net(), width=3, optimizer=optax.sgd(1), learning_rate=1)
    assert [str(x.message).split()[0] for x in caught] == ["width", "learning_rate"]


COOPERATIVE = build([Position({0: end(1, 1)})], num_actions=3, num_players=2, zero_sum=False).game


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (GAME, dict(network=Net(actions=4)), r"logits must have shape \[L, A\]"),
        (GAME, dict(network=Net(values=1)), r"value must have shape \[L\] or \[L, 2\]"),
        (COOPERATIVE, dict(network=Net()), "rewards do not sum to 0"),
        (GAME, dict(network=Net), r"write Net\(...\)"),
        (GAME, dict(network=3), "a linen module or a pair"),
        (GAME, dict(network="lines"), "a plane of zeros and ones"),
        (GAME, dict(network=f"{MODULE}:depth=3"), "this network takes width="),
        (GAME, dict(optimizer=optax.sgd), r"such as optax.adamw\(1e-3\)"),
        (GAME, dict(optimizer="optax:sgd"), "missing a required argument: 'learning_rate'"),
        (GAME, dict(loss=lambda outputs, batch: outputs[1]), "a loss returns a scalar"),
        (GAME, dict(loss=lambda outputs, batch: (0.0, {"elo": 1})), "the loss reports elo"),
    ],
)
def test_a_wrong_part_is_refused_before_anything_is_written(game, settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        train(game, tmp_path, iterations=1, **SIZES, **settings)
    assert not contents(tmp_path)
