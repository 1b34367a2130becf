"""The table of results of a sweep, and its summary statistics over splits."""

import csv
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from textwrap import fill
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from rpl_jax.core.text import escape_control_characters, escape_spreadsheet_formula
from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike, write_file_atomically
from rpl_jax.errors import InputError
from rpl_jax.evaluation.outcome import COST_METRICS, TITLES, UNTRAINED, Outcome
from rpl_jax.evaluation.report import write_report
from rpl_jax.evaluation.rows import Row, order_for_schema_inference, unify_column_types
from rpl_jax.evaluation.table_layout import Column, format_column_groups, get_output_width

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rpl_jax.core.config import Config

_DEFAULT_TABLE_METRICS = ("eer", "min_dcf", "accuracy", "open_set_error")
_REPORT_METRICS = ("eer", "min_dcf", "actual_dcf", "cllr", "accuracy", "open_set_error")
_PREFERRED_METRICS = ("validation_error", "open_set_error")
_HIGHER_IS_BETTER = ("accuracy", "auroc", "oscr", "dir_at_far")
_STAGE_ORDER = ("diverged", UNTRAINED, "single seed", "fused", "selected")


@dataclass(frozen=True, eq=False, repr=False)
class Results(Value):
    """The results of `rpl_jax.sweep`. Print them, or pass `rows` to pandas or Polars.

    Attributes:
        rows: A row for each method, setting, split and stage. The `single seed` stage has a row
            for each seed. A setting whose values mix integers and floats has floats, and any other
            mix has text. A row with a column's first value is moved into the first 100, from which
            Polars infers the types.
        settings: The names of the settings that vary.
        outcomes: Each method's scores on the first split, for the plots.
        description: A sentence that states the size of the experiment.
        reference: The column values that identify the baseline of the paired differences. The
            baseline is cosine scoring unless `against` changes it.
        recipes: A (method and settings, recipe) pair for each configuration.
    """

    rows: list[Row]
    settings: tuple[str, ...]
    outcomes: dict[str, Outcome]
    description: str
    reference: Row
    recipes: Sequence[tuple[Row, "Config | None"]] = ()

    def against(self, **reference: object) -> "Results":
        """Change the baseline of the paired differences.

        Args:
            **reference: The baseline's method, and any setting or stage to hold fixed, such as
                `method="paper", anchors=0`.

        Returns:
            A copy of the results with that baseline.

        Raises:
            InputError: If no row matches `reference`.
        """
        for name in reference.keys() & self.settings:
            if any(isinstance(row[name], str) for row in self.rows):
                reference[name] = None if reference[name] is None else str(reference[name])
        if not any(reference.items() <= row.items() for row in self.rows):
            raise InputError(f"no row of the results has the values {reference}")
        return self.replace(reference=reference)

    def summary(self) -> list[Row]:
        """Average each metric over the splits.

        Returns:
            A row for each method, setting and stage. `METRIC` is the mean, and `METRIC_ci` is the
            half-width of its 95% t interval. `METRIC_difference` and `METRIC_difference_ci` are
            the same statistics of the paired difference from the baseline. `METRIC_p` is the
            p-value of the paired t-test, with Holm's correction over all rows.
        """
        return order_for_schema_inference(self._summarize_groups())

    def best(self, metric: str | None = None) -> Row:
        """Find the method and settings whose final stage has the best mean of a metric.

        Args:
            metric: The metric to compare. The default is the validation error. Without validation
                clips it is the open-set error, whose best value is then optimistically biased.

        Returns:
            The best row of `summary`, with the additional keys `recipe` and `settings`.

        Raises:
            InputError: If no row has a value for `metric`.
        """
        rows = self._summarize_final_stages()
        defined_metrics = [
            name
            for name in dict.fromkeys([*_PREFERRED_METRICS, *TITLES])
            if any(row.get(name) is not None for row in rows)
        ]
        if not metric and defined_metrics:
            metric = defined_metrics[0]
        if metric is None or metric not in defined_metrics:
            raise InputError(
                f"no row has a value for metric {metric!r}; the defined metrics are "
                f"{', '.join(defined_metrics)}"
            )
        rows = [row for row in rows if row[metric] is not None]
        max_split_count = max(row["splits"] for row in rows)
        complete_rows = [row for row in rows if row["splits"] == max_split_count]
        sign = -1 if metric in _HIGHER_IS_BETTER else 1
        best_row = min(complete_rows, key=lambda row: sign * row[metric])
        label, recipe = self.recipes[
            self._index_configurations()[self._get_configuration(best_row)]
        ]
        settings = {name: label[name] for name in self.settings if name in label}
        return best_row | {"settings": settings, "recipe": recipe}

    def plot(self, setting: str, metric: str = "open_set_error") -> "Figure":
        """Plot a metric against a setting, with its 95% intervals over splits.

        Args:
            setting: The name of the setting on the x axis.
            metric: The name of the metric on the y axis.

        Returns:
            A Matplotlib figure with a curve for each method and value of the other settings.

        Raises:
            InputError: If the results have no such `setting` or `metric`.
        """
        from rpl_jax.evaluation.plots import against_setting

        rows = self._summarize_final_stages()
        if setting not in self.settings or metric not in rows[0]:
            raise InputError(
                f"cannot plot metric {metric!r} against setting {setting!r}; the settings are "
                f"{', '.join(self.settings)}, and the metrics are {', '.join(TITLES)}"
            )
        curves: dict[str, list[tuple[Hashable, float, float]]] = {}
        for row in rows:
            if row[metric] is None:
                continue
            fixed_settings = [
                f"{name}={row[name]}"
                for name in self.settings
                if name != setting and row[name] is not None
            ]
            label = ", ".join([row["method"], *fixed_settings])
            point = (row[setting], row[metric], row[f"{metric}_ci"] or 0)
            curves.setdefault(label, []).append(point)
        title = TITLES.get(metric, metric)
        return against_setting(curves, setting, title, percent=metric not in COST_METRICS)

    def table(self, metrics: Sequence[str] = _DEFAULT_TABLE_METRICS) -> list[list[str]]:
        """Format the summary as text, with rates as percentages.

        Args:
            metrics: The names of the metrics to include.

        Returns:
            A header, then a row of text for each method, setting and stage. Any validation error
            comes first, and each metric is followed by its paired difference and p-value.

        Raises:
            InputError: If `metrics` contains an unknown name.
        """
        unknown_metrics = set(metrics) - TITLES.keys()
        if unknown_metrics:
            raise InputError(
                f"no metric is named {min(unknown_metrics)!r}; choose from {', '.join(TITLES)}"
            )
        key_columns, groups = self._build_columns(metrics)
        return [list(row) for row in zip(*key_columns, *chain(*groups), strict=True)]

    def __repr__(self) -> str:
        width = get_output_width()
        caption = "\n".join(fill(line, width) for line in self._caption.splitlines())
        key_columns, groups = self._build_columns(_DEFAULT_TABLE_METRICS)
        return f"{caption}\n\n{format_column_groups(key_columns, groups, width)}"

    def write_csv(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write `rows` as CSV.

        Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.

        Raises:
            InputError: If `path` exists and `overwrite` is False, or `path` cannot be written.
        """
        with (
            write_file_atomically(path, overwrite=overwrite) as temporary_path,
            temporary_path.open("w", encoding="utf-8-sig", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(_escape_csv_cell(name) for name in self.rows[0])
            for row in self.rows:
                writer.writerow(_escape_csv_cell(value) for value in row.values())

    def write_report(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a self-contained HTML page with the summary and plots of the first split.

        Args:
            path: The output file.
            overwrite: Whether to replace an existing file.

        Raises:
            InputError: If `path` exists and `overwrite` is False, or `path` cannot be written.
        """
        caption = f"{self._caption} The plots show the first split."
        table = self.table(_REPORT_METRICS)
        write_report(path, self.outcomes, table=table, caption=caption, overwrite=overwrite)

    @property
    def _caption(self) -> str:
        baseline = ", ".join(
            f"{name}={value}" if name in self.settings else value
            for name, value in self.reference.items()
        )
        caption = (
            f"{self.description}\nΔ is the paired difference from {baseline}, and p its p-value, "
            "corrected for all the lines. ± is the 95% interval over splits."
        )
        if self._has_validation:
            caption += " best() chooses the final stage with the lowest validation error."
        return caption

    @property
    def _has_validation(self) -> bool:
        return "validation_error" in self.rows[0]

    def _build_columns(self, metrics: Sequence[str]) -> tuple[list[Column], list[list[Column]]]:
        """Return the columns that label the summary, and a group of columns for each metric."""
        summary = self._summarize_groups()
        max_split_count = max(row["splits"] for row in summary)
        key_columns: list[Column] = [
            [name, *(_format_setting(row[name]) for row in summary)]
            for name in ("method", *self.settings)
        ]
        key_columns.append(["stage", *(_format_stage(row, max_split_count) for row in summary)])
        groups: list[list[Column]] = []
        if self._has_validation:
            errors = [_format_mean(row, "validation_error") for row in summary]
            groups.append([["validation error %", *errors]])
        for name in metrics:
            title = TITLES[name] + ("" if name in COST_METRICS else " %")
            group: list[Column] = [[title, *(_format_mean(row, name) for row in summary)]]
            comparisons = [
                ["Δ", *(_format_difference(row, name) for row in summary)],
                ["p", *(_format_p_value(row[f"{name}_p"]) for row in summary)],
            ]
            groups.append(group + [column for column in comparisons if any(column[1:])])
        return key_columns, groups

    def _summarize_groups(self) -> list[Row]:
        """Return the rows of `summary`, in the order of the grid."""
        metric_names = list(TITLES)
        if self._has_validation:
            metric_names.append("validation_error")
        groups, split_counts, split_means = self._average_over_seeds(metric_names)

        summary = []
        for index, group in enumerate(groups):
            values = split_means[index]
            baseline_index = self._find_baseline(group, groups)
            if baseline_index is None or baseline_index == index:
                differences = np.full_like(values, np.nan)
            else:
                differences = values - split_means[baseline_index]
            row = {**group, "splits": split_counts[index]}
            for suffix, samples in (("", values), ("_difference", differences)):
                for name, column in zip(metric_names, samples.T, strict=True):
                    mean, interval = mean_and_interval(column)
                    row[f"{name}{suffix}"] = mean
                    row[f"{name}{suffix}_ci"] = interval
            for name, column in zip(metric_names, differences.T, strict=True):
                row[f"{name}_p"] = _compute_p_value(column)
            summary.append(row)
        for name in metric_names:
            _apply_holm_correction(summary, f"{name}_p")
        return summary

    def _average_over_seeds(
        self, metric_names: Sequence[str]
    ) -> tuple[list[Row], list[int], np.ndarray]:
        """Group the rows by method, settings and stage, and average each split over its seeds.

        Returns:
            The column values that identify each group, its number of splits, and an array of
            means with shape (groups, splits, metrics), which is NaN where a value is missing.
        """
        key_columns = ("method", *self.settings, "stage")
        values_by_group: dict[tuple[Hashable, ...], dict[int, list[list[float | None]]]] = {}
        indices = self._index_configurations()

        def compute_sort_key(row: Row) -> tuple[int, int]:
            return indices.get(self._get_configuration(row), 0), _STAGE_ORDER.index(row["stage"])

        for row in sorted(self.rows, key=compute_sort_key):
            key = tuple(row[column] for column in key_columns)
            values_by_split = values_by_group.setdefault(key, {})
            seed_values = values_by_split.setdefault(row["split"], [])
            seed_values.append([row[name] for name in metric_names])

        split_count = 1 + max(row["split"] for row in self.rows)
        means = np.full((len(values_by_group), split_count, len(metric_names)), np.nan)
        for group_index, values_by_split in enumerate(values_by_group.values()):
            for split_index, seed_values in values_by_split.items():
                means[group_index, split_index] = np.array(seed_values, float).mean(axis=0)
        groups = [dict(zip(key_columns, key, strict=True)) for key in values_by_group]
        split_counts = [len(values_by_split) for values_by_split in values_by_group.values()]
        return groups, split_counts, means

    def _summarize_final_stages(self) -> list[Row]:
        """Return each configuration's summary at its last stage, which a saved model would use."""
        rows = sorted(self._summarize_groups(), key=lambda row: _STAGE_ORDER.index(row["stage"]))
        return list({self._get_configuration(row): row for row in rows}.values())

    def _get_configuration(self, row: Row) -> tuple[Hashable, ...]:
        return row["method"], *(row.get(name) for name in self.settings)

    def _index_configurations(self) -> dict[tuple[Hashable, ...], int]:
        """Return the index in `recipes` of each configuration, as `rows` represent it."""
        labels = unify_column_types([label for label, _ in self.recipes])
        return {self._get_configuration(label): index for index, label in enumerate(labels)}

    def _find_baseline(self, group: Row, groups: Sequence[Row]) -> int | None:
        """Return the index in `groups` of the baseline for `group`, or None if it has none."""
        for index, candidate in enumerate(groups):
            if self._is_baseline(candidate, group):
                return index
        return None

    def _is_baseline(self, candidate: Row, group: Row) -> bool:
        """Whether `candidate` matches `reference`, and `group` in any other setting or stage."""
        for column, value in candidate.items():
            if column in self.reference:
                if value != self.reference[column]:
                    return False
            elif value not in (group[column], None, UNTRAINED):
                return False
        return True


def mean_and_interval(values: ArrayLike) -> tuple[float | None, float | None]:
    """Compute a mean and the half-width of its 95% t interval.

    >>> np.round(mean_and_interval([1, 2, 3]), 2)
    array([2.  , 2.48])

    Args:
        values: The sample. NaN values are ignored.

    Returns:
        The mean, which is None for an empty sample, and the half-width, which is None for fewer
        than two values.
    """
    from scipy.special import stdtrit

    sample = np.asarray(values, float)
    sample = sample[~np.isnan(sample)]
    if len(sample) == 0:
        return None, None
    if len(sample) == 1:
        return float(sample[0]), None
    half_width = stdtrit(len(sample) - 1, 0.975) * _compute_standard_error(sample)
    return float(sample.mean()), float(half_width)


def interval_text(mean: float | None, interval: float | None, form: str = ".2f") -> str:
    """Format a mean and its interval, as in `1.00 ± 0.25`.

    Args:
        mean: The mean, or None if it is undefined.
        interval: The half-width of the interval, or None to omit it.
        form: The format specification of both numbers. A leading `+` applies only to `mean`.

    Returns:
        The text, which is `n/a` if `mean` is None.
    """
    if mean is None:
        return "n/a"
    if interval is None:
        return format(mean, form)
    return f"{format(mean, form)} ± {format(interval, form.lstrip('+'))}"


def _compute_standard_error(sample: np.ndarray) -> float:
    return sample.std(ddof=1) / len(sample) ** 0.5


def _compute_p_value(differences: np.ndarray) -> float | None:
    """Return the two-sided p-value of a paired t-test, or None for fewer than two pairs."""
    from scipy.special import stdtr

    differences = differences[~np.isnan(differences)]
    if len(differences) < 2:
        return None
    standard_error = _compute_standard_error(differences) or 1e-300
    t_statistic = abs(differences.mean()) / standard_error
    return float(2 * stdtr(len(differences) - 1, -t_statistic))


def _apply_holm_correction(rows: list[Row], column: str) -> None:
    """Adjust the p-values in `column` of `rows` in place, to bound the family-wise error rate."""
    tested_rows = [row for row in rows if row[column] is not None]
    tested_rows.sort(key=lambda row: row[column])
    adjusted_p_value = 0.0
    for rank, row in enumerate(tested_rows):
        remaining_count = len(tested_rows) - rank
        adjusted_p_value = min(1.0, max(adjusted_p_value, row[column] * remaining_count))
        row[column] = adjusted_p_value


def _escape_csv_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_spreadsheet_formula(escape_control_characters(value))
    return value


def _format_setting(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _format_stage(row: Row, max_split_count: int) -> str:
    if row["splits"] == max_split_count:
        return row["stage"]
    return f"{row['stage']} ({row['splits']} of {max_split_count})"


def _format_mean(row: Row, metric: str, suffix: str = "", sign: str = "") -> str:
    mean, interval = row[f"{metric}{suffix}"], row[f"{metric}{suffix}_ci"]
    if metric in COST_METRICS:
        return interval_text(mean, interval, f"{sign}.3f")
    return interval_text(_to_percent(mean), _to_percent(interval), f"{sign}.2f")


def _format_difference(row: Row, metric: str) -> str:
    if row[f"{metric}_difference"] is None:
        return ""
    return _format_mean(row, metric, "_difference", "+")


def _format_p_value(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "<0.001" if p_value < 1e-3 else f"{p_value:.3f}"


def _to_percent(fraction: float | None) -> float | None:
    return None if fraction is None else 100 * fraction
