"""Converting a caller's clips and speaker names to the form that a fitted model uses."""

from collections.abc import Iterable, Sequence
from typing import Unpack

import numpy as np

from rpl_jax.data.bandwidth import warn_of_band_mismatch
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.labels import normalize_names
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.errors import InputError
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.reader import Reader, ScoringOptions


def create_reader(candidates: Candidates, **options: Unpack[ScoringOptions]) -> Reader:
    """Return a reader with `options` that embeds audio as the enrolment of `candidates` was."""
    return Reader(
        encoder=candidates.enrolment.labelled.clips.encoder,
        frames=candidates.recipe.needs_frames,
        is_encoder_fixed=True,
        **options,
    )


def read_compatible_table(clips: Source, reader: Reader, enrolment: Enrolment) -> Table:
    """Read `clips` with `reader` into a table that is comparable with `enrolment`."""
    table = reader.read(clips, "test")
    reader.check_options_are_used(table)
    return conform_table(table, enrolment)


def conform_table(table: Table, enrolment: Enrolment) -> Table:
    """Check `table` against `enrolment`, and spell its speakers as `enrolment` does."""
    targets = enrolment.targets
    if table.dimension != targets.dimension:
        raise InputError(
            f"{table.source}: has {table.dimension} dimensions, "
            f"but the model was enrolled with {targets.dimension}"
        )
    warn_of_band_mismatch(targets, table)
    if table.speakers is None:
        return table
    return table.normalize_speakers(enrolment.everyone)


def resolve_speaker_names(speakers: Iterable[object], valid_names: Sequence[str]) -> list[str]:
    """Return `speakers` as `valid_names` spells them. Raise InputError for any other name."""
    requested_names = np.array([str(speaker) for speaker in speakers], str)
    names = normalize_names(requested_names, valid_names).tolist()
    for name in names:
        if name not in valid_names:
            raise InputError(f"the model has no speaker named {name!r}")
    return names
