"""Training on several devices and several hosts, each in a separate process."""

import socket
import subprocess
import sys
import warnings

import numpy as np
import pytest

import rpl_jax

ENROLL_SCRIPT = """
import sys, jax
path, device_count, *cluster = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", int(device_count))
if cluster:
    address, process_index = cluster[0], int(cluster[1])
    jax.distributed.initialize(address, 2, process_index, coordinator_bind_address=address)
import rpl_jax
targets, negatives, test = rpl_jax.simulated_speakers(negatives=10, dimension=24, test_clips=20)
recipe = rpl_jax.recipes.Paper(adapter=rpl_jax.MLP(widths=(16, 8)), epochs=3)
model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=30)
model.save(path)
assert (rpl_jax.load(path).scores(test) == model.scores(test)).all()
if cluster:
    recipe = rpl_jax.recipes.Robust(keep_best=True, steps=40)
    splits = rpl_jax.as_splits(test, splits=1, validation=0.3)
    first = rpl_jax.sweep(splits, recipe, seeds=3, folder=path + "-sweep")
    resumed = rpl_jax.sweep(splits, recipe, seeds=3, folder=path + "-sweep")
    assert first.rows == resumed.rows
    try:
        rpl_jax.enroll(targets, negatives.replace(embeddings=negatives.embeddings + process_index))
        sys.exit("hosts with different data trained together")
    except rpl_jax.InputError as error:
        assert "hosts hold different data" in str(error)
"""
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(negatives=10, dimension=24, test_clips=20)
RECIPE = rpl_jax.recipes.Paper(adapter=rpl_jax.MLP(widths=(16, 8)), epochs=3)


def enroll_in_subprocesses(path, *arguments_per_process):
    """Run `ENROLL_SCRIPT` once for each list of arguments, and return the model that it saved."""
    command = [sys.executable, "-c", ENROLL_SCRIPT, path]
    processes = [subprocess.Popen([*command, *arguments]) for arguments in arguments_per_process]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return rpl_jax.load(path)


@pytest.fixture(scope="module")
def single_device_model():
    placement = rpl_jax.Placement(devices=[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*too few or too alike")
        return rpl_jax.enroll(TARGETS, NEGATIVES, recipe=RECIPE, seeds=30, placement=placement)


def assert_same_candidates(model, reference_model):
    scores = model.candidate_scores(TEST[:100])
    expected = reference_model.candidate_scores(TEST[:100])
    errors = np.linalg.norm(scores - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    assert len(errors) == 30
    assert errors.max() < 1e-3


def test_four_devices_match_a_single_device(tmp_path, single_device_model):
    assert_same_candidates(enroll_in_subprocesses(tmp_path / "model", ["4"]), single_device_model)


def test_two_hosts_match_a_single_device_share_a_sweep_and_compare_their_data(
    tmp_path, single_device_model
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    hosts = [["1", address, str(process_index)] for process_index in range(2)]
    assert_same_candidates(enroll_in_subprocesses(tmp_path / "model", *hosts), single_device_model)
