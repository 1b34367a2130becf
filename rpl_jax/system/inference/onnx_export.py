"""Converting a scorer of embeddings to ONNX with jax2onnx, and checking the result."""

import json

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from rpl_jax.errors import InputError
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.scorer import Scorer, build_scorer

INPUT_NAME = "embeddings"
OUTPUT_NAME = "scores"
_CHECKED_CLIP_COUNT = 7
# As a fraction of the largest score. Rounding is far below it, and a wrong conversion far above.
_MAX_RELATIVE_ERROR = 1e-3
_LOG_ERRORS_ONLY = 3


def convert_to_onnx(candidates: Candidates, metadata: dict[str, object]) -> bytes:
    """Return the scorer of `candidates` as an ONNX model, with each value of `metadata` as JSON."""
    try:
        import jax2onnx
        import onnx
    except ImportError as error:
        raise InputError(
            "exporting to ONNX needs jax2onnx; install the onnx-export extra of rpl_jax"
        ) from error

    clips = candidates.enrolment.targets[:_CHECKED_CLIP_COUNT]
    expected_scores = candidates.scores(clips)
    score_clip = _trace_to_primitives(build_scorer(candidates), clips.embeddings[0])
    try:
        onnx_model = jax2onnx.to_onnx(
            jax.vmap(score_clip),
            [("clips", clips.dimension)],
            model_name="scorer",
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
        )
        properties = {name: json.dumps(value) for name, value in metadata.items()}
        onnx.helper.set_model_props(onnx_model, properties)
        model_bytes = onnx_model.SerializeToString()
        scores = _run_onnx_model(model_bytes, clips.embeddings)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise _create_conversion_error(str(error).partition("\n")[0]) from error
    max_error = np.abs(scores - expected_scores).max()
    if not max_error <= _MAX_RELATIVE_ERROR * np.abs(expected_scores).max():
        raise _create_conversion_error(f"its scores differ from the model's by {max_error:.3g}")
    return model_bytes


def _trace_to_primitives(scorer: Scorer, embedding: np.ndarray) -> Scorer:
    """Return `scorer` for the shape of `embedding`, as JAX primitives without dead code.

    jax2onnx replaces Flax's layers with primitives that `vmap` cannot batch, and it cannot convert
    the unused random initialization of an NNX module.
    """
    traced = jax.make_jaxpr(scorer)(embedding)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
    return lambda x: jax.core.eval_jaxpr(jaxpr, traced.consts, x)[0]


def _run_onnx_model(model_bytes: bytes, embeddings: np.ndarray) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    session = onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    (scores,) = session.run([OUTPUT_NAME], {INPUT_NAME: embeddings})
    return scores


def _create_conversion_error(cause: str) -> InputError:
    return InputError(f"jax2onnx cannot convert this scorer, so name an .npz file: {cause}")
