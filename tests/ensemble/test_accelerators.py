"""The code path of a GPU or TPU, run on the CPU and lowered for a TPU."""

import dataclasses
import pickle
import re

import jax
import numpy as np
import pytest
from standins import lower_for_tpu

import rpl_jax
from rpl_jax import MLP, Placement, record_programs
from rpl_jax.core.backend import ACCELERATOR_BACKEND, Backend
from rpl_jax.ensemble import fuse, map_seeds
from rpl_jax.recipes import Paper, Robust, Transformer

# The models here train for only a few steps, so their thresholds reject most clips.
pytestmark = pytest.mark.filterwarnings("ignore:.*too few or too alike")
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=12, negatives=4, test_clips=4)
PAPER = Paper(adapter=MLP(widths=(16, 8)), epochs=3, anchors=4)
TWO_DEVICES = Placement(devices=[0, 1])
COLLECTIVE_PATTERN = re.compile("all_reduce|all_gather|all_to_all|collective_|reduce_scatter")


def add_frames(table):
    noise = np.random.default_rng(0).normal(size=(len(table), 20, 1, table.dimension))
    return table.replace(frames=list((noise + table.embeddings[:, None, None]).astype("f4")))


def assert_no_collectives_or_dynamic_loops(programs):
    for program in programs:
        assert not COLLECTIVE_PATTERN.search(lower_for_tpu(program, jax.devices()))
        assert "while[" not in str(program.jit(jax.devices()).trace(*program.shapes).jaxpr)


@pytest.mark.parametrize(
    "recipe",
    [PAPER, PAPER.replace(keep_best=True, check_every=5), Robust(steps=5), Transformer(steps=3)],
    ids=["paper", "validated", "robust", "transformer"],
)
def test_a_model_is_the_same_and_its_programs_lower_for_a_tpu(recipe):
    tables = TARGETS, NEGATIVES, TEST
    targets, negatives, test = map(add_frames, tables) if recipe.needs_frames else tables
    options = {"recipe": recipe, "seeds": 5, "validation": test if recipe.keep_best else None}
    expected = rpl_jax.enroll(targets, negatives, **options)
    with record_programs(as_accelerator=True) as programs:
        model = rpl_jax.enroll(targets, negatives, placement=TWO_DEVICES, **options)
        scores = model.scores(test)
    assert (model.candidates.kept == expected.candidates.kept).all()
    np.testing.assert_allclose(scores, expected.scores(test), rtol=1e-3, atol=1e-4)
    training_name = "train_step_chunk" if recipe.keep_best else "train_seed_batch"
    assert {training_name, "fuse_block"} <= {program.name for program in programs}
    assert_no_collectives_or_dynamic_loops(programs)


def test_a_sweep_is_the_same_and_has_static_step_counts():
    splits = [(TARGETS, NEGATIVES, TEST)]
    grid = {"shots": [1, 6], "learning_rate": [0.01, 0.1]}
    expected = rpl_jax.sweep(splits, PAPER, grid, seeds=2)
    with record_programs(as_accelerator=True) as programs:
        results = rpl_jax.sweep(splits, PAPER, grid, seeds=2, placement=TWO_DEVICES)
    for row, expected_row in zip(results.rows, expected.rows, strict=True):
        assert row["oscr"] == pytest.approx(expected_row["oscr"], abs=1e-3)
    assert [program.name for program in programs].count("train_seed_batch") == 2
    assert_no_collectives_or_dynamic_loops(programs)


def test_seeds_are_fused_in_groups_that_need_not_divide_them(monkeypatch):
    random = np.random.default_rng(0)
    params = random.normal(size=(7, 3, 2)).astype("f4")
    x = random.normal(size=(8, 3)).astype("f4")
    weights = np.float32([1, 2, 3, 0, 5, 6, 7])
    outputs = x @ params
    params[3] = np.nan
    changes = {"scoring_group_bytes": 3 * x.nbytes // 2}
    backend = Backend(**dataclasses.asdict(ACCELERATOR_BACKEND) | changes)
    monkeypatch.setattr("rpl_jax.core.programs.ACCELERATOR_BACKEND", backend)
    with record_programs(as_accelerator=True) as programs:
        fused = fuse(lambda matrix, x: x @ matrix, params, x, weights=weights)
        mapped = map_seeds(lambda matrix, x: x @ matrix, params, x)
    assert "stablehlo.while" in lower_for_tpu(programs[0], jax.devices())
    np.testing.assert_allclose(fused, np.average(outputs, 0, weights), atol=1e-5)
    np.testing.assert_allclose(mapped[weights > 0], outputs[weights > 0], atol=1e-5)


def test_a_model_stays_on_its_devices_and_can_still_be_pickled():
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=PAPER, seeds=2, placement=Placement(1, [1]))
    scores = model.scores(TEST)
    assert model.candidates.devices == (jax.devices()[1],)
    assert (pickle.loads(pickle.dumps(model)).scores(TEST) == scores).all()


@pytest.mark.parametrize(
    ("precision", "marker"), [("tf32", "HIGH,"), ("bfloat16", "lhs_precision_type = bf16")]
)
def test_precision_reaches_training_but_not_scoring(precision, marker):
    with record_programs(as_accelerator=True) as programs:
        rpl_jax.enroll(TARGETS, NEGATIVES, recipe=PAPER, seeds=2, precision=precision)
    names = {program.name for program in programs if marker in lower_for_tpu(program)}
    assert names == {"train_seed_batch"}


def test_a_saved_sweep_does_not_reuse_another_precision(tmp_path):
    def count_trained_batches(precision):
        batches = []
        options = {"precision": precision, "callback": lambda batch, label: batches.append(batch)}
        rpl_jax.sweep([(TARGETS, NEGATIVES, TEST)], PAPER, seeds=1, folder=tmp_path, **options)
        return len(batches)

    precisions = "bfloat16", "float32", "bfloat16"
    assert [count_trained_batches(precision) for precision in precisions] == [1, 1, 0]
    with pytest.raises(rpl_jax.InputError, match="must be float32, tf32, bfloat16, not 'half'"):
        count_trained_batches("half")
