"""PyTorch's outputs for the cases. To write them to outputs.npz, with the `parity` extra:

PYTHONPATH=.:tests python -m parity.pytorch_outputs
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from parity import cases, pytorch_encoders
from torch import nn

from benchmarks.pytorch_paper import apply_adapter, sum_losses
from rpl_jax.recipes import TransformerPaper


def run_training(compute_loss, optimizer, batches, scheduler=None):
    """Take one optimizer step for each of `batches`, and return the losses."""
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = compute_loss(batch)
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def compute_paper_outputs():
    case = cases.generate_paper_case()
    embeddings = torch.tensor(case.embeddings)
    labels = torch.tensor(case.labels)
    initial_values = [*case.layers, case.reciprocal_points, case.central_points, [0.0]]
    params = [torch.tensor(value, requires_grad=True) for value in initial_values]
    losses = run_training(
        lambda indices: sum_losses(params, embeddings[indices], labels[indices]),
        torch.optim.SGD(params, 0.01, momentum=0.9, weight_decay=1e-4),
        cases.generate_batch_indices(len(embeddings), 16),
    )
    *layers, reciprocal_points, _, radius = params
    scores = -apply_adapter(layers, embeddings[:10]) @ reciprocal_points.T
    return {"paper losses": losses, "paper scores": scores, "paper radius": radius}


def compute_transformer_outputs():
    clips, labels = cases.generate_frames()
    recipe = TransformerPaper()
    model = nn.ModuleDict(
        {
            "project": nn.Linear(768, recipe.width, bias=False),
            "layer": nn.TransformerEncoderLayer(
                recipe.width, recipe.heads, recipe.hidden, 0, "gelu", norm_first=True
            ),
            "head": nn.Linear(recipe.width, 6, bias=False),
        }
    )
    weights = cases.generate_transformer_weights(recipe.width, recipe.hidden)
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    def compute_logits(indices):
        # Each clip runs separately, so that there is no padding.
        inputs = [model.project(torch.tensor(clips[index]).mean(1)) for index in indices]
        return model.head(torch.stack([model.layer(x).mean(0) for x in inputs]))

    def compute_loss(indices):
        return nn.functional.cross_entropy(compute_logits(indices), torch.tensor(labels[indices]))

    optimizer = torch.optim.AdamW(
        model.parameters(), lr=recipe.learning_rate, weight_decay=recipe.weight_decay
    )
    losses = run_training(
        compute_loss,
        optimizer,
        cases.generate_batch_indices(len(clips), recipe.batch_size),
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, cases.STEP_COUNT),
    )
    return {"transformer losses": losses, "transformer logits": compute_logits(range(len(clips)))}


def run_encoder(name, path, waveform):
    with torch.no_grad():
        if path.is_dir():
            return pytorch_encoders.run_hugging_face(path, waveform)
        return pytorch_encoders.NETWORKS[name](torch.load(path), waveform)


def compute_outputs():
    outputs = compute_paper_outputs() | compute_transformer_outputs()
    for name, write_checkpoint in cases.CHECKPOINT_WRITERS.items():
        with tempfile.TemporaryDirectory() as directory:
            path = write_checkpoint(Path(directory))
            for index, clip in enumerate(cases.CLIPS):
                output = run_encoder(name, path, clip)
                has_frames = output.ndim > 1
                outputs[f"{name} {index}"] = output[:: cases.FRAME_STEP] if has_frames else output
    return {name: tensor.detach().numpy() for name, tensor in outputs.items()}


if __name__ == "__main__":
    np.savez(Path(__file__).with_name("outputs.npz"), **compute_outputs())
