"""Features that are cached by hidden state, so that another selection of layers reuses them.

A clip has an entry with the frames of each layer, if frames were requested. It also has one entry
of moments: for each chunk, each layer's mean over time and its covariance with each layer that was
extracted with it. These give the embedding of any subset of those layers, without their frames.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations_with_replacement, product
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.data.audio.waveform import Waveform
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.frames import ClipFrames, pool_frames, split_frames
from rpl_jax.encoders.encoder import Encoder, load_recorded_encoder
from rpl_jax.encoders.feature_cache import FeatureCache, Features
from rpl_jax.encoders.hidden_states import Layers, get_prefetched_layers

if TYPE_CHECKING:
    from rpl_jax.encoders.runner import Runner

_FRAMES_PREFIX = "frames of layer "

LayerFrames = dict[int, Float[np.ndarray, "time width"]]


class LayerRequest(NamedTuple):
    """The features to assemble, and the encoder that extracts them."""

    encoder: Encoder
    record: EncoderRecord
    layers: Layers
    keep_frames: bool
    precision: Precision
    placement: Placement | None


class _CachedClip(NamedTuple):
    moments: Features
    frames: LayerFrames


class LayerCache:
    """A view of `cache` that assembles the features of `request` from those of single layers."""

    def __init__(self, cache: FeatureCache, request: LayerRequest) -> None:
        self._cache = cache
        self._request = request
        self._runners: dict[Layers, Runner] = {}

    def get(self, key: str) -> Features | None:
        """Return the features of the clip with `key`, or None if a layer must be extracted."""
        layers = self._request.layers
        clip = self._read_clip(key, [layers])
        if clip.frames.keys() == set(layers) and not _has_moments(clip.moments, layers):
            clip = clip._replace(moments=_add_frame_moments(clip))
        if self._list_missing_layers(clip, [layers]):
            return None
        return self._assemble_features(clip) | {"measured": clip.moments["measured"]}

    def update(self, entries: Mapping[str, Features]) -> None:
        """Store the moments and the new frames in `entries`, which `extract_features` returned."""
        stored: dict[str, Features] = {}
        for key, features in entries.items():
            for name, array in features.items():
                if name.startswith(_FRAMES_PREFIX):
                    stored[f"{key} {name}"] = {"frames": np.ascontiguousarray(array)}
                elif name not in ("embedding", "frames"):
                    stored.setdefault(key, {})[name] = array
        self._cache.update(stored)

    def extract_features(self, waveforms: Mapping[str, Waveform]) -> list[Features]:
        """Return the features of `waveforms`, which are by key. Cached layers are not extracted."""
        layer_sets = [self._request.layers, *get_prefetched_layers()]
        clips = {key: self._read_clip(key, layer_sets) for key in waveforms}
        keys_by_pass: dict[tuple[Layers, bool], list[str]] = {}
        for key, clip in clips.items():
            # Nothing is missing if another process has just cached the clip.
            layers = self._list_missing_layers(clip, layer_sets) or self._request.layers
            needs_frames = self._request.keep_frames or bool(clip.frames)
            keys_by_pass.setdefault((layers, needs_frames), []).append(key)
        features: dict[str, Features] = {}
        for (layers, needs_frames), keys in keys_by_pass.items():
            extract = self._extract_frames if needs_frames else self._extract_moments
            outputs = extract(layers, [waveforms[key] for key in keys], map(clips.pop, keys))
            features.update(zip(keys, outputs, strict=True))
        return [features[key] for key in waveforms]

    def _read_clip(self, key: str, layer_sets: Sequence[Layers]) -> _CachedClip:
        """Return the clip's moments, and any frames that `layer_sets` need in addition."""
        clip = _CachedClip(self._cache.get(key) or {}, {})
        if clip.moments:
            for layer in self._list_missing_layers(clip, layer_sets):
                entry = self._cache.get(f"{key} {_FRAMES_PREFIX}{layer}")
                if entry:
                    clip.frames[layer] = entry["frames"]
        return clip

    def _list_missing_layers(self, clip: _CachedClip, layer_sets: Sequence[Layers]) -> Layers:
        required_layers = {
            layer
            for layers in layer_sets
            if self._request.keep_frames or not _has_moments(clip.moments, layers)
            for layer in layers
        }
        return tuple(sorted(required_layers - clip.frames.keys()))

    def _extract_moments(
        self, layers: Layers, waveforms: list[Waveform], clips: Iterable[_CachedClip]
    ) -> list[Features]:
        """Reduce each chunk as it is encoded, so that memory does not grow with the layers."""
        outputs = self._run_network(
            layers, waveforms, lambda frames: _compute_moments(_unstack_layers(frames, layers))
        )
        features = []
        for clip, chunk_moments in zip(clips, outputs, strict=True):
            moments = _concatenate_chunks(chunk_moments) | clip.moments
            features.append(moments | self._assemble_features(_CachedClip(moments, {})))
        return features

    def _extract_frames(
        self, layers: Layers, waveforms: list[Waveform], clips: Iterable[_CachedClip]
    ) -> list[Features]:
        outputs = self._run_network(layers, waveforms, np.asarray)
        features = []
        for clip, chunks in zip(clips, outputs, strict=True):
            frame_counts = np.array([len(chunk) for chunk in chunks])
            new_frames = _unstack_layers(np.concatenate(chunks), layers)
            chunks.clear()
            clip = _CachedClip(
                {"frame counts": frame_counts} | clip.moments, clip.frames | new_frames
            )
            clip = clip._replace(moments=_add_frame_moments(clip))
            features.append(clip.moments | self._assemble_features(clip))
            if self._request.keep_frames:
                features[-1] |= {f"{_FRAMES_PREFIX}{layer}": new_frames[layer] for layer in layers}
        return features

    def _run_network[Output](
        self, layers: Layers, waveforms: list[Waveform], reduce: Callable[[ClipFrames], Output]
    ) -> list[list[Output]]:
        """Return `reduce` of the hidden states `layers`, for each chunk of each waveform."""
        from rpl_jax.encoders.runner import Reducer, Runner

        request = self._request
        if layers not in self._runners:
            encoder = request.encoder
            if layers != request.layers:
                encoder = load_recorded_encoder(request.record.replace(layers=layers))
            self._runners[layers] = Runner(encoder.params(frames=bool(request.record.frames)))
        runner = self._runners[layers]
        outputs = runner(waveforms, cast(Reducer, reduce), request.precision, request.placement)
        return cast(list[list[Output]], outputs)

    def _assemble_features(self, clip: _CachedClip) -> Features:
        layers = self._request.layers
        if self._request.keep_frames:
            frames = np.stack([clip.frames[layer] for layer in layers], axis=1)
            return {"embedding": pool_frames(frames), "frames": frames}
        return {"embedding": _pool_moments(clip.moments, layers, bool(self._request.record.frames))}


