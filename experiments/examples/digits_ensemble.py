"""200 NNX networks on scikit-learn's digits, each with its own rate and bootstrap sample."""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from rpl_jax import ensemble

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


def compute_loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["y"])


batches = ensemble.shuffled_epochs(len(x), batch_size=64, epochs=4)
job = ensemble.Job(Network, compute_loss, optax.adam, {"x": x, "y": y}, batches)
rates = np.geomspace(0.003, 0.03, 200)
samples = ensemble.draw_bootstrap_weights(len(x), 200)
members = ensemble.Members({"learning_rate": rates}, row_weights=samples)
trained = ensemble.train(job, members)
probabilities = ensemble.map_seeds(lambda model, x: nnx.softmax(model(x)), trained.params, x_test)
print("median member:", np.median((probabilities.argmax(-1) == y_test).mean(1)).round(3))
print("ensemble:", (probabilities.mean(0).argmax(-1) == y_test).mean().round(3))
