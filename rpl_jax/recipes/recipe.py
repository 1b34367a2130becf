"""The base class of the recipes."""

import dataclasses
from collections.abc import Collection
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Array, Float, PyTree

from rpl_jax.core.config import Config
from rpl_jax.core.registry import Registry
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.data.table import Table
from rpl_jax.ensemble import Job
from rpl_jax.errors import InputError

# The arrays that all the candidates of a model have in common, by name.
Shared = dict[str, np.ndarray]


class Recipe(Config):
    """A method that fits a candidate to an enrolment and scores clips with that candidate.

    A subclass declares its settings as annotated fields, and must implement `adapt` and `score`. It
    fits in closed form by overriding `prepare`, trains by overriding `job`, or does both. If it
    sets `name`, `Recipe.of(name)` returns it.

    `adapt` and `score` run under `jax.jit`, with the recipe's floats traced. Pad every array that
    grows with the enrolment by using `rpl_jax.padding`, so that an additional clip or speaker
    causes no compilation.

    Attributes:
        needs_frames: A class attribute that is True if the recipe reads `table.frames`.
        uses_shifts: A class attribute that is True if the recipe reads `enrolment.shifts`, which
            enrolment from audio then computes.
        audits: A class attribute that is True if `enroll` and `add` audit the clips by default.
    """

    registry = Registry("recipe")
    needs_frames: ClassVar[bool] = False
    uses_shifts: ClassVar[bool] = False
    audits: ClassVar[bool] = False

    @property
    def open_set(self) -> bool:
        """Whether the scores can reject an unknown speaker. If not, every clip receives a name."""
        return True

    @property
    def needs_validation(self) -> bool:
        """Whether fitting requires labelled validation clips."""
        return False

    def unused_settings(self) -> set[str]:
        """Return the fields that have no effect, given the values of the other fields.

        Returns:
            The field names. It is an error to change one of these fields from its default.
        """
        return set()

    def check_settings_are_used(self, allowed: Collection[str] = ()) -> None:
        """Check that each of `unused_settings` has its default value.

        Args:
            allowed: The names of fields that are exempt from the check.

        Raises:
            InputError: If a field that has no effect differs from its default.
        """
        for name, default in self._get_unused_defaults().items():
            if name not in allowed and getattr(self, name) != default:
                raise InputError(
                    f"{name}={getattr(self, name)!r} has no effect on {self.to_dict()['name']}, "
                    f"given its other settings; leave {name} at {default!r}"
                )

    def reset_unused_settings(self) -> Self:
        """Reset each of `unused_settings` to its default value.

        Returns:
            An equivalent recipe that passes `check_settings_are_used`.
        """
        return self.replace(**self._get_unused_defaults())

    def _get_unused_defaults(self) -> dict[str, object]:
        unused_names = self.unused_settings()
        return {
            field.name: field.default
            for field in dataclasses.fields(self)
            if field.name in unused_names and field.default is not dataclasses.MISSING
        }

    def for_training(self) -> Self:
        """Normalize the settings that apply only after training, such as selection and fusion.

        Returns:
            A recipe that is equal for all recipes that train the same candidates.
        """
        return self

    def prepare(self, enrolment: Enrolment) -> Shared:
        """Compute the arrays that are the same for every seed.

        Args:
            enrolment: The clips to fit.

        Returns:
            The arrays by name. They are stored with the model and passed to the other methods as
            `shared`. The default is an empty dict.
        """
        return {}

    def job(self, enrolment: Enrolment, shared: Shared) -> Job | None:
        """Create the job that each seed trains.

        Args:
            enrolment: The clips to fit.
            shared: The result of `prepare`.

        Returns:
            The job, whose parameters may be any pytree of arrays. The default is None, which means
            that `prepare` does all the fitting.
        """
        return None

    def features(self, shared: Shared, table: Table) -> PyTree:
        """Compute the input `x` of `adapt` and `score`.

        Args:
            shared: The result of `prepare`.
            table: The clips. `Model.scorer` passes an object whose `embeddings` or `frames` are
                traced.

        Returns:
            A pytree of arrays with a row for each clip, or for each segment of a clip. The default
            is `table.embeddings`.
        """
        return table.embeddings

    def per_clip(self, table: Table, rows: np.ndarray) -> np.ndarray:
        """Reduce the outputs for the rows of `features` to an output for each clip.

        Args:
            table: The clips that were passed to `features`.
            rows: The output of `adapt` or `score`.

        Returns:
            An array with a row for each clip. The default is `rows`.
        """
        return rows

    def adapt(self, shared: Shared, params: PyTree, x: PyTree) -> Float[Array, "clips width"]:
        """Compute the embeddings of a single candidate. A subclass must implement this method.

        Args:
            shared: The result of `prepare`.
            params: The candidate's trained parameters.
            x: A batch of rows of the result of `features`.

        Returns:
            An embedding for each row of `x`.
        """
        raise NotImplementedError

    def score(self, shared: Shared, params: PyTree, x: PyTree) -> Float[Array, "clips columns"]:
        """Compute the scores of a single candidate. A subclass must implement this method.

        Args:
            shared: The result of `prepare`.
            params: The candidate's trained parameters.
            x: A batch of rows of the result of `features`.

        Returns:
            The scores for each row of `x`, where a higher score means a likelier speaker. The
            targets' columns come first, and any further columns are ignored.
        """
        raise NotImplementedError

    def selection_points(
        self, enrolment: Enrolment, params: PyTree
    ) -> dict[str, Float[np.ndarray, "seeds rows width"]]:
        """Return the points whose eigenvalue variances the selection receives.

        Args:
            enrolment: The clips that were fitted.
            params: The parameters of all the candidates, stacked along the first axis.

        Returns:
            Arrays with shape (seeds, rows, width), by name. The default is an empty dict.
        """
        return {}
