"""The paper recipe in PyTorch: one seed at a time, or all seeds stacked in batched products."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTHS = (512, 256, 256, 192)
ANCHOR_COUNT = 50
BATCH_SIZE = 16


def init_params(stack_shape: tuple[int, ...], dimension: int, class_count: int) -> list[Tensor]:
    """Return the layers, reciprocal points, central points and radius of `stack_shape` seeds."""
    with torch.device(DEVICE):
        layers = [
            torch.empty(*stack_shape, fan_in, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5)
            for fan_in, fan_out in pairwise((dimension, *WIDTHS))
        ]
        points = [
            functional.normalize(torch.randn(*stack_shape, point_count, WIDTHS[-1]), dim=-1)
            for point_count in (class_count + ANCHOR_COUNT, class_count)
        ]
        return [*layers, *points, torch.zeros(*stack_shape, 1)]


def apply_adapter(layers: list[Tensor], x: Tensor) -> Tensor:
    """Apply the adapter with the weights in `layers` to the embeddings `x`."""
    for weight in layers[:-1]:
        x = functional.layer_norm(x @ weight, (weight.shape[-1],)).relu()
    return x @ layers[-1]


def sum_losses(params: list[Tensor], x: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of the seeds' mean losses, which keeps their gradients independent."""
    *layers, reciprocal, central, radius = params
    z = apply_adapter(layers, x)
    class_points = reciprocal.gather(-2, labels.unsqueeze(-1).expand_as(z))
    total = 5 * functional.relu((z - class_points).square().mean(-1) - radius + 1).sum()
    for logits in (-(z @ reciprocal.mT), functional.normalize(z @ central.mT, dim=-1)):
        flat_logits = logits.reshape(-1, logits.shape[-1])
        total = total + functional.cross_entropy(flat_logits, labels.reshape(-1), reduction="sum")
    return total / labels.shape[-1]


def prepare_training(
    seeds: int | None,
    row_count: int,
    class_count: int,
    dimension: int,
    epochs: int,
    uses_graph: bool = False,
    is_compiled: bool = False,
) -> Callable[[], None]:
    """Return a function that trains `seeds` stacked models, or one unstacked model if None.

    With `uses_graph`, a GPU replays each epoch, with its shuffling and its optimizer steps, as one
    CUDA graph. With `is_compiled`, `torch.compile` fuses the kernels of the loss and its gradient.
    """
    stack_shape = () if seeds is None else (seeds,)
    x = torch.randn(row_count, dimension, device=DEVICE)
    labels = torch.randint(class_count, (row_count,), device=DEVICE)
    loss = torch.compile(sum_losses, dynamic=False) if is_compiled else sum_losses
    params = [param.requires_grad_() for param in init_params(stack_shape, dimension, class_count)]
    optimizer = torch.optim.SGD(params, 0.01, momentum=0.9, weight_decay=1e-4, fused=True)

    def train_epoch() -> None:
        order = torch.rand(*stack_shape, row_count, device=DEVICE).argsort(dim=-1)
        for batch in order.split(BATCH_SIZE, dim=-1):
            optimizer.zero_grad()
            loss(params, x[batch], labels[batch]).backward()
            optimizer.step()

    run_epoch = _capture_graph(train_epoch) if uses_graph and DEVICE == "cuda" else train_epoch

    def train_models() -> None:
        # A graph holds the addresses of parameters and momentum, so both are reset in place.
        initial_params = init_params(stack_shape, dimension, class_count)
        for param, initial_param in zip(params, initial_params, strict=True):
            param.detach().copy_(initial_param)
        for state in optimizer.state.values():
            state["momentum_buffer"].zero_()
        for _ in range(epochs):
            run_epoch()
        params[-1].sum().item()  # Synchronizes with the device.

    return train_models


def prepare_single_thread_training(
    seeds: int, row_count: int, class_count: int, dimension: int, epochs: int
) -> Callable[[], None]:
    """Call `prepare_training` with one thread, for running one process per core."""
    torch.set_num_threads(1)
    return prepare_training(seeds, row_count, class_count, dimension, epochs)


def prepare_scoring(
    seeds: int, clip_count: int, target_count: int, dimension: int, block_size: int
) -> Callable[[], Tensor]:
    """Return a function that fuses the scores of stacked models, `block_size` clips at a time."""
    *layers, reciprocal, _, _ = init_params((seeds,), dimension, target_count)
    points = reciprocal[:, :target_count].mT
    x = torch.randn(clip_count, dimension)

    @torch.inference_mode()
    def score_clips() -> Tensor:
        blocks = x.to(DEVICE).split(block_size)
        fused = [
            -(apply_adapter(layers, rows.expand(seeds, -1, -1)) @ points).mean(0) for rows in blocks
        ]
        return torch.cat(fused).cpu()

    return score_clips


def _capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Return a function that replays the kernels of `function` as one CUDA graph."""
    # Compilation and lazy allocations must precede the capture, on a stream other than the default.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()

    # The graph does not own the tensors that it reads, so `function` keeps them allocated.
    def replay_graph(_function: Callable[[], None] = function) -> None:
        graph.replay()

    return replay_graph
