"""Selection rules, which assign a weight to each candidate of an ensemble."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from jaxtyping import Float, UInt32

from rpl_jax.core.config import Config, Size, Weight
from rpl_jax.core.registry import Registry
from rpl_jax.core.values import Value
from rpl_jax.ensemble import select
from rpl_jax.recipes.fusion import CandidateScores, CandidateWeights, Fusion


@dataclass(frozen=True, eq=False)
class Evidence(Value):
    """The input of a `Selection`, which describes the candidates that did not diverge.

    Attributes:
        seeds: The seed of each candidate.
        losses: The training loss of each candidate at each step.
        variances: The eigenvalue variance of each candidate, by the name of the selection points.
        drop: The recipe's `drop` setting.
        validation: The scores of the validation clips, with shape (seeds, clips, targets). They are
            provided if the selection sets `needs_validation`.
        error: A function from validation scores with shape (clips, targets) to the value of the
            recipe's `criterion`.
        fuse: The recipe's fusion.
        spectra: The eigenvalues behind `variances`, in descending order for each candidate.
    """

    seeds: UInt32[np.ndarray, " seeds"]
    losses: Float[np.ndarray, "seeds steps"]
    variances: dict[str, Float[np.ndarray, " seeds"]]
    drop: float
    validation: CandidateScores
    error: Callable[[Float[np.ndarray, "clips targets"]], float]
    fuse: Fusion
    spectra: dict[str, Float[np.ndarray, "seeds points"]] = field(default_factory=dict)


class Selection(Config):
    """A rule that assigns a weight to each candidate.

    A subclass must implement `__call__`. If it sets `name`, `Selection.of(name)` returns it.

    Attributes:
        needs_validation: A class attribute that must be True if the rule reads
            `evidence.validation` or calls `evidence.error`.
    """

    registry = Registry("selection")
    needs_validation: ClassVar[bool] = False

    def __call__(self, evidence: Evidence) -> CandidateWeights:
        """Compute the candidates' weights. A subclass must implement this method.

        Args:
            evidence: The candidates' losses, spectra, eigenvalue variances and validation scores.

        Returns:
            A non-negative weight or a boolean for each of `evidence.seeds`. A weight of 0 drops
            the candidate.
        """
        raise NotImplementedError


class Eigenvalue(Selection):
    """The selection of SpeakerRPL v2, which drops candidates with a high eigenvalue variance.

    For each set of selection points, it drops the fraction `drop` with the highest variance.
    """

    name = "eigenvalue"

    def __call__(self, evidence: Evidence) -> CandidateWeights:
        return select(evidence.variances.values(), seeds=evidence.seeds, drop=evidence.drop)


class Weighted(Selection):
    """A selection whose weights decrease exponentially with the validation error.

    Attributes:
        sharpness: A weight is divided by exp(sharpness) for each standard deviation of the errors.
    """

    name = "weighted"
    needs_validation = True
    sharpness: Weight = 1.0

    def __call__(self, evidence: Evidence) -> CandidateWeights:
        errors = np.array([evidence.error(scores) for scores in evidence.validation])
        return np.exp(-self.sharpness * (errors - errors.min()) / (errors.std() or 1))


class Greedy(Selection):
    """A forward selection that adds the candidate that minimizes the fused validation error.

    A candidate's weight is the number of times that it is added. A tie goes to the candidate with
    the lowest weight.

    Attributes:
        rounds: The number of additions.
    """

    name = "greedy"
    needs_validation = True
    rounds: Size = 20

    def __call__(self, evidence: Evidence) -> CandidateWeights:
        weights = np.zeros(len(evidence.seeds), np.float32)

        def compute_sort_key(candidate_index: int) -> tuple[float, float]:
            trial_weights = weights.copy()
            trial_weights[candidate_index] += 1
            is_selected = trial_weights > 0
            scores = evidence.fuse(evidence.validation[is_selected], trial_weights[is_selected])
            return evidence.error(np.asarray(scores)), float(weights[candidate_index])

        for _ in range(self.rounds):
            best_index = min(range(len(weights)), key=compute_sort_key)
            weights[best_index] += 1
        return weights
