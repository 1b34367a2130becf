import contextlib
import pickle
from types import SimpleNamespace

import kaldi_native_io as kaldi
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rpl_jax import Clips, InputError, Table, as_table, write_table
from rpl_jax.data.formats.paths import read_path

NAMES = ["Zoë", "王芳", "007", "NA", "unknown", "=1+1", "<b>"]
ROWS = np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32)
FRAMES = [np.random.default_rng(n).normal(size=(n, 2, 3)).astype(np.float32) for n in range(2, 9)]
TABLE = Table(ROWS, NAMES, encoder={"name": "logmel", "layers": None})


@pytest.mark.parametrize(
    ("write_suffix", "read_suffix"), [("npz", "npz"), ("ark", "ark"), ("ark", "scp")]
)
def test_a_written_table_reads_back(tmp_path, write_suffix, read_suffix):
    write_table(TABLE, tmp_path / f"t.{write_suffix}")
    table = as_table(tmp_path / f"t.{read_suffix}")
    assert np.array_equal(table.embeddings, ROWS)
    assert table.speakers.tolist() == NAMES
    assert table.encoder == TABLE.encoder


@pytest.mark.parametrize("name", ["t.npz", "t.ark"])
def test_an_existing_table_is_replaced_only_with_overwrite(tmp_path, name):
    write_table(TABLE, tmp_path / name)
    with pytest.raises(InputError, match="already exists"):
        write_table(TABLE[:1], tmp_path / name)
    assert len(as_table(tmp_path / name)) == 7
    write_table(Table(ROWS[:2]), tmp_path / name, overwrite=True)
    table = as_table(tmp_path / name)
    assert len(table) == 2
    assert table.speakers is None
    assert table.encoder is None


def test_a_full_disk_preserves_the_previous_table(tmp_path, monkeypatch):
    def fill_disk(file, **arrays):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    write_table(TABLE, tmp_path / "t.npz")
    monkeypatch.setattr(np, "savez", fill_disk)
    with pytest.raises(InputError, match="No space left"):
        write_table(TABLE[:1], tmp_path / "t.npz", overwrite=True)
    assert len(as_table(tmp_path / "t.npz")) == 7
    assert [path.name for path in tmp_path.iterdir()] == ["t.npz"]


def test_extra_keys_are_not_read(tmp_path):
    extras = {"notes": np.array([{}]), "frames": np.arange(7), "encoder": "ecapa"}
    np.savez_compressed(tmp_path / "t.npz", embeddings=ROWS, speakers=np.arange(7), **extras)
    table = as_table(tmp_path / "t.npz")
    assert table.speakers[6] == "6"
    assert table.frames is None
    assert table.encoder.name == "ecapa"


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": ROWS, "speakers": np.array(NAMES, object)}, "`speakers`.*pickled"),
        ({"x": ROWS}, "no `embeddings`, only x"),
        ({"embeddings": ROWS, "speakers": NAMES[:2]}, "2 `speakers` for 7"),
        ({"frames": np.array([{}, {}])}, "pickled"),
        ({"frames": ROWS, "frame_counts": [3, 3]}, "matching `frame_counts`"),
    ],
)
def test_the_error_names_the_invalid_npz(tmp_path, arrays, message):
    np.savez(tmp_path / "t.npz", **arrays)
    with pytest.raises(InputError, match=f"t.npz: .*{message}"):
        as_table(tmp_path / "t.npz")


def test_a_table_larger_than_memory_is_rejected(tmp_path, monkeypatch):
    write_table(Table(np.ones((1_000, 200))), tmp_path / "t.npz")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9))
    with pytest.raises(InputError, match="fewer clips"):
        as_table(tmp_path / "t.npz")


def test_frames_are_memory_mapped(tmp_path):
    write_table(Table(ROWS, frames=FRAMES), tmp_path / "t.npz")
    table = as_table(tmp_path / "t.npz", frames=True)
    assert isinstance(table.frames[0], np.memmap)
    assert all(map(np.array_equal, table.frames, FRAMES))
    with np.load(tmp_path / "t.npz") as archive:
        assert np.array_equal(archive["frames"], np.concatenate(FRAMES))


def test_frames_from_other_tools_load_identically(tmp_path):
    clips = [frames[:, 0] for frames in FRAMES]
    counts = [len(clip) for clip in clips]
    padded = [np.pad(clip, ((0, 8 - len(clip)), (0, 0))) for clip in clips]
    np.savez(tmp_path / "padded.npz", frames=padded, frame_counts=counts)
    np.savez_compressed(tmp_path / "joined.npz", frames=np.concatenate(clips), frame_counts=counts)
    with kaldi.FloatMatrixWriter(f"ark:{tmp_path}/feats.ark") as writer:
        for key, clip in zip("abcdefg", clips, strict=True):
            writer.write(key, np.ascontiguousarray(clip, np.float32))
    (tmp_path / "directory/ann").mkdir(parents=True)
    for index, clip in enumerate(clips):
        np.save(tmp_path / f"directory/ann/{index}.npy", clip[None] if index % 2 else clip)
    for source in [*tmp_path.iterdir(), clips]:
        table = as_table(source, frames=True)
        for actual, expected in zip(table.frames, clips, strict=True):
            assert np.array_equal(actual[:, 0], expected)
        assert np.allclose(table.embeddings[0], [*clips[0].mean(0), *clips[0].std(0)])


