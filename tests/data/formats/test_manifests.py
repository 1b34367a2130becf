import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpl_jax import AudioFile, InputError, as_clips
from rpl_jax.data.labels import normalize_name

MANIFEST = "path,speaker\nclips/a.wav,Zoë\nclips/b.wav,007\nclips/c.wav,NA\n"


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST.encode(),
        MANIFEST.replace("\n", "\r\n").encode("utf-8-sig"),
        MANIFEST.replace("\n", "\r").encode(),
        MANIFEST.replace(",", "\t").encode("utf-16"),
        MANIFEST.replace(",", ", ").encode(),
        MANIFEST.replace("/", "\\").encode(),
        MANIFEST.replace("path,speaker", "File Path,SPEAKER_ID").encode(),
        MANIFEST.replace("\n", ",,\n,,,\n\n").encode(),
        ("sep=;\n" + MANIFEST.replace(",", ";")).encode(),
        ("Audio\nEnrolment, week 2\n\n" + MANIFEST).encode(),
        MANIFEST.replace("speaker", "speaker,text").replace("Zoë", 'Zoë,"Well').encode(),
        (MANIFEST + "path,speaker\n").encode(),
    ],
)
def test_every_encoding_and_dialect_gives_the_same_clips(tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content)
    clips = as_clips(tmp_path / "list.csv")
    assert clips.audio == tuple(AudioFile(tmp_path / f"clips/{name}.wav") for name in "abc")
    assert clips.speakers.tolist() == ["Zoë", "007", "NA"]
    assert clips.ids[0] == "clips/a.wav"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MANIFEST.encode("cp1252"), "save it as UTF-8"),
        (b"a.wav,ann\n", "needs a header row"),
        (b"", "needs a header row"),
        (b"path,speaker\n", "no clips"),
        (b"path,speaker\na.wav,ann\nb.wav,\n", "line 3 has no speaker"),
        (b"path,speaker\n,ann\n", "line 2 has no path"),
        (b"path,speaker\na.wav,Lee, Ann\n", "line 2 has more cells"),
        (b"path,speaker,Speaker\na.wav,ann,bo\n", "two `speaker` columns"),
        (b"path,start,end\na.wav,3,2\n", "line 2.*0 <= start < end"),
    ],
)
def test_an_ambiguous_manifest_names_the_cause(tmp_path, content, message):
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=f"list.csv: .*{message}"):
        as_clips(tmp_path / "list.csv")


def test_optional_columns(tmp_path):
    (tmp_path / "list.csv").write_text("id;path;session;start;end;notes\nx;a.wav;s;1,5;3;fine\n")
    clips = as_clips(tmp_path / "list.csv")
    assert clips.audio == (AudioFile(tmp_path / "a.wav", 1.5, 3),)
    assert clips.ids[0] == "x"
    assert clips.sessions[0] == "s"
    assert clips.speakers is None


def test_a_kaldi_data_directory(tmp_path):
    (tmp_path / "wav.scp").write_bytes("r1 my clips/a.wav\r\n\r\nr2\tb.wav\r\n".encode("utf-8-sig"))
    (tmp_path / "utt2spk").write_text("r2 bo\nr1 ann\n")
    clips = as_clips(tmp_path / "wav.scp")
    assert clips.audio[0] == AudioFile(tmp_path / "my clips/a.wav")
    assert clips.speakers.tolist() == ["ann", "bo"]
    (tmp_path / "segments").write_text("u1 r2 0.5 2\n")
    with pytest.raises(InputError, match="utt2spk: has no speaker for u1"):
        as_clips(tmp_path)
    (tmp_path / "utt2spk").write_text("u1 cy\n")
    assert as_clips(tmp_path).audio == (AudioFile(tmp_path / "b.wav", 0.5, 2),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("u1 sox a.flac -t wav - |\n", "u1 pipes a command"),
        ("u1 a.wav\nu1 b.wav\n", "line 2 lists u1 a second time"),
        ("u1\n", "line 1 has no value after"),
    ],
)
def test_an_invalid_wav_scp_is_rejected(tmp_path, content, message):
    (tmp_path / "wav.scp").write_text(content)
    with pytest.raises(InputError, match=f"wav.scp: {message}"):
        as_clips(tmp_path / "wav.scp")


NAME = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=12)


@given(
    names=st.lists(NAME.map(normalize_name).filter(bool), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_name_round_trips(tmp_path_factory, names, separator, encoding):
    text = io.StringIO()
    rows = [("speaker", "path"), *((name, "a.wav") for name in names)]
    csv.writer(text, delimiter=separator).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "names.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert as_clips(path).speakers.tolist() == names


@pytest.mark.parametrize("name", ["any.csv", "any.scp"])
@given(text=st.text('ab1.,;"~\\/: \t\r\n\0|', max_size=30))
def test_any_text_gives_clips_or_an_input_error(tmp_path_factory, name, text):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text("path, end\n" + text)
    with contextlib.suppress(InputError):
        assert len(as_clips(path)) > 0
