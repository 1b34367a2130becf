"""Converting clips to a table: cache lookup, then decoding one window ahead of the encoder."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import batched, compress
from typing import Any, NamedTuple

import numpy as np

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.machine import count_usable_cores, require_memory
from rpl_jax.core.placement import Placement, Precision, resolve_local_devices
from rpl_jax.core.progress import open_progress_bar
from rpl_jax.data.audio.clip import Audio
from rpl_jax.data.audio.clip_errors import ClipErrorCollector
from rpl_jax.data.audio.preparation import SPEECH_LEVEL, measure_nonsilent_seconds, prepare_waveform
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Report, Waveform, check_seconds
from rpl_jax.data.bandwidth import measure_bandwidth
from rpl_jax.data.clips import Clips
from rpl_jax.data.encoder_record import EncoderRecord
from rpl_jax.data.frames import FrameSpool, pool_frames
from rpl_jax.data.table import MEASURED_COLUMNS, Table
from rpl_jax.encoders.architectures import ENCODERS, uses_precision
from rpl_jax.encoders.encoder import load_recorded_encoder, require_frames
from rpl_jax.encoders.feature_cache import Features, OptionalCache
from rpl_jax.encoders.hidden_states import get_prefetched_layers
from rpl_jax.encoders.layer_cache import LayerCache, LayerRequest, find_output_layers
from rpl_jax.encoders.voice_activity import (
    can_detect_speech,
    is_speech_embedding,
    is_speech_waveform,
)
from rpl_jax.errors import InputError

# Increment this when decoding, preparation or an encoder changes its output.
FEATURE_VERSION = 3
# Audio is decoded, encoded and cached in windows of this length, which bounds both the memory and
# the work that an interruption loses.
WINDOW_SECONDS = 600
# On each accelerator, a window has this many times the length, so that it fills several batches.
ACCELERATOR_WINDOW_FACTOR = 4
_MAX_DECODER_THREADS = 16
# A long clip is in memory twice, as float32: decoded, and trimmed.
_BYTES_PER_SECOND = 2 * 4 * SAMPLE_RATE


class _DecodedClip(NamedTuple):
    waveform: Waveform
    bandwidth: float
    speech_seconds: float
    decoder_warnings: list[str]


class Extractor:
    """Computes features with the encoder and the audio preparation that a record specifies."""

    def __init__(
        self,
        requested: EncoderRecord,
        keep_frames: bool,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> None:
        if get_prefetched_layers() and requested.name in ENCODERS:  # Fail before any download.
            require_frames(requested.name, ENCODERS[requested.name].has_frames)
        self._encoder = load_recorded_encoder(requested)
        self._keep_frames = keep_frames
        self._precision = precision
        self._placement = placement
        has_reduced_precision = precision != "float32" and uses_precision(self._encoder.record)
        self.record = self._encoder.record.replace(
            prepare=requested.prepare,
            frames=requested.frames,
            precision=precision if has_reduced_precision else None,
        )
        if requested.frames or get_prefetched_layers():
            require_frames(self.record.name, self._encoder.has_frames)

    @property
    def min_samples(self) -> int:
        return self._encoder.min_samples

    def embed_clips(
        self, clips: Clips, cache: bool | None, skip_bad: bool, report: Report
    ) -> Table:
        """Return the table of `clips`, in their order. Identical audio is encoded once.

        Args:
            clips: The clips to embed.
            cache: Whether to use the feature cache. None uses it for audio files only.
            skip_bad: Whether to report and omit unusable clips instead of raising an error.
            report: The function that receives each warning.
        """
        clip_errors = ClipErrorCollector(skip_bad, report)
        collector = _FeatureCollector()
        is_cacheable = [self.is_cached(audio, cache) for audio in clips.audio]
        with (
            OptionalCache(any(is_cacheable)) as feature_cache,
            open_progress_bar("Embedding", len(clips)) as advance_progress,
        ):
            layer_cache = self._open_layer_cache(feature_cache) if any(is_cacheable) else None
            store = layer_cache or feature_cache
            compute_key = self._compute_layer_cache_key if layer_cache else self.compute_key
            # The key is None for a clip that cannot be read.
            keys = [clip_errors.collect_errors(compute_key, audio) for audio in clips.audio]
            cacheable_keys = set(compress(keys, is_cacheable))
            uncached_audio: dict[str, Audio] = {}
            for key, audio in zip(keys, clips.audio, strict=True):
                if key is None or key in collector or key in uncached_audio:
                    continue
                features = store.get(key) if key in cacheable_keys else None
                if features:
                    collector.add_features(key, features)
                else:
                    uncached_audio[key] = audio

            windows = _plan_windows(uncached_audio, clip_errors)
            clip_errors.report_errors()
            advance_progress(len(clips) - sum(map(len, windows)))
            with closing(self._decode_windows(self._merge_windows(windows))) as window_futures:
                for futures in window_futures:
                    decoded = _await_decoding(futures, clip_errors)
                    for key, clip in decoded.items():
                        for message in clip.decoder_warnings:
                            report(message)
                            cacheable_keys.discard(key)  # Then every run repeats the warning.
                    computed = self._encode_clips(decoded, layer_cache)
                    store.update({key: computed[key] for key in computed if key in cacheable_keys})
                    for key, features in computed.items():
                        collector.add_features(key, features)
                    advance_progress(len(futures))
                    decoded.clear()  # Free the waveforms before the next window is decoded.

        # Only the first of several identical clips was decoded, so only it has an error so far.
        for key, audio in zip(keys, clips.audio, strict=True):
            if key and key not in collector and str(uncached_audio[key]) != str(audio):
                clip_errors.errors.append(f"{audio}: is the same as {uncached_audio[key]}")
        clip_errors.report_errors()
        if not any(key in collector for key in keys):
            raise InputError(f"{clips.source}: none of the clips can be used")
        return collector.build_table(clips, keys, self.record)

    def embed_waveforms(self, waveforms: list[Waveform]) -> np.ndarray:
        """Embed `waveforms` scaled to `SPEECH_LEVEL`, without trimming, checks or the cache."""
        return self._compute_embeddings(
            [waveform * (SPEECH_LEVEL / max(waveform.std(), 1e-9)) for waveform in waveforms]
        )

    def is_cached(self, audio: Audio, cache: bool | None) -> bool:
        """Return whether to use the feature cache for `audio`, given the `cache` option."""
        if cache and not self._encoder.fingerprint:
            raise InputError(
                f"cache=True: nothing shows that the encoder {self.record.name} is unchanged, so "
                "its features cannot be cached; pass a version to rpl_jax.register_encoder"
            )
        is_requested = audio.on_disk if cache is None else cache
        return bool(self._encoder.fingerprint and is_requested)

    def compute_key(self, audio: Audio, *qualifiers: object) -> str:
        """Return the cache key of the features of `audio`, or with `qualifiers` of other data."""
        record = self.record
        options = (record.prepare, record.frames, record.precision, self._keep_frames)
        fingerprint = compute_fingerprint(
            FEATURE_VERSION,
            self._encoder.fingerprint,
            options,
            audio.compute_cache_key(),
            qualifiers,
        )
        return str(fingerprint)

    def _open_layer_cache(self, cache: OptionalCache) -> LayerCache | None:
        """Return the view of `cache` by layer, or None unless the encoder outputs hidden states."""
        layers = find_output_layers(self._encoder, bool(self.record.frames), cache)
        request = LayerRequest(
            self._encoder, self.record, layers, self._keep_frames, self._precision, self._placement
        )
        return LayerCache(cache, request) if layers else None

    def _compute_layer_cache_key(self, audio: Audio) -> str:
        """Return a key like that of `compute_key`, but the same for any layers and pooling."""
        record = self.record
        network = (record.sha256 or record.name, record.settings)
        options = (record.prepare, record.precision)
        return str(
            compute_fingerprint(FEATURE_VERSION, network, options, audio.compute_cache_key())
        )

    def _merge_windows(self, windows: list[dict[str, Audio]]) -> Iterator[dict[str, Audio]]:
        """Yield `windows`, joined for accelerators unless frame features would fill the memory."""
        yield from windows[:1]  # It is decoded while JAX starts.
        group_size = 1
        if len(windows) > 2 and uses_precision(self.record) and not self._encoder.has_frames:
            devices = resolve_local_devices((self._placement or Placement()).checked().devices)
            if not resolve_backend(devices).uses_worker_threads:
                group_size = ACCELERATOR_WINDOW_FACTOR * len(devices)
        for group in batched(windows[1:], group_size):
            yield {key: audio for window in group for key, audio in window.items()}

    def _decode_windows(
        self, windows: Iterable[dict[str, Audio]]
    ) -> Generator[dict[str, Future[_DecodedClip]], None, None]:
        """Yield the futures of each of `windows` once the next window has been submitted."""
        executor = ThreadPoolExecutor(min(_MAX_DECODER_THREADS, count_usable_cores()))
        try:
            futures = None
            for window in windows:
                next_futures = {
                    key: executor.submit(self._decode_clip, audio) for key, audio in window.items()
                }
                if futures:
                    yield futures
                    futures.clear()  # The futures hold the decoded waveforms.
                futures = next_futures
            if futures:
                yield futures
        finally:
            executor.shutdown(cancel_futures=True)

    def _decode_clip(self, audio: Audio) -> _DecodedClip:
        prepare = bool(self.record.prepare)
        decoder_warnings: list[str] = []
        waveform = prepare_waveform(
            audio.decode(decoder_warnings.append), audio, self.min_samples, prepare=prepare
        )
        if can_detect_speech(self.record):
            may_be_speech = True  # `_measure_clip` decides from the embedding.
        elif prepare:
            may_be_speech = is_speech_waveform(waveform)
        else:
            prepared = prepare_waveform(waveform.copy(), audio, self.min_samples)
            may_be_speech = is_speech_waveform(prepared)
            del prepared  # Free the copy before the measurements allocate.
        speech_seconds = measure_nonsilent_seconds(waveform) if may_be_speech else 0.0
        return _DecodedClip(waveform, measure_bandwidth(waveform), speech_seconds, decoder_warnings)

    def _encode_clips(
        self, decoded: dict[str, _DecodedClip], layer_cache: LayerCache | None
    ) -> dict[str, Features]:
        """Return the features of each of the `decoded` clips, under the same key."""
        if not decoded:
            return {}
        waveforms = [clip.waveform for clip in decoded.values()]
        if layer_cache:
            outputs = layer_cache.extract_features(dict(zip(decoded, waveforms, strict=True)))
        elif self.record.frames:
            outputs = self._compute_frame_features(waveforms)
        else:
            outputs = [{"embedding": row} for row in self._compute_embeddings(waveforms)]
        for clip, features in zip(decoded.values(), outputs, strict=True):
            features["measured"] = self._measure_clip(clip, features["embedding"])
        return dict(zip(decoded, outputs, strict=True))

    def _compute_embeddings(self, waveforms: list[Waveform]) -> np.ndarray:
        return self._encoder.embed(waveforms, precision=self._precision, placement=self._placement)

    def _compute_frame_features(self, waveforms: list[Waveform]) -> list[Features]:
        """Return each waveform's pooled embedding, and its frames if they are to be kept."""
        clip_frames = self._encoder.frames(
            waveforms, precision=self._precision, placement=self._placement
        )
        outputs = []
        for frames in map(np.ascontiguousarray, clip_frames):
            features = {"embedding": pool_frames(frames)}
            if self._keep_frames:
                features["frames"] = frames
            outputs.append(features)
        return outputs

    def _measure_clip(self, clip: _DecodedClip, embedding: np.ndarray) -> np.ndarray:
        """Return the value of each of `MEASURED_COLUMNS` for `clip`."""
        is_speech = not can_detect_speech(self.record) or is_speech_embedding(embedding)
        return np.array([clip.bandwidth, clip.speech_seconds if is_speech else 0], np.float32)


