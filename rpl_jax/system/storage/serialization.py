"""The stored form of a model: settings and labels as JSON, arrays in Orbax, and no pickle."""

import math
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any, TypedDict

import jax
import numpy as np
from jaxtyping import PyTree

from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Trained
from rpl_jax.recipes import Distilled, Recipe
from rpl_jax.system.adaptation import Adapted
from rpl_jax.system.decisions.probability import Confidence
from rpl_jax.system.enrollment.audit import Finding
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.storage.directory import read_model_directory, write_model_directory
from rpl_jax.system.storage.recipes import (
    check_reference_scores,
    compute_reference_scores,
    has_custom_code,
    resolve_recipe,
    restore_custom_trees,
)
from rpl_jax.system.storage.tables import deserialize_table, serialize_table, shorten_absolute_ids

# Format 2 added the settings `margins` and `findings`, the column `speech_seconds`, and a null
# threshold for an open-set model that has none. Format 1 reads as having none of them.
# Format 3 added the weights, terms and best steps, and the validation clips.
# Format 4 added the setting `confidence`, and the adapted clips with the impostors' sum.
# Format 5 added the training's precision and fingerprint, the setting
# `false_accept_interval`, and more of the encoder's record. It has no impostors' sum.
FORMAT = 5


class ModelSettings(TypedDict):
    """The fields of `Model` apart from its candidates. The names are also the stored keys."""

    threshold: float | None
    false_accept_rate: float
    calibrated: bool
    margins: tuple[float, ...]
    findings: tuple[Finding, ...]
    confidence: Confidence | None
    false_accept_interval: tuple[float, float] | None


def save_model(
    path: PathLike, candidates: Candidates, settings: ModelSettings, *, overwrite: bool
) -> None:
    """Write `candidates` and `settings` to the directory `path`, in the current format."""
    recipe = candidates.recipe
    tables = _collect_tables(candidates.enrolment)
    short_ids = shorten_absolute_ids(_iterate_clip_ids(tables, settings["findings"]))
    table_labels = {}
    table_arrays = {}
    for name, table in tables.items():
        table_labels[name], table_arrays[name] = serialize_table(table, short_ids)
    record: dict[str, object] = {
        "format": FORMAT,
        "recipe": recipe.to_dict(),
        "recipe_holds_code": has_custom_code(recipe),
        "speakers": candidates.enrolment.labelled.speakers,
        "settings": _serialize_settings(settings, short_ids),
        "candidates": {
            "seeds": candidates.seeds.tolist(),
            "kept": candidates.kept.tolist(),
            "diverged": candidates.diverged.tolist(),
            "weights": candidates.weights.tolist(),
        },
        "training": {"precision": candidates.precision, "fingerprint": candidates.fingerprint},
        "tables": table_labels,
    }
    if not recipe.is_built_in():
        record["check_scores"] = compute_reference_scores(candidates).tolist()
    arrays = _collect_candidate_arrays(candidates) | {"tables": table_arrays}
    write_model_directory(path, record, arrays, overwrite=overwrite)


def load_model(path: PathLike, recipe: Recipe | None) -> tuple[Candidates, ModelSettings]:
    """Return the candidates and the settings at `path`, which may have any format to date."""
    fitted_recipe: Recipe
    enrolment: Enrolment

    def restore_trees(record: dict[str, Any], arrays: dict[str, PyTree]) -> dict[str, PyTree]:
        # The checksum follows the saved trees' leaf order, so they are restored before it is read.
        nonlocal fitted_recipe, enrolment
        enrolment = _deserialize_enrolment(record["tables"], arrays["tables"], path)
        fitted_recipe = resolve_recipe(record, recipe, path)
        if fitted_recipe.is_built_in() or isinstance(fitted_recipe, Distilled):
            return arrays
        seed_count = len(record["candidates"]["seeds"])
        return restore_custom_trees(arrays, seed_count, fitted_recipe, enrolment, path)

    record, arrays = read_model_directory(path, restore_trees, max_format=FORMAT)
    columns = record["candidates"]
    trained = Trained(
        seeds=np.array(columns["seeds"], np.uint32),
        params=arrays["params"],
        losses=arrays.get("losses", np.zeros((len(columns["seeds"]), 0))),
        finite=~np.array(columns["diverged"]),
        terms=arrays.get("terms", {}),
        best_steps=arrays.get("best_steps"),
    )
    candidates = Candidates(
        recipe=fitted_recipe,
        enrolment=enrolment,
        shared=arrays["shared"],
        trained=trained,
        variances=arrays["variances"],
        weights=np.array(columns.get("weights", columns["kept"]), np.float32),
        **record.get("training", {}),
    )
    if record.get("check_scores"):
        check_reference_scores(candidates, record["check_scores"], path)
    return candidates, _deserialize_settings(record["settings"], fitted_recipe)


