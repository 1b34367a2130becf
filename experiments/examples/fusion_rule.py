"""A new fusion rule compared with the built-in rules on one training run. Usage: CORPUS"""

import sys

import rpl_jax
from rpl_jax.recipes import Fusion, Paper


class Cautious(Fusion):
    """The mean score minus `penalty` times the standard deviation over the candidates."""

    name = "cautious"
    penalty: float = 0.5

    def __call__(self, scores, weights):
        return scores.mean(axis=0) - self.penalty * scores.std(axis=0)


splits = rpl_jax.as_splits(sys.argv[1], splits=2, validation=0.3)
rules = [{"fusion": name} for name in ("mean", "median", "cautious")]
rules += [{"selection": name} for name in ("weighted", "greedy")]
print(rpl_jax.sweep(splits, Paper(epochs=10), rules, seeds=6))
