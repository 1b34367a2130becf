"""Comparisons with PyTorch's stored outputs, which need neither PyTorch nor any data."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parity import cases
from standins import compute_relative_error

import rpl_jax
from rpl_jax import Enrolment, Table
from rpl_jax.ensemble import Batches, train
from rpl_jax.padding import pad_rows
from rpl_jax.recipes import Paper, TransformerPaper

EXPECTED = dict(np.load(Path(__file__).with_name("outputs.npz")))


def train_recipe(recipe, table, initial_params):
    """Train one seed on the cases' batches, and return its losses, its parameters and `shared`."""
    enrolment = Enrolment(table)
    shared = recipe.prepare(enrolment)
    indices = cases.generate_batch_indices(len(table), recipe.batch_size)
    batches = Batches(lambda key: (jnp.array(indices), np.ones(indices.shape, bool)), len(indices))
    job = recipe.job(enrolment, shared).replace(init=lambda key: initial_params, batches=batches)
    trained = train(job, 1)
    return trained.losses[0], jax.tree.map(lambda leaf: leaf[0], trained.params), shared


def test_the_paper_recipe_matches_pytorch():
    case = cases.generate_paper_case()
    head = {
        "reciprocal": pad_rows(case.reciprocal_points),
        "central": pad_rows(case.central_points),
        "radius": 0.0,
    }
    table = Table(case.embeddings, [f"{label:02}" for label in case.labels])
    losses, params, shared = train_recipe(Paper(), table, {"adapter": case.layers, "head": head})
    np.testing.assert_allclose(losses, EXPECTED["paper losses"], rtol=1e-4)
    np.testing.assert_allclose(params["head"]["radius"], EXPECTED["paper radius"][0], rtol=1e-4)
    scores = Paper().score(shared, params, case.embeddings[:10])[:, :105]
    assert compute_relative_error(scores, EXPECTED["paper scores"]) < 1e-4


def test_the_transformer_paper_recipe_matches_pytorch():
    clips, labels = cases.generate_frames()
    recipe = TransformerPaper(dropout=0, steps=cases.STEP_COUNT)
    weights = cases.generate_transformer_weights(recipe.width, recipe.hidden)

    def convert_module(prefix, rows=slice(None), weight_name="kernel"):
        return {
            weight_name: weights[f"layer.{prefix}weight"][rows].T,
            "bias": weights[f"layer.{prefix}bias"][rows],
        }

    # PyTorch stacks the three projections in one matrix.
    query_rows, key_rows, value_rows = np.arange(3 * recipe.width).reshape(3, -1)
    layer = {
        "query": convert_module("self_attn.in_proj_", query_rows),
        "key": convert_module("self_attn.in_proj_", key_rows),
        "value": convert_module("self_attn.in_proj_", value_rows),
        "output": convert_module("self_attn.out_proj."),
        "expand": convert_module("linear1."),
        "contract": convert_module("linear2."),
        "attention_norm": convert_module("norm1.", weight_name="scale"),
        "feed_forward_norm": convert_module("norm2.", weight_name="scale"),
    }
    initial_params = {
        "network": {"project": weights["project.weight"].T, "layers": [{"params": layer}]},
        "head": {"weights": pad_rows(weights["head.weight"])},
    }
    table = rpl_jax.as_table(clips, frames=True).replace(speakers=labels)
    losses, params, shared = train_recipe(recipe, table, initial_params)
    np.testing.assert_allclose(losses, EXPECTED["transformer losses"], rtol=1e-4)
    embeddings = recipe.adapt(shared, params, recipe.features(shared, table))
    logits = embeddings @ params["head"]["weights"].T
    assert compute_relative_error(logits[:, :6], EXPECTED["transformer logits"]) < 1e-4


@pytest.mark.parametrize("name", cases.CHECKPOINT_WRITERS)
def test_an_encoder_matches_pytorch(name, tmp_path, full_size):
    path = cases.CHECKPOINT_WRITERS[name](tmp_path)
    if name in ("campplus", "eres2netv2"):
        outputs = rpl_jax.load_encoder(name, weights=path).embed(cases.CLIPS)
    else:
        encoder = rpl_jax.load_encoder(name, weights=path, layers=range(3))
        outputs = [frames[:: cases.FRAME_STEP] for frames in encoder.frames(cases.CLIPS)]
    for index, output in enumerate(outputs):
        assert compute_relative_error(output, EXPECTED[f"{name} {index}"]) < 1e-4


def test_the_stored_outputs_match_pytorch():
    reference = pytest.importorskip("parity.pytorch_outputs", reason="needs the parity extra")
    outputs = reference.compute_outputs()
    assert outputs.keys() == EXPECTED.keys()
    for name, output in outputs.items():
        assert compute_relative_error(output, EXPECTED[name]) < 5e-5, name
