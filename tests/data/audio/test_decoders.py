"""Concatenated files, corrupt files and files with gaps decode as in a media player."""

import io
import warnings

import av
import numpy as np
import pytest
import soundfile
from voices import RATE, normalize_rows, save_audio, synthesize_voice

from rpl_jax import AudioFile, InputError, RplWarning, as_clips, embed

A = synthesize_voice(0, seconds=6)
B = synthesize_voice(1, seconds=6)
AB = np.concatenate([A, B])
CODECS = {"mp3": "mp3", "m4a": "aac", "aac": "aac", "webm": "libopus", "opus": "libopus"}
pytestmark = pytest.mark.filterwarnings("error::rpl_jax.RplWarning")


def encode_file(directory, name, waveform, rate=RATE):
    return save_audio(directory / name, waveform, rate, codec=CODECS.get(name.rpartition(".")[2]))


@pytest.fixture(scope="module")
def ab_files(tmp_path_factory):
    """The content of `AB` in each format, by file name, so that each is encoded only once."""
    directory = tmp_path_factory.mktemp("encoded")
    names = [f"ab.{suffix}" for suffix in ("wav", "aiff", *CODECS)]
    return {name: encode_file(directory, name, AB).read_bytes() for name in names}


def write_file(path, content):
    path.write_bytes(content)
    return path


def locate_in_ab(segment):
    """Return the start time of `segment` in `AB`, in seconds."""
    size = len(AB) + len(segment)
    segment_spectrum = np.fft.rfft(normalize_rows(segment), size)
    correlation = np.fft.irfft(np.fft.rfft(AB, size) * segment_spectrum.conj())
    start = correlation.argmax()
    assert correlation[start] > 0.7 * np.linalg.norm(AB[start : start + len(segment)])
    return start / RATE


def assert_is_ab(path, tolerance=0.25):
    assert len(AudioFile(path).decode()) / RATE == pytest.approx(12, abs=tolerance)
    assert locate_in_ab(AudioFile(path, 9.5, 11.5).decode()) == pytest.approx(9.5, abs=tolerance)


def remux_file(source, path, should_keep=lambda seconds: True, **options):
    with av.open(source) as reader, av.open(path, "w", options=options) as writer:
        track = writer.add_stream_from_template(reader.streams.audio[0])
        for packet in reader.demux():
            if packet.size and should_keep(packet.pts * packet.time_base):
                packet.stream = track
                writer.mux(packet)
    return path


@pytest.mark.parametrize("suffix", ["webm", "opus"])
def test_missing_packets_are_silence_and_times_are_preserved(tmp_path, ab_files, suffix):
    original = write_file(tmp_path / f"ab.{suffix}", ab_files[f"ab.{suffix}"])
    options = {"page_duration": "20000"} if suffix == "opus" else {}
    path = remux_file(
        original, tmp_path / f"gap.{suffix}", lambda seconds: not 3 <= seconds < 9, **options
    )
    assert_is_ab(path, 0.02)
    assert not AudioFile(path).decode()[round(3.1 * RATE) : round(8.9 * RATE)].any()
    gap_segment = AudioFile(path, 7, 11).decode()
    assert len(gap_segment) == 4 * RATE
    assert not gap_segment[: round(1.9 * RATE)].any()
    assert locate_in_ab(gap_segment[-RATE:]) == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize("suffix", ["wav", "flac", "aiff", "ogg", *CODECS])
def test_concatenated_files_are_read_completely(tmp_path, suffix):
    first = encode_file(tmp_path, f"a.{suffix}", A)
    second = encode_file(tmp_path, f"b.{suffix}", B, RATE if suffix == "aac" else 48_000)
    path = write_file(tmp_path / f"ab.{suffix}", first.read_bytes() + second.read_bytes())
    waveform = AudioFile(path).decode()
    assert len(waveform) / RATE == pytest.approx(12, abs=0.25)
    assert locate_in_ab(waveform[-3 * RATE : -RATE]) == pytest.approx(9, abs=0.25)
    assert locate_in_ab(AudioFile(path, 9.5, 11.5).decode()) == pytest.approx(9.5, abs=0.25)


def test_twelve_concatenated_wavs_give_every_sample(tmp_path):
    wav_files = [
        save_audio(tmp_path / "a.wav", segment, subtype="FLOAT").read_bytes()
        for segment in np.split(AB, 12)
    ]
    np.testing.assert_array_equal(as_clips(b"".join(wav_files)).audio[0].decode(), AB)


@pytest.mark.parametrize(
    ("name", "corrupt_bytes"),
    [
        ("ab.mp3", lambda data: data + bytes(20_000)),
        ("ab.mp3", lambda data: data[:9000] + b"\x55" * 100 + data[9100:]),
        ("ab.mp3", lambda data: data + b"TAGZo\xeb" + bytes(122)),
        ("ab.m4a", lambda data: data.replace(b"Lavf", b"Zo\xebf")),
        ("ab.aac", lambda data: data[:-100]),
    ],
    ids=["zeros", "warning packet", "Latin-1 ID3", "Latin-1 MP4", "mid-frame"],
)
def test_minor_corruption_is_read_without_a_warning(tmp_path, ab_files, name, corrupt_bytes):
    content = corrupt_bytes(ab_files[name])
    assert content != ab_files[name]
    assert_is_ab(write_file(tmp_path / name, content))


