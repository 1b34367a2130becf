"""An ONNX speaker model as an encoder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.reading import translate_read_errors
from rpl_jax.data.audio.waveform import Waveform
from rpl_jax.errors import InputError

# In protobuf's wire format: an entry whose key is "location", up to the length of its value.
_EXTERNAL_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")


class OnnxModel:
    """A model over Kaldi's filter bank, as WeSpeaker, 3D-Speaker and sherpa-onnx export it."""

    def __init__(self, path: Path) -> None:
        try:
            import onnxruntime
        except ImportError as error:
            raise InputError(f"{path}: needs ONNX Runtime; run: pip install onnxruntime") from error
        from rpl_jax.encoders.nets.features import MEL_COUNT, FilterBank
        from rpl_jax.encoders.runner import Runner

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The runner has a thread for each core.
        with translate_read_errors(path, "an ONNX model"):
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        model_input, *extra_inputs = session.get_inputs()
        metadata = session.get_modelmeta().custom_metadata_map
        sample_rate = metadata.get("sample_rate", "16000")
        if extra_inputs or model_input.shape[2:] != [MEL_COUNT] or sample_rate != "16000":
            raise InputError(
                f"{path}: must take only (batch, frames, {MEL_COUNT}) filter banks of 16 kHz "
                "audio; for any other input, pass a function to rpl_jax.register_encoder"
            )
        is_wespeaker = metadata.get("framework") == "wespeaker" or model_input.name == "feats"
        self._path = path
        self._session = session
        self._input_name = model_input.name
        self._filter_bank_runner = Runner(FilterBank(is_wespeaker=is_wespeaker))

    def __call__(
        self,
        waveforms: Sequence[Waveform],
        *,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> np.ndarray:
        """Return one embedding per waveform, which is the mean over the waveform's chunks."""
        clip_outputs = self._filter_bank_runner(waveforms, self._embed_chunk, precision, placement)
        return np.stack([np.mean(chunk_embeddings, axis=0) for chunk_embeddings in clip_outputs])

    def _embed_chunk(self, filter_bank: np.ndarray) -> np.ndarray:
        with translate_read_errors(self._path, "a speaker model"):
            return self._session.run(None, {self._input_name: filter_bank[None]})[-1].ravel()


def list_external_data(path: Path) -> list[Path]:
    """Return the files that hold the external weights of the ONNX model at `path`."""
    with translate_read_errors(path, "an ONNX model"):
        content = path.read_bytes()
    names = set()
    for match in _EXTERNAL_LOCATION.finditer(content):
        # The length is a varint: 7 bits per byte, least significant first.
        length = sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(match[1]))
        names.add(os.fsdecode(content[match.end() : match.end() + length]))
    return [path.parent / name for name in sorted(names)]
