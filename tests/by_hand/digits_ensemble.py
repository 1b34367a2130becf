"""The example of the same name in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

images, labels = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=517, random_state=0)


class Network(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.hidden = nnx.Linear(64, 32, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(32, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, x):
        return self.output(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def train_and_predict(key, rate, plan):
    graph, params, buffers = nnx.split(Network(key), nnx.Param, ...)
    optimizer = optax.adam(rate)

    def compute_loss(params, buffers, rows):
        model = nnx.merge(graph, params, buffers, copy=True)
        logits = model(jnp.asarray(x)[rows])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(y)[rows])
        return losses.mean(), nnx.state(model, nnx.Not(nnx.Param))

    def run_step(carry, rows):
        params, buffers, state = carry
        gradients, buffers = jax.grad(compute_loss, has_aux=True)(params, buffers, rows)
        updates, state = optimizer.update(gradients, state)
        return (optax.apply_updates(params, updates), buffers, state), None

    (params, buffers, _), _ = jax.lax.scan(
        run_step, (params, buffers, optimizer.init(params)), plan
    )
    model = nnx.merge(graph, params, buffers)
    model.eval()
    return nnx.softmax(model(x_test))


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    samples = generator.integers(len(x), size=(200, 1, len(x)))
    plans = generator.permuted(samples.repeat(4, axis=1), axis=2).reshape(200, -1, 64)
    keys = jax.random.split(jax.random.key(0), 200)
    rates = np.geomspace(0.003, 0.03, 200)
    probabilities = np.asarray(jax.jit(jax.vmap(train_and_predict))(keys, rates, plans))
    print("median member:", np.median((probabilities.argmax(-1) == y_test).mean(1)).round(3))
    print("ensemble:", (probabilities.mean(0).argmax(-1) == y_test).mean().round(3))
