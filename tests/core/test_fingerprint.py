"""Tests of which values the fingerprint distinguishes, and of when it is None."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive

import rpl_jax
from rpl_jax.core import fingerprint
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.trace_cache import compute_trace_fingerprint
from rpl_jax.ensemble.preparation import prepare_job
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper, Recipe

ONES = np.ones(400, np.float32)


def test_different_values_have_different_fingerprints():
    matrix = np.arange(6, dtype=np.int32).reshape(2, 3)
    values = [
        *(1, 1.0, True, "1", b"1", None, [1], [[1]], ["a", "b"], ["a,b"], {"a": 1}, {"a": 2}),
        *(matrix, matrix.T, matrix.reshape(3, 2), matrix.view(np.float32), matrix[:, ::2]),
        *(jax.random.key(0), jax.random.key(1), Paper(), Paper(momentum=0.5), optax.sgd),
    ]
    fingerprints = {compute_fingerprint(value) for value in values}
    assert len(fingerprints - {None}) == len(values)


def test_an_array_is_hashed_by_content_in_any_layout_or_device():
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    copies = matrix, np.asfortranarray(matrix), jnp.asarray(matrix)
    assert len({compute_fingerprint(copy) for copy in copies}) == 1


class CustomLoss(Softmax):
    pass


@pytest.mark.parametrize(
    "value",
    [lambda: 0, partial(print), object(), Paper(loss=CustomLoss()), optax.sgd(0.1)],
    ids=["lambda", "builtin", "object", "subclass", "closure"],
)
def test_arbitrary_code_has_no_fingerprint(value):
    assert compute_fingerprint([1, {"nested": value}]) is None


def test_every_built_in_recipe_has_a_fingerprint():
    recipes = [
        recipe_class()
        for recipe_class in Recipe.registry.values()
        if recipe_class.__module__.startswith("rpl_jax")
    ]
    assert len({compute_fingerprint(recipe) for recipe in recipes} - {None}) == len(recipes)


@pytest.mark.parametrize("name", ["paper", "robust", "transformer", "transformer_paper"])
def test_the_job_of_a_built_in_recipe_has_a_fingerprint(name):
    targets = rpl_jax.simulated_speakers(dimension=12)[0]
    frames = np.random.default_rng(0).normal(size=(len(targets), 20, 1, 12)).astype(np.float32)
    recipe = Recipe.of(name)
    enrolment = rpl_jax.Enrolment(targets.replace(frames=list(frames)))
    checked_job = prepare_job(recipe.job(enrolment, recipe.prepare(enrolment)), is_resumable=True)
    assert checked_job.fingerprint
    assert compute_fingerprint(checked_job.structure)


def test_a_trace_covers_constants_in_nested_programs():
    def hash_trace(constant):
        def run_step(total, _):
            return jax.lax.cond(total > 0, lambda: total + (total * constant).sum(), lambda: 1.0), 0

        return compute_trace_fingerprint(
            lambda x: jax.lax.scan(run_step, x, length=2), np.float32(0)
        )

    changed = ONES.copy()
    changed[200] = 2
    assert hash_trace(ONES) == hash_trace(ONES.copy()) != hash_trace(changed)


def test_a_trace_covers_the_names_of_its_outputs():
    fingerprints = {
        compute_trace_fingerprint(lambda x, name=name: {name: x}, ONES) for name in "ab"
    }
    assert len(fingerprints) == 2


class OpaqueFunction:
    def __call__(self, x):
        return x

    def __repr__(self):
        return "always the same"


def test_a_trace_with_opaque_code_has_no_fingerprint():
    primitive = Primitive("sin")
    primitive.def_abstract_eval(lambda x: x)
    assert compute_trace_fingerprint(primitive.bind, ONES) is None
    assert (
        compute_trace_fingerprint(lambda x: jax.pure_callback(OpaqueFunction(), x, x), ONES) is None
    )
    assert compute_trace_fingerprint(lambda x: jax.debug.print("{}", x) or jax.nn.relu(x), ONES)


def test_code_depends_on_numerical_settings_and_the_method_version(monkeypatch):
    code_fingerprint = compute_fingerprint(Paper())
    data_fingerprint = compute_fingerprint(ONES)
    with jax.log_compiles():
        assert compute_fingerprint(Paper()) == code_fingerprint
    with jax.threefry_partitionable(False):
        assert compute_fingerprint(Paper()) != code_fingerprint
    monkeypatch.setattr(fingerprint, "METHOD_VERSION", fingerprint.METHOD_VERSION + 1)
    assert compute_fingerprint(Paper()) != code_fingerprint
    assert compute_fingerprint(ONES) == data_fingerprint


def test_another_process_resumes_a_sweep_without_training(tmp_path):
    code = """if True:
        import sys, rpl_jax
        recipe = rpl_jax.recipes.Paper(adapter=rpl_jax.MLP(widths=(8,)), epochs=1)
        splits = [rpl_jax.simulated_speakers(dimension=12, test_clips=2)]
        trained_batches = []
        callback = lambda trained, label: trained_batches.append(trained)
        rpl_jax.sweep(splits, recipe, seeds=1, folder=sys.argv[1], callback=callback)
        print(len(trained_batches))
    """
    command = [sys.executable, "-c", code, tmp_path]
    assert [int(subprocess.check_output(command)) for _ in range(2)] == [1, 0]
