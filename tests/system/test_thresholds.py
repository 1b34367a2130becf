import math

import numpy as np
import pytest

import rpl_jax
from rpl_jax import InputError, RplWarning, Table
from rpl_jax.recipes import Paper
from rpl_jax.system.thresholds.estimate import estimate_enrolment_threshold
from rpl_jax.system.thresholds.impostors import Normal

DIMENSION = 100
RECIPES = pytest.mark.parametrize("recipe", ["cosine", "robust"])
CAMPPLUS = {"name": "campplus"}


def make_speakers(
    name_prefix, speaker_count, clips_per_speaker, *, offset=0.0, phone=False, encoder=CAMPPLUS
):
    """Return unrelated speakers. `offset` and `phone` each add a common offset to them."""
    random = np.random.default_rng(list(name_prefix.encode()))
    labels = np.repeat(np.arange(speaker_count), clips_per_speaker)
    rows = random.normal(size=(speaker_count, DIMENSION))[labels]
    rows += 0.7 * random.normal(size=rows.shape)
    rows[:, :2] += [[offset, 8 * phone]]
    bandwidths = np.full(len(rows), 3_900 if phone else 8_000)
    return Table(
        rows, [f"{name_prefix}{label}" for label in labels], bandwidths=bandwidths, encoder=encoder
    )


def measure_false_accept_rate(model, **options):
    # The name seeds the draw, on which the tests' bounds depend.
    impostors = make_speakers("stranger", 5000, 1, encoder=None, **options)
    return model.evaluate(impostors.replace(bandwidths=None)).false_accepts


@RECIPES
@pytest.mark.parametrize(("target_count", "rate", "expected"), [(5, 0.5, 0.32), (200, 0.5, 0.5)])
def test_false_accepts_follow_the_named_rate(recipe, target_count, rate, expected):
    enrolment = make_speakers("target", target_count, 4), make_speakers("negative", 40, 4)
    model = rpl_jax.enroll(*enrolment, recipe=recipe, seeds=3, false_accept_rate=rate)
    # These impostors have lighter tails than real ones, which only many targets can show.
    assert measure_false_accept_rate(model) == pytest.approx(expected, rel=0.15)


def test_a_thousand_separable_targets_have_few_misses():
    sizes = {"targets": 1000, "negatives": 2000, "unknowns": 500, "test_clips": 4}
    targets, negatives, test = rpl_jax.simulated_speakers(**sizes)
    metrics = rpl_jax.enroll(targets, negatives, seeds=1).evaluate(test)
    assert metrics.false_accepts < 0.025
    assert metrics.misses < 0.01


def test_the_rates_interval_narrows_with_the_enrolment_and_is_stored(tmp_path):
    models = [
        rpl_jax.enroll(make_speakers("target", count, 4), recipe="cosine") for count in (2, 200)
    ]
    (wide_low, wide_high), (low, high) = (model.false_accept_interval for model in models)
    assert wide_low < low < 0.01 < high < wide_high
    assert low / 2 < measure_false_accept_rate(models[1]) < high
    calibrated = models[0].calibrate(make_speakers("other", 2000, 1))
    assert calibrated.false_accept_interval == pytest.approx((0.0068, 0.0142), abs=1e-4)
    calibrated.save(tmp_path / "model")
    assert (
        rpl_jax.load(tmp_path / "model").false_accept_interval == calibrated.false_accept_interval
    )


@pytest.mark.filterwarnings("ignore:.*left out clip:rpl_jax.RplWarning")
@pytest.mark.parametrize("has_negatives", [False, True])
def test_real_calls_keep_the_rate_without_needless_misses(real_data, has_negatives):
    rates = []
    for targets, negatives, test in rpl_jax.as_splits(real_data / "tasks/calls.npz"):
        model = rpl_jax.enroll(targets, negatives if has_negatives else None, seeds=2)
        metrics = model.evaluate(test)
        rates.append([metrics.false_accepts, metrics.misses - (1 - metrics.dir_at_far)])
    false_accept_rate, excess_misses = np.mean(rates, axis=0)
    assert false_accept_rate < 0.025
    assert excess_misses < 0.1


def test_a_threshold_near_a_cosine_of_one_still_accepts_the_target():
    with pytest.warns(RplWarning, match="too few or too alike"):
        model = rpl_jax.enroll({"ann": [[1, 0.1], [1, 0]], "bo": [[0, 1]]}, recipe="cosine")
    assert model.identify([[2, 0.1], [-1, -1]]).names == ["ann", None]


