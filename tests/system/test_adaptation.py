"""Tests of `adapt`, and of the probability that `calibrate` fits, on the demo's real speakers."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import rpl_jax
from rpl_jax import Candidates, InputError, RplWarning, Table
from rpl_jax.cli.main import main
from rpl_jax.system.adaptation import Adapted, adapted_enrolment, attribution
from rpl_jax.system.diarization.clustering import Groups

pytestmark = pytest.mark.filterwarnings("ignore:.*impostors are counted as speakers")
SPLITS = rpl_jax.demo_splits()
TARGETS, NEGATIVES, TEST = SPLITS[1]
POOL = TEST[::2]
HELD_OUT = TEST[1::2]
UNLABELLED = Table(POOL.embeddings, ids=POOL.ids)


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(TARGETS, NEGATIVES, seeds=2)


@pytest.fixture(scope="module")
def adapted(model):
    return model.adapt(UNLABELLED)


def run_cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_adapt_attributes_only_target_clips_and_reduces_misses(model, adapted):
    attributed = adapted.adapted_clips
    true_speakers = dict(zip(POOL.ids, POOL.speakers, strict=True))
    assert [true_speakers[clip] for clip in attributed.ids] == attributed.speakers.tolist()
    assert len(attributed) > 0.8 * np.isin(POOL.speakers, model.speakers).sum()
    before, after = model.evaluate(HELD_OUT), adapted.evaluate(HELD_OUT)
    assert after.open_set_error < before.open_set_error / 2
    assert after.misses < before.misses / 2
    assert after.false_accepts <= before.false_accepts + 0.02
    assert adapted.enrolment is model.enrolment
    assert model.adapted_clips is None
    with pytest.warns(RplWarning, match=f"{len(attributed)} of the .* enrolment's own"):
        adapted.evaluate(POOL)


def test_labels_duplicates_and_repeated_adaptation_have_no_effect(model, adapted):
    mislabelled = POOL.replace(speakers=[model.speakers[0]] * len(POOL))
    readapted = model.adapt([mislabelled, mislabelled, TARGETS])
    np.testing.assert_allclose(readapted.scores(HELD_OUT), adapted.scores(HELD_OUT), atol=1e-5)
    for _ in range(3):
        readapted = readapted.adapt(UNLABELLED)
    assert np.abs(readapted.scores(HELD_OUT) - adapted.scores(HELD_OUT)).max() < 0.1
    assert readapted.evaluate(HELD_OUT).open_set_error < model.evaluate(HELD_OUT).open_set_error / 2


@pytest.mark.parametrize("split", SPLITS[:5], ids=range(5))
def test_impostor_clips_are_not_attributed(split):
    model = rpl_jax.enroll(split.targets, split.negatives, recipe="cosine")
    impostors = split.test[~np.isin(split.test.speakers, model.speakers)]
    nearest = impostors.speakers[model.scores(impostors).max(axis=1).argmax()]
    for clips in impostors, impostors[impostors.speakers == nearest], impostors[:1]:
        assert model.adapt(clips).adapted_clips is None


@pytest.mark.parametrize(("found_count", "expected_column"), [(2, -1), (3, 4)])
def test_a_borderline_cluster_is_attributed_only_if_most_targets_are_found(
    found_count, expected_column
):
    axes = np.eye(6)
    borderline_row = 0.575 * axes[4] + (1 - 0.575**2) ** 0.5 * axes[5]
    labels = np.arange(found_count + 1).repeat(3)
    rows = np.vstack([axes[:found_count], borderline_row])[labels]
    enrolled_speakers = Groups(axes[:5], np.full(5, 3), np.ones(5))
    score_margins = np.zeros((len(rows), 5))
    columns = attribution._attribute_clusters(rows, labels, enrolled_speakers, score_margins)
    assert columns.tolist() == np.repeat([*range(found_count), expected_column], 3).tolist()


def test_targets_are_found_in_a_condition_that_the_enrolment_lacks():
    direction = np.random.default_rng(0).normal(size=(1, 192))
    is_correct = []
    target_clip_count = 0
    for targets, negatives, test in SPLITS[:4]:
        pool = test[::2]
        shifted = pool.replace(embeddings=pool.embeddings + direction * pool.embeddings.std())
        attributed, _ = attribution.attribute_clips(rpl_jax.Enrolment(targets, negatives), shifted)
        true_speakers = dict(zip(pool.ids, pool.speakers, strict=True))
        is_correct += np.equal(
            [true_speakers[clip] for clip in attributed.ids], attributed.speakers
        ).tolist()
        target_clip_count += np.isin(pool.speakers, targets.speakers).sum()
    assert np.sum(is_correct) > 0.85 * target_clip_count
    assert np.mean(is_correct) > 0.9


@pytest.mark.parametrize(
    ("enrolled_hz", "attributed_hz", "expected_hz"),
    [
        (8000, [3400, 3400], [8000, 8000]),
        (3500, [3400, 3400], [3500, 3500]),
        (8000, [3400, 7000], [3400, 7000]),
    ],
)
def test_only_a_shared_telephone_channel_is_removed(model, enrolled_hz, attributed_hz, expected_hz):
    labelled = rpl_jax.Enrolment(TARGETS.replace(bandwidths=[enrolled_hz] * len(TARGETS)))
    attributed = POOL[:2].replace(speakers=model.speakers[:2], bandwidths=attributed_hz)
    enrolment = Adapted.from_attribution(labelled, attributed)
    assert enrolment.targets.bandwidths[-2:].tolist() == pytest.approx(expected_hz)
    assert enrolment.attributed.bandwidths.tolist() == attributed_hz


def test_target_only_adaptation_and_removal_preserve_rate_and_probability():
    rate_changes = []
    is_wrong = []
    for targets, negatives, test in SPLITS[:5]:
        pool, held_out = test[::2], test[1::2]
        model = rpl_jax.enroll(targets, negatives, seeds=1).calibrate(pool)
        adapted = model.adapt(pool[np.isin(pool.speakers, model.speakers)])
        updated = adapted.remove(negatives.speakers[0])
        rates = [system.evaluate(held_out).false_accepts for system in (model, adapted, updated)]
        rate_changes.append(np.subtract(rates[1:], rates[0]))
        decisions = zip(adapted.identify(held_out), held_out.speakers, strict=True)
        is_wrong += [
            decision.top[0][0] != name for decision, name in decisions if decision.probability > 0.9
        ]
    assert np.mean(rate_changes, axis=0).max() < 0.015
    assert len(is_wrong) > 100
    assert np.mean(is_wrong) < 0.05


def test_one_target_alone_leaves_the_model_unchanged(model):
    with pytest.warns(RplWarning, match="unchanged, because only one target was found"):
        assert model.adapt(POOL[POOL.speakers == model.speakers[0]]) is model


def test_errors_on_held_out_clips_leave_the_model_unchanged(model, monkeypatch):
    def add_condition(rows, columns, enrolled_means):
        return rows + 3 * POOL.embeddings.mean(axis=0)[None] / POOL.embeddings.std() / 192**0.5

    for module in adapted_enrolment, attribution:
        monkeypatch.setattr(module, "remove_condition", add_condition)
    with pytest.warns(RplWarning, match=r"unchanged, because .* rose from \d+ to \d+"):
        assert model.adapt(UNLABELLED) is model


def test_unadapted_restores_scores_and_threshold(model, adapted):
    restored = adapted.refit().unadapted()
    np.testing.assert_allclose(restored.scores(HELD_OUT), model.scores(HELD_OUT), atol=1e-6)
    assert restored.threshold == pytest.approx(model.threshold)
    assert restored.adapted_clips is None
    calibrated = model.calibrate(HELD_OUT)
    restored = calibrated.adapt(UNLABELLED).unadapted()
    assert restored.calibrated
    assert restored.threshold == pytest.approx(calibrated.threshold, abs=2e-3)


def test_removing_a_speaker_removes_their_attributed_clips(model, adapted, tmp_path):
    removed_speaker = model.speakers[0]
    adapted.remove(removed_speaker).save(tmp_path / "model")
    assert f'"{removed_speaker}' not in (tmp_path / "model/model.json").read_text("utf-8")
    loaded = rpl_jax.load(tmp_path / "model")
    assert set(loaded.adapted_clips.speakers) == set(model.speakers[1:])
    # Every fitted value is determined by the remaining speakers' clips.
    rebuilt = Adapted.from_attribution(
        model.enrolment.without([removed_speaker]), loaded.adapted_clips
    )
    expected = Candidates.fit(model.recipe, rebuilt, [0, 1]).scores(HELD_OUT)
    np.testing.assert_allclose(loaded.scores(HELD_OUT), expected, atol=1e-5)
    assert (
        loaded.evaluate(HELD_OUT[HELD_OUT.speakers != removed_speaker]).misses
        < model.evaluate(HELD_OUT).misses
    )


def test_adding_the_true_speaker_drops_misattributed_clips(adapted):
    name = adapted.speakers[0]
    speaker_clips = adapted.adapted_clips[adapted.adapted_clips.speakers == name]
    updated = adapted.add({"true name": speaker_clips[:8].embeddings}, audit=False)
    assert set(updated.adapted_clips.speakers) == set(adapted.speakers[1:])


def test_the_command_reports_saves_and_undoes(model, adapted, tmp_path):
    model_path = tmp_path / "model"
    pool_path = tmp_path / "pool.npz"
    model.save(model_path)
    rpl_jax.write_table(UNLABELLED, pool_path)
    first_clip = adapted.adapted_clips[0]
    assert first_clip.ids[0] in run_cli("adapt", model_path, pool_path, "-o", tmp_path / "new")
    assert rpl_jax.load(model_path).adapted_clips is None
    run_cli("adapt", model_path, pool_path)
    assert (
        json.loads(run_cli("info", model_path, "--json"))["adapted"][first_clip.speakers[0]][0]
        == first_clip.ids[0]
    )
    np.testing.assert_allclose(
        rpl_jax.load(model_path).refit().scores(HELD_OUT), adapted.scores(HELD_OUT), atol=1e-5
    )
    run_cli("adapt", model_path, "--undo")
    np.testing.assert_allclose(
        rpl_jax.load(model_path).scores(HELD_OUT), model.scores(HELD_OUT), atol=1e-5
    )


def test_embeddings_with_an_offset_are_refused():
    shifted = TARGETS.replace(embeddings=TARGETS.embeddings + 3, encoder=None)
    with pytest.raises(InputError, match="too close together"):
        rpl_jax.enroll(shifted, recipe="cosine").adapt(UNLABELLED.embeddings + 3)


def test_the_probability_is_calibrated_on_other_speakers():
    probabilities = []
    is_correct = []
    for targets, _, test in SPLITS:
        model = rpl_jax.enroll(targets, recipe="cosine")
        is_first_half = np.isin(
            test.speakers, [*model.speakers[::2], *np.unique(test.speakers)[::2]]
        )
        for is_calibration in is_first_half, ~is_first_half:
            if np.isin(test[is_calibration].speakers, model.speakers).sum() > 0:
                decisions = list(
                    model.calibrate(test[is_calibration]).identify(test[~is_calibration])
                )
                probabilities += [decision.probability for decision in decisions]
                pairs = zip(decisions, test[~is_calibration].speakers, strict=True)
                is_correct += [decision.top[0][0] == speaker for decision, speaker in pairs]
    bin_errors = np.bincount(
        (10 * np.array(probabilities)).astype(int), np.subtract(probabilities, is_correct)
    )
    assert np.abs(bin_errors).sum() / len(is_correct) < 0.03
    assert np.std(probabilities) > 0.3


def test_a_short_clip_has_less_influence_on_the_probability(model):
    random = np.random.default_rng(0)
    seconds = random.choice([0.5, 8], len(TEST))
    noise = random.normal(size=TEST.embeddings.shape) * TEST.embeddings.std() * 2
    rows = TEST.embeddings + noise * (seconds[:, None] < 1)
    calibrated = model.calibrate(TEST.replace(embeddings=rows, speech_seconds=seconds))
    borderline_embedding = TEST.embeddings[np.abs(model.scores(TEST).max(axis=1) - 0.3).argmin()]
    identical_clips = Table([borderline_embedding] * 4, speech_seconds=[0.5, np.nan, 8, 0])
    short, unknown, long, silent = calibrated.identify(identical_clips).probabilities
    assert short > unknown > long > silent == 0
    assert short > 3 * long


def test_the_probability_is_stored_printed_and_transferred(model, tmp_path):
    assert model.identify(HELD_OUT[:1])[0].probability is None
    assert model.calibrate(POOL[~np.isin(POOL.speakers, model.speakers)]).confidence is None
    with pytest.warns(RplWarning, match="a probability needs 10 new clips"):
        model.calibrate([TARGETS, POOL[np.unique(POOL.speakers, return_index=True)[1]]])
    calibrated = model.calibrate(POOL)
    calibrated.save(tmp_path / "model")
    test_path = tmp_path / "test.npz"
    rpl_jax.write_table(HELD_OUT, test_path)
    expected = calibrated.identify(HELD_OUT).probabilities
    records = json.loads(run_cli("identify", tmp_path / "model", test_path, "--json"))
    np.testing.assert_allclose([record["probability"] for record in records], expected, atol=1e-6)
    assert "probability" in run_cli("identify", tmp_path / "model", test_path)
    name = model.speakers[0]
    is_speaker = HELD_OUT.speakers == model.speakers[0]
    assert calibrated.verify(HELD_OUT[is_speaker][0], name)[0].probability == pytest.approx(
        expected[is_speaker][0]
    )
    assert calibrated.verify(HELD_OUT[is_speaker][0], model.speakers[1])[0].probability is None
    transferred = calibrated.remove(model.speakers[1]).identify(HELD_OUT[is_speaker]).probabilities
    assert np.abs(transferred - expected[is_speaker]).mean() < 0.05
    with pytest.warns(RplWarning, match="calibrate again"):
        assert calibrated.refit(recipe="cosine").confidence is None


@pytest.mark.filterwarnings("ignore:.*(left out clip|kept every clip|one person|is unchanged)")
def test_adapting_to_real_calls_reduces_the_error_and_keeps_the_rates(task_split):
    changes = []
    errors = []
    for split_index in range(10):
        targets, test, negatives = task_split("calls", split_index)
        model = rpl_jax.enroll(targets, negatives, seeds=3)
        before, after = (system.evaluate(test[1::2]) for system in (model, model.adapt(test[::2])))
        changes.append([after[name] - before[name] for name in ("misses", "false_accepts")])
        errors.append([before.open_set_error, after.open_set_error])
    error_before, error_after = np.mean(errors, axis=0)
    assert error_after < 0.8 * error_before
    miss_change, false_accept_change = np.mean(changes, axis=0)
    assert miss_change <= 0.03
    assert false_accept_change <= 0.01
