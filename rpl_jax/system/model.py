"""The enrolled model: a facade over inference, updates, calibration and storage."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, Unpack

import numpy as np
from jaxtyping import Float

from rpl_jax.core.placement import Placement, Precision
from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.sources import Source, as_clips
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError
from rpl_jax.evaluation.metrics import Metrics
from rpl_jax.recipes import Distilled, Recipe
from rpl_jax.system import updates
from rpl_jax.system.adaptation import Adapted
from rpl_jax.system.decisions.probability import Confidence
from rpl_jax.system.decisions.records import Decisions, Verification
from rpl_jax.system.diarization.timeline import Timeline, build_timelines
from rpl_jax.system.enrollment.audit import Finding
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.scorer import Scorer, build_scorer
from rpl_jax.system.inference.export import export_scorer
from rpl_jax.system.inference.identification import build_decisions, identify_clips, verify_claim
from rpl_jax.system.inference.inputs import (
    create_reader,
    read_compatible_table,
    resolve_speaker_names,
)
from rpl_jax.system.measurement import measure
from rpl_jax.system.reader import ReadOptions, ScoringOptions
from rpl_jax.system.storage.serialization import ModelSettings, load_model, save_model
from rpl_jax.system.thresholds.calibration import compute_calibration
from rpl_jax.system.thresholds.estimate import estimate_enrolment_threshold, warn_of_weak_threshold

DEFAULT_FALSE_ACCEPT_RATE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Model(Value):
    """A fused ensemble and its threshold, created by `rpl_jax.enroll` or `rpl_jax.load`.

    A model is immutable: `add`, `remove`, `refit`, `calibrate`, `adapt` and `distill` return a new
    one. Every method that reads clips raises `InputError` if they cannot be read, if they come from
    another encoder, or if an option has no effect on them.

    Attributes:
        candidates: The fitted ensemble.
        threshold: The score that a clip must exceed to be named. It is None if the model is
            closed-set, and infinite if the enrolment is insufficient to estimate it.
        false_accept_rate: The fraction of unknown voices that `threshold` aims to accept.
        calibrated: Whether `calibrate` set the threshold.
        margins: The amount that each speaker's channel adds to the threshold. It is empty if all
            speakers share one channel.
        findings: The results of the audit of the enrolment.
        confidence: The mapping from scores to probabilities that `calibrate` fitted, or None.
        false_accept_interval: The 90% interval of the true false-accept rate at `threshold`. It is
            None without a threshold, or if an earlier release set the threshold.
    """

    candidates: Candidates
    threshold: float | None
    false_accept_rate: float
    calibrated: bool = False
    margins: tuple[float, ...] = ()
    findings: tuple[Finding, ...] = ()
    confidence: Confidence | None = None
    false_accept_interval: tuple[float, float] | None = None

    @classmethod
    def from_candidates(
        cls,
        candidates: Candidates,
        false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
        findings: tuple[Finding, ...] = (),
    ) -> Self:
        """Create a model from fitted candidates, estimating the threshold from their enrolment.

        Args:
            candidates: The fitted and selected ensemble.
            false_accept_rate: The fraction of unknown voices that the threshold aims to accept.
            findings: The results of the audit of the enrolment.

        Returns:
            An uncalibrated model, without a threshold if the recipe is closed-set.

        Raises:
            InputError: If the recipe is open-set and `false_accept_rate` is not between 0 and 1.
        """
        model = cls(candidates, None, false_accept_rate, findings=findings)
        if not candidates.recipe.open_set:
            return model
        rate = check_false_accept_rate(false_accept_rate)
        estimate = estimate_enrolment_threshold(candidates, rate)
        warn_of_weak_threshold(candidates, estimate.threshold)
        return model.replace(**estimate._asdict())

    @property
    def recipe(self) -> Recipe:
        """The recipe that the model was fitted with."""
        return self.candidates.recipe

    @property
    def enrolment(self) -> Enrolment:
        """The labelled clips that the model was fitted to, without `adapted_clips`."""
        return self.candidates.enrolment.labelled

    @property
    def adapted_clips(self) -> Table | None:
        """The clips that `adapt` added, each labelled with the speaker it was attributed to."""
        enrolment = self.candidates.enrolment
        return enrolment.attributed if isinstance(enrolment, Adapted) else None

    @property
    def speakers(self) -> tuple[str, ...]:
        """The enrolled names, in the order of the score columns."""
        return self.enrolment.speakers

    @property
    def thresholds(self) -> dict[str, float]:
        """Each speaker's threshold, including the margin. It is empty for a closed-set model."""
        if self.threshold is None:
            return {}
        margins = self.margins or (0,) * len(self.speakers)
        return {
            speaker: self.threshold + margin
            for speaker, margin in zip(self.speakers, margins, strict=True)
        }

    def __repr__(self) -> str:
        kept = self.candidates.kept
        return (
            f"Model({self.recipe.name!r}, {len(self.speakers)} speakers, "
            f"{kept.sum()} of {len(kept)} candidates, threshold={self.threshold})"
        )

    def read(self, clips: Source, **options: Unpack[ScoringOptions]) -> Table:
        """Convert `clips` to a table that this model can score.

        Args:
            clips: Any source that `as_table` accepts. Audio is embedded with the model's encoder.
            **options: The options of `as_table`, apart from those that choose the encoder.

        Returns:
            A table with one row per clip, whose speakers are spelled as in the model.
        """
        reader = create_reader(self.candidates, **options)
        return read_compatible_table(clips, reader, self.enrolment).drop_audio()

    def scores(
        self, clips: Source, **options: Unpack[ScoringOptions]
    ) -> Float[np.ndarray, "clips speakers"]:
        """Compute the fused score of each clip for each speaker.

        Args:
            clips: The clips to score, in any form that `read` accepts.
            **options: The options of `read`.

        Returns:
            An array of shape (clips, speakers), with columns in the order of `speakers`.
        """
        return self.candidates.scores(self.read(clips, **options))

    def candidate_scores(
        self, clips: Source, **options: Unpack[ScoringOptions]
    ) -> Float[np.ndarray, "seeds clips speakers"]:
        """Compute the scores of every candidate, including those that selection dropped.

        Args:
            clips: The clips to score, in any form that `read` accepts.
            **options: The options of `read`.

        Returns:
            An array of shape (seeds, clips, speakers).
        """
        return self.candidates.each_score(self.read(clips, **options))

    def disagreement(
        self, clips: Source, **options: Unpack[ScoringOptions]
    ) -> Float[np.ndarray, "clips speakers"]:
        """Compute the standard deviation of the scores across the kept candidates.

        Args:
            clips: The clips to score, in any form that `read` accepts.
            **options: The options of `read`.

        Returns:
            An array of shape (clips, speakers).
        """
        return self.candidate_scores(clips, **options)[self.candidates.kept].std(axis=0)

    def scorer(self) -> Scorer:
        """Return `scores` as a pure JAX function, for use under `jit`, `vmap` and `grad`.

        Returns:
            A function from one embedding, a batch of embeddings or one clip's frames to scores.
        """
        return build_scorer(self.candidates)

    def adapted_embeddings(
        self, clips: Source, **options: Unpack[ScoringOptions]
    ) -> Float[np.ndarray, "seeds clips width"]:
        """Compute the embeddings of every candidate, including those that selection dropped.

        Args:
            clips: The clips to embed, in any form that `read` accepts.
            **options: The options of `read`.

        Returns:
            An array of shape (seeds, clips, width).
        """
        return self.candidates.each_embedding(self.read(clips, **options))

    def identify(
        self,
        clips: Source,
        *,
        top: int = 3,
        threshold: float | None = None,
        one_voice: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> Decisions:
        """Name each clip, or reject it if it has no speech or no score exceeds the threshold.

        Args:
            clips: The clips to identify, in any form that `read` accepts.
            top: The number of best-scoring speakers to list in each decision.
            threshold: A threshold to use instead of the model's. Margins are still added to it.
            one_voice: Whether to skip the check that rejects long audio with multiple speakers.
            **options: The options of `read`.

        Returns:
            One decision per clip, in input order.

        Raises:
            InputError: If `threshold` is NaN.
        """
        if threshold is not None and math.isnan(threshold):
            raise InputError(f"threshold must be a number, not {threshold}")
        model = self if threshold is None else self.replace(threshold=threshold)
        reader = create_reader(self.candidates, **options)
        decisions = identify_clips(model, clips, reader, top=top, one_voice=one_voice)
        if threshold is None:
            self._warn_if_threshold_is_infinite()
        return decisions

    def timeline(self, audio: Source, **options: Unpack[ReadOptions]) -> Timeline:
        """Determine who speaks when in one recording.

        Args:
            audio: One recording, in any form that `as_clips` accepts.
            **options: The options of `read`.

        Returns:
            The recording's turns.

        Raises:
            InputError: If `audio` holds more than one recording.
        """
        clips = as_clips(audio, sample_rate=options.get("sample_rate"))
        if len(clips) > 1:
            raise InputError(f"{clips.source}: holds {len(clips)} recordings; call `timelines`")
        return self.timelines(clips, **options)[0]

    def timelines(self, audio: Source, **options: Unpack[ReadOptions]) -> list[Timeline]:
        """Determine who speaks when in each of several recordings.

        Args:
            audio: The recordings, in any form that `as_clips` accepts.
            **options: The options of `read`.

        Returns:
            One timeline per recording, without those that `skip_bad` omits.
        """
        self._warn_if_threshold_is_infinite()
        reader = create_reader(self.candidates, **options)
        return build_timelines(audio, reader, self.candidates, partial(self.decide, top=1))

    def decide(
        self, table: Table, scores: Float[np.ndarray, "clips speakers"], *, top: int = 3
    ) -> Decisions:
        """Apply the model's thresholds to clips that are already scored.

        Args:
            table: The clips, as `read` returns them.
            scores: Their scores, of shape (clips, speakers).
            top: The number of best-scoring speakers to list in each decision.

        Returns:
            One decision per row of `table`.
        """
        return build_decisions(self, table, scores, top)

    def verify(
        self,
        clips: Source,
        speaker: str,
        *,
        one_voice: bool = False,
        **options: Unpack[ScoringOptions],
    ) -> list[Verification]:
        """Test a claimed identity, accepting a clip only if `identify` would name it `speaker`.

        If one voice is enrolled under two names, a clip that gets the other name is also accepted,
        provided that its score for `speaker` exceeds the threshold.

        Args:
            clips: The clips to verify, in any form that `read` accepts.
            speaker: The claimed name.
            one_voice: Whether to skip the check that rejects long audio with multiple speakers.
            **options: The options of `read`.

        Returns:
            One verification per clip, in input order.

        Raises:
            InputError: If the model is closed-set or `speaker` is not enrolled.
        """
        self._require_open_set("verify a claim")
        (speaker,) = resolve_speaker_names([speaker], self.speakers)
        decisions = self.identify(clips, top=1, one_voice=one_voice, **options)
        return verify_claim(self, decisions, speaker)

    def evaluate(
        self, clips: Source, *, p_target: float = 0.1, **options: Unpack[ScoringOptions]
    ) -> Metrics:
        """Compute the metrics on labelled clips. Speakers who are not enrolled count as unknown.

        Args:
            clips: Labelled test clips, in any form that `read` accepts.
            p_target: The prior probability of a target trial in the detection cost.
            **options: The options of `read`.

        Returns:
            The metrics of the fused scores and of the decisions at the model's threshold.
        """
        return measure(self, clips, **options).figures(p_target=p_target)

    def calibrate(
        self,
        clips: Source,
        *,
        false_accept_rate: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Self:
        """Correct the threshold with labelled clips of unknown voices, and fit the probability.

        Args:
            clips: Labelled clips of unknown voices and, to fit the probability, new clips of the
                targets. Clips of the negatives are ignored, because the model was trained on them,
                and so are clips of a target under another name.
            false_accept_rate: The rate to calibrate for. The default is the model's.
            **options: The options of `read`.

        Returns:
            The calibrated model.

        Raises:
            InputError: If the model is closed-set, `false_accept_rate` is not between 0 and 1, or
                `clips` has no speech of an unknown voice.
        """
        self._require_open_set("be calibrated")
        model = self
        if false_accept_rate is not None:
            rate = check_false_accept_rate(false_accept_rate)
            model = updates.change_false_accept_rate(self, rate)
        return model.replace(
            calibrated=True, **compute_calibration(model, self.read(clips, **options))
        )

    def adapt(self, clips: Source, **options: Unpack[ReadOptions]) -> Self:
        """Find the targets' speech among unlabelled clips, and refit with it.

        `adapted_clips` lists the clips that were added, and `unadapted` removes them.

        Args:
            clips: Clips or long recordings of any speakers. Their labels are ignored.
            **options: The options of `read`. `precision` and `placement` also apply to training.

        Returns:
            The adapted model. If held-out clips show that it makes more errors, this model is
            returned instead, with a warning.

        Raises:
            InputError: If the model's embeddings do not separate speakers well enough to cluster.
        """
        reader = create_reader(self.candidates, **options).replace(is_for_training=True)
        return updates.adapt_model(self, clips, reader)

    def unadapted(self) -> Self:
        """Refit without the clips that `adapt` added.

        Returns:
            The refitted model, or this model if it is not adapted.
        """
        return updates.undo_adaptation(self)

    def add(
        self, clips: Source, *, audit: bool | None = None, **options: Unpack[ScoringOptions]
    ) -> Self:
        """Refit with more labelled clips, of new speakers or of enrolled ones.

        A `robust` model of 100 targets or more, with the default training settings, keeps its
        trained adapters until its clips have grown by 5%. `refit` trains them again, and so does
        passing `precision` or `placement`.

        Args:
            clips: Labelled clips, in any form that `read` accepts. If the model was enrolled with
                augmented copies, audio gets copies of the same kinds.
            audit: Whether to audit the clips as `enroll` does. The default is the recipe's.
            **options: The options of `read`. `precision` and `placement` also apply to training.

        Returns:
            The refitted model.

        Raises:
            InputError: If `clips` has no labels or includes a speaker among the negatives.
        """
        if audit is None:
            audit = self.recipe.audits
        reader = create_reader(self.candidates, **options).replace(is_for_training=True)
        return updates.add_clips(self, clips, reader, audit=audit)

    def remove(self, *speakers: str) -> Self:
        """Refit without `speakers`. Nothing derived from their clips remains in the result.

        Args:
            *speakers: The names of targets, negatives or speakers of validation clips.

        Returns:
            The refitted model.

        Raises:
            InputError: If a name is not in the model, or no target would remain.
        """
        return updates.remove_speakers(self, speakers)

    def refit(
        self,
        *,
        recipe: Recipe | str | None = None,
        seeds: int | Sequence[int] | None = None,
        false_accept_rate: float | None = None,
        precision: Precision | None = None,
        placement: Placement | None = None,
    ) -> Self:
        """Fit again from the stored embeddings. An argument that is None keeps the model's value.

        Only new seeds are trained, so changing `selection` or `fusion` trains nothing. Every seed
        is trained again if the code, the precision or the method's version has changed, or if
        `add` has kept the adapters.

        Args:
            recipe: A recipe or its name.
            seeds: The number of candidates, or their seeds.
            false_accept_rate: The fraction of unknown voices that the threshold aims to accept.
            precision: The precision of matrix products in training.
            placement: The devices and threads to train on.

        Returns:
            The refitted model. It stays calibrated unless the recipe or the rate changes.

        Raises:
            InputError: If an argument is invalid, or it or a changed setting has no effect.
        """
        recipe = Recipe.of(recipe or self.recipe)
        unchanged_settings = [
            name
            for name in recipe.unused_settings()
            if getattr(self.recipe, name, None) == getattr(recipe, name, None)
        ]
        recipe.check_settings_are_used(allowed=unchanged_settings)
        if false_accept_rate is not None:
            if not recipe.open_set:
                raise InputError(f"{false_accept_rate=} has no effect on a closed-set recipe")
            false_accept_rate = check_false_accept_rate(false_accept_rate)
        return updates.refit_model(
            self,
            self.candidates.enrolment,
            recipe=recipe,
            seeds=seeds,
            false_accept_rate=false_accept_rate,
            precision=precision,
            placement=placement,
        )

    def distill(self, **settings: object) -> Self:
        """Train a single adapter to reproduce the fused scores, for a smaller and faster model.

        The result does not hold the ensemble. Its `add`, `remove`, `adapt` and `refit` train the
        ensemble again and distil it, and `refit(recipe=model.recipe.teacher)` returns the ensemble.

        Args:
            **settings: The fields of `rpl_jax.recipes.Distilled`, apart from `teacher`.

        Returns:
            A model with one candidate and its own threshold. It keeps any calibration.

        Raises:
            InputError: If a setting is invalid, or the model reads frames, has a recipe that trains
                nothing, or is already distilled.
        """
        recipe = Distilled(teacher=self.recipe).replace(**settings)
        if recipe.teacher is not self.recipe:
            raise InputError("distill cannot change teacher, which is this model; use refit first")
        return updates.distill_model(self, recipe)

    def cosine_baseline(self) -> Self:
        """Fit cosine scoring to the same enrolment, as a baseline for comparison.

        Returns:
            An uncalibrated model with the same speakers and false-accept rate.
        """
        return updates.fit_cosine_baseline(self)

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the model to a directory. A save that fails leaves the previous model intact.

        Args:
            path: The directory to write.
            overwrite: Whether to replace a model at `path`. Nothing else is ever replaced.

        Raises:
            InputError: If `path` is in use or cannot be written.
        """
        settings = ModelSettings(
            threshold=self.threshold,
            false_accept_rate=self.false_accept_rate,
            calibrated=self.calibrated,
            margins=self.margins,
            findings=self.findings,
            confidence=self.confidence,
            false_accept_interval=self.false_accept_interval,
        )
        save_model(path, self.candidates, settings, overwrite=overwrite)

    def export(
        self, path: PathLike, *, frame_count: int | None = None, overwrite: bool = False
    ) -> None:
        """Write `scores` to one file that runs without this library, for any batch size.

        The function takes float32 embeddings of shape (clips, dimension), or frames of shape
        (clips, time, layers, width). The file also holds `speakers`, their `thresholds`, the
        `encoder` if it is known, and `log_odds` if there is a probability. With `excess` as the
        maximum of `scores - thresholds`, a clip is named if `excess > 0`, and the log odds of its
        best speaker are `log_odds[0] * excess + log_odds[1]`. Only its owner can read the file.

        Args:
            path: An .npz file, whose array `scorer` is a serialized `jax.export.Exported` for CPU,
                CUDA and TPU. Or an .onnx file, with the other values as JSON in its metadata.
            frame_count: A fixed length for the time axis. It is required only for a frame recipe
                that defines its own `features` or `per_clip`.
            overwrite: Whether to replace an existing file. An input file is never replaced.

        Raises:
            InputError: If `path` is in use or cannot be written, or JAX cannot trace the recipe.
                For ONNX, if the recipe reads frames or the `onnx-export` extra is not installed.
        """
        export_scorer(self, path, frame_count=frame_count, overwrite=overwrite)

    def _warn_if_threshold_is_infinite(self) -> None:
        if self.threshold == math.inf:
            warn_of_weak_threshold(self.candidates, math.inf)

    def _require_open_set(self, action: str) -> None:
        if self.threshold is None:
            raise InputError(
                f"this model is closed-set: its threshold is None, so it cannot {action}"
            )


def load(path: PathLike, *, recipe: Recipe | None = None) -> Model:
    """Read a saved model. Nothing at `path` is written or deleted.

    Args:
        path: The directory that `Model.save` wrote.
        recipe: The recipe that the model was fitted with. It is required if that holds a custom
            module, loss or optimiser, because a saved model contains no code.

    Returns:
        The model.

    Raises:
        InputError: If `path` is not a model, is corrupt or has a newer format, or if the recipe
            does not match the one that the model was fitted with.
    """
    candidates, settings = load_model(path, recipe)
    return Model(candidates, **settings)


def check_false_accept_rate(false_accept_rate: float) -> float:
    """Return `false_accept_rate` as a float. Raise InputError unless it is between 0 and 1."""
    if not 0 < false_accept_rate < 1:
        raise InputError(
            "false_accept_rate must be a fraction between 0 and 1, such as 0.01, "
            f"not {false_accept_rate}"
        )
    return float(false_accept_rate)