def test_an_mp3_that_changes_its_channel_count(tmp_path):
    second = save_audio(tmp_path / "b.mp3", np.stack([B, B], axis=1), 44_100).read_bytes()
    first = encode_file(tmp_path, "a.mp3", A).read_bytes()
    assert_is_ab(write_file(tmp_path / "ab.mp3", first + second))


def test_amr_with_silence_suppression(tmp_path):
    speech = b"\x3c" + bytes(range(31))
    silence = b"\x44" + bytes(5)
    no_data = b"\x7c"
    pause = (silence + no_data * 7) * 12 + no_data * 4
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + speech * 50 + pause + speech * 50)
    assert len(AudioFile(tmp_path / "a.amr").decode()) == 4 * RATE


def test_a_gsm_wav_with_a_start(tmp_path):
    assert_is_ab(save_audio(tmp_path / "ab.wav", AB, 8_000, subtype="GSM610"), 0.05)


@pytest.mark.parametrize("name", ["ab.wav", "ab.aiff", "ab.mp3", "ab.webm", "ab.m4a"])
def test_a_truncated_file_is_reported_on_every_run(tmp_path, ab_files, name):
    path = write_file(tmp_path / name, ab_files[name])
    if name == "ab.m4a":
        path = remux_file(path, tmp_path / "index-first.m4a", movflags="faststart")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for _ in range(2):
        with pytest.warns(RplWarning, match=rf"{path.name}: is truncated or corrupt; [4-7]\b"):
            assert len(embed(path, encoder="logmel")) == 1


def test_major_corruption_is_reported(tmp_path, ab_files):
    data = ab_files["ab.mp3"]
    quarter = len(data) // 4
    path = write_file(tmp_path / "ab.mp3", data[:quarter] + bytes(quarter) + data[2 * quarter :])
    with pytest.warns(RplWarning, match=r"corrupt; (2\.9|3)"):
        AudioFile(path).decode()


def test_a_wav_written_to_a_pipe_is_not_reported_as_truncated(tmp_path):
    data = bytearray(save_audio(tmp_path / "a.wav", AB).read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    (tmp_path / "a.wav").write_bytes(data)
    assert_is_ab(tmp_path / "a.wav", 0.001)


@pytest.mark.parametrize("name", ["ab.wav", "ab.mp3", "ab.opus"])
@pytest.mark.parametrize("times", [(0, 6_000), (6_000, 12_000), (13, np.inf)])
def test_times_far_beyond_the_end_are_rejected(tmp_path, ab_files, name, times):
    path = write_file(tmp_path / name, ab_files[name])
    with pytest.raises(InputError, match=r"the file ends at 1[12].*`end_ms`"):
        AudioFile(path, *times).decode()
    assert len(AudioFile(path, 6, 13).decode()) == pytest.approx(6 * RATE, abs=800)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
def test_bytes_and_file_objects_embed_like_the_path(tmp_path, name):
    path = encode_file(tmp_path, name, A)
    upload = io.BytesIO()
    upload.write(path.read_bytes())
    with path.open("rb") as file:
        table = embed([path, path.read_bytes(), upload, file], encoder="logmel")
    np.testing.assert_array_equal(table.embeddings[1:], table.embeddings[[0, 0, 0]])
    with pytest.raises(InputError, match=r"audio\[0\]: cannot be read as audio"):
        embed([b"not audio"], encoder="logmel")


def test_a_pair_of_samples_and_rate_is_audio(tmp_path):
    path = save_audio(tmp_path / "a.wav", A, 22_050)
    samples, rate = soundfile.read(path, dtype="int16")
    for pair in (samples, rate), (rate, samples):
        np.testing.assert_array_equal(as_clips(pair).audio[0].decode(), AudioFile(path).decode())


def test_a_speaker_with_unusual_extensions_is_read_or_reported(tmp_path):
    for name, suffix in ("ann/a.weba", "webm"), ("bo/a.mpga", "mp3"), ("cy/call 10.30", "m4a"):
        encode_file(tmp_path, f"{name}.{suffix}", A).rename(tmp_path / name)
    save_audio(tmp_path / "di/take", A, container="WAV")
    for name in "ann/README", "notes/plan.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Recorded on Monday.\n")
    assert as_clips(tmp_path).speakers.tolist() == ["ann", "bo", "cy", "di"]
    save_audio(tmp_path / "ed/a.dat", A, container="WAV")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert len(as_clips(tmp_path)) == 4
    assert [str(warning.message) for warning in caught] == [
        f"{tmp_path / 'ed'}: is left out, because a.dat is not recognized as audio"
    ]
