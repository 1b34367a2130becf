"""The loss of one batch, with its logged terms and the model's new state."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray, PyTree

from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.models import MODEL_STATE_NAMES, get_next_model_state, unpack_model
from rpl_jax.errors import InputError

# The total loss, with the mean of each term and the new model state.
LossOutput = tuple[Array, tuple[dict[str, Array], PyTree]]


class Metric(NamedTuple):
    """An entry in the dict of a loss that is logged but never optimized.

    Attributes:
        value: A value for each example or for the batch. Its mean is logged.
    """

    value: ArrayLike


def apply_to_batch[Output](
    job: Job, rows: Array, mask: Array, function: Callable[[PyTree, Array | None], Output]
) -> Output:
    """Return `function(batch, mask)` for the `rows` of `job.data`.

    Unless `job.ignores_padding` is set, a short batch is cut to its true size and gets no mask.
    For a stream, `job.data` is the batch.
    """

    def apply_to_rows(rows: Array, mask: Array | None = None) -> Output:
        return function(jax.tree.map(lambda column: column[rows], job.data), mask)

    if job.batches.is_stream:
        return function(job.data, None)
    if job.ignores_padding:
        return apply_to_rows(rows, mask)
    sizes = job.batches.sizes
    if sizes == (len(rows),):
        return apply_to_rows(rows)
    rows = rows[jnp.argsort(~mask)]
    size_index = (mask.sum() >= jnp.array(sizes[1:])).sum()
    branches = [lambda size=size: apply_to_rows(rows[:size]) for size in sizes]
    return jax.lax.switch(size_index, branches)


def compute_batch_loss(
    job: Job, params: PyTree, key: PRNGKeyArray, batch: PyTree, mask: Array | None
) -> LossOutput:
    """Return the total loss of `batch`, with the mean of each term and the new model state."""
    model = unpack_model(params, is_training=True)
    outputs, state_updates = _split_outputs(job.loss(model, batch, key))
    terms = {name: _average_output(name, output, mask) for name, output in outputs.items()}
    optimized_names = [name for name, output in outputs.items() if not isinstance(output, Metric)]
    if not optimized_names or isinstance(outputs.get("loss"), Metric):
        raise InputError(
            f"Job.loss returns nothing to optimize among {list(outputs)}; return at least one "
            "term, and any term named 'loss', without Metric"
        )
    if "loss" not in terms:
        terms["loss"] = jnp.asarray(sum(terms[name] for name in optimized_names))
    return terms["loss"], (terms, get_next_model_state(params, model, state_updates))


def _split_outputs(output: PyTree) -> tuple[dict[str, Array | Metric], PyTree]:
    """Return the named terms and metrics in the `output` of `Job.loss`, and its new state."""
    is_pair = isinstance(output, tuple) and not isinstance(output, Metric)
    losses, auxiliary = output if is_pair else (output, {})
    outputs = dict(losses) if isinstance(losses, dict) else {"loss": losses}
    if not isinstance(auxiliary, Mapping):
        return outputs, auxiliary
    state_updates = {}
    for name, value in auxiliary.items():
        if name in MODEL_STATE_NAMES or not isinstance(value, Metric | jax.Array | float | int):
            state_updates[name] = value
        elif name in outputs:
            raise InputError(f"Job.loss returns {name!r} both as a term and as a metric")
        else:
            outputs[name] = value if isinstance(value, Metric) else Metric(value)
    return outputs, state_updates


def _average_output(name: str, output: Array | Metric, mask: Array | None) -> Array:
    """Return the mean of `output` over the examples, on its first axis, that `mask` marks."""
    if isinstance(output, Metric):
        output = jnp.asarray(output.value, float)
        mask = mask if output.ndim else None
    if mask is None:
        return jnp.mean(output)
    if jnp.shape(output)[:1] != mask.shape:
        raise InputError(
            f"with ignores_padding=True, the term {name!r} needs a first axis of {len(mask)} "
            f"examples, but has shape {jnp.shape(output)}; return a loss for each example"
        )
    return jnp.mean(output, where=jnp.expand_dims(mask, range(1, output.ndim)))
