"""Spectral front ends: Kaldi's filter bank, and the log-mel spectrogram that Mockingjay takes."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.lib.stride_tricks import sliding_window_view

from rpl_jax.core.pytrees import static_field
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.encoders.packing import (
    Chunk,
    Layout,
    Network,
    NumpyOrJaxArray,
    split_frames,
)

WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
MEL_COUNT = 80
KALDI_FFT_SIZE = 512
# Ten seconds.
MAX_CHUNK_FRAMES = 1000
POVEY_WINDOW = np.hanning(WINDOW_SAMPLES) ** 0.85


def split_into_hops(
    waveform: NumpyOrJaxArray, window: int = WINDOW_SAMPLES, hop: int = HOP_SAMPLES
) -> Iterator[Chunk]:
    """Yield `waveform` with `hop` samples per frame, in chunks of up to `MAX_CHUNK_FRAMES`.

    The rest of the last window extends into the gap. The device builds the overlapping windows.
    """
    gap = count_overlapping_hops(window, hop)
    frame_count = (len(waveform) - window) // hop + 1
    xp = waveform.__array_namespace__()
    for span in split_frames(frame_count, MAX_CHUNK_FRAMES):
        samples = waveform[span.start * hop : (span.stop + gap) * hop]
        hops = xp.pad(samples, (0, -len(samples) % hop)).reshape(-1, hop)
        yield Chunk(hops, span.stop - span.start)


def count_overlapping_hops(window: int = WINDOW_SAMPLES, hop: int = HOP_SAMPLES) -> int:
    """Return the number of following frames whose samples are in a frame's `window`."""
    return math.ceil(window / hop) - 1


def compute_kaldi_fbank(
    hops: Float[Array, "time 160"], layout: Layout, window: np.ndarray = POVEY_WINDOW
) -> Float[Array, "time 80"]:
    """Return Kaldi's log filter bank of `hops`, without dither and minus each clip's mean."""
    frames = _build_windows(hops, WINDOW_SAMPLES)
    # One pass removes the DC offset, applies a pre-emphasis of 0.97 and multiplies by the window.
    # The first sample is its own predecessor, so its gain is 1 - 0.97.
    previous_samples = jnp.pad(frames[:, :-1], ((0, 0), (1, 0)))
    dc_offset = frames.mean(axis=1, keepdims=True)
    gains = np.ones(WINDOW_SAMPLES)
    gains[0] = 0.03
    x = frames * _to_row_vector(gains) - 0.97 * previous_samples - 0.03 * dc_offset
    x *= _to_row_vector(window)

    edges = np.linspace(_to_mel(20), _to_mel(SAMPLE_RATE / 2), MEL_COUNT + 2)
    bin_frequencies = np.fft.rfftfreq(KALDI_FFT_SIZE, 1 / SAMPLE_RATE)
    filters = _build_triangular_filters(_to_mel(bin_frequencies), edges)
    power = _compute_band_power(x, KALDI_FFT_SIZE, filters)
    x = jnp.log(jnp.maximum(power, np.finfo(np.float32).eps))
    return layout.mask_gaps(x - layout.compute_means(x)[layout.clip_index])


class FilterBank(Network):
    """Kaldi's filter bank as a network. WeSpeaker uses a Hamming window and 16-bit amplitudes."""

    row_lengths = (1024,)
    short_row_lengths = ()
    gap = count_overlapping_hops()

    is_wespeaker: bool = static_field()

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        return split_into_hops(waveform)

    def __call__(self, x: Float[Array, "time 160"], layout: Layout) -> Float[Array, "time 80"]:
        window = 2**15 * np.hamming(WINDOW_SAMPLES) if self.is_wespeaker else POVEY_WINDOW
        return compute_kaldi_fbank(x, layout, window)


class LogMel(Network):
    """A centred log-mel spectrogram on the HTK scale, of audio scaled to an RMS of `level_db`."""

    row_lengths = (1024,)
    short_row_lengths = ()

    window: int = static_field(default=WINDOW_SAMPLES)
    hop: int = static_field(default=HOP_SAMPLES)
    mel_count: int = static_field(default=MEL_COUNT)
    level_db: float = static_field(default=-25)

    @property
    def gap(self) -> int:
        return count_overlapping_hops(self.window, self.hop)

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        xp = waveform.__array_namespace__()
        accumulator_options = {"dtype": np.float64} if xp is np else {}
        energy = xp.einsum("i,i", waveform, waveform, **accumulator_options)
        rms = xp.sqrt(energy / len(waveform))
        padded = xp.pad(waveform, self.window // 2, "reflect")
        padded *= 10 ** (self.level_db / 20) / (rms + 1e-10)
        return split_into_hops(padded, self.window, self.hop)

    def __call__(self, x: Float[Array, "time hop"], layout: Layout) -> Float[Array, "time 1 mels"]:
        edges = 700 * np.expm1(np.linspace(0, _to_mel(SAMPLE_RATE / 2), self.mel_count + 2))
        filters = _build_triangular_filters(np.fft.rfftfreq(self.window, 1 / SAMPLE_RATE), edges)
        periodic_hann = np.hanning(self.window + 1)[:-1]
        x = _build_windows(x, self.window) * _to_row_vector(periodic_hann)
        return jnp.log(_compute_band_power(x, self.window, filters) + 1e-10)[:, None]


def _build_windows(hops: Float[Array, "time hop"], window: int) -> Float[Array, "time window"]:
    """Return, for each row of `hops`, the `window` consecutive samples that start there."""
    frame_count, hop = hops.shape
    gap = count_overlapping_hops(window, hop)
    padded = jnp.pad(hops, ((0, gap), (0, 0)))
    shifted_hops = [
        padded[lead : lead + frame_count, : window - lead * hop] for lead in range(gap + 1)
    ]
    return jnp.concatenate(shifted_hops, axis=1)


def _to_mel(hertz: float | np.ndarray) -> np.ndarray:
    """Convert `hertz` to the mel scale, up to a constant factor that no filter depends on."""
    return np.log1p(np.asarray(hertz) / 700)


def _to_row_vector(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[None]


def _build_triangular_filters(
    bins: np.ndarray, edges: np.ndarray
) -> Float[np.ndarray, "bins mels"]:
    filters = [np.interp(bins, corners, [0, 1, 0]) for corners in sliding_window_view(edges, 3)]
    return np.stack(filters, axis=1).astype(np.float32)


def _compute_band_power(x: Array, fft_size: int, filters: np.ndarray) -> Array:
    spectrum = jnp.fft.rfft(x, fft_size)
    power = jnp.square(spectrum.real) + jnp.square(spectrum.imag)
    return jnp.matmul(power, filters, precision="highest")


def load(weights: object, **unused: object) -> Network:
    """Return the `logmel` encoder, which has no weights."""
    return LogMel()
