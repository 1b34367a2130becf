import unicodedata

import numpy as np
import pytest

from rpl_jax import InputError, RplWarning, as_clips, as_table
from rpl_jax.data.formats.numbered import split_numbered


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def save_arrays(directory, arrays):
    for name, array in arrays.items():
        create_files(directory, name)
        np.save(directory / name, array)


def test_listing_skips_unrelated_files_and_handles_case_sessions_and_links(tmp_path):
    directory = tmp_path / "clips"
    create_files(
        directory, "ann/a.WAV", "ann/monday/am/b.m4a", ".DS_Store", "ann/._a.WAV", "ann/Thumbs.db"
    )
    create_files(
        directory, "README.md", "ann/a.trans.txt", "__MACOSX/ann/a.wav", "../elsewhere/c.flac"
    )
    (directory / "bo").symlink_to(tmp_path / "elsewhere")
    (directory / "ann/loop").symlink_to(directory)
    clips = as_clips(directory)
    assert clips.ids.tolist() == ["ann/a.WAV", "ann/monday/am/b.m4a", "bo/c.flac"]
    assert clips.speakers.tolist() == ["ann", "ann", "bo"]
    assert clips.sessions.tolist() == ["", "monday/am", ""]


def test_decomposed_names_are_recomposed(tmp_path):
    names = ["Zoë", "王芳", "007", "NA", "unknown", "=1+1", "<b>"]
    create_files(tmp_path, *(f"{unicodedata.normalize('NFD', name)}/a.wav" for name in names))
    assert set(as_clips(tmp_path).speakers) == set(names)


def test_a_clip_outside_the_speaker_directories_is_reported(tmp_path):
    create_files(tmp_path, "a.wav")
    assert as_clips(tmp_path).speakers is None
    create_files(tmp_path, "ann/b.wav")
    with pytest.warns(RplWarning, match=r"a\.wav: is in no speaker's directory"):
        assert len(as_clips(tmp_path)) == 2


def test_an_empty_or_missing_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="holds no audio"):
        as_table(tmp_path)
    with pytest.raises(InputError, match="gone: no such file"):
        as_table(tmp_path / "gone")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(3), r"b\.npy: has 3 dimensions, but .*a\.npy has 4"),
        (np.ones((5, 2)), r"b\.npy: has frames"),
        (np.full(4, np.nan), r"row 1 \(bo/b\.npy\) holds NaN"),
        (np.array([{}]), r"b\.npy: .*pickled"),
    ],
)
def test_the_error_names_the_invalid_array(tmp_path, array, message):
    save_arrays(tmp_path, {"ann/a.npy": np.ones(4), "bo/b.npy": array})
    with pytest.raises(InputError, match=message):
        as_table(tmp_path)


def test_published_splits_are_divided_by_speaker_number(tmp_path):
    shapes = {0: (4,), 1: (1, 4), 2: (4,), 10: (1, 4)}
    save_arrays(
        tmp_path, {f"{speaker}/clip.npy": np.ones(shape) for speaker, shape in shapes.items()}
    )

    def read_speakers(subset):
        return set(as_table(tmp_path, target_count=2, part=subset).speakers)

    assert read_speakers("targets") == {"0", "1"}
    assert read_speakers("negatives") == {"2", "10"}
    assert read_speakers("test") == {"0", "1", "unknown-2", "unknown-10"}
    assert split_numbered(as_table(tmp_path)[:2], 2)[1] is None
    with pytest.raises(InputError, match="3 speakers numbered below 5"):
        as_table(tmp_path, target_count=5, part="targets")
    with pytest.raises(InputError, match="numbered speakers, not 'ann'"):
        as_table({"ann": [1, 2]}, target_count=1, part="test")


@pytest.mark.parametrize(
    ("subdirectories", "expected"), [(["dev", "dev"], ["19", "84"]), (["ann", "bo"], ["ann", "bo"])]
)
def test_a_corpus_subset_is_not_interpreted_as_a_speaker(tmp_path, subdirectories, expected):
    for subdirectory, speaker in zip(subdirectories, ["19", "84"], strict=True):
        chapter = tmp_path / subdirectory / speaker / "7"
        chapter.mkdir(parents=True)
        np.save(chapter / f"{speaker}-7-0000.npy", [1.0, 2.0])
    assert as_table(tmp_path).speakers.tolist() == expected
