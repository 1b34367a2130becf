"""Tests of user-defined losses, adapters, samplers, selections and fusions, through `enroll`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import rpl_jax
from rpl_jax import InputError, Static
from rpl_jax.losses import AMSoftmax, Softmax
from rpl_jax.recipes import Fusion, Paper, Robust, Selection

# These models are too small and too briefly trained to give a useful threshold.
pytestmark = pytest.mark.filterwarnings("ignore:.*speakers are too few:rpl_jax.RplWarning")

TARGETS, NEGATIVES, HELD_OUT = rpl_jax.simulated_speakers(dimension=12, negatives=6, test_clips=12)
VALIDATION, TEST = HELD_OUT[::2], HELD_OUT[1::2]
SMALL_RECIPE = Paper(adapter=rpl_jax.MLP(widths=(16, 8)), epochs=12, anchors=4)
# The 66 rows make three equal batches, so a user's code is compiled for one batch size.
EQUAL_BATCH_RECIPE = SMALL_RECIPE.replace(batch_size=22)


def enroll_model(recipe, seeds=2, **options):
    return rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=seeds, **options)


def save_and_load(model, directory):
    """Save and load `model`, and check that its scores are unchanged."""
    model.save(directory / "model")
    loaded = rpl_jax.load(directory / "model", recipe=model.recipe)
    np.testing.assert_array_equal(loaded.scores(TEST), model.scores(TEST))
    return loaded


class Mixup(Softmax):
    def init(self, key, width, classes):
        return super().init(key, width, classes) | {"buffers": {"example_count": jnp.zeros(())}}

    def __call__(self, head, z, labels, classes, key, inputs, adapt):
        share = jax.random.uniform(key)
        mixed = adapt(share * inputs + (1 - share) * inputs[::-1])
        forward_loss = Softmax()(head, mixed, labels, classes)
        reversed_loss = Softmax()(head, mixed, labels[::-1], classes)
        terms = {"loss": share * forward_loss + (1 - share) * reversed_loss, "share": share}
        return terms, {"buffers": {"example_count": head["buffers"]["example_count"] + len(z)}}


def test_a_loss_with_a_key_inputs_terms_and_state(tmp_path):
    candidates = save_and_load(
        enroll_model(SMALL_RECIPE.replace(loss=Mixup())), tmp_path
    ).candidates
    assert candidates.params["head"]["buffers"]["example_count"].tolist() == [12 * 66] * 2
    assert len(np.unique(candidates.terms["share"])) == 2 * 12 * 5


class BatchNormNetwork(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(12)(linen.BatchNorm(use_running_average=not train, momentum=0.5)(x + 5))


def create_linen_adapter():
    return rpl_jax.LinenAdapter(module=BatchNormNetwork())


def create_nnx_adapter():
    def build_module(size, rngs):
        norm = nnx.BatchNorm(size, momentum=0.5, rngs=rngs)
        return nnx.Sequential(lambda x: x + 5, norm, nnx.Linear(size, 12, rngs=rngs))

    return rpl_jax.NNXAdapter(build=build_module)


@pytest.mark.parametrize(
    ("recipe", "create_adapter"),
    [
        (EQUAL_BATCH_RECIPE, create_nnx_adapter),
        (SMALL_RECIPE, create_linen_adapter),
        (Robust(), create_linen_adapter),
    ],
)
def test_batch_norm_keeps_statistics(recipe, create_adapter, tmp_path):
    model = save_and_load(enroll_model(recipe.replace(adapter=create_adapter())), tmp_path)
    means = jax.tree.leaves(model.candidates.params["adapter"]["batch_stats"])[0]
    assert means.mean() == pytest.approx(5, abs=0.3)
    np.testing.assert_allclose(model.scores(TEST[:1]), model.scores(TEST)[:1], atol=1e-4)


def test_a_sequential_is_an_adapter():
    module = linen.Sequential([linen.Dense(32), linen.relu, linen.Dense(16)])
    model = enroll_model(EQUAL_BATCH_RECIPE.replace(adapter=rpl_jax.LinenAdapter(module=module)))
    perturbed = TARGETS[::-1].replace(embeddings=1.1 * TARGETS.embeddings[::-1] + 0.01)
    assert model.evaluate(perturbed).accuracy > 0.8


def test_branching_on_a_setting_needs_it_to_be_static():
    class Branching(Softmax):
        smoothing: float = 0.0

        def __call__(self, *arguments):
            return super().__call__(*arguments) * (2 if self.smoothing > 0 else 1)

    class StaticBranching(Branching):
        smoothing: Static[float] = 0.0

    with pytest.raises(InputError, match=r"test_extending\.py, line \d+: .*Static\[float\]"):
        enroll_model(SMALL_RECIPE.replace(loss=Branching()))
    baseline_loss, doubled_loss = (
        enroll_model(
            EQUAL_BATCH_RECIPE.replace(loss=StaticBranching(smoothing=smoothing), epochs=1)
        ).candidates.losses[0, 0]
        for smoothing in (0, 0.1)
    )
    assert doubled_loss == pytest.approx(2 * baseline_loss)


def test_the_default_recipe_takes_a_loss_and_still_starts_at_cosine(tmp_path):
    class CustomLoss(AMSoftmax):
        pass

    untrained = enroll_model(
        Robust(loss=CustomLoss(), learning_rate=0).replace(
            front_end__nuisance=0, front_end__speakers=0, front_end__domain=0
        )
    )
    np.testing.assert_allclose(
        untrained.scores(TEST), untrained.cosine_baseline().scores(TEST), atol=1e-5
    )
    losses = save_and_load(
        enroll_model(Robust(loss=CustomLoss(), min_strength=1)), tmp_path
    ).candidates.losses
    assert losses[:, -10:].mean() < 0.9 * losses[:, :10].mean()


@pytest.mark.parametrize("sampler", ["balanced", "episodic"])
def test_samplers_are_a_setting(sampler):
    class Counting(Softmax):
        def __call__(self, head, z, labels, classes):
            class_sizes = (labels[:, None] == labels[None]).sum(axis=1)
            return {"loss": super().__call__(head, z, labels, classes), "class_size": class_sizes}

    model = enroll_model(SMALL_RECIPE.replace(sampler=sampler, loss=Counting()))
    assert (model.candidates.terms["class_size"] == 4).all()


def test_keep_best_uses_and_stores_the_validation_clips(tmp_path):
    recipe = SMALL_RECIPE.replace(keep_best=True, check_every=4, learning_rate=0.05)
    with pytest.raises(InputError, match="needs labelled validation clips"):
        enroll_model(recipe)
    model = enroll_model(recipe, 3, validation=VALIDATION)
    histories = model.candidates.validations
    errors = np.array([[metrics.open_set_error for metrics in history] for history in histories])
    labels = model.enrolment.columns_of(VALIDATION)
    final_errors = [
        1 - rpl_jax.metrics.oscr(scores, labels) for scores in model.candidate_scores(VALIDATION)
    ]
    assert final_errors == pytest.approx(errors.min(axis=1), abs=1e-3)
    assert (errors.min(axis=1) < errors[:, -1]).any()
    smaller = save_and_load(model, tmp_path).remove("target-1", "unknown-1")
    assert not {"target-1", "unknown-1"} & set(smaller.enrolment.validation.speakers)


class Doubled(Fusion):
    def __call__(self, scores, weights):
        return 2 * scores.mean(axis=0)


class LowestLoss(Selection):
    def __call__(self, evidence):
        return evidence.losses[:, -1] == evidence.losses[:, -1].min()


def test_rules_change_scores_and_threshold_without_training(tmp_path, monkeypatch):
    model = enroll_model(SMALL_RECIPE.replace(drop=0), 6)
    candidate_scores = model.candidate_scores(TEST)

    def refuse_training(*args, **kwargs):
        raise AssertionError("training was started")

    monkeypatch.setattr(rpl_jax.ensemble, "train", refuse_training)
    with pytest.raises(AssertionError, match="training was started"):
        model.refit(seeds=7)
    doubled, median, lowest = (
        model.refit(recipe=model.recipe.replace(**rule))
        for rule in ({"fusion": Doubled()}, {"fusion": "median"}, {"selection": LowestLoss()})
    )
    assert save_and_load(doubled, tmp_path).threshold == pytest.approx(
        2 * model.threshold, rel=1e-4
    )
    np.testing.assert_allclose(median.scores(TEST), np.median(candidate_scores, axis=0), atol=1e-5)
    np.testing.assert_allclose(
        lowest.scores(TEST), candidate_scores[model.candidates.losses[:, -1].argmin()], atol=1e-5
    )
    np.testing.assert_allclose(model.disagreement(TEST), candidate_scores.std(axis=0))
    with pytest.raises(InputError, match="must be 6 booleans"):
        model.candidates.scores(TEST, kept=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1])


@pytest.mark.parametrize("selection", ["weighted", "greedy"])
def test_selection_on_validation_favours_the_better_candidates(selection, tmp_path):
    model = save_and_load(
        enroll_model(SMALL_RECIPE.replace(selection=selection), 6, validation=VALIDATION), tmp_path
    )
    candidate_scores = model.candidate_scores(VALIDATION)
    weights = model.candidates.weights
    labels = model.enrolment.columns_of(VALIDATION)
    errors = [1 - rpl_jax.metrics.oscr(scores, labels) for scores in candidate_scores]
    assert np.average(errors, weights=weights) < np.mean(errors)
    assert model.evaluate(VALIDATION).open_set_error <= min(errors)
    np.testing.assert_allclose(
        model.scores(VALIDATION), np.average(candidate_scores, 0, weights), atol=1e-4
    )


def test_a_model_grows_by_training_only_the_new_seeds(tmp_path, monkeypatch):
    model = save_and_load(enroll_model(SMALL_RECIPE, 6), tmp_path)
    expected_model = enroll_model(SMALL_RECIPE, 12)
    original_train = rpl_jax.ensemble.train
    trained_seeds = []

    def record_training(job, seeds, **options):
        trained_seeds.extend(seeds)
        return original_train(job, seeds)

    monkeypatch.setattr(rpl_jax.ensemble, "train", record_training)
    grown = model.refit(seeds=12)
    assert trained_seeds == list(range(6, 12))
    np.testing.assert_array_equal(grown.candidates.kept, expected_model.candidates.kept)
    np.testing.assert_allclose(grown.scores(TEST), expected_model.scores(TEST), atol=1e-4)
