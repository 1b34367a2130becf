"""Fusion rules, which combine the scores of an ensemble's candidates."""

import numpy as np
from jaxtyping import Array, Float

from rpl_jax.core.config import Config
from rpl_jax.core.registry import Registry

CandidateWeights = Float[np.ndarray, " seeds"]
CandidateScores = Float[np.ndarray, "seeds clips targets"]
FusedScores = Float[Array | np.ndarray, "clips targets"]


class Fusion(Config):
    """A rule that combines the scores of the selected candidates.

    A subclass must implement `__call__`. If it sets `name`, `Fusion.of(name)` returns it.
    """

    registry = Registry("fusion")

    def __call__(self, scores: CandidateScores, weights: CandidateWeights) -> FusedScores:
        """Combine the candidates' scores. A subclass must implement this method.

        The result for a clip must not depend on other clips. `Model.scorer` can trace an
        implementation that uses only `jax.numpy` or array methods.

        Args:
            scores: The scores of the selected candidates, with shape (seeds, clips, targets).
            weights: The weight that the selection gave each of these candidates.

        Returns:
            The fused scores, with shape (clips, targets).
        """
        raise NotImplementedError


class Mean(Fusion):
    """The weighted mean of the selected candidates' scores."""

    name = "mean"

    def __call__(self, scores: CandidateScores, weights: CandidateWeights) -> FusedScores:
        return scores.__array_namespace__().tensordot(weights, scores, 1) / weights.sum()


class Median(Fusion):
    """The median of the selected candidates' scores, which ignores their weights."""

    name = "median"

    def __call__(self, scores: CandidateScores, weights: CandidateWeights) -> FusedScores:
        return scores.__array_namespace__().median(scores, axis=0)
