"""Times and channels in manifests are applied or rejected, never ignored."""

import gzip
import json
import math

import numpy as np
import pytest
from voices import RATE, save_audio, synthesize_voice

from rpl_jax import AudioFile, InputError, as_clips, embed

A = synthesize_voice(0, seconds=2)
B = synthesize_voice(1, seconds=2)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segments")
    save_audio(directory / "ab.wav", np.concatenate([A, B]), subtype="FLOAT")
    save_audio(directory / "call.wav", np.stack([A, B], axis=1), subtype="FLOAT")
    return directory


def read_manifest(directory, file, header, *rows):
    """Write and read a manifest that lists `file` once per row, for the speakers A and B."""
    lines = [f"{file},{name},{row}" for name, row in zip("AB", rows, strict=False)]
    (directory / "list.csv").write_text("\n".join([f"path,speaker,{header}", *lines]), "utf-8")
    return as_clips(directory / "list.csv")


def assert_a_then_b(clips):
    assert clips.speakers.tolist() == ["A", "B"]
    assert len(set(clips.ids)) == 2
    np.testing.assert_array_equal([clip.decode() for clip in clips.audio], [A, B])


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        *[
            (header, "0,2", "2,4")
            for header in (
                *("start,stop", "begin,end", "start_s,end_s", "Start (s),End (s)", "from,to"),
                *("onset,offset", "tmin,tmax", "startTime,endTime", "Begin Time - sec,t_end"),
                "segment_start_in_seconds,segment_end_in_seconds",
            )
        ],
        ("offset,duration", "0,2", "2,2"),
        ("start,length", "0,2", "2,2"),
        ("start,end,duration", "0,2,4", "2,4,4"),
        ("start,end", ",2", "2,"),
        ("start,end", "0:00,00:00:02.000", "0:02,-1"),
        ("start_ms,End [ms]", "0,2000", "2000,4000"),
        ("start_sample,sample_end", "0,32000", "32000,64000"),
        ("start,start_ms,dur_ms", "0,0,2000", "2,2000,2000"),
    ],
)
def test_times_in_any_spelling(directory, header, first, second):
    assert_a_then_b(read_manifest(directory, "ab.wav", header, first, second))


@pytest.mark.parametrize("header", ["channel", "Chan", "side", "channel_id", "ch"])
@pytest.mark.parametrize("cells", ["0 1", "1 2", "A B", "l r", "Left Right"])
def test_channels_in_any_spelling(directory, header, cells):
    assert_a_then_b(read_manifest(directory, "call.wav", header, *cells.split()))


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("start_frame,end_frame", ["0,200"], "column `start_frame` is ambiguous"),
        ("timestamp", ["2.5"], "column `timestamp` is ambiguous"),
        ("t1,t2", ["0,2"], "column `t1` is ambiguous"),
        ("speaker channel", ["0"], "column `speaker channel` is ambiguous"),
        ("start,begin", ["0,2"], "`start` and `begin` both give the start"),
        ("start", ["soon"], "line 2: `start`: 'soon' is not a time"),
        ("channel", ["agent"], "line 2: `channel`: 'agent' is not a channel"),
        ("channel", ["1", "1"], "if `channel` counts from 0 or from 1"),
        ("début,fin", ["0,2", "2,4"], "line 3 lists .*call.wav again, with another `début`"),
        ("piste", ["g", "d"], "again, with another `piste`"),
    ],
)
def test_an_unrecognized_column_or_value_is_rejected_by_name(directory, header, rows, message):
    with pytest.raises(InputError, match=f"list.csv: .*{message}"):
        read_manifest(directory, "call.wav", header, *rows)


def test_columns_that_describe_the_file_are_not_times(directory):
    header = "gender,sentiment,channels,start_date,timestamp,from,length,channel"
    clips = read_manifest(
        directory, "call.wav", header, "1,0.5,2,2024-05-01,1714521600,London,37,stereo"
    )
    assert clips.audio == (AudioFile(directory / "call.wav"),)


