"""Converting each supported source to a table."""

import numpy as np
import pytest
from voices import RATE, save_audio, synthesize_voice, write_speaker_directory

from rpl_jax import Clips, InputError, Table, as_clips, as_table, embed, enroll

ROWS = np.arange(1.0, 13).reshape(3, 4)


def test_forms_of_embeddings(tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    mixed = [Table(ROWS[:1]), ROWS[1], ROWS[2:]]
    for source in (ROWS, ROWS.tolist(), list(ROWS), mixed, tmp_path / "rows.npy"):
        assert np.array_equal(as_table(source).embeddings, ROWS)
    table = as_table({7: ROWS[:2], "bo": [ROWS[2]]})
    assert table.speakers.tolist() == ["7", "7", "bo"]
    assert table.ids.tolist() == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no clips"),
        (None, "not NoneType"),
        ({"ann": []}, "'ann': needs"),
        ({"ann": ROWS, "bo": [ROWS[0], ROWS[0] * 0]}, r"\['bo'\]\[1\]: row 0 is all zeros"),
        ([[1, 2], [1]], "dimension"),
        (synthesize_voice(), "needs its sample rate"),
        ({"ann": [synthesize_voice(seconds=3)]}, "needs its sample rate"),
        (np.stack([synthesize_voice()] * 2, axis=1), "needs its sample rate"),
    ],
)
def test_bad_sources(source, message):
    with pytest.raises(InputError, match=message):
        as_table(source)


def test_wide_embeddings_are_not_read_as_audio():
    assert as_table(np.random.default_rng(0).normal(size=(2, 10_240))).dimension == 10_240


def test_forms_of_audio_agree(tmp_path):
    directory = write_speaker_directory(tmp_path / "clips")
    expected = embed(directory, encoder="logmel")
    files = sorted(directory.rglob("*.wav"))
    lines = [f"{path.relative_to(tmp_path)},{path.parent.name}\n" for path in files]
    (tmp_path / "list.csv").write_text("path,speaker\n" + "".join(lines))
    arrays = [clip.decode() for clip in as_clips(directory).audio]
    for source in (
        tmp_path / "list.csv",
        {"ann": files[:2], "bo": directory / "bo"},
        {"ann": arrays[:2], "bo": [arrays[2], str(files[3])]},
        [expected[:1], Clips(files, ["ann", "ann", "bo", "bo"])[1:]],
    ):
        table = as_table(source, encoder="logmel", sample_rate=RATE)
        assert np.allclose(table.embeddings, expected.embeddings, atol=1e-4)
        assert table.speakers.tolist() == ["ann", "ann", "bo", "bo"]


def test_a_file_listed_twice_keeps_its_name():
    assert as_clips([__file__, np.__file__, __file__]).ids[2] == __file__


def test_a_record_fixes_the_encoder_and_the_preparation(tmp_path):
    path = save_audio(tmp_path / "a.wav", np.pad(synthesize_voice(), RATE))
    raw = embed(path, encoder="logmel", prepare=False)
    trimmed = embed(path, encoder="logmel", prepare=True)
    assert not np.allclose(raw.embeddings, trimmed.embeddings, atol=0.01)
    assert np.array_equal(as_table(path, encoder=raw.encoder).embeddings, raw.embeddings)
    with pytest.raises(InputError, match=r"another encoder, logmel, but logmel \(unprepared"):
        as_table(trimmed, encoder=raw.encoder)
    with pytest.raises(InputError, match="made by logmel, not campplus"):
        as_table(trimmed, encoder="campplus")


def test_audio_is_rejected_where_the_encoder_is_unknown(tmp_path):
    model = enroll({"ann": [[1, 0]], "bo": [[0, 1]]}, recipe="cosine")
    with pytest.raises(InputError, match="do not record their encoder"):
        model.scores(save_audio(tmp_path / "a.wav", synthesize_voice()))


def test_embed_accepts_only_audio():
    with pytest.raises(InputError, match="audio is needed"):
        embed(ROWS)
