"""Checkpoints with random weights, in their authors' formats, written without PyTorch.

    load_encoder("campplus", weights=standins.write_speaker_checkpoint(directory, "campplus"))
    load_encoder("mockingjay", weights=standins.write_mockingjay_checkpoint(directory))
    load_encoder(standins.write_wav2vec2_checkpoint(directory, "wavlm"))

The last two are tiny by default. Each `seed` gives different weights. With `seed=None`, each tensor
depends only on its name.
"""

import json
import pickle
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from safetensors.numpy import save_file

from rpl_jax.encoders.nets.campplus import GROWTH_RATE, CamPlusPlus, DenseBlock
from rpl_jax.encoders.nets.eres2netv2 import ERes2NetV2, ERes2NetV2Config
from rpl_jax.encoders.nets.mockingjay import Mockingjay
from rpl_jax.encoders.nets.wav2vec2 import Wav2Vec2, XVector
from rpl_jax.encoders.weights.loader import Weights
from rpl_jax.encoders.weights.wav2vec2_config import Wav2Vec2Config

TINY_TRANSFORMER = {
    "hidden_size": 32,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
}
TINY_WAV2VEC2 = TINY_TRANSFORMER | {
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
    "tdnn_dim": [16, 16, 16, 16, 24],
    "xvector_output_dim": 20,
}


def write_speaker_checkpoint(directory, name, seed=0, **sizes):
    """Write a `campplus` or `eres2netv2` file and return its path. `sizes` apply to the latter."""
    weights = _RandomWeights.from_seed(seed)
    if name == "campplus":
        CamPlusPlus.from_weights(weights)
    else:
        ERes2NetV2.from_weights(weights, ERes2NetV2Config(**sizes))
    return save_torch(weights.generated, Path(directory) / f"{name}.pt")


def patch_campplus_depth(depth=2):
    """Return a context in which CAM++ loads with only the first `depth` layers of each dense block.

    Compiling all 52 layers takes longer than most tests. The feature cache identifies a network by
    its checkpoint, so use one with a `seed` that no test loads at full depth.
    """
    load_block = DenseBlock.from_weights

    def load_shallow_block(*arguments, **options):
        block = load_block(*arguments, **options)
        width = block.transit.kernel.shape[1] - GROWTH_RATE * (len(block.bottlenecks) - depth)
        return DenseBlock(
            bottlenecks=block.bottlenecks[:depth],
            gated_convs=jax.tree.map(lambda leaf: leaf[:depth], block.gated_convs),
            transit=jax.tree.map(lambda leaf: leaf[..., :width], block.transit),
        )

    return mock.patch.object(DenseBlock, "from_weights", load_shallow_block)


