"""Training from memory maps and from iterables of batches."""

import sys

import numpy as np
import pytest
from regression import (
    JOB,
    MEMBERS,
    ONE_BATCH,
    THREE_BATCHES,
    VALIDATED_JOB,
    X,
    Y,
    assert_same_results,
)

from rpl_jax import InputError, ensemble, record_programs
from rpl_jax.ensemble import Batches, data_sources, store, stream_batches, train
from rpl_jax.ensemble.mapped_files import open_mapped_file

# Three batches for each epoch, of which the last is short.
BATCHES = [(X[start : start + 10], Y[start : start + 10]) for start in (0, 10, 20)]
STREAM_JOB = VALIDATED_JOB.replace(data=BATCHES, batches=stream_batches(steps=12))


@pytest.fixture
def mapped_inputs(tmp_path, monkeypatch):
    """`X` as a memory map that counts as large, and is read five steps at a time."""
    monkeypatch.setattr(data_sources, "MIN_MAPPED_BYTES", 1)
    monkeypatch.setattr(data_sources, "CHUNK_BYTES", 5 * 2 * 10 * 16)
    np.save(tmp_path / "x.npy", X)
    return np.load(tmp_path / "x.npy", mmap_mode="r+")


def test_a_memory_map_gives_the_results_of_an_array_without_being_transferred(mapped_inputs):
    job = JOB.replace(batches=ensemble.shuffled_epochs(24, batch_size=10, epochs=4))
    with record_programs() as programs:
        trained = train(job.replace(data=(mapped_inputs, Y)), MEMBERS, placement=THREE_BATCHES)
    assert_same_results(trained, train(job, MEMBERS, placement=THREE_BATCHES))
    shapes = {abstract.shape for program in programs for abstract in program.shapes}
    assert (2, 5, 10, 3) in shapes
    assert (32, 3) not in shapes


def test_a_changed_memory_map_is_trained_again(mapped_inputs, tmp_path):
    job = JOB.replace(data=(mapped_inputs, Y))
    options = {"placement": THREE_BATCHES, "folder": tmp_path / "run"}
    first = train(job, MEMBERS, **options)
    mapped_inputs[-1] += 1
    assert not np.allclose(train(job, MEMBERS, **options).params, first.params)


@pytest.mark.parametrize(
    "view", [np.s_[:], np.s_[5::2, 1:], np.s_[:, 2], np.s_[::-1], np.s_[:, ::2]], ids=str
)
def test_any_view_of_a_memory_map_is_read(mapped_inputs, view):
    rows = np.array([[7, 0], [3, 3]])
    data = data_sources.MappedData(mapped_inputs[view])
    np.testing.assert_array_equal(data.read_rows(rows), X[view][rows])


def test_a_map_is_read_from_its_file_only_while_the_two_agree(mapped_inputs, tmp_path):
    assert bool(open_mapped_file(mapped_inputs)) == (sys.platform == "linux")
    changed = np.load(tmp_path / "x.npy", mmap_mode="c")
    changed[:] = 5
    assert (data_sources.MappedData(changed).read_rows(np.arange(24)) == 5).all()
    np.save(tmp_path / "new.npy", -X)
    (tmp_path / "new.npy").replace(tmp_path / "x.npy")
    np.testing.assert_array_equal(data_sources.MappedData(mapped_inputs).sample, X[:1])


def iterate_through_one_buffer():
    buffer = np.empty_like(X)
    for x, y in BATCHES * 4:
        buffer[: len(x)] = x
        yield buffer[: len(x)], y


def test_a_stream_gives_the_results_of_the_same_rows():
    rows = np.tile(np.arange(30).reshape(3, 10), (4, 1))
    plan = Batches(lambda key: (rows.clip(max=23), rows < 24), 12)
    expected = train(VALIDATED_JOB.replace(batches=plan), MEMBERS, placement=ONE_BATCH)
    for data in BATCHES, iterate_through_one_buffer():
        trained = train(STREAM_JOB.replace(data=data), MEMBERS, placement=THREE_BATCHES)
        assert_same_results(trained.replace(step_counts=None), expected)


def test_a_stream_resumes_only_with_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SAVE_INTERVAL_SECONDS", 0)
    options = {"placement": THREE_BATCHES, "folder": tmp_path}
    with pytest.raises(InputError, match=r"ended after 9 batches, but Job.batches has 12 steps"):
        train(STREAM_JOB.replace(data=iter(BATCHES * 3)), MEMBERS, **options)
    with pytest.raises(InputError, match=r"first 8 batches of Job.data differ"):
        train(STREAM_JOB.replace(data=BATCHES[:2]), MEMBERS, **options)
    calls = []
    resumed = train(STREAM_JOB, MEMBERS, log=calls.append, **options)
    assert min(curves.steps[0] for curves in calls) == 8
    assert_same_results(resumed, train(STREAM_JOB, MEMBERS, placement=THREE_BATCHES))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (STREAM_JOB.replace(data=(X, Y)), "must be an iterator, a list or a loader .* not tuple"),
        (STREAM_JOB.replace(data=[]), "ended after 0 batches"),
        (JOB.replace(data=iter(BATCHES)), "pass batches=stream_batches"),
    ],
)
def test_data_that_does_not_fit_the_batches_is_named(job, message):
    with pytest.raises(InputError, match=message):
        train(job, MEMBERS)
