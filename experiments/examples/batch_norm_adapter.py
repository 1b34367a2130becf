"""A batch-norm adapter with averaged weights and early stopping. Usage: CORPUS"""

import sys

from flax import linen

import rpl_jax
from rpl_jax.recipes import Paper


class Network(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.Dense(256)(x)
        x = linen.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        return linen.Dense(128)(linen.relu(x))


(split,) = rpl_jax.as_splits(sys.argv[1], splits=1, validation=0.3)
adapter = rpl_jax.LinenAdapter(module=Network())
recipe = Paper(adapter=adapter, epochs=30, average=0.98, keep_best=True)
model = rpl_jax.enroll(
    split.targets, split.negatives, recipe=recipe, validation=split.validation, seeds=4
)
print("best steps:", model.candidates.trained.best_steps, "of", model.candidates.losses.shape[1])
eer = model.evaluate(split.test).eer
cosine_eer = model.cosine_baseline().evaluate(split.test).eer
print(f"EER {eer:.2%}, cosine {cosine_eer:.2%}")
