import json
import re
import subprocess
import sys

import numpy as np
import pytest

import rpl_jax

SPEAKERS = ["rejected", "王芳", "007", "<b>[red]", "\x1b[2J"]
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=8, test_clips=4)
TARGET_TEST_CLIP_COUNT = 4 * len(SPEAKERS)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("targets.npz", embeddings=TARGETS.embeddings, speakers=np.repeat(SPEAKERS, 6))
    np.savez("negatives.npz", **NEGATIVES.columns())
    unknown_clips = TEST[TARGET_TEST_CLIP_COUNT:]
    test_speakers = [*np.repeat(SPEAKERS, 4), *unknown_clips.speakers]
    np.savez("test.npz", embeddings=TEST.embeddings, speakers=test_speakers, ids=TEST.ids)
    unlabelled_embeddings = np.concatenate([TARGETS.embeddings[::6], unknown_clips.embeddings])
    np.savez("unlabelled.npz", embeddings=unlabelled_embeddings)


@pytest.fixture
def saved_model(tables, rpl):
    """A cosine model in the directory `model`."""
    rpl("enroll targets.npz --negatives negatives.npz --recipe cosine -o model")


def test_the_cli_matches_the_python_api(rpl):
    rpl(
        "enroll targets.npz --negatives negatives.npz -o model --recipe paper --seeds 9 "
        "--base-seed 3 --set adapter.widths=[32,16] --set epochs=20 --set anchors=4"
    )
    recipe = rpl_jax.recipes.Paper(adapter=rpl_jax.MLP(widths=(32, 16)), epochs=20, anchors=4)
    expected = rpl_jax.enroll("targets.npz", "negatives.npz", recipe=recipe, seeds=range(3, 12))
    rpl("identify model test.npz --scores out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["scores"], expected.scores("test.npz"))
    printed_metrics = json.loads(rpl("evaluate model test.npz --json").stdout)
    expected_metrics = expected.evaluate("test.npz")
    for name in ("eer", "min_dcf", "accuracy", "auroc", "oscr", "false_accepts", "misses"):
        assert printed_metrics[name] == expected_metrics[name]


def test_identify_agrees_across_json_npz_and_text(rpl, saved_model):
    rows = json.loads(rpl("identify model unlabelled.npz --json --scores out").stdout)
    assert [row["speaker"] for row in rows[:5]] == SPEAKERS
    assert len(rows[0]["top"]) == 3

    arrays = np.load("out")
    assert arrays["decisions"].tolist() == [row["speaker"] or "" for row in rows]
    assert "" in arrays["decisions"]
    assert arrays["ids"].tolist() == [row["id"] for row in rows]
    best_columns = arrays["scores"][:5].argmax(axis=1)
    assert arrays["speakers"][best_columns].tolist() == SPEAKERS

    _, *lines = rpl("identify model unlabelled.npz").stdout.splitlines()
    decisions = [line.split()[1] for line in lines]
    assert decisions[:5] == ['"rejected"', '"王芳"', '"007"', '"<b>[red]"', '"\\x1b[2J"']
    assert "rejected" in decisions[5:]


def test_verify_and_update_commands(rpl, saved_model):
    np.save("clip.npy", TARGETS.embeddings[12])
    rpl("verify model 007 clip.npy")
    rpl("verify model 王芳 clip.npy", status=3)

    rpl("remove model 007")
    rpl("add model clip.npy --name 008")
    rpl("calibrate model test.npz --false-accept-rate 0.1 -o calibrated")
    original = json.loads(rpl("info model --json").stdout)
    calibrated = json.loads(rpl("info calibrated --json").stdout)
    assert original["calibrated"] is False
    assert calibrated["calibrated"] is True
    assert calibrated["false_accept_rate"] == 0.1
    assert calibrated["speakers"]["008"] == 1
    assert "007" not in calibrated["speakers"]

    rpl("refit model --recipe paper --set adapter.widths=[8] --set epochs=1")
    refitted = rpl_jax.load("model")
    assert refitted.recipe.epochs == 1
    assert len(refitted.candidates.seeds) == 30


def test_concurrent_removals_are_both_applied(saved_model, overlapping_updates):
    overlapping_updates("remove model 007", "remove model rejected")
    assert set(rpl_jax.load("model").speakers) == set(SPEAKERS) - {"007", "rejected"}


def test_published_splits_with_numbered_speakers(rpl, tmp_path):
    tables_by_subset = {"train": rpl_jax.concatenate([TARGETS, NEGATIVES]), "test": TEST}
    for subset, table in tables_by_subset.items():
        speakers = list(dict.fromkeys(table.speakers))
        for row_index, speaker in enumerate(table.speakers):
            directory = tmp_path / subset / str(speakers.index(speaker))
            directory.mkdir(parents=True, exist_ok=True)
            np.save(directory / f"{row_index}.npy", table.embeddings[[row_index]])
    rpl("enroll train --targets 5 --recipe cosine -o model")
    result = rpl("evaluate model test --targets 5 --json")
    expected = rpl_jax.enroll(TARGETS, recipe="cosine").evaluate(TEST)
    assert json.loads(result.stdout)["oscr"] == pytest.approx(expected.oscr)
    assert not result.stderr


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"embeddings": [[1, 0], [np.nan, 1]], "speakers": ["a", "b"]}, "row 1 holds NaN"),
        ({"embeddings": [[1, 0], [0, 0]], "speakers": ["a", "b"]}, "row 1 is all zeros"),
        ({"embeddings": np.eye(2)}, "no `speakers`"),
        ({"embeddings": np.eye(2), "speakers": np.array([{}, {}])}, "pickle"),
        ({"embeddings": np.zeros((0, 2))}, "empty"),
    ],
)
def test_an_invalid_table_gives_a_one_line_error_and_no_output(rpl, tmp_path, columns, cause):
    np.savez("bad.npz", **columns)
    paths_before = set(tmp_path.iterdir())
    (line,) = rpl("enroll bad.npz -o model", status=1).stderr.splitlines()
    assert line.startswith("Error: bad.npz")
    assert cause in line
    assert set(tmp_path.iterdir()) == paths_before


