"""The rows, statistics and resumption of sweeps."""

import csv
import itertools

import numpy as np
import optax
import pytest
from scipy import stats

import rpl_jax
from rpl_jax import MLP, Candidates, Enrolment, InputError, RplWarning, sweep
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper
from rpl_jax.research import sweeping
from rpl_jax.research.cells import Cell, train_cells
from rpl_jax.research.model_analysis import analyze_model

SMALL_RECIPE = Paper(adapter=MLP(widths=(16, 8)), epochs=3, anchors=4)
SPLITS = [
    rpl_jax.simulated_speakers(negatives=2 + n % 6, unknowns=3, test_clips=6, dimension=12, seed=n)
    for n in range(10)
]


@pytest.fixture(scope="module")
def results():
    return sweep(
        SPLITS[:3], {"=1+1": SMALL_RECIPE}, {"shots": [2, 6], "anchors": np.arange(2)}, seeds=3
    )


@pytest.fixture
def fitted_cells(monkeypatch):
    """The candidates of every cell that a sweep fits, in order."""
    recorded_candidates = []
    reduce_to_scores = Cell.reduce_to_scores

    def record_candidates(cell, candidates):
        recorded_candidates.append(candidates)
        return reduce_to_scores(cell, candidates)

    monkeypatch.setattr(Cell, "reduce_to_scores", record_candidates)
    return recorded_candidates


def test_forty_cells_compile_once_and_match_separate_runs(fitted_cells):
    recipe = SMALL_RECIPE.replace(epochs=2, learning_rate=0.02)
    grid = {"anchors": [0, 40], "loss.radius_weight": [1, 5]}
    with rpl_jax.record_programs() as programs:
        sweep(SPLITS, recipe, grid, seeds=2)
    assert [program.name for program in programs].count("train_seed_batch") == 1
    assert [program.name for program in programs].count("map_seeds_block") <= 6
    assert len(fitted_cells) == 10 + 40
    for cell, anchors, weight, split in (10, 0, 1, 0), (49, 40, 5, 9):
        targets, negatives, test = SPLITS[split]
        variant = recipe.replace(anchors=anchors, loss__radius_weight=weight)
        expected = Candidates.fit(variant, Enrolment(targets, negatives), [0, 1]).each_score(test)
        error = np.linalg.norm(fitted_cells[cell].each_score(test) - expected)
        assert error < 1e-3 * np.linalg.norm(expected)


def test_cells_of_the_same_architecture_are_trained_consecutively(fitted_cells):
    sweep(SPLITS[:1], SMALL_RECIPE, {"momentum": [0.5, 0.9], "epochs": [3, 1]}, seeds=1)
    assert [candidates.recipe.epochs for candidates in fitted_cells[1:]] == [3, 3, 1, 1]


@pytest.mark.filterwarnings("ignore:.*too few or too alike")
def test_rows_are_those_of_an_enrolled_model(results):
    assert len(results.rows) == 3 * (2 + 4 * (3 + 2))
    assert len({tuple(row) for row in results.rows}) == 1
    cell = {"shots": 2, "anchors": 1, "split": 2, "stage": "selected"}
    (row,) = [row for row in results.rows if cell.items() <= row.items()]
    split = rpl_jax.Split(*SPLITS[2]).fewer(shots=2)
    model = rpl_jax.enroll(
        split.targets, split.negatives, recipe=SMALL_RECIPE.replace(anchors=1), seeds=3
    )
    expected = model.evaluate(split.test)
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("reference", [{"method": "cosine"}, {"method": "=1+1", "anchors": 0}])
def test_differences_are_paired_by_split_and_setting(results, reference):
    def compute_split_eers(**cell):
        rows = [row for row in results.rows if cell.items() <= row.items()]
        rows = [row["eer"] for row in rows if row["stage"] in ("single seed", "closed form")]
        return np.reshape(rows, (3, -1)).mean(axis=1)

    line = results.against(**reference).summary()[-3]
    assert (line["shots"], line["anchors"], line["stage"]) == (6, 1, "single seed")
    eers = compute_split_eers(shots=6, anchors=1)
    reference_eers = compute_split_eers(shots=6, **reference)
    low, high = stats.ttest_rel(eers, reference_eers).confidence_interval()
    assert line["eer"] == pytest.approx(eers.mean())
    assert line["eer_difference"] == pytest.approx((low + high) / 2)
    assert line["eer_difference_ci"] == pytest.approx((high - low) / 2)


def test_the_csv_holds_every_row_and_no_formula(results, tmp_path):
    results.write_csv(tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()))
    assert {row["method"] for row in rows} == {"cosine", "'=1+1"}
    assert [float(row["eer"]) for row in rows] == [row["eer"] for row in results.rows]


