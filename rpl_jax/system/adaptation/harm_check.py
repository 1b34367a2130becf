"""A held-out test of whether adaptation increases a model's errors."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from jaxtyping import Bool

from rpl_jax.data.concatenation import concatenate
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.system.adaptation.adapted_enrolment import Adapted
from rpl_jax.system.fitting.candidates import Candidates

# An increase in errors is significant if it exceeds both this fraction of the clips and this many
# standard deviations of a sign test.
MIN_ERROR_RATE_INCREASE = 0.01
MIN_SIGN_TEST_Z_SCORE = 2


class ThresholdedModel(Protocol):
    """The attributes of a model that `find_harm` reads."""

    @property
    def candidates(self) -> Candidates: ...

    @property
    def enrolment(self) -> Enrolment: ...

    @property
    def thresholds(self) -> dict[str, float]: ...


def find_harm(
    model: ThresholdedModel,
    refit: Callable[[Enrolment], ThresholdedModel],
    attributed: Table,
    impostors: Table | None,
) -> str | None:
    """Return why adapting to `attributed` would make `model` worse, or None if it would not.

    `refit` fits a trial model with half of each target's clips. The other half measures its misses.
    Their scores for the wrong targets, and the scores of `impostors`, measure its false accepts.
    """
    speakers = attributed.require_speakers()
    if len(set(speakers)) < 2:
        return "only one target was found, whose voice cannot be separated from the condition"
    order = np.argsort(speakers, kind="stable")
    held_out = attributed[order[1::2]]
    trial_model = refit(Adapted.from_attribution(model.enrolment, attributed[order[::2]]))
    clips = concatenate([held_out, impostors] if impostors else [held_out])
    is_target_trial = np.zeros((len(clips), len(model.enrolment.speakers)), bool)
    is_target_trial[np.arange(len(held_out)), model.enrolment.columns_of(held_out)] = True

    errors_before = _find_errors(model, clips, is_target_trial)
    errors_after = _find_errors(trial_model, clips, is_target_trial)
    for error_name, before in errors_before.items():
        after = errors_after[error_name]
        increase = int(after.sum() - before.sum())
        discordant_count = (after != before).sum()
        max_increase = max(
            MIN_ERROR_RATE_INCREASE * len(before), MIN_SIGN_TEST_Z_SCORE * discordant_count**0.5
        )
        if increase > max_increase:
            return (
                f"{error_name} rose from {before.sum()} to {after.sum()} "
                f"in {len(before)} held-out clips"
            )
    return None


def _find_errors(
    model: ThresholdedModel, clips: Table, is_target_trial: Bool[np.ndarray, "clips targets"]
) -> dict[str, Bool[np.ndarray, " clips"]]:
    """Return which `clips` are false accepts, and which of the targets' clips are misses."""
    is_accepted = model.candidates.scores(clips) > np.array([list(model.thresholds.values())])
    return {
        "false accepts": (is_accepted & ~is_target_trial).any(axis=1),
        "misses": ~is_accepted[is_target_trial],
    }