class _FeatureCollector:
    """Accumulates features by cache key. Frames are written to disk as they arrive."""

    def __init__(self) -> None:
        self._row_indices: dict[str, int] = {}
        self._embeddings: list[np.ndarray] = []
        self._measurements: list[np.ndarray] = []
        self._spool: FrameSpool | None = None

    def __contains__(self, key: str | None) -> bool:
        return key in self._row_indices

    def add_features(self, key: str, features: Features) -> None:
        self._row_indices[key] = len(self._embeddings)
        self._embeddings.append(features["embedding"])
        self._measurements.append(features["measured"])
        if "frames" in features:
            self._spool = self._spool or FrameSpool()
            self._spool.append(features["frames"])

    def build_table(self, clips: Clips, keys: list[str | None], record: EncoderRecord) -> Table:
        """Return the table of those `clips` whose entry in `keys` has features."""
        columns: dict[str, Any] = {"embeddings": self._embeddings}
        columns.update(zip(MEASURED_COLUMNS, np.transpose(self._measurements), strict=True))
        if self._spool:
            columns["frames"] = self._spool.map_arrays()
        row_indices = [self._row_indices[key] for key in keys if key and key in self]
        columns = {
            name: [values[index] for index in row_indices] for name, values in columns.items()
        }
        usable_clips = clips[[key in self for key in keys]]
        return Table(
            **columns,
            speakers=usable_clips.speakers,
            sessions=usable_clips.sessions,
            ids=usable_clips.ids,
            audio=usable_clips.audio,
            encoder=record,
            source=usable_clips.source,
        )


