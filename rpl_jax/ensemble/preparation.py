"""Preparing a job for the executor: checking it, and deriving its shapes and its fingerprint."""

import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct
from jax.experimental import multihost_utils
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.backend import ACCELERATOR_BACKEND, use_backend
from rpl_jax.core.closure_fingerprint import compute_closure_fingerprint
from rpl_jax.core.compiler_options import CompilerHint
from rpl_jax.core.fingerprint import compute_fingerprint
from rpl_jax.core.programs import get_abstract_arrays
from rpl_jax.core.trace_cache import compute_trace_fingerprint, get_trace_cache, memoize_in_call
from rpl_jax.ensemble.batches import Batches, resolve_batch_sizes
from rpl_jax.ensemble.buffers import pad_aligned_rows
from rpl_jax.ensemble.data_sources import BatchStream, MappedData, open_data_source
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.loop import init_state, run_steps, validate_state
from rpl_jax.ensemble.members import MemberSettings, MemberTable, bind_member
from rpl_jax.ensemble.models import pack_model, unpack_model
from rpl_jax.ensemble.objective import apply_to_batch, compute_batch_loss
from rpl_jax.ensemble.tracing import (
    ArrayLeaf,
    Structure,
    count_bytes,
    split_arrays,
    translate_tracer_errors,
)
from rpl_jax.ensemble.trained import Trained
from rpl_jax.errors import InputError

# Parameters of this size exceed a CPU core's cache.
MIN_LARGE_PARAM_BYTES = 2**19
# It has no rewrite rules, so tuning those does not invalidate saved runs.
_FINGERPRINT_BACKEND = ACCELERATOR_BACKEND.replace(max_fused_gradient_rows=0)
# A run whose memory sums to this over all steps and seeds takes a CPU core 0.2 to 10 s.
MAX_SHORT_RUN_BYTES = 2**31


class PreparedJob(NamedTuple):
    """A job that is split into a program and its arguments.

    Attributes:
        job: The original job, whose `keep_best` and `validate_every` are applied on the host.
        structure: The content of the job that is compiled in.
        arrays: The arguments of the program, with the data padded.
        result: The shapes of one seed's `Trained`.
        working_bytes: An estimate of the device memory that one seed needs.
        step_bytes: The part of it that every step touches, which excludes the batch plan.
        trace_fingerprint: The fingerprint of the job's code and of all that it reads, under which
            the compiled program is cached. None if it is not needed or cannot be established.
        fingerprint: The fingerprint of all that a seed's trajectory depends on. None unless the job
            is resumable.
        source: The data, if the host reads it during training. `arrays` then holds only a sample.
    """

    job: Job
    structure: Structure
    arrays: list[ArrayLeaf]
    result: Trained
    working_bytes: int
    step_bytes: int
    trace_fingerprint: str | None
    fingerprint: str | None
    source: MappedData | BatchStream | None

    @property
    def step_count(self) -> int:
        return int(self.job.batches.steps)

    def get_compiler_hints(self, member_count: int) -> CompilerHint:
        """Return the hints for a program that trains `member_count` seeds in all."""
        hints = CompilerHint.NONE
        param_bytes = count_bytes(self.result.params)
        # A step's memory holds the parameters three times, and the rest is activations.
        if param_bytes >= MIN_LARGE_PARAM_BYTES and self.step_bytes < 4 * param_bytes:
            hints |= CompilerHint.SMALL_BATCHES
        if member_count * self.step_count * self.step_bytes <= MAX_SHORT_RUN_BYTES:
            hints |= CompilerHint.SHORT_RUN
        return hints


class _JobSignature(NamedTuple):
    """The static content and the argument shapes of a job, and those of its members' settings."""

    structure: Structure
    shapes: tuple[ShapeDtypeStruct, ...]
    setting_layout: PyTreeDef
    setting_shapes: tuple[ShapeDtypeStruct, ...]


class _SeedShapes(NamedTuple):
    """The abstract outputs of one seed, and an estimate of its device memory."""

    params: PyTree
    terms: dict[str, ShapeDtypeStruct]
    validation: PyTree
    working_bytes: int
    step_bytes: int


