"""A saved sweep resumes to the result of a fresh one, and every format can be read."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import rpl_jax
from rpl_jax import MLP, InputError, RplWarning, ensemble, read_sweep, sweep
from rpl_jax.core import fingerprint
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper, Transformer

STORED = Path(__file__).parents[1] / "stored"
TABLES = rpl_jax.simulated_speakers(targets=3, negatives=4, dimension=12, test_clips=4)
# The 42 rows make two equal batches, so a user's loss is compiled for one batch size.
SMALL_RECIPE = Paper(adapter=MLP(widths=(8,)), epochs=2, batch_size=21)
CONSTANTS = {}


class ScaledSoftmax(Softmax):
    def __call__(self, head, z, labels, classes):
        return super().__call__(head, z * jnp.mean(z[0, 0] * CONSTANTS["array"]), labels, classes)

    def score(self, head, z, classes):
        return super().score(head, z * CONSTANTS["temperature"], classes)


def run_sweep(**arguments):
    """Return the rows of a sweep, and whether it trained anything."""
    batches = []
    results = sweep(**arguments, callback=lambda batch, label: batches.append(batch))
    return results.rows, bool(batches)


def assert_same_rows(actual, expected):
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row == pytest.approx(expected_row, abs=1e-5)


def change_input(name, arguments, random, monkeypatch, request):
    factor = float(random.uniform(2, 3))
    match name:
        case "data":
            *enrolment, test = arguments["splits"][0]
            noise = factor * random.normal(size=test.embeddings.shape)
            arguments["splits"] = [(*enrolment, test.replace(embeddings=test.embeddings + noise))]
        case "array":
            CONSTANTS["array"][random.integers(300)] += 300 * factor
        case "global":
            CONSTANTS["temperature"] *= factor
        case "function":
            arguments["recipes"] = arguments["recipes"].replace(optimizer=optax.sgd(0.01 * factor))
        case "setting":
            arguments["recipes"] = arguments["recipes"].replace(average=1 - 1 / factor)
        case "precision":
            arguments["precision"] = "tf32"
        case "JAX setting":
            request.addfinalizer(lambda: jax.config.update("jax_threefry_partitionable", True))
            jax.config.update("jax_threefry_partitionable", False)
        case "version":
            monkeypatch.setattr(fingerprint, "METHOD_VERSION", fingerprint.METHOD_VERSION + 1)


def test_resuming_after_any_single_change_equals_a_fresh_sweep(tmp_path, monkeypatch, request):
    random = np.random.default_rng(0)
    CONSTANTS.update(array=np.ones(300, np.float32), temperature=1.0)
    arguments = {
        "splits": [TABLES],
        "recipes": SMALL_RECIPE.replace(loss=ScaledSoftmax()),
        "seeds": 1,
    }
    previous, _ = run_sweep(**arguments, folder=tmp_path)
    names = "data", "array", "global", "function", "setting", "precision", "JAX setting", "version"
    for name in random.permutation(names):
        change_input(name, arguments, random, monkeypatch, request)
        resumed, has_trained = run_sweep(**arguments, folder=tmp_path)
        assert has_trained, name
        assert name in ("precision", "version") or resumed != previous, name
        # A new subclass is in no cache.
        fresh_recipe = arguments["recipes"].replace(loss=type("Fresh", (ScaledSoftmax,), {})())
        assert_same_rows(resumed, sweep(**arguments | {"recipes": fresh_recipe}).rows)
        previous, has_trained = run_sweep(**arguments, folder=tmp_path)
        assert (previous, has_trained) == (resumed, False), name


def test_other_frames_under_the_same_embeddings_are_trained_again(tmp_path):
    def add_frames(table, signal):
        noise = np.random.default_rng(0).normal(size=(len(table), 12, 1, table.dimension))
        frames = noise + signal * table.embeddings[:, None, None]
        return table.replace(frames=list(frames.astype(np.float32)))

    arguments = {"recipes": Transformer(steps=3), "seeds": 1}
    splits = [[tuple(add_frames(table, signal) for table in TABLES)] for signal in (5, 0)]
    first, second = (sweep(split, **arguments, folder=tmp_path).rows for split in splits)
    assert first[-1]["cllr"] != second[-1]["cllr"]
    assert run_sweep(splits=splits[1], **arguments, folder=tmp_path) == (second, False)
    assert_same_rows(second, sweep(splits[1], **arguments).rows)


def test_a_recipes_host_code_is_traced_or_never_reused(tmp_path):
    class Shifted(Paper):
        def per_clip(self, table, rows):
            return CONSTANTS["convert"](rows) * CONSTANTS["sign"]

    def measure_accuracy(convert, sign):
        CONSTANTS.update(convert=convert, sign=sign)
        recipes = {"shifted": Shifted(adapter=SMALL_RECIPE.adapter, epochs=30, batch_size=21)}
        return sweep([TABLES], recipes, seeds=1, folder=tmp_path).rows[-1]["accuracy"]

    assert measure_accuracy(lambda rows: rows, 1) > 0.5 > measure_accuracy(lambda rows: rows, -1)
    with pytest.warns(RplWarning, match="cannot be verified"):
        assert measure_accuracy(np.array, 1) > 0.5 > measure_accuracy(np.array, -1)


def test_each_call_can_be_read_back(tmp_path):
    grids = {"shots": [1, 2]}, {"shrinkage": [0.2]}
    expected = [sweep([TABLES], "whitening", grid, folder=tmp_path) for grid in grids]
    for actual, results in zip(read_sweep(tmp_path), expected, strict=True):
        assert actual.rows == results.rows
        assert str(actual) == str(results)
        assert actual.best() == results.best()
        assert actual.outcomes.keys() == results.outcomes.keys()
    with pytest.raises(InputError, match="seeds has no effect"):
        read_sweep(tmp_path, seeds=3)


def test_a_sweep_of_format_1_is_read_completely(tmp_path):
    (results,) = read_sweep(STORED / "format-1/sweep")
    methods = list(dict.fromkeys(row["method"] for row in results.rows))
    assert methods == ["cosine", "robust", "paper"]
    assert len(results.rows) == 11
    assert results.rows[-1]["cllr"] == 0.2953685481014299
    results.write_report(tmp_path / "report.html")


def test_a_sweep_of_format_2_is_read_completely_and_trained_again_on_resuming(tmp_path):
    directory = shutil.copytree(STORED / "sweep-format-2/sweep", tmp_path / "sweep")
    expected = json.loads((STORED / "sweep-format-2/rows.json").read_bytes())
    arguments = {
        "splits": rpl_jax.as_splits(STORED / "format-1/corpus.npz", splits=2, targets=3, shots=3),
        "recipes": Paper(epochs=2),
        "grid": {"learning_rate": [0.01, 0.02]},
        "seeds": 2,
    }
    (unlabelled,) = read_sweep(directory)
    assert sorted(row["cllr"] for row in unlabelled.rows) == sorted(row["cllr"] for row in expected)
    resumed, has_trained = run_sweep(**arguments, folder=directory)
    assert has_trained
    assert [results.rows for results in read_sweep(directory, **arguments)] == [expected, resumed]


def test_a_run_of_the_previous_release_is_read_completely():
    rows = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
    job = ensemble.Job(
        lambda key: jax.random.normal(key, (3,)),
        lambda params, batch, key: (batch @ params - 1) ** 2,
        optax.sgd(0.1),
        rows,
        ensemble.shuffled_epochs(4, batch_size=2, epochs=3),
    )
    (stored,) = ensemble.read_run(STORED / "sweep-format-2/run", job)
    assert stored.seeds.tolist() == [1, 2, 10]
    assert stored.losses.shape == (3, 6)
    np.testing.assert_allclose(stored.params[:, 0], [0.6238517, 0.8372676, 0.7363972], rtol=1e-6)
    with pytest.raises(InputError, match="no finished seed"):
        ensemble.read_run(STORED / "sweep-format-2/run", job.replace(validate=sum))
