"""A fitted ensemble: its candidates, their weights, and their scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self, TypedDict, Unpack, cast

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, PyTree, UInt32
from numpy.typing import ArrayLike

from rpl_jax import ensemble
from rpl_jax.core.machine import require_memory
from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.trace_cache import trace_once
from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Trained
from rpl_jax.ensemble.engine import train_jobs
from rpl_jax.ensemble.fusion import Applier, resolve_fusion_weights
from rpl_jax.ensemble.selection import compute_spectra, compute_spectrum_variance
from rpl_jax.ensemble.trained import concatenate_results
from rpl_jax.errors import InputError, warn
from rpl_jax.evaluation.metrics import Metrics, evaluate, validation_error
from rpl_jax.evaluation.outcome import UNTRAINED
from rpl_jax.recipes import EnsembleRecipe, Evidence, Mean
from rpl_jax.recipes.recipe import Recipe, Shared
from rpl_jax.system.fitting.fingerprint import compute_training_fingerprint
from rpl_jax.system.fitting.folding import create_score_applier
from rpl_jax.system.fitting.jobs import (
    bind_score_function,
    build_training_job,
    prepare_training,
    reduce_to_clip_scores,
)

# The maximum number of per-candidate scores that a fusion other than the mean receives at once.
BLOCK_SCORES = 1 << 24
# The maximum number of clips whose frames are converted to features at once.
BLOCK_FRAME_CLIPS = 256

Spectra = dict[str, Float[np.ndarray, "seeds points"]]


class TrainingOptions(TypedDict, total=False):
    """The options that `Candidates.fit_all` passes to the training engine."""

    placement: Placement | None
    folder: PathLike | None
    callback: Callable[[int, Trained], object] | None


@dataclass(frozen=True, eq=False)
class Candidates(Value):
    """An ensemble with one trained candidate per seed, which is the first axis of every array.

    Attributes:
        recipe: The recipe that was fitted.
        enrolment: The clips that it was fitted to.
        shared: The arrays from `Recipe.prepare`, which all candidates share.
        trained: The parameters, the curves of the loss and its `terms`, and any `best_steps`.
        variances: Each selection criterion by name. It is infinite for a seed that diverged.
        weights: The fusion weights, which are 0 for the candidates that are not `kept`.
        validations: The metrics measured during training, as `validations[seed][check]`.
        devices: The devices used for fitting and scoring, or None for the default ones.
        precision: The precision of matrix products in training.
        fingerprint: The hash of the training code and settings. A refit reuses the candidates only
            if it matches.
        cached_spectra: The value of `spectra`, or None to compute it from the parameters.
    """

    recipe: Recipe
    enrolment: Enrolment
    shared: Shared
    trained: Trained
    variances: dict[str, Float[np.ndarray, " seeds"]]
    weights: Float[np.ndarray, " seeds"]
    validations: Sequence[Sequence[Metrics]] = ()
    devices: Sequence[jax.Device] | None = None
    precision: Precision = "float32"
    fingerprint: str | None = None
    cached_spectra: Spectra | None = None

    def __getstate__(self) -> dict[str, object]:
        # Devices cannot be pickled, and the appliers hold arrays on them.
        state = self.__dict__.copy()
        state.pop("devices", None)
        state.pop("_applier", None)
        state.pop("_embedding_applier", None)
        return state

    @classmethod
    @trace_once()
    def fit(
        cls,
        recipe: Recipe,
        enrolment: Enrolment,
        seeds: Sequence[int],
        *,
        validation: Table | None = None,
        validate_every: int = 100,
        earlier: "Candidates | None" = None,
        folder: PathLike | None = None,
        callback: Callable[[Trained], object] | None = None,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> Self:
        """Train one candidate per seed, and select among them.

        Args:
            recipe: The recipe to fit.
            enrolment: The clips to fit it to.
            seeds: The seed of each candidate.
            validation: Labelled clips on which to measure every candidate during training.
            validate_every: The number of steps between those measurements.
            earlier: Previous candidates. Their seeds are not trained again if they have the same
                enrolment and training fingerprint.
            folder: A directory for checkpoints, from which the same call resumes if interrupted.
            callback: A function that receives each batch of seeds when it finishes.
            precision: The precision of matrix products in training.
            placement: The devices and threads to train on.

        Returns:
            The candidates, with the weights that the recipe's selection assigns.

        Raises:
            InputError: If every candidate diverges.
        """
        devices = placement.checked().devices if placement else None
        fingerprint = compute_training_fingerprint(recipe, enrolment, precision)
        is_same_training = earlier and fingerprint and earlier.fingerprint == fingerprint
        reused = None
        if earlier and is_same_training and earlier.enrolment is enrolment:
            reused = earlier.trained
            shared = earlier.shared
            job = build_training_job(recipe, enrolment, shared, precision=precision)
        else:
            shared, job = prepare_training(recipe, enrolment, precision)
        validation = validation or enrolment.validation
        if validation:
            job = build_training_job(
                recipe, enrolment, shared, validation, validate_every, precision
            )

        validations: Sequence[Sequence[Metrics]] = ()
        if job is None:
            trained = _create_untrained_result(seeds)
        else:
            validations = []
            results = [] if reused is None else [reused]
            new_seeds = [seed for seed in seeds if reused is None or seed not in reused.seeds]
            if new_seeds:
                result = ensemble.train(
                    job, new_seeds, placement=placement, folder=folder, callback=callback
                )
                if validation and job.validate and reused is None:
                    validations = _evaluate_validations(recipe, enrolment, validation, result)
                results.append(result.replace(validations=None))
            trained = concatenate_results(results).of_seeds(np.array(seeds))
        candidates = cls.of(recipe, enrolment, shared, trained, devices).selected()
        return candidates.replace(
            validations=validations, precision=precision, fingerprint=fingerprint
        )

    @classmethod
    def fit_all(
        cls,
        cells: Sequence[tuple[Recipe, Enrolment]],
        seeds: Sequence[Sequence[int]],
        precision: Precision = "float32",
        **options: Unpack[TrainingOptions],
    ) -> Iterator[tuple[int, Self]]:
        """Train several ensembles together, without selecting among their candidates.

        Args:
            cells: The recipe and the enrolment of each ensemble.
            seeds: The seeds of each ensemble.
            precision: The precision of matrix products in training.
            **options: Options of the training engine: `placement`, `folder` and `callback`, which
                receives a cell's index and a finished batch of its seeds.

        Returns:
            An iterator over each cell's index and candidates, in the order in which they finish.
        """
        devices = (options.get("placement") or Placement()).checked().devices
        with trace_once():
            prepared = [prepare_training(*cell, precision) for cell in cells]

        def build_candidates(cell_index: int, trained: Trained) -> tuple[int, Self]:
            recipe, enrolment = cells[cell_index]
            shared, _ = prepared[cell_index]
            return cell_index, cls.of(recipe, enrolment, shared, trained, devices)

        jobs = []
        cell_indices = []
        for cell_index, (_, job) in enumerate(prepared):
            if job is None:
                yield build_candidates(cell_index, _create_untrained_result(seeds[cell_index]))
            else:
                jobs.append(job)
                cell_indices.append(cell_index)
        callback = options.get("callback")
        if callback:
            options["callback"] = lambda job_index, batch: callback(cell_indices[job_index], batch)
        job_seeds = [np.array(seeds[cell_index], np.uint32) for cell_index in cell_indices]
        for job_index, result in train_jobs(jobs, job_seeds, **options):
            yield build_candidates(cell_indices[job_index], result.replace(validations=None))

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        enrolment: Enrolment,
        shared: Shared,
        trained: Trained,
        devices: Sequence[jax.Device] | None = None,
    ) -> Self:
        """Create candidates from a training result, before selection.

        Args:
            recipe: The recipe that was trained.
            enrolment: The clips that it was trained on.
            shared: The arrays from `recipe.prepare`.
            trained: The training result.
            devices: The devices to compute on, or None for the default ones.

        Returns:
            Candidates in which every seed that did not diverge has the same weight.
        """
        weights = (~trained.diverged()).astype(np.float32)
        candidates = cls(recipe, enrolment, shared, trained, {}, weights, devices=devices)
        variances = {
            name: np.nan_to_num(compute_spectrum_variance(spectra), nan=np.inf)
            for name, spectra in candidates.spectra.items()
        }
        return candidates.replace(variances=variances, cached_spectra=candidates.spectra)

    def selected(self) -> Self:
        """Apply the recipe's selection, and warn of any seeds that diverged.

        Returns:
            These candidates with the weights that the selection assigns.

        Raises:
            InputError: If every candidate diverged.
        """
        is_finite = ~self.diverged
        if not is_finite.any():
            source = self.enrolment.targets.source
            raise InputError(f"{source}: every candidate diverged; lower the learning rate")
        if not is_finite.all():
            diverged_seeds = ", ".join(map(str, self.seeds[~is_finite]))
            warn(f"seeds {diverged_seeds} diverged and are left out")
        settings = self.settings
        if settings.selection.needs_validation:
            validation = self.enrolment.require_validation()
            scores = self.each_score(validation)
            labels = self.enrolment.columns_of(validation)
        else:
            scores = np.zeros((len(is_finite), 0, 0))
            labels = np.zeros(0, int)
        if self.variances and not self.spectra and not settings.selection.is_built_in():
            warn(
                "the sweep's saved scores have no spectra, so evidence.spectra is empty; pass a "
                "new folder if the selection reads it"
            )
        evidence = Evidence(
            self.seeds[is_finite],
            self.losses[is_finite],
            {name: variance[is_finite] for name, variance in self.variances.items()},
            settings.drop,
            scores[is_finite],
            partial(validation_error, labels=labels, criterion=settings.criterion),
            settings.fusion,
            {name: spectra[is_finite] for name, spectra in self.spectra.items()},
        )
        selected_weights = settings.selection(evidence)
        weights = np.zeros(len(is_finite), np.float32)
        weights[is_finite] = resolve_fusion_weights(is_finite.sum(), weights=selected_weights)
        return self.replace(weights=weights)

    @property
    def settings(self) -> EnsembleRecipe:
        """The recipe's settings for selection and fusion."""
        return EnsembleRecipe.settings_of(self.recipe)

    @property
    def seeds(self) -> UInt32[np.ndarray, " seeds"]:
        """The seed of each candidate."""
        return self.trained.seeds

    @property
    def params(self) -> PyTree:
        """The parameters of all candidates, stacked along the first axis."""
        return self.trained.params

    @property
    def losses(self) -> Float[np.ndarray, "seeds steps"]:
        """The loss before each training step."""
        return self.trained.losses

    @property
    def terms(self) -> dict[str, Float[np.ndarray, "seeds steps"]]:
        """The value of each named term of the loss before each training step."""
        return self.trained.terms

    @property
    def diverged(self) -> Bool[np.ndarray, " seeds"]:
        """The mask of the candidates whose training diverged."""
        return self.trained.diverged()

    @property
    def kept(self) -> Bool[np.ndarray, " seeds"]:
        """The mask of the candidates that are fused."""
        return self.weights > 0

    @cached_property
    def spectra(self) -> Spectra:
        """The descending eigenvalues behind each of `variances`, or NaN for a diverged seed."""
        if self.cached_spectra is not None:
            return self.cached_spectra
        spectra = {}
        for name, points in self.recipe.selection_points(self.enrolment, self.params).items():
            spectra[name] = compute_spectra(points, devices=self.devices)
            spectra[name][self.diverged] = np.nan
        return spectra

    def scores(
        self, table: Table, *, kept: ArrayLike | None = None
    ) -> Float[np.ndarray, "clips targets"]:
        """Compute the fused scores of the clips in `table`.

        Args:
            table: The clips to score.
            kept: A mask of the candidates to fuse, in place of the selected ones.

        Returns:
            An array of shape (clips, targets).

        Raises:
            InputError: If a clip's scores are not finite.
        """
        weights = self.weights if kept is None else resolve_fusion_weights(len(self.seeds), kept)
        target_count = len(self.enrolment.speakers)
        if self.settings.fusion == Mean():
            scores = self._map_clips(
                table, lambda features: self._applier.fuse(features, weights, target_count)
            )
        else:
            block_size = max(1, BLOCK_SCORES // (target_count * len(weights)))
            blocks = _split_table(table, block_size)
            scores = np.concatenate(
                [self.fused(self.each_score(block), weights) for block in blocks]
            )
        is_finite = np.isfinite(scores.min(axis=1)) & np.isfinite(scores.max(axis=1))
        if not is_finite.all():
            raise InputError(f"{table.source}: row {is_finite.argmin()} is too large to score")
        return scores

    def fused[Scores: (np.ndarray, Array)](
        self, each_score: Scores, weights: np.ndarray | None = None
    ) -> Scores:
        """Apply the recipe's fusion to the scores of every candidate.

        Args:
            each_score: A NumPy or JAX array of shape (seeds, clips, targets).
            weights: The weight of each candidate, in place of the selected ones.

        Returns:
            An array of the same kind, of shape (clips, targets).

        Raises:
            InputError: If the fusion returns another shape.
        """
        if weights is None:
            weights = self.weights
        block_count = min(each_score.size // BLOCK_SCORES, each_score.shape[1])
        if isinstance(each_score, np.ndarray) and block_count > 1:
            blocks = np.array_split(each_score, block_count, axis=1)
            return np.concatenate([self.fused(block, weights) for block in blocks])
        # A slice avoids copying the scores when every candidate is kept.
        kept = slice(None) if weights.all() else weights > 0
        scores = self.settings.fusion(each_score[kept], weights[kept])  # type: ignore[arg-type]
        if scores.shape != each_score.shape[1:]:
            raise InputError(f"the fusion must give clips × targets, not {scores.shape}")
        if isinstance(each_score, np.ndarray):
            return np.asarray(scores, np.float32)
        return cast(Array, scores)

    def each_score(self, table: Table) -> Float[np.ndarray, "seeds clips targets"]:
        """Compute every candidate's scores, whether or not it is kept.

        Args:
            table: The clips to score.

        Returns:
            An array of shape (seeds, clips, targets).

        Raises:
            InputError: If the result does not fit in memory.
        """
        scores = self._map_seeds(self._applier, table, len(self.enrolment.speakers))
        require_memory(scores.nbytes, "the result", "pass fewer clips at a time")
        return np.ascontiguousarray(scores)

    def each_embedding(self, table: Table) -> Float[np.ndarray, "seeds clips width"]:
        """Compute every candidate's adapted embeddings, whether or not it is kept.

        Args:
            table: The clips to embed.

        Returns:
            An array of shape (seeds, clips, width).
        """
        return self._map_seeds(self._embedding_applier, table)

    def stages(
        self, each_score: Float[np.ndarray, "seeds clips targets"]
    ) -> dict[str, Float[np.ndarray, "members clips targets"]]:
        """Compute the scores at each stage of the ensemble. The last stage is the model's output.

        Args:
            each_score: Every candidate's scores, of shape (seeds, clips, targets).

        Returns:
            An array of shape (members, clips, targets) for each stage that applies. `single seed`
            has each candidate that did not diverge, `fused` their unweighted mean, and `selected`
            the result of the recipe's selection and fusion.
        """
        if not self.losses.size:
            return {UNTRAINED: each_score}
        is_finite = ~self.diverged
        finite_scores = each_score if is_finite.all() else each_score[is_finite]
        stages = {"single seed": finite_scores}
        if len(self.seeds) > 1:
            stages["fused"] = finite_scores.mean(axis=0, keepdims=True)
            settings = self.settings
            has_default_rules = (
                settings.selection.name == "eigenvalue"
                and settings.fusion == Mean()
                and settings.selection.is_built_in()
            )
            drops_candidates = bool(self.variances and settings.drop)
            if drops_candidates or not has_default_rules:
                stages["selected"] = self.fused(each_score)[None]
        return stages

    @cached_property
    def score(self) -> Partial:
        """The function from one candidate's parameters and the features to padded scores."""
        return bind_score_function(self.recipe, self.enrolment, self.shared)

    def _map_seeds(
        self, applier: Applier, table: Table, column_count: int | None = None
    ) -> Float[np.ndarray, "seeds clips columns"]:
        """Return the output of `applier` for every candidate and every clip in `table`."""

        def apply_candidates(features: PyTree) -> Float[np.ndarray, "rows seeds columns"]:
            return applier.map_seeds(features, column_count).swapaxes(0, 1)

        return self._map_clips(table, apply_candidates).swapaxes(0, 1)

    def _map_clips(self, table: Table, apply: Callable[[PyTree], np.ndarray]) -> np.ndarray:
        """Call `apply` on the features of `table`, and reduce its rows to one per clip."""
        if table.frames and len(table) > BLOCK_FRAME_CLIPS:
            blocks = _split_table(table, BLOCK_FRAME_CLIPS)
            return np.concatenate([self._map_clips(block, apply) for block in blocks])
        return self.recipe.per_clip(table, apply(self.recipe.features(self.shared, table)))

    @cached_property
    def _applier(self) -> Applier:
        return create_score_applier(self.score, self.params, self.devices)

    @cached_property
    def _embedding_applier(self) -> Applier:
        adapt = Partial(type(self.recipe).adapt, self.recipe.for_training(), self.shared)
        return Applier(adapt, self.params, self.devices)


def _split_table(table: Table, block_size: int) -> Iterator[Table]:
    for start in range(0, len(table), block_size):
        yield table[start : start + block_size]


def _create_untrained_result(seeds: Sequence[int]) -> Trained:
    """Return the single candidate of a recipe that trains nothing, with the first of `seeds`."""
    return Trained(
        seeds=np.array(seeds[:1], np.uint32),
        params=np.zeros(1, np.float32),
        losses=np.zeros((1, 0)),
        finite=np.ones(1, bool),
    )


def _evaluate_validations(
    recipe: Recipe, enrolment: Enrolment, validation: Table, trained: Trained
) -> list[list[Metrics]]:
    """Return the metrics on `validation` for each seed and each check in `trained`."""
    labels = enrolment.columns_of(validation)
    reduce_scores = partial(reduce_to_clip_scores, recipe, enrolment, validation)
    return [
        [evaluate(reduce_scores(row_scores), labels) for row_scores in seed_checks]
        for seed_checks in trained.validations
    ]
