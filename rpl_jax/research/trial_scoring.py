"""Clip-to-clip scoring of a trial list, as speaker verification papers report it."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.formats.trials import Trials, read_trials, write_scores
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError
from rpl_jax.evaluation.metrics import Curve, roc_curve
from rpl_jax.recipes import Cosine, Recipe
from rpl_jax.recipes.baselines import build_pair_scorer
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.reader import InputOptions, Reader

# The number of trials that are scored at a time. Their embeddings fit in a core's cache.
TRIAL_BLOCK_SIZE = 256
# The number of left clips that a custom recipe enrols at a time, each as a separate speaker.
LEFT_CLIP_BLOCK_SIZE = 1024

Indices = Int[np.ndarray, " trials"]


@dataclass(frozen=True, eq=False, repr=False)
class TrialScores(Value):
    """The scores of a trial list.

    Attributes:
        trials: The trial list.
        scores: The score of each trial, in the order of `trials`.
    """

    trials: Trials
    scores: Float[np.ndarray, " trials"]

    def curve(self) -> Curve:
        """Compute the detection curve of the scores.

        Returns:
            The curve, which provides `min_dcf(p_target)`.
        """
        return roc_curve(self.scores[self.trials.same], self.scores[~self.trials.same])

    @property
    def eer(self) -> float:
        """The equal error rate, as a fraction."""
        return self.curve().eer()

    def write(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the scores and their key, as `Outcome.write_scores` does, but uncalibrated.

        Args:
            path: The score file to write.
            overwrite: Whether to replace existing files.

        Raises:
            InputError: If `path` exists and `overwrite` is false.
        """
        write_scores(self.trials, self.scores, path, overwrite=overwrite)

    def __repr__(self) -> str:
        return f"TrialScores({len(self.trials):,} trials, EER {self.eer:.2%})"


def score_trials(
    clips: Source,
    trials: Trials | PathLike,
    recipe: Recipe | str = "cosine",
    *,
    cohort: Source | None = None,
    **options: Unpack[InputOptions],
) -> TrialScores:
    """Score each trial's right clip against its left clip.

    Args:
        clips: The clips that `trials` names. They need ids, but no speaker labels.
        trials: A trial list, or the path of one.
        recipe: A recipe without training: `cosine`, `as_norm`, `plda` or `whitening`.
        cohort: Labelled clips of other speakers, which every recipe but `cosine` needs.
        **options: The options of `as_table`.

    Returns:
        The score of each trial.

    Raises:
        InputError: If `recipe` trains, `cohort` is passed with `cosine`, or `trials` names a clip
            that is not in `clips`.
    """
    recipe = Recipe.of(recipe)
    reader = Reader(**options)
    if type(recipe).job is not Recipe.job:
        raise InputError(
            f"recipe {recipe.name} trains on enrolled speakers; use cosine, as_norm or plda"
        )
    if cohort is not None and recipe == Cosine():
        raise InputError("cohort has no effect on cosine; use as_norm, plda or whitening")
    trial_list = trials if isinstance(trials, Trials) else read_trials(trials)
    table = reader.read(clips)
    negatives = None if cohort is None else reader.match_table(table).read(cohort)
    reader.check_options_are_used(table, negatives)
    if negatives is not None and negatives.speakers is None:
        negatives = negatives.replace(speakers=np.arange(len(negatives)))

    left_rows, right_rows = trial_list.rows_in(table)
    return TrialScores(trial_list, _score_pairs(recipe, table, negatives, left_rows, right_rows))


def _score_pairs(
    recipe: Recipe, table: Table, negatives: Table | None, left_rows: Indices, right_rows: Indices
) -> Float[np.ndarray, " trials"]:
    """Score only the given pairs of rows of `table`, if `recipe` has a formula for a pair."""
    scores = np.empty(len(left_rows), np.float32)
    if not len(scores):
        return scores
    used_rows, indices = np.unique([left_rows, right_rows], return_inverse=True)
    left_indices, right_indices = indices.reshape(2, -1)
    enrolment = _enrol_clips(table, used_rows[:1], negatives)
    clips = Table(table.embeddings[used_rows], source=table.source)
    score_pairs = build_pair_scorer(recipe, enrolment, clips)
    if score_pairs is None:
        return _score_by_enrolling(recipe, table, negatives, left_rows, right_rows)
    for start in range(0, len(scores), TRIAL_BLOCK_SIZE):
        block = slice(start, start + TRIAL_BLOCK_SIZE)
        scores[block] = score_pairs(left_indices[block], right_indices[block])
    return scores


def _score_by_enrolling(
    recipe: Recipe, table: Table, negatives: Table | None, left_rows: Indices, right_rows: Indices
) -> Float[np.ndarray, " trials"]:
    """Enrol blocks of left clips, and score each block against all the right clips it meets."""
    unique_left_rows, columns = np.unique(left_rows, return_inverse=True)
    scores = np.empty(len(left_rows), np.float32)
    for start in range(0, len(unique_left_rows), LEFT_CLIP_BLOCK_SIZE):
        stop = start + LEFT_CLIP_BLOCK_SIZE
        trial_indices = np.flatnonzero((start <= columns) & (columns < stop))
        unique_right_rows, score_rows = np.unique(right_rows[trial_indices], return_inverse=True)
        enrolment = _enrol_clips(table, unique_left_rows[start:stop], negatives)
        block_scores = Candidates.fit(recipe, enrolment, [0]).scores(table[unique_right_rows])
        scores[trial_indices] = block_scores[score_rows, columns[trial_indices] - start]
    return scores


def _enrol_clips(table: Table, rows: Indices, negatives: Table | None) -> Enrolment:
    """Return an enrolment in which each of the `rows` of `table` is a separate speaker."""
    names = [f"left clip {index:05}" for index in range(len(rows))]
    return Enrolment(Table(table.embeddings[rows], names, source=table.source), negatives)
