"""Tests that each rewrite rule applies where it should, and keeps values and gradients."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from rpl_jax import ensemble
from rpl_jax.core.backend import ACCELERATOR_BACKEND, CPU_BACKEND, use_backend
from rpl_jax.ensemble.rewrites.selection import select_gradient_rules, select_optimizer_rules
from rpl_jax.ensemble.rewrites.transformation import call_with_rewrites

BARRIER = "optimization_barrier"


def compare_with_original(function, *shapes, backend=CPU_BACKEND, dtype=np.float32):
    """Check the rewritten value and gradients of `function`, and return the rewritten program."""
    random = np.random.default_rng(0)
    # Small integers make every sum exact, and give pooling windows equal maxima.
    arrays = [random.integers(-2, 3, shape).astype(dtype) for shape in shapes]
    with use_backend(backend):
        rules = select_gradient_rules(is_fusable=True)

    def differentiate(*arrays):
        output, pullback = jax.vjp(function, *arrays)
        return output, pullback(jnp.arange(output.size, dtype=dtype).reshape(output.shape) % 3)

    rewritten = jax.jit(lambda *arrays: call_with_rewrites(rules, partial(differentiate, *arrays)))
    jax.tree.map(np.testing.assert_array_equal, rewritten(*arrays), jax.jit(differentiate)(*arrays))
    return str(rewritten.trace(*arrays).jaxpr)


@pytest.mark.parametrize("backend", [CPU_BACKEND, ACCELERATOR_BACKEND])
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bi,io->bo", [(3, 70), (70, 60)]),
        ("bi,oi->bo", [(3, 70), (60, 70)]),
        ("oi,ib->ob", [(60, 70), (70, 3)]),
        ("io,bi->ob", [(70, 60), (3, 70)]),
    ],
)
def test_small_batch_products_are_rewritten_in_every_layout(backend, subscripts, shapes):
    program = compare_with_original(partial(jnp.einsum, subscripts), *shapes, backend=backend)
    assert program.count("dot_general") == 2  # The weights' gradient is no longer a product.


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [([(40, 70), (70, 60)], np.float32), ([(3, 70), (70, 60)], jnp.bfloat16)],
)
def test_large_batches_and_other_dtypes_are_kept(shapes, dtype):
    assert BARRIER not in compare_with_original(jnp.matmul, *shapes, dtype=dtype)


def test_a_product_with_integers_is_kept():
    counts = np.arange(210, dtype=np.int32).reshape(3, 70) % 5
    assert BARRIER not in compare_with_original(partial(jnp.matmul, counts), (70, 60))


def test_rules_reach_into_loops_branches_and_checkpoints():
    def apply_recurrence(inputs, weights):
        multiply = jax.checkpoint(jax.jit(lambda x: x @ weights))
        return lax.map(lambda x: lax.cond(x[0, 0] > 0, multiply, lambda x: x, x), inputs)

    assert BARRIER in compare_with_original(apply_recurrence, (4, 2, 64), (64, 64))


def test_row_scatter_keeps_repeated_and_out_of_range_indices():
    def take_rows(table):
        return table.at[jnp.array([1, 1, -1, 9])].get(mode="fill", fill_value=0)

    assert "scatter" not in compare_with_original(take_rows, (5, 3), backend=ACCELERATOR_BACKEND)


@pytest.mark.parametrize(
    ("layouts", "shapes", "strides", "padding", "dilations"),
    [
        (("NHWC", "HWIO", "NHWC"), [(2, 6, 5, 3), (3, 2, 3, 4)], (1, 1), "SAME", (None, None)),
        (("NCHW", "OIHW", "NCHW"), [(2, 3, 9, 8), (4, 3, 2, 3)], (2, 3), "VALID", (None, (2, 1))),
        (("NWC", "OWI", "WCN"), [(2, 7, 3), (4, 3, 3)], (1,), [(2, -1)], ((2,), None)),
    ],
)
def test_convolutions_become_matrix_products(layouts, shapes, strides, padding, dilations):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, padding, *dilations, layouts)

    assert "conv_general_dilated" not in compare_with_original(convolve, *shapes)


def test_grouped_convolutions_are_kept():
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=2)

    assert BARRIER not in compare_with_original(convolve, (2, 4, 5), (2, 2, 3))


@pytest.mark.parametrize(("strides", "is_rewritten"), [((1, 2, 3), True), ((1, 1, 2), False)])
def test_pooling_gradient_goes_to_the_first_maximum(strides, is_rewritten):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 3), strides, "VALID")

    assert ("select_and_scatter" not in compare_with_original(pool, (2, 5, 7))) == is_rewritten


def test_division_by_a_scalar_is_kept_to_rounding():
    def divide(x, scalar):
        return call_with_rewrites(select_optimizer_rules(), lambda: x / scalar)

    x = np.linspace(-1, 1, 4096, dtype=np.float32)
    assert BARRIER in str(jax.make_jaxpr(divide)(x, 0.3))
    np.testing.assert_allclose(jax.jit(divide)(x, 0.3), x / 0.3, rtol=3e-7)


@pytest.mark.parametrize(
    ("optimizer", "row_count", "product_count"),
    [(optax.sgd(0.1, 0.9), 8, 1), (optax.adam(0.1), 8, 2), (optax.sgd(0.1), 7, 4)],
)
def test_step_stores_a_gradient_only_if_it_cannot_be_fused(optimizer, row_count, product_count):
    job = ensemble.Job(
        init=lambda key: jnp.zeros((64, 64)),
        loss=lambda weights, x, key: (x @ weights - 1) ** 2,
        optimizer=optimizer,
        data=np.ones((row_count, 64), np.float32),
        batches=ensemble.shuffled_epochs(row_count, batch_size=4, epochs=1),
    )
    program = jax.make_jaxpr(lambda: ensemble.run_steps(job, ensemble.init_state(job, 0), 2))()
    assert str(program).count("dot_general") == product_count