def test_an_interrupted_sweep_resumes(tmp_path, fitted_cells, monkeypatch):
    def run_sweep(directory):
        return sweep(SPLITS[:3], SMALL_RECIPE, seeds=3, folder=directory)

    def train_four_cells(*arguments):
        yield from itertools.islice(train_cells(*arguments), 4)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sweeping, "train_cells", train_four_cells)
        run_sweep(tmp_path)
    record = tmp_path / "sweep.json"
    record.write_text(record.read_text(), "utf-8-sig", newline="\r\n")
    resumed = run_sweep(tmp_path)
    assert len(fitted_cells) == 6
    expected = run_sweep(None)
    for name in "split", "seed", "eer", "cllr":
        resumed_column = np.array([row[name] for row in resumed.rows], float)
        expected_column = np.array([row[name] for row in expected.rows], float)
        np.testing.assert_allclose(resumed_column, expected_column, rtol=1e-4)
    expected_losses = expected.outcomes["paper"].losses
    np.testing.assert_allclose(resumed.outcomes["paper"].losses, expected_losses, rtol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"splits": SPLITS[1::-1]},
        {"splits": SPLITS[2:3]},
        {"recipes": rpl_jax.recipes.Whitening(shrinkage=0.1)},
        {"grid": {"shots": [1]}},
        {"seeds": 2},
        {"p_target": 0.01},
    ],
)
def test_a_directory_never_returns_the_rows_of_another_sweep(tmp_path, change):
    options = {"splits": SPLITS[:1], "recipes": "whitening"}
    sweep(**options, folder=tmp_path)
    assert sweep(**options | change, folder=tmp_path).rows == sweep(**options | change).rows


def test_changed_code_is_trained_again(tmp_path):
    def compute_cllr(factor, rate):
        class Scaled(Softmax):
            def __call__(self, *arguments):
                return factor * super().__call__(*arguments)

        recipe = SMALL_RECIPE.replace(loss=Scaled(), optimizer=optax.sgd(rate))
        return sweep(SPLITS[:1], recipe, seeds=1, folder=tmp_path).rows[-1]["cllr"]

    original = compute_cllr(1, 0.1)
    assert compute_cllr(1, 0.1) == original
    assert len({original, compute_cllr(2, 0.1), compute_cllr(1, 0.3)}) == 3
    assert len(list(tmp_path.glob("scores-*"))) == 3


def test_a_sweep_over_seeds_trains_each_seed_once(tmp_path):
    def run_sweep(**arguments):
        """Return the rows of the trained recipe, and the seeds that were trained."""
        batches = []
        results = sweep(
            SPLITS[:1], SMALL_RECIPE, **arguments, callback=lambda batch, _: batches.append(batch)
        )
        return results.rows[1:], sorted(seed for batch in batches for seed in batch.seeds.tolist())

    rows, trained_seeds = run_sweep(grid={"seeds": [1, 3, [2, 1]]}, folder=tmp_path)
    assert trained_seeds == [0, 1, 2]
    for seeds in 1, 3, [2, 1]:
        expected_rows, _ = run_sweep(seeds=seeds)
        actual_rows = [row for row in rows if row["seeds"] == str(seeds)]
        for row, expected in zip(actual_rows, expected_rows, strict=True):
            assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert run_sweep(grid={"seeds": [2, 4]}, folder=tmp_path)[1] == [3]


@pytest.mark.filterwarnings("ignore:.*too few or too alike")
@pytest.mark.parametrize("rules", [{}, {"selection": "weighted", "fusion": "median"}])
def test_a_models_analysis_selects_and_fuses_each_subset_as_enroll_does(rules):
    targets, negatives, test = SPLITS[0]
    recipe = SMALL_RECIPE.replace(**rules)
    validation = test[::2] if rules else None
    model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=4, validation=validation)
    measured_scores = []

    def record_scores(scores, labels):
        measured_scores.append(scores)
        return 0

    analyze_model(model, test, record_scores, sizes=[3])
    expected = model.refit(seeds=[0, 2, 3]).scores(test)
    assert any(np.allclose(scores, expected, atol=1e-5) for scores in measured_scores)
    full_size_row = analyze_model(model, test, "eer").rows[-1]
    assert full_size_row["mean"] == pytest.approx(model.evaluate(test).eer)
    with pytest.raises(InputError, match=r"metric='cllr' cannot .* choose from eer"):
        analyze_model(model, test, "cllr")
    with pytest.raises(InputError, match="this cosine model has 1"):
        analyze_model(model.cosine_baseline(), test)


def test_a_setting_that_diverges_does_not_end_the_sweep():
    with pytest.warns(RplWarning, match="every candidate diverged on split 0"):
        results = sweep(SPLITS[:1], SMALL_RECIPE, {"learning_rate": [1e9, 0.01]}, seeds=1)
    assert [row["stage"] for row in results.rows] == ["closed form", "diverged", "single seed"]
    assert "diverged     n/a" in str(results)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"anchor": [1]}}, "has a setting 'anchor'"),
        ({"grid": {"anchors": 5}}, "needs a list of values"),
        ({"recipes": [SMALL_RECIPE, Paper()]}, "two recipes are called 'paper'"),
        ({"grid": {"seeds": [2]}, "seeds": 3}, "seeds=3 has no effect"),
        ({"grid": {"seeds": [2]}, "recipes": "whitening"}, "seeds has no effect on cosine"),
        ({"grid": {"seeds": [0]}}, "the number of seeds must be from 1"),
        ({"splits": SPLITS[0]}, "needs a list of splits"),
        ({"folder": __file__}, "holds no sweep"),
    ],
)
def test_an_invalid_sweep_is_rejected_before_training(options, message, fitted_cells):
    with pytest.raises(InputError, match=message):
        sweep(**{"splits": SPLITS, "recipes": SMALL_RECIPE} | options)
    assert not fitted_cells
