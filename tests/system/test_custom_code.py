"""A model with custom classes either loads with the same scores or raises an error."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import rpl_jax
from rpl_jax import InputError
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Cosine, Paper, Recipe

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=8, negatives=4, test_clips=2)


class Layer(NamedTuple):
    weight: jax.Array
    bias: jax.Array
    unused: dict


class Affine(rpl_jax.Adapter):
    name = "affine_for_tests"

    def init(self, key, dimension):
        unused = {2: jnp.ones(1), 10: (jnp.zeros(0), None, jnp.ones(2))}
        return (Layer(jax.random.normal(key, (dimension, 6)), jnp.ones((1, 6)), unused),)

    def __call__(self, params, x, key=None):
        return x @ params[0].weight + params[0].bias


class Scaled(Softmax):
    name = "scaled_for_tests"
    factor: float

    def score(self, head, z, classes):
        return self.factor * super().score(head, z, classes)


def enroll_and_save(directory, recipe):
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=2)
    model.save(directory / "model")
    return model


def test_named_tuples_and_required_fields_are_restored(tmp_path):
    recipe = Paper(adapter=Affine(), loss=Scaled(factor=2), epochs=2, batch_size=27)
    with pytest.warns(rpl_jax.RplWarning, match="too few or too alike"):
        model = enroll_and_save(tmp_path, recipe)
    loaded = rpl_jax.load(tmp_path / "model")
    assert loaded.recipe == model.recipe
    expected_structure = jax.tree.structure(model.candidates.params)
    assert jax.tree.structure(loaded.candidates.params) == expected_structure
    np.testing.assert_array_equal(loaded.scores(TEST), model.scores(TEST))
    with pytest.raises(InputError, match="needs a value for 'factor'"):
        Paper(loss="scaled_for_tests")


def test_a_duplicate_registered_name_is_rejected():
    with pytest.raises(InputError, match=r"'cosine' is taken by <class 'rpl_jax\."):

        class Duplicate(Cosine):
            name = "cosine"

    assert type(Recipe.of("cosine")) is Cosine


def test_a_class_that_now_scores_differently_is_rejected(tmp_path):
    def define_recipe(power):
        class Sharp(Cosine):
            name = "sharp_for_tests"

            def score(self, shared, params, x):
                return super().score(shared, params, x) ** power

        return Sharp()

    model = enroll_and_save(tmp_path, define_recipe(3))
    np.testing.assert_array_equal(rpl_jax.load(tmp_path / "model").scores(TEST), model.scores(TEST))
    define_recipe(1)
    with pytest.raises(InputError, match="model: was fitted with other code"):
        rpl_jax.load(tmp_path / "model")


def test_another_module_of_the_same_shape_is_rejected(tmp_path):
    class Network(linen.Module):
        activation: object

        @linen.compact
        def __call__(self, x):
            return self.activation(linen.Dense(6)(x))

    original_recipe = Paper(
        adapter=rpl_jax.LinenAdapter(module=Network(jnp.tanh)), epochs=2, batch_size=27
    )
    modified_recipe = original_recipe.replace(adapter=rpl_jax.LinenAdapter(module=Network(jnp.sin)))
    with pytest.warns(rpl_jax.RplWarning, match="too few or too alike"):
        model = enroll_and_save(tmp_path, original_recipe)
    assert rpl_jax.load(tmp_path / "model", recipe=original_recipe).threshold == model.threshold
    with pytest.raises(InputError, match="was fitted with other code"):
        rpl_jax.load(tmp_path / "model", recipe=modified_recipe)
