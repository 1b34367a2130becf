"""Tests of the `paper` recipe and of typed settings."""

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx

import rpl_jax
from rpl_jax import Enrolment, InputError, RplWarning, Table
from rpl_jax.ensemble import Batches, train
from rpl_jax.padding import pad_rows
from rpl_jax.recipes import Paper, Recipe

SMALL_RECIPE = Paper(adapter=rpl_jax.MLP(widths=(32, 16)), epochs=20, anchors=4, decay_epochs=(15,))
TARGETS, NEGATIVES, TEST = rpl_jax.simulated_speakers(dimension=24, negatives=8, test_clips=4)


def compute_relative_error(actual, reference):
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)


def test_twenty_steps_match_pytorch(real_data, formula_weight):
    golden = np.load(real_data / "golden" / "rpl-training.npz")
    x, labels, order = golden["embeddings"], golden["labels"], golden["batches"]
    recipe = Paper()
    enrolment = Enrolment(Table(x, [f"{label:02}" for label in labels]))
    shared = recipe.prepare(enrolment)
    widths = (192, 512, 256, 256, 192)
    initial_params = {
        "adapter": [
            formula_weight(f"layer{index}", (widths[index + 1], widths[index])).T
            for index in range(4)
        ],
        "head": {
            "reciprocal": pad_rows(formula_weight("reciprocal", (105, 192))),
            "central": pad_rows(formula_weight("central", (55, 192))),
            "radius": np.float32(0),
        },
    }
    batches = Batches(lambda key: (jax.numpy.array(order), jax.numpy.ones(order.shape, bool)), 20)
    job = recipe.job(enrolment, shared).replace(init=lambda key: initial_params, batches=batches)
    trained = train(job, 1)
    final_params = jax.tree.map(lambda leaf: leaf[0], trained.params)
    np.testing.assert_allclose(trained.losses[0], golden["losses"], rtol=1e-4)
    np.testing.assert_allclose(final_params["head"]["radius"], golden["radius_after"], rtol=1e-4)
    for params, name in [(initial_params, "logits_before"), (final_params, "logits_after")]:
        assert (
            compute_relative_error(recipe.score(shared, params, x[:30])[:, :105], golden[name])
            < 1e-4
        )


@pytest.mark.parametrize(
    ("task", "eer", "oscr"),
    [
        ("voxceleb", 0.51, 99.85),
        ("librispeech", 0.43, 99.94),
        ("emotion", 7.92, 91.95),
        ("emotion-matched", 7.63, 91.95),
        ("farfield", 4.52, 95.17),
    ],
)
# One VoxCeleb test clip duplicates an enrolment clip.
@pytest.mark.filterwarnings("ignore:.*clips are the enrolment's own:rpl_jax.RplWarning")
def test_cosine_gives_the_reference_figures(task_split, task, eer, oscr):
    splits = [task_split(task, split) for split in range(10)]
    results = [
        rpl_jax.enroll(targets, recipe="cosine").evaluate(test) for targets, test, _ in splits
    ]
    assert 100 * np.mean([result.eer for result in results]) == pytest.approx(eer, abs=0.02)
    assert 100 * np.mean([result.oscr for result in results]) == pytest.approx(oscr, abs=0.02)


def test_the_rate_drops_at_the_start_of_the_decay_epoch():
    recipe = Paper(momentum=0, weight_decay=0)
    enrolment = Enrolment(TARGETS, NEGATIVES)
    optimizer = recipe.job(enrolment, recipe.prepare(enrolment)).optimizer()

    def run_step(state, _):
        update, state = optimizer.update(1.0, state, 0.0)
        return state, -update

    # The 78 rows make 5 batches in each epoch.
    _, rates = jax.lax.scan(run_step, optimizer.init(0.0), length=75 * 5)
    np.testing.assert_allclose(rates, [0.01] * 250 + [0.001] * 125, rtol=1e-6)


def test_selection_and_fusion():
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=9)
    candidates = model.candidates
    points = candidates.params["head"]["reciprocal"][0, :13]
    variance = np.linalg.eigvalsh(points @ points.T).var()
    assert candidates.variances["reciprocal"][0] == pytest.approx(variance, rel=1e-4)
    low_variance_indices = [set(np.argsort(values)[:6]) for values in candidates.variances.values()]
    assert set(np.flatnonzero(candidates.kept)) == low_variance_indices[0] & low_variance_indices[1]
    candidate_scores = model.candidate_scores(TEST)
    np.testing.assert_allclose(
        model.scores(TEST), candidate_scores[candidates.kept].mean(0), atol=1e-5
    )
    adapted = model.adapted_embeddings(TEST)
    np.testing.assert_allclose(candidate_scores[0], -adapted[0] @ points[:5].T, atol=1e-4)


