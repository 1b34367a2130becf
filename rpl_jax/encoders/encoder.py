"""The interface to every encoder. JAX and the tensors are loaded only when audio arrives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
from jaxtyping import Float32
from numpy.typing import ArrayLike

from rpl_jax.core.compilation_cache import prefetch_program
from rpl_jax.core.download import DownloadError
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.data.audio.waveform import SAMPLE_RATE
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.frames import pool_frames
from rpl_jax.data.vectors import normalize_rows
from rpl_jax.encoders.architectures import DEFAULT_ENCODER, ENCODERS, WAV2VEC2, Architecture
from rpl_jax.encoders.custom import FunctionEncoder, register_encoder
from rpl_jax.encoders.onnx_model import OnnxModel, list_external_data
from rpl_jax.encoders.weights.checkpoints import Checkpoint, find_local_files, select_checkpoint
from rpl_jax.encoders.weights.hugging_face import HUB_ID_PATTERN
from rpl_jax.errors import InputError

if TYPE_CHECKING:
    import jax
    from jaxtyping import PyTree

    from rpl_jax.encoders.runner import Runner

MIN_SAMPLES = SAMPLE_RATE // 4
# Above this amplitude, a power spectrum overflows float32.
MAX_AMPLITUDE = 1e12


class EmbedFunction(Protocol):
    """The `embed` method of an encoder that is not a single built-in network."""

    def __call__(
        self, waveforms: Sequence[np.ndarray], *, precision: Precision, placement: Placement | None
    ) -> np.ndarray: ...


@dataclass(frozen=True)
class Encoder:
    """A frozen network over mono 16 kHz waveforms. Create one with `load_encoder`.

    Attributes:
        record: The encoder's identity. `load_encoder(**record)` returns the same encoder.
        has_frames: Whether the encoder outputs frame features, which `frames` requires.
        min_samples: The length of the shortest waveform that it accepts.
        fingerprint: A hash of everything that its output depends on, or None if that cannot be
            established.
    """

    record: EncoderRecord
    has_frames: bool
    min_samples: int
    # Exactly one of these two is set. Each loads its model on the first call.
    _runner: Callable[[bool], "Runner"] | None = field(compare=False, repr=False)
    _foreign: Callable[[], EmbedFunction] | None = field(default=None, compare=False, repr=False)
    fingerprint: str | None = field(default=None, repr=False)

    def embed(
        self,
        waveforms: Sequence[np.ndarray],
        *,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> Float32[np.ndarray, "clips dim"]:
        """Return one embedding per waveform.

        A long waveform is split into chunks, and its embedding is the mean of theirs.

        Args:
            waveforms: Mono 16 kHz waveforms of at least `min_samples` samples each.
            precision: The precision of the matrix products in a built-in network.
            placement: The devices and threads that run a built-in network.

        Returns:
            A matrix with one row per waveform.

        Raises:
            InputError: If `waveforms` is empty, if a waveform is too short, not mono or not
                finite, or if the weights cannot be read.
        """
        if len(waveforms) == 0:
            raise InputError("waveforms is empty; pass at least one waveform to embed")
        if self._foreign:
            embed = self._foreign()
            return embed(self._check_waveforms(waveforms), precision=precision, placement=placement)
        runner = self._get_runner(frames=False)
        clip_outputs = runner(self._check_waveforms(waveforms), _pool_output, precision, placement)
        return np.stack([np.mean(chunk_embeddings, axis=0) for chunk_embeddings in clip_outputs])

    def frames(
        self,
        waveforms: Sequence[np.ndarray],
        *,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> list[Float32[np.ndarray, "time layers width"]]:
        """Return the frame features of each waveform.

        Args:
            waveforms: Mono 16 kHz waveforms of at least `min_samples` samples each.
            precision: The precision of the network's matrix products.
            placement: The devices and threads that run the network.

        Returns:
            One array of shape (time, layers, width) per waveform.

        Raises:
            InputError: If `has_frames` is false, if a waveform is too short, not mono or not
                finite, or if the weights cannot be read.
        """
        runner = self._get_runner(frames=True)
        clip_outputs = runner(self._check_waveforms(waveforms), np.asarray, precision, placement)
        return [np.concatenate(chunk_frames) for chunk_frames in clip_outputs]

    def params(self, *, frames: bool = False) -> "PyTree":
        """Return the weights to pass to `apply`.

        Args:
            frames: Whether to return the network for frame features instead of embeddings.

        Returns:
            A pytree of Flax dataclasses, each of which has a `replace` method.

        Raises:
            InputError: If the encoder is not a built-in network, or if `frames` is true and
                `has_frames` is false.
        """
        return self._get_runner(frames).network

    def apply(
        self, params: "PyTree", waveform: "np.ndarray | jax.Array", *, frames: bool = False
    ) -> "jax.Array":
        """Encode one waveform with a pure JAX function, for use under `jit`, `vmap` and `grad`.

        Under `jit`, each waveform length compiles a separate program.

        Args:
            params: The result of `params`, called with the same `frames`, or a modified copy.
            waveform: One mono 16 kHz waveform of at least `min_samples` samples.
            frames: Whether to return the frame features instead of the embedding.

        Returns:
            The embedding, or the frame features with shape (time, layers, width).

        Raises:
            InputError: If `waveform` is not one-dimensional or is too short.
        """
        import jax.numpy as jnp

        if jnp.ndim(waveform) != 1 or len(waveform) < self.min_samples:
            raise InputError(
                f"expected one waveform of {self.min_samples} samples or more, got shape "
                f"{jnp.shape(waveform)}; use jax.vmap for a batch"
            )
        chunk_outputs = params.encode_waveform(jnp.asarray(waveform, jnp.float32))
        if frames:
            return jnp.concatenate(chunk_outputs)
        return jnp.stack([_pool_output(output) for output in chunk_outputs]).mean(axis=0)

    def _get_runner(self, frames: bool) -> "Runner":
        if frames:
            require_frames(self.record.name, self.has_frames)
        if self._runner is None:
            raise InputError(f"{self.record.name} is not one of the built-in networks")
        return self._runner(frames)

    def _check_waveforms(self, waveforms: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Validate `waveforms` and return them as float32 arrays."""
        arrays = [np.asarray(waveform, np.float32) for waveform in waveforms]
        for index, waveform in enumerate(arrays):
            if waveform.ndim != 1:
                raise InputError(f"waveform {index}: expected mono, got shape {waveform.shape}")
            if len(waveform) < self.min_samples:
                raise InputError(
                    f"waveform {index}: {len(waveform) / SAMPLE_RATE:.3f} s is too short; "
                    f"{self.record.name} needs {self.min_samples / SAMPLE_RATE:.3f} s"
                )
            if not -MAX_AMPLITUDE < waveform.min() <= waveform.max() < MAX_AMPLITUDE:
                raise InputError(
                    f"waveform {index}: holds NaN or a sample of magnitude {MAX_AMPLITUDE:g} "
                    "or more"
                )
        return arrays


