"""The result of training, with one entry for each member."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree, UInt32

from rpl_jax.core.values import Value
from rpl_jax.core.writing import PathLike
from rpl_jax.ensemble.models import format_path, pack_model, unpack_model
from rpl_jax.ensemble.orbax_files import load_fields, restore_structure, save_fields
from rpl_jax.ensemble.tracing import count_bytes
from rpl_jax.errors import InputError

DIVERGED_LOSS_GROWTH = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trained(Value):
    """The results of some or all of an ensemble's members, in host memory.

    The first axis of every array is the member. Indexing a `Trained` indexes that axis.

    Attributes:
        seeds: The seed of each member.
        params: The trained parameters, or None if `reduce` was passed.
        losses: The loss before each step. It is NaN after a rule has stopped the member.
        finite: Whether all of a member's parameters and losses are finite.
        terms: The value of each named term and metric of the loss before each step.
        validations: The output of `Job.validate` at each validation. A stopped member repeats its
            last output.
        best_steps: With `Job.keep_best`, the step after which the parameters were taken.
        outputs: The output of `reduce` for each member's parameters.
        hyperparameters: Each member's hyperparameters at its last step.
        step_counts: With a rule or a stream, the number of steps that each member ran.
    """

    seeds: UInt32[np.ndarray, " seeds"]
    params: PyTree
    losses: Float[np.ndarray, "seeds steps"]
    finite: Bool[np.ndarray, " seeds"]
    terms: dict[str, Float[np.ndarray, "seeds steps"]] = field(default_factory=dict)
    validations: PyTree = None
    best_steps: Int[np.ndarray, " seeds"] | None = None
    outputs: PyTree = None
    hyperparameters: dict[str, np.ndarray] = field(default_factory=dict)
    step_counts: Int[np.ndarray, " seeds"] | None = None

    def __repr__(self) -> str:
        summary = [f"members={np.size(self.seeds)}", f"steps={np.shape(self.losses)[-1]}"]
        summary.append(f"params={count_bytes(self.params) / 1e6:.3g} MB")
        for name, entries in ("terms", self.terms), ("hyperparameters", self.hyperparameters):
            if entries:
                summary.append(f"{name}={list(entries)}")
        return f"Trained({', '.join(summary)})"

    def __getitem__(self, indices: slice | np.ndarray) -> "Trained":
        return jax.tree.map(lambda leaf: leaf[indices], self)

    def __setitem__(self, indices: list[int] | np.ndarray, source: "Trained") -> None:
        for leaf, source_leaf in zip(jax.tree.leaves(self), jax.tree.leaves(source), strict=True):
            leaf[indices] = source_leaf

    def diverged(self) -> Bool[np.ndarray, " seeds"]:
        """Return which seeds diverged.

        Returns:
            True for each seed that has a non-finite value, or whose loss grew by a factor of more
            than 100.
        """
        if not self.losses.size:
            return ~self.finite
        initial_loss = np.abs(self.losses[:, :1]).max(axis=1, initial=1)
        final_steps = np.maximum(0, self._get_step_counts()[:, None] - np.arange(1, 6))
        final_loss = np.take_along_axis(self.losses, final_steps, axis=1).min(axis=1)
        return ~self.finite | (final_loss > DIVERGED_LOSS_GROWTH * initial_loss)

    def get_model(self, index: int) -> Any:
        """Return one member's trained model, in the form in which `Job.init` returns it.

        Args:
            index: The index of the member.

        Returns:
            Its parameters. An NNX module is in evaluation mode.

        Raises:
            InputError: If `reduce` has freed the parameters.
        """
        if self.params is None:
            raise InputError("Trained.params is None, because train was called with reduce")
        return unpack_model(jax.tree.map(lambda leaf: leaf[index], self.params))

    def to_rows(self) -> list[dict[str, object]]:
        """Summarize each member as a flat dict, which `pandas.DataFrame` and Polars both read.

        Returns:
            The member's index, seed, step count and hyperparameters, and whether it diverged. Then
            come the last value of each curve, and the scalars of its last validation and `outputs`.
        """
        indices = np.arange(len(self.seeds))
        step_counts = self._get_step_counts()
        curves = {"loss": self.losses, **self.terms} if self.losses.size else {}
        named_columns = {
            "member": indices,
            "seed": self.seeds,
            "step_count": step_counts,
            "best_step": self.best_steps,
            "diverged": self.diverged(),
        }
        groups: dict[str, PyTree] = {
            "": named_columns,
            "hyperparameters": self.hyperparameters,
            "terms": {name: curve[indices, step_counts - 1] for name, curve in curves.items()},
        }
        columns: dict[str, np.ndarray] = {}
        for group_name, group in groups.items():
            for name, column in group.items():
                columns[f"{group_name}/{name}" if name in columns else name] = column
        nested_columns = {
            "validation": jax.tree.map(lambda leaf: leaf[:, -1], self.validations),
            "output": self.outputs,
        }
        columns |= {
            format_path(path): column for path, column in jax.tree.leaves_with_path(nested_columns)
        }
        lists = {name: _to_list(column) for name, column in columns.items() if np.ndim(column) == 1}
        return [{name: values[index] for name, values in lists.items()} for index in indices]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Save every field as an Orbax checkpoint. With several hosts, all must call this.

        Args:
            path: A new directory, or any URL that Orbax supports, such as `gs://bucket/run`.
            overwrite: Whether to replace a result that was saved at `path`.

        Raises:
            InputError: If `path` exists and may not be replaced, or cannot be written.
        """
        save_fields(path, vars(self), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike, *, like: PyTree = None) -> "Trained":
        """Load a result that `save` wrote. No stored code is run.

        Args:
            path: The directory or URL.
            like: Any one model as `Job.init` returns it, which gives `params` its structure.
                Without it, all containers are restored as dicts and lists.

        Returns:
            The saved result.

        Raises:
            InputError: If `path` holds no saved result, or its parameters do not fit `like`.
        """
        fields = load_fields(path)
        if like is not None:
            fields["params"] = restore_structure(path, fields["params"], pack_model(like))
        return cls(**fields)

    def of_seeds(self, seeds: np.ndarray) -> "Trained":
        """Return the results for `seeds`, in the order of `seeds`.

        Args:
            seeds: Seeds that all occur in `self.seeds`.

        Returns:
            A `Trained` with one member for each of `seeds`.
        """
        if np.array_equal(seeds, self.seeds):
            return self
        order = self.seeds.argsort()
        return self[order[np.searchsorted(self.seeds, seeds, sorter=order)]]

    def _get_step_counts(self) -> Int[np.ndarray, " seeds"]:
        if self.step_counts is None:
            return np.full(len(self.seeds), self.losses.shape[1])
        return self.step_counts


def concatenate_results(results: list[Trained]) -> Trained:
    """Concatenate `results` along the member axis."""
    if len(results) == 1:
        return results[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *results)


def _to_list(column: np.ndarray) -> list[object]:
    """Convert `column` to Python values, so that a float32 of 0.01 becomes exactly 0.01."""
    if jax.dtypes.issubdtype(column.dtype, np.floating):
        return [float(str(value)) for value in column]
    return column.tolist()