def test_the_base_seed_picks_the_same_candidates():
    ensemble_model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=9)
    single_seed_model = rpl_jax.enroll(
        TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=1, base_seed=8
    )
    assert (
        compute_relative_error(
            single_seed_model.scores(TEST), ensemble_model.candidate_scores(TEST)[8]
        )
        < 1e-3
    )


def test_validation_metrics_are_returned_for_each_seed():
    model = rpl_jax.enroll(
        TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=2, validation=TEST, validate_every=40
    )
    histories = model.candidates.validations
    assert [len(history) for history in histories] == [3, 3]
    final_eer = rpl_jax.metrics.eer(
        model.candidate_scores(TEST)[1], model.enrolment.columns_of(TEST)
    )
    assert histories[1][-1].eer == pytest.approx(final_eer, abs=1e-3)


class Network(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        return linen.Dense(16)(linen.Dropout(0.1, deterministic=not train)(x))


def create_linen_adapter():
    return rpl_jax.LinenAdapter(module=Network())


def create_nnx_adapter():
    def build_module(dimension, rngs):
        return nnx.Sequential(nnx.Dropout(0.1, rngs=rngs), nnx.Linear(dimension, 16, rngs=rngs))

    return rpl_jax.NNXAdapter(build=build_module)


@pytest.mark.parametrize("create_adapter", [create_linen_adapter, create_nnx_adapter])
@pytest.mark.filterwarnings("ignore:.*too few or too alike")
def test_a_users_module_and_optimizer_train_save_and_load(tmp_path, create_adapter):
    recipe = Paper(adapter=create_adapter(), optimizer=optax.adam(1e-2), epochs=20, batch_size=26)
    model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=2)
    assert (model.candidates.losses[:, -5:].mean(1) < model.candidates.losses[:, 0] / 2).all()
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="your own code"):
        rpl_jax.load(tmp_path / "model")
    with pytest.raises(InputError, match="another recipe"):
        rpl_jax.load(tmp_path / "model", recipe=SMALL_RECIPE)
    loaded = rpl_jax.load(tmp_path / "model", recipe=recipe)
    assert (loaded.scores(TEST) == model.scores(TEST)).all()


class RandomlyNaNAdapter(rpl_jax.MLP):
    def init(self, key, dimension):
        is_nan = jax.random.bernoulli(key)
        return [
            jax.numpy.where(is_nan, np.nan, weights) for weights in super().init(key, dimension)
        ]


def test_diverged_candidates_are_reported_and_left_out():
    recipe = SMALL_RECIPE.replace(adapter=RandomlyNaNAdapter(widths=(16,)), batch_size=26)
    with pytest.warns(RplWarning, match="diverged"):
        model = rpl_jax.enroll(TARGETS, NEGATIVES, recipe=recipe, seeds=9)
    assert not (model.candidates.kept & model.candidates.diverged).any()
    assert np.isfinite(model.scores(TEST)).all()


def test_it_is_an_error_if_all_diverge():
    with pytest.raises(InputError, match="every candidate diverged"):
        rpl_jax.enroll(TARGETS, NEGATIVES, recipe=SMALL_RECIPE.replace(learning_rate=1e6), seeds=9)


def test_settings_are_typed_and_round_trip():
    recipe = Paper().replace(loss="am_softmax", loss__margin="0.3", decay_epochs=[1, 2], momentum=0)
    assert (recipe.loss.margin, recipe.decay_epochs) == (0.3, (1, 2))
    assert isinstance(recipe.momentum, float)
    assert Recipe.of(recipe.to_dict()) == recipe
    with pytest.raises(AttributeError):
        recipe.epochs = 3


@pytest.mark.parametrize(
    "settings",
    [
        {"epoch": 3},
        {"epochs": 0},
        {"epochs": 10**10},
        {"optimizer": "adam"},
        {"adapter": "linen"},
        {"self": 1},
        {"epochs": 1.5},
        {"loss": "x"},
        {"drop": 0.5},
        {"epochs.x": 1},
        {"learning_rate": "inf"},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Paper().replace(**settings)
