"""Adding clips to a large model, which keeps its trained adapters."""

import numpy as np
import pytest

import rpl_jax
from rpl_jax import ensemble
from rpl_jax.recipes import Robust
from rpl_jax.system.fitting import transfer

# The first 100 targets have 160 points and no padding, so another target enlarges the arrays.
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(
    targets=108, shots=4, negatives=10, unknowns=100, test_clips=4, dimension=64
)
OLD_TARGETS = TARGETS[:400]


def get_new_clips(start, stop):
    return TARGETS[400 + 4 * start : 400 + 4 * stop]


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(OLD_TARGETS, NEGATIVES, seeds=2, audit=False)


@pytest.fixture
def trained_jobs(monkeypatch):
    jobs = []
    train = ensemble.train

    def record_job(job, *arguments, **options):
        jobs.append(job)
        return train(job, *arguments, **options)

    monkeypatch.setattr(ensemble, "train", record_job)
    return jobs


def test_add_trains_nothing_and_is_close_to_a_refit(model, trained_jobs):
    original_points = model.candidates.params["reciprocal"].copy()
    clips = [get_new_clips(0, 2), {"a": get_new_clips(2, 3).embeddings}, TEST[:2]]
    added = model.add(clips, audit=False)
    assert not trained_jobs
    np.testing.assert_array_equal(model.candidates.params["reciprocal"], original_points)
    refitted = added.refit()
    assert len(trained_jobs) == 1
    assert added.speakers == refitted.speakers
    np.testing.assert_allclose(added.scores(TEST), refitted.scores(TEST), atol=0.03)
    assert added.threshold == pytest.approx(refitted.threshold, abs=0.01)


def test_each_target_keeps_its_learned_offset(model):
    added = model.add(get_new_clips(0, 2), audit=False).candidates
    offsets = transfer._compute_point_offsets(added, Robust())
    is_new = np.isin(np.arange(offsets.shape[1]), added.enrolment.columns_of(get_new_clips(0, 2)))
    expected_offsets = transfer._compute_point_offsets(model.candidates, Robust())
    np.testing.assert_allclose(offsets[:, ~is_new], expected_offsets, atol=1e-6)
    np.testing.assert_allclose(offsets[:, is_new], 0, atol=1e-6)


def test_growth_accumulates_across_saves_until_training_is_due(model, trained_jobs, tmp_path):
    added = model.add(get_new_clips(0, 3), audit=False)
    added.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.scores(TEST), added.scores(TEST))
    loaded = loaded.add(get_new_clips(3, 5), audit=False)
    assert not trained_jobs
    retrained = loaded.add(get_new_clips(5, 6), audit=False)
    assert len(trained_jobs) == 1
    assert "trained_clip_counts" not in retrained.candidates.shared


def test_remove_trains_again(model):
    restored = model.add(get_new_clips(0, 1), audit=False).remove("target-101")
    np.testing.assert_array_equal(restored.scores(TEST), model.scores(TEST))


def test_other_settings_and_a_changed_strength_need_training(model):
    candidates = model.candidates
    enrolment = model.enrolment.replace(targets=TARGETS[:404])
    assert transfer.transfer_candidates(candidates, enrolment)
    assert not transfer.transfer_candidates(candidates.replace(recipe=Robust(steps=80)), enrolment)
    shared = candidates.shared | {"trained_strength": candidates.shared["strength"] - 0.2}
    assert not transfer.transfer_candidates(candidates.replace(shared=shared), enrolment)
