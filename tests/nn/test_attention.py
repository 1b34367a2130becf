"""Tests of the Transformer layer's masking and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rpl_jax.core.backend import ACCELERATOR_BACKEND, CPU_BACKEND, use_backend
from rpl_jax.nn.attention import TransformerLayer

FRAMES = np.random.default_rng(0).standard_normal((6, 8), np.float32)


@pytest.fixture(scope="module")
def params():
    """Return parameters that fit every layer in this module."""
    return jax.jit(TransformerLayer(8, 2, 16).init)(jax.random.key(0), FRAMES)


@jax.jit(static_argnums=0)
def apply_layer(layer, params, x, mask=None, key=None):
    return layer.apply(params, x, mask, key=key)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_masking_equals_slicing(params, pre_norm):
    layer = TransformerLayer(8, 2, 16, pre_norm=pre_norm)
    masked = apply_layer(layer, params, FRAMES, np.arange(6) < 4)
    np.testing.assert_allclose(masked[:4], apply_layer(layer, params, FRAMES[:4]), atol=1e-5)


def test_dropout_needs_a_key(params):
    layer = TransformerLayer(8, 2, 16, dropout=0.5)
    expected = apply_layer(TransformerLayer(8, 2, 16, dropout=0), params, FRAMES)
    np.testing.assert_array_equal(apply_layer(layer, params, FRAMES), expected)
    output, same_key_output, other_key_output = (
        apply_layer(layer, params, FRAMES, key=jax.random.key(seed)) for seed in (0, 0, 1)
    )
    assert (output == same_key_output).all()
    assert (output != other_key_output).any()


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_cpu_training_kernels_give_the_same_outputs_and_gradients(params, pre_norm):
    layer = TransformerLayer(8, 2, 16, pre_norm=pre_norm, dropout=0.2, sequence_count=2)
    random = np.random.default_rng(1)
    params = jax.tree.map(lambda leaf: random.normal(0, 0.5, leaf.shape).astype("f4"), params)
    # The mask is not symmetric, and the first sequence's last query is fully masked.
    mask = np.array([[[1, 1, 0], [0, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 1, 1], [1, 0, 1]]], bool)

    def compute_gradients(backend):
        def apply_with_dropout(params, x):
            return layer.apply(params, x, mask[:, None], key=jax.random.key(0))

        with use_backend(backend):
            output, pull_back = jax.vjp(apply_with_dropout, params, FRAMES)
            return output, pull_back(FRAMES[::-1])

    actual, expected = (
        jax.tree.leaves(jax.jit(compute_gradients, static_argnums=0)(backend))
        for backend in (CPU_BACKEND, ACCELERATOR_BACKEND)
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=1e-5)


def test_gradients_of_an_ensemble_are_finite_with_everything_masked():
    layer = TransformerLayer(8, 2, 16)

    def compute_output(params):
        return layer.apply(params, FRAMES, jnp.zeros(6, bool))[0, 0]

    def compute_gradient(key):
        return jax.grad(compute_output)(layer.init(key, FRAMES))

    gradients = jax.jit(jax.vmap(compute_gradient))(jax.random.split(jax.random.key(0), 3))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients["params"]["expand"]["kernel"].any(axis=(1, 2)).all()
