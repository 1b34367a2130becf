"""Scoring with folded parameters, against the recipes' own `score`."""

import jax
import numpy as np
import pytest

import rpl_jax
from rpl_jax import MLP
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.ensemble import Trained
from rpl_jax.recipes import ASNorm, Paper, Robust
from rpl_jax.system.fitting.candidates import Candidates

TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=12, negatives=4, test_clips=4)
PAPER = Paper(adapter=MLP(widths=(16, 9, 8)))


class Doubled(Paper):
    def score(self, shared, params, x):
        return 2 * super().score(shared, params, x)


def create_candidates(recipe):
    """Return three candidates with random parameters, of which the second diverged."""
    enrolment = Enrolment(TARGETS, NEGATIVES)
    shared = recipe.prepare(enrolment)
    job = recipe.job(enrolment, shared)
    shapes = jax.eval_shape(job.init, jax.random.key(0)) if job else np.zeros(())
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: random.normal(size=(3, *leaf.shape)).astype("f4"), shapes)
    for leaf in jax.tree.leaves(params):
        leaf[1] = np.inf
    is_finite = np.array([True, False, True])
    trained = Trained(seeds=np.arange(3), params=params, losses=np.zeros((3, 0)), finite=is_finite)
    return Candidates(recipe, enrolment, shared, trained, {}, np.float32([1, 0, 3]))


@pytest.mark.parametrize(
    "recipe",
    [
        PAPER,
        Paper(adapter=MLP(widths=(40, 4))),
        Robust(),
        ASNorm(top=7),
        Doubled(adapter=PAPER.adapter),
    ],
    ids=["paper", "paper-narrow-output", "robust", "as_norm", "subclass"],
)
def test_scores_are_the_recipes_own_in_any_batch(recipe):
    candidates = create_candidates(recipe)
    clips = rpl_jax.Table(TEST.embeddings[:9] * np.logspace(-4, 4, 9)[:, None])
    features = recipe.features(candidates.shared, clips)
    score_seeds = jax.jit(
        jax.vmap(lambda params: recipe.score(candidates.shared, params, features))
    )
    each_score = np.asarray(score_seeds(candidates.params))[::2, :, :5]
    expected = np.average(each_score, 0, [1, 3])
    for count in 2, 9:
        scores = candidates.scores(clips[:count])
        np.testing.assert_allclose(scores, expected[:count], rtol=1e-4, atol=1e-4)


def test_an_accelerator_receives_the_parameters_once(monkeypatch):
    candidates = create_candidates(PAPER)
    first_layer = candidates.params["adapter"][0]
    transferred_leaves = []
    device_put = jax.device_put

    def record_transfer(tree, sharding):
        transferred_leaves.extend(jax.tree.leaves(tree))
        return device_put(tree, sharding)

    monkeypatch.setattr(jax, "device_put", record_transfer)
    with rpl_jax.record_programs(as_accelerator=True):
        for method in candidates.scores, candidates.each_embedding:
            transferred_leaves.clear()
            for count in 3, 4, 5:
                method(TEST[:count])
            assert sum(leaf is first_layer for leaf in transferred_leaves) == 1
