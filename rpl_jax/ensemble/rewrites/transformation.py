"""Replacing operations in a traced function with faster equivalents."""

from collections import Counter
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jaxtyping import Array, PyTree

# A function of an operation's operands that returns the same result, up to rounding.
Replacement = Callable[..., Array]
# A function of an operation's abstract operands and its parameters. None keeps the operation.
RewriteRule = Callable[..., Replacement | None]
RewriteRules = Mapping[Primitive, RewriteRule]

# Other primitives that hold jaxprs, such as a Pallas kernel, restrict what those may contain.
_CONTROL_FLOW = {
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.remat_p,
    primitives.custom_jvp_call_p,
    primitives.custom_vjp_call_p,
    primitives.scan_p,
    primitives.while_p,
    primitives.cond_p,
}


def call_with_rewrites(rules: RewriteRules, function: Callable[[], PyTree]) -> PyTree:
    """Return `function()`, computed with the replacement that `rules` give for each operation.

    The rules see the operations that differentiation produced, and those in nested calls and loops.
    """
    if not rules:
        return function()
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(
        jax.tree.structure(shapes), jaxpr_as_fun(_rewrite_jaxpr(rules, jaxpr))()
    )


def _rewrite_jaxpr(rules: RewriteRules, jaxpr: Jaxpr) -> Jaxpr:
    equations = [_rewrite_equation(rules, equation) for equation in _merge_transposes(jaxpr)]
    # JAX caches its work on a jaxpr by identity.
    return jaxpr if equations == jaxpr.eqns else jaxpr.replace(eqns=equations)


def _merge_transposes(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Return the equations of `jaxpr`, with each `(a @ b).T` as the single product `b.T @ a.T`.

    JAX writes a weight's gradient in the first form, whose transpose would prevent its fusion.
    """
    operands = [variable for equation in jaxpr.eqns for variable in equation.invars]
    use_counts = Counter(map(id, [*operands, *jaxpr.outvars]))
    equations = jaxpr.eqns[:1]
    for equation in jaxpr.eqns[1:]:
        product = equations[-1]
        if (
            equation.primitive is primitives.transpose_p
            and product.primitive is primitives.dot_general_p
            and equation.invars[0] is product.outvars[0]
            and use_counts[id(equation.invars[0])] == 1
            and tuple(equation.params["permutation"]) == (1, 0)
            and _has_one_free_axis_per_operand(product)
        ):
            contracted_axes, batch_axes = product.params["dimension_numbers"]
            params = product.params | {"dimension_numbers": (contracted_axes[::-1], batch_axes)}
            equations[-1] = product.replace(
                invars=product.invars[::-1], outvars=equation.outvars, params=params
            )
        else:
            equations.append(equation)
    return equations


def _has_one_free_axis_per_operand(product: JaxprEqn) -> bool:
    (lhs_axes, _), (batch_axes, _) = product.params["dimension_numbers"]
    lhs = product.invars[0].aval
    return not batch_axes and isinstance(lhs, ShapedArray) and lhs.ndim == len(lhs_axes) + 1


def _rewrite_equation(rules: RewriteRules, equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive in _CONTROL_FLOW:
        params = {name: _rewrite_parameter(rules, value) for name, value in equation.params.items()}
        return equation if params == equation.params else equation.replace(params=params)
    rule = rules.get(equation.primitive)
    if rule is None or not _is_plain_float32(equation):
        return equation
    operands = [variable.aval for variable in equation.invars]
    replacement = rule(*operands, **equation.params)
    if replacement is None:
        return equation
    (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def _is_plain_float32(equation: JaxprEqn) -> bool:
    """Return whether the values of `equation`, apart from indices, are float32 of fixed shapes."""
    arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.primitive is primitives.scatter_add_p:
        del arrays[1]
    return all(
        isinstance(array, ShapedArray)
        and all(isinstance(size, int) for size in array.shape)
        and array.dtype == np.float32
        for array in arrays
    )


def _rewrite_parameter(rules: RewriteRules, value: object) -> object:
    if isinstance(value, Jaxpr):
        return _rewrite_jaxpr(rules, value)
    if type(value) is tuple:
        return tuple(_rewrite_parameter(rules, item) for item in value)
    return value
