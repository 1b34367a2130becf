"""No command destroys or discloses the user's data."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from voices import write_speaker_directory

import rpl_jax

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=8, test_clips=8)
COMPARE = "compare test.npz --recipe cosine --splits 1 --shots 2"
# Runs each of its arguments as an `rpl` command line.
RUN_COMMANDS_SCRIPT = """
import sys
from rpl_jax.cli.main import main

for command_line in sys.argv[1:]:
    main(command_line.split(), standalone_mode=False)
"""


def run_with_program_cache(*python_arguments):
    """Run a new Python process that keeps its compiled programs in `cache/compiled`."""
    environment = os.environ | {"RPL_CACHE_DIR": "cache", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, *python_arguments]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def read_files(directory="."):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


@pytest.fixture(autouse=True)
def working_directory(rpl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous_umask = os.umask(0o022)
    for name, table in {"targets": TARGETS, "negatives": NEGATIVES, "test": TEST}.items():
        np.savez(name, **table.columns())
    rpl("enroll targets.npz --negatives negatives.npz --recipe cosine -o model")
    yield
    os.umask(previous_umask)


def test_user_files_are_preserved_in_every_directory_that_commands_write_to(rpl, monkeypatch):
    monkeypatch.setenv("RPL_CACHE_DIR", "cache")
    write_speaker_directory(Path("audio"))
    rpl(f"{COMPARE} --save sweep")
    names = ["notes.txt", "arrays-2024/a.npy", "arrays-20240101/d/x", "ab/cd/mine.val", ".keep"]
    cache_directories = ["cache", "cache/features", "cache/compiled", "cache/weights"]
    directories = [".", "model", "sweep", "out", *cache_directories]
    user_files = [Path(directory, name) for directory in directories for name in names]
    for file in user_files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))
    for command_line in (
        "enroll targets.npz --negatives negatives.npz --recipe cosine -o model --overwrite",
        "remove model target-1",
        "add model targets.npz",
        "refit model",
        "calibrate model test.npz",
        "identify model test.npz --scores out/scores.npz --overwrite",
        "evaluate model test.npz --scores out/scores.txt --report out/page.html --overwrite",
        f"{COMPARE} --save sweep --csv out/rows.csv --overwrite",
        "embed audio --encoder logmel -o out/table.ark --overwrite",
        "synthesize augment audio --kinds noise -o out/copies",
        "cache --limit 0 --clear",
    ):
        rpl(command_line)
    for output_path in (".", "out", "out/arrays-2024", "out/notes.txt"):
        for command_line in ("enroll targets.npz", "refit model", "synthesize speakers audio"):
            rpl(f"{command_line} -o {output_path} --overwrite", status=1)
        rpl(f"{COMPARE} --save {output_path} --overwrite", status=1)
    assert [file.read_text() for file in user_files] == [str(file) for file in user_files]


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("identify model test.npz --scores test.npz", "is also an input"),
        ("identify model test.npz --scores link.npz", "is also an input"),
        ("identify model test.npz --scores model/model.json", "is part of a saved model"),
        ("identify model test.npz --scores model", "is a directory"),
        ("evaluate model test.npz --report ./test.npz", "is also an input"),
        ("evaluate model test.npz --report model/model.json", "is part of a saved model"),
        ("evaluate model test.npz --trials a.key.txt --scores a.txt", "is also an input"),
        (f"{COMPARE} --csv test.npz", "is also an input"),
        ("identify model audio --skip-bad --scores audio/ann/0.wav", "is also an input"),
        ("identify model list.csv --scores audio/ann/0.wav", "is also an input"),
        ("identify model wav.scp --scores utt2spk", "is also an input"),
        ("embed wav.scp --encoder logmel -o wav.ark", "wav.scp: is also an input"),
    ],
)
def test_an_output_never_replaces_an_input_or_a_model(rpl, command_line, cause):
    write_speaker_directory(Path("audio"), ["ann"], takes=1)
    Path("link.npz").symlink_to("test.npz")
    Path("a.key.txt").write_text(f"target-1 {TEST.ids[0]} target\n")
    Path("list.csv").write_text("path\naudio/ann/0.wav\n")
    Path("wav.scp").write_text("a audio/ann/0.wav\n")
    Path("utt2spk").write_text("a ann\n")
    files_before = read_files()
    assert cause in rpl(f"{command_line} --overwrite", status=1).stderr
    assert read_files() == files_before


def test_concurrent_additions_through_an_equivalent_path_are_both_applied(overlapping_updates):
    for speaker in ("unknown-1", "unknown-2"):
        np.savez(speaker, **TEST[TEST.speakers == speaker].columns())
    overlapping_updates(
        "add model unknown-1.npz -o ./model/ --overwrite",
        "add model unknown-2.npz -o ./model/ --overwrite",
    )
    assert rpl_jax.load("model").speakers[-2:] == ("unknown-1", "unknown-2")


def test_only_the_owner_can_read_embeddings(rpl):
    rpl("embed test.npz -o out/table.npz")
    rpl("embed test.npz -o out/table.ark")
    output_paths = [Path("model"), *Path("model").rglob("[!.]*"), *Path("out").iterdir()]
    assert [path for path in output_paths if path.stat().st_mode & 0o077] == []


def test_a_model_contains_no_absolute_path(tmp_path):
    audio_directory = write_speaker_directory(tmp_path / "audio", ("ann", "bo", "cy"))
    shutil.copy(audio_directory / "ann/0.wav", audio_directory / "ann/again.wav")
    clips = {speaker: sorted((audio_directory / speaker).iterdir()) for speaker in ("ann", "bo")}
    new_clips = {"cy": audio_directory / "cy"}
    with pytest.warns(rpl_jax.RplWarning):
        rpl_jax.enroll(clips, encoder="logmel", seeds=1).save(tmp_path / "original")
        rpl_jax.load(tmp_path / "original").add(new_clips).save(tmp_path / "extended")
    for file, content in (read_files("original") | read_files("extended")).items():
        assert tmp_path.name.encode() not in content, file

    model = rpl_jax.load("original")
    assert model.findings == (rpl_jax.Finding("repeat", "ann", "ann/again.wav", "ann/0.wav"),)
    trials = rpl_jax.Trials(
        left=np.array([str(audio_directory / "bo/1.wav")]),
        right=np.array(["0.wav"]),
        same=np.array([False]),
    )
    outcome = rpl_jax.measure(model, new_clips, trials=trials)
    assert outcome.listed.tolist() == [[0], [1]]


def test_a_negative_can_be_removed(rpl):
    rpl("remove model negative-8")
    assert b"negative-8" not in Path("model/model.json").read_bytes()
    assert len(rpl_jax.load("model").enrolment.negatives) == len(NEGATIVES) - 6


def test_the_next_command_deletes_the_arrays_that_an_interrupted_removal_left(rpl, monkeypatch):
    (previous_arrays,) = Path("model").glob("arrays-*")
    with monkeypatch.context() as patch:
        patch.setattr(
            "rpl_jax.system.storage.directory._remove_stale_entries", lambda directory: None
        )
        rpl("remove model target-1")
    assert previous_arrays.exists()
    assert "no speaker named" in rpl("remove model target-1", status=1).stderr
    assert not previous_arrays.exists()


def test_synthesize_writes_into_an_existing_directory(rpl, tmp_path, monkeypatch):
    write_speaker_directory(tmp_path / "audio")
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    monkeypatch.chdir("disk")
    original_inode = Path().stat().st_ino
    rpl("synthesize augment ../audio --kinds noise -o .")
    assert (tmp_path / "disk").stat().st_ino == original_inode
    assert sorted(path.name for path in Path().iterdir()) == ["ann", "bo", "lost+found"]


def test_files_are_written_when_stdout_is_a_closed_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    command = [sys.executable, "-m", "rpl_jax", "evaluate", "model", "test.npz", "--scores=s.txt"]
    subprocess.run(command, stdout=write_descriptor, stderr=write_descriptor)
    os.close(write_descriptor)
    assert len(Path("s.txt").read_text().splitlines()) == 5 * len(TEST)


@pytest.mark.parametrize("suffix", ["txt", "tsv"])
def test_control_characters_are_escaped_in_score_files(rpl, suffix):
    ids = np.strings.add("\x1b[2J\x07", TEST.ids)
    np.savez("control.npz", **TEST.columns() | {"ids": ids})
    expected_output = rpl(f"evaluate model control.npz --scores s.{suffix}").output
    assert r"\x1b[2J\x07target-1" in Path(f"s.{suffix}").read_text()
    assert rpl(f"evaluate model control.npz --trials s.key.{suffix}").output == expected_output


def test_a_corrupt_compiled_program_is_replaced_silently():
    command_line = "refit model --recipe robust --seeds 1 -o new --overwrite"
    python_arguments = ["-m", "rpl_jax", *command_line.split()]
    run_with_program_cache(*python_arguments)
    programs = [next(Path("cache/compiled").glob(name)) for name in ("train*-ready", "fuse*-ready")]
    for program in programs:
        program.write_bytes(program.read_bytes()[:100])
    for _ in range(2):  # The second process reads the programs that the first has rewritten.
        assert run_with_program_cache(*python_arguments).stderr == ""
    assert all(program.stat().st_size > 100 for program in programs)


@pytest.mark.filterwarnings("ignore:.*too few or too:rpl_jax.RplWarning")
def test_a_cached_program_is_reused_only_for_the_same_settings():
    targets, negatives, _ = rpl_jax.simulated_speakers(dimension=8, negatives=4)
    rpl_jax.write_table(targets, "clips.npz")
    expected_scores = {}
    for loss in ("softmax", "am_softmax"):  # Their parameters have the same shapes.
        recipe = rpl_jax.recipes.Paper(loss=loss, epochs=1, adapter=rpl_jax.MLP(widths=(8,)))
        model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=1)
        model.save(loss)
        expected_scores[loss] = model.scores(targets)[0].max()

    # The first process writes both programs to the cache, and the second reads them.
    for losses in (["softmax", "am_softmax"], ["am_softmax", "softmax"]):
        command_lines = [f"identify {loss} clips.npz --json" for loss in losses]
        stdout = run_with_program_cache("-c", RUN_COMMANDS_SCRIPT, *command_lines).stdout
        for loss, line in zip(losses, stdout.splitlines(), strict=True):
            score = json.loads(line)[0]["score"]
            assert score == pytest.approx(expected_scores[loss], abs=1e-5)
        assert any(Path("cache/compiled").glob("*-ready"))
