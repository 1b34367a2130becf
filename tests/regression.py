"""A linear regression that the tests of the engine share, so that its programs compile once."""

import jax
import numpy as np
import optax

from rpl_jax.ensemble import Job, Members, Placement, shuffled_epochs

X = np.random.default_rng(0).normal(size=(24, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 3])
RATES = np.float32([0.001, 0.1, 0.003, 0.03, 0.0003, 0.01])
MEMBERS = Members({"learning_rate": RATES})
ONE_BATCH = Placement(width=6, devices=[0], lanes=1)
THREE_BATCHES = Placement(width=2, devices=[0], lanes=2)


def init_weights(key):
    return jax.random.normal(key, (3,))


def compute_errors(weights, batch, key):
    x, y = batch
    return (x @ weights - y) ** 2


def compute_mean_error(weights):
    return compute_errors(weights, (X, Y), None).mean()


JOB = Job(
    init=init_weights,
    loss=compute_errors,
    optimizer=optax.adam,
    data=(X, Y),
    batches=shuffled_epochs(24, batch_size=8, epochs=12),
)
VALIDATED_JOB = JOB.replace(validate=compute_mean_error, validate_every=4)


def assert_same_results(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for leaves in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-4, atol=1e-5)