def find_output_layers(encoder: Encoder, frames: bool, cache: FeatureCache) -> Layers:
    """Return the hidden states that `encoder` outputs, which are none for any other output."""
    if encoder.record.layers or not encoder.has_frames:
        return encoder.record.layers or ()
    # Only the loaded network has the default layers, and cached clips should not need it.
    key = str(compute_fingerprint("default layers", encoder.fingerprint, frames))
    entry = cache.get(key)
    if not entry:
        layers = getattr(encoder.params(frames=frames), "output_layers", ())
        entry = {"layers": np.array(layers, np.int64)}
        if layers:
            cache.update({key: entry})
    return tuple(entry["layers"].tolist())


def _get_covariance_name(first_layer: int, second_layer: int) -> str:
    return f"covariance {min(first_layer, second_layer)} {max(first_layer, second_layer)}"


def _has_moments(moments: Features, layers: Layers) -> bool:
    return all(_get_covariance_name(*pair) in moments for pair in product(layers, layers))


def _unstack_layers(frames: ClipFrames, layers: Layers) -> LayerFrames:
    return {layer: frames[:, index] for index, layer in enumerate(layers)}


def _compute_moments(frames: LayerFrames) -> Features:
    """Return the moments of one chunk's `frames`."""
    moments = {"frame counts": np.array(len(next(iter(frames.values()))))}
    deviations = {}
    for layer, values in frames.items():
        moments[f"mean {layer}"] = values.mean(axis=0)
        deviations[layer] = values - moments[f"mean {layer}"]
    for first, second in combinations_with_replacement(frames, 2):
        covariance = (deviations[first] * deviations[second]).mean(axis=0)
        moments[_get_covariance_name(first, second)] = covariance
    return moments


def _concatenate_chunks(chunk_moments: Sequence[Features]) -> Features:
    return {name: np.stack([chunk[name] for chunk in chunk_moments]) for name in chunk_moments[0]}


def _add_frame_moments(clip: _CachedClip) -> Features:
    """Return the moments of `clip` and those of its frames. A cached value is never changed."""
    frame_counts = clip.moments["frame counts"]
    layer_chunks = [split_frames(frames, frame_counts) for frames in clip.frames.values()]
    chunk_moments = [
        _compute_moments(dict(zip(clip.frames, chunk, strict=True)))
        for chunk in zip(*layer_chunks, strict=True)
    ]
    return _concatenate_chunks(chunk_moments) | clip.moments


def _pool_moments(moments: Features, layers: Layers, is_pooled_over_clip: bool) -> np.ndarray:
    """Return `pool_frames` of the whole clip, or else its mean over chunks as `Encoder.embed`."""
    means = np.mean([moments[f"mean {layer}"] for layer in layers], axis=0)
    covariances = [moments[_get_covariance_name(*pair)] for pair in product(layers, layers)]
    variances = np.mean(covariances, axis=0).clip(min=0)
    if not is_pooled_over_clip:
        return np.hstack([means, np.sqrt(variances)]).mean(axis=0)
    weights = moments["frame counts"]
    mean = np.average(means, axis=0, weights=weights)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=weights)
    return np.concatenate([mean, np.sqrt(variance)], dtype=np.float32)
