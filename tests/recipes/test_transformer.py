"""Tests of the Transformer recipes and of the experiment that compares their encoders."""

import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import standins
from click.testing import CliRunner
from voices import save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import Enrolment, InputError, Table
from rpl_jax.cli.main import main
from rpl_jax.nn.frame_network import FrameNetwork
from rpl_jax.recipes import Transformer, TransformerPaper

SETTINGS = {"width": 16, "hidden": 16, "steps": 60, "learning_rate": 0.02}
SMALL_RECIPE = Transformer(**SETTINGS)
SEGMENT_FRAMES = SMALL_RECIPE.stride * SMALL_RECIPE.max_segment_tokens
EXPERIMENT_PATH = Path(__file__).parents[2] / "experiments/front_ends.py"
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def create_frames(speaker, clip_index, length=None):
    """Return two layers of frames, of which the first is large and independent of the speaker."""
    random = np.random.default_rng([speaker, clip_index])
    frames = random.normal(size=(length or random.integers(20, 120), 2, 24)) * [[20], [1]]
    frames[:, 1] += np.random.default_rng(speaker).normal(size=24)
    return frames.astype(np.float32)


def create_table(speakers, clip_indices):
    clips = {
        f"s{speaker:02}": [create_frames(speaker, clip_index) for clip_index in clip_indices]
        for speaker in speakers
    }
    return rpl_jax.as_table(clips, frames=True)


TARGETS, TEST = create_table(range(6), range(3)), create_table(range(6), range(3, 8))


@pytest.fixture(scope="module")
def model():
    return rpl_jax.enroll(TARGETS, recipe=SMALL_RECIPE, seeds=2)


def run_command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_softmax_names_the_speakers_and_is_closed_set(model):
    assert model.evaluate(TEST).accuracy == 1
    assert model.threshold is None
    assert None not in model.identify(create_table([50], range(3))).names
    with pytest.raises(InputError, match="closed-set"):
        model.verify(TEST, "s00")


def test_the_draws_of_a_seed_are_independent_of_the_other_seeds(model):
    losses = model.candidates.losses
    assert not np.allclose(losses[0], losses[1], rtol=0.01)
    np.testing.assert_allclose(model.refit(seeds=[1, 7]).candidates.losses[0], losses[1], 1e-3)


def test_dropout_follows_its_key():
    network = FrameNetwork(width=8, depth=1, heads=2, hidden=8, dropout=0.5)

    @jax.jit
    def compute_outputs(keys):
        params = network.init(keys[0], 8)
        x = jax.random.normal(keys[0], (1, 4, 8))
        return jax.vmap(lambda key: network(params, x, np.ones((1, 4), bool), key))(keys)

    output, same_key_output, other_key_output = compute_outputs(
        jax.vmap(jax.random.key)(np.array([0, 0, 1]))
    )
    np.testing.assert_allclose(output, same_key_output, atol=1e-6)
    assert np.abs(output - other_key_output).max() > 0.01


def test_padding_changes_no_logit(model):
    fitted = model.candidates
    params = jax.tree.map(lambda leaf: leaf[0], fitted.params)
    tokens, mask = SMALL_RECIPE.features(fitted.shared, TEST[:1])
    length = mask.sum()

    @jax.jit
    def compute_logits(*x):
        return SMALL_RECIPE.adapt(fitted.shared, params, x) @ params["head"]["weights"].T

    expected = compute_logits(tokens[:, :length], mask[:, :length])
    assert length < SMALL_RECIPE.max_segment_tokens / 2
    assert np.abs(expected).max() > 1
    for fill_value in 0, 1e6, np.nan:
        padded = compute_logits(np.where(mask[..., None], tokens, np.float32(fill_value)), mask)
        np.testing.assert_allclose(padded, expected, rtol=0, atol=1e-5)


def test_a_score_does_not_depend_on_the_other_clips(model):
    clips = [
        create_frames(0, 9, 2),
        create_frames(1, 9, 3 * SEGMENT_FRAMES + 5),
        create_frames(2, 9, 40),
    ]
    separate_scores = np.concatenate([model.scores([frames]) for frames in clips])
    np.testing.assert_allclose(model.scores(clips), separate_scores, atol=1e-5)
    np.testing.assert_allclose(
        model.candidate_scores(clips).mean(axis=0), separate_scores, atol=1e-5
    )
    assert model.adapted_embeddings(clips).shape == (2, 3, SMALL_RECIPE.width)


