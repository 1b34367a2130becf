"""Sweeps over recipes, settings, splits and seeds, with one compiled program per architecture."""

import secrets
from collections.abc import Callable, Sequence

import numpy as np

from rpl_jax.core.fingerprint import compute_fingerprint, compute_source_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.trace_cache import trace_once
from rpl_jax.core.writing import PathLike
from rpl_jax.ensemble import Trained
from rpl_jax.ensemble.members import resolve_seeds
from rpl_jax.errors import InputError, warn
from rpl_jax.evaluation.results import Results
from rpl_jax.evaluation.rows import Row
from rpl_jax.recipes import DEFAULT_RECIPE, EnsembleRecipe
from rpl_jax.research.cell_metrics import CellEvaluator
from rpl_jax.research.cells import Cell, train_cells
from rpl_jax.research.splits import Split
from rpl_jax.research.sweep_directory import CallIndex, LineResult, SweepDirectory
from rpl_jax.research.sweep_plan import (
    Line,
    assemble_results,
    check_splits,
    describe_splits,
    plan_lines,
)
from rpl_jax.research.variants import (
    Grid,
    Recipes,
    Variant,
    build_variants,
    check_settings_are_used,
    expand_grid,
    list_settings,
)
from rpl_jax.system.reader import Reader

DEFAULT_SEED_COUNT = 30
DIVERGED_STAGE = "diverged"


@trace_once()
def sweep(
    splits: Sequence[Split],
    recipes: Recipes = DEFAULT_RECIPE,
    grid: Grid | None = None,
    *,
    seeds: int | Sequence[int] | None = None,
    p_target: float = 0.1,
    folder: PathLike | None = None,
    callback: Callable[[Trained, Row], object] | None = None,
    precision: Precision = "float32",
    placement: Placement | None = None,
) -> Results:
    """Evaluate cosine and each recipe, at each setting, on every split, as `enroll` would fit it.

    Args:
        splits: The output of `as_splits`, or any (targets, negatives, test) tables.
        recipes: One or more recipes, or a mapping from a display name to each recipe.
        grid: The values to try for each setting, in every combination, or a list of points, each
            a dict of settings. A setting is `shots`, `negative_speakers`, `seeds`, `layers`, or a
            recipe's field such as `anchors` or `loss.margin`. It applies to the recipes on which
            it has an effect. A value of `layers` is one of the encoder's hidden states or a list
            of them, and needs splits of audio or of frames.
        seeds: The number of candidates to train, or their seeds, wherever `grid` does not set
            them. The default is 30.
        p_target: The prior probability of a target trial, for the detection cost.
        folder: A directory in which to save the work. A later call there computes only what is new.
        callback: Called with the results of each seed batch as it finishes, and with a dict of its
            method, settings and split.
        precision: The precision of matrix products in training: `float32`, `tf32` or `bfloat16`.
        placement: The devices, threads and vmap width of training.

    Returns:
        A table with a row for each method, setting, split, stage and seed.

    Raises:
        InputError: If an argument is invalid, a setting has no effect on any recipe, or `folder`
            holds files but no sweep.

    >>> import rpl_jax
    >>> results = sweep([rpl_jax.simulated_speakers()], "whitening", {"shots": [1, 6]})
    >>> [(row["method"], row["shots"]) for row in results.rows]
    [('cosine', 1), ('cosine', 6), ('whitening', 1), ('whitening', 6)]
    """
    splits = check_splits(splits)
    if not 0 < p_target < 1:
        raise InputError(f"p_target must be between 0 and 1, not {p_target}")
    reader = Reader(precision=precision, placement=placement, is_for_training=True)
    points = expand_grid(grid)
    variants = build_variants(recipes, points)
    check_settings_are_used(variants)
    default_seeds = _resolve_default_seeds(seeds, variants)
    directory = None if folder is None else SweepDirectory(folder)
    lines = plan_lines(variants, splits, reader)
    line_seeds = [line.variant.seeds or default_seeds for line in lines]
    entries = [
        line.to_entry(_get_rows_file_name(line, seed_list, p_target) if directory else "")
        for line, seed_list in zip(lines, line_seeds, strict=True)
    ]
    seed_counts = [
        len(variant.seeds or default_seeds) for variant in variants if variant.is_trained
    ]
    description = describe_splits(splits, seed_counts or [len(default_seeds)])
    index = CallIndex(list_settings(points), description, entries)
    if directory:
        directory.write_index(index)

    results: dict[int, LineResult] = {}
    pending_lines: dict[Cell, list[int]] = {}
    for line_index, line in enumerate(lines):
        saved_result = directory.read_line(entries[line_index].file_name) if directory else None
        if saved_result is None:
            pending_lines.setdefault(line.cell, []).append(line_index)
        else:
            results[line_index] = saved_result

    def report_batch(cell: Cell, trained: Trained) -> None:
        if callback:
            callback(trained, lines[pending_lines[cell][0]].label)

    # A cell trains each seed that any of its lines uses, once.
    seeds_by_cell = {
        cell: list(dict.fromkeys(seed for index in line_indices for seed in line_seeds[index]))
        for cell, line_indices in pending_lines.items()
    }
    for cell, cell_result in train_cells(seeds_by_cell, folder, report_batch, placement):
        evaluator = CellEvaluator(cell, p_target)
        for line_index in pending_lines[cell]:
            variant, split_index, _ = lines[line_index]
            reduced = cell_result
            if cell.job is not None:
                reduced = cell_result.of_seeds(np.array(line_seeds[line_index]))
            if reduced.diverged().all():
                warn(f"{variant.title}: every candidate diverged on split {split_index}")
                result = LineResult([{"stage": DIVERGED_STAGE}], None)
            else:
                result = evaluator.evaluate_recipe(
                    variant.recipe, reduced, is_plotted=split_index == 0
                )
            results[line_index] = result
            if directory:
                directory.write_line(entries[line_index].file_name, result)

    line_results = [results[line_index] for line_index in range(len(lines))]
    for setting in index.settings:
        _warn_if_setting_had_no_effect(setting, lines, line_results)
    line_recipes = [line.variant.recipe.reset_unused_settings() for line in lines]
    return assemble_results(index, line_results, line_recipes)


