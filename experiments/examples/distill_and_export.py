"""An ensemble distilled into one adapter, and exported to a file that JAX runs. Usage: CORPUS"""

import sys

import jax
import numpy as np

import rpl_jax

targets, negatives, test = rpl_jax.as_splits(sys.argv[1], splits=1)[0]
ensemble = rpl_jax.enroll(targets, negatives, seeds=3)
student = ensemble.distill(widths=(32, 32), mixtures=4000, steps=500)
for name, model in {"ensemble": ensemble, "distilled": student}.items():
    print(f"{name}: open-set error {model.evaluate(test).open_set_error:.2%}")
student.export("scorer.npz")

# The rest needs only JAX, NumPy and flatbuffers.
with np.load("scorer.npz") as file:
    scorer = jax.export.deserialize(bytearray(file["scorer"]))
    excess = np.asarray(scorer.call(test.embeddings)) - file["thresholds"]
    names = np.where(excess.max(axis=1) > 0, file["speakers"][excess.argmax(axis=1)], None)
print(f"exported: {sum(names == student.identify(test).names)} of {len(test)} decisions match")