def prepare_job(
    job: Job,
    settings: MemberSettings | None = None,
    *,
    static_steps: bool = False,
    is_resumable: bool = False,
) -> PreparedJob:
    """Validate `job`, and split it into a program and its arguments.

    Args:
        job: The job to prepare.
        settings: The settings of any one of its members, of which only the shapes matter.
        static_steps: Whether to compile in the step count, so that an accelerator does not
            synchronize with the host after every step.
        is_resumable: Whether to compute the fingerprint under which the results are saved.
    """
    _check_options(job)
    settings = settings or {}
    step_count = int(job.batches.steps)
    batch_sizes = resolve_batch_sizes(job.batches, job.data)
    _check_row_weights(job, settings)
    if job.ignores_padding and not job.batches.is_stream:
        batch_sizes = ()
    batches = Batches(job.batches.plan, np.int32(step_count), sizes=batch_sizes)
    source = open_data_source(job)
    data = source.sample if source else jax.tree.map(pad_aligned_rows, job.data)
    device_job = job.replace(data=data, batches=batches, keep_best=None, validate_every=1)
    structure, arrays = split_arrays(device_job)
    shapes = get_abstract_arrays(arrays)
    setting_arrays, setting_layout = jax.tree.flatten(settings)
    signature = _JobSignature(
        structure, shapes, setting_layout, get_abstract_arrays(setting_arrays)
    )

    is_library_code = compute_fingerprint(structure) is not None
    trace_fingerprint = None
    if is_resumable or not is_library_code:
        trace_fingerprint = memoize_in_call(
            ("train", signature, is_resumable),
            lambda: _identify_code(signature, settings, is_resumable=is_resumable),
        )
    fingerprint = None
    if is_resumable and trace_fingerprint:
        host_settings = int(job.validate_every), job.keep_best is None
        fingerprint = compute_fingerprint(trace_fingerprint, arrays, host_settings)
        if isinstance(source, MappedData):
            fingerprint = compute_fingerprint(fingerprint, source.compute_fingerprint())

    cache = get_trace_cache()
    cache_key = "measure", signature, trace_fingerprint
    seed_shapes = cache.get(cache_key) if is_library_code or trace_fingerprint else None
    if not isinstance(seed_shapes, _SeedShapes):
        seed_shapes = _infer_seed_shapes(structure, shapes, settings)
        cache.put(cache_key, seed_shapes)

    if static_steps:
        static_job = device_job.replace(batches=batches.replace(steps=step_count))
        structure, arrays = split_arrays(static_job)
    return PreparedJob(
        job=job,
        structure=structure,
        arrays=arrays,
        result=_build_result_shapes(job, seed_shapes, settings),
        working_bytes=seed_shapes.working_bytes,
        step_bytes=seed_shapes.step_bytes,
        trace_fingerprint=trace_fingerprint,
        fingerprint=fingerprint,
        source=source,
    )


def count_step_flops(job: Job) -> float:
    """Return XLA's count of the operations in one seed's gradient on the largest batch of `job`."""
    prepared = prepare_job(job)
    batch_size = resolve_batch_sizes(job.batches, job.data)[-1]

    def compute_gradients(params: PyTree, arrays: list[jax.Array]) -> PyTree:
        job = prepared.structure.build_tree(arrays)
        batch = job.data
        if not job.batches.is_stream:
            batch = jax.tree.map(lambda column: column[np.zeros(batch_size, int)], job.data)
        differentiate = jax.grad(partial(compute_batch_loss, job), has_aux=True, allow_int=True)
        gradients, _ = differentiate(params, jax.random.key(0), batch, None)
        return gradients

    shapes = list(get_abstract_arrays(prepared.arrays))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        lowered = jax.jit(compute_gradients).lower(prepared.result.params, shapes)
        return dict(lowered.cost_analysis() or {}).get("flops", 0)


def check_hosts_agree(jobs: Sequence[PreparedJob], members: Sequence[MemberTable]) -> None:
    """Check that all hosts have the same seeds and, up to rounding, the same `jobs` and `members`.

    Each host trains only some of the seeds, so a difference would otherwise go undetected.
    """
    if jax.process_count() == 1 or not jobs:
        return
    arrays = [np.asarray(array) for job in jobs for array in job.arrays]
    arrays += jax.tree.leaves([table.settings for table in members])
    seeds = [table.seeds for table in members]
    shapes = repr([array.shape for array in arrays]).encode()
    checksum = np.uint32(zlib.crc32(shapes + np.hstack(seeds).tobytes()))
    if np.ptp(multihost_utils.process_allgather(checksum)) == 0:
        # The weights make the sums depend on the order of the elements.
        weighted_arrays = (array.ravel() * np.cos(np.arange(array.size)) for array in arrays)
        summaries = [(array.sum(), np.linalg.norm(array)) for array in weighted_arrays]
        sums, norms = multihost_utils.process_allgather(np.array(summaries, np.float32)).T
        if not (np.ptp(sums, axis=1) > 1e-4 * norms.max(axis=1)).any():
            return
    raise InputError(
        "the hosts hold different data, settings or seeds; pass the same arguments on every host"
    )


def _check_options(job: Job) -> None:
    require_integer("validate_every", job.validate_every, minimum=1)
    if job.keep_best and not job.validate:
        raise InputError("Job.keep_best is set but Job.validate is None; pass a validate function")
    if job.validate_every != Job.validate_every and not job.validate:
        raise InputError(f"validate_every={job.validate_every} has no effect without validate")
    if job.average is not None and not 0 <= job.average <= 1:
        raise InputError(f"Job.average must be a decay from 0 to 1, not {job.average}")


