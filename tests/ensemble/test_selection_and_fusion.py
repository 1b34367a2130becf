"""Eigenvalue selection and fusion, against direct computations in NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rpl_jax
from rpl_jax.ensemble import compute_spectra, eigenvalue_variance, fuse, map_seeds, select


def compute_variance_from_norm(points):
    """Return ‖Z·Zᵀ‖² / N − (trace(Z·Zᵀ) / N)², which needs no eigenvalues."""
    points = points.astype(float)
    gram = points @ points.mT
    row_count = points.shape[1]
    return (gram**2).sum((1, 2)) / row_count - (np.linalg.trace(gram) / row_count) ** 2


@pytest.mark.parametrize("row_count", [1, 5, 8, 20])
def test_variance_matches_the_norm_identity(row_count):
    points = np.random.default_rng(0).normal(size=(70, row_count, 8))
    expected = compute_variance_from_norm(points)
    np.testing.assert_allclose(eigenvalue_variance(points), expected, rtol=1e-5, atol=1e-9)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=40), st.randoms()
)
def test_selection_drops_the_highest_third_on_each_criterion_in_any_order(pairs, random):
    count = len(pairs)
    seeds = random.sample(range(count), count)
    expected = set(range(count))
    for criterion in (0, 1):
        ranked = sorted(range(count), key=lambda seed: (pairs[seed][criterion], seed))
        expected &= set(ranked[: count - count // 3])
    kept = select(np.array(pairs)[seeds].T, seeds=seeds)
    assert set(np.array(seeds)[kept]) == expected != set()


def project_rows(weights, x):
    return x @ weights


@pytest.mark.parametrize("row_count", [1, 33, 1500])
def test_fusion_is_the_mean_of_the_kept_seeds(row_count):
    random = np.random.default_rng(0)
    weights = random.normal(size=(4, 300, 2))
    x = random.normal(size=(row_count, 300))
    weights[1] = np.nan
    kept = np.array([True, False, True, True])
    np.testing.assert_allclose(map_seeds(project_rows, weights, x), x @ weights, atol=1e-4)
    np.testing.assert_allclose(
        fuse(project_rows, weights, x, kept=kept), (x @ weights[kept]).mean(0), atol=1e-4
    )


@pytest.mark.parametrize(("thread_count", "row_count"), [(3, 21), (3, 600), (8, 7)])
def test_threads_that_divide_the_seeds_and_rows_give_the_same_result(
    monkeypatch, thread_count, row_count
):
    monkeypatch.setattr("rpl_jax.ensemble.fusion.count_worker_threads", lambda _: thread_count)
    random = np.random.default_rng(0)
    params = random.standard_normal((6, 300, 700), np.float32)
    x = random.normal(size=(row_count, 300))
    weights = np.float32([1, 0, 2, 3, 4, 5])
    outputs = (x @ params)[..., :9]
    params[1] = np.nan
    fused = fuse(project_rows, params, x, weights=weights, columns=9)
    np.testing.assert_allclose(fused, np.average(outputs, 0, weights), atol=1e-4)
    mapped = map_seeds(project_rows, params, x, columns=9)
    np.testing.assert_allclose(mapped[weights > 0], outputs[weights > 0], atol=1e-4)


def test_inputs_without_rows_are_rejected():
    with pytest.raises(rpl_jax.InputError, match="at least one row"):
        fuse(project_rows, np.ones((2, 3, 1)), np.ones((0, 3)))


@pytest.mark.parametrize("shape", [(40, 5, 16), (3, 55, 192), (9, 40, 48), (5, 300, 24)])
def test_spectra_are_the_eigenvalues_in_descending_order(shape):
    points = np.random.default_rng(0).normal(size=shape)
    expected = np.linalg.eigvalsh(points @ points.mT)[:, ::-1]
    for devices in None, jax.devices():
        spectra = compute_spectra(points, devices=devices)
        np.testing.assert_allclose(spectra, expected, atol=1e-5 * expected.max())
        assert spectra.min() >= 0
        np.testing.assert_allclose(
            eigenvalue_variance(points, devices=devices), expected.var(axis=1), rtol=1e-5
        )


def test_points_on_a_device_have_the_same_spectra():
    points = np.random.default_rng(0).normal(size=(40, 5, 16)).astype(np.float32)
    device_points = jax.device_put(points, jax.devices()[1])
    np.testing.assert_array_equal(compute_spectra(device_points), compute_spectra(points))


def test_the_variance_of_clustered_points_is_accurate_to_float32_rounding():
    points = np.random.default_rng(0).normal(0.5, 1, size=(60, 55, 192)).astype(np.float32)
    relative_errors = eigenvalue_variance(points) / compute_variance_from_norm(points) - 1
    assert relative_errors.std() < np.finfo(np.float32).eps


def test_non_finite_points_affect_only_their_own_seed():
    points = np.random.default_rng(0).normal(size=(70, 5, 8))
    expected = compute_spectra(points)
    points[:3, 0, 0] = np.nan, np.inf, 1e30
    expected[:3] = np.nan
    np.testing.assert_array_equal(compute_spectra(points), expected)
    is_kept = select([eigenvalue_variance(points)], seeds=np.arange(70))
    assert not is_kept[:3].any()


@pytest.mark.parametrize("shape", [(3, 4), (0, 3, 4), (2, 0, 4)])
def test_points_of_an_invalid_shape_are_rejected(shape):
    with pytest.raises(rpl_jax.InputError, match=r"points must .* \(seeds, rows, width\)"):
        compute_spectra(np.ones(shape))


@pytest.mark.parametrize("as_accelerator", [False, True])
def test_programs_lower_for_every_platform_with_their_named_scopes(as_accelerator):
    # With rows of this size, a CPU loops over the seeds and an accelerator vmaps them.
    weights = np.ones((3, 2**16, 1), np.float32)
    with rpl_jax.record_programs(as_accelerator=as_accelerator) as programs:
        compute_spectra(np.ones((70, 5, 8)))
        fuse(project_rows, weights, np.ones((1, 2**16), np.float32))
    expected_scopes = {
        "compute_eigenvalues": ["gram_matrix", "eigendecomposition"],
        "fuse_block": ["apply_member", "weighted_sum"],
    }
    assert [program.name for program in programs] == list(expected_scopes)
    for program in programs:
        jitted = program.jit(jax.devices()[:1], name="renamed")
        for platform in ("cuda", "tpu") if as_accelerator else ("cpu",):
            lowered = jitted.trace(*program.shapes).lower(lowering_platforms=(platform,))
            text = lowered.as_text(debug_info=True)
            for scope in program.name, *expected_scopes[program.name]:
                assert f"{scope}/" in text


@pytest.mark.parametrize("task", ["voxceleb", "librispeech", "emotion", "farfield"])
def test_real_ensembles_are_selected_as_by_the_norm_identity(task_split, task):
    targets, _, negatives = task_split(task, 0)
    candidates = rpl_jax.enroll(targets, negatives, audit=False).candidates
    points = candidates.params["reciprocal"][:, : candidates.enrolment.class_count]
    variances = compute_variance_from_norm(points)
    assert (candidates.kept == select([variances], seeds=candidates.seeds)).all()