EncoderLike = (
    str | PathLike[str] | Encoder | Callable[[np.ndarray], ArrayLike] | Sequence["EncoderLike"]
)


def load_encoder(
    name: EncoderLike = DEFAULT_ENCODER,
    *,
    weights: str | PathLike[str] | None = None,
    layers: Sequence[int] | None = None,
    sha256: str | None = None,
    revision: str | None = None,
    file: str | None = None,
    probe: Sequence[float] | None = None,
    parts: Sequence[Mapping[str, Any]] | None = None,
    settings: str | None = None,
) -> Encoder:
    """Return the encoder `name`, and download its weights if they are not cached.

    `load_encoder(**encoder.record)` returns an encoder that is equal to `encoder`.

    Args:
        name: `campplus`, `eres2netv2`, `mockingjay`, `logmel`, or the Hugging Face id or local
            directory of a wav2vec 2.0, HuBERT or WavLM checkpoint. It can also be an `.onnx` file,
            a function of one waveform or its registered name, or a list of encoders to join,
            which can be written as `a+b`.
        weights: A local checkpoint to use instead of the download.
        layers: The hidden states to use, where 0 is the input of the first Transformer layer.
        sha256: The hash that the weights must have.
        revision: The commit, tag or branch to fetch from the Hugging Face hub.
        file: The name of the weights file on the hub, if the repository has several.
        probe: The values that a function must produce for a fixed test signal.
        parts: The records of the encoders to join.
        settings: The settings that a checkpoint's config must have, or the version that a
            function must have.

    Returns:
        The encoder. Its tensors are read when it first receives audio.

    Raises:
        InputError: If the encoder or its weights cannot be found, if it does not match `sha256`,
            `probe` or `settings`, or if an argument does not apply to it.
    """
    options = {
        "weights": weights,
        "layers": layers,
        "sha256": sha256,
        "revision": revision,
        "file": file,
        "settings": settings,
    }
    if isinstance(name, Encoder):
        _reject_options("an encoder that is already loaded", options)
        return name
    if callable(name):
        function_name = getattr(name, "__name__", type(name).__name__)
        register_encoder(function_name, name)
        name = function_name
    if isinstance(name, str) and not parts and not weights and _is_joined_name(name):
        name = name.split("+")

    if parts or isinstance(name, list | tuple):
        require_frames("a joined encoder", layers is None)
        if parts:
            encoders = [load_encoder(**record) for record in parts]
        else:
            encoders = [load_encoder(member) for member in cast(Sequence[EncoderLike], name)]
        encoder = _join_encoders(encoders, weights)
        _reject_options("a joined encoder", options)
        return encoder

    name = str(name)
    if probe or isinstance(ENCODERS.get(name), FunctionEncoder):
        require_frames(name, layers is None)
        _reject_options(f"the function {name}", options, allowed=["settings"])
        return _load_function(_find_function(name), probe, settings)
    if name.lower().endswith(".onnx"):
        require_frames(name, layers is None)
        _reject_options(name, options, allowed=["weights", "sha256"])
        return _load_onnx_model(_expand_path(weights or name), sha256)

    if weights is None and name not in ENCODERS:
        if Path(name).expanduser().exists():
            name = weights = _abbreviate_path(_expand_path(name))
        elif not HUB_ID_PATTERN.fullmatch(name):
            raise InputError(
                f"{name}: no such encoder or directory; use {_describe_alternatives(name)}"
            )
    local_path = None if weights is None else _expand_path(weights)
    requested = EncoderRecord(
        name,
        sha256=sha256,
        weights=_abbreviate_path(local_path) if local_path else None,
        layers=None if layers is None else tuple(map(int, layers)),
        revision=revision,
        file=file,
        settings=settings,
    )
    return _load_built_in(requested, local_path, options)