def test_frames_cannot_come_from_embeddings():
    with pytest.raises(InputError, match="rpl embed --frames"):
        as_table(TABLE, frames=True)


@pytest.mark.parametrize("write_specifier", ["ark,scp", "ark,t,scp"])
@pytest.mark.parametrize(("kind", "dtype"), [("FloatVector", "f4"), ("DoubleVector", "f8")])
def test_files_that_kaldi_writes(tmp_path, write_specifier, kind, dtype):
    with getattr(kaldi, f"{kind}Writer")(
        f"{write_specifier}:{tmp_path}/x.ark,{tmp_path}/x.scp"
    ) as writer:
        writer.write("u1", np.array([1, 0.5], dtype))
        writer.write("u2", np.array([0.25, 2], dtype))
    (tmp_path / "utt2spk").write_text("u2 bo\nu1 ann\n")
    for name in ("x.ark", "x.scp"):
        table = as_table(tmp_path / name)
        assert table.embeddings.tolist() == [[1, 0.5], [0.25, 2]]
        assert table.speakers.tolist() == ["ann", "bo"]


@pytest.mark.parametrize("method", ["kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"])
def test_compressed_matrices(tmp_path, method):
    clips = np.random.default_rng(0).random((2, 20, 6), np.float32)
    with kaldi.CompressedMatrixWriter(f"ark:{tmp_path}/x.ark") as writer:
        for key, clip in zip("ab", clips, strict=True):
            writer.write(key, clip, getattr(kaldi.CompressionMethod, method))
    table = as_table(tmp_path / "x.ark", frames=True)
    np.testing.assert_allclose(np.array(table.frames)[:, :, 0], clips, atol=0.01)


@pytest.mark.parametrize("write_specifier", ["ark", "ark,t"])
@pytest.mark.parametrize("missing_bytes", [4, 8])
def test_a_truncated_ark_is_rejected(tmp_path, write_specifier, missing_bytes):
    with kaldi.FloatVectorWriter(f"{write_specifier}:{tmp_path}/x.ark") as writer:
        writer.write("u1", np.arange(1, 9, dtype=np.float32))
    (tmp_path / "x.ark").write_bytes((tmp_path / "x.ark").read_bytes()[:-missing_bytes])
    with pytest.raises(InputError, match=r"x\.ark.*truncated in the entry 'u1'"):
        as_table(tmp_path / "x.ark")


def test_kaldi_reads_a_written_table(tmp_path):
    write_table(TABLE, tmp_path / "t.ark")
    with kaldi.RandomAccessFloatVectorReader(f"scp:{tmp_path}/t.scp") as reader:
        assert np.array_equal(reader["3"], ROWS[3])


def test_kaldi_pickles_and_pipes_are_rejected(tmp_path):
    ark = tmp_path / "x.ark"
    scp = tmp_path / "x.scp"
    ark.write_bytes(b"u1 PKL" + pickle.dumps(ROWS[0]))
    scp.write_text(f"u1 {ark}:3\n")
    for path in (ark, scp):
        with pytest.raises(InputError, match=r"x\.ark.*pickles are never loaded"):
            as_table(path)
    scp.write_text(f"u1 touch {tmp_path}/ran |\n")
    with pytest.raises(InputError, match="u1 pipes a command"):
        as_table(scp)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def table_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    write_table(Table(ROWS, NAMES, frames=FRAMES), directory / "t.npz")
    write_table(Table(ROWS), directory / "t.ark")
    np.save(directory / "t.npy", ROWS)
    return directory


@pytest.mark.parametrize("suffix", ["npz", "npy", "ark", "scp"])
@given(position=st.floats(0, 1), garbage=st.binary(max_size=4), truncate=st.booleans())
def test_corruption_gives_a_finite_table_or_an_input_error(
    table_directory, suffix, position, garbage, truncate
):
    original = (table_directory / f"t.{suffix}").read_bytes()
    start = int(position * len(original))
    path = table_directory / f"corrupt.{suffix}"
    tail = b"" if truncate else original[start + len(garbage) :]
    path.write_bytes(original[:start] + garbage + tail)
    with contextlib.suppress(InputError):
        # A corrupt scp file can parse as a list of audio files, for which the default encoder
        # would be downloaded.
        encoder = "logmel" if isinstance(read_path(path), Clips) else None
        assert np.isfinite(as_table(path, encoder=encoder).embeddings).all()
