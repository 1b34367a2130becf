"""Rules that stop members, or restart them from better ones, after each validation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.values import Value
from rpl_jax.errors import InputError


@dataclass(frozen=True, eq=False)
class Population(Value):
    """The members that are still training, as a rule receives and returns them.

    A rule is a pure function of a `Population`. It stops members by leaving them out, as in
    `population[population.errors < 0.5]`, and it may replace `parents` and `hyperparameters`.

    Attributes:
        step: The number of steps completed.
        initial_count: The number of members at the first step.
        indices: The index of each member in the result. In `train_all`, the jobs' members are
            numbered consecutively.
        error_history: The error at each validation so far: the output of `Job.keep_best`, or else
            of `Job.validate`. Lower is better, and NaN counts as infinity.
        hyperparameters: The values with which each member continues.
        parents: The entry of `indices` whose parameters and optimizer state each member continues
            from. A member keeps its own seed and batches.
    """

    step: int
    initial_count: int
    indices: Int[np.ndarray, " members"]
    error_history: Float[np.ndarray, "members validations"]
    hyperparameters: dict[str, np.ndarray]
    parents: Int[np.ndarray, " members"]

    @property
    def errors(self) -> Float[np.ndarray, " members"]:
        """The error of each member at the latest validation."""
        return self.error_history[:, -1]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: slice | list[int] | np.ndarray) -> "Population":
        return self.replace(
            indices=self.indices[rows],
            error_history=self.error_history[rows],
            hyperparameters={name: values[rows] for name, values in self.hyperparameters.items()},
            parents=self.parents[rows],
        )


Rule = Callable[[Population], Population]


@dataclass(frozen=True)
class SuccessiveHalving(Value):
    """A rule that keeps the best members at geometrically spaced steps (Jamieson and Talwalkar).

    Attributes:
        first_step: The step of the first cut. Each cut happens at the first validation that is due.
        factor: The ratio between the steps of consecutive cuts, and between the members before and
            after a cut.
        min_members: The number of members that always finish.
    """

    first_step: int
    factor: int = 3
    min_members: int = 1

    def __post_init__(self) -> None:
        require_integer("first_step", self.first_step, minimum=1)
        require_integer("factor", self.factor, minimum=2)
        require_integer("min_members", self.min_members, minimum=1)

    def __call__(self, population: Population) -> Population:
        """Return the members of `population` that survive the cuts up to its step."""
        divisor = 1
        while self.first_step * divisor <= population.step:
            divisor *= self.factor
        kept_count = max(self.min_members, math.ceil(population.initial_count / divisor))
        return population[np.argsort(population.errors, kind="stable")[:kept_count]]


@dataclass(frozen=True)
class PopulationBasedTraining(Value):
    """A rule that replaces the worst members with perturbed copies of the best (Jaderberg et al.).

    Attributes:
        bounds: The lowest and highest value of each hyperparameter to perturb. The others are
            copied unchanged.
        fraction: The fraction of the members to replace, and of those to copy from.
        factors: The factors, of which a random one multiplies each perturbed value.
        seed: The seed of the random choices.
    """

    bounds: Mapping[str, tuple[float, float]]
    fraction: float = 0.25
    factors: tuple[float, ...] = (0.8, 1.25)
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.fraction <= 0.5:
            raise InputError(f"fraction must be above 0 and at most 0.5, not {self.fraction}")

    def __call__(self, population: Population) -> Population:
        """Return `population` with new `parents` and `hyperparameters` for its worst members."""
        unknown_names = self.bounds.keys() - population.hyperparameters.keys()
        if unknown_names:
            raise InputError(f"bounds names {min(unknown_names)!r}, which is not a hyperparameter")
        generator = np.random.default_rng([self.seed, population.step])
        ranking = np.argsort(population.errors, kind="stable")
        replaced_count = min(math.ceil(self.fraction * len(population)), len(population) // 2)
        worst_rows = ranking[len(population) - replaced_count :]
        parent_rows = np.arange(len(population))
        parent_rows[worst_rows] = generator.choice(ranking[:replaced_count], replaced_count)
        parents = population[parent_rows]
        for name, (lowest, highest) in self.bounds.items():
            values = parents.hyperparameters[name]
            factors = generator.choice(self.factors, values[worst_rows].shape)
            values[worst_rows] = np.clip(values[worst_rows] * factors, lowest, highest)
        return population.replace(parents=parents.indices, hyperparameters=parents.hyperparameters)
