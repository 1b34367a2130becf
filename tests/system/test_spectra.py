"""Each candidate's spectrum reaches selection rules and plots, in enrolments and in sweeps."""

from pathlib import Path

import numpy as np
import pytest

import rpl_jax
from rpl_jax import MLP, Candidates, InputError, RplWarning, read_sweep, sweep
from rpl_jax.recipes import Paper, Selection

STORED = Path(__file__).parents[1] / "stored"
TABLES = rpl_jax.simulated_speakers(targets=3, negatives=4, dimension=12, test_clips=4)
TARGETS, NEGATIVES, TEST = TABLES
SMALL_RECIPE = Paper(adapter=MLP(widths=(8,)), epochs=2)

# The models here train for only a few steps, so their thresholds reject most clips.
pytestmark = pytest.mark.filterwarnings("ignore:.*too few or too alike")


class LowestSpectralNorm(Selection):
    def __call__(self, evidence):
        largest_eigenvalues = evidence.spectra["central"][:, 0]
        return largest_eigenvalues == largest_eigenvalues.min()


class KeepAll(Selection):
    def __call__(self, evidence):
        return np.ones(len(evidence.seeds))


CUSTOM_RECIPE = SMALL_RECIPE.replace(selection=LowestSpectralNorm())


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(TARGETS, NEGATIVES, recipe=CUSTOM_RECIPE, seeds=3)


def test_a_rule_receives_the_spectra_of_the_candidates_that_did_not_diverge(model):
    fitted = model.candidates
    points = fitted.params["head"]["central"][:, :7]
    best_index, second_index, _ = np.linalg.matrix_norm(points, ord=2).argsort()
    assert np.flatnonzero(fitted.kept) == [best_index]

    trained = fitted.trained.replace(finite=np.arange(3) != best_index)
    with pytest.warns(RplWarning, match="diverged"):
        fitted = Candidates.of(fitted.recipe, fitted.enrolment, fitted.shared, trained).selected()
    assert np.flatnonzero(fitted.kept) == [second_index]
    assert np.isnan(fitted.spectra["central"][best_index]).all()
    assert fitted.variances["central"][best_index] == np.inf


def test_a_sweep_has_the_spectra_and_selection_of_the_enrolment(model, tmp_path):
    expected = rpl_jax.measure(model, TEST, candidates=True)
    for _ in range(2):  # The second call reads the saved scores.
        results = sweep([TABLES], {"custom": CUSTOM_RECIPE}, seeds=3, folder=tmp_path)
        for outcome in results.outcomes["custom"], read_sweep(tmp_path)[-1].outcomes["custom"]:
            np.testing.assert_allclose(outcome.spectra, expected.spectra, rtol=1e-3, atol=1e-5)
            assert (outcome.kept == expected.kept).all()


def test_a_sweep_saved_without_spectra_trains_only_its_missing_seeds(tmp_path):
    sweep([TABLES], SMALL_RECIPE, seeds=3, folder=tmp_path)
    (path,) = tmp_path.glob("scores-*.npz")
    with np.load(path) as archive:
        arrays = {name: array for name, array in archive.items() if "spectra" not in name}
    np.savez(path, **arrays)

    trained_seeds = []
    options = {"seeds": 6, "folder": tmp_path}
    options["callback"] = lambda batch, label: trained_seeds.extend(batch.seeds)
    outcome = sweep([TABLES], SMALL_RECIPE, **options).outcomes["paper"]
    assert outcome.spectra is None
    assert outcome.variances.shape == (2, 6)
    with pytest.raises(InputError, match="no spectra"):
        rpl_jax.plots.plot_spectra(outcome)
    with pytest.warns(RplWarning, match="no spectra"):
        sweep([TABLES], SMALL_RECIPE.replace(selection=KeepAll()), **options)
    assert trained_seeds == [3, 4, 5]


@pytest.mark.parametrize("path", ["format-1/paper", "format-1/robust", "format-5/paper"])
def test_the_spectra_of_a_stored_model_have_its_stored_variances(path):
    candidates = rpl_jax.load(STORED / path).candidates
    assert candidates.spectra.keys() == candidates.variances.keys() != set()
    for name, variances in candidates.variances.items():
        np.testing.assert_allclose(candidates.spectra[name].var(axis=1), variances, rtol=1e-4)


def test_the_plot_has_a_line_for_each_spectrum(model):
    outcome = rpl_jax.measure(model, TEST, candidates=True)
    kept_first = np.argsort(~outcome.kept, stable=True)
    panels = rpl_jax.plots.plot_spectra(outcome).axes
    for axes, name in zip(panels, ["central", "reciprocal"], strict=True):
        assert name in axes.get_xlabel()
        plotted = [line.get_ydata() for line in axes.lines]
        np.testing.assert_array_equal(plotted, model.candidates.spectra[name][kept_first])
