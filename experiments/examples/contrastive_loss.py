"""A supervised contrastive loss, with balanced batches and logged terms. Usage: CORPUS"""

import sys

import jax
import jax.numpy as jnp

import rpl_jax
from rpl_jax.losses import AMSoftmax, unit
from rpl_jax.recipes import Balanced, Paper


class SupCon(AMSoftmax):
    temperature: float = 0.1

    def __call__(self, head, z, labels, classes):
        off_diagonal = ~jnp.eye(len(z), dtype=bool)
        logits = unit(z) @ unit(z).T / self.temperature
        log_probabilities = jax.nn.log_softmax(logits, where=off_diagonal)
        is_positive = off_diagonal & (labels[:, None] == labels[None])
        positive_sums = jnp.where(is_positive, log_probabilities, 0).sum(axis=1)
        return {
            "contrastive": -positive_sums / is_positive.sum(axis=1),
            "margin": super().__call__(head, z, labels, classes),
        }


targets, negatives, test = rpl_jax.as_splits(sys.argv[1], splits=1)[0]
recipe = Paper(loss=SupCon(), sampler=Balanced(per_class=4), batch_size=32, epochs=20)
model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=4)
for name, curves in model.candidates.terms.items():
    print(f"{name}: from {curves[:, :5].mean():.2f} to {curves[:, -5:].mean():.2f}")
eer = model.evaluate(test).eer
cosine_eer = model.cosine_baseline().evaluate(test).eer
print(f"EER {eer:.2%}, cosine {cosine_eer:.2%}")
