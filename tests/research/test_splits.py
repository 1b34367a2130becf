import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, Protocol, RplWarning, Table, as_splits


def make_corpus(speaker_count=12, sessions=("neutral", "happy", "sad"), clips_per_session=4):
    labels = [
        (f"s{index}", session)
        for index in range(speaker_count)
        for session in sessions
        for _ in range(clips_per_session)
    ]
    embeddings = np.random.default_rng(0).normal(size=(len(labels), 8))
    return Table(embeddings, *zip(*labels, strict=True))


def get_speaker_sessions(table):
    return set(zip(table.speakers, table.sessions, strict=True))


def test_roles_share_no_speaker_and_targets_no_session():
    splits = as_splits(make_corpus(), targets=3, shots=5, negative_clips=2)
    assert len(splits) == 10
    for targets, negatives, test in splits:
        assert np.unique(targets.speakers, return_counts=True)[1].tolist() == [5] * 3
        assert np.unique(negatives.speakers, return_counts=True)[1].tolist() == [2] * 4
        assert set(negatives.speakers).isdisjoint([*targets.speakers, *test.speakers])
        assert len(set(test.speakers) - set(targets.speakers)) == 5
        assert set(targets.speakers) < set(test.speakers)
        assert get_speaker_sessions(targets).isdisjoint(get_speaker_sessions(test))
    assert len({tuple(split.targets.ids) for split in splits}) == 10


def test_splits_depend_on_the_seed_and_not_on_row_order_or_count():
    table = make_corpus()
    roles = Protocol().roles(table)
    np.testing.assert_array_equal(Protocol(splits=3).roles(table[::-1])[:, ::-1], roles[:3])
    assert (Protocol(seed=1).roles(table) != roles).any()


def test_enrolment_by_condition():
    (split,) = as_splits(make_corpus(), splits=1, shots=3, enrol_on="Neutral")
    assert set(split.targets.sessions) == {"neutral"}
    assert set(split.test.sessions) == {"happy", "sad"}
    (split,) = as_splits(
        make_corpus(), splits=1, shots=3, enrol_on=["neu*"], test_on="sad", test_clips=2
    )
    assert set(split.test.sessions) == {"sad"}
    assert len(split.test) == 2 * len(set(split.test.speakers))


def test_a_small_session_is_left_to_test_on():
    table = make_corpus(1, ["a"], 7).replace(sessions=["a"] * 6 + ["b"])
    assert (Protocol(targets=1).roles(table) == [1] * 6 + [2]).all()


@pytest.mark.parametrize("sessions", [None, [""] * 144])
def test_without_sessions_the_clips_still_differ(sessions):
    (split,) = as_splits(make_corpus().replace(sessions=sessions), splits=1, shots=11)
    assert np.isin(split.test.speakers, split.targets.speakers).sum() == 5
    assert set(split.targets.ids).isdisjoint(split.test.ids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 9}, "0 of 12 speakers have 9 clips .* --no-by-session"),
        ({"targets": 13}, "12 of 12 speakers"),
        ({"negative_speakers": 8}, "from 0 to 7 here"),
        ({"enrol_on": "calm"}, "matches 'calm'; it has happy, neutral, sad"),
        ({"splits": 0}, "splits must be at least 1"),
        ({"negatives": make_corpus(1)}, "'s0' is also in"),
    ],
)
def test_an_impossible_protocol_names_its_cause(options, message):
    with pytest.raises(InputError, match=message):
        as_splits(make_corpus(), **options)


def test_fewer_shots_and_negatives_are_nested():
    (split,) = as_splits(make_corpus(), splits=1)
    one_shot = split.fewer(shots=1, negative_speakers=1)
    three_shot = split.fewer(shots=3, negative_speakers=3)
    assert (
        len(one_shot.targets),
        len(three_shot.targets),
        len(set(three_shot.negatives.speakers)),
    ) == (5, 15, 3)
    assert set(one_shot.targets.ids) < set(three_shot.targets.ids)
    assert set(one_shot.negatives.ids) < set(three_shot.negatives.ids)
    assert split.fewer(negative_speakers=0).negatives is None
    with pytest.raises(InputError, match="shots can be from 1 to 6"):
        split.fewer(shots=7)


def test_the_stored_roles_of_a_table_are_used(tmp_path):
    table = make_corpus()
    path = tmp_path / "task.npz"
    roles = Protocol(splits=3, seed=5).roles(table)
    np.savez(path, roles=roles, **table.columns())
    splits = as_splits(path, splits=2)
    expected_ids = [table.ids[split_roles == 2].tolist() for split_roles in roles[:2]]
    assert [split.test.ids.tolist() for split in splits] == expected_ids
    with pytest.warns(RplWarning, match="drawn anew"):
        assert len(as_splits(path, shots=2)[0].targets) == 10
    with pytest.raises(InputError, match="has 3 splits"):
        as_splits(path, splits=4)
    np.savez(path, roles=roles[:, 1:], **table.columns())
    with pytest.raises(InputError, match="`roles` must be"):
        as_splits(path)


def test_published_numbers_denote_different_speakers_in_training_and_test(tmp_path):
    for subset in "train", "test":
        for speaker in range(4):
            (tmp_path / subset / str(speaker)).mkdir(parents=True)
            np.save(tmp_path / subset / str(speaker) / "a.npy", np.full((1, 192), speaker + 1.0))
    (split,) = rpl_jax.published_splits([(tmp_path / "train", tmp_path / "test")], targets=2)
    assert split.negatives.speakers.tolist() == ["2", "3"]
    assert split.test.speakers.tolist() == ["0", "1", "unknown-2", "unknown-3"]


SPEAKER_3D = "3D_SPK_06154_001_Device03_Distance00_Dialect00"
RAVDESS = "03-01-06-02-01-01-07"
VOXCELEB = "id10270/5r0dWxy17C8/00001.wav"


@pytest.mark.parametrize(
    ("path", "labels"),
    [
        ("LibriSpeech/dev-clean/84/121123/84-121123-0000.flac", ["84", "121123", "84-121123-0000"]),
        (f"vox1/wav/{VOXCELEB}", ["id10270", "5r0dWxy17C8", VOXCELEB]),
        ("Emotion Speech Dataset/0011/Angry/0011_000351.wav", ["0011", "Angry", "0011_000351"]),
        ("ESD/0011/Sad/train/0011_001101.wav", ["0011", "Sad", "0011_001101"]),
        (f"3dspeaker/test/3D_SPK_06154/{SPEAKER_3D}.wav", ["3D_SPK_06154", "001", SPEAKER_3D]),
        (f"Actor_07/{RAVDESS}.wav", ["Actor_07", "fearful", RAVDESS]),
        ("ann/monday/1.wav", ["ann", "monday", "ann/monday/1.wav"]),
    ],
)
def test_corpora_are_read_in_their_original_layout(tmp_path, path, labels):
    (tmp_path / path).parent.mkdir(parents=True)
    for file in tmp_path / path, (tmp_path / path).with_name("transcripts.txt"):
        file.touch()
    assert [
        column.item() for column in rpl_jax.read_corpus(tmp_path).get_labels().values()
    ] == labels
