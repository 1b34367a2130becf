"""A random search, ranked on validation clips. Usage: CORPUS"""

import sys

import numpy as np

import rpl_jax

random = np.random.default_rng(0)
points = [
    {"learning_rate": 10 ** random.uniform(-2.5, -0.5), "logit_scale": random.uniform(5, 20)}
    for _ in range(8)
]
splits = rpl_jax.as_splits(sys.argv[1], splits=3, validation=0.3)
results = rpl_jax.sweep(splits, "robust", points, seeds=3, folder="search")
best = results.best()
print("best:", best["method"], best["settings"])
print(f"open-set error on the test: {best['open_set_error']:.2%}")
