"""Every argument either has an effect or raises an error."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import standins
from click.testing import CliRunner
from voices import RATE, save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import MLP, InputError, Placement, as_table, embed, enroll, load_encoder
from rpl_jax.cli.main import main
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper, Transformer

# The tiny recipe and enrolments cannot separate speakers, which no test here needs.
pytestmark = pytest.mark.filterwarnings("ignore:.*too few or too alike:rpl_jax.RplWarning")
TABLES = rpl_jax.simulated_speakers(negatives=4, dimension=12, test_clips=4)
TARGETS, NEGATIVES, TEST = TABLES
SMALL_RECIPE = Paper(adapter=MLP(widths=(8,)), epochs=2, batch_size=30)
TARGETS_WITH_ENCODER = TARGETS.replace(
    encoder={"name": "campplus", "sha256": "0" * 64, "prepare": True}
)
STEREO = np.stack([synthesize_voice(0), synthesize_voice(1)], axis=1)


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def count_training_programs(function):
    with rpl_jax.record_programs() as programs:
        result = function()
    return result, sum(program.name == "train_seed_batch" for program in programs)


@pytest.mark.filterwarnings("ignore:.*nothing shows how impostors score:rpl_jax.RplWarning")
def test_layers_are_selected_from_a_table_of_frames():
    clips = write_speaker_directory(Path("clips"))
    options = {
        "encoder": standins.write_wav2vec2_checkpoint("model", num_hidden_layers=4),
        "frames": True,
    }
    rpl_jax.write_table(embed(clips, layers=[1, 3, 4], **options), "frames.npz")
    selected = as_table("frames.npz", layers=[4, 1])
    expected = embed(clips, layers=[4, 1], **options)
    np.testing.assert_allclose(selected.embeddings, expected.embeddings, atol=1e-5)
    np.testing.assert_allclose(selected.frames[1], expected.frames[1], atol=1e-5)
    assert selected.encoder == expected.encoder
    model = enroll("frames.npz", recipe="cosine", layers=[4, 1])
    np.testing.assert_allclose(model.scores(clips), model.scores(expected), atol=1e-5)
    assert as_table(embed(clips, **options), layers=[1]).encoder.layers == (1,)
    with pytest.raises(InputError, match=r"holds layers \[1, 3, 4\], not \[99\]"):
        as_table("frames.npz", layers=[99])


@pytest.mark.parametrize(
    ("table", "options"),
    [
        *((table, {"layers": [1]}) for table in (TARGETS, TARGETS_WITH_ENCODER)),
        *((table, {"prepare": False}) for table in (TARGETS, TARGETS_WITH_ENCODER)),
        *((table, {"encoder": Path("logmel")}) for table in (TARGETS, TARGETS_WITH_ENCODER)),
        *((table, {"weights": __file__}) for table in (TARGETS, TARGETS_WITH_ENCODER)),
        (TARGETS_WITH_ENCODER, {"channel": "left"}),
        (TARGETS_WITH_ENCODER, {"sample_rate": 16_000}),
        (TARGETS_WITH_ENCODER, {"precision": "bfloat16"}),
        (TARGETS_WITH_ENCODER, {"placement": Placement(width=2)}),
        (TARGETS_WITH_ENCODER, {"target_count": 2}),
        (TARGETS_WITH_ENCODER, {"part": "test"}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_option_without_effect_on_a_table_is_rejected(table, options):
    with pytest.raises(InputError, match=f"{next(iter(options))}|made by campplus"):
        as_table(table, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda **options: enroll(TARGETS, NEGATIVES, **options),
        lambda **options: enroll(TARGETS, recipe="cosine").identify(TEST, **options),
        lambda **options: enroll(TARGETS, recipe="cosine").add(TEST, **options),
        lambda **options: enroll(TARGETS, recipe="cosine").adapt(TEST, **options),
        lambda **options: rpl_jax.as_splits("demo", **options),
        lambda **options: rpl_jax.read_corpus("demo", **options),
        lambda **options: rpl_jax.benchmark("cosine", TARGETS, **options),
        lambda **options: rpl_jax.benchmark("cosine", **options),
    ],
)
def test_every_entry_point_rejects_a_channel_for_embeddings(call):
    with pytest.raises(InputError, match=r"channel.* has no effect"):
        call(channel="left")


def test_an_option_with_an_effect_on_one_input_is_accepted():
    options = {"encoder": "logmel", "recipe": "cosine", "sample_rate": RATE, "channel": "right"}
    negatives = rpl_jax.Table(np.eye(2, 160), speakers=["x", "y"])
    model = enroll({"ann": STEREO}, negatives, **options)
    expected = embed(synthesize_voice(1), encoder="logmel", sample_rate=RATE)
    np.testing.assert_allclose(model.enrolment.targets.embeddings, expected.embeddings, atol=1e-4)
    assert (
        as_table(
            TARGETS_WITH_ENCODER, encoder="campplus", prepare=True, precision="float32"
        ).dimension
        == 12
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: embed(
                save_audio(Path("a.wav"), synthesize_voice()), encoder="logmel", sample_rate=8000
            ),
            "8000",
        ),
        (
            lambda: embed((synthesize_voice(), RATE), encoder=load_encoder("logmel"), layers=[0]),
            "layers",
        ),
        (lambda: load_encoder(load_encoder("logmel"), layers=[0]), "layers"),
        (lambda: load_encoder("logmel", revision="main"), "revision"),
        (lambda: load_encoder("logmel+logmel", sha256="0"), "sha256"),
        (lambda: enroll(TARGETS, validate_every=5), "validate_every=5"),
        (lambda: enroll(TARGETS, recipe=Paper(loss="softmax", anchors=3)), "anchors=3"),
        (lambda: enroll(TARGETS, recipe=Paper(check_every=3)), "check_every=3"),
        (lambda: enroll(TARGETS, recipe=Transformer(), false_accept_rate=0.2), "rate=0.2"),
        (lambda: enroll(TARGETS, base_seed=0.5), "0.5"),
        (
            lambda: rpl_jax.sweep([TABLES], Paper(optimizer=optax.adam(0.1), momentum=0.5)),
            "momentum=0.5",
        ),
        (
            lambda: enroll(TARGETS, recipe="cosine").refit(recipe=Paper(loss="softmax", drop=0.1)),
            "drop=0.1",
        ),
        (lambda: rpl_jax.score_trials(TEST, "trials.txt", cohort=NEGATIVES), "cohort"),
        (lambda: rpl_jax.prepare_task("corpus", "output", encoder="logmel"), "encoder"),
    ],
)
def test_an_argument_without_effect_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"enroll t.npz -o new --seeds {10**20}", f"not {10**20}"),
        (f"bench --seeds {10**20}", f"not {10**20}"),
        ("identify model t.npz --precision bfloat16", "precision='bfloat16' has no effect"),
        ("adapt model --undo --skip-bad", "--skip-bad has no effect"),
        ("compare t.npz --set anchors=1 --vary anchors=2,3", "--set anchors has no effect"),
        ("synthesize piper -o voices --channel left", "--channel has no effect"),
        ("synthesize piper -o voices --no-prepare", "prepare has no effect"),
    ],
)
def test_a_flag_without_effect_is_named(command, message):
    rpl_jax.write_table(TARGETS, "t.npz")
    enroll(TARGETS, recipe="cosine").save("model")
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code in (1, 2)
    assert message in result.output


def test_a_refit_keeps_or_changes_the_precision():
    enroll(TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=2, precision="bfloat16").save("model")
    model = rpl_jax.load("model")
    unchanged_model, program_count = count_training_programs(model.refit)
    assert (unchanged_model.candidates.precision, program_count) == ("bfloat16", 0)
    assert model.remove(model.speakers[0]).candidates.precision == "bfloat16"
    float32_model, program_count = count_training_programs(lambda: model.refit(precision="float32"))
    assert (float32_model.candidates.precision, program_count) == ("float32", 1)
    expected = enroll(TARGETS, NEGATIVES, recipe=SMALL_RECIPE, seeds=2)
    np.testing.assert_array_equal(float32_model.scores(TEST), expected.scores(TEST))


def test_a_refit_stays_on_the_models_devices():
    placement = Placement(devices=jax.devices()[-1:])
    model = enroll(TARGETS, recipe=SMALL_RECIPE, seeds=1, placement=placement)
    for refitted in model.refit(seeds=2), model.remove(model.speakers[0]), model.add(NEGATIVES):
        assert refitted.candidates.devices == (jax.devices()[-1],)


def test_a_refit_trains_again_if_the_users_code_has_changed():
    factors = [1.0]

    class Scaled(Softmax):
        def __call__(self, *arguments):
            return factors[0] * super().__call__(*arguments)

    model = enroll(TARGETS, recipe=SMALL_RECIPE.replace(loss=Scaled()), seeds=1)
    assert count_training_programs(model.refit)[1] == 0
    factors[0] = 2.0
    assert model.refit().candidates.losses[0, 0] == pytest.approx(2 * model.candidates.losses[0, 0])


def test_a_table_records_its_precision():
    audio = synthesize_voice(), RATE
    tables = [
        embed(audio, encoder="logmel", precision=precision) for precision in ("float32", "tf32")
    ]
    rpl_jax.write_table(rpl_jax.concatenate(tables), "table.npz")
    assert (tables[0].encoder.precision, as_table("table.npz").encoder.precision) == (None, "tf32")
    with pytest.raises(InputError, match="precision='float32'"):
        as_table("table.npz", precision="float32")


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
@pytest.mark.parametrize(
    "write",
    [
        lambda url: rpl_jax.sweep([TABLES], folder=url),
        lambda url: enroll(TARGETS, folder=url),
        lambda url: enroll(TARGETS, recipe="cosine").save(url),
        lambda url: rpl_jax.write_table(TARGETS, f"{url}.npz"),
        lambda url: rpl_jax.write_clips(rpl_jax.as_clips((synthesize_voice(), RATE)), url),
    ],
)
def test_a_url_is_rejected_and_nothing_is_written(write, url):
    with pytest.raises(InputError, match="is a URL"):
        write(url)
    assert not list(Path().iterdir())


@pytest.mark.filterwarnings("ignore:.*nothing shows how impostors score:rpl_jax.RplWarning")
def test_an_output_never_replaces_an_input():
    model = enroll(write_speaker_directory(Path("clips")), encoder="logmel", recipe="cosine")
    recording = save_audio(Path("x.wav"), synthesize_voice(seconds=3))
    table = Path("table.npz")
    Path("link.rttm").symlink_to(recording)
    np.savez(table, embeddings=model.enrolment.targets.embeddings)
    contents = recording.read_bytes(), table.read_bytes()
    timeline = model.timeline(rpl_jax.AudioFile(recording))
    decisions = model.identify(table)
    for write in timeline.write_rttm, decisions.save:
        for path in recording, "link.rttm", table:
            with pytest.raises(InputError, match="is also an input"):
                write(path, overwrite=True)
    assert (recording.read_bytes(), table.read_bytes()) == contents
    rpl_jax.write_table(as_table(table)[:1], table, overwrite=True)
    assert len(as_table(table)) == 1
