"""A new recipe: prototypical episodes that learn a scale for each dimension. Usage: CORPUS"""

import sys

import jax.numpy as jnp
import numpy as np
import optax

import rpl_jax
from rpl_jax.losses import unit
from rpl_jax.recipes import Cosine, EnsembleRecipe, Episodic, Sampler


class Prototypical(EnsembleRecipe, Cosine):
    name = "prototypical"
    sampler: Sampler = Episodic(ways=5, shots=2, queries=2)

    def job(self, enrolment, shared):
        x = enrolment.clips.embeddings
        episode = self.sampler

        def compute_loss(scales, batch, key):
            z = unit(batch * jnp.exp(scales)).reshape(episode.ways, -1, x.shape[1])
            prototypes = unit(z[:, : episode.shots].mean(axis=1))
            logits = 10 * z[:, episode.shots :].swapaxes(0, 1) @ prototypes.T
            return optax.softmax_cross_entropy(logits, jnp.eye(episode.ways)[None])

        batches = episode(enrolment.labels, np.ones(len(x)), batch_size=0, steps=100)
        return rpl_jax.ensemble.Job(
            lambda key: jnp.zeros_like(x[:1]), compute_loss, optax.adam(0.005), x, batches
        )

    def score(self, shared, scales, x):
        return unit(x * jnp.exp(scales)) @ unit(shared["centroids"] * jnp.exp(scales)).T


print(rpl_jax.sweep(rpl_jax.as_splits(sys.argv[1], splits=2), "prototypical", seeds=4))