def write_wav2vec2_checkpoint(
    directory, model_type="wavlm", *, xvector=False, tiny=True, seed=0, **settings
):
    """Write a Hugging Face checkpoint with `settings` in its config, and return `directory`."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    defaults = {"model_type": model_type}
    if tiny:
        defaults |= TINY_WAV2VEC2
    if xvector:
        defaults |= {"architectures": ["WavLMForXVector"], "use_weighted_layer_sum": True}
    (directory / "config.json").write_text(json.dumps(defaults | settings))
    config = Wav2Vec2Config.from_directory(directory)
    weights = _RandomWeights.from_seed(seed)
    if xvector:
        XVector.from_weights(weights, config)
    else:
        Wav2Vec2.from_weights(weights, config, (config.num_hidden_layers,))
    save_file(weights.generated, directory / "model.safetensors")
    return directory


def write_mockingjay_checkpoint(directory, seed=0, **sizes):
    """Write an s3prl file and return its path. `sizes` override those in `TINY_TRANSFORMER`."""
    config = {
        "transformer": TINY_TRANSFORMER | {"layer_norm_eps": 1e-12} | sizes,
        "task": {"sequence_length": 500},
        "audio": {"target_level": -25, "win_ms": 25, "hop_ms": 10, "n_freq": 201, "n_mels": 80},
    }
    config["audio"]["input"] = {"feat_type": "mel", "log": True, "delta": 0, "cmvn": True}
    weights = _RandomWeights.from_seed(seed, {"Upstream_Config": config})
    Mockingjay.from_weights(weights, (config["transformer"]["num_hidden_layers"],), frames=True)
    tensors = {key.removeprefix("Transformer."): value for key, value in weights.generated.items()}
    content = {"Upstream_Config": config, "Transformer": tensors}
    return save_torch(content, Path(directory) / "mockingjay.ckpt")


def generate_waveforms(*durations, seed=0):
    """Return a noisy, amplitude-modulated tone for each of `durations`, which are in seconds."""
    rng = np.random.default_rng(seed)
    waveforms = []
    for seconds in durations:
        time = np.arange(round(16000 * seconds)) / 16000
        tone = np.sin(rng.uniform(600, 2000) * time) * np.sin(rng.uniform(5, 20) * time)
        waveforms.append((0.2 * tone + 0.02 * rng.standard_normal(len(time))).astype(np.float32))
    return waveforms


def generate_named_weight(name, *shape, rng=None):
    """Return a tensor of a typical scale. Without `rng`, `name` determines it in any NumPy."""
    if rng:
        noise = rng.standard_normal(shape, np.float32)
    else:
        noise = np.random.RandomState([0, zlib.crc32(name.encode())]).standard_normal(shape)
    if len(shape) > 1:
        return np.float32(noise * (len(noise) / noise.size) ** 0.5)
    mean = 1 if name.endswith(("weight", "running_var")) else 0
    return np.float32(noise.clip(-3, 3) / 10 + mean)


def compute_spectrum(waveform):
    """Return the centred log spectrum of `waveform`, as a stand-in for a user's encoder."""
    frames = waveform[: len(waveform) // 512 * 512].reshape(-1, 512)
    log_magnitudes = np.log(np.abs(np.fft.rfft(frames))[:, 1:129].mean(axis=0))
    return log_magnitudes - log_magnitudes.mean()


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def save_torch(content, path):
    """Write nested dicts of float32 arrays in the format of `torch.save`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("archive/data.pkl", "w") as stream:
            pickler = _TorchPickler(stream)
            pickler.dump(content)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3")
        for key, storage in enumerate(pickler.storages):
            archive.writestr(zipfile.ZipInfo(f"archive/data/{key}"), storage.tobytes())
    return path


def lower_for_tpu(program, devices=None):
    """Return the MLIR text of a recorded `program`, lowered for a TPU."""
    jitted = program.jit(devices or jax.devices()[:1])
    return jax.export.export(jitted, platforms=["tpu"])(*program.shapes).mlir_module()


@dataclass(frozen=True)
class _RandomWeights(Weights):
    """Generates each tensor that a network requests, and records it in `generated`."""

    rng: np.random.Generator | None = None
    generated: dict = field(default_factory=dict)

    @classmethod
    def from_seed(cls, seed, saved_object=None):
        rng = None if seed is None else np.random.default_rng(seed)
        return cls(Path(), {}, saved_object, rng=rng)

    def has_prefix(self, prefix):
        return True

    def pop_tensor(self, name, *shape):
        key = self.prefix + name
        self.generated[key] = generate_named_weight(key, *shape, rng=self.rng)
        return self.generated[key].copy()


class _TorchPickler(pickle._Pickler):
    """Pickles each array as a call of `torch._utils._rebuild_tensor_v2` on an external storage."""

    def __init__(self, stream):
        super().__init__(stream, protocol=2)
        self.storages = []

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, np.ndarray):
            super().save(value, save_persistent_id)
            return
        array = np.ascontiguousarray(value, np.float32)
        self.write(b"ctorch._utils\n_rebuild_tensor_v2\n((")
        self.save("storage")
        self.write(b"ctorch\nFloatStorage\n")
        storage_key = str(len(self.storages))
        for argument in (storage_key, "cpu", array.size):
            self.save(argument)
        self.write(pickle.TUPLE + pickle.BINPERSID)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        # The offset, shape, strides, `requires_grad` and backward hooks.
        for argument in (0, array.shape, strides, False, None):
            self.save(argument)
        self.write(pickle.TUPLE + pickle.REDUCE)
        self.storages.append(array)
