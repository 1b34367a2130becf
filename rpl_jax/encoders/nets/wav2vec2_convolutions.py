"""The convolutions of wav2vec 2.0: the stack over the waveform, and the positional convolution."""

import math
from collections.abc import Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.pytrees import PyTreeNode, static_field
from rpl_jax.encoders.nets.features import count_overlapping_hops
from rpl_jax.encoders.nets.layers import BatchNorm, Conv, LayerNorm, broadcast_channels
from rpl_jax.encoders.packing import (
    MAX_CLIPS_PER_ROW,
    Chunk,
    Layout,
    NumpyOrJaxArray,
    extract_windows,
    map_tiles,
    split_frames,
)
from rpl_jax.encoders.weights.loader import Weights
from rpl_jax.encoders.weights.wav2vec2_config import Wav2Vec2Config
from rpl_jax.nn.attention import apply_gelu

MAX_CHUNK_FRAMES = 500
# The stack runs on one tile of frames at a time, which keeps the large activations of its first
# layers in the CPU's cache.
TILE_FRAMES = 32


class WaveformStack(PyTreeNode):
    """The strided convolutions from samples to frames.

    The input for each frame is its `hop` samples. Group norm depends on the whole chunk, so with it
    the chunk's constants are its scale and shift for each channel.
    """

    convs: list[Conv]
    norms: list[LayerNorm]
    config: Wav2Vec2Config = static_field()

    @classmethod
    def from_weights(cls, weights: Weights, config: Wav2Vec2Config) -> Self:
        convs = []
        norms = []
        input_width = 1
        shapes = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
        for index, (width, kernel_size, stride) in enumerate(shapes):
            conv = Conv.from_weights(
                weights / index / "conv",
                input_width,
                width,
                (kernel_size,),
                stride=(stride,),
                padded=False,
                bias=config.conv_bias,
            )
            convs.append(conv)
            if index == 0 or not config.has_group_norm:
                norms.append(LayerNorm.from_weights(weights / index / "layer_norm", width, 1e-5))
            input_width = width
        return cls(convs, norms, config)

    @property
    def gap(self) -> int:
        """The number of following frames whose samples are in a frame's receptive field."""
        return count_overlapping_hops(self.config.receptive_field, self.config.hop)

    def split_waveform(self, waveform: NumpyOrJaxArray) -> Iterator[Chunk]:
        xp = waveform.__array_namespace__()
        hop = self.config.hop
        receptive_field = self.config.receptive_field
        total_frame_count = (len(waveform) - receptive_field) // hop + 1
        for span in split_frames(total_frame_count, MAX_CHUNK_FRAMES):
            frame_count = span.stop - span.start
            sample_span = slice(span.start * hop, span.stop * hop + receptive_field - 1)
            samples = waveform[sample_span].astype(float)
            if self.config.do_normalize:
                samples = (samples - samples.mean()) / xp.sqrt(samples.var() + 1e-7)
            sample_count = (frame_count + self.gap) * hop
            padding = max(sample_count - len(samples), 0)
            frame_samples = xp.pad(samples[:sample_count], (0, padding)).reshape(-1, hop)
            chunk = Chunk(frame_samples.astype(np.float32), frame_count)
            if self.config.has_group_norm:
                group_norm = xp.concatenate(self._compute_group_norm(samples), dtype=np.float32)
                chunk = chunk._replace(constants=group_norm)
            yield chunk

    def _compute_group_norm(
        self, samples: NumpyOrJaxArray
    ) -> tuple[NumpyOrJaxArray, NumpyOrJaxArray]:
        """Return the scale and the shift that group norm applies to the first layer's output.

        That layer is linear in about ten samples, so its moments follow from those of `samples`
        without a pass over its output. Any bias cancels.
        """
        xp = samples.__array_namespace__()
        conv = self.convs[0]
        norm = self.norms[0]
        kernel = xp.asarray(conv.kernel)[:, 0]
        patches = extract_windows(samples, len(kernel), conv.stride[0])
        covariance = xp.cov(patches.T, ddof=0)
        variance = ((covariance @ kernel) * kernel).sum(axis=0)
        mean = patches.mean(axis=0) @ kernel
        scale = xp.asarray(norm.scale) / xp.sqrt(variance + norm.eps)
        return scale, xp.asarray(norm.shift) - mean * scale

    def __call__(
        self, x: Float[Array, "time hop"], layout: Layout
    ) -> Float[Array, "time channels"]:
        if layout.clip_constants is not None:
            # A gap holds the last samples of the clip that precedes it.
            x = jnp.hstack([x, layout.clip_constants[lax.cummax(layout.clip_index)]])
        padded = jnp.pad(x, ((0, self.gap), (0, 0)))

        def compute_tile(start: Array | int, length: int) -> Array:
            tile = lax.dynamic_slice_in_dim(padded, start, length + self.gap)
            return self._apply_convolutions(tile)[:length]

        return map_tiles(compute_tile, len(x), TILE_FRAMES)

    def _apply_convolutions(self, tile: Float[Array, "time columns"]) -> Array:
        hop = self.config.hop
        x = tile[:, :hop].reshape(-1, 1)
        for index, conv in enumerate(self.convs):
            if not self.config.has_group_norm:
                x = self.norms[index](conv(x))
            elif index == 0:
                x = self._apply_first_layer(x, tile[:, hop:])
            else:
                x = conv(x)
            x = apply_gelu(x)
        return x

    def _apply_first_layer(
        self, samples: Array, group_norms: Float[Array, "frames 2*channels"]
    ) -> Array:
        """Apply the first convolution, with each frame's group norm folded into its kernel."""
        kernel = self.convs[0].kernel
        (stride,) = self.convs[0].stride
        padded = jnp.pad(samples, ((0, len(kernel)), (0, 0)))
        taps = [padded[tap : tap + len(samples) : stride] for tap in range(len(kernel))]
        # The column of ones multiplies the shift.
        patches = jnp.hstack([*taps, jnp.ones_like(taps[0])])
        patches = patches.reshape(len(group_norms), -1, len(taps) + 1)
        scale, shift = jnp.split(group_norms[:, None], 2, axis=2)
        y = patches @ jnp.concatenate([kernel.swapaxes(0, 1) * scale, shift], axis=1)
        return lax.collapse(y, 0, 2)


