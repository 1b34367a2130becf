"""The rewrite rules that suit each part of a training step on the current backend."""

from functools import partial

from jax.extend.core import primitives

from rpl_jax.core.backend import resolve_backend
from rpl_jax.ensemble.rewrites.convolutions import rewrite_convolution, rewrite_pooling_gradient
from rpl_jax.ensemble.rewrites.products import (
    rewrite_product,
    rewrite_row_scatter,
    rewrite_scalar_division,
)
from rpl_jax.ensemble.rewrites.transformation import RewriteRule, RewriteRules


def select_gradient_rules(*, is_fusable: bool) -> RewriteRules:
    """Return the rules for a loss and its gradient.

    Args:
        is_fusable: Whether the compiler can fuse a weight's gradient into a single update.
    """
    backend = resolve_backend()
    is_cpu = backend.uses_cpu_kernels
    max_fused_rows = backend.max_fused_gradient_rows if is_fusable else 0
    product_rule: RewriteRule = partial(
        rewrite_product, max_fused_rows=max_fused_rows, is_cpu=is_cpu
    )
    if is_cpu:
        return {
            primitives.dot_general_p: product_rule,
            primitives.conv_general_dilated_p: rewrite_convolution,
            primitives.select_and_scatter_add_p: rewrite_pooling_gradient,
        }
    if not max_fused_rows:
        return {}
    return {
        primitives.dot_general_p: product_rule,
        primitives.scatter_add_p: partial(rewrite_row_scatter, max_fused_rows=max_fused_rows),
    }


def select_optimizer_rules() -> RewriteRules:
    """Return the rules for an optimizer's update, such as Adam's two bias corrections."""
    return {primitives.div_p: rewrite_scalar_division} if resolve_backend().uses_cpu_kernels else {}
