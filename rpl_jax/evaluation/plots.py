"""Plots of evaluation results.

Each function returns a Matplotlib figure. None of them uses pyplot or changes global settings.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Literal, Protocol, TypedDict

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.special import ndtri

from rpl_jax.core.text import abbreviate_text
from rpl_jax.errors import InputError
from rpl_jax.evaluation.outcome import Outcome

_MAX_SPEAKERS = 25
_MAX_CANDIDATE_CURVES = 30
_MAX_LOSS_POINTS = 75
_MAX_TIMELINES = 20
_MAX_LEGEND_ENTRIES = 12
_BLUE = "#0072b2"
_ORANGE = "#d55e00"
_GREY = "#8c8c8c"
_DET_TICK_PERCENTS = np.array([0.01, 0.1, 1, 5, 20, 50])
_CJK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "PingFang SC", "Microsoft YaHei")


class _Turn(Protocol):
    """The attributes of `rpl_jax.Turn` that a plot reads. That class is in a higher layer."""

    @property
    def start(self) -> float: ...

    @property
    def end(self) -> float: ...

    @property
    def speaker(self) -> str | None: ...


class _TextProperties(TypedDict):
    parse_math: bool
    usetex: bool
    fontfamily: list[str]


def det_curves(outcomes: Mapping[str, Outcome]) -> Figure:
    """Plot the detection error trade-off (DET) curves of the verification trials.

    Args:
        outcomes: The outcome of each system, by name. An outcome without a `trial_curve` is
            omitted.

    Returns:
        A figure of the miss rate against the false-accept rate, on normal-deviate axes.
    """
    figure, (axes,) = _create_figure("False accepts (%)", "Misses (%)")
    plotted_names = []
    for name, outcome in outcomes.items():
        curve = outcome.trial_curve()
        if curve is not None:
            error_rates = np.clip([curve.false_accepts, 1 - curve.hits], 1e-4, 1 - 1e-4)
            axes.plot(*ndtri(error_rates))
            plotted_names.append(name)
    _add_legend(axes, plotted_names, "upper right")
    ticks = ndtri(_DET_TICK_PERCENTS / 100)
    equal_error_diagonal = ticks[[0, -1]]
    axes.plot(equal_error_diagonal, equal_error_diagonal, ":", color=_GREY, linewidth=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [f"{percent:g}" for percent in _DET_TICK_PERCENTS])
    axes.set(xlim=(ticks[0] - 0.05, 0), ylim=(ticks[0] - 0.05, 0))
    return figure


def oscr_curves(outcomes: Mapping[str, Outcome]) -> Figure:
    """Plot the open-set classification rate (OSCR) curves.

    Args:
        outcomes: The outcome of each system, by name. An outcome without an `oscr_curve` is
            omitted.

    Returns:
        A figure of the fraction of target clips that are accepted and correctly identified,
        against the fraction of unknown speakers' clips that are accepted.
    """
    figure, (axes,) = _create_figure(
        "Unknown speakers' clips accepted", "Target clips correctly identified"
    )
    min_rate = 1e-3
    plotted_names = []
    for name, outcome in outcomes.items():
        curve = outcome.oscr_curve()
        if curve is not None:
            start = np.searchsorted(curve.false_accepts, min_rate, "right") - 1
            axes.plot(curve.false_accepts[start:].clip(min_rate), curve.hits[start:])
            plotted_names.append(name)
    _add_legend(axes, plotted_names, "lower right")
    axes.set(xscale="log", xlim=(min_rate, 1))
    axes.xaxis.set_major_formatter(lambda rate, _: f"{100 * rate:g}%")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def throughput(curves: Mapping[str, Iterable[tuple[int, float]]]) -> Figure:
    """Plot training throughput against ensemble size.

    Args:
        curves: The (seed count, training time in seconds) pairs of each curve, by name.

    Returns:
        A figure of seeds trained per second against the seed count, on logarithmic axes.
    """
    figure, (axes,) = _create_figure("Seeds in the ensemble", "Seeds trained a second")
    for points in curves.values():
        seed_counts, seconds = np.transpose(sorted(points))
        axes.loglog(seed_counts, seed_counts / seconds, "o-")
    _add_legend(axes, curves, "best")
    return figure


def timelines(recordings: Sequence[tuple[str, Sequence[_Turn]]]) -> Figure:
    """Plot the speaker turns of recordings.

    Args:
        recordings: A (name, turns) pair for each recording. Only the first 20 are plotted.

    Returns:
        A figure with a panel per recording, and a row per speaker in each panel.
    """
    recordings = recordings[:_MAX_TIMELINES]
    # The empty string represents an unknown speaker.
    speaker_lists = [sorted({turn.speaker or "" for turn in turns}) for _, turns in recordings]
    heights = [0.9 + 0.3 * min(len(speakers), _MAX_SPEAKERS) for speakers in speaker_lists]
    figure = Figure((10, sum(heights)), layout="constrained")
    panels = figure.subplots(len(recordings), squeeze=False, height_ratios=heights)[:, 0]
    text_properties = _get_literal_text_properties()
    for axes, (title, turns), speakers in zip(panels, recordings, speaker_lists, strict=True):
        labels = []
        for row_index, speaker in enumerate(speakers):
            speaker_turns = [turn for turn in turns if (turn.speaker or "") == speaker]
            spans = [(turn.start, turn.end - turn.start) for turn in speaker_turns]
            axes.broken_barh(spans, (row_index - 0.4, 0.8), color=_BLUE if speaker else _GREY)
            labels.append(f'"{abbreviate_text(speaker, 28)}"' if speaker else "unknown")
        axes.set_yticks(range(len(speakers)), labels, fontsize=9, **text_properties)
        axes.set(xlabel="Seconds", xlim=(0, None), ylim=(len(speakers) - 0.4, -0.6))
        axes.set_title(abbreviate_text(title, 90), loc="left", fontsize=10, **text_properties)
    return figure


def score_distributions(outcome: Outcome) -> Figure:
    """Plot the distribution of each clip's highest score.

    Args:
        outcome: The result of `rpl_jax.measure`.

    Returns:
        A figure with a histogram for targets, another for unknown speakers, and the threshold.
    """
    figure, (axes,) = _create_figure("Highest score", "Fraction of clips")
    top_scores = outcome.scores.max(axis=1).astype(float)
    is_target = outcome.labels >= 0
    bin_edges = np.histogram_bin_edges(top_scores, 50)
    groups = [("targets", is_target, _BLUE), ("unknown speakers", ~is_target, _ORANGE)]
    for label, mask, color in groups:
        if mask.any():
            counts, _ = np.histogram(top_scores[mask], bin_edges)
            fractions = counts / mask.sum()
            axes.stairs(fractions, bin_edges, fill=True, alpha=0.6, color=color, label=label)
    if outcome.threshold is not None and np.isfinite(outcome.threshold):
        axes.axvline(outcome.threshold, color="black", linestyle="--", label="threshold")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()
    return figure


def speaker_errors(outcome: Outcome) -> Figure:
    """Plot the error rates of the 25 test speakers with the highest rates.

    Args:
        outcome: The result of `rpl_jax.measure`.

    Returns:
        A figure with a bar per speaker, divided by the kind of error.
    """
    figure, (axes,) = _create_figure("Fraction of the speaker's clips", "")
    is_target = outcome.labels >= 0
    is_accepted = outcome.named >= 0
    error_masks = {
        "target rejected": is_target & ~is_accepted,
        "target misidentified": is_target & is_accepted & (outcome.named != outcome.labels),
        "unknown accepted": ~is_target & is_accepted,
    }
    speakers, speaker_indices, clip_counts = np.unique(
        outcome.voices, return_inverse=True, return_counts=True
    )
    error_rates = np.array(
        [np.bincount(speaker_indices, mask) / clip_counts for mask in error_masks.values()]
    )
    is_unknown_speaker = np.bincount(speaker_indices, is_target) == 0
    worst_indices = np.lexsort((is_unknown_speaker, -error_rates.sum(axis=0)))[:_MAX_SPEAKERS]
    bar_widths = error_rates[:, worst_indices]
    bar_starts = bar_widths.cumsum(axis=0) - bar_widths
    positions = range(len(worst_indices))
    colors = (_BLUE, "k", _ORANGE)
    for kind, widths, starts, color in zip(
        error_masks, bar_widths, bar_starts, colors, strict=True
    ):
        axes.barh(positions, widths, left=starts, color=color, label=kind)
    labels = [abbreviate_text(speaker, 28) for speaker in speakers[worst_indices]]
    axes.set_yticks(positions, labels, fontsize=8, **_get_literal_text_properties())
    max_error_rate = bar_widths.sum(axis=0).max()
    axes.set(xlim=(0, max(0.05, 1.05 * max_error_rate)), ylim=(len(worst_indices), -1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False, axis="y")
    axes.legend(loc="lower right")
    return figure


def loss_curves(outcome: Outcome) -> Figure:
    """Plot the training loss of the first 30 candidates, averaged over windows of steps.

    Args:
        outcome: The result of `rpl_jax.measure` with `candidates=True`.

    Returns:
        A figure with a line per candidate, coloured by whether selection kept it.

    Raises:
        InputError: If `outcome` has no training losses.
    """
    if outcome.losses is None or outcome.kept is None or not outcome.losses.size:
        raise InputError(
            "outcome has no training losses; measure a trained recipe with candidates=True"
        )
    figure, (axes,) = _create_figure("Step", "Loss")
    losses = outcome.losses[:_MAX_CANDIDATE_CURVES]
    step_count = losses.shape[1]
    windows = np.array_split(np.arange(step_count), min(step_count, _MAX_LOSS_POINTS))
    mean_steps = [window.mean() for window in windows]
    mean_losses = np.array([losses[:, window].mean(axis=1) for window in windows])
    _plot_candidate_curves(axes, np.array(mean_steps), mean_losses.T, outcome.kept)
    axes.legend()
    return figure


def selection(outcome: Outcome) -> Figure:
    """Plot each candidate's OSCR against the eigenvalue variances that selection ranks it by.

    Args:
        outcome: The result of `rpl_jax.measure` with `candidates=True`.

    Returns:
        A figure with a panel per criterion, and a marker per candidate in each panel.

    Raises:
        InputError: If `outcome` has no per-candidate OSCRs or variances.
    """
    oscrs = outcome.oscrs
    variances = outcome.variances
    criteria = outcome.criteria
    if oscrs is None or variances is None or criteria is None or 0 in (oscrs.size, criteria.size):
        raise InputError(
            "outcome has no per-candidate OSCRs or variances; they need a recipe with learned "
            "points, test clips of unknown speakers, and candidates=True"
        )
    figure, panels = _create_figure("", "OSCR", len(criteria))
    for axes, criterion, variance in zip(panels, criteria, variances, strict=True):
        for label, mask, color in _group_by_selection(np.asarray(outcome.kept)):
            marker = "o" if label == "kept" else "x"
            axes.scatter(variance[mask], oscrs[mask], 22, color, marker=marker, label=label)
        x_label = f"Eigenvalue variance,\n{abbreviate_text(criterion, 28)} points"
        axes.set_xlabel(x_label, **_get_literal_text_properties())
        axes.locator_params(axis="x", nbins=4)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.label_outer()
    panels[0].legend()
    return figure


def plot_spectra(outcome: Outcome) -> Figure:
    """Plot the eigenvalues of the first 30 candidates, whose variance selection ranks them by.

    Args:
        outcome: The result of `rpl_jax.measure` with `candidates=True`.

    Returns:
        A figure with a panel per criterion, and a line per candidate in each panel, coloured by
        whether selection kept it.

    Raises:
        InputError: If `outcome` has no spectra.
    """
    if outcome.spectra is None or outcome.criteria is None or outcome.kept is None:
        raise InputError(
            "outcome has no spectra; they need a recipe with learned points and candidates=True"
        )
    figure, panels = _create_figure("", "Eigenvalue", len(outcome.criteria), share_y=False)
    for axes, criterion, spectra in zip(panels, outcome.criteria, outcome.spectra, strict=True):
        _plot_candidate_curves(axes, 1 + np.arange(spectra.shape[1]), spectra, outcome.kept)
        x_label = f"Eigenvalue index,\n{abbreviate_text(criterion, 28)} points"
        axes.set_xlabel(x_label, **_get_literal_text_properties())
    panels[0].legend()
    return figure


def against_setting(
    curves: Mapping[str, Sequence[tuple[Hashable, float, float]]],
    setting: str,
    metric: str,
    *,
    percent: bool,
) -> Figure:
    """Plot a metric against a setting, as `Results.plot` does.

    Args:
        curves: The (setting value, mean, interval half-width) points of each curve, by name. A
            curve whose setting value is None is drawn as a horizontal line.
        setting: The label of the x axis.
        metric: The label of the y axis.
        percent: Whether to format the y axis as percentages.

    Returns:
        A figure with error bars. The x axis is categorical unless every value is a number.
    """
    figure, (axes,) = _create_figure("", metric)
    values = [value for points in curves.values() for value, _, _ in points if value is not None]
    # The type is compared exactly, because a bool is categorical.
    positions: dict[Hashable, float] = {
        value: value for value in values if type(value) is int or type(value) is float
    }
    is_numeric = all(type(value) in (int, float) for value in values)
    if not is_numeric:
        positions = {value: index for index, value in enumerate(dict.fromkeys(values))}

    for curve_index, points in enumerate(curves.values()):
        color = f"C{curve_index}"
        first_value, mean, interval = points[0]
        if first_value is None:
            axes.axhline(mean, color=color, linestyle="--")
            axes.axhspan(mean - interval, mean + interval, color=color, alpha=0.1, linewidth=0)
            continue
        coordinates = sorted((positions[value], mean, interval) for value, mean, interval in points)
        x_values, means, intervals = np.array(coordinates).T
        axes.plot(x_values, means, "o-" if is_numeric else "o", color=color)
        axes.vlines(x_values, means - intervals, means + intervals, color=color)

    text_properties = _get_literal_text_properties()
    ticks = list(positions.values())
    if not is_numeric:
        labels = [abbreviate_text(str(value), 16) for value in positions]
        axes.set_xticks(ticks, labels, **text_properties)
    elif ticks and max(ticks) >= 30 * min(ticks) > 0:
        axes.set_xscale("log")
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(abbreviate_text(setting, 50), **text_properties)
    _add_legend(axes, list(curves)[:_MAX_LEGEND_ENTRIES], "best")
    return figure


def _create_figure(
    x_label: str, y_label: str, panel_count: int = 1, *, share_y: bool = True
) -> tuple[Figure, list[Axes]]:
    figure = Figure((5.6, 4), layout="constrained")
    for axes in figure.subplots(1, panel_count, sharey=share_y, squeeze=False)[0]:
        axes.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e6e6e6")
    return figure, figure.axes


def _plot_candidate_curves(
    axes: Axes, x_values: np.ndarray, curves: np.ndarray, kept: np.ndarray
) -> None:
    """Plot the first rows of `curves`, one per candidate, in the colour of its entry in `kept`."""
    curves = curves[:_MAX_CANDIDATE_CURVES]
    for label, mask, color in _group_by_selection(kept[:_MAX_CANDIDATE_CURVES]):
        lines = axes.plot(x_values, curves[mask].T, color=color, linewidth=0.6)
        lines[0].set_label(label)


def _group_by_selection(kept: np.ndarray) -> list[tuple[str, np.ndarray, str]]:
    """Return the label, mask and colour of the kept and of the dropped candidates, if any."""
    groups = [("kept", kept, _BLUE), ("dropped", ~kept, _ORANGE)]
    return [(label, mask, color) for label, mask, color in groups if mask.any()]


def _add_legend(
    axes: Axes, names: Iterable[str], location: Literal["best", "upper right", "lower right"]
) -> None:
    """Label the first lines of `axes` with `names`."""
    labels = [abbreviate_text(name, 50) for name in names]
    legend = axes.legend(axes.lines[: len(labels)], labels, loc=location, fontsize=9)
    for text in legend.get_texts():
        text.set(**_get_literal_text_properties())


@cache
def _get_literal_text_properties() -> _TextProperties:
    """Return text properties that disable `$` formulas and fall back to an installed CJK font."""
    fallback_fonts = [name for name in _CJK_FONTS if name in font_manager.get_font_names()]
    return {"parse_math": False, "usetex": False, "fontfamily": ["sans-serif", *fallback_fonts]}
