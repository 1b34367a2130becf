import contextlib
import warnings

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from voices import RATE, normalize_rows, save_audio, synthesize_voice

from rpl_jax import AudioArray, AudioFile, InputError, RplWarning, embed
from rpl_jax.data.audio.preparation import prepare_waveform
from rpl_jax.data.bandwidth import warn_of_band_mismatch

WAVEFORM = synthesize_voice(seconds=3)
STEREO = np.stack([WAVEFORM, WAVEFORM], axis=1)


def prepare_copy(waveform):
    return prepare_waveform(waveform.astype(np.float32), "a.wav", RATE // 4)


def compute_peak_correlation(actual, expected):
    """Return the maximum normalized cross-correlation over all lags, as codecs add a delay."""
    size = len(actual) + len(expected)
    actual_spectrum = np.fft.rfft(normalize_rows(actual), size)
    expected_spectrum = np.fft.rfft(normalize_rows(expected), size)
    return np.fft.irfft(actual_spectrum * expected_spectrum.conj()).max()


@pytest.mark.parametrize(
    ("name", "rate", "options"),
    [
        ("a.wav", 44_100, {"subtype": "PCM_24"}),
        ("a.WAV", 48_000, {"subtype": "FLOAT"}),
        ("a.flac", 22_050, {}),
        ("a.mp3", 44_100, {"codec": "mp3"}),
        ("a.m4a", 44_100, {"codec": "aac"}),
        ("a.opus", 48_000, {"codec": "libopus"}),
        ("misnamed.wav", 48_000, {"codec": "libopus", "container": "webm"}),
        ("no-suffix", 16_000, {"container": "WAV"}),
    ],
)
def test_formats_decode_to_the_same_waveform(tmp_path, name, rate, options):
    path = save_audio(tmp_path / name, STEREO, rate, **options)
    waveform = AudioFile(path).decode()
    assert waveform.dtype == np.float32
    assert len(waveform) / RATE == pytest.approx(3, abs=0.05)
    assert AudioFile(path).estimate_seconds() == pytest.approx(3, abs=0.1)
    assert compute_peak_correlation(waveform, WAVEFORM) > 0.95
    segment = AudioFile(path, 1.5, 2.5).decode()
    assert len(segment) == RATE
    assert compute_peak_correlation(segment, waveform[24_000:40_000]) > 0.95


@pytest.mark.parametrize(
    "samples",
    [
        WAVEFORM.astype(np.float64),
        WAVEFORM[None],
        STEREO,
        STEREO.T,
        STEREO * [1, -1],
        (WAVEFORM * 2**15).astype(np.int16),
        (WAVEFORM * 2**31).astype(np.int32),
    ],
)
def test_arrays_in_any_layout_decode_to_the_same_waveform(samples):
    assert np.allclose(AudioArray(samples, RATE).decode(), WAVEFORM, atol=1e-4)


def test_a_batch_is_not_interpreted_as_channels():
    with pytest.raises(InputError, match="several clips as a list"):
        AudioArray(np.stack([WAVEFORM] * 5), RATE)


@given(gain=st.floats(-5, 4.5), offset=st.floats(-1, 1))
def test_preparation_removes_gain_and_dc_offset(gain, offset):
    assert np.allclose(
        prepare_copy((WAVEFORM + offset) * 10**gain), prepare_copy(WAVEFORM), atol=1e-4
    )


@pytest.mark.parametrize("noise_scale", [0, 1e-4, 3e-3])
def test_long_silence_is_trimmed(noise_scale):
    waveform = np.pad(WAVEFORM, 20 * RATE)
    waveform = prepare_copy(
        waveform + noise_scale * np.random.default_rng(0).normal(size=len(waveform))
    )
    assert 3 <= len(waveform) / RATE < 3.7
    assert compute_peak_correlation(waveform, WAVEFORM) > 0.99


@pytest.mark.parametrize("prepare", [True, False])
@pytest.mark.parametrize(
    ("waveform", "cause"),
    [
        (WAVEFORM[:800], "lasts 0.05 s"),
        (np.zeros(RATE), "is silent"),
        (np.full(RATE, 0.25), "is silent"),
        (np.random.default_rng(0).integers(-1, 2, RATE) / 2**15, "is silent"),
        (np.pad(WAVEFORM[:800], RATE), "is silent"),
    ],
)
def test_the_error_for_a_clip_without_speech_names_the_file_and_the_minimum(
    tmp_path, waveform, cause, prepare
):
    with pytest.raises(InputError, match=rf"a\.wav: {cause}; at least 0\.25 s"):
        embed(save_audio(tmp_path / "a.wav", waveform), encoder="logmel", prepare=prepare)


def test_nan_samples_are_rejected(tmp_path):
    path = save_audio(tmp_path / "a.wav", np.append(WAVEFORM, [np.nan]), subtype="FLOAT")
    with pytest.raises(InputError, match=r"a\.wav: holds NaN"):
        AudioFile(path).decode()


def test_a_playlist_is_not_followed(tmp_path):
    save_audio(tmp_path / "other.wav", WAVEFORM)
    (tmp_path / "list.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match=r"list\.mp3: cannot be read as audio"):
        AudioFile(tmp_path / "list.mp3").decode()


def test_a_clip_over_the_duration_limit_is_rejected_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr("rpl_jax.data.audio.waveform.MAX_SECONDS", 2)
    monkeypatch.delattr(AudioFile, "decode")
    with pytest.raises(InputError, match=r"a\.wav: is longer than the limit.*split it"):
        embed(save_audio(tmp_path / "a.wav", WAVEFORM), encoder="logmel")


@pytest.fixture(scope="module")
def encoded_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoded")
    return {
        name: save_audio(directory / name, WAVEFORM[:4000], codec=codec).read_bytes()
        for name, codec in [("a.wav", None), ("a.flac", None), ("a.m4a", "aac")]
    }


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.m4a"])
@given(position=st.floats(0, 1), garbage=st.binary(max_size=8), truncate=st.booleans())
def test_corruption_gives_finite_audio_or_an_input_error(
    tmp_path_factory, encoded_files, name, position, garbage, truncate
):
    path = tmp_path_factory.getbasetemp() / name
    original = encoded_files[name]
    start = int(position**3 * len(original))  # Cubing concentrates the corruption in the header.
    tail = b"" if truncate else original[start + len(garbage) :]
    path.write_bytes(original[:start] + garbage + tail)
    with contextlib.suppress(InputError):
        assert np.isfinite(AudioFile(path).decode()).all()


def test_telephone_audio_is_reported_at_any_stored_rate(tmp_path):
    phone = save_audio(tmp_path / "phone.wav", WAVEFORM, 8_000, subtype="ULAW")
    soundfile.write(tmp_path / "upsampled.wav", AudioFile(phone).decode(), RATE)
    wideband = embed(WAVEFORM, sample_rate=RATE, encoder="logmel")
    narrowband = embed(tmp_path, encoder="logmel")
    with pytest.warns(RplWarning, match=r"phone\.wav and 1 more: telephone-band"):
        warn_of_band_mismatch(wideband, narrowband)
    with pytest.warns(RplWarning, match="the enrolment is telephone-band"):
        warn_of_band_mismatch(narrowband, wideband)
    with warnings.catch_warnings(action="error"):
        warn_of_band_mismatch(narrowband, narrowband)
        warn_of_band_mismatch(wideband, wideband)
