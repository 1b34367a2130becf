import argparse
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import standins
from safetensors.numpy import save_file

from rpl_jax import InputError
from rpl_jax.encoders.weights.loader import read_checkpoint

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)


class Payload:
    """Creates the directory `path` if a standard unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_files_are_read_without_executing_code(is_zip, tmp_path):
    torch = pytest.importorskip("torch")
    matrix = torch.from_numpy(MATRIX)
    layer = torch.nn.BatchNorm1d(2)
    checkpoint = {
        "model": {
            "view": matrix.T[1:],
            "float16": matrix.half(),
            "bfloat16": matrix.bfloat16(),
            "norm.gamma": torch.nn.Parameter(matrix),
        },
        "state": layer.state_dict(),
        "settings": argparse.Namespace(seed=np.int64(1), sizes={1, 2}, name=b"\xff"),
        "optimiser": torch.optim.Adam(layer.parameters()),
        "payload": Payload(tmp_path / "executed"),
    }
    torch.save(checkpoint, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with read_checkpoint(tmp_path / "a.pt") as weights:
        np.testing.assert_array_equal(weights.pop_tensor("model.view", 2, 2), MATRIX.T[1:])
        for name in ("float16", "bfloat16", "norm.weight"):
            np.testing.assert_array_equal((weights / "model").pop_tensor(name, 2, 3), MATRIX)
        weights.discard_tensors("state.weight", "state.bias", "state.running")
    assert not (tmp_path / "executed").exists()


def test_a_plain_pickle_is_rejected_without_executing_code(tmp_path):
    (tmp_path / "a.pt").write_bytes(pickle.dumps(Payload(tmp_path / "executed")))
    with (
        pytest.raises(InputError, match=r"a\.pt: not a complete"),
        read_checkpoint(tmp_path / "a.pt"),
    ):
        pass
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_safetensors_of_any_precision(dtype, tmp_path):
    save_file({"a": MATRIX.astype(dtype)}, tmp_path / "weights.bin")
    with read_checkpoint(tmp_path / "weights.bin") as weights:
        np.testing.assert_array_equal(weights.pop_tensor("a", 2, 3), MATRIX, strict=True)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"b": MATRIX}, "has no tensor a"),
        ({"a": MATRIX.T}, r"a has shape \(3, 2\), not \(2, 3\)"),
        ({"a": MATRIX, "b": MATRIX}, "unknown tensor.*'b'"),
        ({"a": MATRIX * np.nan}, "NaN"),
    ],
)
def test_a_missing_misshapen_unknown_or_non_finite_tensor_is_an_error(tensors, cause, tmp_path):
    path = standins.save_torch(tensors, tmp_path / "a.pt")
    with pytest.raises(InputError, match=f"a.pt: .*{cause}"), read_checkpoint(path) as weights:
        weights.pop_tensor("a", 2, 3)


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.98])
@pytest.mark.parametrize("save_tensors", [standins.save_torch, save_file])
def test_a_truncated_file_is_an_error(save_tensors, kept_fraction, tmp_path):
    path = tmp_path / "a.pt"
    save_tensors({"a": MATRIX}, path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(InputError, match="not a complete"), read_checkpoint(path) as weights:
        weights.pop_tensor("a", 2, 3)
