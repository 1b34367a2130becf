"""Deriving a new model from an existing one: refitting, adding, removing and adapting."""

from collections.abc import Iterable, Sequence
from typing import cast

from rpl_jax.core.placement import Placement, Precision
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.sources import Source
from rpl_jax.ensemble.members import resolve_seeds
from rpl_jax.errors import warn
from rpl_jax.recipes import Cosine, Distilled, Recipe
from rpl_jax.synthesis.augmentation import copy_origins
from rpl_jax.system.adaptation import Adapted, attribute_clips, check_adaptable, find_harm
from rpl_jax.system.diarization.segment_embeddings import read_unlabelled_clips
from rpl_jax.system.enrollment.assembly import assemble_enrolment
from rpl_jax.system.enrollment.audit import list_other_names
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.fitting.distillation import (
    distill_candidates,
    get_ensemble_seeds,
    refit_candidates,
)
from rpl_jax.system.fitting.transfer import transfer_candidates
from rpl_jax.system.inference.inputs import (
    conform_table,
    read_compatible_table,
    resolve_speaker_names,
)
from rpl_jax.system.interface import ModelLike
from rpl_jax.system.reader import Reader
from rpl_jax.system.thresholds.estimate import estimate_enrolment_threshold, transfer_threshold

DEFAULT_SEED_COUNT = 30


def refit_model[M: ModelLike](
    model: M,
    enrolment: Enrolment,
    *,
    recipe: Recipe | None = None,
    seeds: int | Sequence[int] | None = None,
    false_accept_rate: float | None = None,
    precision: Precision | None = None,
    placement: Placement | None = None,
) -> M:
    """Return a model fitted to `enrolment`. An option that is None keeps its value in `model`."""
    previous = model.candidates
    if seeds is None:
        # A recipe that trains nothing has one candidate, whatever seeds were requested.
        is_trained = previous.losses.size > 0
        seeds = get_ensemble_seeds(previous).tolist() if is_trained else DEFAULT_SEED_COUNT
    if false_accept_rate is None:
        false_accept_rate = model.false_accept_rate
    candidates = refit_candidates(
        recipe or model.recipe,
        enrolment,
        resolve_seeds(seeds).tolist(),
        previous=previous,
        precision=precision or previous.precision,
        placement=placement or Placement(devices=previous.devices),
    )
    if candidates.recipe == model.recipe and false_accept_rate == model.false_accept_rate:
        return _replace_candidates(model, candidates)
    if model.calibrated:
        warn("recipe or false_accept_rate changed, so the threshold was reset; calibrate again")
    return model.from_candidates(candidates, false_accept_rate, model.findings)


def distill_model[M: ModelLike](model: M, recipe: Distilled) -> M:
    """Return `model` with its ensemble distilled by `recipe`, and a threshold for the result."""
    return _replace_candidates(model, distill_candidates(model.candidates, recipe))


def add_clips[M: ModelLike](model: M, clips: Source, reader: Reader, *, audit: bool) -> M:
    """Return `model` refitted with the labelled `clips` among its targets."""
    previous = model.enrolment
    augmentation_kinds = []
    if previous.shifts:
        _, copy_kinds = copy_origins(previous.shifts)
        augmentation_kinds = sorted(set(copy_kinds.tolist()))
    table = read_compatible_table(clips, reader, previous)
    enrolment, new_findings = assemble_enrolment(
        table, previous.negatives, reader, audit=audit, kinds=augmentation_kinds, previous=previous
    )
    model = model.replace(findings=tuple(dict.fromkeys(model.findings + new_findings)))
    if enrolment is previous:
        return model
    enrolment = _transfer_adaptation(model, enrolment)
    keeps_options = reader.placement is None and reader.precision is None
    candidates = transfer_candidates(model.candidates, enrolment) if keeps_options else None
    if candidates:
        return _replace_candidates(model, candidates)
    return refit_model(model, enrolment, precision=reader.precision, placement=reader.placement)


