import numpy as np
import pytest
from voices import RATE, save_audio, synthesize_voice, write_speaker_directory

from rpl_jax import Clips, InputError, RplWarning, as_clips, embed_augmented, write_clips
from rpl_jax.synthesis import KINDS, augment, copy_origins, effects, pseudo_speakers


@pytest.fixture
def audio_directory(tmp_path):
    return write_speaker_directory(tmp_path / "real")


def decode_to_bytes(clips):
    return [clip.decode().tobytes() for clip in clips.audio]


def test_a_copy_depends_only_on_its_content_and_seed(audio_directory):
    all_copies = decode_to_bytes(augment(audio_directory, copies=2))
    assert len(set(all_copies)) == 4 * len(KINDS) * 2
    renamed = save_audio(audio_directory.parent / "renamed.wav", synthesize_voice(1, 1))
    assert decode_to_bytes(augment(renamed, copies=2)) == all_copies[-8:]
    assert not set(decode_to_bytes(augment(renamed, seed=1))) & set(all_copies)


def test_each_copy_records_its_origin_and_is_cached(audio_directory, monkeypatch):
    kinds = ["style", "reverb+noise"]
    table = embed_augmented(audio_directory, kinds, encoder="logmel")
    origins, parsed_kinds = copy_origins(table)
    assert origins.tolist() == np.repeat(as_clips(audio_directory).ids, 2).tolist()
    assert parsed_kinds.tolist() == kinds * 4
    assert table.speakers.tolist() == ["ann"] * 4 + ["bo"] * 4
    monkeypatch.delattr(effects, "change_voice")
    cached_table = embed_augmented(audio_directory, kinds, encoder="logmel")
    assert np.array_equal(cached_table.embeddings, table.embeddings)


def test_pseudo_speakers_are_new_speakers(audio_directory):
    clips = pseudo_speakers(audio_directory, 6)
    assert len(set(clips.speakers)) == 12
    assert clips.speakers[1] == "ann#voice2"
    assert len(set(decode_to_bytes(clips))) == 24


def test_minimum_length_and_long_clips_can_be_augmented():
    short_waveform = synthesize_voice(seconds=0.25)
    long_waveform = np.tile(synthesize_voice(seconds=2), 20)
    assert len(embed_augmented(short_waveform, copies=5, sample_rate=RATE, encoder="logmel")) == 20
    assert len(augment(long_waveform, "band", sample_rate=RATE).audio[0].decode()) == 30 * RATE


def test_invalid_arguments_are_rejected(audio_directory):
    with pytest.raises(InputError, match="'echo'; choose from reverb"):
        augment(audio_directory, ["noise+echo"])
    with pytest.raises(InputError, match="1 to 6"):
        pseudo_speakers(audio_directory, 7)
    with pytest.raises(InputError, match="is not a copy"):
        copy_origins(as_clips(audio_directory))


def test_silence_does_not_become_a_noisy_clip(audio_directory, tmp_path):
    save_audio(audio_directory / "bo/silent.wav", np.zeros(RATE))
    with pytest.raises(InputError, match=r"silent\.wav: is silent; [^;]*$"):
        write_clips(augment(audio_directory), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.warns(RplWarning, match=r"silent\.wav") as warning_records:
        assert len(embed_augmented(audio_directory, encoder="logmel", skip_bad=True)) == 16
    assert len(warning_records) == 1


def test_written_clips_round_trip(audio_directory, tmp_path):
    files = sorted(audio_directory.rglob("*.wav"))
    copies = augment(Clips(files, ["王芳"] * 4, ["a", "a", "a", "b/c"]), "noise")
    write_clips(copies, tmp_path / "out")
    reloaded = as_clips(tmp_path / "out")
    assert set(reloaded.speakers) == {"王芳"}
    assert reloaded.sessions.tolist() == ["a", "a", "a", "b/c"]
    assert np.allclose(reloaded.audio[3].decode(), copies.audio[3].decode(), atol=1e-4)
    with pytest.raises(InputError, match="already exists"):
        write_clips(copies, audio_directory)
    with pytest.raises(InputError, match="cannot name a directory"):
        write_clips(Clips(files[:1], ["AC/DC"]), tmp_path / "other")
