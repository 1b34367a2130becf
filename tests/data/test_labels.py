import numpy as np
import pytest

import rpl_jax
from rpl_jax import Candidates, Clips, Enrolment, InputError, Model, Table, as_table

ROWS = np.eye(4, 32)


class MissingValue:
    """A value that, like `pandas.NA`, returns itself from a comparison."""

    def __eq__(self, other):
        return self


@pytest.mark.parametrize(
    "labels",
    [
        ["ann", "bo", None, "cy"],
        ["ann", "bo", float("nan"), "cy"],
        [1, 1, np.nan, 2],
        np.array([1, 1, np.nan, 2], np.float32),
        np.array([1, 1, np.inf, 2]),
        np.array(["ann", "bo", MissingValue(), "cy"], object),
    ],
)
def test_a_missing_label_is_an_error_that_names_its_row(labels):
    with pytest.raises(InputError, match=r"row 2 has .* instead of a label in `speakers`"):
        Table(ROWS, labels)
    with pytest.raises(InputError, match="row 2"):
        Clips(["a.wav"] * 4, labels)


def test_a_missing_key_is_rejected_and_a_missing_session_is_empty():
    with pytest.raises(InputError, match="key None"):
        as_table({None: ROWS})
    assert Table(ROWS, sessions=["a", None, np.nan, 1.0]).sessions.tolist() == ["a", "", "", "1"]


def test_numbers_and_null_like_strings_are_valid_names():
    assert Table(ROWS, [1, 1.0, 1.5, np.int8(2)]).speakers.tolist() == ["1", "1", "1.5", "2"]
    words = ["None", "nan", "NA", "007"]
    assert as_table(Table(ROWS, words)).speakers.tolist() == words


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ("Ann\u00a0Lee", "Ann Lee"),
        (" Ann  Lee\t", "Ann Lee"),
        ("\ufeffAnn\u200b Lee\u200e", "Ann Lee"),
        ("Zoe\u0308", "Zo\u00eb"),
    ],
)
# These enrolments are too small to estimate a threshold from.
@pytest.mark.filterwarnings("ignore:.*enrol with negatives:rpl_jax.RplWarning")
def test_names_that_look_the_same_are_one_speaker(variant, name):
    model = rpl_jax.enroll({variant: ROWS[0], name: ROWS[1], "bo": ROWS[2]}, recipe="cosine")
    assert model.speakers == (name, "bo")
    assert model.add(Table(ROWS[3], [variant])).speakers == (name, "bo")
    assert model.verify(ROWS[0] + ROWS[1], variant)[0].accepted
    assert model.remove(variant).speakers == ("bo",)
    with pytest.raises(InputError, match="cannot be both"):
        rpl_jax.enroll(Table(ROWS[0], [name]), Table(ROWS[1], [variant]))


def test_names_that_differ_remain_distinct():
    names = ["ann", "Ann", "\u0645\u06cc\u200c\u0631", "\u0645\u06cc\u0631"]
    assert as_table(Table(ROWS, names)).speakers.tolist() == names


def test_a_stored_name_keeps_its_spelling_and_matches_its_canonical_form(tmp_path):
    stored = Enrolment(Table(ROWS[:3], ["Ann\u00a0Lee", "Ann Z", "bo"]))
    Model(Candidates.fit(rpl_jax.recipes.Cosine(), stored, [0]), 0.5, 0.01).save(tmp_path / "m")
    model = rpl_jax.load(tmp_path / "m")
    assert model.identify(ROWS[:2]).names == ["Ann\u00a0Lee", "Ann Z"]
    assert model.evaluate(Table(ROWS[0] + 0.01, ["Ann Lee"])).accuracy == 1
    assert model.add({"Ann Lee": ROWS[3]}).speakers == model.speakers
    assert model.remove("Ann Lee").speakers == ("Ann Z", "bo")


def test_one_name_is_rejected_for_a_table_of_several_speakers_but_not_for_sessions(tmp_path):
    table = Table(ROWS, list("aabb"), source="labelled.npz")
    with pytest.raises(InputError, match=r"labelled.npz: is labelled with 2 speakers"):
        as_table({"cy": table})
    assert as_table({"cy": table[:2]}).speakers.tolist() == ["cy"] * 2
    directory_table = table.replace(source=str(tmp_path))
    assert as_table({"cy": directory_table}).speakers.tolist() == ["cy"] * 4