@pytest.mark.filterwarnings("ignore::rpl_jax.RplWarning")
@pytest.mark.parametrize("angles", [[0, 1.5], [0, 0.1, 3], [0, 1, 2, 3, 4, 5]])
def test_a_two_dimensional_enrolment_accepts_its_targets(angles):
    targets = Table(np.column_stack([np.cos(angles), np.sin(angles)]), np.arange(len(angles)))
    model = rpl_jax.enroll(targets, recipe="cosine")
    assert model.identify(targets).names == list(model.speakers)
    impostors = Table(np.random.default_rng(0).normal(size=(2000, 2)), ["impostor"] * 2000)
    assert model.evaluate(impostors).false_accepts < 0.025


@pytest.mark.filterwarnings("ignore::rpl_jax.RplWarning")
@pytest.mark.parametrize("dimension", [2, 3, 8])
def test_an_unattainable_rate_keeps_the_threshold_within_the_score_range(dimension):
    targets = Table(np.random.default_rng(0).normal(size=(4, dimension)), np.arange(4))
    model = rpl_jax.enroll(targets, recipe="cosine", false_accept_rate=1e-12)
    assert 0.99 < model.threshold < 1
    assert model.identify(targets).names == list(model.speakers)


def test_a_trained_network_keeps_the_rate_without_negatives():
    targets = make_speakers("target", 5, 6)
    model = rpl_jax.enroll(targets, recipe="paper", seeds=1)
    assert measure_false_accept_rate(model) < 0.01


def test_the_threshold_is_on_the_score_scale_of_the_recipe():
    targets = make_speakers("target", 5, 7)
    enrolled = targets[np.arange(35) % 7 > 0]
    tested = targets[::7]
    model = rpl_jax.enroll(
        enrolled, make_speakers("negative", 20, 4), recipe=Paper(epochs=15), seeds=3
    )
    assert model.threshold > 1
    assert measure_false_accept_rate(model) < 0.02
    assert model.evaluate(tested).misses <= 0.2


def test_the_threshold_rises_as_the_rate_falls_and_as_targets_are_added():
    def estimate_thresholds(target_count):
        enrolment = make_speakers("target", target_count, 4), make_speakers("negative", 40, 4)
        candidates = rpl_jax.enroll(*enrolment, recipe="cosine").candidates
        rates = 1 - 1e-12, 0.5, 0.01, 1e-4
        return [estimate_enrolment_threshold(candidates, rate).threshold for rate in rates]

    thresholds = np.array([estimate_thresholds(target_count) for target_count in (10, 100, 1000)])
    assert (np.diff(thresholds, axis=0) > 0).all()
    assert (np.diff(thresholds, axis=1) > 0).all()


def test_the_posterior_weights_evidence_by_error_and_admits_a_contradiction():
    prior = Normal(0, 1)
    assert prior.compute_posterior(1, standard_error=1) == pytest.approx((0.5, 0.5**0.5))
    assert prior.compute_posterior(1, standard_error=0.01).mean == pytest.approx(1, abs=1e-3)
    assert prior.compute_posterior(100, standard_error=1).mean > 99


@pytest.mark.parametrize("target_count", [1, 2, 5])
def test_negatives_count_as_far_as_they_share_the_targets_condition(target_count):
    enrolled = make_speakers("target", target_count, 6, offset=5)
    alone, unrelated, near = (
        rpl_jax.enroll(enrolled, negative_clips, recipe="cosine").threshold
        for negative_clips in (
            None,
            make_speakers("negative", 40, 4),
            make_speakers("negative", 40, 4, offset=15),
        )
    )
    assert unrelated == pytest.approx(alone, abs=0.005)
    assert near > alone + 0.01


@RECIPES
@pytest.mark.parametrize(("target_count", "negative_count"), [(1, 0), (1, 40), (2, 0), (5, 0)])
def test_a_small_enrolment_keeps_the_rate(recipe, target_count, negative_count):
    clips = make_speakers("target", target_count, 2)
    negative_clips = make_speakers("negative", 40, 4) if negative_count else None
    model = rpl_jax.enroll(clips[::2], negative_clips, recipe=recipe, seeds=3)
    assert measure_false_accept_rate(model, offset=2) < 0.01
    assert model.evaluate(clips[1::2]).misses == 0


