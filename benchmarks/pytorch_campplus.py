"""CAM++ in plain PyTorch, as a function of a checkpoint's tensors."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from .pytorch_paper import DEVICE

Stride = int | tuple[int, int]


class Layers:
    """Applies a checkpoint's layers by name. `layers / "a"` is a view of the keys under `a.`."""

    def __init__(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        self.tensors = tensors
        self.prefix = prefix

    def __truediv__(self, name: str) -> "Layers":
        return Layers(self.tensors, f"{self.prefix}{name}.")

    def has_layer(self, name: str) -> bool:
        return any(key.startswith(f"{self.prefix}{name}.") for key in self.tensors)

    def get_tensors(
        self, name: str, suffixes: tuple[str, ...] = ("weight", "bias")
    ) -> list[Tensor | None]:
        return [self.tensors.get(f"{self.prefix}{name}.{suffix}") for suffix in suffixes]

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, *self.get_tensors(name))

    def apply_conv(self, name: str, x: Tensor, stride: Stride = 1, dilation: int = 1) -> Tensor:
        weight, bias = self.get_tensors(name)
        convolve = functional.conv1d if weight.ndim == 3 else functional.conv2d
        padding = weight.shape[-1] // 2 * dilation
        return convolve(x, weight, bias, stride, padding, dilation)

    def apply_batch_norm(self, name: str, x: Tensor) -> Tensor:
        suffixes = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *self.get_tensors(name, suffixes))

    def apply_conv_norm(
        self, conv_name: str, norm_name: str, x: Tensor, stride: Stride = 1
    ) -> Tensor:
        return self.apply_batch_norm(norm_name, self.apply_conv(conv_name, x, stride))

    def apply_shortcut(self, x: Tensor, stride: Stride) -> Tensor:
        if not self.has_layer("shortcut"):
            return x
        return self.apply_conv_norm("shortcut.0", "shortcut.1", x, stride)

    def apply_norm_relu(self, name: str, x: Tensor) -> Tensor:
        return self.apply_batch_norm(f"{name}.batchnorm", x).relu()

    def apply_layer_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self.get_tensors(name), 1e-12)


def apply_campplus(tensors: dict[str, Tensor], filter_banks: Tensor) -> Tensor:
    """Return an embedding for each of `filter_banks`, which has shape (clips, 1, bins, time)."""

    def apply_dense_layer(layer: Layers, x: Tensor, dilation: int) -> Tensor:
        y = layer.apply_conv("linear1", layer.apply_norm_relu("nonlinear1", x))
        y = layer.apply_norm_relu("nonlinear2", y)
        segment_means = [
            segment.mean(-1, keepdim=True).expand_as(segment) for segment in y.split(100, -1)
        ]
        context = y.mean(-1, keepdim=True) + torch.cat(segment_means, -1)
        cam = layer / "cam_layer"
        gate = cam.apply_conv("linear2", cam.apply_conv("linear1", context).relu()).sigmoid()
        return cam.apply_conv("linear_local", y, dilation=dilation) * gate

    head = Layers(tensors) / "head"
    x = head.apply_conv_norm("conv1", "bn1", filter_banks).relu()
    for name in ("layer1.0", "layer1.1", "layer2.0", "layer2.1"):
        block = head / name
        stride = (2, 1) if name.endswith("0") else 1
        y = block.apply_conv_norm("conv1", "bn1", x, stride).relu()
        x = (block.apply_conv_norm("conv2", "bn2", y) + block.apply_shortcut(x, stride)).relu()
    x = head.apply_conv_norm("conv2", "bn2", x, (2, 1)).relu().flatten(1, 2)

    body = Layers(tensors) / "xvector"
    x = body.apply_norm_relu("tdnn.nonlinear", body.apply_conv("tdnn.linear", x, stride=2))
    for block_number, depth, dilation in [(1, 12, 1), (2, 24, 2), (3, 16, 2)]:
        for index in range(depth):
            layer = body / f"block{block_number}.tdnnd{index + 1}"
            x = torch.cat([x, apply_dense_layer(layer, x, dilation)], 1)
        transition = body / f"transit{block_number}"
        x = transition.apply_conv("linear", transition.apply_norm_relu("nonlinear", x))
    x = body.apply_norm_relu("out_nonlinear", x)
    pooled = torch.cat([x.mean(-1), x.std(-1)], 1)[..., None]
    return body.apply_conv_norm("dense.linear", "dense.nonlinear.batchnorm", pooled).flatten(1)


def prepare_embedding(
    weights: Path, clip_count: int, frame_count: int, batch_size: int
) -> Callable[[], Tensor]:
    """Prepare the network only: unlike rpl_jax, the peer receives precomputed filter banks."""
    tensors = torch.load(weights, map_location=DEVICE)
    batches = torch.randn(clip_count, 1, 80, frame_count).split(batch_size)

    @torch.inference_mode()
    def embed_clips() -> Tensor:
        return torch.cat([apply_campplus(tensors, batch.to(DEVICE)) for batch in batches]).cpu()

    return embed_clips
