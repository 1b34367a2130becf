"""Statistics of labelled embeddings, in NumPy."""

import numpy as np
from jaxtyping import Float, Int

Rows = Float[np.ndarray, "rows dimension"]
Labels = Int[np.ndarray, " rows"]

_BLOCK_ROWS = 4096


def freeze_array(array: np.ndarray, dtype: type | None = None) -> np.ndarray:
    """Return a read-only copy of `array`, so that the caller may modify the original.

    An array that is already such a copy, and has `dtype`, is returned as it is.
    """
    is_frozen = array.flags.owndata and not array.flags.writeable
    array = np.array(array, dtype, copy=None if is_frozen else True)
    array.flags.writeable = False
    return array


def normalize_rows(rows: Rows) -> Rows:
    """Scale `rows` to unit length, as float32. NumPy rows of any magnitude do not overflow."""
    if not isinstance(rows, np.ndarray):  # A JAX array or tracer.
        return rows / (rows**2).sum(axis=1, keepdims=True).clip(1e-36) ** 0.5
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    scales = 1 / np.where(norms > 0, norms, 1)
    return np.multiply(rows, scales[:, None], out=np.empty(rows.shape, np.float32))


def compute_centroids(embeddings: Rows, labels: Labels) -> Rows:
    """Return the normalized mean of the normalized `embeddings` of each class in `labels`."""
    unit_embeddings = normalize_rows(embeddings).astype(np.float64)
    return normalize_rows(_compute_class_sums(unit_embeddings, labels))


def compute_class_means(rows: Rows, labels: Labels) -> Rows:
    """Return the mean of the `rows` of each class in `labels`, or zeros for an empty class."""
    row_counts = np.bincount(labels).clip(1).astype(rows.dtype)
    return _compute_class_sums(rows, labels) / row_counts[:, None]


def _compute_class_sums(rows: Rows, labels: Labels) -> Rows:
    dimension = rows.shape[1]
    sums = np.zeros((labels.max() + 1, dimension), rows.dtype)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        # `np.add.at` has a fast path only for flat indices.
        flat_indices = labels[block, None] * np.intp(dimension) + np.arange(dimension)[None]
        np.add.at(sums.ravel(), flat_indices.ravel(), rows[block].ravel())
    return sums


def find_first_duplicates(rows: Rows, labels: Labels) -> Int[np.ndarray, " rows"]:
    """Return, for each of the unit-length `rows`, the index of its first occurrence in its class.

    Rows are compared up to rounding.

    >>> rows = np.array([[1.0, 0], [0, 1], [1, 0], [1, 0]])
    >>> find_first_duplicates(rows, labels=np.array([0, 0, 0, 1]))
    array([0, 1, 0, 3])
    """
    # Sorting by a random projection makes equal rows adjacent.
    direction = np.random.default_rng(0).standard_normal(int(rows.shape[1]), np.float32)
    order = np.lexsort((rows @ direction, labels))
    differences = np.diff(rows[order], axis=0)
    squared_distances = np.einsum("ij,ij->i", differences, differences)
    differs_from_previous = (squared_distances > 1e-6) | (np.diff(labels[order]) != 0)
    is_group_start = np.concatenate([[True], differs_from_previous])
    group_minima = np.minimum.reduceat(order, np.flatnonzero(is_group_start))
    first_indices = np.empty(len(rows), int)
    first_indices[order] = group_minima[is_group_start.cumsum() - 1]
    return first_indices


def sample_balanced_rows(
    labels: Labels, target_count: int, *, per_class: int, totals: tuple[int, int]
) -> Int[np.ndarray, " sample"]:
    """Draw a class-balanced random sample of rows, which is the same on every call.

    >>> labels = np.array([0, 0, 0, 0, 1, 1, 2])
    >>> labels[sample_balanced_rows(labels, 2, per_class=2, totals=(9, 0))]
    array([0, 0, 1, 1])

    Args:
        labels: The class index of each row.
        target_count: The number of target classes. They have the lowest class indices.
        per_class: The maximum number of rows from each class.
        totals: The maximum number of rows from the target classes, and from the other classes.
            The sample has as many classes as fit in these.

    Returns:
        The sorted indices of the sampled rows.
    """
    rng = np.random.default_rng(0)
    shuffled_labels = rng.permutation(labels.max() + 1)[labels]
    order = np.lexsort((rng.random(len(labels)), shuffled_labels))
    sorted_labels = shuffled_labels[order]
    rank_in_class = np.arange(len(order)) - np.searchsorted(sorted_labels, sorted_labels)
    indices = order[rank_in_class < per_class]
    is_target = labels[indices] < target_count
    max_target_rows, max_negative_rows = totals
    target_indices = indices[is_target][:max_target_rows]
    negative_indices = indices[~is_target][:max_negative_rows]
    return np.sort(np.concatenate([target_indices, negative_indices]))


def compute_principal_axes(rows: Rows, count: int) -> Float[np.ndarray, "count dimension"]:
    """Return the `count` leading uncentred principal axes of `rows`, with zeros beyond the rank."""
    use_gram_matrix = len(rows) < rows.shape[1]
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T if use_gram_matrix else rows.T @ rows)
    is_significant = eigenvalues > 1e-5 * eigenvalues[-1] + 1e-9
    axes = eigenvectors[:, is_significant].T[::-1][:count]
    if use_gram_matrix:
        axes = normalize_rows(axes @ rows)
    return np.pad(axes, [(0, count - len(axes)), (0, 0)])
