"""Frozen layers that read PyTorch's tensors. Time is the first axis and channels are the last."""

from functools import partial
from typing import TYPE_CHECKING, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import DictKey, Partial
from jaxtyping import Array, Float

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.matmul import multiply_matrices
from rpl_jax.core.pytrees import PyTreeNode, static_field
from rpl_jax.encoders.nets.winograd import correlate_taps
from rpl_jax.encoders.weights.loader import Weights

if TYPE_CHECKING:
    from rpl_jax.nn.attention import TransformerLayer

# Below these sizes, Winograd's additions cost more than the multiplications that they save.
MIN_WINOGRAD_CHANNELS = 16
MIN_WINOGRAD_LENGTH = 500

# The number of zeros before and after each spatial axis.
Padding = tuple[tuple[int, int], ...]


def apply_relu(x: Array) -> Array:
    """Return `max(x, 0)`, which is much faster to trace than `jax.nn.relu`."""
    return lax.max(x, np.float32(0))


def broadcast_channels(values: Array, x: Array) -> Array:
    """Broadcast `values`, which has one element per channel, to the shape of `x`."""
    return lax.broadcast(values, x.shape[:-1])


def defer_transfer(values: np.ndarray) -> Array:
    """Return `values` as a layer's parameter, which moves to the device with the whole network."""
    return cast(Array, np.ascontiguousarray(values))


