"""The Transformer classifiers in PyTorch: one seed, or several stacked in batched products.

It computes `nn.TransformerEncoderLayer` without its overheads, with rpl_jax's shared dropout masks.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rpl_jax.recipes import FrameRecipe

from .pytorch_paper import DEVICE


def init_params(
    recipe: FrameRecipe, stack_shape: tuple[int, ...], input_width: int, speaker_count: int
) -> list[Tensor]:
    """Return the input projection, the head, and each Transformer layer's weights and biases."""
    width = recipe.width

    def init_weight(fan_in: int, fan_out: int) -> Tensor:
        return torch.empty(*stack_shape, fan_in, fan_out).uniform_(-(fan_in**-0.5), fan_in**-0.5)

    def init_linear(fan_in: int, fan_out: int) -> list[Tensor]:
        return [init_weight(fan_in, fan_out), torch.zeros(*stack_shape, 1, fan_out)]

    def init_norm() -> list[Tensor]:
        shape = (*stack_shape, 1, width) if stack_shape else (width,)
        return [torch.ones(shape), torch.zeros(shape)]

    params = [init_weight(input_width, width), init_weight(width, speaker_count)]
    for _ in range(recipe.depth):
        params += init_norm() + init_linear(width, 3 * width) + init_linear(width, width)
        params += (
            init_norm() + init_linear(width, recipe.hidden) + init_linear(recipe.hidden, width)
        )
    return [param.to(DEVICE).requires_grad_() for param in params]


def compute_logits(recipe: FrameRecipe, params: list[Tensor], x: Tensor, mask: Tensor) -> Tensor:
    """Classify `x` of shape (*stack, batch × time, inputs), with `mask` (*stack, batch, time)."""
    projection, head, *layer_params = params
    is_stacked = x.ndim == 3
    # Each linear or normalization layer consumes the next (weight, bias) pair.
    param_pairs = zip(layer_params[::2], layer_params[1::2], strict=True)
    attention_mask = mask.flatten(0, -2)[:, None, None]
    sequence_count = len(attention_mask)
    token_count = mask.shape[-1]

    def apply_linear(x: Tensor) -> Tensor:
        weight, bias = next(param_pairs)
        if is_stacked:
            return torch.baddbmm(bias, x, weight)
        return torch.addmm(bias, x, weight)

    def apply_norm(x: Tensor) -> Tensor:
        scale, bias = next(param_pairs)
        if is_stacked:
            return bias.addcmul(functional.layer_norm(x, x.shape[-1:]), scale)
        return functional.layer_norm(x, x.shape[-1:], scale, bias)

    def add_residual(x: Tensor, update: Tensor, dropout_mask: Tensor) -> Tensor:
        update = update.view(*mask.shape, -1)
        return x.view(*mask.shape, -1).addcmul(update, dropout_mask).view_as(x)

    x = x @ projection
    for _ in range(recipe.depth):
        ones = x.new_ones(2, *x.shape[:-2], 1, token_count, recipe.width)
        dropout_masks = functional.dropout(ones, recipe.dropout)
        qkv = apply_linear(apply_norm(x)).view(sequence_count, token_count, 3, recipe.heads, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, attention_mask)
        x = add_residual(x, apply_linear(attended.transpose(1, 2).reshape_as(x)), dropout_masks[0])
        hidden = functional.gelu(apply_linear(apply_norm(x)))
        x = add_residual(x, apply_linear(hidden), dropout_masks[1])
    pooled = (x.view(*mask.shape, -1) * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True)
    return pooled @ head


def train_seeds(recipe: FrameRecipe, seeds: int, *arrays: np.ndarray) -> float:
    """Train on `arrays`, which are (tokens, lengths, labels), and return the last loss."""
    tokens, lengths, labels = (torch.from_numpy(array).to(DEVICE) for array in arrays)
    stack_shape = (seeds,) if seeds > 1 else ()
    flat_tokens = tokens.flatten(0, 1)
    params = init_params(recipe, stack_shape, flat_tokens.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.AdamW(
        params, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, recipe.steps)
    noise = getattr(recipe, "noise", 0)

    # The crops of all steps are drawn in advance.
    rows_shape = (recipe.steps, *stack_shape, recipe.batch_size, 1)
    rows = torch.randint(len(tokens), rows_shape, device=DEVICE)
    start_counts = (lengths[rows] - recipe.crop).clamp(0) + 1
    starts = (torch.rand(rows.shape, device=DEVICE) * start_counts).long()
    positions = starts + torch.arange(recipe.crop, device=DEVICE)
    step_masks = positions < lengths[rows]
    step_labels = labels[rows].long().flatten(1)
    step_indices = rows * tokens.shape[1] + positions

    for indices, mask, batch_labels in zip(step_indices, step_masks, step_labels, strict=True):
        x = flat_tokens.index_select(0, indices.flatten()).view(*mask.shape, -1)
        if noise:
            x.add_(torch.randn_like(x[..., :1, :]), alpha=noise)
        optimizer.zero_grad()
        logits = compute_logits(recipe, params, x.flatten(-3, -2), mask).flatten(0, -2)
        loss = functional.cross_entropy(logits, batch_labels)
        total_loss = loss * seeds if stack_shape else loss
        total_loss.backward()
        optimizer.step()
        schedule.step()
    return loss.item()
