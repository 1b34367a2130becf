"""Candidates that are reduced to their scores, among which any rule can still select."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Trained
from rpl_jax.recipes import Recipe
from rpl_jax.system.fitting.candidates import Candidates


class _ScoredCandidates(Candidates):
    """Looks up the validation clips' scores for selection, and otherwise the threshold clips'."""

    def each_score(self, table: Table) -> Float[np.ndarray, "seeds clips targets"]:
        table_name = "validation" if table is self.enrolment.validation else "threshold"
        scores = self.trained.outputs["scores"][table_name]
        assert len(table) == scores.shape[1], f"the {table_name} scores belong to another table"
        return scores

    def scores(
        self, table: Table, *, kept: ArrayLike | None = None
    ) -> Float[np.ndarray, "clips targets"]:
        return self.fused(self.each_score(table))


def reduce_candidates(candidates: Candidates, tables: Mapping[str, Table]) -> Trained:
    """Return the results of `candidates`, with their scores on `tables` instead of parameters."""
    scores = {name: candidates.each_score(table) for name, table in tables.items()}
    outputs = {"scores": scores, "variances": candidates.variances, "spectra": candidates.spectra}
    return candidates.trained.replace(params=None, terms={}, validations=None, outputs=outputs)


def select_candidates(recipe: Recipe, enrolment: Enrolment, reduced: Trained) -> Candidates:
    """Apply the selection of `recipe` to `reduced`, which is any seeds of `reduce_candidates`."""
    return _ScoredCandidates(
        recipe=recipe,
        enrolment=enrolment,
        shared={},
        trained=reduced,
        variances=reduced.outputs.get("variances", {}),
        cached_spectra=reduced.outputs.get("spectra", {}),
        weights=np.ones(len(reduced.seeds)),
    ).selected()