def _await_decoding(
    futures: dict[str, Future[_DecodedClip]], clip_errors: ClipErrorCollector
) -> dict[str, _DecodedClip]:
    """Return the results of the `futures` that succeed, and add the failures to `clip_errors`."""
    results = {key: clip_errors.collect_errors(future.result) for key, future in futures.items()}
    return {key: clip for key, clip in results.items() if clip is not None}


def _plan_windows(
    audio_by_key: dict[str, Audio], clip_errors: ClipErrorCollector
) -> list[dict[str, Audio]]:
    """Group clips into windows by the durations in their headers.

    Reading the headers also detects most corrupt files before any clip is decoded.
    """
    windows: list[dict[str, Audio]] = []
    remaining_seconds = 0.0
    for key, audio in audio_by_key.items():
        seconds = clip_errors.collect_errors(_check_duration, audio)
        if seconds is None:
            continue
        if seconds >= remaining_seconds:
            windows.append({})
            remaining_seconds = WINDOW_SECONDS
        windows[-1][key] = audio
        remaining_seconds -= seconds
    return windows


def _check_duration(audio: Audio) -> float:
    """Return the estimated seconds of `audio`, after checking that it is not too long to decode."""
    seconds = audio.estimate_seconds()
    check_seconds(seconds, audio)
    if seconds > WINDOW_SECONDS:
        require_memory(int(seconds * _BYTES_PER_SECOND), audio, "list parts of it in a manifest")
    return seconds
