import shutil

import numpy as np
import pytest
from voices import RATE, normalize_rows, save_audio, synthesize_voice, write_speaker_directory

from rpl_jax import Encoder, InputError, RplWarning, as_clips, as_table, embed
from rpl_jax.evaluation.metrics import eer


@pytest.fixture
def window_sizes(empty_cache, monkeypatch):
    """The number of clips in each window that is encoded, starting from an empty cache."""
    sizes = []
    original_embed = Encoder.embed

    def record_window(encoder, waveforms, **options):
        sizes.append(len(waveforms))
        return original_embed(encoder, waveforms, **options)

    monkeypatch.setattr(Encoder, "embed", record_window)
    return sizes


def test_the_cache_is_keyed_by_content_and_settings(tmp_path, window_sizes):
    path = save_audio(tmp_path / "a.wav", synthesize_voice())
    copy_path = shutil.copy(path, tmp_path / "b.wav")
    original, duplicate = embed([path, copy_path], encoder="logmel").embeddings
    assert np.array_equal(original, duplicate)
    assert np.array_equal(embed(copy_path, encoder="logmel").embeddings[0], original)
    assert window_sizes == [1]

    embed(path, encoder="logmel", prepare=False)
    changed = embed(save_audio(path, synthesize_voice(1)), encoder="logmel")
    assert window_sizes == [1, 1, 1]
    assert not np.allclose(changed.embeddings[0], original)


def test_later_calls_reuse_the_compiled_encoder(monkeypatch):
    first = embed(synthesize_voice(), sample_rate=RATE, encoder="logmel", cache=False)
    monkeypatch.delattr("rpl_jax.encoders.runner.Runner")
    second = embed(synthesize_voice(), sample_rate=RATE, encoder=first.encoder, cache=False)
    assert np.array_equal(second.embeddings, first.embeddings)


def test_an_interrupted_run_resumes(tmp_path, window_sizes, monkeypatch):
    monkeypatch.setattr("rpl_jax.encoders.extraction.WINDOW_SECONDS", 2.5)
    directory = write_speaker_directory(tmp_path, takes=3)
    record_window = Encoder.embed

    def interrupt_second_window(encoder, waveforms, **options):
        if window_sizes:
            raise KeyboardInterrupt
        return record_window(encoder, waveforms, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Encoder, "embed", interrupt_second_window)
        embed(directory, encoder="logmel")
    resumed = embed(directory, encoder="logmel")
    assert window_sizes == [2, 2, 2]
    paths = sorted(directory.rglob("*.wav"))
    expected = as_table([embed(path, encoder="logmel", cache=False) for path in paths])
    assert np.allclose(resumed.embeddings, expected.embeddings, atol=1e-4)


def test_an_unusable_clip_is_reported_and_finished_work_is_cached(tmp_path, window_sizes):
    directory = write_speaker_directory(tmp_path)
    for name in ("ann/00.wav", "bo/00.wav"):
        save_audio(directory / name, np.zeros(RATE))
    with pytest.raises(InputError, match=r"ann/00\.wav: is silent.*1 more cannot be used"):
        embed(directory, encoder="logmel")
    (directory / "bo/corrupt.wav").write_bytes(b"RIFF and nothing else")
    with pytest.raises(InputError, match=r"corrupt\.wav: cannot be read"):
        embed(directory, encoder="logmel")
    with pytest.warns(RplWarning) as warnings:
        table = embed(directory, encoder="logmel", skip_bad=True)
    assert len(warnings) == 3
    assert table.ids.tolist() == ["ann/0.wav", "ann/1.wav", "bo/0.wav", "bo/1.wav"]
    assert window_sizes == [4]


