"""One system's scores on labelled clips, from which tables, plots and score files are derived."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int

from rpl_jax.core.machine import require_memory
from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.data.formats import trials
from rpl_jax.errors import InputError
from rpl_jax.evaluation import likelihood, metrics

# The display title of each metric, in the order in which tables list them.
TITLES = {
    "eer": "EER",
    "min_dcf": "minDCF",
    "actual_dcf": "actual DCF",
    "cllr": "Cllr",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "oscr": "OSCR",
    "open_set_error": "open-set error",
    "dir_at_far": "DIR@1%FAR",
    "false_accepts": "false accepts",
    "misses": "misses",
}
# The metrics that are displayed as plain numbers. The rest are displayed as percentages.
COST_METRICS = ("min_dcf", "actual_dcf", "cllr")
UNTRAINED = "closed form"  # The only stage of a recipe that does no training.
_BYTES_PER_WRITTEN_TRIAL = 120


@dataclass(frozen=True, eq=False)
class Outcome(Value):
    """The scores of test clips against enrolled speakers, as `rpl_jax.measure` returns them.

    The attributes from `losses` on are set only by `measure(..., candidates=True)`. They describe
    the candidates that did not diverge.

    Attributes:
        scores: A row per clip and a column per enrolled speaker.
        speakers: The speaker of each column.
        ids: The id of each clip.
        voices: The true speaker of each clip.
        labels: The column of each clip's true speaker, or -1 for an unknown speaker.
        named: The predicted column of each clip, or -1 for a rejection.
        threshold: The model's decision threshold, or None for a closed-set model.
        listed: The row and column indices of the trials to evaluate, or None for all trials.
        losses: Each candidate's training loss at each step.
        kept: Whether selection kept each candidate.
        oscrs: Each candidate's OSCR.
        variances: Each candidate's eigenvalue variance under each criterion.
        criteria: The name of each row of `variances`.
        spectra: The eigenvalues behind `variances`, in descending order. Those of a criterion with
            fewer points than another are padded with NaN.
    """

    scores: Float[np.ndarray, "clips targets"]
    speakers: np.ndarray
    ids: np.ndarray
    voices: np.ndarray
    labels: Int[np.ndarray, " clips"]
    named: Int[np.ndarray, " clips"]
    threshold: float | None = None
    listed: Int[np.ndarray, "2 trials"] | None = None
    losses: Float[np.ndarray, "seeds steps"] | None = None
    kept: Bool[np.ndarray, " seeds"] | None = None
    oscrs: Float[np.ndarray, " seeds"] | None = None
    variances: Float[np.ndarray, "criteria seeds"] | None = None
    criteria: np.ndarray | None = None
    spectra: Float[np.ndarray, "criteria seeds points"] | None = None

    def trial_curve(self) -> metrics.Curve | None:
        """Compute the detection curve of the verification trials.

        Returns:
            The curve, or None unless there are both target and non-target trials.
        """
        if self.listed is None:
            has_both_kinds = 0 < np.sum(self.labels >= 0) < self.scores.size
            return metrics.trial_curve(self.scores, self.labels) if has_both_kinds else None
        (block,) = self._iterate_trial_blocks()
        if block.is_target.all() or not block.is_target.any():
            return None
        return metrics.roc_curve(block.scores[block.is_target], block.scores[~block.is_target])

    def oscr_curve(self) -> metrics.Curve | None:
        """Compute the open-set classification rate curve.

        Returns:
            The curve, or None unless both targets and unknown speakers were tested.
        """
        is_open_set = self.labels.min() < 0 <= self.labels.max()
        return metrics.oscr_curve(self.scores, self.labels) if is_open_set else None

    def figures(self, *, p_target: float = 0.1) -> metrics.Metrics:
        """Compute every metric, including Cllr and actual DCF.

        Args:
            p_target: The prior probability of a target trial, for the detection costs.

        Returns:
            The metrics, with None for each that is undefined for these clips.
        """
        predictions = None if self.threshold is None else self.named
        evaluation = metrics.evaluate(
            self.scores, self.labels, named=predictions, p_target=p_target
        )
        if self.listed is not None:
            curve = self.trial_curve()
            evaluation = evaluation.replace(
                eer=curve.eer() if curve else None,
                min_dcf=curve.min_dcf(p_target) if curve else None,
            )
        calibration = self._calibration
        if calibration is None:
            return evaluation
        llr_blocks = (
            (block.compute_llrs(calibration), block.is_target)
            for block in self._iterate_trial_blocks()
        )
        cllr, actual_dcf = likelihood.compute_calibration_costs(llr_blocks, p_target)
        return evaluation.replace(cllr=cllr, actual_dcf=actual_dcf)

    def write_scores(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write a score file, and the key file NAME.key.EXT with the trials' labels beside it.

        Args:
            path: The score file. If it ends in .tsv, it gets each trial's calibrated
                log-likelihood ratio in NIST format. Otherwise it gets the score in Kaldi format.
            overwrite: Whether to replace existing files.

        Raises:
            InputError: If the files cannot be written, the clip ids are not unique, or there are
                too few trials to calibrate for NIST format.
        """
        trial_count = self.scores.size if self.listed is None else self.listed.shape[1]
        required_bytes = _BYTES_PER_WRITTEN_TRIAL * trial_count
        require_memory(required_bytes, path, "list fewer trials with --trials")
        calibration = None
        if trials.is_nist(path):
            calibration = self._calibration
            if calibration is None:
                raise InputError(
                    f"{path}: too few trials ({trial_count}) to calibrate the scores for NIST "
                    "format; write a .txt file instead"
                )
        if len(np.unique(self.ids)) < len(self.ids):
            raise InputError(f"{path}: a score file needs a different id for each test clip")
        fields = zip(*self._iterate_trial_blocks(), strict=True)
        all_trials = likelihood.TrialBlock(*(np.concatenate(field) for field in fields))
        trial_list = trials.Trials(
            left=self._broadcast_to_trials(self.speakers[None].astype(object)),
            right=self._broadcast_to_trials(self.ids[:, None].astype(object)),
            same=all_trials.is_target,
        )
        values = all_trials.scores if calibration is None else all_trials.compute_llrs(calibration)
        trials.write_scores(trial_list, values, path, overwrite=overwrite)

    @cached_property
    def _clip_folds(self) -> Int[np.ndarray, " clips"]:
        """Each clip's calibration fold: by speaker, or by clip if only one target was tested."""
        has_target_trial = self.labels >= 0
        tested_target_count = len(np.unique(self.labels[has_target_trial]))
        group_names = self.voices if tested_target_count > 1 else self.ids
        _, groups = np.unique(group_names, return_inverse=True)
        if self.listed is not None:
            rows, columns = self.listed
            has_target_trial = np.isin(np.arange(len(groups)), rows[self.labels[rows] == columns])
        return likelihood.assign_folds(groups, has_target_trial)

    @cached_property
    def _calibration(self) -> likelihood.Calibration | None:
        """Each fold's calibration, or None if there are too few trials."""
        scores = self.scores if self.listed is None else self._broadcast_to_trials(self.scores)
        blocks = self._iterate_trial_blocks()
        return likelihood.fit_held_out_calibration(blocks, scores.min(), scores.max())

    def _iterate_trial_blocks(self) -> Iterator[likelihood.TrialBlock]:
        """Yield the evaluated trials in order. The trials in `listed` form a single block."""
        if self.listed is not None:
            rows, columns = self.listed
            is_target = self.labels[rows] == columns
            folds = self._clip_folds[rows]
            yield likelihood.TrialBlock(self.scores[rows, columns], is_target, folds)
            return
        column_count = self.scores.shape[1]
        for row_slice in metrics.row_blocks(self.scores):
            is_target = self.labels[row_slice, None] == np.arange(column_count)[None]
            folds = self._clip_folds[row_slice].repeat(column_count)
            yield likelihood.TrialBlock(self.scores[row_slice].ravel(), is_target.ravel(), folds)

    def _broadcast_to_trials(self, values: np.ndarray) -> np.ndarray:
        """Broadcast `values` to the shape of `scores`, and return an element for each trial."""
        matrix = np.broadcast_to(values, self.scores.shape)
        return matrix.ravel() if self.listed is None else matrix[tuple(self.listed)]


def build_metrics_table(metrics_by_system: Mapping[str, metrics.Metrics]) -> list[list[str]]:
    """Return a header with the keys of `metrics_by_system`, then a row of text for each metric."""
    rows = [["", *metrics_by_system]]
    for name, title in TITLES.items():
        values = [evaluation[name] for evaluation in metrics_by_system.values()]
        rows.append([title, *(_format_metric(name, value) for value in values)])
    return rows


def _format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4f}" if name in COST_METRICS else f"{value:.2%}"