def test_three_targets_with_equal_cosines_do_not_lower_the_threshold():
    model = rpl_jax.enroll(Table(np.eye(3, DIMENSION) + 0.02, ["a", "b", "c"]), recipe="cosine")
    assert measure_false_accept_rate(model) < 0.01


@RECIPES
@pytest.mark.parametrize("target_count", [2, 5])
def test_an_alias_and_a_mislabelled_clip_barely_change_the_threshold(recipe, target_count):
    clips = make_speakers("target", target_count, 10)
    enrolled = clips[::2]
    mislabelled = [enrolled, {"again": clips[1:10:2]}, {"target0": clips[11]}]
    clean_model = rpl_jax.enroll(enrolled, recipe=recipe, seeds=1, audit=False)
    mislabelled_model = rpl_jax.enroll(mislabelled, recipe=recipe, seeds=1, audit=False)
    assert mislabelled_model.threshold == pytest.approx(clean_model.threshold, abs=0.06)


@pytest.mark.filterwarnings("ignore:.*telephone-band")
@RECIPES
@pytest.mark.parametrize(("wideband_count", "telephone_count"), [(4, 1), (3, 2), (0, 1), (0, 5)])
def test_a_target_enrolled_by_telephone_gets_a_channel_margin(
    recipe, wideband_count, telephone_count
):
    callers = make_speakers("caller", telephone_count, 40, phone=True)
    enrolled = [callers[::8]]
    if wideband_count:
        enrolled.append(make_speakers("target", wideband_count, 5))
    model = rpl_jax.enroll(enrolled, make_speakers("negative", 40, 4), recipe=recipe, seeds=3)
    assert measure_false_accept_rate(model, phone=True) < 0.02
    assert model.evaluate(callers[1::2]).misses < 0.3
    assert not model.findings
    raised_speakers = [
        name for name, threshold in model.thresholds.items() if threshold > model.threshold + 0.1
    ]
    assert raised_speakers == (sorted(set(callers.speakers)) if wideband_count else [])


def test_margins_are_stored_and_apply_to_a_custom_threshold(tmp_path):
    model = rpl_jax.enroll(
        [make_speakers("a", 1, 5, phone=True), make_speakers("b", 4, 5)], recipe="cosine"
    )
    model.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    impostors = make_speakers("c", 500, 1, phone=True)
    assert loaded.thresholds == model.thresholds
    assert (loaded.scores(impostors)[:, 0] > model.threshold).mean() > 0.2
    assert loaded.identify(impostors, threshold=model.threshold).names.count("a0") < 5


@RECIPES
@pytest.mark.parametrize("offset", [12, 36])
@pytest.mark.parametrize(("target_count", "negative_count"), [(1, 40), (2, 40), (3, 0), (5, 0)])
def test_an_offset_that_the_enrolment_shows_keeps_the_rate(
    recipe, offset, target_count, negative_count
):
    clips = make_speakers("target", target_count, 30, offset=offset, encoder=None)
    negative_clips = (
        make_speakers("negative", 40, 4, offset=offset, encoder=None) if negative_count else None
    )
    model = rpl_jax.enroll(clips[::6], negative_clips, recipe=recipe, seeds=3)
    assert measure_false_accept_rate(model, offset=offset) < 0.02
    assert model.evaluate(clips[1::2]).misses < 0.1


def test_one_speaker_of_an_unknown_encoder_allows_for_an_offset():
    with pytest.warns(RplWarning, match="one voice cannot show.*enrol with negatives"):
        model = rpl_jax.enroll(make_speakers("target", 1, 6, offset=12, encoder=None), seeds=1)
    assert math.isfinite(model.threshold)
    assert measure_false_accept_rate(model, offset=12) < 0.02


@pytest.mark.parametrize(
    "enrolled",
    [
        make_speakers("target", 1, 6, offset=36, encoder=None),
        Table(np.abs(make_speakers("target", 1, 1).embeddings), ["target0"]),
        make_speakers("target", 2, 6, encoder={"name": "logmel"}),
    ],
)
def test_the_threshold_is_infinite_if_no_prior_fits(enrolled, tmp_path):
    with pytest.warns(RplWarning, match="nothing shows how impostors score.*enrol with negatives"):
        rpl_jax.enroll(enrolled, seeds=1).save(tmp_path / "model")
    model = rpl_jax.load(tmp_path / "model")
    assert "Infinity" not in (tmp_path / "model/model.json").read_text()
    with pytest.warns(RplWarning, match="or calibrate"):
        assert set(model.identify(enrolled).reasons) == {"no threshold"}
    assert None not in model.identify(enrolled, threshold=0.5).names
    with pytest.raises(InputError, match="one impostor cannot set a threshold"):
        model.calibrate(make_speakers("other", 1, 50, encoder=None))
    calibrated = model.calibrate(make_speakers("other", 500, 1, offset=36, encoder=None))
    assert 0.002 < measure_false_accept_rate(calibrated, offset=36) < 0.02