def _collect_tables(enrolment: Enrolment) -> dict[str, Table]:
    labelled = enrolment.labelled
    tables = {
        "targets": labelled.targets,
        "negatives": labelled.negatives,
        "shifts": labelled.shifts,
        "validation": labelled.validation,
        "adapted": enrolment.attributed if isinstance(enrolment, Adapted) else None,
    }
    return {name: table for name, table in tables.items() if table is not None}


def _deserialize_enrolment(
    labels: dict[str, dict[str, object]], arrays: dict[str, dict[str, np.ndarray]], path: PathLike
) -> Enrolment:
    tables = {
        name: deserialize_table(table_labels, arrays[name], f"{path} ({name})")
        for name, table_labels in labels.items()
    }
    adapted_clips = tables.pop("adapted", None)
    enrolment = Enrolment(**tables)
    return Adapted.from_attribution(enrolment, adapted_clips) if adapted_clips else enrolment


def _collect_candidate_arrays(candidates: Candidates) -> dict[str, PyTree]:
    """Return the arrays of `candidates` without the empty ones, which Orbax cannot store."""
    arrays = jax.tree.map(
        lambda leaf: np.asarray(leaf) if np.size(leaf) else None,
        {"params": candidates.params, "shared": candidates.shared},
    )
    arrays["variances"] = candidates.variances
    if candidates.losses.size:
        arrays["losses"] = candidates.losses
    if candidates.terms:
        arrays["terms"] = candidates.terms
    if candidates.trained.best_steps is not None:
        arrays["best_steps"] = candidates.trained.best_steps
    return arrays


def _iterate_clip_ids(tables: dict[str, Table], findings: tuple[Finding, ...]) -> Iterator[str]:
    for finding in findings:
        _, _, *clip_ids = astuple(finding)
        yield from filter(None, clip_ids)
    for table in tables.values():
        yield from table.ids.tolist()


def _serialize_settings(settings: ModelSettings, short_ids: dict[str, str]) -> dict[str, object]:
    findings = [
        (kind, speaker, *(short_ids.get(clip_id, clip_id) for clip_id in clip_ids))
        for kind, speaker, *clip_ids in map(astuple, settings["findings"])
    ]
    # JSON has no infinity.
    threshold = None if settings["threshold"] == math.inf else settings["threshold"]
    return {**settings, "threshold": threshold, "findings": findings}


def _deserialize_settings(stored: dict[str, Any], recipe: Recipe) -> ModelSettings:
    threshold = stored["threshold"]
    if threshold is None and recipe.open_set:
        threshold = math.inf
    confidence = stored.get("confidence")
    interval = stored.get("false_accept_interval")
    return ModelSettings(
        threshold=threshold,
        false_accept_rate=stored["false_accept_rate"],
        calibrated=stored.get("calibrated", False),
        margins=tuple(stored.get("margins", ())),
        findings=tuple(Finding(*fields) for fields in stored.get("findings", ())),
        confidence=Confidence(*confidence) if confidence else None,
        false_accept_interval=tuple(interval) if interval else None,
    )
