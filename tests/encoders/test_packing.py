"""A clip's output depends only on that clip, whatever its length and the clips packed with it."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
import standins
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from standins import compute_relative_error, generate_waveforms

from rpl_jax import InputError, Placement, embed, load_encoder, record_programs
from rpl_jax.encoders import extraction, packing, runner
from rpl_jax.encoders.encoder import MIN_SAMPLES
from rpl_jax.encoders.nets.campplus import CamPlusPlus, Segments
from rpl_jax.encoders.nets.features import LogMel
from rpl_jax.encoders.nets.winograd import correlate_grid, correlate_taps, transform_grid_kernel

CHECKPOINT_WRITERS = {
    "logmel": lambda directory: None,
    "campplus": partial(standins.write_speaker_checkpoint, name="campplus", seed=1),
    # These sizes include every kind of block, with and without Winograd's algorithm.
    "eres2netv2": partial(
        standins.write_speaker_checkpoint, name="eres2netv2", channels=16, depths=(1, 2, 2, 1)
    ),
    "mockingjay": standins.write_mockingjay_checkpoint,
    "wav2vec2": partial(standins.write_wav2vec2_checkpoint, model_type="wav2vec2"),
    "xvector": partial(standins.write_wav2vec2_checkpoint, xvector=True, num_hidden_layers=2),
}
SHORT_SECONDS = 0.613


@pytest.fixture(scope="module", params=CHECKPOINT_WRITERS)
def encoder(request, tmp_path_factory):
    """Each built-in network, shared between tests so that its programs are compiled once."""
    weights = CHECKPOINT_WRITERS[request.param](tmp_path_factory.mktemp(request.param))
    with standins.patch_campplus_depth():
        yield load_encoder(request.param, weights=weights)


@pytest.fixture(scope="module")
def hubert_directory(tmp_path_factory):
    return standins.write_wav2vec2_checkpoint(tmp_path_factory.mktemp("hubert"), "hubert")


def test_an_embedding_is_the_same_alone_and_packed(encoder):
    clips = generate_waveforms(SHORT_SECONDS, 2.07, encoder.min_samples / 16000, 1.1)
    clips[1] *= 100
    packed = encoder.embed([*clips, np.zeros(8000)])
    assert packed.dtype == np.float32
    assert np.isfinite(packed).all()
    for index in (0, 2):
        (unpacked,) = encoder.embed([clips[index]])
        assert compute_relative_error(packed[index], unpacked) < 1e-5
    assert compute_relative_error(packed[0], packed[3]) > 1e-3


def test_the_accelerator_program_matches_the_cpu_and_lowers_for_a_tpu(encoder):
    # The long clips need several rows in one call.
    durations = [9, 8, 7] if encoder.record.name == "wav2vec2" else [SHORT_SECONDS] * 3
    clips = generate_waveforms(*durations)
    with record_programs(as_accelerator=True) as programs:
        actual = encoder.embed(clips)
    if encoder.record.name == "wav2vec2":
        expected = encoder.embed(clips)
    else:
        # One clip per call reuses the program that the previous test compiled.
        expected = np.concatenate([encoder.embed([clip]) for clip in clips])
    assert compute_relative_error(actual, expected) < 1e-5
    # The inputs hold each sample once, apart from the padding and a few values per clip.
    x, *other_inputs = programs[-1].shapes[-4:]
    assert x.shape[-1] == {"wav2vec2": 320, "xvector": 320, "mockingjay": 80}.get(
        encoder.record.name, 160
    )
    assert sum(math.prod(array.shape) for array in other_inputs) < 0.1 * math.prod(x.shape)
    for program in programs:
        text = standins.lower_for_tpu(program)
        assert "stablehlo.while" not in text
        assert re.search(r"encode/(vmap\()?(LogMel|\w+\)?/(features|layer_1)/)", text)


def test_bfloat16_is_close_to_float32_and_is_cached_separately(hubert_directory):
    clips = generate_waveforms(1, 2)
    options = {"encoder": hubert_directory, "sample_rate": 16000, "cache": True}
    reduced = embed(clips, precision="bfloat16", **options).embeddings
    exact = embed(clips, precision="float32", **options).embeddings
    assert 1e-4 < compute_relative_error(reduced, exact) < 3e-2


def test_long_recordings_are_split_on_frame_boundaries(hubert_directory, monkeypatch):
    monkeypatch.setattr(runner, "WINDOW_ROWS", 1)
    encoder = load_encoder(hubert_directory, layers=[0, 1])
    short_clip, long_clip = generate_waveforms(1, 19)
    frames = encoder.frames([short_clip, long_clip, short_clip])
    assert [clip.shape for clip in frames] == [(49, 2, 32), (949, 2, 32), (49, 2, 32)]
    (second_half,) = encoder.frames([long_clip[474 * 320 :]])
    assert compute_relative_error(frames[1][474:], second_half) < 1e-5


def test_the_embedding_of_a_long_clip_is_the_mean_over_its_chunks():
    encoder = load_encoder("logmel")
    (clip,) = generate_waveforms(24.99)
    (frames,) = encoder.frames([clip])
    chunks = np.split(frames[:, 0], [833, 1666])
    statistics = [np.concatenate([chunk.mean(axis=0), chunk.std(axis=0)]) for chunk in chunks]
    expected = np.mean(statistics, axis=0)
    np.testing.assert_allclose(encoder.embed([clip])[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "placement", [Placement(devices=[0, 1]), Placement(width=3, devices=[1], lanes=2)]
)
def test_clip_order_is_preserved_on_any_devices(placement):
    clips = generate_waveforms(*np.linspace(0.25, 0.5, 40), 3, 9)
    encoder = load_encoder("logmel")
    for clip, frames in zip(clips, encoder.frames(clips, placement=placement), strict=True):
        np.testing.assert_allclose(frames, encoder.frames([clip])[0], atol=1e-4)


def test_a_short_request_gets_a_short_row(hubert_directory):
    encoder = load_encoder(hubert_directory, layers=[0])
    with record_programs() as programs:
        encoder.embed(generate_waveforms(1))
        encoder.embed(generate_waveforms(*[1] * 20), placement=Placement(lanes=1))
    assert [program.shapes[-1].shape for program in programs] == [(1, 64), (1, 512)]


@pytest.fixture
def plan_batches():
    """A function that returns the batches for clips of `frame_counts`, without running them."""
    network = CamPlusPlus(*[None] * 5)

    def plan(frame_counts, as_accelerator=False, **placement):
        planner = runner.Runner(network)
        waveforms = [np.zeros(160 * count + 240, np.float32) for count in frame_counts]
        with record_programs(as_accelerator=as_accelerator):
            settings = planner._resolve_settings("float32", Placement(devices=[0], **placement))
            return list(planner._iterate_batches(planner._iterate_items(waveforms), settings))

    return plan


@pytest.mark.parametrize("clip_count", [2, 7, 13, 19, 37, 101, 801])
def test_a_request_has_one_row_length_and_keeps_every_thread_busy(plan_batches, clip_count):
    frame_counts = np.random.default_rng(0).integers(300, 400, clip_count)
    batches = plan_batches(frame_counts, lanes=2)
    ((_, row_length),) = {batch.shape for batch in batches}
    indices = [item.waveform_index for batch in batches for row in batch.rows for item in row]
    assert sorted(indices) == list(range(clip_count))
    assert frame_counts.sum() > 0.75 * row_length * packing.round_up_to_multiple(len(batches), 2)


def test_an_accelerator_gets_full_batches_in_every_window(plan_batches):
    batches = plan_batches([900] * 403, as_accelerator=True)
    ((row_count, _),) = {batch.shape for batch in batches}
    assert row_count > 4
    assert len(batches) == math.ceil(202 / row_count)
    (batch,) = plan_batches([900] * 5, as_accelerator=True)
    assert batch.shape == (4, 2048)


def test_an_accelerator_batch_shrinks_to_fit_the_device_memory(monkeypatch):
    clips = generate_waveforms(*[9] * 4)
    monkeypatch.setattr(runner, "memory_of", lambda compiled: 100 * compiled.out_info.shape[0])
    outputs = {}
    for memory_limit, expected_rows in (1600, 4), (1599, 2):
        monkeypatch.setattr(runner, "get_memory_limit", lambda device, limit=memory_limit: limit)
        with record_programs(as_accelerator=True) as programs:
            outputs[expected_rows] = runner.Runner(LogMel())(
                clips, placement=Placement(devices=[0])
            )
        assert programs[-1].shapes[-1].shape == (expected_rows, 1024)
    np.testing.assert_allclose(outputs[2], outputs[4], atol=1e-4)


def test_an_accelerator_gets_longer_decoding_windows(tmp_path, monkeypatch):
    weights = CHECKPOINT_WRITERS["eres2netv2"](tmp_path)
    monkeypatch.setattr(extraction, "WINDOW_SECONDS", 0.1)
    clip_counts = []

    def count_clips(extractor, waveforms):
        clip_counts.append(len(waveforms))
        return np.array([waveform[:8] for waveform in waveforms])

    monkeypatch.setattr(extraction.Extractor, "_compute_embeddings", count_clips)
    options = {"weights": weights, "sample_rate": 16000, "placement": Placement(devices=[0])}
    clips = generate_waveforms(*[0.5] * 7)
    with record_programs(as_accelerator=True):
        actual = embed(clips, encoder="eres2netv2", **options).embeddings
    assert clip_counts == [1, 4, 2]
    np.testing.assert_array_equal(actual, embed(clips, encoder="eres2netv2", **options).embeddings)
    assert clip_counts[3:] == [1] * 7


def test_a_row_of_the_shortest_clips_has_a_segment_for_each():
    (chunk,) = CamPlusPlus(*[None] * 5).split_waveform(np.zeros(MIN_SAMPLES))
    size = packing.round_up_to_multiple(chunk.frame_count + CamPlusPlus.gap, 2)
    clip_index, position = np.divmod(np.arange(8 * size), size)
    layout = packing.Layout(np.where(position < chunk.frame_count, clip_index, -1), position)
    assert len(jax.eval_shape(Segments.from_layout, layout.apply_stride(2)).context_matrix) >= 8


@given(st.lists(st.integers(1, 100), max_size=60))
def test_packing_assigns_each_chunk_to_one_row(sizes):
    rows = packing.pack_rows(sizes, 100)
    assert sorted(index for row in rows for index in row) == list(range(len(sizes)))
    for row in rows:
        assert len(row) <= packing.MAX_CLIPS_PER_ROW
        assert sum(sizes[index] for index in row) <= 100


def test_packing_fills_rows():
    sizes = np.random.default_rng(0).integers(250, 450, 200).tolist()
    assert len(packing.pack_rows(sizes, 2048)) <= sum(sizes) / 2048 + 2


@pytest.mark.parametrize(("length", "tap_count"), [(6, 3), (9, 3), (9, 2), (11, 2)])
def test_winograd_computes_a_correlation(length, tap_count):
    x, kernel = np.random.default_rng(0).standard_normal((2, length), np.float32)
    taps = kernel[:tap_count]
    actual = correlate_taps(x, list(taps), np.multiply)
    np.testing.assert_allclose(actual, np.correlate(x, taps), atol=1e-5)


@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_computes_a_correlation_over_time_and_frequency(stride):
    random = np.random.default_rng(0)
    x = random.standard_normal((10, 12, 2), np.float32)
    kernel = random.standard_normal((3, 3, 2, 5), np.float32)
    (expected,) = lax.conv_general_dilated(
        x[None], kernel, (1, stride), ((0, 0), (1, 1)), dimension_numbers=("NTFC", "TFIO", "NTFC")
    )
    actual = correlate_grid(transform_grid_kernel(kernel, stride), stride, x)
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(
    ("waveform", "cause"),
    [
        (np.ones(800), "0.050 s is too short; logmel needs 0.250 s"),
        (np.ones((8000, 2)), "expected mono"),
        (np.append(np.ones(8000), np.nan), "holds NaN"),
        (np.append(np.ones(8000), -1e30), r"holds NaN or a sample of magnitude 1e\+12 or more"),
    ],
)
def test_an_invalid_waveform_is_reported_by_index(waveform, cause):
    with pytest.raises(InputError, match=f"waveform 1: {cause}"):
        load_encoder("logmel").embed([np.ones(8000), waveform])