def load_recorded_encoder(record: EncoderRecord) -> Encoder:
    """Return the encoder of a table's `record`, reusing a network that was loaded recently."""
    if record.function:
        require_frames(record.name, record.layers is None)
        _reject_options(f"the function {record.name}", {"weights": record.weights})
        return _load_function(record.function, record.probe, record.settings)
    if record.parts:
        return _join_encoders(list(map(load_recorded_encoder, record.parts)), record.weights)
    encoder = load_encoder(**record.replace(prepare=None, frames=None, precision=None, other={}))
    if encoder.record.parts:
        return load_recorded_encoder(encoder.record)
    return encoder if encoder.record.function else _reuse_encoder(encoder)


def require_frames(name: str, has_frames: bool) -> None:
    """Raise an InputError about the encoder `name` unless `has_frames` is true."""
    if not has_frames:
        raise InputError(
            f"{name} outputs one embedding per clip and has no frames or layers; for those use "
            "mockingjay, logmel, or a wav2vec 2.0, HuBERT or WavLM checkpoint"
        )


@lru_cache(maxsize=2)
def _reuse_encoder(encoder: Encoder) -> Encoder:
    """Return a recently used encoder equal to `encoder`, whose weights are already in memory."""
    return encoder


def _load_built_in(
    requested: EncoderRecord, local_path: Path | None, options: Mapping[str, object]
) -> Encoder:
    """Return the built-in network for `requested`, with the weights at `local_path` if set."""
    name, layers = requested.name, requested.layers
    architecture = cast(Architecture, ENCODERS.get(name, WAV2VEC2))
    if layers is not None:
        require_frames(name, architecture.has_frames)
    try:
        checkpoint = architecture.find_checkpoint(requested, local_path)
    except DownloadError as error:
        raise InputError(
            f"cannot download {name} ({error}); pass a local copy with --weights, or choose "
            f"another --encoder: {_describe_alternatives(name)}"
        ) from error
    # `revision` and `file` apply to hub checkpoints. They are also accepted with a local path,
    # because a record keeps them when its weights move.
    if not checkpoint.file and not local_path:
        allowed = ["layers", "settings", "sha256"] if checkpoint.files else ["layers", "settings"]
        _reject_options(name, options, allowed)

    config = checkpoint.config
    record = requested.replace(
        sha256=checkpoint.sha256,
        revision=checkpoint.revision,
        file=checkpoint.file,
        settings=config.describe_settings() if config else None,
    )
    _check_settings(record, requested.settings)
    return Encoder(
        record,
        architecture.has_frames,
        min_samples=max(MIN_SAMPLES, config.min_samples) if config else MIN_SAMPLES,
        _runner=cache(partial(_build_runner, architecture.module, checkpoint, layers)),
        fingerprint=compute_fingerprint(
            architecture.module, checkpoint.sha256, layers, record.settings
        ),
    )


