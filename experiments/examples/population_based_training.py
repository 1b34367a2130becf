"""Population-based training of a linear classifier, from learning rates that are all too low."""

import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from rpl_jax import ensemble

images, labels = load_digits(return_X_y=True)
x, x_validation, y, y_validation = train_test_split(
    images / 16, labels, train_size=256, test_size=256, random_state=0
)


def compute_loss(weights, batch, key=None):
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights, y).mean()


job = ensemble.Job(
    init=lambda key: np.zeros((64, 10)),
    loss=compute_loss,
    optimizer=optax.adam,
    data=(x, y),
    batches=ensemble.shuffled_epochs(len(x), batch_size=len(x), epochs=40),
    validate=lambda weights: compute_loss(weights, (x_validation, y_validation)),
    validate_every=4,
)
members = ensemble.Members({"learning_rate": np.geomspace(0.003, 0.03, 8)})
rule = ensemble.PopulationBasedTraining(bounds={"learning_rate": (1e-4, 1)})
trained = ensemble.train(job, members, rule=rule)
best = min(trained.to_rows(), key=lambda row: row["validation"])
print(f"best rate: {best['learning_rate']:.3f} error: {best['validation']:.3f}")
