"""The cells of a sweep: ensembles whose seeds are reduced to their scores as they finish."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import numpy as np

from rpl_jax.core.fingerprint import compute_fingerprint, generate_random_fingerprint
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Job, Trained
from rpl_jax.ensemble.collector import Reduction
from rpl_jax.ensemble.engine import train_jobs
from rpl_jax.recipes.recipe import Recipe, Shared
from rpl_jax.research.scored_candidates import reduce_candidates
from rpl_jax.research.splits import Split
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.fingerprint import compute_recipe_fingerprint, compute_table_fingerprint
from rpl_jax.system.fitting.jobs import prepare_training
from rpl_jax.system.thresholds.estimate import select_threshold_clips

# The number of a cell's seeds that are scored together, and whose parameters are held until then.
SCORING_BLOCK_SIZE = 64


class Cell:
    """One recipe to train on one split. Its scores serve every rule of selection and fusion."""

    def __init__(
        self, recipe: Recipe, enrolment: Enrolment, split: Split, precision: Precision = "float32"
    ) -> None:
        self.recipe = recipe
        self.enrolment = enrolment
        self.split = split
        self.precision = precision

    @property
    def shared(self) -> Shared:
        """The arrays that all the candidates have in common."""
        return self._training[0]

    @property
    def job(self) -> Job | None:
        """The job that each seed trains, or None if the recipe has a closed form."""
        return self._training[1]

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The clips that each candidate scores before its parameters are freed."""
        tables = {"test": self.split.test, "validation": self.split.validation}
        if self.recipe.open_set:
            tables["threshold"] = select_threshold_clips(self.recipe, self.enrolment)
        return {name: table for name, table in tables.items() if table}

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint of all that a seed's scores and their metrics depend on."""
        enrolment = self.enrolment
        scored_tables = list(self.tables.values())
        recipe_fingerprint = compute_recipe_fingerprint(
            self.recipe, enrolment, self.shared, self.job, scored_tables
        )
        if recipe_fingerprint is None:
            return generate_random_fingerprint(f"the recipe {self.recipe.to_dict()['name']}")
        tables = enrolment.targets, enrolment.negatives, enrolment.shifts, *scored_tables
        table_fingerprints = [table and compute_table_fingerprint(table) for table in tables]
        trials = self.split.trials
        trial_columns = trials and (trials.left, trials.right, trials.same)
        fingerprint = compute_fingerprint(
            recipe_fingerprint, list(self.tables), table_fingerprints, trial_columns
        )
        return str(fingerprint)

    def reduce_to_scores(self, candidates: Candidates) -> Trained:
        """Return the results of `candidates`, with scores and variances instead of parameters."""
        return reduce_candidates(candidates, self.tables)

    def release_tables(self) -> None:
        """Free the threshold clips, which are needed only until every seed is scored."""
        self.__dict__.pop("tables", None)

    @cached_property
    def _training(self) -> tuple[Shared, Job | None]:
        return prepare_training(self.recipe, self.enrolment, self.precision)


def train_cells(
    seeds_by_cell: Mapping[Cell, list[int]],
    directory: PathLike | None,
    callback: Callable[[Cell, Trained], object],
    placement: Placement | None,
) -> Iterator[tuple[Cell, Trained]]:
    """Yield each cell of `seeds_by_cell` with the scores of its seeds, as it finishes.

    The executor resumes from `directory` and saves to it. `callback` receives each seed batch.
    """
    devices = (placement or Placement()).checked().devices

    def score_block(cell: Cell, trained: Trained) -> Trained:
        candidates = Candidates.of(cell.recipe, cell.enrolment, cell.shared, trained, devices)
        return cell.reduce_to_scores(candidates)

    trained_cells = []
    jobs = []
    reductions = []
    for cell, seeds in seeds_by_cell.items():
        if cell.job is None:
            yield cell, _score_closed_form(cell, seeds, placement)
        else:
            fingerprint = None if directory is None else cell.fingerprint
            reductions.append(
                Reduction(partial(score_block, cell), SCORING_BLOCK_SIZE, fingerprint)
            )
            trained_cells.append(cell)
            jobs.append(cell.job)
    results = train_jobs(
        jobs,
        [np.array(seeds_by_cell[cell], np.uint32) for cell in trained_cells],
        placement=placement,
        folder=directory,
        callback=lambda job_index, trained: callback(trained_cells[job_index], trained),
        reductions=reductions,
    )
    for job_index, reduced in results:
        trained_cells[job_index].release_tables()
        yield trained_cells[job_index], reduced


def _score_closed_form(cell: Cell, seeds: list[int], placement: Placement | None) -> Trained:
    """Return the scores of the single candidate of a `cell` that has nothing to train."""
    ((_, candidates),) = Candidates.fit_all(
        [(cell.recipe, cell.enrolment)], [seeds], cell.precision, placement=placement
    )
    reduced = cell.reduce_to_scores(candidates)
    cell.release_tables()
    return reduced