def _build_runner(
    module: str, checkpoint: Checkpoint, layers: tuple[int, ...] | None, frames: bool
) -> "Runner":
    """Load only the layers that the frame features need if `frames`, or else the embeddings."""
    import jax

    from rpl_jax.encoders.runner import Runner
    from rpl_jax.encoders.weights.loader import read_checkpoint

    prefetch_program("encode")
    load_network = import_module(f"rpl_jax.encoders.nets.{module}").load
    with read_checkpoint(*checkpoint.files) as weights:
        network = load_network(weights, config=checkpoint.config, layers=layers, frames=frames)
    return Runner(jax.device_put(network))


def _find_function(name: str) -> FunctionEncoder:
    entry = ENCODERS.get(name)
    if not isinstance(entry, FunctionEncoder):
        raise InputError(
            f"the encoder {name} is a user function that is not registered; call "
            f"rpl_jax.register_encoder({name!r}, ...) first"
        )
    return entry


def _load_function(
    function: FunctionEncoder, expected_probe: Sequence[float] | None, expected_settings: str | None
) -> Encoder:
    settings = None if function.version is None else f"version={function.version}"
    record = EncoderRecord(
        function.name, probe=function.compute_probe(), settings=settings, function=function
    )
    if expected_probe and not record.matches(record.replace(probe=tuple(expected_probe))):
        raise InputError(
            f"the encoder {function.name} no longer returns the output that it had when these "
            "embeddings were computed"
        )
    _check_settings(record, expected_settings)
    fingerprint = compute_fingerprint(function.name, settings, record.probe) if settings else None
    return _build_external_encoder(record, lambda: function, fingerprint)