class PositionalConv(PyTreeNode):
    """The grouped convolution over 128 frames, computed by FFT.

    The FFT needs a twentieth of the arithmetic. That makes it cheap to separate a row's clips by
    half the kernel size, so that they do not affect each other.
    """

    norm: BatchNorm | None
    spectrum: Array
    bias: Array
    kernel_size: int = static_field()

    @classmethod
    def from_weights(cls, weights: Weights, config: Wav2Vec2Config) -> Self:
        width = config.hidden_size
        group_count = config.num_conv_pos_embedding_groups
        group_width = width // group_count
        kernel_size = config.num_conv_pos_embeddings
        if config.conv_pos_batch_norm:
            norm = BatchNorm.from_weights(weights / "batch_norm", width)
            kernel = weights.pop_tensor("conv.weight", width, group_width, kernel_size)
        else:
            # The kernel is stored with weight normalization, as a direction and a magnitude.
            norm = None
            kernel = weights.pop_tensor("conv.weight_v", width, group_width, kernel_size)
            tap_norms = np.sqrt(np.square(kernel).sum(axis=(0, 1), dtype=np.float64))
            kernel *= weights.pop_tensor("conv.weight_g", 1, 1, kernel_size) / tap_norms
        spectrum = np.fft.rfft(kernel, 2 * kernel_size).conj()
        spectrum = spectrum.reshape(group_count, group_width, group_width, -1).transpose(0, 3, 2, 1)
        spectrum = np.concatenate([spectrum.real, spectrum.imag], axis=-1)
        bias = weights.pop_tensor("conv.bias", width)
        return cls(norm, jax.device_put(spectrum), jax.device_put(bias), kernel_size)

    def __call__(self, x: Float[Array, "time width"], layout: Layout) -> Float[Array, "time width"]:
        block_size = self.kernel_size
        radius = self.kernel_size // 2
        block_count = math.ceil((len(x) + (MAX_CLIPS_PER_ROW - 1) * radius) / block_size)
        # Each frame's index once `radius` zeros are inserted between consecutive clips.
        spaced_indices = jnp.arange(len(x)) + radius * lax.cummax(layout.clip_index)
        if self.norm:
            x = self.norm(x)
        x = layout.mask_gaps(x)

        def convolve_group(group: tuple[Array, Array]) -> Array:
            inputs, kernel_spectrum = group
            spaced = jnp.zeros(((block_count + 1) * block_size, inputs.shape[1]), inputs.dtype)
            spaced = spaced.at[spaced_indices + radius].set(inputs)
            # Overlap-save: each FFT covers two consecutive blocks.
            blocks = spaced.reshape(block_count + 1, block_size, -1).swapaxes(0, 1)
            spectra = jnp.fft.rfft(jnp.concatenate([blocks[:, :-1], blocks[:, 1:]]), axis=0)
            # The complex product is computed as a real one, which is several times faster on a CPU.
            products = jnp.concatenate([spectra.real, spectra.imag], axis=1) @ kernel_spectrum
            real_products, imag_products = jnp.split(products, 2, axis=1)
            real_real, real_imag = jnp.split(real_products, 2, axis=2)
            imag_real, imag_imag = jnp.split(imag_products, 2, axis=2)
            y = jnp.fft.irfft(lax.complex(real_real - imag_imag, real_imag + imag_real), axis=0)
            return y[spaced_indices % block_size, spaced_indices // block_size]

        grouped_inputs = x.reshape(len(x), len(self.spectrum), -1).swapaxes(0, 1)
        groups = (grouped_inputs, self.spectrum)
        if resolve_backend().prefers_loops:
            y = lax.map(convolve_group, groups)
        else:
            y = jax.vmap(convolve_group)(groups)
        y = y.swapaxes(0, 1).reshape(x.shape)
        return apply_gelu(y + broadcast_channels(self.bias, y))