@pytest.mark.filterwarnings(
    "ignore:.*(sound like one person|enrol with negatives):rpl_jax.RplWarning"
)
def test_two_names_for_one_recording_and_one_dimension_give_no_nan():
    for rows in [[1.0, 2], [1, 2]], [[1.0], [-1]]:
        assert rpl_jax.enroll(Table(rows, ["a", "b"]), seeds=1).threshold > 0


def test_a_threshold_that_rejects_the_enrolment_itself_is_reported():
    similar_rows = 1 + np.random.default_rng(0).normal(size=(60, 32)) / 10
    with pytest.warns(RplWarning, match="too alike"):
        rpl_jax.enroll(Table(similar_rows, np.arange(60) % 6), recipe="cosine")


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(make_speakers("target", 5, 6), seeds=3)


@pytest.mark.parametrize("impostor_count", [1, 3])
def test_many_clips_of_few_impostors_never_lower_the_threshold(model, impostor_count):
    with pytest.warns(RplWarning, match=f"needs 99 where there are {impostor_count};"):
        calibrated = model.calibrate(make_speakers("other", impostor_count, 300 // impostor_count))
    assert calibrated.threshold == model.threshold


@pytest.mark.filterwarnings("ignore:.*are counted as speakers")
def test_few_impostors_can_raise_the_threshold_and_more_lower_it_further(model):
    near = Table(
        model.enrolment.targets.embeddings[:6] + 1.5 * make_speakers("other", 1, 6).embeddings,
        [0] * 6,
    )
    assert model.evaluate(near).false_accepts > 0.5
    assert model.calibrate(near).evaluate(near).false_accepts == 0
    strict_model = model.replace(threshold=0.9)
    impostors = make_speakers("other", 400, 20)
    limits = [strict_model.calibrate(impostors[: 20 * count]).threshold for count in (4, 12, 400)]
    assert 0.9 > limits[0] > limits[1] > limits[2]


def test_a_target_under_another_name_is_not_an_impostor(model):
    target_rows = model.enrolment.targets.embeddings[:6]
    impostors = make_speakers("other", 50, 4)
    with pytest.warns(RplWarning, match="are counted as speakers"):
        clean_model = model.calibrate(impostors)
    with pytest.warns(RplWarning) as caught:
        assert (
            model.calibrate([impostors, {"taregt0": target_rows}]).threshold
            == clean_model.threshold
        )
    assert "'taregt0', who sounds like the target 'target0'" in str(caught[0].message)


def test_each_impostor_has_equal_weight_regardless_of_clip_count(model):
    impostors = make_speakers("other", 200, 1)
    balanced_threshold = model.calibrate(impostors).threshold
    unbalanced_threshold = model.calibrate([impostors, impostors[[0] * 2000]]).threshold
    assert unbalanced_threshold == pytest.approx(balanced_threshold, abs=0.005)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", ["robust", Paper(epochs=15)], ids=["robust", "paper"])
def test_a_calibration_survives_add_and_remove(recipe, tmp_path):
    enrolled = make_speakers("target", 6, 6, offset=4)
    model = rpl_jax.enroll(enrolled[6:], make_speakers("negative", 20, 4), recipe=recipe, seeds=3)
    # These impostors score far above what the enrolment suggests.
    model.calibrate(make_speakers("other", 2000, 1, offset=8), false_accept_rate=0.1).save(
        tmp_path / "model"
    )
    calibrated = rpl_jax.load(tmp_path / "model")
    assert measure_false_accept_rate(model.refit(false_accept_rate=0.1), offset=8) > 0.2
    for changed in calibrated.add(enrolled[:6]), calibrated.remove("target1"), calibrated.refit():
        assert changed.calibrated
        assert 0.02 < measure_false_accept_rate(changed, offset=8) < 0.16
    assert calibrated.refit().threshold == pytest.approx(calibrated.threshold, abs=1e-5)