def _load_onnx_model(path: Path, sha256: str | None) -> Encoder:
    (graph_path,) = find_local_files(path, ["model.onnx"])
    graph_only = Checkpoint.from_files([graph_path])
    data_paths = list_external_data(graph_path)
    complete = Checkpoint.from_files([graph_path, *data_paths]) if data_paths else graph_only
    # Models up to format 4, and their tables, record the hash of the graph alone.
    is_legacy_hash = sha256 == graph_only.sha256
    checkpoint = graph_only if is_legacy_hash else select_checkpoint([complete], sha256)
    record = EncoderRecord(graph_path.name, checkpoint.sha256, _abbreviate_path(graph_path))
    return _build_external_encoder(record, cache(lambda: OnnxModel(graph_path)), complete.sha256)


def _join_encoders(encoders: list[Encoder], weights: str | PathLike[str] | None) -> Encoder:
    """Concatenate the unit-length embeddings of `encoders`, which averages their cosines."""
    if weights or len(encoders) < 2:
        raise InputError(
            f"a joined encoder needs two or more encoders and no weights, got {len(encoders)} and "
            f"weights={weights!r}; pass each encoder's weights to a separate load_encoder call"
        )

    def embed_waveforms(
        waveforms: Sequence[np.ndarray], *, precision: Precision, placement: Placement | None
    ) -> np.ndarray:
        embeddings = [
            normalize_rows(encoder.embed(waveforms, precision=precision, placement=placement))
            for encoder in encoders
        ]
        return np.hstack(embeddings)

    records = tuple(encoder.record for encoder in encoders)
    fingerprints = [encoder.fingerprint for encoder in encoders]
    return _build_external_encoder(
        EncoderRecord("+".join(record.name for record in records), parts=records),
        lambda: embed_waveforms,
        fingerprint=compute_fingerprint(fingerprints) if all(fingerprints) else None,
        min_samples=max(encoder.min_samples for encoder in encoders),
    )


def _build_external_encoder(
    record: EncoderRecord,
    load_model: Callable[[], EmbedFunction],
    fingerprint: str | None,
    min_samples: int = MIN_SAMPLES,
) -> Encoder:
    """Return an encoder without frames, whose embeddings come from the result of `load_model`."""
    return Encoder(
        record,
        has_frames=False,
        min_samples=min_samples,
        _runner=None,
        _foreign=load_model,
        fingerprint=fingerprint,
    )


def _is_joined_name(name: str) -> bool:
    """Return whether `name` has the form `a+b` and is neither a registered name nor a path."""
    return "+" in name and name not in ENCODERS and not Path(name).expanduser().exists()


def _reject_options(
    subject: str, options: Mapping[str, object], allowed: Sequence[str] = ()
) -> None:
    """Raise an InputError if any of `options` is set and is not in `allowed`."""
    for name, value in options.items():
        if value is not None and name not in allowed:
            raise InputError(f"{name}={value!r} has no effect on {subject}; omit it")


def _check_settings(record: EncoderRecord, expected: str | None) -> None:
    if expected and record.settings and record.settings != expected:
        raise InputError(
            f"the encoder {record.name} now has {record.settings}, but these embeddings were "
            f"computed with {expected}"
        )


def _describe_alternatives(excluded_name: str) -> str:
    names = ", ".join(name for name in ENCODERS if name != excluded_name)
    return (
        f"{names}, a checkpoint directory, or a Hugging Face id such as facebook/wav2vec2-base-960h"
    )


def _expand_path(path: str | PathLike[str]) -> Path:
    return Path(path).expanduser().absolute()


def _abbreviate_path(path: Path) -> str:
    """Replace the home directory in `path` with `~`, so that a record omits the user's name."""
    home = Path.home()
    is_under_home = home in path.parents[:-1]  # The root does not count as a home directory.
    return f"~/{path.relative_to(home).as_posix()}" if is_under_home else str(path)


def _pool_output(output: np.ndarray) -> np.ndarray:
    """Return the embedding of a chunk's `output`, which is an embedding or frame features."""
    return output if output.ndim == 1 else pool_frames(output)
