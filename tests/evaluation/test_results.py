"""The rows of results in data frames, and their layout in a terminal."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rpl_jax.evaluation.outcome import TITLES
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper
from rpl_jax.research.sweep_directory import CallIndex, IndexEntry, LineResult
from rpl_jax.research.sweep_plan import assemble_results
from rpl_jax.research.variants import build_variants, list_settings


def build_results(points, split_count, recipe=Paper()):  # noqa: B008
    """Return the results of a sweep over `points`, with random metrics instead of training."""
    random = np.random.default_rng(0)
    metric_names = [*TITLES, "validation_error"]
    entries, line_results, recipes = [], [], []
    for variant in build_variants(recipe, points):
        stages = [{"stage": "closed form"}]
        if variant.is_trained:
            stages = [{"stage": "single seed", "seed": 0, "kept": True}, {"stage": "selected"}]
        for split_index in range(split_count):
            label = {"method": variant.method, **variant.setting_columns, "split": split_index}
            rows = [stage | {name: random.random() for name in metric_names} for stage in stages]
            entries.append(IndexEntry(label, variant.title, None, ""))
            line_results.append(LineResult(rows, None))
            recipes.append(variant.recipe)
    index = CallIndex(list_settings(points), "A sweep.", entries)
    return assemble_results(index, line_results, recipes)


@pytest.fixture(scope="module")
def mixed_results():
    """Results whose first 100 rows, in the order of the grid, would all be cosine's."""
    points = [{"shots": shots, "learning_rate": 1, "layers": 1} for shots in range(1, 102)]
    points += [
        {"learning_rate": 0.5, "decay_epochs": (1, 2), "layers": [1, 2], "keep_best": True},
        {"loss": Softmax(), "optimizer": None},
        {"loss": "am_softmax"},
    ]
    return build_results(points, split_count=1)


@pytest.mark.parametrize("is_summary", [False, True])
def test_pandas_and_polars_read_every_value(mixed_results, is_summary):
    rows = mixed_results.summary() if is_summary else mixed_results.rows
    frame = pl.DataFrame(rows)
    assert frame.to_dicts() == rows
    assert set(frame["learning_rate"]) == {None, 1, 0.5}
    assert set(frame["layers"]) == {None, "1", "[1, 2]"}
    pandas_frame = pd.DataFrame(rows)
    assert pandas_frame.astype(object).where(pandas_frame.notna(), None).to_dict("records") == rows


def test_moved_and_converted_rows_keep_their_order_in_tables_and_their_recipe(mixed_results):
    _, *rows = mixed_results.table()
    assert [row[1] for row in rows[:101]] == [str(shots) for shots in range(1, 102)]
    paper_rows = [row for row in mixed_results.rows if row["shots"] == 7 and row["learning_rate"]]
    best = mixed_results.replace(rows=paper_rows).best()
    assert best["settings"] == {"shots": 7, "learning_rate": 1, "layers": 1}
    assert best["recipe"] == Paper(learning_rate=1)


@pytest.mark.parametrize("width", [60, 80, 100])
@pytest.mark.parametrize("settings", [{}, {"momentum": 0.5, "weight_decay": 0.1, "shots": 2}])
def test_each_metric_is_printed_beside_its_interval_and_p_value(width, settings, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    results = build_results([{"anchors": count, **settings} for count in (0, 4)], split_count=3)
    printed = str(results)
    assert max(map(len, printed.splitlines())) <= width
    row = results.summary()[-1]
    for name in "eer", "min_dcf", "accuracy", "open_set_error":
        scale, digits = (1, 3) if name == "min_dcf" else (100, 2)
        suffixes = "", "_ci", "_difference", "_difference_ci"
        numbers = [f"{abs(scale * row[name + suffix]):.{digits}f}" for suffix in suffixes]
        assert re.search("[ ±+-]+".join([*numbers, f"{row[f'{name}_p']:.3f}"]), printed)
    best = results.best()
    assert (
        f"{100 * best['validation_error']:.2f} ± {100 * best['validation_error_ci']:.2f}" in printed
    )