def test_a_channel_without_a_manifest(directory):
    mono = embed([A, B], sample_rate=RATE, encoder="logmel").embeddings
    stereo = (np.stack([A, B]), RATE)
    for source in directory / "call.wav", (directory / "call.wav").read_bytes(), stereo:
        sides = [embed(source, channel=side, encoder="logmel", cache=True) for side in (0, "right")]
        np.testing.assert_allclose([side.embeddings[0] for side in sides], mono, atol=1e-5)
    with pytest.raises(InputError, match=r"ab\.wav \(channel 1\): has no channel 1"):
        embed(directory / "ab.wav", channel=1, encoder="logmel")


def test_the_fifth_field_of_kaldis_segments(directory, tmp_path):
    (tmp_path / "wav.scp").write_text(f"call {directory / 'call.wav'}\n")
    (tmp_path / "segments").write_text("a call 0 2 0\nb call 0 -1 1\n")
    (tmp_path / "utt2spk").write_text("a A\nb B\n")
    assert_a_then_b(as_clips(tmp_path))


def to_json_lines(*records):
    return "".join(f"{json.dumps(record)}\r\n\r\n" for record in records)


def make_recording(name, channels):
    return {
        "id": name,
        "sources": [{"type": "file", "channels": channels, "source": f"{name}.wav"}],
    }


def make_supervision(name, recording_id, start, channel):
    times = {"start": start, "duration": 2, "channel": channel}
    return {"id": name, "recording_id": recording_id, "speaker": name, **times}


def make_cut(name, start, duration, channels, *supervisions):
    times = {"start": start, "duration": duration, "supervisions": supervisions}
    return {"id": "cut", **times, "recording": make_recording(name, channels)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "nemo.json",
            to_json_lines(
                {"audio_filepath": "ab.wav", "duration": 2, "label": "A"},
                {"audio_filepath": "ab.wav", "offset": 2, "duration": None, "label": "B"},
            ),
        ),
        (
            "cuts.jsonl.gz",
            to_json_lines(
                make_cut("call", 0, 2, [0, 1], make_supervision("A", "call", 0, 0)),
                make_cut("ab", 1, 3, [0], make_supervision("B", "ab", 1, 0)),
            ),
        ),
        (
            "supervisions.jsonl",
            to_json_lines(make_supervision("A", "ab", 0, 0), make_supervision("B", "call", 0, [1])),
        ),
        (
            "speechbrain.json",
            json.dumps(
                {
                    "a": {"wav": {"file": "ab.wav", "start": 0, "stop": 32000}, "spk_id": "A"},
                    "b": {"wav": {"file": "{data_root}/ab.wav", "start": 32000}, "spk_id": "B"},
                },
                indent=2,
            ),
        ),
    ],
    ids=lambda value: value[:16],
)
def test_json_manifests(directory, name, text):
    (directory / "recordings.jsonl").write_text(
        to_json_lines(make_recording("ab", [0]), make_recording("call", [0, 1]))
    )
    data = text.encode("utf-8-sig")
    (directory / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert_a_then_b(as_clips(directory / name))
    recordings = as_clips(directory / "recordings.jsonl")
    assert recordings.audio[1] == AudioFile(directory / "call.wav", 0, math.inf)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read as a JSON manifest"),
        ("[1]", "an object for each clip"),
        ("", "holds no clips"),
        ('{"text": "hello"}', "record 1 has no path"),
        ('{"tracks": []}', "record 1: .*a mix of cuts"),
        ('{"supervisions": []}', "record 1: .*it lacks 'duration'"),
        (to_json_lines(make_supervision("A", "ab", 0, 0)), "needs Lhotse's recordings manifest"),
        (
            to_json_lines(make_recording("a", [0])).replace('"file"', '"command"'),
            "commands are never run",
        ),
    ],
)
def test_an_invalid_json_manifest_is_rejected(tmp_path, text, message):
    (tmp_path / "list.jsonl").write_text(text)
    with pytest.raises(InputError, match=f"list.jsonl: .*{message}"):
        as_clips(tmp_path / "list.jsonl")
