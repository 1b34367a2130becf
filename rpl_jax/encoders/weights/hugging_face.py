"""Locating the files of a wav2vec 2.0, HuBERT or WavLM checkpoint, through `transformers`."""

import re
from pathlib import Path

from rpl_jax.core.reading import translate_read_errors
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.encoders.hidden_states import resolve_layers
from rpl_jax.encoders.weights.checkpoints import Checkpoint, find_local_files, select_checkpoint
from rpl_jax.encoders.weights.download import fetch_hub_files, fetch_optional_file
from rpl_jax.encoders.weights.wav2vec2_config import (
    PREPROCESSOR_FILES,
    Wav2Vec2Config,
    import_transformers,
)
from rpl_jax.errors import InputError

HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
SHARD_INDEX_FILES = tuple(f"{name}.index.json" for name in WEIGHT_FILES)
CHECKPOINT_FILES = WEIGHT_FILES + SHARD_INDEX_FILES


def find_checkpoint(requested: EncoderRecord, local_path: Path | None) -> Checkpoint:
    """Return the checkpoint at `local_path`, or else the one on the hub that `requested` names.

    A repository may hold the weights in several formats, each as one file or as shards.
    """
    config = _find_config(requested, local_path)
    resolve_layers(requested.name, requested.layers, config.num_hidden_layers, frames=True)
    hub = import_transformers().utils.hub

    def build_checkpoint(path: Path) -> Checkpoint:
        files = [path]
        if path.name in SHARD_INDEX_FILES:
            source = str(path.parent) if local_path else requested.name
            with translate_read_errors(path, "a shard index"):
                shards, _ = hub.get_checkpoint_shard_files(source, path, revision=path.parent.name)
            files = list(map(Path, shards))
        hub_file = None if local_path else path
        return Checkpoint.from_files(files, hub_file).replace(config=config)

    if local_path:
        paths = iter(find_local_files(local_path, CHECKPOINT_FILES))
    else:
        names = [requested.file] if requested.file else CHECKPOINT_FILES
        paths = fetch_hub_files(hub.cached_file, requested.name, names, requested.revision)
    # `map` is lazy, so no format after the first match is downloaded or hashed.
    return select_checkpoint(map(build_checkpoint, paths), requested.sha256)


def _find_config(requested: EncoderRecord, local_path: Path | None) -> Wav2Vec2Config:
    """Return the config in the directory of the local weights, or else the hub's."""
    if local_path:
        weights_path = find_local_files(local_path, CHECKPOINT_FILES)[0]
        if weights_path.with_name("config.json").exists():
            return Wav2Vec2Config.from_directory(weights_path.parent)
        if not HUB_ID_PATTERN.fullmatch(requested.name):
            raise InputError(f"{weights_path}: needs the model's config.json in the same directory")
    fetch = import_transformers().utils.cached_file
    config_path = next(fetch_hub_files(fetch, requested.name, ["config.json"], requested.revision))
    snapshot_directory = config_path.parent
    commit = snapshot_directory.name
    for name in PREPROCESSOR_FILES:
        if fetch_optional_file(fetch, requested.name, name, commit):
            break
    return Wav2Vec2Config.from_directory(snapshot_directory)
