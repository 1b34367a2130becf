"""Writing a model's scorer and thresholds to one file that runs without this library."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.writing import PathLike, check_output, write_file_atomically
from rpl_jax.errors import InputError
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.scorer import build_batch_scorer, supports_symbolic_time
from rpl_jax.system.inference.onnx_export import convert_to_onnx
from rpl_jax.system.interface import ModelLike

PLATFORMS = ("cpu", "cuda", "tpu")
# JSON has no infinity, and this value gives the same decisions.
_MAX_THRESHOLD = float(np.finfo(np.float32).max)


def export_scorer(
    model: ModelLike, path: PathLike, *, frame_count: int | None, overwrite: bool
) -> None:
    """Write the scorer of `model` to `path`, in the format that its suffix names."""
    suffix = check_output(path, overwrite=overwrite).suffix.lower()
    if suffix not in (".npz", ".onnx"):
        raise InputError(f"{path}: the name of an exported scorer must end in .npz or .onnx")
    candidates = model.candidates
    if suffix == ".onnx" and model.recipe.needs_frames:
        raise InputError(f"{path}: a recipe that reads frames has no ONNX form; name an .npz file")
    input_shape = _resolve_input_shape(candidates, frame_count)
    metadata = _collect_metadata(model)
    # ONNX does not use the result, but this reports untraceable code more clearly than jax2onnx.
    with _omit_source_locations():
        exported = _trace_scorer(candidates, input_shape)
    with write_file_atomically(path, overwrite=overwrite, private=True) as temporary_path:
        if suffix == ".onnx":
            temporary_path.write_bytes(convert_to_onnx(candidates, metadata))
        else:
            _write_npz(temporary_path, exported, metadata)


def _resolve_input_shape(candidates: Candidates, frame_count: int | None) -> str:
    """Return the symbolic shape of the scorer's input."""
    recipe = candidates.recipe
    targets = candidates.enrolment.targets
    if not (recipe.needs_frames and targets.frames):
        if frame_count is not None:
            raise InputError(f"{frame_count=} has no effect on a recipe that reads embeddings")
        return f"clips, {targets.dimension}"
    if frame_count is not None:
        require_integer("frame_count", frame_count, minimum=1)
    elif not supports_symbolic_time(recipe):
        raise InputError(
            "this recipe defines its own features or per_clip, so it is exported for one clip "
            "length; pass --frame-count (frame_count=)"
        )
    first_frame = np.atleast_2d(targets.frames[0][0])
    layer_count, width = first_frame.shape
    return f"clips, {frame_count or 'time'}, {layer_count}, {width}"


def _collect_metadata(model: ModelLike) -> dict[str, object]:
    """Return the JSON values that turn the scores of `model` into decisions."""
    thresholds = [model.thresholds.get(speaker, -np.inf) for speaker in model.speakers]
    metadata: dict[str, object] = {
        "speakers": list(model.speakers),
        "thresholds": np.clip(thresholds, -_MAX_THRESHOLD, _MAX_THRESHOLD).tolist(),
    }
    confidence = model.confidence
    if confidence and model.threshold is not None:
        intercept = confidence.shift_scores(-model.threshold).offset
        metadata["log_odds"] = [confidence.score_weight, intercept]
    encoder = model.enrolment.targets.encoder
    if encoder:
        metadata["encoder"] = dict(encoder)
    return metadata


def _trace_scorer(candidates: Candidates, input_shape: str) -> jax.export.Exported:
    """Lower the scorer of `candidates` for `PLATFORMS`, or raise InputError if it is host code."""
    input_type = jax.ShapeDtypeStruct(jax.export.symbolic_shape(input_shape), np.float32)
    scorer = jax.jit(build_batch_scorer(candidates))
    try:
        return jax.export.export(scorer, platforms=PLATFORMS)(input_type)
    except (AttributeError, IndexError, NotImplementedError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            "the scorer cannot be exported; the recipe's features, score, per_clip and fusion must "
            f"use only jax.numpy, and read only the table's embeddings or frames: {cause}"
        ) from error


@contextmanager
def _omit_source_locations() -> Iterator[None]:
    """Keep this machine's file paths out of the programs that are lowered in this block."""
    # The limit applies only to full tracebacks.
    options = {
        "jax_include_full_tracebacks_in_locations": True,
        "jax_traceback_in_locations_limit": 0,
    }
    with ExitStack() as exit_stack:
        for name, value in options.items():
            exit_stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield


def _write_npz(path: Path, exported: jax.export.Exported, metadata: dict[str, object]) -> None:
    arrays = {
        name: np.array(json.dumps(value) if isinstance(value, dict) else value)
        for name, value in metadata.items()
    }
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, scorer=np.array(exported.serialize()), **arrays)