def _check_row_weights(job: Job, settings: MemberSettings) -> None:
    if "row_weights" not in settings:
        return
    if job.batches.is_stream:
        raise InputError("Members.row_weights needs rows, but Job.data is a stream of batches")
    weight_count = len(settings["row_weights"])
    row_count = len(jax.tree.leaves(job.data)[0])
    if weight_count != row_count:
        raise InputError(
            f"Members.row_weights is for {weight_count:,} rows, but Job.data has {row_count:,}"
        )


def _build_result_shapes(job: Job, seed_shapes: _SeedShapes, settings: MemberSettings) -> Trained:
    """Return one seed's `Trained`, with abstract arrays as its leaves."""
    step_count = int(job.batches.steps)
    validation_count = math.ceil(step_count / job.validate_every)
    curve = ShapeDtypeStruct((step_count,), np.float32)
    fields: dict[str, PyTree] = {
        "seeds": ShapeDtypeStruct((), np.uint32),
        "params": seed_shapes.params,
        "losses": curve,
        "finite": ShapeDtypeStruct((), bool),
        "terms": {name: curve for name in seed_shapes.terms if name != "loss"},
        "validations": jax.tree.map(
            lambda leaf: ShapeDtypeStruct((validation_count, *leaf.shape), leaf.dtype),
            seed_shapes.validation,
        ),
        "best_steps": ShapeDtypeStruct((), np.int32) if job.keep_best else None,
        "hyperparameters": {
            name: ShapeDtypeStruct(value.shape, value.dtype)
            for name, value in settings.get("hyperparameters", {}).items()
        },
    }
    return Trained(**fields)


def _infer_seed_shapes(
    structure: Structure, shapes: Sequence[ShapeDtypeStruct], settings: MemberSettings
) -> _SeedShapes:
    """Trace one seed's first gradient, without running it, to get its shapes."""

    def trace_first_step(arrays: list[jax.Array], settings: MemberSettings) -> PyTree:
        hyperparameters = settings.get("hyperparameters", {})
        job = bind_member(
            structure.build_tree(arrays), hyperparameters, settings.get("row_weights")
        )
        key = jax.random.key(0)
        params = pack_model(job.init(key))
        rows, mask = job.batches.draw_plan(key)

        def compute_loss(params: PyTree) -> PyTree:
            loss_function = partial(compute_batch_loss, job, params, key)
            return apply_to_batch(job, rows[0], mask[0], loss_function)

        _, pullback, (terms, _) = jax.vjp(compute_loss, params, has_aux=True)
        validation = job.validate(unpack_model(params)) if job.validate else None
        return params, terms, validation, rows, jax.tree.leaves(pullback)

    with translate_tracer_errors():
        outputs = jax.eval_shape(trace_first_step, list(shapes), settings)
    params, terms, validation, rows, residuals = outputs
    step_bytes = 2 * count_bytes(params) + count_bytes(residuals)
    return _SeedShapes(params, terms, validation, step_bytes + count_bytes(rows), step_bytes)


def _identify_code(
    signature: _JobSignature, settings: MemberSettings, *, is_resumable: bool
) -> str | None:
    """Return a fingerprint that changes whenever the job's trace would, or None if there is none.

    Saved results are keyed by the trace itself, which an edit to unrelated code leaves unchanged.
    """
    trace_job = partial(_trace_job, signature.structure, signature.shapes, settings)
    closure_fingerprint = compute_closure_fingerprint(signature.structure, signature.setting_layout)
    if closure_fingerprint is None:
        return trace_job()
    if not is_resumable:
        return closure_fingerprint
    cache = get_trace_cache()
    cache_key = "trace", signature, closure_fingerprint
    trace_fingerprint = cache.get(cache_key) or trace_job()
    cache.put(cache_key, trace_fingerprint)
    return trace_fingerprint


def _trace_job(
    structure: Structure, shapes: Sequence[ShapeDtypeStruct], settings: MemberSettings
) -> str | None:
    """Return the fingerprint of one seed's training and validation, whatever the device."""

    def train_and_validate(
        arrays: list[jax.Array], seed: jax.Array, settings: MemberSettings
    ) -> PyTree:
        job = structure.build_tree(arrays)
        state = run_steps(job, init_state(job, seed, **settings), job.batches.steps)
        return state.output_params, state.curves, validate_state(job, state)

    with translate_tracer_errors(), use_backend(_FINGERPRINT_BACKEND):
        return compute_trace_fingerprint(train_and_validate, list(shapes), np.uint32(0), settings)
