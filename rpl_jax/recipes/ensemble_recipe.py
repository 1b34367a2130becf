"""The base class of the recipes that train a candidate for each seed."""

from typing import Annotated, Literal, Self

import msgspec

from rpl_jax.core.config import Config, Fraction, Size
from rpl_jax.recipes.fusion import Fusion, Mean
from rpl_jax.recipes.recipe import Recipe
from rpl_jax.recipes.samplers import Draws, Sampler
from rpl_jax.recipes.selection import Eigenvalue, Selection


class EnsembleRecipe(Recipe):
    """A recipe that trains a candidate for each seed, and then selects and fuses the candidates.

    A subclass inherits the settings below, and must implement `job`, `adapt` and `score`.

    Attributes:
        sampler: The sampler of the batches. It takes effect only if `job` calls it.
        average: The decay of an exponential moving average of the parameters, which replaces the
            final parameters. 0 disables the average.
        keep_best: Whether each seed keeps the parameters of its best step on the validation clips.
        check_every: The number of steps between the evaluations of `keep_best`.
        criterion: The validation metric to minimize. If the validation clips have no unknown
            speakers, the open-set error is the EER.
        selection: The rule that assigns a weight to each candidate.
        fusion: The rule that combines the candidates' scores.
        drop: The fraction of the candidates that the `eigenvalue` selection drops for each
            variance. 0 keeps every candidate.
    """

    sampler: Sampler = Draws()
    average: Fraction = 0.0
    keep_best: bool = False
    check_every: Size = 20
    criterion: Literal["open_set_error", "eer", "min_dcf"] = "open_set_error"
    selection: Selection = Eigenvalue()
    fusion: Fusion = Mean()
    # The limit of a half guarantees that two variances leave at least one candidate.
    drop: Annotated[float, msgspec.Meta(ge=0, lt=0.5)] = 1 / 3

    @staticmethod
    def settings_of(recipe: Recipe) -> "EnsembleRecipe":
        """Return the ensemble settings that apply to `recipe`.

        Args:
            recipe: A recipe of any class.

        Returns:
            `recipe` if it is an `EnsembleRecipe`, and otherwise settings that average all the
            candidates.
        """
        return recipe if isinstance(recipe, EnsembleRecipe) else _FUSE_ALL_SETTINGS

    @property
    def needs_validation(self) -> bool:
        return self.keep_best or self.selection.needs_validation

    def for_training(self) -> Self:
        criterion = self.criterion if self.keep_best else "eer"
        return self.replace(selection=Eigenvalue(), fusion=Mean(), drop=0, criterion=criterion)

    def unused_settings(self) -> set[str]:
        is_unused = {
            "check_every": not self.keep_best,
            "criterion": not self.needs_validation,
            "drop": self.selection.is_built_in() and self.selection != Eigenvalue(),
            "batch_size": self.sampler.name == "episodic",
        }
        return {name for name in is_unused if is_unused[name]}

    def ignores_padding(self, *parts: Config | None) -> bool:
        """Return whether further padding is guaranteed not to change the result of the job.

        Args:
            *parts: The adapter and the loss that the job uses. None is skipped.

        Returns:
            The value for `Job.ignores_padding`. It is True only if the recipe, its sampler and
            `parts` are all built in, and the sampler ignores padding.
        """
        components = [component for component in (self.sampler, *parts) if component]
        return (
            all(component.is_built_in() for component in components)
            and self.sampler.ignores_padding
            and type(self).__module__.startswith("rpl_jax.")
        )


_FUSE_ALL_SETTINGS = EnsembleRecipe(drop=0)
