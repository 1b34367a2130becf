"""The interface of `Model`, for the modules that it delegates to and that cannot import it."""

from typing import Protocol, Self, Unpack

import numpy as np
from jaxtyping import Float

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.sources import Source
from rpl_jax.data.table import Table
from rpl_jax.recipes import Recipe
from rpl_jax.system.decisions.probability import Confidence
from rpl_jax.system.decisions.records import Decisions
from rpl_jax.system.enrollment.audit import Finding
from rpl_jax.system.fitting.candidates import Candidates
from rpl_jax.system.reader import ScoringOptions


class ModelLike(Protocol):
    """The members of `Model` that measuring and updating use. `Model` documents each of them."""

    @property
    def candidates(self) -> Candidates: ...

    @property
    def threshold(self) -> float | None: ...

    @property
    def false_accept_rate(self) -> float: ...

    @property
    def calibrated(self) -> bool: ...

    @property
    def margins(self) -> tuple[float, ...]: ...

    @property
    def findings(self) -> tuple[Finding, ...]: ...

    @property
    def confidence(self) -> Confidence | None: ...

    @property
    def recipe(self) -> Recipe: ...

    @property
    def enrolment(self) -> Enrolment: ...

    @property
    def adapted_clips(self) -> Table | None: ...

    @property
    def speakers(self) -> tuple[str, ...]: ...

    @property
    def thresholds(self) -> dict[str, float]: ...

    @classmethod
    def from_candidates(
        cls, candidates: Candidates, false_accept_rate: float, findings: tuple[Finding, ...]
    ) -> Self: ...

    def replace(self, /, **changes: object) -> Self: ...

    def read(self, clips: Source, **options: Unpack[ScoringOptions]) -> Table: ...

    def decide(
        self, table: Table, scores: Float[np.ndarray, "clips speakers"], *, top: int = 3
    ) -> Decisions: ...
