import numpy as np
import pytest

from rpl_jax import InputError, Table, as_table, concatenate

ROWS = np.arange(1, 7).reshape(3, 2)


@pytest.mark.parametrize("rows", [ROWS.astype(np.float16), ROWS.astype(float), ROWS[:, None]])
def test_any_number_type_and_integer_labels_work(rows):
    table = Table(rows, speakers=[7, 7, 8])
    assert table.embeddings.dtype == np.float32
    assert table.embeddings.tolist() == ROWS.tolist()
    assert table.speakers.tolist() == ["7", "7", "8"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 1], [np.nan, 1]], "row 1 holds NaN"),
        ([[1, 1], [0, 0]], "row 1 is all zeros"),
        ([[1, 1], [1]], "differ in dimension"),
        (np.zeros((0, 4)), "empty"),
        (np.ones((1, 20_000)), "lower the dimension"),
        (np.broadcast_to(np.float32(1), (30_000_000, 2)), "pass fewer"),
    ],
)
def test_the_error_names_the_invalid_row(rows, message):
    with pytest.raises(InputError, match=f"mine.npz: .*{message}"):
        Table(rows, source="mine.npz")


def test_every_column_follows_row_selection():
    frames = [np.ones((length, 1, 2)) for length in (4, 5, 6)]
    table = Table(ROWS, list("abc"), bandwidths=[1, 2, 3], frames=frames)[[2, 0]]
    assert table.speakers.tolist() == ["c", "a"]
    assert table.bandwidths.tolist() == [3, 1]
    assert [len(clip) for clip in table.frames] == [6, 4]


def test_concatenation_keeps_the_order_and_makes_ids_unique():
    first = Table(ROWS, list("abc"), list("xyz"), source="one")
    concatenated = concatenate([first, Table(ROWS[:1], ["d"], source="two")])
    assert concatenated.speakers.tolist() == list("abcd")
    assert concatenated.sessions.tolist() == ["x", "y", "z", ""]
    assert concatenated.ids.tolist() == ["one/0", "one/1", "one/2", "two/0"]
    assert concatenate([Table(ROWS), Table(ROWS)]).ids.tolist() == list("012345")


def test_concatenation_rejects_other_dimensions_and_encoders():
    with pytest.raises(InputError, match="two: has 3 dimensions, but one has 2"):
        concatenate([Table(ROWS, source="one"), Table(ROWS.T, source="two")])
    record = {"name": "campplus", "sha256": "ab", "weights": "/old.pt"}
    table = Table(ROWS, encoder=record)
    assert len(concatenate([table, Table(ROWS, encoder=record | {"weights": "/new.pt"})])) == 6
    for change in ({"sha256": "cd"}, {"layers": [2]}, {"prepare": False}):
        with pytest.raises(InputError, match="another encoder"):
            concatenate([table, Table(ROWS, encoder=record | change)])


def test_the_caller_may_reuse_the_arrays():
    rows = np.eye(2, dtype=np.float32)
    names = np.array(["a", "b"])
    frames = np.ones((2, 3, 1, 2))
    table = Table(rows, names, frames=frames)
    rows[:] = 7
    names[:] = "c"
    frames[:] = 0
    assert table.embeddings.tolist() == [[1, 0], [0, 1]]
    assert table.speakers.tolist() == ["a", "b"]
    assert table.frames[0].all()


def test_a_pandas_series_of_vectors_is_a_table():
    series = pytest.importorskip("pandas").Series([np.array([1.0, 0]), np.array([0, 2.0])], [5, 9])
    for table in Table(series), as_table(series), as_table({"ann": series.map(list)}):
        assert table.embeddings.tolist() == [[1, 0], [0, 2]]
