"""Locating weights, identifying them from a record, and selecting layers."""

import hashlib
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np
import pytest
import standins
from safetensors.numpy import load_file, save_file

from rpl_jax import InputError, load_encoder
from rpl_jax.encoders.architectures import CAMPPLUS, ENCODERS, Architecture
from rpl_jax.encoders.weights import checkpoints

WEIGHTS = b"PK\x03\x04weights"
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
COMMIT = "a" * 40
NEWER_COMMIT = "b" * 40
CLIPS = standins.generate_waveforms(1)


class Response(NamedTuple):
    status: int
    body: bytes = b""
    # The number of bytes that Content-Length declares in excess of `body`.
    missing_byte_count: int = 0


@pytest.fixture
def modelscope(empty_cache, monkeypatch):
    """A mock ModelScope server on the loopback interface, which sends its `responses` in order."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_paths.append(self.path)
            response = server.responses.pop(0)
            self.send_response(response.status)
            self.send_header("Content-Length", len(response.body) + response.missing_byte_count)
            self.end_headers()
            self.wfile.write(response.body)

        def log_message(self, *args):
            pass

    source = CAMPPLUS._replace(sha256=DIGEST)
    architecture = Architecture(source.find_checkpoint, "campplus", has_frames=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_paths = []
        server.cache_path = empty_cache / "weights" / source.file
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        host = f"http://127.0.0.1:{server.server_port}"
        url = checkpoints.MODELSCOPE_URL.replace("https://www.modelscope.cn", host)
        monkeypatch.setitem(ENCODERS, "campplus", architecture)
        monkeypatch.setattr(checkpoints, "MODELSCOPE_URL", url)
        monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def publish_revision(repository, commit, **settings):
    """Add `commit` to a cached `repository` as its main revision, and return its directory."""
    (repository / "refs/main").write_text(commit)
    # These markers record that the hub has no preprocessor config.
    marker_directory = repository / ".no_exist" / commit
    marker_directory.mkdir(parents=True, exist_ok=True)
    for name in ("preprocessor_config.json", "processor_config.json"):
        (marker_directory / name).touch()
    return standins.write_wav2vec2_checkpoint(repository / "snapshots" / commit, **settings)


def test_a_download_is_pinned_retried_silent_cached_and_repaired(modelscope, capfd):
    complete = Response(200, WEIGHTS)
    truncated = Response(200, WEIGHTS[:5], missing_byte_count=6)
    modelscope.responses = [Response(503), truncated, complete, complete]
    load_encoder()
    modelscope.cache_path.write_bytes(WEIGHTS[:5])
    load_encoder()
    record = {"name": "campplus", "sha256": DIGEST, "weights": None, "layers": None}
    assert dict(load_encoder().record) == record
    assert modelscope.request_paths[0].endswith("/resolve/v1.0.0/campplus_cn_en_common.pt")
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "response", "cause"),
    [
        ("campplus", Response(404), "HTTPError"),
        ("campplus", Response(200, WEIGHTS + b"!"), "wrong checksum"),
        ("eres2netv2", Response(200, b"<html>Sign in</html>"), "a web page, not a checkpoint"),
    ],
)
def test_a_failed_download_suggests_alternatives(modelscope, name, response, cause):
    modelscope.responses = [response] * 3
    with pytest.raises(InputError, match=f"{cause}.*--weights.*, mockingjay, logmel"):
        load_encoder(name)
    assert not list(modelscope.cache_path.parent.iterdir())


def test_an_offline_cache_with_only_a_pytorch_file(hub_repository, tmp_path):
    snapshot = publish_revision(hub_repository, COMMIT)
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    record = load_encoder("some/model").record
    assert record["weights"] is None
    assert record["revision"] == COMMIT
    assert record["file"] == "pytorch_model.bin"
    copy_path = shutil.copy(snapshot / "pytorch_model.bin", tmp_path / "copy.bin")
    assert load_encoder(**record.replace(weights=copy_path)).record["sha256"] == record["sha256"]
    with pytest.raises(InputError, match=r"cannot download other/model.*--weights.*campplus"):
        load_encoder("other/model")


def test_a_record_stays_valid_after_a_new_revision_and_a_second_format(hub_repository):
    snapshot = publish_revision(hub_repository, COMMIT)
    (snapshot / "model.safetensors").rename(snapshot / "pytorch_model.bin")
    record = load_encoder("some/model").record
    publish_revision(hub_repository, COMMIT, seed=1)
    assert load_encoder("some/model", sha256=record["sha256"]).record == record
    publish_revision(hub_repository, NEWER_COMMIT, seed=2, hidden_size=16)
    assert load_encoder(**record).embed(CLIPS).shape == (1, 64)
    assert load_encoder("some/model").record["revision"] == NEWER_COMMIT


def test_sharded_weights_with_a_task_head_and_no_key_prefix(hub_repository):
    snapshot = publish_revision(hub_repository, COMMIT, model_type="hubert")
    expected = load_encoder(snapshot).embed(CLIPS)
    tensors = load_file(snapshot / "model.safetensors")
    (snapshot / "model.safetensors").unlink()
    tensors = {key.removeprefix("hubert."): tensor for key, tensor in tensors.items()}
    tensors["final_proj.weight"] = np.ones((4, 32), np.float32)

    def write_shards():
        weight_map = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(tensors)}
        for shard_name in set(weight_map.values()):
            shard = {key: tensors[key] for key in tensors if weight_map[key] == shard_name}
            save_file(shard, snapshot / shard_name)
        shard_index = {"metadata": {}, "weight_map": weight_map}
        (snapshot / "model.safetensors.index.json").write_text(json.dumps(shard_index))

    write_shards()
    for name in (snapshot, "some/model"):
        np.testing.assert_array_equal(load_encoder(name).embed(CLIPS), expected)
    tensors["encoder.extra.weight"] = np.ones(4, np.float32)
    write_shards()
    with pytest.raises(InputError, match=r"unknown tensor.*encoder\.extra"):
        load_encoder(snapshot).embed(CLIPS)


def test_the_sizes_of_eres2netv2_are_inferred_from_its_checkpoint(tmp_path):
    sizes = {"channels": 16, "depths": (1, 2, 1, 1), "dimension": 8}
    w24s4ep4 = {"base_width": 24, "scale": 4, "expansion": 4}
    weights = standins.write_speaker_checkpoint(tmp_path, "eres2netv2", **sizes, **w24s4ep4)
    (actual,) = load_encoder("eres2netv2", weights=weights).embed(standins.generate_waveforms(1.3))
    # The output of 3D-Speaker's implementation with these weights.
    expected = [0.23032, 0.28635, 0.60749, 1.31988, 0.0669, -0.02773, 0.08958, -0.54682]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_record_locates_and_verifies_local_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = load_encoder(standins.write_wav2vec2_checkpoint("first"), layers=range(2)).record
    monkeypatch.chdir(tmp_path.parent)
    assert load_encoder(**json.loads(json.dumps(dict(record)))).record == record

    moved_path = (tmp_path / "first").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"first: no such file or directory.*--weights"):
        load_encoder(**record)
    assert load_encoder(**record.replace(weights=moved_path)).record["sha256"] == record["sha256"]
    different_weights = standins.write_wav2vec2_checkpoint(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match=r"not the expected weights.*--weights"):
        load_encoder(**record.replace(weights=different_weights))


def test_transformers_is_imported_only_for_wav2vec2_and_prints_nothing(tmp_path):
    code = (
        "import sys, rpl_jax; sys.modules['torch'] = None;"
        "rpl_jax.load_encoder('mockingjay', weights=sys.argv[1]);"
        "print({'jax', 'transformers', 'huggingface_hub'} & set(sys.modules));"
        "rpl_jax.load_encoder(sys.argv[2])"
    )
    paths = [
        standins.write_mockingjay_checkpoint(tmp_path),
        standins.write_wav2vec2_checkpoint(tmp_path),
    ]
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert result.stdout == "set()\n"
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("layers", "frames", "expected_layers"),
    [(None, False, (3,)), (None, True, (1, 2, 3, 4)), ((0,), True, (0,)), ((5, 2), False, (5, 2))],
)
def test_no_layer_after_the_last_output_layer_is_loaded(layers, frames, expected_layers, tmp_path):
    standins.write_wav2vec2_checkpoint(tmp_path, num_hidden_layers=12)
    network = load_encoder(tmp_path, layers=layers).params(frames=frames)
    assert network.output_layers == expected_layers
    assert len(network.layers) == max(expected_layers)


def test_invalid_names_weights_and_configs_are_rejected(tmp_path):
    directory = standins.write_wav2vec2_checkpoint(tmp_path / "wavlm")
    wavlm_weights = directory / "model.safetensors"
    mockingjay_weights = standins.write_mockingjay_checkpoint(tmp_path)

    def assert_rejected(cause, name, **options):
        with pytest.raises(InputError, match=cause):
            load_encoder(name, **options).frames(CLIPS)

    assert_rejected("no such encoder or directory; use campplus", "campplsu")
    assert_rejected("logmel has no weights", "logmel", weights=wavlm_weights)
    assert_rejected(r"layers 0 to 4, not \[5\]", directory, layers=[5])
    assert_rejected(
        r"layers 0 to 4, not \[-1\]", "mockingjay", weights=mockingjay_weights, layers=[-1]
    )
    assert_rejected(
        "has no frames or layers; for those use mockingjay", "campplus", weights=wavlm_weights
    )
    assert_rejected("not a log-mel Mockingjay checkpoint", "mockingjay", weights=wavlm_weights)
    config = {"transformer": {"share_layer": True}, "audio": {"input": {}}}
    shared_layer_weights = standins.save_torch({"Config": config}, tmp_path / "shared.ckpt")
    assert_rejected("share_layer is True", "mockingjay", weights=shared_layer_weights)
    with pytest.raises(InputError, match="is it for another --encoder"):
        load_encoder("campplus", weights=wavlm_weights).embed(CLIPS)
    (directory / "config.json").write_text('{"model_type": "whisper"}')
    assert_rejected("model_type is 'whisper', but must be 'wav2vec2' or", directory)
    (directory / "config.json").unlink()
    assert_rejected(r"needs the model's config\.json", directory)