def remove_speakers[M: ModelLike](model: M, speakers: Iterable[str]) -> M:
    """Return `model` refitted without the clips and the findings of `speakers`."""
    enrolment = model.enrolment
    stored_names = [*enrolment.everyone, *(finding.speaker for finding in model.findings)]
    if enrolment.validation:
        stored_names += enrolment.validation.require_speakers().tolist()
    names = resolve_speaker_names(speakers, stored_names)
    findings = tuple(finding for finding in model.findings if not finding.has_any_speaker(names))
    remaining_enrolment = enrolment.without(names)
    for name in sorted(set(names) & set(model.speakers)):
        for alias in list_other_names(enrolment.targets, name):
            if alias not in names:
                warn(f"the voice of {name!r} is still enrolled, as {alias!r}")
    return refit_model(
        model.replace(findings=findings), _transfer_adaptation(model, remaining_enrolment)
    )


def adapt_model[M: ModelLike](model: M, clips: Source, reader: Reader) -> M:
    """Return `model` refitted with those of the unlabelled `clips` that belong to its targets."""
    check_adaptable(model.enrolment)
    table = conform_table(reader.read(read_unlabelled_clips(clips, reader)), model.enrolment)
    attribution = attribute_clips(model.candidates.enrolment, table)
    if attribution is None:
        return model

    def refit_with(enrolment: Enrolment) -> M:
        return refit_model(model, enrolment, precision=reader.precision, placement=reader.placement)

    target_clips, impostor_clips = attribution
    if target_clips is None:
        return refit_with(model.enrolment) if model.adapted_clips else model
    regression = find_harm(undo_adaptation(model), refit_with, target_clips, impostor_clips)
    if regression:
        warn(f"{table.source}: the model is unchanged, because {regression}")
        return model
    return refit_with(Adapted.from_attribution(model.enrolment, target_clips))


def undo_adaptation[M: ModelLike](model: M) -> M:
    """Return `model` refitted to its labelled enrolment alone."""
    return refit_model(model, model.enrolment) if model.adapted_clips else model


def change_false_accept_rate[M: ModelLike](model: M, false_accept_rate: float) -> M:
    """Return `model` with the enrolment threshold for `false_accept_rate`, if that is new."""
    if false_accept_rate == model.false_accept_rate:
        return model
    estimate = estimate_enrolment_threshold(model.candidates, false_accept_rate)
    return model.replace(false_accept_rate=false_accept_rate, **estimate._asdict())


def fit_cosine_baseline[M: ModelLike](model: M) -> M:
    """Return an uncalibrated model that scores the labelled enrolment of `model` by cosine."""
    candidates = Candidates.fit(Cosine(), model.enrolment, [0])
    estimate = estimate_enrolment_threshold(candidates, model.false_accept_rate)
    return model.replace(
        candidates=candidates, calibrated=False, confidence=None, **estimate._asdict()
    )


def _replace_candidates[M: ModelLike](model: M, candidates: Candidates) -> M:
    """Return `model` with new `candidates` and their threshold, which keeps any calibration."""
    if not model.calibrated:
        return model.from_candidates(candidates, model.false_accept_rate, model.findings)
    old_threshold = cast(float, model.threshold)
    estimate = transfer_threshold(
        model.candidates, old_threshold, candidates, model.false_accept_rate
    )
    confidence = model.confidence
    if confidence is not None:
        confidence = confidence.shift_scores(estimate.threshold - old_threshold)
    return model.replace(
        candidates=candidates,
        confidence=confidence,
        threshold=estimate.threshold,
        margins=estimate.margins,
    )


def _transfer_adaptation(model: ModelLike, labelled: Enrolment) -> Enrolment:
    """Return `labelled` with those adapted clips of `model` that still apply to it."""
    enrolment = model.candidates.enrolment
    return enrolment.transfer_attribution(labelled) if isinstance(enrolment, Adapted) else labelled
