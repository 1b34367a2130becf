"""The JSON manifests of NeMo, Lhotse and SpeechBrain, converted to manifest columns."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from rpl_jax.core.reading import read_text, translate_read_errors
from rpl_jax.data.clips import Clips
from rpl_jax.data.formats.manifests import build_clips
from rpl_jax.errors import InputError

# A parsed JSON object, whose schema depends on the toolkit that wrote it.
JsonObject = dict[str, Any]

_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_json_manifest(path: Path) -> Clips:
    """Return the clips in `path`: JSON lines, a list of records, or an object of records by id."""

    @cache
    def load_recordings() -> dict[str, JsonObject]:
        recordings_path = path.with_name(path.name.replace("supervisions", "recordings"))
        if recordings_path == path or not recordings_path.exists():
            raise InputError(
                f"{path}: needs Lhotse's recordings manifest in the same directory; add it, or "
                "pass a cuts manifest"
            )
        return {record["id"]: record for record in _read_records(recordings_path)}

    rows: list[JsonObject] = []
    locations: list[str] = []
    for record_number, record in enumerate(_read_records(path), 1):
        location = f"{path}: record {record_number}"
        with translate_read_errors(location, "a clip"):
            try:
                record_rows = list(_convert_record(record, load_recordings))
            except KeyError as error:
                raise ValueError(f"it lacks {error}") from error
        rows += record_rows
        locations += [location] * len(record_rows)
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [_format_cell(row.get(key)) for row in rows] for key in keys}
    return build_clips(columns, locations, path, zero_based_channels=True)


def _read_records(path: Path) -> list[JsonObject]:
    text = read_text(path).strip()
    decoder = json.JSONDecoder()
    records = []
    offset = 0
    with translate_read_errors(path, "a JSON manifest"):
        while offset < len(text):
            value, offset = decoder.raw_decode(text, offset)
            records += value if isinstance(value, list) else [value]
            next_value = _VALUE_START.search(text, offset)
            offset = next_value.start() if next_value else len(text)
        if not all(isinstance(record, dict) for record in records):
            raise ValueError("it must hold an object for each clip")
    if len(records) == 1 and all(isinstance(value, dict) for value in records[0].values()):
        return [{"id": clip_id} | record for clip_id, record in records[0].items()]
    return records


def _convert_record(
    record: JsonObject, load_recordings: Callable[[], dict[str, JsonObject]]
) -> Iterator[JsonObject]:
    """Yield the rows for `record`: a Lhotse cut, supervision or recording, or a flat record."""
    if "tracks" in record:
        raise ValueError("it is a mix of cuts; save Lhotse's mixed audio first")
    if "supervisions" in record:
        for supervision in record["supervisions"] or [record | {"start": 0}]:
            # A supervision may extend beyond its cut.
            start = max(0, supervision["start"])
            end = min(record["duration"], supervision["start"] + supervision["duration"])
            times = {"start": record["start"] + start, "duration": end - start}
            yield _build_lhotse_row(supervision | times, record["recording"])
    elif "recording_id" in record and "start" in record and not _has_path(record):
        yield _build_lhotse_row(record, load_recordings()[record["recording_id"]])
    elif "sources" in record:
        yield _build_lhotse_row({"id": record["id"]}, record)
    else:
        yield _build_flat_row(record)


def _has_path(record: JsonObject) -> bool:
    return any(re.search("path|wav|audio|file", key, re.IGNORECASE) for key in record)


def _build_lhotse_row(supervision: JsonObject, recording: JsonObject) -> JsonObject:
    if recording.get("transforms"):
        raise ValueError("its recording has transforms, which are not applied; save the audio")
    sources = recording["sources"]
    all_channels = [channel for source in sources for channel in source["channels"]]
    channels = supervision.get("channel", all_channels)
    if not isinstance(channels, list):
        channels = [channels]
    source = next((source for source in sources if channels[0] in source["channels"]), None)
    if source is None or source["type"] != "file":
        raise ValueError(f"no file holds its channel {channels[0]} (commands are never run)")
    file_channels = source["channels"]
    indices = [file_channels.index(channel) for channel in channels if channel in file_channels]
    row = {key: supervision.get(key) for key in ("id", "speaker", "start", "duration")}
    return row | {
        "path": source["source"],
        "session": recording["id"],
        "channel": None if len(indices) == len(file_channels) else indices,
    }


def _build_flat_row(record: JsonObject) -> JsonObject:
    """Convert a NeMo or SpeechBrain `record`.

    SpeechBrain's `wav` may start with `{data_root}`, or be an object with times in samples.
    """
    row = dict(record)
    wav = row.get("wav")
    if isinstance(wav, dict):
        row |= {"wav": wav["file"], "start_sample": wav.get("start"), "end_sample": wav.get("stop")}
    return {
        key: re.sub(r"^\{data_\w+\}/", "", value) if isinstance(value, str) else value
        for key, value in row.items()
    }


def _format_cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    is_nan = value != value
    return "" if value is None or is_nan else str(value).strip()
