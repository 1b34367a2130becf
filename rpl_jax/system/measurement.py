"""Scoring labelled clips with a model, to produce an `Outcome`."""

from itertools import compress
from typing import Unpack

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.formats.trials import Trials, find_name_indices
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError, warn
from rpl_jax.evaluation.outcome import Outcome
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.interface import ModelLike
from rpl_jax.system.reader import ScoringOptions


def measure(
    model: ModelLike,
    clips: Source,
    *,
    trials: Trials | None = None,
    candidates: bool = False,
    **options: Unpack[ScoringOptions],
) -> Outcome:
    """Score labelled clips for metrics, score files and plots.

    Args:
        model: The `Model` to measure.
        clips: Labelled test clips, in any form that `as_table` accepts.
        trials: The only trials to count. Each pairs an enrolled speaker, or one of its enrolment
            clips, with a test clip.
        candidates: Whether to also score each candidate, for the plots of training and selection.
        **options: The options of `Model.read`.

    Returns:
        The scores, labels and decisions.

    Raises:
        InputError: If `clips` cannot be read or has no labels, or if `trials` contradicts them.
    """
    table = model.read(clips, **options)
    outcome = build_outcome(model, table, model.candidates.scores(table), trials)
    if not candidates:
        return outcome
    return add_candidate_metrics(outcome, model.candidates, model.candidates.each_score(table))


def build_outcome(
    model: ModelLike,
    table: Table,
    scores: Float[np.ndarray, "clips targets"],
    trials: Trials | None,
) -> Outcome:
    """Return the outcome of `model` on the labelled `table`, which has `scores`."""
    enrolment = model.enrolment
    speakers = table.require_speakers()
    labels = enrolment.columns_of(table)
    negative_clip_count = np.sum(np.isin(speakers, enrolment.everyone) & (labels < 0))
    if negative_clip_count:
        warn(
            f"{table.source}: {negative_clip_count} test clips belong to speakers in the model's "
            "negatives, so the metrics are optimistic"
        )
    enrolled_clip_count = model.candidates.enrolment.holds(table).sum()
    if enrolled_clip_count:
        warn(
            f"{table.source}: {enrolled_clip_count} of the {len(table)} clips are the enrolment's "
            "own, so the metrics are optimistic; test on clips that were not enrolled"
        )
    trial_indices = None if trials is None else _locate_trials(trials, enrolment, table, labels)
    names = np.array(model.speakers)
    decided_columns = model.decide(table, scores).columns
    return Outcome(
        scores, names, table.ids, speakers, labels, decided_columns, model.threshold, trial_indices
    )


def add_candidate_metrics(
    outcome: Outcome, fitted: Candidates, each_score: Float[np.ndarray, "seeds clips targets"]
) -> Outcome:
    """Return `outcome` with the curves and metrics of each candidate that did not diverge."""
    is_finite = ~fitted.diverged
    curves = [
        outcome.replace(scores=scores).oscr_curve() for scores in compress(each_score, is_finite)
    ]
    return outcome.replace(
        losses=fitted.losses[is_finite],
        kept=fitted.kept[is_finite],
        oscrs=np.array([curve.area() for curve in curves if curve]),
        variances=np.array([variance[is_finite] for variance in fitted.variances.values()]),
        criteria=np.array(list(fitted.variances), str),
        spectra=_stack_spectra(fitted)[:, is_finite] if fitted.spectra else None,
    )


def _stack_spectra(fitted: Candidates) -> Float[np.ndarray, "criteria seeds points"]:
    """Stack the spectra of `fitted` in the order of its variances, padded with NaN."""
    point_count = max(spectra.shape[1] for spectra in fitted.spectra.values())
    stacked = np.full((len(fitted.variances), len(fitted.seeds), point_count), np.nan, np.float32)
    for index, name in enumerate(fitted.variances):
        stacked[index, :, : fitted.spectra[name].shape[1]] = fitted.spectra[name]
    return stacked


def _locate_trials(
    trials: Trials, enrolment: Enrolment, table: Table, labels: Int[np.ndarray, " clips"]
) -> Int[np.ndarray, "2 trials"]:
    """Return the row and the column of each of `trials` in the score matrix of `table`."""
    targets = enrolment.targets
    rows = trials.find(trials.right, table.ids, table.source)
    try:
        columns = trials.find(trials.left, np.array(enrolment.speakers), "the model's speakers")
    except InputError:
        if (find_name_indices(trials.left, targets.ids) < 0).all():
            raise
        clip_indices = trials.find(trials.left, targets.ids, "the model's enrolment clips")
        columns = enrolment.columns_of(targets)[clip_indices]
    is_contradicted = (labels[rows] == columns) != trials.same
    if is_contradicted.any():
        index = is_contradicted.argmax()
        raise InputError(
            f"{trials.source}: the answer to {trials.left[index]} {trials.right[index]} "
            f"contradicts the speakers in {table.source}"
        )
    return np.stack([rows, columns])