def test_a_corrupt_model_gives_a_one_line_error(saved_model, tmp_path):
    for file in tmp_path.glob("model/arrays-*/ocdbt*/d/*"):
        file.write_bytes(b"")
    command = [sys.executable, "-m", "rpl_jax", "info", "model"]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("Error: model: the model is corrupt")


def test_an_existing_output_is_not_overwritten(rpl, saved_model):
    assert "already exists" in rpl("enroll test.npz -o model", status=1).stderr
    assert "already exists" in rpl("identify model test.npz --scores test.npz", status=1).stderr
    assert len(rpl_jax.load("model").speakers) == 5


def test_every_listed_field_can_be_set(rpl):
    recipe_listing, _, _ = rpl("recipes").stdout.partition("\nLosses")
    for line in recipe_listing.splitlines():
        if not line.startswith(" "):
            recipe = rpl_jax.recipes.Recipe.of(line.split()[0].rstrip(":"))
            continue
        field, _, text = line.strip().partition("=")
        is_bare_name = text.isidentifier() and text not in ("true", "false", "null")
        value = text if is_bare_name else json.loads(text)
        assert recipe.replace(**{field: value}) == recipe


def test_the_demo_identifies_and_rejects_real_speakers(rpl, full_size, tmp_path, monkeypatch):
    enroll = rpl_jax.enroll

    def enroll_with_small_paper_recipe(*tables, recipe):
        """Shrink only the recipe whose error rates this test does not check."""
        if recipe != "paper":
            return enroll(*tables, recipe=recipe)
        # A batch of more than 16 rows avoids the unrolled CPU kernels, which are slow to compile.
        small_recipe = rpl_jax.recipes.Paper(
            adapter=rpl_jax.MLP(widths=(16, 8)), epochs=3, batch_size=32
        )
        return enroll(*tables, recipe=small_recipe)

    monkeypatch.setattr(rpl_jax, "enroll", enroll_with_small_paper_recipe)
    text = rpl("demo --report demo.html").stdout
    assert "LibriSpeech" in text
    assert "CC BY 4.0" in (tmp_path / "demo.html").read_text("utf-8")
    correct_identifications = re.findall(r'("\d+") +\1 ', text)
    correct_rejections = re.findall("enrolled +rejected", text)
    assert len(correct_identifications) == 3
    assert len(correct_rejections) == 3
    open_set_errors = dict(re.findall(r"^(\w+(?:, selected)?) +[\d.]+% +([\d.]+)%", text, re.M))
    assert open_set_errors.keys() == {"cosine", "paper, selected", "robust, selected"}
    assert float(open_set_errors["robust, selected"]) < float(open_set_errors["cosine"]) == 1.49
