"""The example of the same name in plain JAX."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
x, x_validation, y, y_validation = train_test_split(
    images / 16, labels, train_size=256, test_size=256, random_state=0
)


def compute_loss(weights, batch, key=None):
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights, y).mean()


@jax.jit
@jax.vmap
def run_four_steps(rate, carry):
    def run_step(index, carry):
        weights, state = carry
        updates, state = optax.adam(rate).update(jax.grad(compute_loss)(weights, (x, y)), state)
        return optax.apply_updates(weights, updates), state

    carry = jax.lax.fori_loop(0, 4, run_step, carry)
    return carry, compute_loss(carry[0], (x_validation, y_validation))


def select_members(tree, rows):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], tree)


rates = np.geomspace(0.003, 0.03, 8)
weights = np.zeros((8, 64, 10))
carry, errors = run_four_steps(rates, (weights, jax.vmap(optax.adam(1).init)(weights)))
for step in range(4, 40, 4):
    generator = np.random.default_rng([0, step])
    ranking = np.argsort(np.asarray(errors), kind="stable")
    parents = np.arange(8)
    parents[ranking[-2:]] = generator.choice(ranking[:2], 2)
    rates, carry = select_members((rates, carry), parents)
    rates[ranking[-2:]] = (rates[ranking[-2:]] * generator.choice([0.8, 1.25], 2)).clip(1e-4, 1)
    carry, errors = run_four_steps(rates, carry)
best = {"learning_rate": rates[errors.argmin()], "validation": errors.min()}
print(f"best rate: {best['learning_rate']:.3f} error: {best['validation']:.3f}")