def test_a_long_clip_gets_the_mean_score_of_all_its_segments(model):
    segments = [create_frames(speaker, 9, SEGMENT_FRAMES) for speaker in (0, 0, 0, 1)]
    long_clip_scores = model.scores([np.concatenate(segments)])
    np.testing.assert_allclose(long_clip_scores[0], model.scores(segments).mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("length", [1, 30, 3 * SEGMENT_FRAMES])
def test_one_clip_per_speaker_of_any_length(length):
    clips = {speaker: [create_frames(speaker, 0, length)] for speaker in range(3)}
    assert rpl_jax.enroll(clips, recipe=SMALL_RECIPE, seeds=2).identify(clips).names == [
        "0",
        "1",
        "2",
    ]


def test_scale_offset_and_dead_channels_do_not_matter():
    def distort_frames(clips):
        gains = np.float32([0, *[1e4] * 11, *[1] * 12])
        return clips.replace(frames=[frames * gains + 100 for frames in clips.frames])

    fitted = rpl_jax.enroll(distort_frames(TARGETS), recipe=SMALL_RECIPE, seeds=2)
    assert fitted.evaluate(distort_frames(TEST)).accuracy == 1


def test_a_saved_model_scores_the_same_and_can_be_updated(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.scores(TEST), model.scores(TEST))
    np.testing.assert_allclose(loaded.refit().scores(TEST), model.scores(TEST), atol=0.02)
    assert loaded.enrolment.targets.frames[0].itemsize == 2
    updated = loaded.remove("s00").add(create_table([9], range(3)))
    assert updated.evaluate(create_table([1, 9], [4, 5])).accuracy == 1
    assert "s00" not in updated.speakers


def test_as_published_every_layer_is_learned_and_the_model_is_kept(tmp_path, monkeypatch):
    targets, test = (
        clips.replace(frames=[frames[:, 1:] for frames in clips.frames])
        for clips in (TARGETS, TEST)
    )
    fitted = rpl_jax.enroll(targets, recipe=TransformerPaper(**SETTINGS), seeds=2)
    assert fitted.evaluate(test).accuracy == 1
    assert fitted.threshold is None
    shifted_enrolment = Enrolment(targets.replace(frames=[x + 1 for x in targets.frames]))
    np.testing.assert_equal(fitted.recipe.prepare(shifted_enrolment), fitted.candidates.shared)
    untrained = fitted.refit(recipe=fitted.recipe.replace(learning_rate=0)).candidates.params
    weight_change = untrained["network"]["project"] - fitted.candidates.params["network"]["project"]
    assert weight_change.shape == (2, 24, 16)
    assert np.abs(weight_change).mean() > 0.03
    fitted.save(tmp_path / "model")
    loaded = rpl_jax.load(tmp_path / "model")
    scores = fitted.scores(test)
    np.testing.assert_allclose(loaded.scorer()(test.frames[0]), scores[0], atol=1e-5)
    monkeypatch.setattr("rpl_jax.system.fitting.candidates.BLOCK_FRAME_CLIPS", 7)
    np.testing.assert_allclose(loaded.scores(test), scores, atol=1e-5)
    np.testing.assert_allclose(loaded.candidate_scores(test).mean(axis=0), scores, atol=1e-5)
    with pytest.raises(InputError, match="2 layers × 24, but the model's have 1 × 24"):
        loaded.scores(TEST)


def test_the_reciprocal_point_loss_selects_and_rejects():
    recipe = SMALL_RECIPE.replace(loss="speaker_rpl_v2", noise=0.5, steps=200)
    negatives = create_table(range(10, 34), [0])
    impostors = create_table(range(40, 90), [0, 1])
    fitted = rpl_jax.enroll(TARGETS, negatives, recipe=recipe, seeds=6)
    assert set(fitted.candidates.variances) == {"central", "reciprocal"}
    assert 2 <= fitted.candidates.kept.sum() <= 4
    metrics = fitted.evaluate([TEST, impostors])
    assert metrics.oscr > 0.97
    assert metrics.false_accepts <= 0.03
    assert metrics.misses < 0.5
    with pytest.raises(InputError, match="at least 3 speakers"):
        rpl_jax.Model.from_candidates(
            fitted.candidates.replace(enrolment=rpl_jax.Enrolment(TARGETS[:6]))
        )


@pytest.mark.filterwarnings("ignore:.*speakers are too few:rpl_jax.RplWarning")
def test_input_without_the_right_frames_is_refused(model, tmp_path):
    frameless = Table(TARGETS.embeddings, TARGETS.speakers, source="bare.npz")
    for attempt in (
        lambda: rpl_jax.enroll(frameless, recipe=SMALL_RECIPE),
        lambda: rpl_jax.enroll(frameless, recipe="cosine").refit(recipe=SMALL_RECIPE),
        lambda: model.scores(frameless),
    ):
        with pytest.raises(InputError, match=r"bare\.npz: has no frames.*rpl embed --frames"):
            attempt()
    with pytest.raises(InputError, match="1 layers × 24, but the model's have 2 × 24"):
        model.scores([create_frames(0, 0)[:, :1]])
    with pytest.raises(InputError, match="heads=3 must divide width=16"):
        model.refit(recipe=SMALL_RECIPE.replace(heads=3))
    campplus = {
        "encoder": "campplus",
        "weights": standins.write_speaker_checkpoint(tmp_path, "campplus"),
    }
    with pytest.raises(InputError, match=r"has no frames.*mockingjay, logmel"):
        rpl_jax.enroll(write_speaker_directory(tmp_path / "clips"), recipe=SMALL_RECIPE, **campplus)


@pytest.mark.parametrize("encoder", ["microsoft/wavlm-base-plus", "mockingjay"])
@pytest.mark.filterwarnings("ignore:.*clips are the enrolment's own:rpl_jax.RplWarning")
def test_audio_through_the_commands(encoder, tmp_path):
    audio_directory = write_speaker_directory(tmp_path / "clips", takes=4)
    path = tmp_path / "model"
    if encoder == "mockingjay":
        flags = ["--encoder", encoder, "--weights", standins.write_mockingjay_checkpoint(tmp_path)]
    else:  # The default encoder.
        flags = ["--weights", standins.write_wav2vec2_checkpoint(tmp_path / "wavlm", "wavlm")]
    flags += [f"--set={field}={value}" for field, value in SETTINGS.items()]
    output = run_command(
        "enroll", audio_directory, "-o", path, "--recipe", "transformer", "--seeds", 2, *flags
    )
    assert "closed-set" in output
    loaded = rpl_jax.load(path)
    assert loaded.enrolment.targets.encoder["name"] == encoder
    assert loaded.evaluate(audio_directory).accuracy == 1
    assert "bo" in run_command(
        "identify", path, save_audio(tmp_path / "new.wav", synthesize_voice(1, 9))
    )
    assert "100.0" in run_command("evaluate", path, audio_directory)


def test_the_experiment_reports_an_encoder_that_it_cannot_load(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)  # The base installation lacks it.
    audio_directory = str(write_speaker_directory(tmp_path / "clips"))
    original_enroll = rpl_jax.enroll

    def enroll_with_small_recipe(targets, **options):
        return original_enroll(targets, **options | {"recipe": SMALL_RECIPE})

    monkeypatch.setattr(rpl_jax, "enroll", enroll_with_small_recipe)
    command = runpy.run_path(EXPERIMENT_PATH)["main"]
    (tmp_path / "empty").mkdir()
    flags = ["--encoder", tmp_path / "empty", "--encoder=logmel", "--shots=1", "--seeds=2"]
    lines = (
        CliRunner()
        .invoke(command, [audio_directory, audio_directory, *map(str, flags)])
        .stdout.splitlines()
    )
    assert lines[2].split()[:6] == ["logmel", "1", "100.0", "±", "0.0", "100.0"]
    assert "empty: not run" in lines[3]


def test_the_experiments_probe_matches_scikit_learn():
    from sklearn import linear_model, pipeline, preprocessing

    probe = runpy.run_path(EXPERIMENT_PATH)["run_linear_probe"]
    rows = np.random.default_rng(0).normal(3, 2, (300, 9))
    labels = np.arange(30) % 4
    reference = pipeline.make_pipeline(
        preprocessing.StandardScaler(), linear_model.LogisticRegression(tol=1e-8)
    )
    expected = reference.fit(rows[:30], labels).predict(rows)
    assert np.mean(probe(rows[:30], labels, rows) == expected) > 0.99


def test_importing_the_recipes_leaves_flax_out():
    code = "import sys, rpl_jax.recipes; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_wav2vec2_names_most_clips_and_beats_log_mel(real_data):
    try:
        rpl_jax.load_encoder(WAV2VEC2)
    except InputError as error:
        pytest.skip(str(error))
    targets, test = (rpl_jax.as_clips(real_data / "audio" / name) for name in ("enroll", "test"))
    # The encoder dominates the time, so this uses half of the test clips. With fewer than these
    # 150, the sampling error exceeds the margins below.
    test = test[np.isin(test.speakers, targets.speakers)][1::2]
    accuracy = {}
    for encoder in WAV2VEC2, "logmel":
        target_table, test_table = (
            rpl_jax.embed(clips, encoder=encoder, frames=True, cache=False)
            for clips in (targets, test)
        )
        for recipe, seed_count in ("transformer", 3), ("transformer_paper", 1):
            model = rpl_jax.enroll(target_table, recipe=recipe, seeds=seed_count)
            accuracy[recipe, encoder] = model.evaluate(test_table).accuracy
    assert accuracy["transformer", WAV2VEC2] >= 0.88
    for recipe in "transformer", "transformer_paper":
        assert accuracy[recipe, WAV2VEC2] > accuracy[recipe, "logmel"] + 0.1