def test_cached_frames_equal_computed_frames(empty_cache, monkeypatch):
    waveforms = [synthesize_voice(seconds=seconds) for seconds in (1, 2, 1)]
    options = {"sample_rate": RATE, "encoder": "logmel", "frames": True, "cache": True}
    computed = embed(waveforms, **options)
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "frames")
        cached = embed(waveforms, **options)
    assert [clip.shape for clip in computed.frames] == [(101, 1, 80), (201, 1, 80), (101, 1, 80)]
    assert all(map(np.array_equal, computed.frames, cached.frames))
    pooled = embed(waveforms, sample_rate=RATE, encoder=computed.encoder)
    assert pooled.frames is None
    assert np.allclose(pooled.embeddings, computed.embeddings, atol=1e-5)


def test_moved_weights_are_identified_by_their_hash(
    tmp_path, campplus_weights, empty_cache, monkeypatch
):
    monkeypatch.setattr(Encoder, "embed", lambda encoder, waveforms, **options: np.ones((1, 192)))
    old_path = shutil.copy(campplus_weights, tmp_path / "old.pt")
    before = embed(synthesize_voice(), sample_rate=RATE, weights=old_path)
    new_path = shutil.move(old_path, tmp_path / "new.pt")
    with pytest.raises(InputError, match="--weights"):
        embed(synthesize_voice(), sample_rate=RATE, encoder=before.encoder)
    after = embed(synthesize_voice(), sample_rate=RATE, encoder=before.encoder, weights=new_path)
    assert after.encoder == before.encoder.replace(weights=str(new_path))


@pytest.fixture(scope="module")
def cosine_scorer(real_data, campplus_weights):
    """The enrolled speakers' names, and a function from audio to its table and cosine scores."""
    enrolled = embed(real_data / "audio/enroll", weights=campplus_weights)
    names = np.unique(enrolled.speakers)
    embeddings = normalize_rows(enrolled.embeddings)
    means = [embeddings[enrolled.speakers == name].mean(axis=0) for name in names]
    centroids = normalize_rows(np.stack(means))

    def score_audio(source):
        table = embed(source, weights=campplus_weights)
        return table, normalize_rows(table.embeddings) @ centroids.T

    return names, score_audio


def test_campplus_accuracy_on_real_speech(real_data, cosine_scorer):
    names, score_audio = cosine_scorer
    table, scores = score_audio(real_data / "audio/test")
    is_target = table.speakers[:, None] == names[None]
    is_enrolled = is_target.any(axis=1)
    labels = np.where(is_enrolled, is_target.argmax(axis=1), -1)
    assert eer(scores, labels) <= 0.005
    assert np.array_equal(names[scores[is_enrolled].argmax(axis=1)], table.speakers[is_enrolled])


def test_common_recording_formats_score_like_the_clean_clip(real_data, cosine_scorer, tmp_path):
    names, score_audio = cosine_scorer
    waveform = as_clips(real_data / "audio/test" / names[0]).audio[0].decode()
    stereo = np.stack([waveform, waveform], axis=1)
    noise = np.random.default_rng(0).normal(0, 3e-4, len(waveform) + 40 * RATE)
    table, scores = score_audio(
        [
            save_audio(tmp_path / "clean.wav", waveform),
            save_audio(tmp_path / "24-bit.wav", stereo, 44_100, subtype="PCM_24"),
            save_audio(tmp_path / "a.mp3", stereo, 44_100),
            save_audio(tmp_path / "a.m4a", stereo, 48_000, codec="aac"),
            save_audio(tmp_path / "a.opus", stereo, 48_000, codec="libopus"),
            save_audio(tmp_path / "quiet.wav", waveform * 1e-4, subtype="FLOAT"),
            save_audio(tmp_path / "one-channel.wav", stereo * [0, 1]),
            save_audio(tmp_path / "silence.wav", np.pad(waveform, 20 * RATE) + noise),
            save_audio(tmp_path / "telephone.wav", waveform, 8_000, subtype="ULAW"),
        ]
    )
    assert scores.argmax(axis=1).tolist() == [0] * 9
    assert np.abs(scores[:-1, 0] - scores[0, 0]).max() < 0.06
    assert (table.bandwidths < 4_500).tolist() == [False] * 8 + [True]