def fold_batch_norm(
    weights: Weights, width: int, affine: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the shift that are equivalent to the trained batch norm in `weights`."""
    scale = 1 / np.sqrt(weights.pop_tensor("running_var", width) + 1e-5)
    if affine:
        scale *= weights.pop_tensor("weight", width)
    shift = -weights.pop_tensor("running_mean", width) * scale
    if affine:
        shift = shift + weights.pop_tensor("bias", width)
    return scale, shift


class BatchNorm(PyTreeNode):
    """A batch norm that follows no convolution, and so cannot be folded into one."""

    scale: Array
    shift: Array

    @classmethod
    def from_weights(cls, weights: Weights, width: int) -> Self:
        scale, shift = fold_batch_norm(weights, width)
        return cls(defer_transfer(scale), defer_transfer(shift))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return x * broadcast_channels(self.scale, x) + broadcast_channels(self.shift, x)


class LayerNorm(PyTreeNode):
    """A layer norm over the channels."""

    scale: Array
    shift: Array
    eps: float = static_field()

    @classmethod
    def from_weights(cls, weights: Weights, width: int, eps: float) -> Self:
        return cls(
            scale=jax.device_put(weights.pop_tensor("weight", width)),
            shift=jax.device_put(weights.pop_tensor("bias", width)),
            eps=eps,
        )

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        x -= x.mean(axis=-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.eps)
        return x * broadcast_channels(self.scale, x) + broadcast_channels(self.shift, x)


class Conv(PyTreeNode):
    """PyTorch's Linear, Conv1d or Conv2d, with any batch norm that follows it folded in."""

    kernel: Array
    bias: Array | None
    stride: tuple[int, ...] = static_field()
    padding: Padding = static_field()

    @classmethod
    def from_weights(
        cls,
        weights: Weights,
        input_width: int,
        output_width: int,
        kernel_size: tuple[int, ...] = (),
        *,
        stride: tuple[int, ...] | None = None,
        padded: bool = True,
        bias: bool = False,
        norm: Weights | None = None,
        affine: bool = True,
    ) -> Self:
        """Consume the tensors of one layer.

        Args:
            weights: The layer's tensors.
            input_width: The number of input channels.
            output_width: The number of output channels.
            kernel_size: Empty for Linear, (time,) for Conv1d, or (time, frequency) for Conv2d,
                which is the reverse of the checkpoint's order.
            stride: The stride along each axis of `kernel_size`. The default is 1.
            padded: Whether to pad each side with half of the kernel size.
            bias: Whether the layer has a bias.
            norm: The tensors of a batch norm to fold in.
            affine: Whether that batch norm has a learned scale and shift.
        """
        kernel = weights.pop_tensor("weight", output_width, input_width, *kernel_size[::-1]).T
        offset = weights.pop_tensor("bias", output_width) if bias else None
        if norm:
            scale, shift = fold_batch_norm(norm, output_width, affine)
            kernel = kernel * scale
            offset = shift if offset is None else offset * scale + shift
        return cls(
            kernel=defer_transfer(kernel),
            bias=None if offset is None else defer_transfer(offset),
            stride=stride or (1,) * len(kernel_size),
            padding=tuple((size // 2, size // 2) if padded else (0, 0) for size in kernel_size),
        )

    def __call__(self, x: Float[Array, "time ... inputs"]) -> Float[Array, "time ... outputs"]:
        uses_cpu_kernels = resolve_backend().uses_cpu_kernels
        return self.add_bias(
            _apply_convolution(x, self.kernel, self.stride, self.padding, uses_cpu_kernels)
        )

    def add_bias(self, y: Float[Array, "... outputs"]) -> Float[Array, "... outputs"]:
        """Return `y` plus the bias, if this layer has one."""
        return y if self.bias is None else y + broadcast_channels(self.bias, y)


# This has a separate `jit` so that all layers of one shape are traced once.
@partial(jax.jit, static_argnums=(2, 3, 4))
def _apply_convolution(
    x: Array, kernel: Array, stride: tuple[int, ...], padding: Padding, uses_cpu_kernels: bool
) -> Array:
    kernel_size = kernel.shape[:-2]
    input_width, output_width = kernel.shape[-2:]
    is_pointwise = all(size == 1 for size in kernel_size)
    is_strided = any(step > 1 for step in stride)
    if is_pointwise and (uses_cpu_kernels or not is_strided):
        x = x[tuple(slice(None, None, step) for step in stride)]
        y = multiply_matrices(x.reshape(-1, input_width), kernel.reshape(input_width, output_width))
        return y.reshape(*x.shape[:-1], output_width)

    if uses_cpu_kernels and input_width >= MIN_WINOGRAD_CHANNELS:
        if kernel_size == (3, 3) and stride[0] == 1:
            # Winograd's algorithm along time, and a direct convolution along frequency.
            time_padding, frequency_padding = padding
            x = jnp.pad(x, (time_padding, (0, 0), (0, 0)))
            convolve_frequencies = partial(
                _apply_xla_convolution, stride=stride, padding=((0, 0), frequency_padding)
            )
            return correlate_taps(x, jnp.split(kernel, 3), convolve_frequencies)
        is_unpadded_halving = kernel_size == (3,) and stride == (2,) and padding == ((0, 0),)
        if is_unpadded_halving and len(x) > MIN_WINOGRAD_LENGTH:
            # The outer taps read only even frames, and the middle tap only odd frames.
            outer_terms = correlate_taps(x[::2], [kernel[0], kernel[2]], multiply_matrices)
            return outer_terms + multiply_matrices(x[1:-1:2], kernel[1])
    return _apply_xla_convolution(x, kernel, stride, padding)


def _apply_xla_convolution(
    x: Array, kernel: Array, stride: tuple[int, ...], padding: Padding
) -> Array:
    axes = "TF"[: kernel.ndim - 2]
    dimension_numbers = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    y = lax.conv_general_dilated(
        x[None], kernel, stride, padding, dimension_numbers=dimension_numbers
    )
    return y.squeeze(0)


def load_transformer_layers(
    weights: Weights,
    checkpoint_names: dict[str, str],
    layer_count: int,
    depth: int,
    layer: "TransformerLayer",
) -> list[Partial]:
    """Load the first `layer_count` of `depth` layers, and discard the tensors of the rest.

    `checkpoint_names` maps each submodule of `layer` to its name in the checkpoint.
    """
    weights.discard_tensors(*(f"{index}." for index in range(layer_count, depth)))
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), jnp.zeros((1, layer.width))))

    def load_parameter(
        layer_index: int, path: tuple[DictKey, ...], expected: jax.ShapeDtypeStruct
    ) -> Array:
        _, submodule, parameter = (str(entry.key) for entry in path)
        suffix = "bias" if parameter == "bias" else "weight"
        name = f"{layer_index}.{checkpoint_names[submodule]}.{suffix}"
        tensor = weights.pop_tensor(name, *expected.shape[::-1])
        return jax.device_put(np.ascontiguousarray(tensor.T))

    return [
        Partial(layer.apply, jax.tree.map_with_path(partial(load_parameter, index), shapes))
        for index in range(layer_count)
    ]
