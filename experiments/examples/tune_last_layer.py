"""Fine-tune CAM++'s last layer as a seed ensemble. Usage: ENROL TEST [WEIGHTS]"""

import sys

import jax
import numpy as np
import optax

import rpl_jax
from rpl_jax import ensemble
from rpl_jax.losses import unit

weights = sys.argv[3] if len(sys.argv) > 3 else None
encoder = rpl_jax.load_encoder("campplus", weights=weights)
params = encoder.params()
last_layer = params.dense
# With the identity as its last layer, the encoder returns that layer's input.
identity = last_layer.replace(kernel=np.eye(1024, dtype=np.float32)[None], bias=None)
backbone = params.replace(dense=identity)
apply_encoder = jax.jit(encoder.apply)


def extract_features(clips):
    waveforms = (np.resize(audio.decode(), 40_000) for audio in clips.audio)
    return np.array([apply_encoder(backbone, waveform) for waveform in waveforms])


targets = rpl_jax.as_clips(sys.argv[1])
test = rpl_jax.as_clips(sys.argv[2])
target_features = extract_features(targets)
test_features = extract_features(test)
speakers, labels = np.unique(targets.speakers, return_inverse=True)
is_target = np.isin(test.speakers, speakers)
test_labels = np.where(is_target, np.searchsorted(speakers, test.speakers), -1)


def compute_scores(layer, features):
    one_hot = np.eye(len(speakers))[labels]
    centroids = unit(one_hot.T @ unit(layer(target_features)))
    return unit(layer(features)) @ centroids.T


def compute_loss(layer, batch, key):
    features, batch_labels = batch
    features = features * jax.random.bernoulli(key, 0.8, features.shape) / 0.8  # Dropout.
    logits = 15 * compute_scores(layer, features)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch_labels)


data = (target_features, labels)
batches = ensemble.shuffled_epochs(len(labels), batch_size=16, epochs=10)
job = ensemble.Job(lambda key: last_layer, compute_loss, optax.adam(1e-4), data, batches)
trained = ensemble.train(job, seeds=4)
print(f"loss: from {trained.losses[:, :3].mean():.3f} to {trained.losses[:, -3:].mean():.3f}")
cosine_scores = compute_scores(last_layer, test_features)
tuned_scores = ensemble.fuse(compute_scores, trained.params, test_features)
print(f"cosine: EER {rpl_jax.metrics.eer(cosine_scores, test_labels):.2%}")
print(f"tuned: EER {rpl_jax.metrics.eer(tuned_scores, test_labels):.2%}")
