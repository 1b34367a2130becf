"""Curves that reach a callback during training."""

import struct
import threading

import numpy as np
import pytest
from regression import JOB, MEMBERS, ONE_BATCH, THREE_BATCHES, VALIDATED_JOB, assert_same_results
from tensorboardX import SummaryWriter
from tensorboardX.proto.event_pb2 import Event

from rpl_jax.ensemble import train


@pytest.mark.parametrize("min_call_seconds", [0, np.inf], ids=["separate", "merged"])
def test_every_step_and_validation_is_logged_once_and_in_order(min_call_seconds, monkeypatch):
    monkeypatch.setattr("rpl_jax.ensemble.chunks.MIN_CALL_SECONDS", min_call_seconds)
    job = VALIDATED_JOB.replace(validate_every=14)
    calls = []
    trained = train(job, MEMBERS, placement=THREE_BATCHES, log=calls.append, log_every=3)
    assert_same_results(trained, train(job, MEMBERS, placement=ONE_BATCH))
    for first_index in 0, 2, 4:
        batch_calls = [curves for curves in calls if curves.indices[0] == first_index]
        assert np.hstack([curves.steps for curves in batch_calls]).tolist() == list(range(36))
        stops = [curves.steps[-1] + 1 for curves in batch_calls]
        assert stops == sorted([*range(3, 37, 3), 14, 28])
        losses = np.hstack([curves.values["loss"] for curves in batch_calls])
        validations = [curves.validation for curves in batch_calls if curves.validation is not None]
        expected = trained[first_index : first_index + 2]
        np.testing.assert_array_equal(losses, expected.losses)
        np.testing.assert_array_equal(np.transpose(validations), expected.validations)


def test_training_does_not_wait_for_the_callback():
    has_finished = threading.Event()
    waits = []
    train(
        JOB,
        MEMBERS,
        placement=ONE_BATCH,
        callback=lambda trained: has_finished.set(),
        log=lambda curves: waits.append(has_finished.wait(timeout=20)),
        log_every=10,
    )
    assert waits == [True] * 4


def test_an_error_in_the_callback_is_raised():
    with pytest.raises(ZeroDivisionError):
        train(JOB, MEMBERS, placement=ONE_BATCH, log=lambda curves: 1 / 0, log_every=10)


def read_scalars(path):
    """Yield the tag, step and value of each scalar in the TensorBoard event file at `path`."""
    content = path.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event = Event.FromString(content[12 : 12 + length])
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
        content = content[16 + length :]


def test_curves_reach_tensorboard(tmp_path):
    def write_losses(curves):
        for index, losses in zip(curves.indices, curves.values["loss"], strict=True):
            writer.add_scalar(f"loss/{index}", losses.mean(), curves.steps[-1])

    with SummaryWriter(tmp_path) as writer:
        trained = train(JOB, MEMBERS, placement=ONE_BATCH, log=write_losses, log_every=10)
    (path,) = tmp_path.iterdir()
    scalars = {step: value for tag, step, value in read_scalars(path) if tag == "loss/4"}
    assert list(scalars) == [9, 19, 29, 35]
    assert scalars[19] == pytest.approx(trained.losses[4, 10:20].mean())
