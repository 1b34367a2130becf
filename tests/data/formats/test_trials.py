import gzip

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, Table, Trials, read_trials
from rpl_jax.data.formats.trials import write_scores

VOXCELEB = "1 a/1.wav a/2.wav\n0 a/1.wav 王/1.wav\n"
TRIAL_FILES = {
    "voxceleb.txt": VOXCELEB.encode(),
    "voxceleb.txt.gz": gzip.compress(VOXCELEB.encode()),
    "kaldi": "a/1.wav  a/2.wav\ttarget\n\na/1.wav 王/1.wav nontarget".encode(),
    "notepad.txt": VOXCELEB.replace("\n", "\r\n").encode("utf-16"),
    "excel.csv": "My trials;;\r\nSame;Enrol;Test\r\nTRUE;a/1.wav;a/2.wav\r\n;;\r\n"
    'FALSE;a/1.wav;"王/1.wav"\r\n'.encode("utf-8-sig"),
    "pandas.csv": ",test,enroll,label\n0,a/2.wav,a/1.wav,1\n1,王/1.wav,a/1.wav,0\n".encode(),
    "key.tsv": "modelid\tsegmentid\tside\ttargettype\na/1.wav\ta/2.wav\ta\ttarget\n"
    "a/1.wav\t王/1.wav\ta\tnontarget\n".encode(),
}


def to_tuples(trials):
    return list(zip(trials.left, trials.right, trials.same, strict=True))


@pytest.mark.parametrize("name", TRIAL_FILES)
def test_every_format_gives_the_same_trials(tmp_path, name):
    (tmp_path / name).write_bytes(TRIAL_FILES[name])
    expected = [("a/1.wav", "a/2.wav", True), ("a/1.wav", "王/1.wav", False)]
    assert to_tuples(read_trials(tmp_path / name)) == expected


def test_numbered_clips_are_not_interpreted_as_labels(tmp_path):
    (tmp_path / "trials").write_text("0 1 target\n1 0 nontarget\n")
    assert to_tuples(read_trials(tmp_path / "trials")) == [("0", "1", True), ("1", "0", False)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no trials"),
        ("a b\n", "holds no trials"),
        ("1 a b\n1 a\n", "line 2 is not a trial"),
        ("2 a b\n1 a c\n", "line 1 is not a trial"),
        ("#N/A,x/1,x/2\n1,a,b\n", "line 1 is not a trial"),
        ("1 my a.wav my b.wav\n", "has 5 columns"),
    ],
)
def test_no_trial_is_dropped_silently(tmp_path, text, message):
    (tmp_path / "trials").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trials(tmp_path / "trials")


def test_a_clip_stays_on_its_first_side():
    trials = Trials(
        np.array(list("abcad")), np.array(list("bcaeb")), np.array([1, 0, 0, 0, 0], bool)
    )
    table = Table(np.eye(5), list("xxyzw"), ids=list("abcde"))
    split = rpl_jax.trial_split(table, trials, unknowns=Table([1] * 5, ["u"], ids=["b"]))
    assert split.targets.ids.tolist() == ["a", "d"]
    assert split.test.ids.tolist() == ["b", "e", "unknown/b"]
    assert to_tuples(split.trials) == [("x", "b", True), ("x", "e", False), ("z", "b", False)]
    with pytest.raises(InputError, match="'e' is not in the embeddings"):
        rpl_jax.trial_split(table[:4], trials)


def test_scores_and_keys_are_written_in_kaldi_and_nist_formats(tmp_path):
    trials = Trials(np.array(["ann lee", "=1+1"]), np.array(["a", "a"]), np.array([True, False]))
    for name in "scores", "scores.tsv":
        write_scores(trials, np.array([0.5, -2]), tmp_path / name)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "scores": "ann_lee a 0.5\n=1+1 a -2\n",
        "scores.key": "ann_lee a target\n=1+1 a nontarget\n",
        "scores.tsv": "modelid\tsegmentid\tside\tLLR\nann_lee\ta\ta\t0.5\n'=1+1\ta\ta\t-2\n",
        "scores.key.tsv": "modelid\tsegmentid\tside\ttargettype\n"
        "ann_lee\ta\ta\ttarget\n'=1+1\ta\ta\tnontarget\n",
    }
    with pytest.raises(InputError, match="already exists"):
        write_scores(trials, np.zeros(2), tmp_path / "scores")
