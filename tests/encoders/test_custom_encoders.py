"""Functions, ONNX models and joined encoders."""

import subprocess
import sys

import numpy as np
import pytest
from standins import compute_spectrum
from voices import RATE, normalize_rows, save_audio, synthesize_voice, write_speaker_directory

import rpl_jax
from rpl_jax import InputError, embed, load_encoder, register_encoder
from rpl_jax.encoders.architectures import ENCODERS

pytestmark = pytest.mark.usefixtures("empty_cache", "restored_registry")


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    return write_speaker_directory(tmp_path_factory.mktemp("clips"), ["ann", "bo", "cy"], takes=3)


def list_top_speakers(model, source, **options):
    """Return the name of the highest-scoring speaker for each clip of `source`."""
    return [decision.top[0][0] for decision in model.identify(source, **options)]


# A mean spectrum barely separates the synthetic voices.
@pytest.mark.filterwarnings("ignore:.*sound like one person:rpl_jax.RplWarning")
def test_a_function_gets_augmentation_and_the_identity_check(clip_directory, tmp_path):
    clip = save_audio(tmp_path / "new.wav", synthesize_voice(1, 9))
    model_path = tmp_path / "model"
    name = compute_spectrum.__name__
    model = rpl_jax.enroll(clip_directory, encoder=compute_spectrum, seeds=1)
    assert list_top_speakers(model, clip) == ["bo"]
    assert len(model.enrolment.shifts) == 18
    model.save(model_path)
    table = embed(clip_directory, encoder=name)

    del ENCODERS[name]
    with pytest.raises(InputError, match=rf"register_encoder\('{name}'"):
        rpl_jax.load(model_path).identify(clip)

    register_encoder(name, lambda waveform: compute_spectrum(waveform) * (1 + 1e-6))
    assert list_top_speakers(rpl_jax.load(model_path), clip) == ["bo"]

    register_encoder(name, lambda waveform: compute_spectrum(waveform)[::-1])
    changed = embed(clip_directory, encoder=name)
    np.testing.assert_array_equal(changed.embeddings, table.embeddings[:, ::-1])
    with pytest.raises(InputError, match="no longer returns"):
        rpl_jax.load(model_path).identify(clip)
    assert list_top_speakers(model, clip) == ["bo"]
    with pytest.raises(InputError, match="another encoder"):
        model.identify(changed)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("campplus", compute_spectrum, "'campplus' is taken"),
        ("custom", lambda waveform: waveform[::100], "one vector of one size"),
        ("custom", lambda waveform: np.random.default_rng().normal(size=9), "evaluation mode"),
    ],
)
def test_an_invalid_function_is_rejected(name, function, message):
    with pytest.raises(InputError, match=message):
        register_encoder(name, function)
        load_encoder(name)


def test_joined_encoders_give_the_mean_of_their_cosines(clip_directory, tmp_path):
    def compute_cosines(table):
        embeddings = normalize_rows(table.embeddings)
        return embeddings @ embeddings.T

    encoders = [compute_spectrum, "logmel"]
    cosines = [compute_cosines(embed(clip_directory, encoder=encoder)) for encoder in encoders]
    joined = embed(clip_directory, encoder=encoders)
    np.testing.assert_allclose(compute_cosines(joined), np.mean(cosines, axis=0), atol=1e-5)

    model = rpl_jax.enroll(clip_directory, encoder="compute_spectrum+logmel", seeds=1)
    model.save(tmp_path / "model")
    model = rpl_jax.load(tmp_path / "model")
    np.testing.assert_allclose(model.scores(clip_directory), model.scores(joined), atol=1e-5)
    with pytest.raises(InputError, match="another encoder"):
        model.scores(embed(clip_directory, encoder="logmel+compute_spectrum"))


@pytest.mark.parametrize(
    ("input_name", "window", "scale"), [("x", "povey", 1), ("feats", "hamming", 2**15)]
)
def test_an_onnx_model_gets_the_filter_bank_of_its_toolkit(tmp_path, input_name, window, scale):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    kaldi = pytest.importorskip("kaldi_native_fbank")
    graph_text = f"""<ir_version: 8, opset_import: ["": 13]>
        peaks (float[N, T, 80] {input_name}) => (float[N, 80] y)
        {{ y = ReduceMax<axes = [1], keepdims = 0>({input_name}) }}"""
    onnx.save(onnx.parser.parse_model(graph_text), tmp_path / "peaks.onnx")

    options = kaldi.FbankOptions()
    options.frame_opts.dither = 0
    options.frame_opts.window_type = window
    options.mel_opts.num_bins = 80
    fbank = kaldi.OnlineFbank(options)
    fbank.accept_waveform(RATE, (scale * synthesize_voice()).tolist())
    frames = np.array([fbank.get_frame(index) for index in range(fbank.num_frames_ready)])

    (actual,) = load_encoder(tmp_path / "peaks.onnx").embed([synthesize_voice()])
    np.testing.assert_allclose(actual, (frames - frames.mean(axis=0)).max(axis=0), atol=2e-3)


def test_campplus_as_onnx_enrolls_and_identifies(real_data, clip_directory, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    code = (
        "import runpy, sys; sys.stdout.buffer.write(runpy.run_path(sys.argv[1])['random_model']())"
    )
    script_path = real_data.parent / "onnx_baseline.py"
    onnx_path = tmp_path / "cam.onnx"
    onnx_path.write_bytes(subprocess.check_output([sys.executable, "-c", code, script_path]))
    rpl_jax.enroll(clip_directory, encoder=onnx_path, seeds=1).save(tmp_path / "model")
    model = rpl_jax.load(tmp_path / "model")
    moved_path = onnx_path.rename(tmp_path / "moved")
    top_speakers = list_top_speakers(model, clip_directory, weights=moved_path, cache=False)
    assert top_speakers == rpl_jax.as_clips(clip_directory).speakers.tolist()