def _resolve_default_seeds(seeds: int | Sequence[int] | None, variants: list[Variant]) -> list[int]:
    """Return the seeds of the `variants` for which the grid sets none."""
    has_grid_seeds = [bool(variant.seeds) for variant in variants if variant.is_trained]
    if seeds is not None and has_grid_seeds and all(has_grid_seeds):
        raise InputError(f"{seeds=} has no effect, because the grid sets seeds; omit it")
    return resolve_seeds(DEFAULT_SEED_COUNT if seeds is None else seeds).tolist()


def _get_rows_file_name(line: Line, seeds: list[int], p_target: float) -> str:
    """Return the name of the saved rows of `line`. A user-defined rule gets a new one in each call.

    Evaluating saved scores again is cheap, so any change to the library's source changes the name.
    """
    settings = EnsembleRecipe.settings_of(line.variant.recipe)
    fingerprint = compute_fingerprint(
        line.cell.fingerprint,
        (settings.selection, settings.fusion, settings.drop, settings.criterion),
        (seeds, float(p_target), line.split_index == 0),
        compute_source_fingerprint(),
    )
    return f"rows-{fingerprint or secrets.token_hex(16)}.npz"


def _warn_if_setting_had_no_effect(
    setting: str, lines: list[Line], results: list[LineResult]
) -> None:
    """Warn of each method whose rows are the same for every value of `setting`.

    A user-defined recipe may not declare the settings that it ignores, but its results show them.
    """
    # For each method, the rows of its lines, grouped by the rest of their labels.
    groups_by_method: dict[str, dict[str, list[list[Row]]]] = {}
    for line, result in zip(lines, results, strict=True):
        if setting in line.variant.settings and result.rows[0]["stage"] != DIVERGED_STAGE:
            groups = groups_by_method.setdefault(line.variant.method, {})
            groups.setdefault(repr(line.label | {setting: None}), []).append(result.rows)
    for method, groups in groups_by_method.items():
        varied_groups = [group for group in groups.values() if len(group) > 1]
        if varied_groups and all(rows == group[0] for group in varied_groups for rows in group):
            warn(f"{setting} had no effect on {method}: every value gave the same results")
