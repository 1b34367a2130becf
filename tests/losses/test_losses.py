"""Tests of the losses against their formulas, and on real speakers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rpl_jax
from rpl_jax.losses import Classes, Loss
from rpl_jax.recipes import Paper

CLASSES = 4
ANCHORS = 3
WIDTH = 6


def compute_cross_entropy(logits, label):
    return np.log(np.exp(logits).sum()) - logits[label]


def compute_softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def compute_reference(name, head, z, y):
    """Return the loss and the scores of one example, in NumPy and without padding."""
    if "weights" in head:
        weights = head["weights"][:CLASSES]
        if name == "softmax":
            return compute_cross_entropy(weights @ z, y), compute_softmax(weights @ z)
        cosine = weights @ z / np.linalg.norm(weights, axis=1) / np.linalg.norm(z)
        logits = cosine.copy()
        if name == "am_softmax":
            logits[y] -= 0.2
        else:
            angle = np.arccos(cosine[y])
            margin = np.pi / 6
            linear_logit = cosine[y] - margin * np.sin(margin)
            logits[y] = np.cos(angle + margin) if angle <= np.pi - margin else linear_logit
        return compute_cross_entropy(15 * logits, y), cosine
    if name == "rpl":
        distances = ((z - head["reciprocal"][:CLASSES]) ** 2).mean(1)
        radius_loss = (distances[y] - head["radius"]) ** 2
        return compute_cross_entropy(distances, y) + 5 * radius_loss, compute_softmax(distances)
    central = head["central"][:CLASSES] @ z
    unit_logits = central / np.linalg.norm(central)
    if name == "logit_norm":
        return compute_cross_entropy(unit_logits, y), unit_logits
    points = head["reciprocal"][: CLASSES + ANCHORS]
    distance = ((z - points[y]) ** 2).mean()
    reciprocal_loss = compute_cross_entropy(-points @ z, y) + 5 * max(
        0, distance - head["radius"] + 1
    )
    v1_central_loss = compute_cross_entropy(central, y) + 5 * distance / 2
    return reciprocal_loss + (
        v1_central_loss if name == "speaker_rpl_v1" else compute_cross_entropy(unit_logits, y)
    ), -points @ z


LOSS_NAMES = [
    "softmax",
    "am_softmax",
    "aam_softmax",
    "logit_norm",
    "rpl",
    "speaker_rpl_v1",
    "speaker_rpl_v2",
]


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_values_and_scores_follow_the_formulas(name):
    random = np.random.default_rng(0)
    loss = Loss.of(name)
    classes = Classes.of(CLASSES, anchors=ANCHORS)
    shapes = jax.eval_shape(lambda: loss.init(jax.random.key(0), WIDTH, classes))
    head = {key: random.normal(size=value.shape) for key, value in shapes.items()}
    z = random.normal(size=(8, WIDTH))
    labels = np.arange(8) % CLASSES
    if "weights" in head:
        z[0] = 0.1 * z[0] - head["weights"][0]  # This angle exceeds π − margin.
    else:
        head["radius"] = np.array(3.0)  # Some examples fall inside the hinge.

    @jax.jit
    def compute_outputs(head):
        return loss(head, z, labels, classes), loss.score(head, z, classes)

    values, scores = compute_outputs(head)
    for row in range(8):
        expected_value, expected_scores = compute_reference(name, head, z[row], labels[row])
        assert values[row] == pytest.approx(expected_value, rel=1e-4, abs=1e-5)
        np.testing.assert_allclose(scores[row, :CLASSES], expected_scores[:CLASSES], atol=1e-5)


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_gradients_are_those_of_the_formulas(name):
    random = np.random.default_rng(1)
    loss = Loss.of(name)
    classes = Classes.of(CLASSES, anchors=ANCHORS)
    shapes = jax.eval_shape(lambda: loss.init(jax.random.key(0), WIDTH, classes))
    point = {key: random.normal(size=value.shape) for key, value in shapes.items()}
    point["z"] = random.normal(size=WIDTH)

    def compute_loss(variables):
        return loss(variables, variables["z"][None], np.array([1]), classes)[0]

    gradient = jax.jit(jax.grad(compute_loss))(point)
    for key, value in point.items():
        step = 1e-6 * random.normal(size=value.shape)
        perturbed_points = [point | {key: value + sign * step} for sign in (1, -1)]
        forward_loss, backward_loss = (
            compute_reference(name, variables, variables["z"], 1)[0]
            for variables in perturbed_points
        )
        expected_change = (forward_loss - backward_loss) / 2
        assert np.sum(gradient[key] * step) == pytest.approx(expected_change, rel=1e-3, abs=1e-10)


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_gradients_are_finite_at_zero_logits(name):
    loss = Loss.of(name)
    classes = Classes.of(CLASSES)
    head = jax.tree.map(
        jnp.zeros_like, jax.eval_shape(lambda: loss.init(jax.random.key(0), WIDTH, classes))
    )
    z = np.float32([np.zeros(WIDTH), np.ones(WIDTH)])

    def compute_loss(head, z):
        return loss(head, z, jnp.array([0, 1]), classes).sum()

    gradients = jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(head, z)
    assert all(np.abs(leaf).max() < 1e3 for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_each_loss_learns_real_speakers(name, task_split):
    targets, test, negatives = task_split("librispeech", 0)
    # A batch of more than 16 rows avoids the unrolled CPU kernels, which are slow to compile.
    recipe = Paper(loss=name, adapter=rpl_jax.MLP(widths=(128, 64)), epochs=30, batch_size=20)
    model = rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=2)
    assert model.evaluate(test).accuracy > 0.7  # Chance is 0.2.
