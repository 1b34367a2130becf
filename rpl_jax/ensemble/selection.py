"""Selecting ensemble members by how evenly their learned points are distributed."""

import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from rpl_jax.core.backend import resolve_backend
from rpl_jax.core.compiler_options import CompilerHint
from rpl_jax.core.placement import count_worker_threads, map_in_threads, resolve_local_devices
from rpl_jax.core.programs import SHARDED, Program, fetch_to_host, put_on_devices
from rpl_jax.errors import InputError
from rpl_jax.padding import pad_to, padded_size


def compute_spectra(
    points: Float[np.ndarray | Array, "seeds rows width"],
    *,
    devices: Sequence[jax.Device] | None = None,
) -> Float[np.ndarray, "seeds rows"]:
    """Compute the eigenvalues of Z·Zᵀ for each seed's points Z, in batches on the devices.

    Args:
        points: One matrix Z for each seed, with a point in each row.
        devices: The devices to divide the seeds among. By default, those of this host.

    Returns:
        Each seed's eigenvalues in descending order, one for each row of Z. They are NaN if Z·Zᵀ is
        not finite in float32.

    Raises:
        InputError: If `points` is empty or does not have three axes.

    >>> compute_spectra(np.array([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]]))
    array([[1., 1.],
           [2., 0.]], dtype=float32)
    """
    if not isinstance(points, jax.Array):
        points = np.asarray(points)
    if points.ndim != 3 or points.size == 0:
        raise InputError(
            f"points must have a non-empty shape (seeds, rows, width), not {points.shape}"
        )
    seed_count, row_count, width = points.shape
    devices = resolve_local_devices(devices)
    # LAPACK does the work, so optimizing the generated code gains nothing.
    program = Program(_compute_eigenvalues, (), (), devices, hints=CompilerHint.SHORT_RUN)
    padded_row_count = padded_size(row_count)
    max_seeds = resolve_backend(devices).selection_block_size // (padded_row_count * width)
    seeds_per_device = min(max_seeds, padded_size(math.ceil(seed_count / len(devices))))
    block_size = len(devices) * max(1, seeds_per_device)

    def compute_block(start: int) -> np.ndarray:
        block = points[start : start + block_size].astype(np.float32, copy=False)
        if isinstance(block, jax.Array):  # Points on a device do not pass through the host.
            padding = (0, block_size - len(block)), (0, padded_row_count - row_count), (0, 0)
            padded_block = put_on_devices(jnp.pad(block, padding), program.devices, SHARDED)
        else:
            padded_block = pad_to(block, (block_size, padded_row_count))
        eigenvalues = fetch_to_host(program(padded_block))
        # Rows of padding only add eigenvalues of 0, which come last.
        return eigenvalues[: len(block), :row_count]

    starts = range(0, seed_count, block_size)
    blocks = map_in_threads(compute_block, starts, count_worker_threads(devices))
    return np.concatenate(list(blocks))


def eigenvalue_variance(
    points: Float[np.ndarray | Array, "seeds rows width"],
    *,
    devices: Sequence[jax.Device] | None = None,
) -> Float[np.ndarray, " seeds"]:
    """Compute the population variance of each seed's eigenvalues from `compute_spectra`.

    Args:
        points: One matrix Z for each seed, with a point in each row.
        devices: The devices to divide the seeds among. By default, those of this host.

    Returns:
        The variance for each seed. It is 0 if the points are orthogonal and of equal length, and
        NaN if they are not finite.

    Raises:
        InputError: If `points` is empty or does not have three axes.

    >>> eigenvalue_variance(np.array([[[1.0, 0], [0, 1]], [[1, 0], [1, 0]]]))
    array([0., 1.])
    """
    return compute_spectrum_variance(compute_spectra(points, devices=devices))


def compute_spectrum_variance(
    spectra: Float[np.ndarray, "seeds rows"],
) -> Float[np.ndarray, " seeds"]:
    """Return the population variance of each of `spectra`, in float64."""
    return spectra.astype(float).var(axis=1)


def select(
    variances: Iterable[ArrayLike], *, seeds: ArrayLike, drop: float = 1 / 3
) -> Bool[np.ndarray, " seeds"]:
    """Drop the seeds that have the highest values on any criterion.

    Args:
        variances: For each criterion, one value for each seed.
        seeds: The seeds. Of two with equal values, the higher seed is dropped first.
        drop: The fraction of the seeds to drop on each criterion, rounded down.

    Returns:
        True for each seed that no criterion drops.

    >>> select([[3, 1, 2], [1, 1, 1]], seeds=[0, 1, 2])
    array([False,  True, False])
    """
    is_kept = np.ones(np.size(seeds), bool)
    kept_count = len(is_kept) - int(len(is_kept) * drop + 1e-9)
    for criterion in variances:
        ascending_order = np.lexsort((np.asarray(seeds), np.asarray(criterion)))
        is_kept[ascending_order[kept_count:]] = False
    return is_kept


def _compute_eigenvalues(
    shared: tuple[()], points: Float[Array, "seeds rows width"]
) -> Float[Array, "seeds rows"]:
    """Return the eigenvalues of Z·Zᵀ in descending order, for each matrix Z in `points`."""
    _, row_count, width = points.shape
    with jax.named_scope("gram_matrix"):
        # Zᵀ·Z has the same eigenvalues, apart from some zeros, and is smaller for many rows.
        factor = points if row_count <= width else points.mT
        gram = jnp.matmul(factor, factor.mT, precision="highest")
        # The trace bounds every entry and eigenvalue. Solvers may fail on non-finite input.
        is_finite = jnp.isfinite(jnp.trace(gram, axis1=1, axis2=2))[:, None]
        gram = jnp.where(is_finite[..., None], gram, 0)
    with jax.named_scope("eigendecomposition"):
        estimates, vectors = jnp.linalg.eigh(gram)
        # The Rayleigh quotient removes most of the solver's rounding error, which can exceed the
        # differences between seeds that start from the same points.
        residuals = jnp.matmul(gram, vectors, precision="highest") - vectors * estimates[:, None]
        refined = estimates + (vectors * residuals).sum(axis=1)
    # A Gram matrix has negative eigenvalues only through rounding.
    descending = jnp.sort(jnp.maximum(refined, 0), descending=True)
    eigenvalues = jnp.pad(descending, ((0, 0), (0, row_count - descending.shape[1])))
    return jnp.where(is_finite, eigenvalues, jnp.nan)
