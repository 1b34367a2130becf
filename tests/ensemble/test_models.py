"""NNX modules and Equinox trees as models, and saving their results."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest
from flax import nnx
from regression import JOB, MEMBERS, ONE_BATCH, VALIDATED_JOB, X, Y, assert_same_results

from rpl_jax import InputError, ensemble
from rpl_jax.ensemble import Members, Trained, train

TWO_MEMBERS = Members({"learning_rate": [0.01, 0.05]})


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.output = nnx.Linear(4, 1, rngs=rngs)
        self.tied_output = self.output
        self.activation = lambda x: nnx.relu(x)

    def __call__(self, x):
        x = self.dropout(self.activation(self.norm(self.hidden(x))))
        return (self.output(x) + self.tied_output(x))[:, 0]


def compute_network_errors(model, batch, key=None):
    x, y = batch
    return (model(x) - y) ** 2


NNX_JOB = JOB.replace(
    init=lambda key: Network(nnx.Rngs(key)),
    loss=compute_network_errors,
    validate=lambda model: model(X),
    validate_every=18,
)


@pytest.fixture(scope="module")
def networks():
    return train(NNX_JOB, TWO_MEMBERS, placement=ONE_BATCH._replace(width=2))


def test_an_nnx_member_matches_a_hand_written_loop(networks):
    init_key, plan_key, _ = jax.random.split(jax.random.key(1), 3)
    model = Network(nnx.Rngs(init_key))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def run_step(model, optimizer, batch):
        gradients = nnx.grad(lambda model: compute_network_errors(model, batch).mean())(model)
        optimizer.update(model, gradients)

    for rows in np.asarray(JOB.batches.draw_plan(plan_key)[0])[:36]:
        run_step(model, optimizer, (X[rows], Y[rows]))
    model.eval()
    member = networks.get_model(1)
    assert member.tied_output is member.output
    assert_same_results(member.norm.mean[...], model.norm.mean[...])
    np.testing.assert_allclose(
        networks.validations[1, -1], nnx.jit(Network.__call__)(model, X), 1e-3
    )


def test_fusion_receives_each_module_in_evaluation_mode(networks):
    fused = ensemble.fuse(lambda model, x: model(x), networks.params, X)
    assert_same_results(fused, networks.validations[:, -1].mean(axis=0))


def test_a_saved_module_loads_and_trains_further(networks, tmp_path):
    networks.save(tmp_path / "result")
    loaded = Trained.load(tmp_path / "result", like=Network(nnx.Rngs(0)))
    assert isinstance(loaded.get_model(0), Network)
    assert_same_results(loaded.params.arrays, networks.params.arrays)
    assert_same_results(loaded.replace(params=None), networks.replace(params=None))
    members = TWO_MEMBERS.replace(params=loaded.params)
    continued = train(NNX_JOB.replace(validate=None, validate_every=100), members)
    assert continued.losses[1, :6].mean() < 0.5 * networks.losses[1, :6].mean()
    with pytest.raises(InputError, match=r"result: holds the parameter .* where `like` has"):
        Trained.load(tmp_path / "result", like=nnx.Linear(3, 4, rngs=nnx.Rngs(0)))


def test_only_the_float_arrays_of_an_equinox_tree_are_trained():
    def init_model(key):
        layers = [equinox.nn.MLP(3, "scalar", 4, 1, key=key), equinox.nn.Dropout(0.01)]
        return {"layers": layers, "order": jnp.array([2, 0, 1]), "buffers": {"calls": 0}}

    def compute_loss(model, batch, key):
        x, y = batch
        network, dropout = model["layers"]
        outputs = jax.vmap(network)(dropout(x[:, model["order"]], key=key))
        return (outputs - y) ** 2, {"buffers": {"calls": model["buffers"]["calls"] + 1}}

    job = JOB.replace(init=init_model, loss=compute_loss)
    with jax.numpy_rank_promotion("allow"):
        trained = train(job, TWO_MEMBERS, placement=ONE_BATCH)
    model = trained.get_model(1)
    assert trained.losses[1, -3:].mean() < 0.3 * trained.losses[1, :3].mean()
    assert model["layers"][0].activation is jax.nn.relu
    assert model["layers"][1].p == 0.01
    assert model["order"].tolist() == [2, 0, 1]
    assert model["buffers"]["calls"] == 36


def test_a_module_with_state_inside_a_dict_is_refused():
    job = NNX_JOB.replace(init=lambda key: {"network": Network(nnx.Rngs(key))})
    with pytest.raises(InputError, match=r"\['network'\]; return a single module"):
        train(job, TWO_MEMBERS)


def test_a_tree_with_only_static_leaves_is_refused():
    with pytest.raises(InputError, match="nothing to train"):
        train(JOB.replace(init=lambda key: {"weight": 0.0, "bias": 0}), TWO_MEMBERS)


@pytest.fixture(scope="module")
def trained():
    return train(VALIDATED_JOB, MEMBERS, placement=ONE_BATCH)


def test_a_result_replaces_only_an_earlier_result(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained[:2].save("results/first")
    with pytest.raises(InputError, match="already exists"):
        trained.save("results/first")
    with pytest.raises(InputError, match="results: holds no result"):
        trained.save("results", overwrite=True)
    assert_same_results(Trained.load("results/first"), trained[:2])
    trained.save("results/first", overwrite=True)
    assert_same_results(Trained.load("results/first"), trained)
    with pytest.raises(InputError, match="missing: holds no result"):
        Trained.load("missing")
    with pytest.raises(InputError, match="does not support the scheme 'ftp://'"):
        trained.save("ftp://result")


def test_a_result_has_a_short_repr_and_plain_rows(trained):
    assert repr(trained) == (
        "Trained(members=6, steps=36, params=7.2e-05 MB, hyperparameters=['learning_rate'])"
    )
    rows = trained.replace(outputs={"score": np.arange(6), "vector": np.eye(6)}).to_rows()
    assert rows[1] == {
        "member": 1,
        "seed": 1,
        "step_count": 36,
        "diverged": False,
        "learning_rate": 0.1,
        "loss": pytest.approx(trained.losses[1, -1]),
        "validation": pytest.approx(trained.validations[1, -1]),
        "output/score": 1,
    }
    assert pd.DataFrame(rows).to_dict("records") == pl.DataFrame(rows).to_dicts() == rows
