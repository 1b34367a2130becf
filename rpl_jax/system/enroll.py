"""Fitting a new model to labelled clips."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Unpack

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.background import overlap_with_compilation
from rpl_jax.core.trace_cache import trace_once
from rpl_jax.core.writing import PathLike, require_local_path
from rpl_jax.data.concatenation import check_comparable
from rpl_jax.data.formats.numbered import split_numbered
from rpl_jax.data.sources import Source
from rpl_jax.ensemble import Job, Trained
from rpl_jax.ensemble.members import resolve_seeds
from rpl_jax.errors import InputError
from rpl_jax.recipes import DEFAULT_RECIPE, EnsembleRecipe, Recipe
from rpl_jax.synthesis.augmentation import check_kinds
from rpl_jax.system.enrollment.assembly import DEFAULT_KINDS, assemble_enrolment
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.model import DEFAULT_FALSE_ACCEPT_RATE, Model, check_false_accept_rate
from rpl_jax.system.precompilation import precompile_selection_and_scoring
from rpl_jax.system.reader import InputOptions, Reader
from rpl_jax.system.updates import DEFAULT_SEED_COUNT


def enroll(
    targets: Source,
    negatives: Source | None = None,
    *,
    recipe: Recipe | str = DEFAULT_RECIPE,
    seeds: int | Sequence[int] = DEFAULT_SEED_COUNT,
    base_seed: int = 0,
    false_accept_rate: float = DEFAULT_FALSE_ACCEPT_RATE,
    augment: bool | Sequence[str] | None = None,
    audit: bool | None = None,
    validation: Source | None = None,
    validate_every: int = 100,
    target_count: int | None = None,
    folder: PathLike | None = None,
    callback: Callable[[Trained], object] | None = None,
    **options: Unpack[InputOptions],
) -> Model:
    """Fit a model that names the targets and rejects every other speaker.

    Args:
        targets: Labelled clips of the speakers to enrol, in any form that `as_table` accepts.
        negatives: Labelled clips of speakers who will be neither enrolled nor tested.
        recipe: A recipe's name, or a recipe with custom settings, such as `Paper(epochs=20)`.
        seeds: The number of candidates to train, or their seeds.
        base_seed: An offset that is added to every seed.
        false_accept_rate: The fraction of unknown voices that the threshold aims to accept.
        augment: Whether to learn from augmented copies of the targets' audio, or which kinds of
            copy to make. By default they are made if there is audio and the recipe uses them.
        audit: Whether to exclude the targets' clips that have no speech, are duplicates or are of
            another voice, and to detect one speaker under two names. It is on by default for the
            `robust` recipe. The results are in `model.findings`.
        validation: Labelled clips on which to measure every candidate during training. The results
            are in `model.candidates.validations`. The clips affect the model, and are stored in
            it, only if the recipe's `keep_best` or `selection` uses them.
        validate_every: The number of training steps between measurements on `validation`.
        target_count: For a split with numbered speakers, the number of targets. The remaining
            speakers become the negatives.
        folder: A directory for checkpoints, from which the same call resumes if interrupted.
        callback: A function that receives each batch of seeds, with its curves, when it finishes.
        **options: The options of `as_table`, such as `encoder`, `weights` and `sample_rate`.
            `precision` and `placement` also apply to training.

    Returns:
        The fitted model, with a threshold estimated from the enrolment.

    Raises:
        InputError: If the clips cannot be used, an argument is invalid or has no effect, or every
            candidate diverges.

    >>> from rpl_jax import simulated_speakers
    >>> targets, negatives, test = simulated_speakers()
    >>> model = enroll(targets, negatives, recipe="cosine")
    >>> model.identify([targets[:1], test[-1:]]).names
    ['target-1', None]
    """
    recipe = Recipe.of(recipe)
    recipe.check_settings_are_used()
    offset_seeds = [base_seed + seed for seed in resolve_seeds(seeds).tolist()]
    training_seeds = resolve_seeds(offset_seeds).tolist()
    check_false_accept_rate(false_accept_rate)
    if false_accept_rate != DEFAULT_FALSE_ACCEPT_RATE and not recipe.open_set:
        raise InputError(f"{false_accept_rate=} has no effect on a closed-set recipe")
    _check_validate_every(validate_every, validation, recipe)
    if folder is not None:
        require_local_path(folder)

    augmentation_kinds = _resolve_augmentation_kinds(augment, recipe)
    initial_reader = Reader(
        frames=recipe.needs_frames, target_count=target_count, is_for_training=True, **options
    )
    target_table = initial_reader.read(targets)
    if augment and not target_table.audio:
        raise InputError(f"{target_table.source}: holds embeddings, but augment needs audio")
    reader = initial_reader.match_table(target_table)
    negative_table = None
    if target_count is not None:
        target_table, negative_table = split_numbered(target_table, target_count)
    if negatives is not None:
        negative_source = negatives if negative_table is None else [negative_table, negatives]
        negative_table = reader.read(negative_source)
    if validation is not None:
        validation = reader.read(validation, "test")
        check_comparable(validation, target_table)
    initial_reader.check_options_are_used(target_table, negative_table, validation)
    if validation is not None:
        validation = validation.drop_audio()

    if audit is None:
        audit = recipe.audits
    enrolment, findings = assemble_enrolment(
        target_table, negative_table, reader, audit=audit, kinds=augmentation_kinds
    )
    if validation is not None and recipe.needs_validation:
        enrolment = enrolment.replace(validation=validation)
    precision = reader.effective_precision
    precompile = partial(
        precompile_selection_and_scoring,
        recipe,
        enrolment,
        len(training_seeds),
        precision,
        reader.placement,
    )
    with trace_once(), overlap_with_compilation(precompile):
        candidates = Candidates.fit(
            recipe,
            enrolment,
            training_seeds,
            validation=validation,
            validate_every=validate_every,
            folder=folder,
            callback=callback,
            precision=precision,
            placement=reader.placement,
        )
    return Model.from_candidates(candidates, false_accept_rate, findings)


def _check_validate_every(validate_every: int, validation: Source | None, recipe: Recipe) -> None:
    if require_integer("validate_every", validate_every, minimum=1) == Job.validate_every:
        return
    if validation is None:
        raise InputError(f"{validate_every=} has no effect without validation")
    if EnsembleRecipe.settings_of(recipe).keep_best:
        raise InputError(f"{validate_every=} has no effect with keep_best; set check_every instead")


def _resolve_augmentation_kinds(
    augment: bool | Sequence[str] | None, recipe: Recipe
) -> Sequence[str]:
    """Return the kinds of augmented copy that `augment` requests for `recipe`."""
    if augment and not recipe.uses_shifts:
        raise InputError(
            f"the {recipe.name} recipe does not use augment; to train it on augmented copies, make "
            "them with `rpl synthesize augment` and enrol them as clips"
        )
    if augment is None or augment is True:
        return DEFAULT_KINDS if recipe.uses_shifts else ()
    return check_kinds(augment) if augment else ()
