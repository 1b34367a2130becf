"""Saving and loading models, including corrupt files and interrupted saves."""

import json
import os
import resource
import shutil
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, Table
from rpl_jax.recipes import Paper

# Orbax leaves callbacks behind when a save or a load fails.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

NAMES = ["Zoë", "王芳", "007", "NA", "=1+1"]
SIMULATED, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=8, test_clips=4)
TARGETS = Table(SIMULATED.embeddings, np.repeat(NAMES, 6), SIMULATED.sessions, SIMULATED.ids)
SMALL_RECIPE = Paper(adapter=rpl_jax.MLP(widths=(32, 16)), epochs=20, anchors=4, decay_epochs=(15,))


@pytest.fixture(scope="module")
def old_model():
    return rpl_jax.enroll(TARGETS, NEGATIVES, recipe="cosine")


@pytest.fixture(scope="module")
def new_model(old_model):
    return old_model.remove("NA")


@pytest.fixture(scope="module")
def template_directory(old_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("template") / "model"
    old_model.save(directory)
    return directory


@pytest.fixture
def model_directory(template_directory, tmp_path):
    """A private copy of the saved `old_model`."""
    return shutil.copytree(template_directory, tmp_path / "model")


@pytest.mark.parametrize("recipe", ["cosine", SMALL_RECIPE, rpl_jax.recipes.DEFAULT_RECIPE])
def test_a_reloaded_model_is_identical_and_refits_from_itself(tmp_path, recipe):
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=9, base_seed=4)
    model.save(tmp_path / "before")
    loaded = rpl_jax.load((tmp_path / "before").rename(tmp_path / "moved [1]"))
    assert (loaded.recipe, loaded.threshold) == (model.recipe, model.threshold)
    assert loaded.speakers == tuple(sorted(NAMES))
    np.testing.assert_array_equal(loaded.scores(TEST), model.scores(TEST))
    np.testing.assert_array_equal(loaded.refit().scores(TEST), model.scores(TEST))
    np.testing.assert_array_equal(loaded.candidates.losses, model.candidates.losses)
    np.testing.assert_equal(loaded.enrolment.clips.columns(), model.enrolment.clips.columns())


def test_only_a_model_is_overwritten_and_only_on_request(model_directory, new_model):
    with pytest.raises(InputError, match="already exists"):
        new_model.save(model_directory)
    with pytest.raises(InputError, match="is not a model"):
        new_model.save(model_directory.parent, overwrite=True)
    new_model.save(model_directory, overwrite=True)
    assert len(rpl_jax.load(model_directory).speakers) == 4
    assert len(list(model_directory.glob("arrays-*"))) == 1


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["arrays-2024/notes.txt", "arrays-20240101/d/x", "model.json"])
def test_unrelated_files_are_never_treated_as_a_model(old_model, tmp_path, name, overwrite):
    file = tmp_path / "unrelated" / name
    file.parent.mkdir(parents=True)
    file.write_text('{"arrays": "unrelated"}')
    with pytest.raises(InputError, match="is not a model"):
        old_model.save(tmp_path / "unrelated", overwrite=overwrite)
    assert file.read_text() == '{"arrays": "unrelated"}'


def test_a_save_removes_only_what_a_save_wrote(model_directory, new_model):
    (checkpoint,) = model_directory.glob("arrays-*")
    dated_backup = shutil.copytree(checkpoint, model_directory / "arrays-20240101")
    suffixed_backup = shutil.copytree(checkpoint, model_directory / f"{checkpoint.name}.bak")
    new_model.save(model_directory, overwrite=True)
    assert not checkpoint.exists()
    assert dated_backup.exists()
    assert suffixed_backup.exists()
    assert not list(model_directory.glob(".rpl-*"))


def test_a_temporarily_unreadable_record_loses_nothing(model_directory, new_model, monkeypatch):
    read_bytes = Path.read_bytes

    def fail_on_record(path):
        if path.name == "model.json":
            raise OSError("Stale file handle")
        return read_bytes(path)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail_on_record)
        new_model.save(model_directory, overwrite=True)
    assert rpl_jax.load(model_directory).speakers == new_model.speakers


def test_a_newer_format_is_rejected(model_directory):
    record_path = model_directory / "model.json"
    record = json.loads(record_path.read_text())
    record_path.write_text(json.dumps({**record, "format": 99}))
    with pytest.raises(InputError, match="newer rpl_jax"):
        rpl_jax.load(model_directory)


@pytest.mark.parametrize("target", ["checkpoint", "record"])
@pytest.mark.parametrize("corruption", ["truncate", "flip", "delete"])
def test_corruption_raises_a_clear_error(model_directory, target, corruption):
    file = model_directory / "model.json"
    if target == "checkpoint":
        data_files = filter(Path.is_file, model_directory.glob("arrays-*/**/d/*"))
        file = max(data_files, key=os.path.getsize)
    content = bytearray(file.read_bytes())
    if corruption == "truncate":
        file.write_bytes(content[:100])
    elif corruption == "flip":
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    else:
        file.unlink()
    with pytest.raises(InputError, match=r"model: (the model is corrupt|is not a model)"):
        rpl_jax.load(model_directory)


def test_a_full_disk_loses_nothing(model_directory, new_model):
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected_paths = sorted(model_directory.parent.rglob("*"))
    for path in (model_directory, model_directory.with_name("new")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, hard_limit))
        try:
            with pytest.raises(InputError, match=r"cannot be written: File too large$"):
                new_model.save(path, overwrite=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert sorted(model_directory.parent.rglob("*")) == expected_paths
    assert len(rpl_jax.load(model_directory).speakers) == 5


class InjectedError(Exception):
    """The failure that `interrupt_save` raises inside a save."""


# Each step of a save, as the call that starts it: the function's owner and name, a pattern for its
# path argument, and the number of matching calls that succeed first.
STEPS_BEFORE_COMMIT = {
    "mark the new checkpoint": (Path, "touch", "*/.rpl-own-*", 0),
    "mark the old checkpoint": (Path, "touch", "*/.rpl-own-*", 1),
    "write the checkpoint": (os, "mkdir", "*/arrays-*", 0),
    "finalize the checkpoint": (os, "rename", "*/arrays-*.orbax-*", 0),
    "restrict the checkpoint": (Path, "chmod", "*/arrays-????????", 0),
    "write the record": (Path, "write_text", "*/model.json", 0),
    "replace the record": (os, "replace", "*/model.json", 0),
}
STEPS_AFTER_COMMIT = {
    "remove the temporary directory": (os, "rmdir", "*/.rpl-*", 0),
    "remove the old checkpoint": (shutil, "rmtree", "*/arrays-????????", 0),
    "finish removing the old checkpoint": (os, "rmdir", "*/arrays-????????", 0),
    "remove the first mark": (Path, "unlink", "*/.rpl-own-*", 0),
    "remove the second mark": (Path, "unlink", "*/.rpl-own-*", 1),
}
SAVE_STEPS = STEPS_BEFORE_COMMIT | STEPS_AFTER_COMMIT


def interrupt_save(model, directory, step):
    """Fail a save at `step`, and return a copy of `directory` from just before that step.

    No cleanup has run in the copy, so it is what a process that was killed there would leave.
    """
    owner, function_name, pattern, skipped_call_count = SAVE_STEPS[step]
    function = getattr(owner, function_name)
    killed_directory = directory.with_name("killed")
    call_count = 0

    def fail_at_step(path, *arguments, **options):
        nonlocal call_count
        if fnmatch(path, pattern):
            call_count += 1
            if call_count == skipped_call_count + 1:
                shutil.copytree(directory, killed_directory)
                raise InjectedError
        return function(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, function_name, fail_at_step)
        with pytest.raises(InjectedError):
            model.save(directory, overwrite=True)
    return killed_directory


def list_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


def assert_loads_without_writing(directory, expected_model):
    modification_times = list_modification_times(directory)
    loaded = rpl_jax.load(directory)
    assert list_modification_times(directory) == modification_times
    assert loaded.speakers == expected_model.speakers
    np.testing.assert_array_equal(loaded.scores(TEST), expected_model.scores(TEST))


def assert_no_stale_entries(directory):
    checkpoint_name = json.loads((directory / "model.json").read_bytes())["arrays"]
    names = {path.name for path in directory.iterdir()}
    assert names - {".lock"} == {"model.json", checkpoint_name}


@pytest.mark.parametrize("step", SAVE_STEPS)
def test_a_failure_at_any_step_leaves_a_complete_model(model_directory, old_model, new_model, step):
    killed_directory = interrupt_save(new_model, model_directory, step)
    expected_model = old_model if step in STEPS_BEFORE_COMMIT else new_model
    assert_loads_without_writing(model_directory, expected_model)
    assert_loads_without_writing(killed_directory, expected_model)
    new_model.save(killed_directory, overwrite=True)
    assert_no_stale_entries(killed_directory)
    assert_loads_without_writing(killed_directory, new_model)


def test_a_first_save_that_was_killed_can_be_repeated(old_model, tmp_path):
    killed_directory = interrupt_save(old_model, tmp_path / "model", "replace the record")
    assert not (tmp_path / "model").exists()
    old_model.save(killed_directory)
    assert_no_stale_entries(killed_directory)


@pytest.mark.parametrize("has_marks", [True, False])
def test_the_lock_removes_a_stale_checkpoint_and_loading_does_not(
    model_directory, new_model, has_marks
):
    directory = interrupt_save(new_model, model_directory, "remove the old checkpoint")
    if not has_marks:  # A copy that was made with a shell glob has no hidden files.
        for mark in directory.glob(".rpl-own-*"):
            mark.unlink()
    rpl_jax.load(directory)
    assert len(list(directory.glob("arrays-*"))) == 2
    with rpl_jax.model_lock(directory):
        assert_no_stale_entries(directory)
    assert_loads_without_writing(directory, new_model)
